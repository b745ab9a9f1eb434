"""Tree attention in Triton, for all queries that are in no chain. It reads the KV pool in place.

A program takes one piece of work for one key head: a tile of queries, and a range of the tile's
keys. A lane is a (query, grouped head) pair, so a shared key is read once for all of them. A tile
with many keys is cut into several pieces, whose partial results a second kernel merges.

All that changes from step to step is in `words`, so a CUDA graph can replay the launches.
``words[n]`` says where plan n begins (see csrc/cpu/gpu_plan.h), and a plan is:

    the numbers of pieces, of merges and of keys
    for each piece: first query, queries, first key, end of keys, its partial result or -1
    for each merge: first query, queries, first partial result, partial results
    each key's slot
    for each key, the bits of the tile's queries that see it
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from pyuqfast.engine.kernels.operators import operator


@triton.jit(do_not_specialize=["tokens"])
def store_kernel(
    key, value, pool, slots, tokens,
    key_head_stride, key_token_stride, value_head_stride, value_token_stride, pool_head_stride,
    KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    token = (tl.program_id(0) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)).to(tl.int64)[:, None]
    head = tl.program_id(1).to(tl.int64)
    d = tl.arange(0, BLOCK)[None, :]
    slot = tl.load(slots + token, token < tokens, other=-1)  # a graph's padding has none either
    to = pool + head * pool_head_stride + slot * (KEY_SIZE + VALUE_SIZE) + d
    rows = key + head * key_head_stride + token * key_token_stride
    real = (slot >= 0) & (d < KEY_SIZE)
    tl.store(to, tl.load(rows + d, real), real)
    rows = value + head * value_head_stride + token * value_token_stride
    real = (slot >= 0) & (d < VALUE_SIZE)
    tl.store(to + KEY_SIZE, tl.load(rows + d, real), real)


@triton.jit(do_not_specialize=["plan_number"])
def attend_kernel(
    query, pool, output, partial_sums, partial_states, sinks, words, plan_number, scale, softcap,
    query_head_stride, query_token_stride, pool_head_stride,
    HEADS: tl.constexpr, GROUP: tl.constexpr, TILE: tl.constexpr,
    KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr, CAPPED: tl.constexpr, SINKS: tl.constexpr,
    BLOCK_LANES: tl.constexpr, BLOCK_KEYS: tl.constexpr,
    BLOCK_KEY_SIZE: tl.constexpr, BLOCK_VALUE_SIZE: tl.constexpr,
):  # fmt: skip
    plan = words + tl.load(words + plan_number)
    pieces = tl.load(plan)
    key_slots = plan + 3 + 5 * pieces + 4 * tl.load(plan + 1)
    seen_by = key_slots + tl.load(plan + 2)
    pool += tl.program_id(1).to(tl.int64) * pool_head_stride
    lane = tl.program_id(2) * BLOCK_LANES + tl.arange(0, BLOCK_LANES)
    member = lane // GROUP
    head = tl.program_id(1) * GROUP + lane % GROUP
    k = tl.arange(0, BLOCK_KEY_SIZE)[None, :]
    v = tl.arange(0, BLOCK_VALUE_SIZE)[None, :]

    for number in range(tl.program_id(0), pieces, tl.num_programs(0)):
        piece = plan + 3 + 5 * number
        token = (tl.load(piece) + member).to(tl.int64)
        live = member < tl.load(piece + 1)
        end = tl.load(piece + 3)
        partial = tl.load(piece + 4)
        rows = query + head.to(tl.int64) * query_head_stride + token * query_token_stride
        q = tl.load(rows[:, None] + k, live[:, None] & (k < KEY_SIZE), other=0.0)
        bit = tl.where(live, 1 << (member & 31), 0)

        top = tl.full([BLOCK_LANES], -1e30, tl.float32)  # finite, to avoid -inf - -inf
        total = tl.zeros([BLOCK_LANES], tl.float32)
        sums = tl.zeros([BLOCK_LANES, BLOCK_VALUE_SIZE], tl.float32)
        for first in range(tl.load(piece + 2), end, BLOCK_KEYS):
            index = first + tl.arange(0, BLOCK_KEYS)
            real = index < end
            slots = tl.load(key_slots + index, real, other=0).to(tl.int64)
            at = pool + slots[:, None] * (KEY_SIZE + VALUE_SIZE)
            keys = tl.load(at + k, real[:, None] & (k < KEY_SIZE), other=0.0)
            # By default float32 would be multiplied as TF32, which has 10 bits.
            scores = tl.dot(q, tl.trans(keys), input_precision="ieee") * scale
            if CAPPED:
                scores = softcap * (2 * tl.sigmoid(2 * scores / softcap) - 1)
            visible = (bit[:, None] & tl.load(seen_by + index, real, other=0)[None, :]) != 0
            scores = tl.where(visible, scores, float("-inf"))
            new_top = tl.maximum(top, tl.max(scores, 1))
            shrink = tl.exp(top - new_top)
            weights = tl.exp(scores - new_top[:, None])
            values = tl.load(at + KEY_SIZE + v, real[:, None] & (v < VALUE_SIZE), other=0.0)
            sums = tl.dot(
                weights.to(values.dtype), values, sums * shrink[:, None], input_precision="ieee"
            )
            top = new_top
            total = total * shrink + tl.sum(weights, 1)

        wanted = live[:, None] & (v < VALUE_SIZE)
        if partial < 0:
            if SINKS:
                total += tl.exp(tl.load(sinks + head) - top)
            result = (sums / tl.where(live, total, 1.0)[:, None]).to(output.dtype.element_ty)
            tl.store(output + (token * HEADS + head)[:, None] * VALUE_SIZE + v, result, wanted)
        else:
            place = (partial * TILE + member) * HEADS + head
            tl.store(partial_sums + place[:, None] * VALUE_SIZE + v, sums, wanted)
            tl.store(partial_states + 2 * place, top, live)
            tl.store(partial_states + 2 * place + 1, total, live)


@triton.jit(do_not_specialize=["plan_number"])
def merge_kernel(
    output, partial_sums, partial_states, sinks, words, plan_number,
    HEADS: tl.constexpr, TILE: tl.constexpr, VALUE_SIZE: tl.constexpr, SINKS: tl.constexpr,
    BLOCK_PARTS: tl.constexpr, BLOCK_VALUE_SIZE: tl.constexpr,
):  # fmt: skip
    plan = words + tl.load(words + plan_number)
    merges = plan + 3 + 5 * tl.load(plan)
    v = tl.arange(0, BLOCK_VALUE_SIZE)
    for number in range(tl.program_id(0), tl.load(plan + 1) * TILE * HEADS, tl.num_programs(0)):
        merge = merges + 4 * (number // (TILE * HEADS))
        lane = number % (TILE * HEADS)
        if lane < tl.load(merge + 1) * HEADS:
            parts = tl.load(merge + 3)
            top = tl.full([], -1e30, tl.float32)
            total = 0.0
            sums = tl.zeros([BLOCK_VALUE_SIZE], tl.float32)
            for first in range(0, parts, BLOCK_PARTS):
                part = first + tl.arange(0, BLOCK_PARTS)
                real = part < parts
                place = (tl.load(merge + 2) + part) * (TILE * HEADS) + lane
                tops = tl.load(partial_states + 2 * place, real, other=-1e30)
                totals = tl.load(partial_states + 2 * place + 1, real, other=0.0)
                rows = partial_sums + place[:, None] * VALUE_SIZE + v[None, :]
                some = tl.load(rows, real[:, None] & (v < VALUE_SIZE)[None, :], other=0.0)
                new_top = tl.maximum(top, tl.max(tops, 0))
                shrink = tl.exp(top - new_top)
                weights = tl.exp(tops - new_top)
                sums = sums * shrink + tl.sum(some * weights[:, None], 0)
                top = new_top
                total = total * shrink + tl.sum(totals * weights, 0)
            if SINKS:
                total += tl.exp(tl.load(sinks + lane % HEADS) - top)
            row = output + (tl.load(merge).to(tl.int64) * HEADS + lane) * VALUE_SIZE
            tl.store(row + v, (sums / total).to(output.dtype.element_ty), v < VALUE_SIZE)


def block_size(size: int) -> int:
    return max(16, triton.next_power_of_2(size))  # the least that tl.dot takes


def blocks_for(lanes: int, head_size: int, dtype: torch.dtype) -> dict[str, Any]:
    """The largest blocks that fit the registers: see `python -m tests.engine.gpu.compile_ahead`."""
    if dtype == torch.float32:
        warps, stages = (4, 2) if head_size <= 256 else (8, 1)
        return {"BLOCK_LANES": 16, "BLOCK_KEYS": 16, "num_warps": warps, "num_stages": stages}
    if head_size > 256:  # and the 99 KiB of shared memory that sm_86, sm_89 and sm_120 have
        return {"BLOCK_LANES": 32, "BLOCK_KEYS": 16, "num_warps": 8, "num_stages": 2}
    lanes = min(block_size(lanes), 128 if head_size <= 128 else 64)
    keys = 64 if head_size <= 64 else 32
    warps = 8 if lanes * block_size(head_size) > 8192 else 4
    return {"BLOCK_LANES": lanes, "BLOCK_KEYS": keys, "num_warps": warps, "num_stages": 3}


@operator("_store(Tensor key, Tensor value, Tensor(a!) pool, Tensor slots) -> ()")
def store(key: Tensor, value: Tensor, pool: Tensor, slots: Tensor) -> None:
    """Write `key` and `value`, each [1, heads, tokens, size], to the tokens' slots."""
    sizes = key.shape[3], value.shape[3]
    strides = *key.stride()[1:3], *value.stride()[1:3], pool.stride(1)
    _, heads, tokens, _ = key.shape
    block = block_size(max(sizes))
    together = max(2048 // block, 1)
    store_kernel[triton.cdiv(tokens, together), heads](
        key, value, pool, slots, tokens, *strides, *sizes, together, block
    )


@operator(
    "_attend(Tensor query, Tensor pool, Tensor(a!) output, Tensor words, int plan_number, int tile,"
    " int pieces, float scale, float softcap, Tensor? sinks) -> ()"
)
def attend(
    query: Tensor, pool: Tensor, output: Tensor, words: Tensor, plan_number: int, tile: int,
    pieces: int, scale: float, softcap: float, sinks: Tensor | None,
) -> None:  # fmt: skip
    """`tile` and `pieces` are those that the plan was made with."""
    _, heads, tokens, key_size = query.shape
    key_heads = pool.shape[1]
    value_size = output.shape[3]
    group = heads // key_heads
    sums = query.new_empty((2 * pieces, tile, heads, value_size), dtype=torch.float32)
    states = sums.new_empty((2 * pieces, tile, heads, 2))
    shared = output, sums, states, states if sinks is None else sinks, words, plan_number
    constants = {"HEADS": heads, "TILE": tile, "VALUE_SIZE": value_size, "SINKS": sinks is not None}
    constants["BLOCK_VALUE_SIZE"] = block_size(value_size)
    blocks = blocks_for(tile * group, max(key_size, value_size), query.dtype)
    # Programs loop over the pieces, so the grid need not depend on the plan.
    programs = triton.cdiv(tokens, tile) + pieces
    attend_kernel[programs, key_heads, triton.cdiv(tile * group, blocks["BLOCK_LANES"])](
        query, pool, *shared, scale, softcap, *query.stride()[1:3], pool.stride(1),
        GROUP=group, KEY_SIZE=key_size, BLOCK_KEY_SIZE=block_size(key_size), CAPPED=softcap != 0,
        **constants, **blocks,
    )  # fmt: skip
    merge_kernel[(min(2 * pieces * key_heads, tokens * heads),)](
        *shared, BLOCK_PARTS=16, **constants
    )
