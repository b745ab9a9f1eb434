"""One model's paths for a prompt, and how their probabilities are found."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from pyuqfast.engine.requests import Job, LoggedPath, LogRequest, TokenReading
from pyuqfast.errors import InputError
from pyuqfast.kinds.answer.extract import Extractor, Found
from pyuqfast.kinds.fields.leaves import key_of
from pyuqfast.kinds.fields.schema import Schema
from pyuqfast.method import scoring
from pyuqfast.method.member import ProbeFacts
from pyuqfast.method.probe_values import probed
from pyuqfast.method.read import (
    CUT_OFF,
    PathReader,
    Reasoning,
    Written,
    answer_in,
    status_of,
    typed_path,
)
from pyuqfast.method.vote import Ballot
from pyuqfast.records.completions import Completion

LogprobBounds = NDArray[np.float64]  # the lower and the upper ones: [2, paths, candidates]
_UNREAD = "Its answer is not unmistakable, and there is no model to ask."


@dataclass(frozen=True)
class Group(ABC):
    """The defaults are for paths that no model is at hand for."""

    paths: list[Reasoning]
    extractor: Extractor
    question: str
    has_model: ClassVar[bool] = False

    @property
    def reader(self) -> PathReader:
        raise InputError("This needs a model, and here there is none.")

    @property
    def probe(self) -> ProbeFacts | None:
        return None

    @property
    def is_seen_by_probe(self) -> bool:
        return False

    def with_answers(self, answers: Sequence[Found | None]) -> Self:
        pairs = zip(self.paths, answers, strict=True)
        return replace(self, paths=[replace(path, found=found) for path, found in pairs])

    def probed(self) -> Job[Self]:
        """With the probe's value of each path, if there is a probe."""
        yield from ()
        return self

    def support(self, ballot: Ballot) -> Job[dict[str, float]]:
        """A cheap measure of each answer, by which a large tie is cut down."""
        yield from ()
        return {}

    def expected_rating(self, ballot: Ballot, table: Any) -> Job[float | None]:
        """Average the labels by their probabilities, if all of them are numbers."""
        try:
            ratings = [float(label) for label in ballot.candidates]
        except ValueError:
            return None
        if not all(map(math.isfinite, ratings)):
            return None
        logprobs = yield from self._label_logprobs(ballot, table)
        if logprobs.max() == -math.inf:
            return None
        # Relative to the likeliest, since all of the probabilities may underflow.
        weights = np.exp(logprobs - logprobs.max()).sum(0)
        return float(weights @ ratings / weights.sum())

    def _label_logprobs(self, ballot: Ballot, table: LogprobBounds) -> Job[NDArray[np.float64]]:
        yield from ()
        return table[0]

    @abstractmethod
    def token_readings(self) -> Job[list[list[TokenReading]]]: ...

    @abstractmethod
    def table(self, ballot: Ballot, **how: bool) -> Job[LogprobBounds | None]: ...


@dataclass(frozen=True)
class ModelPaths(Group):
    """A model scores these, token by token."""

    _reader: PathReader
    has_model: ClassVar[bool] = True

    @classmethod
    def of(cls, reader: PathReader, paths: list[Reasoning], *more: Any) -> Self:
        return cls(paths, reader.extractor, reader.prompt.question, reader, *more)

    @property
    def reader(self) -> PathReader:
        return self._reader

    @property
    def probe(self) -> ProbeFacts | None:
        return self.reader.member.probe_of("answer")

    @property
    def is_seen_by_probe(self) -> bool:
        return bool(self.probe and self.probe.has_seen(self.reader.prompt.asked))

    def with_answers(self, answers: Sequence[Found | None]) -> Self:
        return replace(self, paths=[*map(self.reader.respelled, self.paths, answers)])

    def probed(self) -> Job[Self]:
        return replace(self, paths=(yield from probed(self.reader, self.paths, self.probe)))

    def support(self, ballot: Ballot) -> Job[dict[str, float]]:
        return scoring.support_of_answers(self.reader, self.paths, ballot)

    def token_readings(self) -> Job[list[list[TokenReading]]]:
        return scoring.token_readings(self.reader, self.paths)

    def table(self, ballot: Ballot, **how: bool) -> Job[LogprobBounds | None]:
        return scoring.TableScorer(self.reader, ballot).fill(self.paths, **how)


@dataclass(frozen=True)
class LoggedPaths(Group):
    """Only the log-probabilities that came with the replies are known."""

    logprobs: list[Any]

    @classmethod
    def read(
        cls,
        replies: Sequence[Completion],
        extractor: Extractor,
        question: str,
        schema: Schema | None,
    ) -> Self:
        extractor = extractor.for_prompt("", question)
        extractor.thoughts = extractor.thoughts.as_shown_by(reply.text for reply in replies)
        if schema:
            replies = [_as_spelled(reply, schema) if reply.calls else reply for reply in replies]
            paths = [typed_path(Written(r.text, r.cut_off), schema, extractor) for r in replies]
        else:
            paths = [_short(reply, extractor) for reply in replies]
        return cls(paths, extractor, question, [reply.logprobs for reply in replies])

    def token_readings(self) -> Job[list[list[TokenReading]]]:
        return (yield LogRequest(self._logged(), None, ()))

    def table(self, ballot: Ballot, **_: bool) -> Job[LogprobBounds | None]:
        if not any(self.logprobs):
            return None
        rows = yield LogRequest(self._logged(), ballot.candidates, ballot.spellings)
        return np.array(rows).transpose(2, 0, 1)

    def _label_logprobs(self, ballot: Ballot, table: LogprobBounds) -> Job[NDArray[np.float64]]:
        """A log lists a rival label, and not that it would have ended there. It still counts."""
        request = LogRequest(self._logged(), ballot.candidates, ballot.spellings, as_listed=True)
        return np.array((yield request))

    def _logged(self) -> list[LoggedPath]:
        return [
            LoggedPath(
                logprobs, p.text, (p.found.start, p.found.end) if p.found and p.spelling else None
            )
            for p, logprobs in zip(self.paths, self.logprobs, strict=True)
        ]


def _short(reply: Completion, extractor: Extractor) -> Reasoning:
    found = answer_in(reply, extractor)[1]
    error = None if found else CUT_OFF if reply.cut_off else _UNREAD
    return Reasoning(reply.text, status_of(found), found, is_cut_off=reply.cut_off, error=error)


def _as_spelled(reply: Completion, schema: Schema) -> Completion:
    """A server rewrites a tool call. Its log-probabilities are of use if their tokens spell it."""
    places = (reply.logprobs or {}).get("content")
    tokens = (place.get("token") for place in places or () if isinstance(place, dict))
    spelled = "".join(token for token in tokens if isinstance(token, str))
    if key_of(schema.find(spelled)[0]) == key_of(schema.find(reply.calls)[0]):
        return reply._replace(text=spelled)
    return reply._replace(text=reply.with_calls, logprobs=None)
