"""What the method asks of an executor, and what it gets back.

The work for one prompt is a job: a generator that yields requests, is sent their replies, and
returns its result. So a job reads as straight-line code while an executor batches it with others.
A request that fails is raised inside the job. A job may also yield a future, to wait for work in
another thread.
"""

from collections.abc import Generator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from pyuqfast.engine.grammar import Grammar
from pyuqfast.options import Draws

Tokens = Sequence[int]
TokenSet = bytes  # a byte for each token of the vocabulary, which is 1 for a member


@dataclass(frozen=True)
class PathStart:
    seed: str  # of the path's random stream
    stem: Tokens = ()  # given tokens, between the prefix and the first draw
    draws_used: int = 0  # of the stream, by an earlier request
    may_stop: bool = True  # if not, stop tokens are barred until one that is not blank is drawn
    written: Tokens = ()  # by this path in an earlier request; the penalties count them too


@dataclass(frozen=True)
class SampleRequest:
    """Draw at most `limit` tokens from each start. The reply is each path's tokens.

    Before that reply, a path that draws a token of `pause_after` is shown to the job in a `Pause`.
    """

    prefix: Tokens
    starts: Sequence[PathStart]
    limit: int
    sampling: Draws
    stop: frozenset[int]
    blank: TokenSet = b""
    pause_after: TokenSet = b""
    grammar: Grammar | None = None  # that the drawn tokens must follow
    # Hints, which change no result:
    stats_follow: bool = False  # the job will ask for these tokens' statistics
    to_be_scored: Tokens = ()  # and probably for these tokens' probabilities, near a path's end
    likely_ends: Sequence[str] = ()  # the job will probably end a path at one of these texts

    @property
    def paths(self) -> int:
        return len(self.starts)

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
    relative_tolerance: float = 0.0  # or by no more than this share of the higher one


class Bounds(NamedTuple):
    """Of a log-probability, where a server did not list all the tokens that it depends on."""

    low: float
    high: float


@dataclass(frozen=True)
class _AfterStems:
    prefix: Tokens
    stems: Sequence[Tokens]  # each follows the prefix

    @property
    def paths(self) -> int:
        return len(self.stems)

    @property
    def most_tokens(self) -> int:
        return sum(map(len, self.stems))


@dataclass(frozen=True)
class ScoreRequest(_AfterStems):
    """The reply is the log-probability of each of ``queries[i]`` after prefix and stem i.

    A server may reply with `Bounds` in its place.
    """

    queries: Sequence[Sequence[Query]]

    @property
    def most_tokens(self) -> int:
        asked = sum(len(query.tokens) for some in self.queries for query in some)
        return asked + super().most_tokens


class TokenReading(NamedTuple):
    logprob: float
    entropy: float  # of the distribution that the token came from
    likeliest: int  # the most likely token in its place
    top: Sequence[tuple[int, float]] = ()  # the likeliest tokens and their log-probabilities


@dataclass(frozen=True)
class TokenStatsRequest(_AfterStems):
    """The reply is a `TokenReading` for each token of ``texts[i]``, after prefix and stem i."""

    texts: Sequence[Tokens]
    top: int = 0  # how many of the likeliest tokens to list at each place

    @property
    def most_tokens(self) -> int:
        return sum(map(len, self.texts)) + super().most_tokens


@dataclass(frozen=True)
class HiddenMeansRequest(_AfterStems):
    """The reply is an array for each stem, [spans, values]: means of what a probe taps."""

    spans: Sequence[Sequence[slice]]  # of each stem's tokens; the same number for each


class LoggedPath(NamedTuple):
    logprobs: Any  # in OpenAI's format, or None
    text: str
    answer_span: tuple[int, int] | None


@dataclass(frozen=True)
class LogRequest:
    """The reply is `Bounds` for each path and candidate. With no candidates, it is readings."""

    logged: Sequence[LoggedPath]
    candidates: Sequence[str] | None
    spellings: Sequence[tuple[str, str, str]]  # each one's text, answer and kind
    as_listed: bool = False  # then the reply has no bounds: a listed token counts for one rating


@dataclass(frozen=True)
class CompletionRequest:
    """For an `OpenAISampler`, which gives the future of a `Completion` for each seed."""

    prompt: str | Sequence[Mapping[str, Any]]
    seeds: Sequence[str]
    sampling: Draws
    chat_options: Mapping[str, Any] = field(default_factory=dict)  # for its chat template


@dataclass(frozen=True)
class UseMember:
    """In an ensemble: the requests that follow are for this member's model."""

    number: int


Work = SampleRequest | ScoreRequest | TokenStatsRequest | HiddenMeansRequest
_T = TypeVar("_T")
Job = Generator[Work | LogRequest | Resume | UseMember | Future[Any], Any, _T]
