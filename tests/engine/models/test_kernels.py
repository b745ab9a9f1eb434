"""Each format's kernels against the gguf package's own expansion, and against torch's FP8."""

from dataclasses import replace

import gguf
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from pyuqfast import _C
from pyuqfast.engine.kernels.quantised import FORMATS, Quantised
from pyuqfast.engine.models.gguf import levels
from tests.engine.local.test_native_layers import ACTIVATIONS, assert_rounded

pytestmark = pytest.mark.isa

SCALES_AT = {"Q6_K": [208], "Q4_1": [0, 2], "Q5_1": [0, 2], "Q4_K": [0, 2], "Q5_K": [0, 2]}
SCALES_AT |= {"Q2_K": [80, 82], "Q3_K": [108], "MXFP4": []}


def random_blocks(kind, rows, blocks):
    """Random bytes of a type that has no kernel, whose scales are small and finite."""
    own, rng = gguf.GGMLQuantizationType[kind], np.random.default_rng(rows)
    size_in_bytes = gguf.GGML_QUANT_SIZES[own][1]
    data = rng.integers(256, size=(8 * rows * blocks + 64, size_in_bytes), dtype=np.uint8)
    if kind == "NVFP4":
        data[:, :4] &= 15
    with np.errstate(invalid="ignore"):
        is_small = abs(gguf.dequantize(data, own)).max(1) < 0.5
    return np.resize(data[is_small], (rows, blocks * size_in_bytes))


def random_weight(kind, rows, blocks):
    """Of any bytes but for finite scales, and its values."""
    rng, (size, size_in_bytes) = np.random.default_rng(rows), FORMATS[kind]
    data = rng.integers(256, size=(rows, blocks, size_in_bytes), dtype=np.uint8)
    if kind == "FP8":
        data[data & 127 == 127] = 1  # which is NaN
        codes, scales = torch.from_numpy(data).flatten(1), torch.randn(rows, -(-blocks // 3)) / 99
        values = (
            codes.view(torch.float8_e4m3fn).float()
            * scales.repeat_interleave(96, 1)[:, : blocks * size]
        )
        return Quantised(codes, kind, scales, 96), values
    if kind == "MXFP4_APART":
        codes, exponents = torch.from_numpy(data), torch.randint(116, 122, (rows, blocks)).byte()
        values = convert_moe_packed_tensors(codes[None], exponents[None], dtype=torch.float32)[0]
        values = values.T.contiguous()
        return Quantised(codes.flatten(1), kind, exponents), values
    if kind == "LEVELS":
        data = random_blocks("IQ2_XS", rows, -(-blocks // 8))
        weight = levels.repacked(torch.from_numpy(data), gguf.GGMLQuantizationType.IQ2_XS)
        values = torch.from_numpy(gguf.dequantize(data, gguf.GGMLQuantizationType.IQ2_XS))
        some = weight.data[:, : blocks * size_in_bytes].contiguous()
        return replace(weight, data=some), values[:, : blocks * size]
    for at in SCALES_AT.get(kind, [0]):  # some are subnormal
        data[..., at : at + 2] = rng.normal(0, 3e-4, (rows, blocks, 1)).astype("<f2").view(np.uint8)
    if kind == "MXFP4":  # whose scale is an exponent
        data[..., 0] = rng.integers(116, 122, (rows, blocks))
    data = data.reshape(rows, -1)
    return Quantised(torch.from_numpy(data), kind), torch.from_numpy(
        gguf.dequantize(data, gguf.GGMLQuantizationType[kind])
    )


@pytest.mark.parametrize("kind", levels.OF_TYPES)
def test_a_type_with_no_kernel_is_repacked_with_no_loss_in_under_a_byte_for_each_weight(kind):
    data, own = random_blocks(kind, 50, 4), gguf.GGMLQuantizationType[kind]
    weight = levels.repacked(torch.from_numpy(data), own)
    expected = torch.from_numpy(gguf.dequantize(data, own))
    assert_close(weight.expanded(torch.float32), expected, rtol=1e-6, atol=0)
    assert weight.data.nbytes < expected.numel()


def test_every_type_that_the_gguf_package_expands_is_kept_or_repacked():
    assert {kind.name for kind in gguf.quants._type_traits} <= {*FORMATS, *levels.OF_TYPES, "BF16"}


def test_values_that_are_no_multiples_of_the_levels_are_never_rounded_to_them():
    table, packed = torch.arange(16).byte(), torch.empty(24, dtype=torch.uint8)
    values = torch.arange(32.0) % 16 / 7
    assert _C.pack_levels(values, table, packed)
    for wrong in 0.5, -1.0, torch.nan:
        assert not _C.pack_levels(values.index_fill(0, torch.tensor(20), wrong), table, packed)


@pytest.mark.parametrize("kind", FORMATS)
def test_rows_are_expanded_as_the_reference_expands_them(kind):
    weight, values = random_weight(kind, 40, 7)
    assert_close(weight.expanded(torch.float32), values, rtol=1e-6, atol=1e-6 * values.abs().max())
    rows = torch.tensor([[39, 0], [7, 7]])
    assert_rounded(weight.expanded(torch.bfloat16, rows), values[rows].double())


@pytest.mark.parametrize("kind", FORMATS)
@settings(max_examples=25)
@given(
    tokens=st.integers(1, 20) | st.sampled_from([50, 210]),
    outputs=st.integers(1, 110),
    blocks=st.sampled_from([1, 2, 9, 37]),
    gated=st.booleans(),
)
def test_products_in_float32_match_float64(kind, tokens, outputs, blocks, gated):
    dtype = torch.float32
    torch.manual_seed(0)
    weight, values = random_weight(kind, outputs, blocks)
    x, bias = (
        (torch.randn(tokens, values.shape[1]) / values.norm(dim=1).mean()).to(dtype),
        torch.randn(outputs).to(dtype),
    )
    partner, output = (
        values.flip(0).to(dtype),
        torch.full((tokens, outputs), torch.nan, dtype=dtype),
    )
    expected = x.double() @ values.double().T + bias
    if gated:  # with a plain partner, as a file may mix its formats
        _C.linear(x, [weight, partner], [bias, None], [output], "silu")
        expected = ACTIVATIONS["silu"](expected) * (x.double() @ partner.double().T)
    else:
        _C.linear(x, [weight], [bias], [output], "")
    tolerance = 2 * torch.finfo(dtype).eps + 2e-5
    assert_close(
        output.double(), expected, rtol=tolerance, atol=tolerance * max(expected.abs().max(), 3)
    )
