"""What tasks read from rows of logits, gathered so that a step waits for the device once."""

import functools
import itertools
import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pyuqfast import ops
from pyuqfast.engine.device import device_of
from pyuqfast.engine.kernels import sampler
from pyuqfast.engine.kernels.checks import draws_natively
from pyuqfast.engine.kernels.transfer import start_download, to_device
from pyuqfast.engine.local.backend import Arrays, Backend
from pyuqfast.engine.models.head import IGNORED, Head
from pyuqfast.engine.requests import TokenSet

Values = NDArray[np.float64]  # [reads, 4], with these columns:
LOGPROB, ENTROPY, LIKELIEST, DRAWN = range(4)
_Rows = NDArray[np.int64]
_Columns = dict[int, Tensor]


def picked(logits: Tensor, rows: Tensor, tokens: Tensor, with_stats: bool) -> _Columns:
    offsets = torch.arange(len(rows) + 1, device=logits.device)
    columns = {LOGPROB: ops.ragged_logprobs(logits, rows, tokens, offsets)}
    if with_stats:
        stats = ops.token_stats(logits, tokens.new_empty((len(logits), 0)))
        columns |= {ENTROPY: stats.entropy[rows], LIKELIEST: stats.argmax[rows]}
    return columns


# A kind of read first names the arrays that it needs on the device, and is then called with them.


@dataclass(frozen=True)
class Pick:
    """The log-probability of the token that is a read's argument."""

    with_stats: bool = False

    def arrays(self, rows: _Rows, tokens: Values) -> Arrays:
        return [rows, tokens.astype(np.int64)]

    def __call__(self, logits: Tensor, rows: Tensor, tokens: Tensor) -> _Columns:
        return picked(logits, rows, tokens, self.with_stats)


@dataclass(frozen=True)
class Ranked:
    """The token whose rank is a read's argument, from 0, and its log-probability."""

    most: int

    def arrays(self, rows: _Rows, ranks: Values) -> Arrays:
        return [rows, ranks.astype(np.int64)]

    def __call__(self, logits: Tensor, rows: Tensor, ranks: Tensor) -> _Columns:
        tokens = logits.topk(self.most).indices[rows, ranks]
        return picked(logits, rows, tokens, False) | {LIKELIEST: tokens}


@dataclass(frozen=True, eq=False)
class _PickFromHidden:
    """All of a chunk's picks, where nothing else needs its logits."""

    head: Head
    row_count: int

    def arrays(self, rows: _Rows, tokens: Values) -> Arrays:
        order = np.argsort(rows, kind="stable")
        columns = np.empty_like(rows)
        columns[order] = np.arange(len(rows)) - np.searchsorted(rows[order], rows[order])
        targets = np.full((self.row_count, columns.max() + 1), IGNORED)
        targets[rows, columns] = tokens
        return [targets, rows, columns]

    def __call__(self, hidden: Tensor, targets: Tensor, rows: Tensor, columns: Tensor) -> _Columns:
        logprob, entropy, argmax, _ = self.head.token_stats(hidden, targets)
        return {LOGPROB: logprob[rows, columns], ENTROPY: entropy[rows], LIKELIEST: argmax[rows]}


@dataclass(frozen=True)
class Mass:
    """The log-probability that the next token is one of `tokens`."""

    tokens: TokenSet

    def arrays(self, rows: _Rows, _: Values) -> Arrays:
        return [rows]

    def __call__(self, logits: Tensor, rows: Tensor) -> _Columns:
        sums = []
        for some in rows.split(device_of(logits.device).masked_rows):
            split = logits.index_select(0, some)[:, None] + _biases(self.tokens, logits.device)
            sums.append(ops.token_stats(split, some.new_empty((len(some), 2, 0))).logsumexp)
        inside, outside = torch.cat(sums).unbind(1)
        # Unlike inside - logsumexp(all), this is precise when the set is near certain.
        mass = torch.nn.functional.logsigmoid(inside - outside)
        return {LOGPROB: mass.masked_fill(mass < -1e29, -math.inf)}


@functools.lru_cache(32)
def _biases(tokens: TokenSet, device: torch.device) -> Tensor:
    """Return [2, V] biases for logits. Row 0 keeps the set's members, and row 1 the others."""
    members = np.frombuffer(tokens, np.bool_)
    # Finite, since a row of only -inf is undefined. exp makes it exactly 0 all the same.
    return to_device(np.where([members, ~members], 0.0, -1e30), device, np.float32)


@dataclass(frozen=True)
class Draw:
    """The token at the quantile that is a read's argument. Its statistics are at temperature 1."""

    temperature: float
    top_p: float
    top_k: int = 0
    with_stats: bool = False
    barred: tuple[int, ...] = ()

    def arrays(self, rows: _Rows, quantiles: Values) -> Arrays:
        if not self.barred:
            return [rows, quantiles]
        distinct_rows, places = np.unique(rows, return_inverse=True)
        return [rows, quantiles, np.array(self.barred), distinct_rows, places]

    def __call__(
        self, logits: Tensor, rows: Tensor, quantiles: Tensor, *barring: Tensor
    ) -> _Columns:
        source = logits
        source_rows = rows
        if barring:  # on a copy, since other reads may share these rows
            barred, distinct, source_rows = barring
            source = logits.index_select(0, distinct).index_fill_(1, barred, -math.inf)
        draw = sampler.draw_natively if draws_natively(logits) else sampler.draw_in_torch
        tokens = draw(source, source_rows, quantiles, self.temperature, self.top_p, self.top_k)
        stats = picked(logits, rows, tokens.clamp(min=0), True) if self.with_stats else {}
        return stats | {DRAWN: tokens}


class Results:
    """A step's values, on their way to the host. ``values.flat[places]`` gets `numbers`."""

    def __init__(self, count: int, places: list[_Rows], numbers: list[Tensor]) -> None:
        self._count = count
        self._places = np.concatenate(places) if places else None
        if numbers:
            self._numbers = torch.cat(numbers)
            self._wait = start_download(self._numbers)

    def on_device(self, reads: _Rows, column: int) -> tuple[Tensor, _Rows]:
        """Return the values on the device, and the places of these reads' `column` among them."""
        where = np.empty(4 * self._count, np.int64)
        where[self._places] = np.arange(len(self._numbers))
        return self._numbers, where[4 * reads + column]

    def wait(self) -> Values:
        """Wait for the values. Where the logits are undefined, LOGPROB is NaN."""
        values = np.zeros((self._count, 4))
        if self._places is not None:
            values.flat[self._places] = self._wait()
        values[values[:, DRAWN] < 0, LOGPROB] = math.nan
        return values


class Readout:
    """The reads of one step. A read applies a kind, such as `Pick`, to a node's logits."""

    def __init__(self) -> None:
        self._kinds: dict[Hashable, int] = {}
        self._kind: list[int] = []
        self.nodes: list[int] = []
        self._ends: list[int] = []
        self._arguments: list[float] = []
        self.continued: list[int] = []  # the draws whose token will probably be read after, too
        self.drafting: list[int] = []  # a read of each task that is drafting
        self.steered: list[Any] = []  # the arguments of `SteeredDraw`

    def __len__(self) -> int:
        return len(self.nodes)

    def add(
        self,
        kind: Hashable,
        nodes: Sequence[int],
        arguments: Iterable[float],
        end: int | None = None,
    ) -> None:
        """Add a read of each node. `end` is the last node of their sequence, if they share one."""
        self._kind += [self._kinds.setdefault(kind, len(self._kinds))] * len(nodes)
        self.nodes += nodes
        self._ends += nodes if end is None else [end] * len(nodes)
        self._arguments += arguments

    def truncate(self, count: int) -> None:
        for column in self._kind, self.nodes, self._ends, self._arguments:
            del column[count:]
        for reads in self.continued, self.drafting:
            while reads and reads[-1] >= count:
                reads.pop()

    def launch(self, backend: Backend) -> Results:
        keys = backend.row_keys(self.nodes, self._ends)
        numbers = dict(zip(dict.fromkeys(keys), itertools.count()))

        def numbered(some: Sequence[Hashable]) -> _Rows:
            return np.fromiter(map(numbers.__getitem__, some), np.int64, len(some))

        number_of_read = numbered(keys)
        kinds = np.array(self._kind)
        arguments = np.array(self._arguments, dtype=np.float64)
        places = []
        results = []
        for chunk in backend.chunks(list(numbers)):
            row_of_key = np.full(len(numbers), -1)
            row_of_key[numbered(chunk.keys)] = np.arange(len(chunk.keys))
            rows = row_of_key[number_of_read]
            head = chunk.head
            groups: dict[Any, _Rows] = {
                kind: reads
                for kind, number in self._kinds.items()
                if len(reads := np.flatnonzero((kinds == number) & (rows >= 0)))
            }
            if head and head.has_fused_op and all(isinstance(kind, Pick) for kind in groups):
                groups = {_PickFromHidden(head, len(chunk.keys)): np.flatnonzero(rows >= 0)}
                head = None
            due = [
                (k, reads, k.arrays(rows[reads], arguments[reads])) for k, reads in groups.items()
            ]
            logits, tensors = chunk.compute([array for *_, arrays in due for array in arrays])
            logits = head(logits) if head else logits
            logits = logits.float() if logits.dtype == torch.float64 else logits
            for kind, reads, arrays in due:
                columns = kind(logits, *tensors[: len(arrays)])
                tensors = tensors[len(arrays) :]
                places += [4 * reads + column for column in columns]
                results += [x.float() for x in columns.values()]  # exact for token ids below 2^24
        return Results(len(self), places, results)
