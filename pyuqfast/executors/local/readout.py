"""What tasks read from rows of logits, gathered so that a step waits for the device once."""

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pyuqfast import ops
from pyuqfast.executors.local import sampler
from pyuqfast.executors.local.backend import Backend
from pyuqfast.executors.local.transfer import to_device
from pyuqfast.requests import TokenSet

Values = NDArray[np.float64]  # [reads, 4], with these columns:
LOGPROB, ENTROPY, LIKELIEST, DRAWN = range(4)
_Rows = NDArray[np.int64]
_Columns = dict[int, Tensor]

_SET_ROWS = 16  # masked copies of this many rows stay in the processor's cache


def _picked(logits: Tensor, rows: Tensor, tokens: Tensor, with_stats: bool) -> _Columns:
    offsets = torch.arange(len(rows) + 1, device=logits.device)
    columns = {LOGPROB: ops.ragged_logprobs(logits, rows, tokens, offsets)}
    if with_stats:
        stats = ops.token_stats(logits, tokens.new_empty((len(logits), 0)))
        columns |= {ENTROPY: stats.entropy[rows], LIKELIEST: stats.argmax[rows]}
    return columns


@dataclass(frozen=True)
class Pick:
    """The log-probability of the token that is a read's argument."""

    with_stats: bool = False

    def __call__(self, logits: Tensor, rows: _Rows, tokens: Values) -> _Columns:
        places, targets = to_device([rows, tokens], logits.device)
        return _picked(logits, places, targets, self.with_stats)


@dataclass(frozen=True)
class Mass:
    """The log-probability that the next token is one of `tokens`."""

    tokens: TokenSet

    def __call__(self, logits: Tensor, rows: _Rows, _: Values) -> _Columns:
        sums = []
        for some in to_device(rows, logits.device).split(_SET_ROWS):
            split = logits.index_select(0, some)[:, None] + _biases(self.tokens, logits.device)
            sums.append(ops.token_stats(split, some.new_empty((len(some), 2, 0))).logsumexp)
        inside, outside = torch.cat(sums).unbind(1)
        # Unlike inside - logsumexp(all), this is precise when the set is near certain.
        mass = torch.nn.functional.logsigmoid(inside - outside)
        return {LOGPROB: mass.masked_fill(mass < -1e29, -math.inf)}


@functools.lru_cache(32)
def _biases(tokens: TokenSet, device: torch.device) -> Tensor:
    """[2, V]: added to logits, row 0 keeps the members and row 1 the others."""
    members = np.frombuffer(tokens, np.bool_)
    # Finite, since a row of only -inf is undefined. exp makes it exactly 0 all the same.
    return to_device(np.where([members, ~members], 0.0, -1e30), device, np.float32)


@dataclass(frozen=True)
class Draw:
    """The token at the quantile that is a read's argument. Its statistics are at temperature 1."""

    temperature: float
    top_p: float
    with_stats: bool = False
    barred: tuple[int, ...] = ()

    def __call__(self, logits: Tensor, rows: _Rows, quantiles: Values) -> _Columns:
        device, source = logits.device, logits
        places = source_rows = to_device(rows, device)
        if self.barred:  # on a copy, since other reads may share these rows
            distinct, source_rows = (
                to_device(x, device) for x in np.unique(rows, return_inverse=True)
            )
            source = logits.index_select(0, distinct)
            source.index_fill_(1, to_device(self.barred, device), -math.inf)
        uniforms = to_device(quantiles, device, np.float32 if logits.is_mps else np.float64)
        tokens = sampler.draw(source, source_rows, uniforms, self.temperature, self.top_p)
        stats = _picked(logits, places, tokens.clamp(min=0), True) if self.with_stats else {}
        return stats | {DRAWN: tokens}


class Readout:
    """The reads of one step. A read applies a `Pick`, `Mass` or `Draw` to a node's logits."""

    def __init__(self) -> None:
        self._kinds: dict[Pick | Mass | Draw, int] = {}
        self._kind: list[int] = []
        self._nodes: list[int] = []
        self._ends: list[int] = []
        self._arguments: list[float] = []

    def __len__(self) -> int:
        return len(self._nodes)

    def add(
        self,
        kind: Pick | Mass | Draw,
        nodes: Sequence[int],
        arguments: Iterable[float],
        end: int | None = None,
    ) -> None:
        """`end` is the last node of the sequence that they are read in, if it is not their own."""
        self._kind += [self._kinds.setdefault(kind, len(self._kinds))] * len(nodes)
        self._nodes += nodes
        self._ends += nodes if end is None else [end] * len(nodes)
        self._arguments += arguments

    def run(self, backend: Backend) -> Values:
        """Where the logits are undefined, LOGPROB is NaN."""
        keys = backend.row_keys(self._nodes, self._ends)
        numbers = dict(zip(dict.fromkeys(keys), itertools.count()))
        number_of_read = np.fromiter(map(numbers.__getitem__, keys), np.int64, len(keys))
        kinds, arguments = np.array(self._kind), np.array(self._arguments, dtype=np.float64)
        places, results = [], []
        for some, logits in backend.logits(list(numbers)):
            logits = logits.float() if logits.dtype == torch.float64 else logits
            row_of_key = np.full(len(numbers), -1)
            row_of_key[[numbers[key] for key in some]] = np.arange(len(some))
            rows = row_of_key[number_of_read]
            for kind, number in self._kinds.items():
                reads = np.flatnonzero((kinds == number) & (rows >= 0))
                columns = kind(logits, rows[reads], arguments[reads]) if len(reads) else {}
                places += [4 * reads + column for column in columns]
                results += [x.float() for x in columns.values()]  # exact for token ids below 2^24
        values = np.zeros((len(self), 4))
        if results:
            values.flat[np.concatenate(places)] = torch.cat(results).cpu().numpy()
        values[values[:, DRAWN] < 0, LOGPROB] = math.nan
        return values
