"""The checks on first use: they run the model's own binaries, and fail a kernel that is wrong."""

import pytest
import torch
from triton.runtime.interpreter import InterpretedFunction

from pyuqfast.engine.kernels import checks, expert_kernel, history_kernels, layer_kernels
from pyuqfast.engine.kernels.check_cases import Gating, Norming, Product, Recall, Rotating, cases_of
from pyuqfast.engine.kernels.spec import RecurrentShape
from pyuqfast.engine.kernels.tiles import AttentionShape
from pyuqfast.engine.models.decoder.adapter import read_spec
from pyuqfast.engine.models.info import ModelInfo
from tests.engine.gpu.stand_ins import DEVICE, ON_GPU, mutate, triton_engine
from tests.engine.local.test_decoder import family
from tests.hybrids import hybrid
from tests.models import ids, long_but
from tests.ops.contract import DTYPES

# Heads of 128 are what Hopper's wgmma takes.
DELTA = Recall(RecurrentShape(True, 2, 1, 128, 128), 512, 4, False)
MAMBA = Recall(RecurrentShape(False, 2, 1, 128, 64), 384, 4, True)
REAL_SIZES = {
    "delta rule": ("history", DELTA),
    "mamba": ("history", MAMBA),
    "attention": ("attention", AttentionShape(4, 1, 128, 128, 0, 0.0, False)),
    "norm": ("layer", Norming(4096, True)),
    "rotation": ("layer", Rotating(4, 1, 128, 64, True)),
    "gate": ("layer", Gating("silu", 14336)),
    "experts": ("experts", Product(256, 192, 8, True)),
    "fp8": ("experts", Product(256, 192, 1, False, 128)),
}


@pytest.mark.parametrize("dtype", long_but([torch.bfloat16], DTYPES), ids=str)
@pytest.mark.parametrize("name", long_but(["delta rule", "norm", "fp8"], REAL_SIZES))
def test_they_pass_at_real_sizes(name, dtype, unchecked):
    part, details = REAL_SIZES[name]
    assert checks.passes(part, DEVICE, dtype, details)


SMALL_DELTA = Recall(RecurrentShape(True, 2, 1, 24, 40), 128, 4, True)
BROKEN = {
    "no causal mask": (
        history_kernels,
        "tl.where(r[:, None] >= r[None, :], scores, 0.0)",
        "scores",
        ("history", SMALL_DELTA),
    ),
    "a recurrence is 5% too large": (
        history_kernels,
        "+ v, read.to(kind)",
        "+ v, (1.05 * read).to(kind)",
        ("history", SMALL_DELTA),
    ),
    "a product is 5% too large": (
        expert_kernel,
        "n, sums.to(output",
        "n, (1.05 * sums).to(output",
        REAL_SIZES["experts"],
    ),
    "one row of a product is 5% too large": (
        expert_kernel,
        "n, sums.to(output",
        "n, (tl.where(pair == 3, 1.05, 1.0) * sums).to(output",
        REAL_SIZES["fp8"],
    ),
    "a norm is 5% too large": (
        layer_kernels,
        "row *= inverse_rms(row, epsilon, SIZE)",
        "row *= 1.05 * inverse_rms(row, epsilon, SIZE)",
        REAL_SIZES["norm"],
    ),
    "a gate is wrong past its first block": (
        layer_kernels,
        "result = x * other",
        "result = x * other * (d < 13312)",
        REAL_SIZES["gate"],
    ),
}


@pytest.mark.skipif(ON_GPU, reason="a stray read would spoil the device for the other tests")
@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_kernel_fails_in_bfloat16(name, monkeypatch, tmp_path, unchecked):
    module, old, new, (part, details) = BROKEN[name]
    mutate(monkeypatch, tmp_path, module, old, new)
    with pytest.warns(RuntimeWarning, match=f"its {part} kernel, because its numbers differ"):
        assert not checks.passes(part, DEVICE, torch.bfloat16, details)


def binary_of(kernel, arguments, options):
    """Triton compiles for each constant, each pointer's type, and whether 16 divides an integer."""
    given = dict(zip(kernel.arg_names, arguments, strict=False)) | options
    general = kernel.kwargs.get("do_not_specialize") or ()
    key = [kernel.fn.__name__]
    for name, value in sorted(given.items()):
        if isinstance(value, torch.Tensor):
            key.append((name, value.dtype))
        elif name.isupper() or name.startswith("num_") or value is None:
            key.append((name, value))
        elif isinstance(value, int) and name not in general:
            key.append((name, value == 1, value % 16 == 0))
    return tuple(key)


WIDE = {"hidden_size": 64, "head_dim": 16, "num_attention_heads": 2, "num_key_value_heads": 1}
WIDE |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "moe_intermediate_size": 32}
WIDE |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
MODELS = {"gemma3": family, "qwen3_moe": family, "qwen3_5": hybrid, "lfm2": hybrid}


@pytest.mark.skipif(ON_GPU, reason="it watches the interpreter")
@pytest.mark.parametrize("name", long_but(["qwen3_moe"], MODELS))
def test_every_binary_that_a_model_runs_has_been_checked(name, monkeypatch, unchecked):
    launched, run = set(), InterpretedFunction.run

    def watched(kernel, *arguments, grid, warmup, **options):
        launched.add(binary_of(kernel, arguments, options))
        return run(kernel, *arguments, grid=grid, warmup=warmup, **options)

    monkeypatch.setattr(InterpretedFunction, "run", watched)
    model = MODELS[name](name, **WIDE)
    for part, details in cases_of(read_spec(ModelInfo(model))):
        assert checks.passes(part, DEVICE, model.dtype, details)
    checked = set(launched)
    triton_engine(model).score(*ids(40), ids(1, 2), [[3]])
    assert launched == checked
