"""gpt-oss's own checkpoints, against transformers' expansion of their experts."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from pyuqfast import Engine
from pyuqfast.engine.models import loading
from tests.models import ids, plain_table, tiny, tiny_tokenizer

pytestmark = pytest.mark.filterwarnings("error:pyuqfast is not using")
REQUEST = *ids(60), ids(30, 1, 7, seed=1), ids(3, seed=2)


def save_in_mxfp4(model, folder):
    """Give the model random experts in MXFP4, and save it as OpenAI does."""
    tensors = dict(model.state_dict())
    for name, weight in model.named_parameters():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            experts, inputs, outputs = tensors.pop(name).shape
            blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
            exponents = torch.randint(119, 123, blocks.shape[:-1], dtype=torch.uint8)
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": exponents}
            weight.data = convert_moe_packed_tensors(blocks, exponents, dtype=weight.dtype)
    config = model.config.to_dict() | {"quantization_config": {"quant_method": "mxfp4"}}
    config["architectures"] = [type(model).__name__]
    (folder / "config.json").write_text(json.dumps(config, default=str))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


@pytest.fixture
def model(tmp_path):
    model = tiny("gpt_oss", "eager", hidden_size=96, intermediate_size=288, initializer_range=0.1)
    save_in_mxfp4(model, tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    return model


@pytest.mark.isa
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.15)])
def test_the_experts_stay_in_their_file_and_give_its_numbers(model, tmp_path, dtype, tolerance):
    loaded, _ = loading.load(tmp_path, "cpu", dtype, None)
    engine = Engine(loading.adopt(loaded))
    assert_close(engine.score(*REQUEST), plain_table(model, *REQUEST), atol=tolerance, rtol=0)
    facts = engine._executor.explain()
    assert (facts["decoder"][:4], facts["format"]) == ("ours", "experts in MXFP4, mapped")


@pytest.mark.parametrize(
    ("change", "cause"),
    [(lambda x: None, "lacks the weight"), (lambda x: x[..., 1:].clone(), "does not fit")],
)
def test_scales_that_are_missing_or_of_another_shape_are_refused(model, tmp_path, change, cause):
    tensors = {name: x.clone() for name, x in load_file(tmp_path / "model.safetensors").items()}
    name = "model.layers.1.mlp.experts.down_proj_scales"
    if (changed := change(tensors.pop(name))) is not None:
        tensors[name] = changed
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=cause):
        loading.load(tmp_path, "cpu", None, None)
