"""Convolutions and recurrent layers over the token tree, in Triton.

They follow the plan of csrc/cpu/history_plan.h, by the method of csrc/cpu/recurrence.h. All that
changes from step to step is in that plan, so a CUDA graph can replay the launches. Here the pool
holds the logarithms of the decays.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from pyuqfast.engine.kernels.attention_kernel import block_size
from pyuqfast.engine.kernels.operators import operator
from pyuqfast.engine.kernels.spec import Filter, Recurrent
from pyuqfast.engine.kernels.triton_tiles import PlanAddress

_BLOCK_TOKENS = 8
_BLOCK_CHANNELS = 256
_BLOCK_VALUES = 32
_WARPS = 4  # With more, Triton has miscompiled such transposed products for Hopper.
_MOST_PROGRAMS = 128  # for each head and block of its values. They loop over the groups.


@triton.jit(do_not_specialize=["plan_number", "tokens"])
def convolve_kernel(
    x, weight, bias, windows, output, words, plan_number, tokens, stride,
    CHANNELS: tl.constexpr, WINDOW: tl.constexpr, BIASED: tl.constexpr, SILU: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    plan = words + tl.load(words + plan_number)
    token = (tl.program_id(0) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)).to(tl.int64)[:, None]
    c = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    live = token < tl.load(plan)
    real = c < CHANNELS
    entry = plan + 3 + token * (WINDOW + 2)
    own = tl.load(x + token * stride + c, live & real, other=0.0)
    nearest = weight + c * (WINDOW + 1) + WINDOW
    sums = own.to(tl.float32) * tl.load(nearest, real, other=0.0).to(tl.float32)
    for i in tl.static_range(WINDOW):
        source = tl.load(entry + i, live, other=-1).to(tl.int64)
        kept = tl.load(windows + source * CHANNELS + c, (source >= 0) & real, other=0.0)
        fresh = tl.load(x + (-2 - source) * stride + c, (source < -1) & real, other=0.0)
        factor = tl.load(nearest - 1 - i, real, other=0.0).to(tl.float32)
        sums += (kept.to(tl.float32) + fresh.to(tl.float32)) * factor
    if BIASED:
        sums += tl.load(bias + c, real, other=0.0).to(tl.float32)
    if SILU:
        sums *= tl.sigmoid(sums)
    tl.store(
        output + token * CHANNELS + c, sums.to(output.dtype.element_ty), (token < tokens) & real
    )
    slot = tl.load(entry + WINDOW, live, other=-1).to(tl.int64)
    tl.store(windows + slot * CHANNELS + c, own, (slot >= 0) & real)


@triton.jit
def either(source, kept, kept_stride, fresh, fresh_stride, real):
    """The rows that `source` names, from the pool or from this pass."""
    old = tl.load(kept + source * kept_stride, (source >= 0) & real, other=0.0)
    new = tl.load(fresh + (-2 - source) * fresh_stride, (source < -1) & real, other=0.0)
    return old.to(tl.float32) + new.to(tl.float32)


@triton.jit
def decays_of(source, decays, new_decays, HEADS: tl.constexpr):
    """Return how far each of 16 records has decayed by the last, and how far earlier ones have."""
    logs = either(source, decays, HEADS, new_decays, HEADS, source != -1)
    j = tl.arange(0, 16)
    later = tl.sum(tl.where(j[None, :] > j[:, None], logs[None, :], 0.0), 1)
    return tl.exp(later), tl.exp(tl.sum(logs, 0))


@triton.jit(do_not_specialize=["plan_number"])
def recur_kernel(
    query, key, value, step, strength, log_rates, step_biases, skips, new_decays, output,
    records, decays, states, words, plan_number, least_step, most_step, stride, step_stride,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr,
    STATE_WIDTH: tl.constexpr, WINDOW: tl.constexpr, DELTA_RULE: tl.constexpr,
    PRECISION: tl.constexpr, BLOCK_KEY: tl.constexpr, BLOCK_VALUES: tl.constexpr,
):  # fmt: skip
    plan = words + tl.load(words + plan_number)
    head = tl.program_id(0)
    starts = plan + 3 + tl.load(plan) * (WINDOW + 2)
    groups = tl.load(plan + 1)
    r = tl.arange(0, 16)
    k = tl.arange(0, BLOCK_KEY)[None, :]
    v = tl.program_id(1) * BLOCK_VALUES + tl.arange(0, BLOCK_VALUES)[None, :]
    is_key = k < KEY_SIZE
    is_value = v < VALUE_SIZE
    RECORD: tl.constexpr = HEADS // GROUP * KEY_SIZE + HEADS * VALUE_SIZE
    records += head // GROUP * (KEY_SIZE + GROUP * VALUE_SIZE)
    kept_keys = records + k
    kept_updates = records + KEY_SIZE + head % GROUP * VALUE_SIZE + v
    keys = key + head // GROUP * KEY_SIZE + k
    values = value + head * VALUE_SIZE + v
    depth = tl.arange(0, BLOCK_KEY)[:, None]
    in_state = (head * KEY_SIZE + depth) * STATE_WIDTH + v
    is_state = (depth < KEY_SIZE) & is_value

    for group in range(tl.program_id(2), groups, tl.num_programs(2)):
        for number in range(tl.load(starts + group), tl.load(starts + group + 1)):
            block = starts + groups + 1 + 7 * number
            slot = tl.load(block).to(tl.int64)
            sources = plan + tl.load(block + 1)
            ancestors = tl.load(block + 2)
            folded = tl.load(block + 3)
            at = states + slot * (HEADS * KEY_SIZE * STATE_WIDTH) + in_state
            state = tl.load(at, is_state & (slot >= 0), other=0.0)
            for first in range(0, folded, 16):
                source = tl.load(sources + first + r, first + r < folded, other=-1).to(tl.int64)
                weights, whole = decays_of(source, decays + head, new_decays + head, HEADS)
                some = either(source[:, None], kept_keys, RECORD, keys, stride, is_key)
                more = either(source[:, None], kept_updates, RECORD, values, stride, is_value)
                state = tl.dot(
                    tl.trans(some),
                    more * weights[:, None],
                    state * whole,
                    input_precision=PRECISION,
                )
            tl.debug_barrier()  # the checkpoint may be replaced in its place
            to = tl.load(block + 4).to(tl.int64) * (HEADS * KEY_SIZE * STATE_WIDTH)
            tl.store(states + to + in_state, state, is_state & (folded > 0))

            count = tl.load(block + 6)
            row = (tl.load(block + 5) + r).to(tl.int64)
            live = r < count
            rows = row[:, None]
            is_row = live[:, None]
            at_query = query + head // GROUP * KEY_SIZE + k + rows * stride
            q = tl.load(at_query, is_row & is_key, other=0.0).to(tl.float32)
            stored_keys = tl.load(keys + rows * stride, is_row & is_key, other=0.0)
            own_keys = stored_keys.to(tl.float32)
            if DELTA_RULE:
                q *= tl.rsqrt((tl.sum(q * q, 1) + 1e-6) * KEY_SIZE)[:, None]
                unit = tl.rsqrt(tl.sum(own_keys * own_keys, 1) + 1e-6)
                key_read = tl.dot(own_keys, state, input_precision=PRECISION)
            read = tl.dot(q, state, input_precision=PRECISION)
            for first in range(folded, ancestors, 16):
                source = tl.load(sources + first + r, first + r < ancestors, other=-1).to(tl.int64)
                weights, whole = decays_of(source, decays + head, new_decays + head, HEADS)
                across = tl.trans(either(source[:, None], kept_keys, RECORD, keys, stride, is_key))
                more = either(source[:, None], kept_updates, RECORD, values, stride, is_value)
                more *= weights[:, None]
                scores = tl.dot(q, across, input_precision=PRECISION)
                read = tl.dot(scores, more, read * whole, input_precision=PRECISION)
                if DELTA_RULE:
                    scores = tl.dot(own_keys, across, input_precision=PRECISION)
                    key_read = tl.dot(scores, more, key_read * whole, input_precision=PRECISION)

            raw = tl.load(step + row * step_stride + head, live, other=0.0).to(tl.float32)
            raw += tl.load(step_biases + head).to(tl.float32)
            # softplus. Its series keeps the precision of small steps, which make a state last.
            e = tl.exp(-tl.abs(raw))
            soft = tl.where(e < 0.01, e * (1 - e * (0.5 - e / 3)), tl.log(1 + e)) + tl.maximum(
                raw, 0
            )
            steps = tl.minimum(tl.maximum(soft, least_step), most_step)
            logs = tl.where(live, -tl.exp(tl.load(log_rates + head).to(tl.float32)) * steps, 0.0)
            since_start = tl.exp(tl.cumsum(logs, 0))[:, None]
            is_earlier = r[:, None] > r[None, :]
            between = tl.exp(tl.cumsum(tl.where(is_earlier, logs[:, None], 0.0), 0))
            given = tl.load(values + rows * stride, is_row & is_value, other=0.0).to(tl.float32)
            if DELTA_RULE:
                raw = tl.load(strength + row * step_stride + head, live, other=0.0).to(tl.float32)
                scale = (tl.sigmoid(raw) * unit)[:, None]
                unit_keys = own_keys * unit[:, None]
                updates = scale * (given - since_start * unit[:, None] * key_read)
                overlaps = tl.dot(unit_keys, tl.trans(own_keys), input_precision=PRECISION)
                overlaps = tl.where(is_earlier, scale * between * overlaps, 0.0)
                for j in range(count - 1):  # each update corrects for those before it
                    done = tl.sum(tl.where(r[:, None] == j, updates, 0.0), 0)
                    effect = tl.sum(tl.where(r[None, :] == j, overlaps, 0.0), 1)
                    updates -= effect[:, None] * done[None, :]
                read *= since_start
            else:
                updates = steps[:, None] * given
                read = read * since_start + tl.load(skips + head).to(tl.float32) * given
            scores = tl.dot(q, tl.trans(own_keys), input_precision=PRECISION) * between
            scores = tl.where(r[:, None] >= r[None, :], scores, 0.0)
            read = tl.dot(scores, updates, read, input_precision=PRECISION)

            kind = output.dtype.element_ty
            tl.store(
                output + (rows * HEADS + head) * VALUE_SIZE + v, read.to(kind), is_row & is_value
            )
            tl.debug_barrier()  # each value has been read before its update takes its place
            tl.store(values + rows * stride, updates.to(kind), is_row & is_value)
            tl.store(new_decays + row * HEADS + head, logs, live)
            kept = tl.load(plan + 3 + row * (WINDOW + 2) + WINDOW + 1, live, other=-1).to(tl.int64)
            tl.store(decays + kept * HEADS + head, logs, kept >= 0)
            tl.store(
                kept_updates + kept[:, None] * RECORD,
                updates.to(kind),
                (kept[:, None] >= 0) & is_value,
            )
            is_first = (head % GROUP == 0) & (tl.program_id(1) == 0)
            tl.store(
                kept_keys + kept[:, None] * RECORD,
                stored_keys,
                (kept[:, None] >= 0) & is_key & is_first,
            )
            tl.debug_barrier()  # the next block reads all that


def convolve(
    x: Tensor, taps: Filter, windows: Tensor, plan: PlanAddress, *, silu: bool = False
) -> Tensor:
    """`x` is [tokens, channels]. The rows that the plan keeps go to `windows`."""
    output = x.new_empty(x.shape)
    _convolve(x, *taps, windows, output, *plan, silu)
    return output


@operator(
    "_convolve(Tensor x, Tensor weight, Tensor? bias, Tensor(a!) windows, Tensor(b!) output,"
    " Tensor words, int plan_number, bool silu) -> ()"
)
def _convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, windows: Tensor, output: Tensor, words: Tensor,
    plan_number: int, silu: bool,
) -> None:  # fmt: skip
    tokens, channels = x.shape
    convolve_kernel[triton.cdiv(tokens, _BLOCK_TOKENS), triton.cdiv(channels, _BLOCK_CHANNELS)](
        x, weight, bias, windows, output, words, plan_number, tokens, x.stride(0),
        channels, weight.shape[-1] - 1, bias is not None, silu, _BLOCK_TOKENS, _BLOCK_CHANNELS,
    )  # fmt: skip


def recur(
    mixer: Recurrent,
    given: Tensor,
    channels: Tensor,
    memory: Sequence[Tensor],
    plan: PlanAddress,
    output: Tensor,
) -> None:
    """`given` is the mixer's input, and `channels` the convolution's output, which is used up.

    `memory` is the records, decays and states. The rows that pad a graph's bucket are not written.
    """
    at = mixer.shape.layout
    new_decays = given.new_empty((len(given), mixer.shape.heads), dtype=torch.float32)
    inputs = [channels[:, first:] for first in (at.query, at.key, at.value)]
    inputs += [given[:, at.step :], given[:, at.strength :], mixer.log_rates, mixer.step_biases]
    sizes = [*mixer.shape[1:], mixer.filter.weight.shape[-1] - 1]
    limits = mixer.least_step, min(mixer.most_step, 1e30)
    _recur(*inputs, mixer.skips, new_decays, output, *memory, *plan, *limits, sizes)


@operator(
    "_recur(Tensor query, Tensor key, Tensor(a!) value, Tensor step, Tensor strength,"
    " Tensor log_rates, Tensor step_biases, Tensor? skips, Tensor(b!) new_decays,"
    " Tensor(c!) output, Tensor(d!) records, Tensor(e!) decays, Tensor(f!) states, Tensor words,"
    " int plan_number, float least_step, float most_step, int[] sizes) -> ()"
)
def _recur(*arguments: Any) -> None:
    *arguments_of_kernel, (heads, key_heads, key_size, value_size, window) = arguments
    query, step, skips, states = (arguments[i] for i in (0, 3, 7, 12))
    # Without tensor cores a product needs more registers.
    block = min(block_size(value_size), _BLOCK_VALUES // (2 if query.dtype == torch.float32 else 1))
    # With the groups on the last axis, all the programs of the first group start first. A prompt
    # is one long group, and most other programs then have nothing to do.
    recur_kernel[heads, triton.cdiv(value_size, block), min(len(query), _MOST_PROGRAMS)](
        *arguments_of_kernel, query.stride(0), step.stride(0),
        heads, heads // key_heads, key_size, value_size, states.shape[-1], window, skips is None,
        "ieee" if query.dtype == torch.float32 else "tf32", block_size(key_size), block,
        num_warps=_WARPS, num_stages=1,
    )  # fmt: skip
