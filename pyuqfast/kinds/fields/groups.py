"""One model's paths, cut where one field's value begins, and that field's table."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pyuqfast.engine.requests import Job, ScoreRequest, TokenReading, TokenStatsRequest
from pyuqfast.kinds.fields.leaves import MISSING
from pyuqfast.method import events
from pyuqfast.method.events import bounds_of
from pyuqfast.method.groups import LoggedPaths, LogprobBounds, ModelPaths
from pyuqfast.method.member import ProbeFacts
from pyuqfast.method.paths import Reasoning
from pyuqfast.method.table import Precision, TableScorer
from pyuqfast.method.vote import ABSENT, Ballot


@dataclass(frozen=True)
class FieldPath(Reasoning):
    """A path with no `stem` has no place for the field, so its value has a probability of 0."""

    tokens: Sequence[int] = ()  # all of the path's
    value_span: slice | None = None  # those of them that spell the value


class Choice(NamedTuple):
    """The place before a field that may be left out, where one of two texts must come next."""

    stem: list[int]
    rest: str
    adding: str
    skipping: str


def lacks_the_field(path: Reasoning) -> bool:
    return path.found is not None and path.found.kind == ABSENT


@dataclass(frozen=True)
class FieldPaths(ModelPaths):
    choices: dict[int, Choice]  # by path. There are none if every path writes the field.
    absent: str = MISSING  # the value that the field has where it is left out

    @property
    def probe(self) -> ProbeFacts | None:
        return self.reader.member.probe_of("fields")

    def probed_rows(self, path: Reasoning) -> tuple[list[int], list[slice]]:
        """A probe reads the row before the value, and the value."""
        assert isinstance(path, FieldPath) and path.value_span
        start = max(path.value_span.start, 1)
        return list(path.tokens), [slice(start - 1, start), path.value_span]

    def token_readings(self) -> Job[list[list[TokenReading]]]:
        """Read only the tokens of each path's own value."""
        stems = []
        texts = []
        for path in self.paths:
            if isinstance(path, FieldPath) and path.value_span:
                stems.append(path.tokens[: path.value_span.start])
                texts.append(path.tokens[path.value_span])
        return (yield TokenStatsRequest(self.reader.prefix, stems, texts)) if texts else [[]]

    def table(self, ballot: Ballot, precision: Precision) -> Job[LogprobBounds | None]:
        table = np.full((2, len(self.paths), len(ballot.candidates)), -math.inf)
        if placed := [i for i, path in enumerate(self.paths) if path.stem]:
            scorer = TableScorer(self.reader, ballot)
            table[:, placed] = yield from scorer.fill([self.paths[i] for i in placed], precision)

        left_out = np.array(
            [[0 if lacks_the_field(path) else -math.inf for path in self.paths]] * 2
        )
        if self.choices:
            shares = yield from self._shares()
            table[:, list(self.choices)] += shares[..., :1]
            left_out[:, list(self.choices)] = shares[..., 1]
        if self.absent in ballot.candidates:
            column = table[:, :, ballot.candidates.index(self.absent)]
            # A default may also be spelled out.
            column[:] = left_out if self.absent == MISSING else np.logaddexp(column, left_out)
            events.check_total(np.exp(table[0]).sum(1).max())
            column.clip(max=0, out=column)
        return table

    def _shares(self) -> Job[NDArray[np.float64]]:
        """Bound the logs of the shares of adding and of skipping the field: [2, choices, 2]."""
        stems = []
        queries = []
        for choice in self.choices.values():
            stem, both = self.reader.forked(
                choice.stem, choice.rest, [choice.adding, choice.skipping]
            )
            stems.append(stem)
            queries.append([events.spelled(self.reader.vocabulary, tokens) for tokens in both])
        rows = yield ScoreRequest(self.reader.prefix, stems, queries)

        bounds = np.array([[bounds_of(reply) for reply in row] for row in rows])
        own = bounds.transpose(2, 0, 1).clip(min=-1e30)
        # A share is lowest where the other text is at its highest.
        return own - np.logaddexp(own, own[::-1, :, ::-1])


def _table_of_lengths(paths: Sequence[Reasoning], ballot: Ballot) -> LogprobBounds:
    """Once a path has written its list, the length is certain. So `mean` is the vote's share."""
    table = [[0 if path.answer == x else -math.inf for x in ballot.candidates] for path in paths]
    return np.array([table] * 2, dtype=float)


class LengthPaths(FieldPaths):
    def table(self, ballot: Ballot, precision: Precision) -> Job[LogprobBounds | None]:
        yield from ()
        return _table_of_lengths(self.paths, ballot)


class LoggedLengths(LoggedPaths):
    def table(self, ballot: Ballot, precision: Precision) -> Job[LogprobBounds | None]:
        yield from ()
        return _table_of_lengths(self.paths, ballot) if any(self.logprobs) else None
