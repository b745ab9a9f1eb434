"""Norms, the rotation and the gate in Triton. In torch, each is up to eight passes over memory."""

import triton
import triton.language as tl
from torch import Tensor

from pyuqfast.executors.local.gpu.operators import operator

_GATE_BLOCK = 1024


@triton.jit
def norm_kernel(
    x, weight, bias, output, epsilon, offset,
    SIZE: tl.constexpr, BLOCK: tl.constexpr, BIASED: tl.constexpr, CENTRED: tl.constexpr,
):  # fmt: skip
    start, d = tl.program_id(0).to(tl.int64) * SIZE, tl.arange(0, BLOCK)
    row = tl.load(x + start + d, d < SIZE, other=0.0).to(tl.float32)
    if CENTRED:
        row = tl.where(d < SIZE, row - tl.sum(row, 0) / SIZE, 0.0)
    row *= tl.rsqrt(tl.sum(row * row, 0) / SIZE + epsilon)
    row *= tl.load(weight + d, d < SIZE).to(tl.float32) + offset
    if BIASED:
        row += tl.load(bias + d, d < SIZE).to(tl.float32)
    tl.store(output + start + d, row.to(output.dtype.element_ty), d < SIZE)


@triton.jit
def rotate_kernel(
    x, cos, sin, output, head_stride, token_stride, output_head_stride, output_token_stride,
    HEADS: tl.constexpr, SIZE: tl.constexpr, HALF: tl.constexpr,
    BLOCK_HEADS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    token, d = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)[None, :]
    head = (tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)).to(tl.int64)[:, None]
    rows, real, turned = x + head * head_stride + token * token_stride, head < HEADS, d < 2 * HALF
    own = tl.load(rows + d, real & (d < SIZE), other=0.0).to(tl.float32)
    partner = tl.load(rows + tl.where(d < HALF, d + HALF, d - HALF), real & turned, other=0.0)
    cosine = tl.load(cos + token * 2 * HALF + d, turned, other=1.0).to(tl.float32)
    sine = tl.load(sin + token * 2 * HALF + d, turned, other=0.0).to(tl.float32)
    result = own * cosine + partner.to(tl.float32) * tl.where(d < HALF, -sine, sine)
    to = output + head * output_head_stride + token * output_token_stride + d
    tl.store(to, result.to(output.dtype.element_ty), real & (d < SIZE))


@triton.jit
def gate_kernel(
    gate, partner, output, gate_stride, partner_stride,
    SIZE: tl.constexpr, BLOCK: tl.constexpr, GELU: tl.constexpr,
):  # fmt: skip
    row, d = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(gate + row * gate_stride + d, d < SIZE, other=0.0).to(tl.float32)
    other = tl.load(partner + row * partner_stride + d, d < SIZE, other=0.0).to(tl.float32)
    # Both are x * sigmoid(y), since (1 + tanh(z)) / 2 = sigmoid(2 z).
    y = x * (1.59576912 + 0.0713548163 * x * x) if GELU else x
    result = x * tl.sigmoid(y) * other
    tl.store(output + row * SIZE + d, result.to(output.dtype.element_ty), d < SIZE)


@operator(
    "_norm(Tensor x, Tensor weight, Tensor? bias, Tensor(a!) output, float epsilon, float offset,"
    " bool centred) -> ()"
)
def norm(
    x: Tensor, weight: Tensor, bias: Tensor | None, output: Tensor,
    epsilon: float, offset: float, centred: bool,
) -> None:  # fmt: skip
    """As `_C.norm`."""
    size, biased = x.shape[-1], bias is not None
    block = triton.next_power_of_2(size)
    norm_kernel[(x.numel() // size,)](
        x, weight, bias if biased else weight, output, epsilon, offset,
        size, block, biased, centred, num_warps=min(max(block // 512, 1), 16),
    )  # fmt: skip


@operator("_rotate(Tensor x, Tensor cos, Tensor sin, Tensor(a!) output) -> ()")
def rotate(x: Tensor, cos: Tensor, sin: Tensor, output: Tensor) -> None:
    """As `_C.rotate`."""
    _, heads, tokens, size = x.shape
    rotate_kernel[tokens, triton.cdiv(heads, 8)](
        x, cos, sin, output, *x.stride()[1:3], *output.stride()[1:3],
        heads, size, cos.shape[-1] // 2, 8, triton.next_power_of_2(size),
    )  # fmt: skip


@operator("_gate(Tensor gate, Tensor partner, Tensor(a!) output, str activation) -> ()")
def gate(first: Tensor, partner: Tensor, output: Tensor, activation: str) -> None:
    """``activation(first) * partner``, all [rows, size]. It is "silu" or "gelu_tanh"."""
    rows, size = first.shape
    gate_kernel[rows, triton.cdiv(size, _GATE_BLOCK)](
        first, partner, output, first.stride(0), partner.stride(0),
        size, _GATE_BLOCK, activation == "gelu_tanh",
    )  # fmt: skip
