"""Attention for chains of tokens, such as a prompt or a path that is scored, in Triton.

In a chain each token is the child of the one before. Its keys are its last token's ancestors in the
order of their positions, so a position alone says who sees a key. That allows FlashAttention's
large blocks. A program takes one block of queries for one head.

``words[0]`` says where the plan begins (see csrc/cpu/gpu_plan.h), and the plan is:

    the number of blocks
    for each block: first query, queries, the first query's position, where its chain's keys begin
    for each chain, the slots of its keys
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from pyuqfast.engine.kernels.attention_kernel import block_size
from pyuqfast.engine.kernels.operators import operator


@triton.jit
def attend_to_range(
    q, top, total, sums, pool, key_slots, start, end, position, window, scale, softcap,
    KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr, CAPPED: tl.constexpr, MASKED: tl.constexpr,
    BLOCK_KEYS: tl.constexpr, BLOCK_KEY_SIZE: tl.constexpr, BLOCK_VALUE_SIZE: tl.constexpr,
):  # fmt: skip
    """Unless MASKED, the range is whole blocks of keys that every query sees."""
    k = tl.arange(0, BLOCK_KEY_SIZE)[None, :]
    v = tl.arange(0, BLOCK_VALUE_SIZE)[None, :]
    for first in range(start, end, BLOCK_KEYS):
        index = first + tl.arange(0, BLOCK_KEYS)
        # Past the end, the last key is read again: it has been written, and is masked below.
        slots = tl.load(key_slots + tl.minimum(index, end - 1)).to(tl.int64)
        at = pool + slots[:, None] * (KEY_SIZE + VALUE_SIZE)
        keys = tl.load(at + k, k < KEY_SIZE, other=0.0)
        scores = tl.dot(q, tl.trans(keys), input_precision="ieee") * scale
        if CAPPED:
            scores = softcap * (2 * tl.sigmoid(2 * scores / softcap) - 1)
        if MASKED:
            distance = position[:, None] - index[None, :]
            scores = tl.where((distance >= 0) & (distance < window), scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        shrink = tl.exp(top - new_top)
        weights = tl.exp(scores - new_top[:, None])
        values = tl.load(at + KEY_SIZE + v, v < VALUE_SIZE, other=0.0)
        sums = tl.dot(
            weights.to(values.dtype), values, sums * shrink[:, None], input_precision="ieee"
        )
        top = new_top
        total = total * shrink + tl.sum(weights, 1)
    return top, total, sums


@triton.jit(do_not_specialize=["window"])
def chain_kernel(
    query, pool, output, sinks, words, window, scale, softcap,
    query_head_stride, query_token_stride, pool_head_stride,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr,
    CAPPED: tl.constexpr, SINKS: tl.constexpr, BLOCK_QUERIES: tl.constexpr,
    BLOCK_KEYS: tl.constexpr, BLOCK_KEY_SIZE: tl.constexpr, BLOCK_VALUE_SIZE: tl.constexpr,
):  # fmt: skip
    plan = words + tl.load(words)
    head = tl.program_id(0).to(tl.int64)
    blocks = tl.load(plan)
    skipped = tl.program_id(2) * BLOCK_QUERIES
    pool += head // GROUP * pool_head_stride
    for number in range(tl.program_id(1), blocks, tl.num_programs(1)):
        block = plan + 1 + 4 * number
        count = tl.minimum(tl.load(block + 1) - skipped, BLOCK_QUERIES)
        if count > 0:
            member = tl.arange(0, BLOCK_QUERIES)
            first = tl.load(block + 2) + skipped
            token = (tl.load(block) + skipped + member).to(tl.int64)
            live = member < count
            k = tl.arange(0, BLOCK_KEY_SIZE)[None, :]
            v = tl.arange(0, BLOCK_VALUE_SIZE)[None, :]
            rows = query + head * query_head_stride + token * query_token_stride
            q = tl.load(rows[:, None] + k, live[:, None] & (k < KEY_SIZE), other=0.0)
            key_slots = plan + 1 + 4 * blocks + tl.load(block + 3)
            position = first + member

            top = tl.full([BLOCK_QUERIES], -1e30, tl.float32)  # finite, to avoid -inf - -inf
            total = tl.zeros([BLOCK_QUERIES], tl.float32)
            sums = tl.zeros([BLOCK_QUERIES, BLOCK_VALUE_SIZE], tl.float32)
            start = tl.maximum(first + 1 - window, 0)
            end = first + count
            seen_by_all = tl.where(end <= window, first // BLOCK_KEYS * BLOCK_KEYS, start)
            top, total, sums = attend_to_range(
                q, top, total, sums, pool, key_slots, start, seen_by_all, position, window, scale,
                softcap, KEY_SIZE, VALUE_SIZE, CAPPED, False, BLOCK_KEYS, BLOCK_KEY_SIZE,
                BLOCK_VALUE_SIZE,
            )  # fmt: skip
            top, total, sums = attend_to_range(
                q, top, total, sums, pool, key_slots, seen_by_all, end, position, window, scale,
                softcap, KEY_SIZE, VALUE_SIZE, CAPPED, True, BLOCK_KEYS, BLOCK_KEY_SIZE,
                BLOCK_VALUE_SIZE,
            )  # fmt: skip

            if SINKS:
                total += tl.exp(tl.load(sinks + head) - top)
            result = (sums / tl.where(live, total, 1.0)[:, None]).to(output.dtype.element_ty)
            to = output + (token * HEADS + head)[:, None] * VALUE_SIZE + v
            tl.store(to, result, live[:, None] & (v < VALUE_SIZE))


def blocks_for(head_size: int, dtype: torch.dtype) -> dict[str, Any]:
    """The largest blocks that fit the registers: see `python -m tests.engine.gpu.compile_ahead`."""
    if dtype == torch.float32:
        warps, stages = (4, 2) if head_size <= 256 else (8, 1)
        return {"BLOCK_QUERIES": 16, "BLOCK_KEYS": 16, "num_warps": warps, "num_stages": stages}
    if head_size > 256:  # and the 99 KiB of shared memory that sm_86, sm_89 and sm_120 have
        return {"BLOCK_QUERIES": 32, "BLOCK_KEYS": 16, "num_warps": 8, "num_stages": 2}
    queries, keys = (128, 64) if head_size <= 128 else (64, 32)
    return {"BLOCK_QUERIES": queries, "BLOCK_KEYS": keys, "num_warps": 8, "num_stages": 3}


@operator(
    "_attend_in_chains(Tensor query, Tensor pool, Tensor(a!) output, Tensor words, int block,"
    " int window, float scale, float softcap, Tensor? sinks) -> ()"
)
def attend(
    query: Tensor, pool: Tensor, output: Tensor, words: Tensor, block: int, window: int,
    scale: float, softcap: float, sinks: Tensor | None,
) -> None:  # fmt: skip
    """`block` is the most queries in one of the plan's blocks. A `window` of 0 is none."""
    _, heads, tokens, key_size = query.shape
    value_size = output.shape[3]
    blocks = blocks_for(max(key_size, value_size), query.dtype)
    # Programs loop over the plan's blocks, so the grid need not depend on the plan.
    grid = heads, triton.cdiv(2 * tokens, block), triton.cdiv(block, blocks["BLOCK_QUERIES"])
    chain_kernel[grid](
        query, pool, output, sinks, words, window or 1 << 30, scale, softcap,
        *query.stride()[1:3], pool.stride(1),
        HEADS=heads, GROUP=heads // pool.shape[1], KEY_SIZE=key_size, VALUE_SIZE=value_size,
        CAPPED=softcap != 0, SINKS=sinks is not None, BLOCK_KEY_SIZE=block_size(key_size),
        BLOCK_VALUE_SIZE=block_size(value_size), **blocks,
    )  # fmt: skip
