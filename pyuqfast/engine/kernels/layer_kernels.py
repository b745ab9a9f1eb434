"""The decoder's work between its products, in Triton. Each kernel is one pass over memory."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from pyuqfast.engine.kernels.operators import operator
from pyuqfast.engine.kernels.spec import Norm

_GATE_BLOCK = 1024
_ROTATE_BLOCK = 1024  # elements: some tokens of one head


@triton.jit
def inverse_rms(x, epsilon, SIZE: tl.constexpr):
    return tl.rsqrt(tl.sum(x * x, -1, keep_dims=True) / SIZE + epsilon)


@triton.jit
def norm_kernel(
    stream, update, update_weight, weight, new_stream, output,
    update_epsilon, update_scale, epsilon, offset,
    SIZE: tl.constexpr, BLOCK: tl.constexpr, UPDATED: tl.constexpr, UPDATE_NORMED: tl.constexpr,
):  # fmt: skip
    d = tl.arange(0, BLOCK)
    at = tl.program_id(0).to(tl.int64) * SIZE + d
    real = d < SIZE
    row = tl.load(stream + at, real, other=0.0).to(tl.float32)
    if UPDATED:
        more = tl.load(update + at, real, other=0.0).to(tl.float32)
        if UPDATE_NORMED:
            more *= inverse_rms(more, update_epsilon, SIZE)
            more *= tl.load(update_weight + d, real, other=0.0).to(tl.float32) + offset
        row += update_scale * more
        tl.store(new_stream + at, row.to(new_stream.dtype.element_ty), real)
    row *= inverse_rms(row, epsilon, SIZE)
    row *= tl.load(weight + d, real, other=0.0).to(tl.float32) + offset
    tl.store(output + at, row.to(output.dtype.element_ty), real)


@triton.jit
def rotated(
    rows, real, weight, epsilon, offset, cosines, sines,
    SIZE: tl.constexpr, PAIRS: tl.constexpr, NORMED: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Rotate one head of some tokens. Every pointer but `weight` is [tokens, 1]."""
    d = tl.arange(0, BLOCK)[None, :]
    # A pair's two halves are read apart, so that each load is of neighbouring elements.
    low = d < PAIRS
    high = (d >= PAIRS) & (d < 2 * PAIRS)
    own = tl.load(rows + d, real & (d < SIZE), other=0.0).to(tl.float32)
    above = tl.load(rows + PAIRS + d, real & low, other=0.0).to(tl.float32)
    below = tl.load(rows - PAIRS + d, real & high, other=0.0).to(tl.float32)
    if NORMED:
        scale = inverse_rms(own, epsilon, SIZE)
        own *= scale * (tl.load(weight + d, d < SIZE, other=0.0).to(tl.float32) + offset)
        above *= scale * (tl.load(weight + PAIRS + d, low, other=0.0).to(tl.float32) + offset)
        below *= scale * (tl.load(weight - PAIRS + d, high, other=0.0).to(tl.float32) + offset)
    if PAIRS > 0:
        turned = real & (d < 2 * PAIRS)
        cosine = tl.load(cosines + d % PAIRS, turned, other=1.0)
        own = own * cosine + (below - above) * tl.load(sines + d % PAIRS, turned, other=0.0)
    return own


@triton.jit(do_not_specialize=["tokens"])
def rotate_kernel(
    q, k, v, query_weight, key_weight, cosines, sines, query, pool, slots, tokens,
    query_epsilon, key_epsilon, offset, q_stride, k_stride, v_stride, pool_head_stride,
    HEADS: tl.constexpr, SIZE: tl.constexpr, PAIRS: tl.constexpr,
    NORMED: tl.constexpr, BLOCK_TOKENS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    token = (tl.program_id(0) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)).to(tl.int64)[:, None]
    head = tl.program_id(1).to(tl.int64)
    d = tl.arange(0, BLOCK)[None, :]
    real = token < tokens
    cos = cosines + token * PAIRS
    sin = sines + token * PAIRS
    if head < HEADS:
        rows = q + token * q_stride + head * SIZE
        x = rotated(
            rows, real, query_weight, query_epsilon, offset, cos, sin, SIZE, PAIRS, NORMED, BLOCK
        )
        to = query + (token * HEADS + head) * SIZE + d
        tl.store(to, x.to(query.dtype.element_ty), real & (d < SIZE))
    else:
        key_head = head - HEADS
        slot = tl.load(slots + token, real, other=-1)  # a graph's padding has none either
        keys = k + token * k_stride + key_head * SIZE
        y = rotated(
            keys, real, key_weight, key_epsilon, offset, cos, sin, SIZE, PAIRS, NORMED, BLOCK
        )
        place = pool + key_head * pool_head_stride + slot * (2 * SIZE) + d
        stored = (slot >= 0) & (d < SIZE)
        tl.store(place, y.to(pool.dtype.element_ty), stored)
        tl.store(place + SIZE, tl.load(v + token * v_stride + key_head * SIZE + d, stored), stored)


@triton.jit
def gate_kernel(
    gate, partner, output, gate_stride, partner_stride,
    SIZE: tl.constexpr, BLOCK: tl.constexpr, ACTIVATION: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    d = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(gate + row * gate_stride + d, d < SIZE, other=0.0).to(tl.float32)
    other = tl.load(partner + row * partner_stride + d, d < SIZE, other=0.0).to(tl.float32)
    if ACTIVATION == "gelu_tanh":  # since (1 + tanh(z)) / 2 = sigmoid(2 z)
        x *= tl.sigmoid(x * (1.59576912 + 0.0713548163 * x * x))
    elif ACTIVATION == "silu":
        x *= tl.sigmoid(x)
    elif ACTIVATION == "sigmoid":
        x = tl.sigmoid(x)
    result = x * other
    tl.store(output + row * SIZE + d, result.to(output.dtype.element_ty), d < SIZE)


class Update(NamedTuple):
    """``scale * norm(rows)`` is added to the residual stream."""

    rows: Tensor
    norm: Norm | None
    scale: float


def add_and_norm(stream: Tensor, update: Update | None, norm: Norm) -> tuple[Tensor, Tensor]:
    """Return the stream with the update added, and its norm. All are [tokens, hidden size]."""
    new_stream = stream.new_empty(stream.shape) if update else stream
    output = stream.new_empty(stream.shape)
    rows, inner, scale = update or (None, None, 1.0)
    weight, epsilon, _ = inner or (None, 0.0, 0.0)
    numbers = epsilon, scale, norm.epsilon, norm.offset
    _norm(stream, rows, weight, norm.weight, new_stream if update else None, output, *numbers)
    return new_stream, output


@operator(
    "_norm(Tensor stream, Tensor? update, Tensor? update_weight, Tensor weight,"
    " Tensor(a!)? new_stream, Tensor(b!) output, float update_epsilon, float update_scale,"
    " float epsilon, float offset) -> ()"
)
def _norm(stream: Tensor, update: Tensor | None, weight: Tensor | None, *rest: object) -> None:
    tokens, size = stream.shape
    block = triton.next_power_of_2(size)
    norm_kernel[(tokens,)](
        stream, update, weight, *rest, size, block, update is not None, weight is not None,
        num_warps=min(max(block // 512, 1), 16),
    )  # fmt: skip


def rotate_and_store(
    q: Tensor, k: Tensor, v: Tensor, query_norm: Norm | None, key_norm: Norm | None,
    angles: Tensor | None, pool: Tensor, slots: Tensor,
) -> Tensor:  # fmt: skip
    """Norm and rotate each head of `q` and `k`, and write the keys and values to their slots.

    Takes [tokens, heads * size], and returns the queries as [1, heads, tokens, size].
    """
    query = q.new_empty((1, len(q), 2 * q.shape[1] // pool.shape[3], pool.shape[3] // 2))
    query_weight, query_epsilon, offset = query_norm or (None, 0.0, 0.0)
    key_weight, key_epsilon, _ = key_norm or (None, 0.0, 0.0)
    numbers = query_epsilon, key_epsilon, offset
    _rotate(q, k, v, query_weight, key_weight, angles, query, pool, slots, *numbers)
    return query.transpose(1, 2)


@operator(
    "_rotate(Tensor q, Tensor k, Tensor v, Tensor? query_weight, Tensor? key_weight,"
    " Tensor? angles, Tensor(a!) query, Tensor(b!) pool, Tensor slots, float query_epsilon,"
    " float key_epsilon, float offset) -> ()"
)
def _rotate(
    q: Tensor, k: Tensor, v: Tensor, query_weight: Tensor | None, key_weight: Tensor | None,
    angles: Tensor | None, query: Tensor, pool: Tensor, slots: Tensor, *numbers: float,
) -> None:  # fmt: skip
    _, tokens, heads, size = query.shape
    key_heads = pool.shape[1]
    block = triton.next_power_of_2(size)
    pairs = 0 if angles is None else angles.shape[2]
    together = max(_ROTATE_BLOCK // block, 1)
    rotate_kernel[triton.cdiv(tokens, together), heads + key_heads](
        q, k, v, query_weight, key_weight, *((q, q) if angles is None else angles), query, pool,
        slots, tokens, *numbers, q.stride(0), k.stride(0), v.stride(0), pool.stride(1),
        heads, size, pairs, query_weight is not None, together, block,
    )  # fmt: skip


def gate(activation: str, first: Tensor, partner: Tensor) -> Tensor:
    """``activation(first) * partner``. It is "silu", "gelu_tanh", "sigmoid" or ""."""
    output = first.new_empty(first.shape)
    _gate(first, partner, output, activation)
    return output


@operator("_gate(Tensor gate, Tensor partner, Tensor(a!) output, str activation) -> ()")
def _gate(first: Tensor, partner: Tensor, output: Tensor, activation: str) -> None:
    rows, size = first.shape
    gate_kernel[rows, triton.cdiv(size, _GATE_BLOCK)](
        first, partner, output, first.stride(0), partner.stride(0),
        size, _GATE_BLOCK, activation,
    )  # fmt: skip
