"""One model's paths for a prompt, and how their probabilities are found."""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from pyuqfast.engine.requests import (
    HiddenMeansRequest,
    Job,
    LoggedPath,
    LogRequest,
    Query,
    ScoreRequest,
    TokenReading,
    TokenStatsRequest,
)
from pyuqfast.method.events import bounds_of
from pyuqfast.method.member import ProbeFacts
from pyuqfast.method.paths import Reasoning
from pyuqfast.method.table import Precision, TableScorer
from pyuqfast.method.vote import Ballot
from pyuqfast.prompts.vocabulary import common_length

if TYPE_CHECKING:
    from pyuqfast.method.path_reader import PathReader

LogprobBounds = NDArray[np.float64]  # the lower and the upper ones: [2, paths, candidates]


@dataclass(frozen=True)
class Group(ABC):
    """The defaults are for paths that no model is at hand for."""

    paths: list[Reasoning]
    question: str
    has_model: ClassVar[bool] = False

    @property
    def probe(self) -> ProbeFacts | None:
        return None

    @property
    def is_seen_by_probe(self) -> bool:
        return False

    def probed(self) -> Job[Self]:
        """Give each path that has an answer its `probe_logit`, if there is a probe."""
        yield from ()
        return self

    def support(self, ballot: Ballot) -> Job[dict[str, float]]:
        """Measure each answer cheaply, so that a large tie can be cut down."""
        yield from ()
        return {}

    @abstractmethod
    def token_readings(self) -> Job[list[list[TokenReading]]]:
        """Read the model's distribution at each token of each path."""

    @abstractmethod
    def table(self, ballot: Ballot, precision: Precision) -> Job[LogprobBounds | None]:
        """Score the ballot's candidates under each path, if their probabilities are known."""


@dataclass(frozen=True)
class ModelPaths(Group):
    """A model scores these, token by token."""

    reader: "PathReader"
    has_model: ClassVar[bool] = True

    @property
    def is_seen_by_probe(self) -> bool:
        return bool(self.probe and self.probe.has_seen(self.reader.prompt.asked))

    def probed_rows(self, path: Reasoning) -> tuple[list[int], list[slice]]:
        """Return the tokens that a probe reads of a path, and its spans of them."""
        return path.stem, [slice(None)]

    def hidden_means(self, paths: Sequence[Reasoning]) -> Job[Any]:
        """Average what the probe taps over each span: [paths, spans, values]."""
        sequences, spans = zip(*map(self.probed_rows, paths), strict=True)
        return (yield HiddenMeansRequest(self.reader.prefix, sequences, spans))

    def probed(self) -> Job[Self]:
        due = [i for i, path in enumerate(self.paths) if path.found and path.probe_logit is None]
        if not (self.probe and due):
            return self
        paths = list(self.paths)
        means = yield from self.hidden_means([paths[i] for i in due])
        for i, own in zip(due, means, strict=True):  # value n is for the weights of span n
            paths[i] = replace(paths[i], probe_logit=self.probe.bias + float(own.trace()))
        return replace(self, paths=paths)

    def support(self, ballot: Ballot) -> Job[dict[str, float]]:
        """Add up each answer's probability over only the paths that gave it."""
        spelled = ((path, ballot.spelling_of(path)) for path in self.paths)
        cuts = sorted((path.stem, path.rest, path.gap, own) for path, own in spelled if own)
        forks = [self.reader.forked(stem, rest, [gap + own.text]) for stem, rest, gap, own in cuts]
        stems = [stem for stem, _ in forks]
        queries = [[Query(tokens)] for _, (tokens,) in forks]
        replies = yield ScoreRequest(self.reader.prefix, stems, queries)

        support = defaultdict[str, float](float)
        for (*_, spelling), (reply,) in zip(cuts, replies, strict=True):
            support[spelling.answer] += math.exp(bounds_of(reply).low)
        return support

    def token_readings(self) -> Job[list[list[TokenReading]]]:
        reader = self.reader
        stems = []
        texts = []
        for path in self.paths:
            text = reader.spaced(path.text) if path.drawn is None else path.text
            tokens = reader.tokens_for(text, path.drawn or reader.tail)
            reader.check_fits("The prompt with a path", len(tokens))
            start = common_length([tokens, reader.tail])
            stems.append(tokens[:start])
            texts.append(tokens[start:])
        return (yield TokenStatsRequest(reader.prefix, stems, texts))

    def table(self, ballot: Ballot, precision: Precision) -> Job[LogprobBounds | None]:
        return TableScorer(self.reader, ballot).fill(self.paths, precision)


@dataclass(frozen=True)
class LoggedPaths(Group):
    """Paths from a log, of which only the log-probabilities that came with them are known."""

    logprobs: list[Any]  # of each path, in OpenAI's format

    def token_readings(self) -> Job[list[list[TokenReading]]]:
        return (yield LogRequest(self.logged(), None, ()))

    def table(self, ballot: Ballot, precision: Precision) -> Job[LogprobBounds | None]:
        if not any(self.logprobs):
            return None
        rows = yield LogRequest(self.logged(), ballot.candidates, ballot.spellings)
        return np.array(rows).transpose(2, 0, 1)

    def logged(self) -> list[LoggedPath]:
        logged = []
        for path, logprobs in zip(self.paths, self.logprobs, strict=True):
            span = (path.found.start, path.found.end) if path.found and path.spelling else None
            logged.append(LoggedPath(logprobs, path.text, span))
        return logged
