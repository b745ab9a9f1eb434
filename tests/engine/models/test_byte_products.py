"""Products of quantised weights and 8-bit activations, against float64.

PYUQFAST_DRIVER is a command that runs them on another processor: see linear_driver.cpp.
"""

import os
import shlex
import subprocess

import gguf
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import pad, silu

from pyuqfast import _C
from pyuqfast.engine.kernels.quantised import FORMATS, Quantised
from tests.engine.models.test_kernels import SCALES_AT, random_weight

pytestmark = pytest.mark.isa
every_format = pytest.mark.parametrize("kind", FORMATS)
DRIVER = shlex.split(os.environ.get("PYUQFAST_DRIVER", ""))
CHUNK, GROUP, OUTLIERS = 256, 32, 4


def product(x, weight):
    x = x.bfloat16()
    if not DRIVER:
        output = torch.full((len(x), len(weight)), 12345.0)
        _C.linear(x, [weight], [None], [output], "")
        return output
    sizes = len(x), *weight.shape, weight.scale_width
    header = " ".join(map(str, [weight.format, *sizes])) + "\n"
    tensors = [part for part in (weight.data, weight.scales, x) if part is not None]
    body = b"".join(part.contiguous().view(torch.uint8).numpy().tobytes() for part in tensors)
    run = subprocess.run(DRIVER, input=header.encode() + body, capture_output=True, check=True)
    return torch.frombuffer(bytearray(run.stdout), dtype=torch.float32).view(len(x), -1)


def weight_of_columns(kind, rows, columns):
    return random_weight(kind, rows, columns // FORMATS[kind][0])


def groups(x):
    return x.view(len(x), -1, GROUP)


def half_steps(x):
    """The most that rounding to eight bits may change each value, as the manual describes it."""
    chunks = pad(x.abs(), (0, -x.shape[1] % CHUNK)).view(len(x), -1, CHUNK)
    least_outlier = chunks.topk(OUTLIERS).values[..., -1:]
    # Of equal values, any may be the outlier.
    rest = torch.where(chunks > least_outlier, 0, chunks).flatten(1)[:, : x.shape[1]]
    units = least_outlier.expand_as(chunks).flatten(1)[:, : x.shape[1]] / 2**14
    steps = (groups(rest).amax(-1).repeat_interleave(GROUP, 1) + units) / 127
    return torch.where(rest > 0, steps / 2, 0)


def weight_rounding(kind, values):
    """Only FP8 is rounded, in the values that are below an eighth of their group's largest."""
    if kind != "FP8":
        return torch.zeros_like(values)
    largest = groups(values.abs()).amax(-1).repeat_interleave(GROUP, 1)
    return torch.where(values.abs() < largest / 8, largest / 128, 0)


def assert_within(found, x, kind, values, steps):
    x, values, steps = x.double(), values.double(), steps.double()
    sums_in_float32 = 1e-5 * x.abs().sum(1, keepdim=True) * values.abs().amax(1)
    rounding = steps @ values.abs().T + (x.abs() + steps) @ weight_rounding(kind, values).T
    assert ((found - x @ values.T).abs() <= rounding + sums_in_float32).all()


def on_the_grid(tokens, columns):
    """Integers that lose nothing in eight bits, with the outliers far above them."""
    x = torch.randint(-127, 128, (tokens, columns)).float()
    x[:, 5::GROUP] = 127
    for first in range(0, columns, CHUNK):
        places = 6 + torch.rand(tokens, min(CHUNK, columns - first) - 6).argsort(1)
        places = places[places % GROUP != 5].view(tokens, -1)[:, :OUTLIERS]
        x.scatter_(1, first + places, (torch.randn(tokens, OUTLIERS).sign() * 384))
    return x


@every_format
@settings(max_examples=12)
@given(
    tokens=st.integers(1, 18) | st.sampled_from([50, 210]),
    outputs=st.integers(1, 110),
    blocks=st.sampled_from([1, 2, 9]),
)
def test_values_that_fit_eight_bits_give_the_product_of_float64(kind, tokens, outputs, blocks):
    torch.manual_seed(0)
    weight, values = random_weight(kind, outputs, blocks)
    x = on_the_grid(tokens, values.shape[1])
    assert_within(product(x, weight), x, kind, values, torch.zeros_like(x))


@every_format
@pytest.mark.parametrize("tokens", [1, 5, 33])
def test_other_values_are_off_by_no_more_than_their_rounding(kind, tokens):
    torch.manual_seed(0)
    weight, values = weight_of_columns(kind, 70, 1280)
    x = (torch.randn(tokens, 1280) * torch.randn(tokens, 1280)).bfloat16().float()
    found, exact = product(x, weight), x.double() @ values.double().T
    assert_within(found, x, kind, values, half_steps(x))
    assert (found - exact).norm() < 0.012 * exact.norm()


@every_format
@pytest.mark.parametrize("byte", [0x00, 0x77, 0x7E, 0x80, 0xFE, 0xFF])
def test_the_largest_codes_times_the_largest_values_do_not_saturate(kind, byte):
    size, size_in_bytes = FORMATS[kind]
    data = np.full((3, 512 // size, size_in_bytes), byte, np.uint8)
    if kind == "FP8":
        codes = torch.from_numpy(data).flatten(1).clamp(max=0xFE)  # 0xFF is NaN
        weight = Quantised(codes, kind, torch.ones(3, 1), 512)
        values = codes.view(torch.float8_e4m3fn).float()
    elif kind in ("MXFP4_APART", "LEVELS"):  # whose exact expansion is tested with their formats
        if kind == "LEVELS":
            data[..., :8] = np.array([0.5, 0.125], "<f4").view(np.uint8)
        exponents = torch.full((3, 512 // size), 127).byte() if kind != "LEVELS" else None
        levels = torch.tensor([-127, 127] * 8, dtype=torch.int8).view(torch.uint8)
        weight = Quantised(torch.from_numpy(data).flatten(1), kind, exponents, levels=levels)
        values = weight.expanded(torch.float32)
    else:
        for at, factor in zip(SCALES_AT.get(kind, [0]), [0.5, 0.125], strict=False):
            data[..., at : at + 2] = np.array([factor], "<f2").view(np.uint8)
        if kind == "MXFP4":
            data[..., 0] = 127
        data = data.reshape(3, -1)
        weight = Quantised(torch.from_numpy(data), kind)
        values = torch.from_numpy(gguf.dequantize(data, gguf.GGMLQuantizationType[kind]))
    signs = [[1, 1, 1, 1], [-1, -1, -1, -1], [1, 1, -1, -1], [1, -1, 1, -1]]
    x = 127.0 * torch.tensor(signs).repeat(1, 128)
    assert_within(product(x, weight), x, kind, values, torch.zeros_like(x))


@every_format
def test_huge_outliers_do_not_coarsen_their_neighbours(kind):
    """The weights that meet the outliers give them results of their own, which are taken off."""
    torch.manual_seed(0)
    weight, values = weight_of_columns(kind, 40, 512)
    x = torch.randn(3, 512).bfloat16().float()
    outliers = torch.zeros_like(x)
    outliers[:, [0, 1, 2, 255, 256, 300, 510, 511]] = 4096.0
    x[outliers != 0] = 0
    rest = product(x + outliers, weight).double() - product(outliers, weight)
    exact = x.double() @ values.double().T
    assert (rest - exact).norm() < 0.02 * exact.norm()
    extreme = outliers * 2.0**90
    assert_within(product(extreme, weight), extreme, kind, values, torch.zeros_like(x))


@every_format
def test_zeros_give_zeros(kind):
    weight, values = weight_of_columns(kind, 20, 512)
    x = torch.zeros(2, 512)
    x[1, :100] = 1  # Its other groups, and its second chunk, are all zeros.
    found = product(x, weight)
    assert not found[0].any()
    assert_within(found, x, kind, values, torch.zeros_like(x))


@every_format
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_a_value_that_is_not_finite_spoils_its_own_token_and_no_other(kind, value):
    torch.manual_seed(0)
    weight, _ = weight_of_columns(kind, 20, 512)
    x = torch.randn(4, 512)
    before = product(x, weight)
    x[1, 300] = value
    x[2, 40:60] = value  # more than can be outliers
    after = product(x, weight)
    assert not after[1:3].isfinite().any()
    assert torch.equal(after[[0, 3]], before[[0, 3]])


@every_format
def test_a_tokens_result_does_not_depend_on_its_batch(kind):
    torch.manual_seed(0)
    weight, _ = weight_of_columns(kind, 60, 768)
    x = torch.randn(200, 768) * torch.randn(200, 768)
    together = product(x, weight)
    for some in slice(0, 1), slice(7, 9), slice(100, 103), slice(195, 200):
        assert torch.equal(product(x[some], weight), together[some])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("tokens", [1, 210])
def test_a_gated_pair_may_mix_a_quantised_weight_with_a_plain_one(dtype, tokens):
    torch.manual_seed(0)
    weight, values = weight_of_columns("Q4_K", 100, 512)
    x = (torch.randn(tokens, 512) / values.norm(dim=1).mean()).to(dtype)
    partner, bias = values.flip(0).to(dtype), torch.randn(100).to(dtype)
    output = torch.empty(tokens, 100, dtype=dtype)
    _C.linear(x, [weight, partner], [bias, None], [output], "silu")
    exact = silu(x.double() @ values.double().T + bias) * (x.double() @ partner.double().T)
    assert (output - exact).norm() < 0.012 * exact.norm()
