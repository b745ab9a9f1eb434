"""From hidden rows to log-probabilities, one tile of logits at a time.

The vocabulary is cut into parts. One operator gives each row's statistics within each part, and its
backward pass makes each tile again. The parts are then merged in plain torch, which autograd
follows. So a part's weights get their whole gradient at once, and no float32 copy of them is kept.
"""

import math
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pyuqfast import reference
from pyuqfast.ops import autograd, operators, products
from pyuqfast.reference import TokenStats

# Rows and columns. On a CPU a tile stays in the cache; on a GPU it must outweigh its launches.
_CPU_TILE = 512, 4096
_GPU_TILE = 4096, 16384
_ELSEWHERE = -1  # a target that is ignored, or lies in another part


def _tile_shape(hidden: Tensor) -> tuple[int, int]:
    """Few rows take wider tiles, since each tile has a fixed cost."""
    rows, columns = _CPU_TILE if hidden.is_cpu else _GPU_TILE
    return (rows // 8, columns * 8) if hidden.shape[0] <= rows // 8 else (rows, columns)


class _Inputs(NamedTuple):
    hidden: Tensor  # [rows, D]
    weight: Tensor
    bias: Tensor | None
    targets: Tensor  # [rows, K]
    softcap: float  # 0 for none
    temperature: float

    def parts(self) -> list[slice]:
        return _slices(len(self.weight), _tile_shape(self.hidden)[1])

    def targets_in(self, part: slice) -> Tensor:
        inside = (self.targets >= part.start) & (self.targets < part.stop)
        return torch.where(inside, self.targets - part.start, _ELSEWHERE)

    def tiles(self, part: slice, buffer: Tensor) -> Iterator[tuple[slice, Tensor]]:
        """The part's logits for some rows. Each tile takes the place of the last."""
        weight = self.weight[part]
        bias = None if self.bias is None else self.bias[part]
        for rows in _slices(len(self.hidden), _tile_shape(self.hidden)[0]):
            hidden = self.hidden[rows]
            tile = buffer[: len(hidden) * len(weight)].view(len(hidden), len(weight))
            products.linear(hidden, weight, bias, tile)
            yield rows, tile.div_(self.softcap).tanh_().mul_(self.softcap) if self.softcap else tile

    def buffer(self, dtype: torch.dtype) -> Tensor:
        rows, columns = _tile_shape(self.hidden)
        size = min(rows, len(self.hidden)) * min(columns, len(self.weight))
        return self.hidden.new_empty(size, dtype=dtype)


def _slices(count: int, size: int) -> list[slice]:
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]


@torch.library.custom_op("pyuqfast::_part_stats", mutates_args=())
def _part_stats(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    softcap: float,
    temperature: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Each target's log-probability in its part; each part's entropy and logsumexp; the argmax."""
    inputs = _Inputs(hidden, weight, bias, targets, softcap, temperature)
    outside = targets[(targets < _ELSEWHERE) | (targets >= len(weight))] if hidden.is_cpu else ()
    for target in outside:
        number = int(target) + (target < 0).item()  # see `token_stats`
        raise ValueError(f"target {number} is out of range for a vocabulary of {len(weight)}.")
    logprob, entropy, logsumexp, _ = (x.zero_() for x in _empty_stats(*inputs))
    places = torch.empty_like(entropy, dtype=torch.int64)
    tops = torch.empty_like(entropy)
    # The native product can keep its sums unrounded, at no cost.
    buffer = inputs.buffer(torch.float32 if hidden.is_cpu else hidden.dtype)
    for i, part in enumerate(inputs.parts()):
        own = inputs.targets_in(part)
        for rows, tile in inputs.tiles(part, buffer):
            stats = TokenStats(*operators.token_stats(tile, own[rows], temperature, _ELSEWHERE))
            logprob[rows] += stats.logprob
            entropy[rows, i] = stats.entropy
            logsumexp[rows, i] = stats.logsumexp
            places[rows, i] = stats.argmax
            tops[rows, i] = tile.gather(1, stats.argmax.clamp(min=0)[:, None])[:, 0]
    best = tops.argmax(1, keepdim=True)
    return (
        logprob,
        entropy,
        logsumexp,
        (best * _tile_shape(hidden)[1] + places.gather(1, best))[:, 0],
    )


@_part_stats.register_fake
def _empty_stats(hidden: Tensor, weight: Tensor, bias: Any, targets: Tensor, *_: float) -> Any:
    rows = hidden.shape[0]
    parts = (weight.shape[0] - 1) // _tile_shape(hidden)[1] + 1
    shapes = targets.shape, (rows, parts), (rows, parts)
    floats = (hidden.new_empty(shape, dtype=torch.float32) for shape in shapes)
    return *floats, targets.new_empty(rows)


@torch.library.custom_op("pyuqfast::_part_grads", mutates_args=())
def _part_grads(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    softcap: float,
    temperature: float,
    grads: list[Tensor],
    wanted: list[bool],
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of `hidden`, `weight` and `bias`, from those of `_part_stats`."""
    inputs = _Inputs(hidden, weight, bias, targets, softcap, temperature)
    of_hidden, of_weight, of_bias = _empty_grads(*inputs, grads, wanted)
    hidden_sums = torch.zeros_like(of_hidden, dtype=torch.float32)
    buffer = inputs.buffer(hidden.dtype)
    for i, part in enumerate(inputs.parts()):
        own = inputs.targets_in(part)
        sums = [torch.zeros_like(x[part], dtype=torch.float32) for x in (of_weight, of_bias)]
        for rows, tile in inputs.tiles(part, buffer):
            given = grads[0][rows], grads[1][rows, i], grads[2][rows, i]
            grad = operators.gradient(tile, own[rows], temperature, _ELSEWHERE, *given)
            if softcap:  # the slope of tanh
                grad.addcmul_(grad, tile.div_(softcap).square_(), value=-1)
            if wanted[0]:
                products.add_product(hidden_sums[rows], grad, weight[part])
            if wanted[1]:
                products.add_product(sums[0], grad.T, hidden[rows])
            if wanted[2]:
                sums[1] += grad.sum(0, dtype=torch.float32)
        of_weight[part], of_bias[part] = sums
    return of_hidden.copy_(hidden_sums), of_weight, of_bias


@_part_grads.register_fake
def _empty_grads(hidden: Tensor, weight: Tensor, *others: Any) -> Any:
    shapes = (hidden.shape, weight.shape, weight.shape[:1])
    wanted = others[-1]
    return tuple(hidden.new_empty(s if w else (0,)) for s, w in zip(shapes, wanted, strict=True))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.save_for_backward(*inputs[:4])
    ctx.options = inputs[4:]


def _backward(ctx: Any, *grads: Tensor) -> autograd.Grads:
    inputs = _Inputs(*ctx.saved_tensors, *ctx.options)
    wanted = list(ctx.needs_input_grad[:3])
    if torch.is_grad_enabled():
        leaves = [x for x, w in zip(inputs[:3], wanted, strict=True) if w and x is not None]
        found = iter(autograd.differentiably(_plain_part_stats(inputs), grads[:3], leaves))
        return *(next(found) if w else None for w in wanted), None, None, None
    results = _part_grads(*inputs, list(grads[:3]), wanted)
    return *(x if w else None for x, w in zip(results, wanted, strict=True)), None, None, None


_part_stats.register_autograd(_backward, setup_context=_save)


def _plain_part_stats(inputs: _Inputs) -> list[Tensor]:
    logits = reference.logits_of(*inputs[:3], inputs.softcap)
    each = (
        reference.token_stats(
            logits[:, part], inputs.targets_in(part), inputs.temperature, _ELSEWHERE
        )
        for part in inputs.parts()
    )
    logprob, entropy, _, logsumexp = (torch.stack(x, -1) for x in zip(*each, strict=True))
    return [logprob.sum(-1), entropy, logsumexp]


def token_stats(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    bias: Tensor | None,
    softcap: float | None,
    temperature: float,
    ignore_index: int,
) -> TokenStats:
    """`ops.linear_token_stats`, for checked arguments."""
    shape = hidden.shape[:-1]
    vocab = weight.shape[0]
    rows = math.prod(shape)
    several = targets.dim() == hidden.dim()
    flat = targets.long().reshape(rows, targets.shape[-1] if several else 1)
    ignored = flat == ignore_index
    known = flat.clamp(0, vocab - 1)
    # Other negative targets move down by one, so that none is taken for an ignored one.
    marked = torch.where(ignored, _ELSEWHERE, flat - (flat < 0).long())
    # A part of only -inf would be undefined, so a bias that bars tokens is made finite.
    barring = None if softcap else bias
    if barring is not None:
        bias = barring.clamp(min=torch.finfo(barring.dtype).min / 2)
    hidden = hidden.reshape(rows, hidden.shape[-1])
    with torch.autocast(hidden.device.type, enabled=False) if not hidden.is_meta else nullcontext():
        within, entropies, logsumexps, argmax = _part_stats(
            hidden,
            weight,
            bias,
            marked,
            softcap or 0.0,
            temperature,
        )

    # In float64, so that a near-certain token's log-probability keeps its precision.
    wide = reference.widest_float(logsumexps)
    sums = logsumexps.to(wide).clamp(min=torch.finfo(wide).min / 2)
    shares = sums.log_softmax(1)
    logsumexp = sums.logsumexp(1)
    entropy = (shares.exp() * (entropies - shares)).sum(1)
    logprob = within + shares.gather(1, known // _tile_shape(hidden)[1])
    if barring is not None:
        logprob = logprob + barring[known].where(barring[known] == -math.inf, 0.0)
    logprob = logprob.masked_fill(known != flat, math.nan).masked_fill(ignored, 0.0)
    return TokenStats(
        logprob.float().reshape(targets.shape),
        entropy.float().reshape(shape),
        argmax.masked_fill(logsumexp.isnan(), -1).reshape(shape),
        logsumexp.float().reshape(shape),
    )
