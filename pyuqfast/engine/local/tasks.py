"""A request in progress: what it reads in each step, and the reply that it builds."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from pyuqfast.engine.kernels.transfer import start_download, to_device
from pyuqfast.engine.local.readout import (
    ENTROPY,
    LIKELIEST,
    LOGPROB,
    Mass,
    Pick,
    Ranked,
    Readout,
    Values,
)
from pyuqfast.engine.local.store import Lease
from pyuqfast.engine.models.pool import TAPPED, KVPool
from pyuqfast.engine.requests import (
    HiddenMeansRequest,
    ScoreRequest,
    TokenReading,
    Tokens,
    TokenStatsRequest,
)

Readings = dict[tuple[int, int], TokenReading]  # by node and next token

# A step with room for one path has room for this many tokens that are given and not drawn.
TOKENS_PER_PATH = 32


class Room(NamedTuple):
    """What a task may take of a step."""

    paths: int
    drafts_per_path: float
    least_draft: float  # the probability that pays for a row


def reading_of(row: list[float]) -> TokenReading:
    return TokenReading(row[LOGPROB], row[ENTROPY], int(row[LIKELIEST]))


class Task(ABC):
    paths: int  # that are still in the batch

    def begin(self, lease: Lease, prefix: int, readings: Readings | None) -> None:  # noqa: B027
        """Enter the tree below the node `prefix`: at first, and again after being preempted."""

    def known_tokens(self) -> int:
        """Return the most tokens that `begin` adds to the tree."""
        return 0

    def growth(self, typical_path: float) -> float:
        """Estimate the tokens that it will add to the tree after `begin`, from now on."""
        return 0

    def request(self, readout: Readout, room: Room) -> None:  # noqa: B027
        """Add the next step's reads. If that step fails, this is called again."""

    @abstractmethod
    def advance(self, values: Values) -> object:
        """Take in those reads' values. Return a reply for the job, or None."""


class FailedTask(Task):
    """Stands in for a request that could not begin. Its job gets the error at the next step."""

    def __init__(self, error: Exception) -> None:
        self._error = error
        self.paths = 1

    def advance(self, values: Values) -> object:
        return self._error


class _GivenTokensTask(Task):
    """Reads after each stem, some stems in a step, so that it holds up no other job."""

    def __init__(self, stems: Sequence[Tokens], most_tokens: int) -> None:
        self._stems = stems
        self.paths = len(stems)
        self._to_come = most_tokens - sum(map(len, stems))
        self._replies: list[Any] = []

    def begin(self, lease: Lease, prefix: int, readings: Readings | None) -> None:
        self._lease = lease
        self._readings = readings or {}
        left = range(len(self._replies), len(self._stems))
        self._tips = {i: lease.extend(prefix, self._stems[i]) for i in left}

    def known_tokens(self) -> int:
        return sum(map(len, self._stems[len(self._replies) :]))

    def growth(self, typical_path: float) -> float:
        return self._to_come * self.paths / max(len(self._stems), 1)

    def request(self, readout: Readout, room: Room) -> None:
        self._stepping = []
        left = room.paths * TOKENS_PER_PATH + len(readout)
        for i in range(len(self._replies), len(self._stems)):
            if len(readout) >= left:
                break
            if not self._lease.tree.has_keys([self._tips[i]])[0]:
                left -= len(self._stems[i])
            self._stepping.append(self._ask(i, readout))

    def advance(self, values: Values) -> object:
        rows = iter(values.tolist())
        self._replies += [self._reply(asked, rows) for asked in self._stepping]
        self.paths -= len(self._stepping)
        return None if self.paths else self._replies

    @abstractmethod
    def _ask(self, i: int, readout: Readout) -> list[Any]:
        """Add the reads after stem i, and return what `_reply` needs to know of them."""

    @abstractmethod
    def _reply(self, asked: list[Any], rows: Iterator[list[float]]) -> list[Any]: ...


class ScoreTask(_GivenTokensTask):
    def __init__(self, request: ScoreRequest) -> None:
        super().__init__(request.stems, request.most_tokens)
        self._queries = request.queries

    def _ask(self, i: int, readout: Readout) -> list[int]:
        for tokens, then, *_ in self._queries[i]:
            # A node is forwarded only if it is read, so the last token is often free.
            *nodes, end = self._lease.walk(self._tips[i], tokens)
            readout.add(Pick(), nodes, tokens, end)
            if then is not None:
                readout.add(Mass(then), [end], [0])
        return [len(tokens) + (then is not None) for tokens, then, *_ in self._queries[i]]

    def _reply(self, asked: list[int], rows: Iterator[list[float]]) -> list[float]:
        return [sum(row[LOGPROB] for row in itertools.islice(rows, count)) for count in asked]


class TokenStatsTask(_GivenTokensTask):
    def __init__(self, request: TokenStatsRequest) -> None:
        super().__init__(request.stems, request.most_tokens)
        self._paths = request.texts
        self._top = request.top

    def _ask(self, i: int, readout: Readout) -> list[TokenReading | None]:
        *nodes, end = self._lease.walk(self._tips[i], self._paths[i])
        steps = list(zip(nodes, self._paths[i], strict=True))
        if unknown := [step for step in steps if step not in self._readings]:
            rows, tokens = zip(*unknown, strict=True)
            readout.add(Pick(with_stats=True), rows, tokens, end)
        ranked = [node for node in nodes for _ in range(self._top)]
        readout.add(Ranked(self._top), ranked, [*range(self._top)] * len(nodes), end)
        return list(map(self._readings.get, steps))

    def _reply(self, asked: list[Any], rows: Iterator[list[float]]) -> list[TokenReading]:
        readings = [known or reading_of(next(rows)) for known in asked]
        for i in range(len(readings) if self._top else 0):
            top = [(int(row[LIKELIEST]), row[LOGPROB]) for row in itertools.islice(rows, self._top)]
            readings[i] = readings[i]._replace(top=top)
        return readings


class HiddenMeansTask(_GivenTokensTask):
    """Averages hidden rows, and forwards only the tokens that its job has not forwarded yet."""

    def __init__(self, request: HiddenMeansRequest, pool: KVPool) -> None:
        super().__init__(request.stems, request.most_tokens)
        self._spans = request.spans
        self._pool = pool

    def begin(self, lease: Lease, prefix: int, readings: Readings | None) -> None:
        self._replies = []  # After a preemption, these name nodes that it no longer holds.
        self.paths = len(self._stems)
        super().begin(lease, prefix, readings)

    def _ask(self, i: int, readout: Readout) -> list[Any]:
        tree = self._lease.tree
        tip = self._tips[i]
        if not tree.has_keys([tip])[0]:
            readout.add(Pick(), [tip], [0])
        nodes = tree.lineage(tip)[-len(self._stems[i]) :]
        return [nodes[span] for span in self._spans[i]]

    def _reply(self, asked: list[Any], rows: Iterator[list[float]]) -> list[Any]:
        return asked

    def advance(self, values: Values) -> object:
        if super().advance(values) is None:
            return None
        tapped = self._pool.layers[TAPPED][0, 0]
        spans = [span for reply in self._replies for span in reply]
        slots = to_device(np.concatenate(spans), tapped.device).split([*map(len, spans)])
        means = torch.stack([tapped[some].mean(0, dtype=torch.float32) for some in slots])
        return start_download(means)().reshape(len(self._replies), -1, means.shape[1])
