"""An FP8 checkpoint runs with its weights in 8 bits, and gives the numbers of those weights."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from pyuqfast import Engine
from pyuqfast.engine.models import loading
from tests.engine.models.converted import model_of
from tests.models import ids, plain_table, tiny_tokenizer

pytestmark = pytest.mark.filterwarnings("error:pyuqfast is not using")
REQUEST = *ids(40), ids(9, 1, seed=1), ids(3, seed=2)


def compressed(**weights):
    group = {"weights": {"type": "float", "num_bits": 8, **weights}}
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "config_groups": {"0": group},
    }


# The config, the name of the scales, and a block's rows and columns.
SCHEMES = {
    "block": ({"quant_method": "fp8", "weight_block_size": [24, 32]}, "_scale_inv", (24, 32)),
    "compressed block": (compressed(block_structure=[24, 32]), "_scale", (24, 32)),
    "channel": (compressed(strategy="channel"), "_scale", (1, 9999)),
    "tensor": ({"quant_method": "fp8"}, "_scale", (9999, 9999)),
}


def save_in_fp8(name, scheme, folder, prefix="model.", **changes):
    """Returns the model with those weights expanded, as transformers loads it."""
    how, ending, (height, width) = SCHEMES[scheme]
    model_of(name, **changes).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    plain, packed = load_file(file := folder / "model.safetensors"), {}
    torch.manual_seed(0)
    for key, weight in plain.items():
        packed[new := key.replace("model.", prefix, 1)] = weight
        if weight.dim() < 2 or weight.shape[-2] < 8 or "layers" not in key or "conv1d" in key:
            continue
        *stack, rows, columns = weight.shape
        scales = (1 + torch.rand(*stack, -(-rows // height), -(-columns // width))) / 999
        each = scales[..., torch.arange(rows)[:, None] // height, torch.arange(columns) // width]
        packed[new] = (weight / each).to(torch.float8_e4m3fn)
        packed[new + ending], plain[key] = (
            scales.squeeze() if scheme == "tensor" else scales,
            packed[new].float() * each,
        )
    save_file(plain, file)
    expanded = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    file.unlink()  # which it has mapped
    save_file(packed, file)
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": how}
    (folder / "config.json").write_text(json.dumps(config))
    return expanded


def load(folder, device="cpu", dtype="float32"):
    return loading.adopt(loading.load(folder, device, dtype, None)[0])


CASES = [("llama", scheme) for scheme in SCHEMES]
CASES += [(x, "block") for x in ("phi3", "mixtral", "qwen3_moe", "qwen3_5_moe", "qwen3_next")]
CASES += [(x, "tensor") for x in ("ministral3", "gemma4", "nemotron_h_moe", "lfm2_moe")]
CASES += [(x, "channel") for x in ("gemma2", "granitemoe", "granite_4", "qwen2_moe")]


@pytest.mark.parametrize(("name", "scheme"), CASES)
def test_it_gives_the_numbers_of_its_weights_expanded(name, scheme, tmp_path):
    expected = plain_table(save_in_fp8(name, scheme, tmp_path), *REQUEST)
    engine = Engine(model := load(tmp_path))
    assert_close(engine.score(*REQUEST), expected, atol=1e-4, rtol=0)
    assert engine._executor.explain()["decoder"] == "ours, in native code"
    assert not any(x.numel() > 600 for x in model.model.layers.parameters())


def test_a_text_model_under_a_longer_name_is_found(tmp_path):
    expected = plain_table(
        save_in_fp8("qwen3_5", "block", tmp_path, "model.language_model."), *REQUEST
    )
    assert_close(Engine(load(tmp_path)).score(*REQUEST), expected, atol=1e-4, rtol=0)


def test_a_weight_that_fits_no_kernel_is_expanded_and_info_says_so(tmp_path):
    expected = plain_table(
        save_in_fp8("llama", "channel", tmp_path, intermediate_size=40), *REQUEST
    )
    engine = Engine(load(tmp_path))
    assert_close(engine.score(*REQUEST), expected, atol=1e-4, rtol=0)
    assert "expanded" in engine._executor.explain()["format"]


def test_it_is_known_by_its_weights_and_scales_in_any_dtype_and_must_be_whole(tmp_path):
    def digest(dtype="float32"):
        return Engine(load(tmp_path, dtype=dtype))._executor.describe()["weights"]

    save_in_fp8("llama", "block", tmp_path)
    first, file = digest(), tmp_path / "model.safetensors"
    tensors = {key: x.clone() for key, x in load_file(file).items()}
    assert digest("bfloat16") == first
    tensors[scale := "model.layers.1.mlp.up_proj.weight_scale_inv"][0, 0] *= 1.001
    save_file(tensors, file)
    assert digest() != first
    for wrong, cause in (tensors[scale][:2], "does not fit its weight"), (None, "with a scale"):
        save_file({k: x for k, x in (tensors | {scale: wrong}).items() if x is not None}, file)
        with pytest.raises(ValueError, match=cause):
            digest()
    file.write_bytes(file.read_bytes()[:-99])
    with pytest.raises(ValueError, match="Could not load the model"):
        digest()
