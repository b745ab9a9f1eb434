"""Checkpoints that stay in 16 bits under float32, and those that are quantised as they load."""

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from pyuqfast import _C, Engine, Policy, Scorer
from pyuqfast.engine.local.executor import LocalExecutor
from pyuqfast.engine.models import compact, identity, loading
from tests.calibration.test_policy import draw
from tests.models import ids, plain_table, tiny, tiny_tokenizer

# Among them are scaled embeddings, experts, recurrent layers, and families outside our decoder.
FAMILIES = ["llama", "gemma3_text", "qwen3_moe", "qwen3_5_text", "gpt2", "olmo2"]
FAMILIES += ["gemma4_text", "gpt_oss"]


def saved(folder, family, dtype=torch.bfloat16):
    tiny(family).to(dtype).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


def ours(folder, dtype=None, quantize=None):
    return loading.adopt(loading.load(folder, "cpu", dtype, None, None, quantize)[0])


def logprobs(model):
    prefix, path = ids(9, 6)
    return Engine(model).score(prefix, [path, path[:2]], [[3, 4], [5]])


def plain_logprobs(model):
    prefix, path = ids(9, 6)
    return plain_table(model, prefix, [path, path[:2]], [[3, 4], [5]])


def parameter_bytes(model):
    return sum(parameter.nbytes for parameter in model.parameters())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("family", FAMILIES)
def test_16_bit_weights_give_the_numbers_and_the_digest_of_float32(tmp_path, family, dtype):
    model = ours(saved(tmp_path, family, dtype), "float32")
    wide = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    assert_close(logprobs(model), plain_logprobs(wide), rtol=0, atol=1e-4)
    assert identity.digests(model, model.config) == identity.digests(wide, wide.config)
    assert identity.sample_digest(model) == identity.sample_digest(wide)
    assert LocalExecutor(model).describe()["dtype"] == "float32"
    if family != "gpt2":  # whose transposed weights are widened
        assert parameter_bytes(model) < 0.1 * parameter_bytes(wide)


def test_a_float32_tensor_among_16_bit_ones_is_not_rounded(tmp_path):
    file = saved(tmp_path, "llama") / "model.safetensors"
    tensors = load_file(file)
    exact = tensors["model.norm.weight"].float() * 1.0019  # which bfloat16 would lose
    save_file(tensors | {"model.norm.weight": exact}, file)
    assert torch.equal(ours(tmp_path, "float32").model.norm.weight, exact)


def test_a_family_that_reads_its_own_weights_is_widened_with_a_warning(tmp_path):
    with pytest.warns(RuntimeWarning, match="copies the 16-bit weights"):
        model = ours(saved(tmp_path, "mamba"), "float32")
    wide = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    assert_close(logprobs(model), plain_logprobs(wide), rtol=0, atol=1e-4)


@pytest.mark.isa
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("tokens", "inputs"), [(1, 576), (7, 33), (48, 1201), (130, 640)])
def test_a_widening_product_equals_that_of_a_widened_copy_to_the_bit(dtype, tokens, inputs):
    torch.manual_seed(0)
    x, weight = torch.randn(tokens, inputs), torch.randn(101, inputs).to(dtype)
    found, expected = torch.empty(2, tokens, 101)
    _C.linear(x, [weight], [None], [found], "")
    _C.linear(x, [weight.float()], [None], [expected], "")
    assert torch.equal(found, expected)


def test_q8_0_has_the_bytes_that_the_gguf_package_gives():
    torch.manual_seed(0)
    matrix = (torch.randn(300, 1024) * torch.randn(300, 1).exp()).bfloat16()
    matrix[0, :32] = 0
    matrix[1, :32] = torch.tensor([127, 0.5, -0.5, 1.5, 2.5, -2.5, 0.49, 0]).repeat(4)
    expected = gguf.quantize(matrix.float().numpy(), gguf.GGMLQuantizationType.Q8_0)
    assert np.array_equal(compact.to_q8_0(matrix).data.numpy(), expected)


def rounded_to_q8_0(model):
    """The same model in float32, with each matrix rounded by the gguf package."""
    kind = gguf.GGMLQuantizationType.Q8_0
    for name, weight in model.named_parameters():
        matrix = weight.data.T if ".c_" in name and weight.dim() == 2 else weight.data
        if model.config.model_type == "gpt_oss" and name.endswith("_proj"):
            matrix = matrix.mT
        is_kept = name.endswith(("mlp.gate.weight", "router.weight", "wpe.weight", "bias"))
        if matrix.dim() > 1 and matrix.shape[-1] % 32 == 0 and not is_kept:
            blocks = gguf.quantize(matrix.contiguous().numpy(), kind)
            matrix.copy_(torch.from_numpy(gguf.dequantize(blocks, kind)))
    return model


@pytest.mark.parametrize("family", FAMILIES)
def test_a_quantised_checkpoint_is_another_model_with_the_rounded_weights(tmp_path, family):
    exact = ours(saved(tmp_path, family), "float32", "q8_0")
    wide = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    before = identity.digests(wide, wide.config)
    expected = plain_logprobs(rounded_to_q8_0(wide))
    assert_close(logprobs(exact), expected, rtol=0, atol=1e-4)

    fast = ours(tmp_path, None, "q8_0")
    assert fast.dtype == torch.bfloat16
    assert_close(logprobs(fast), expected, rtol=0.05, atol=0)
    digests = identity.digests(fast, fast.config)
    assert digests == identity.digests(exact, exact.config)
    assert not set(digests) & set(before)


def test_a_model_whose_keys_overflow_float16_leaves_our_decoder_with_a_warning(tmp_path):
    file = saved(tmp_path, "llama") / "model.safetensors"
    tensors = load_file(file)
    tensors["model.layers.0.self_attn.k_proj.weight"][0] *= 2.0**20
    save_file(tensors, file)
    with pytest.warns(RuntimeWarning, match="not using its own decoder"):
        found = logprobs(ours(tmp_path, None, "q8_0"))
    assert_close(found, plain_logprobs(ours(tmp_path, "float32", "q8_0")), rtol=0.05, atol=0)


def test_a_policy_remembers_that_its_model_was_quantised(folder):
    estimate = Scorer.from_pretrained(folder, quantize="q8_0").ask("a", n_paths=2, seed=0)
    assert estimate.settings["quantize"] == "q8_0"
    policy = Policy.fit(*draw(np.random.default_rng(0), 600, 20, settings=estimate.settings))
    again = Scorer.from_pretrained(folder, policy=policy).ask("a", n_paths=2, seed=0)
    assert again.settings["weights"] == estimate.settings["weights"]


def test_quantize_is_refused_where_it_would_do_nothing(folder, tmp_path):
    with pytest.raises(ValueError, match="quantize must be one of q8_0"):
        Scorer.from_pretrained(folder, quantize="q4_0")
    with pytest.raises(ValueError, match="is a GGUF file"):
        Scorer.from_pretrained(tmp_path / "model.gguf", quantize="q8_0")
    with pytest.raises(ValueError, match="needs a plain checkpoint"):
        Scorer.from_pretrained(folder, quantize="q8_0", model_kwargs={"device_map": "cpu"})
    with pytest.raises(ValueError, match="cannot be quantised, because its code reads"):
        Scorer.from_pretrained(saved(tmp_path, "mamba"), quantize="q8_0")
