"""What the method asks of an executor, and what it gets back.

The work for one prompt is a job: a generator that yields requests, is sent their replies, and
returns its result. So a job reads as straight-line code while an executor batches it with others.
A request that fails is raised inside the job.
"""

from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from pyuqfast.sampling import Sampling

Tokens = Sequence[int]
TokenSet = bytes  # a byte for each token of the vocabulary, which is 1 for a member


@dataclass(frozen=True)
class PathStart:
    seed: str  # of the path's random stream
    stem: Tokens = ()  # given tokens, between the prefix and the first draw
    draws_used: int = 0  # of the stream, by an earlier request
    may_stop: bool = True  # if not, stop tokens are barred until one that is not blank is drawn


@dataclass(frozen=True)
class SampleRequest:
    """Draw at most `limit` tokens from each start. The reply is each path's tokens.

    Before that reply, a path that draws a token of `pause_after` is shown to the job in a `Pause`.
    """

    prefix: Tokens
    starts: Sequence[PathStart]
    limit: int
    sampling: Sampling
    stop: frozenset[int]
    blank: TokenSet = b""
    pause_after: TokenSet = b""
    # Hints, which change no result:
    stats_follow: bool = False  # the job will ask for these tokens' statistics
    to_be_scored: Tokens = ()  # and probably for these tokens' probabilities, near a path's end
    likely_ends: Sequence[str] = ()  # the job will probably end a path at one of these texts

    @property
    def most_tokens(self) -> int:
        return sum(len(start.stem) + self.limit for start in self.starts)


@dataclass(frozen=True)
class Pause:
    """The job answers it with a `Resume`."""

    drawn: Mapping[int, Tokens]  # so far, by the path's place among the starts


@dataclass(frozen=True)
class Resume:
    end: Sequence[int]  # the paths that are complete
    watch: Sequence[int]  # those to pause after their next token, whatever it is


class Query(NamedTuple):
    """The event that `tokens` come next, and after them any token of `then`."""

    tokens: Tokens
    then: TokenSet | None = None
    tolerance: float = 0.0  # `Bounds` whose probabilities differ by no more than this will do


class Bounds(NamedTuple):
    """Of a log-probability, where a server did not list all the tokens that it depends on."""

    low: float
    high: float


@dataclass(frozen=True)
class ScoreRequest:
    """The reply is the log-probability of each of ``queries[i]`` after prefix and context i.

    A server may reply with `Bounds` in its place.
    """

    prefix: Tokens
    contexts: Sequence[Tokens]
    queries: Sequence[Sequence[Query]]

    @property
    def most_tokens(self) -> int:
        asked = sum(len(query.tokens) for some in self.queries for query in some)
        return asked + sum(map(len, self.contexts))


class TokenReading(NamedTuple):
    logprob: float
    entropy: float  # of the distribution that the token came from
    likeliest: int  # the most likely token in its place


@dataclass(frozen=True)
class TokenStatsRequest:
    """The reply is a `TokenReading` for each token of ``paths[i]``, after prefix and context i."""

    prefix: Tokens
    contexts: Sequence[Tokens]
    paths: Sequence[Tokens]

    @property
    def most_tokens(self) -> int:
        return sum(map(len, [*self.contexts, *self.paths]))


@dataclass(frozen=True)
class HiddenMeansRequest:
    """The reply is an array for each sequence, [spans, values]: means of what a probe taps.

    A sequence follows the prefix. Its spans begin at its `starts`, and run to its end.
    """

    prefix: Tokens
    sequences: Sequence[Tokens]
    starts: Sequence[Sequence[int]]

    @property
    def most_tokens(self) -> int:
        return sum(map(len, self.sequences))


@dataclass(frozen=True)
class CompletionRequest:
    """Have an outside server write a path for each seed. The reply is a `Completion` for each."""

    prefix: Tokens
    prompt: str | Sequence[Mapping[str, Any]]
    seeds: Sequence[str]
    sampling: Sampling
    chat_options: Mapping[str, Any] = field(default_factory=dict)  # for its chat template

    @property
    def most_tokens(self) -> int:
        return self.sampling.n_paths * self.sampling.max_new_tokens


@dataclass(frozen=True)
class UseMember:
    """In an ensemble: the requests that follow are for this member's model."""

    number: int


Work = SampleRequest | ScoreRequest | TokenStatsRequest | HiddenMeansRequest | CompletionRequest
_T = TypeVar("_T")
Job = Generator[Work | Resume | UseMember, Any, _T]
