"""Has the model write a prompt's paths, to their answers or to their own ends."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from pyuqfast import _checks
from pyuqfast.engine.requests import Job, PathStart, Pause, Resume, SampleRequest, Tokens
from pyuqfast.method.paths import Written
from pyuqfast.method.prompt_tokens import PromptTokens
from pyuqfast.options import Sampling
from pyuqfast.prompts.thoughts import closed
from pyuqfast.prompts.vocabulary import BROKEN, CLOSING_MARKS, Vocabulary

Listener = Callable[[int, str], None]  # is given a path's number and its text so far
IsOver = Callable[[str], bool]  # says whether a path with this text should end

_CLOSING_TOKENS = 48  # of the context, kept free for a forced cue, its answer and the candidates
_MARK_REACH = 3  # an answer is complete only within so many characters of a closing mark


@dataclass
class Unfinished:
    """A path as it is being written. Its `tokens` are the prompt's tail, and then spell `text`."""

    seed: str
    tokens: list[int]
    text: str = ""
    draws: int = 0  # of its random stream, in all
    may_stop: bool = False
    number: int = 0
    drawn: list[int] = field(default_factory=list)  # by the last request


class Writer:
    """Writes freely. A subclass may hold the paths to a form.

    Args:
        has_answered: Ends a path as soon as its answer is complete. If None, the model ends it.
        likely_scored: Tokens whose probabilities will probably be asked for near a path's end.
    """

    def __init__(
        self,
        prompt: PromptTokens,
        sampling: Sampling,
        has_answered: IsOver | None,
        listener: Listener | None = None,
        likely_scored: Tokens = (),
    ) -> None:
        self._prompt = prompt
        self._sampling = sampling
        self._has_answered = has_answered
        self._listener = listener
        self._vocabulary = vocabulary = prompt.vocabulary

        context_length = prompt.member.context_length
        reserved = len(prompt.prompt.tokens) + _CLOSING_TOKENS
        _checks.fits("The prompt with room for an answer", reserved, context_length, "prompt")
        self._limit = sampling.max_new_tokens
        if context_length is not None:
            self._limit = min(self._limit, context_length - reserved + 1)

        pause_after = vocabulary.closing if has_answered else b""
        next_question = ["\nQ:"] if has_answered else []
        self._request = SampleRequest(
            prefix=prompt.prompt.tokens,
            starts=[],
            limit=self._limit,
            sampling=sampling,
            stop=vocabulary.stop,
            blank=vocabulary.blank,
            pause_after=vocabulary.everything if sampling.stop or listener else pause_after,
            to_be_scored=likely_scored,
            likely_ends=[*next_question, *(sampling.stop or ())],
        )

    @property
    def writes_to_the_end(self) -> bool:
        return self._has_answered is None

    def write(
        self, seeds: Sequence[str], *, stats_follow: bool = False, may_be_empty: bool = False
    ) -> Job[list[Written]]:
        paths = [
            Unfinished(seed, self._prompt.tail, may_stop=may_be_empty, number=number)
            for number, seed in enumerate(seeds)
        ]
        yield from self._write(paths, stats_follow)
        return [self._written(path) for path in paths]

    def go_on(self, paths: Sequence[Unfinished], limit: int, has_answered: IsOver) -> Job[None]:
        """Write a few more tokens of each path, to the end of an answer."""
        request = replace(self._request, limit=limit, pause_after=self._vocabulary.closing)
        yield from self._draw(paths, request, has_answered)

    def _write(self, growing: list[Unfinished], stats_follow: bool) -> Job[None]:
        """Write in legs, so that a thought which outlasts its budget can be closed."""
        thoughts = self._prompt.thoughts
        thinking = self._sampling.max_thinking_tokens
        budget = self._limit if thinking is None else min(thinking, self._limit)
        used = 0
        while growing and used < self._limit:
            if used >= budget:
                for path in growing:
                    self._close_thought(path)
            # An opening mark may take more tokens than a small budget has, so it is watched for.
            may_open = any(thoughts.may_open(path.text) for path in growing)
            leg = max(budget - used, int(may_open)) or self._limit - used
            request = replace(self._request, limit=leg, stats_follow=stats_follow)
            yield from self._draw(growing, request, self._is_over)
            used += leg
            if used < self._limit:
                growing = [path for path in growing if self._goes_on(path, leg)]

    def _close_thought(self, path: Unfinished) -> None:
        thoughts = self._prompt.thoughts
        if opened := thoughts.reply_start(path.text)[1]:
            self._rewrite(path, closed(path.text, opened))
        path.may_stop = bool(thoughts.split(path.text)[1])

    def _goes_on(self, path: Unfinished, leg: int) -> bool:
        return len(path.drawn) == leg and not (self._drew_stop(path) or self._is_over(path.text))

    def _written(self, path: Unfinished) -> Written:
        stopped = self._stopped_at(path.text)
        is_cut_off = path.draws >= self._limit and not self._drew_stop(path) and stopped is None
        return Written(path.text[:stopped], is_cut_off, path.tokens, path.draws)

    def _drew_stop(self, path: Unfinished) -> bool:
        return not self._vocabulary.stop.isdisjoint(path.drawn[-1:])

    def _stopped_at(self, text: str) -> int | None:
        """Find the first of the user's `stop` texts."""
        places = (text.find(stop) for stop in self._sampling.stop or ())
        return min((place for place in places if place >= 0), default=None)

    def _is_over(self, text: str) -> bool:
        has_answered = self._has_answered is not None and self._has_answered(text)
        return has_answered or self._stopped_at(text) is not None

    def _rewrite(self, path: Unfinished, text: str) -> None:
        path.text = text
        path.drawn = []
        path.tokens = self._prompt.tokens_for(text, path.tokens)

    def _draw(
        self,
        paths: Sequence[Unfinished],
        request: SampleRequest,
        is_over: IsOver,
        most_draws: int | None = None,
        is_heard: bool = True,
    ) -> Job[None]:
        """Continue each path until it `is_over`. No path keeps more than `most_draws` in all."""
        texts = [_GrowingText(self._vocabulary, path) for path in paths]
        reply = yield self._starting_from(paths, request)
        while isinstance(reply, Pause):
            now = {i: texts[i].with_tokens(drawn) for i, drawn in reply.drawn.items()}
            if self._listener and is_heard:
                for i, text in now.items():
                    if paths[i].draws + len(reply.drawn[i]) <= self._limit:
                        self._listener(paths[i].number, text)
            reply = yield Resume(
                end=[i for i, text in now.items() if is_over(text)],
                watch=[i for i in now if not CLOSING_MARKS.isdisjoint(now[i][-_MARK_REACH:])],
            )

        for path, drawn in zip(paths, reply, strict=True):
            path.drawn = drawn if most_draws is None else drawn[: most_draws - path.draws]
            path.draws += len(path.drawn)
            path.tokens, path.text = self._prompt.continued(path.tokens, path.text, path.drawn)

    def _starting_from(self, paths: Sequence[Unfinished], request: SampleRequest) -> SampleRequest:
        """New paths share the whole prompt. Others may each have retokenised its tail."""
        tail = self._prompt.tail
        are_new = all(path.tokens == tail for path in paths)
        starts = [
            PathStart(
                seed=path.seed,
                stem=() if are_new else path.tokens,
                draws_used=path.draws,
                may_stop=path.may_stop,
                written=path.tokens[len(tail) :],
            )
            for path in paths
        ]
        prefix = self._prompt.prompt.tokens if are_new else self._prompt.prefix
        return replace(request, prefix=prefix, starts=starts)


class _GrowingText:
    """Joins the tokens' own texts, which is far quicker than decoding them at every pause."""

    def __init__(self, vocabulary: Vocabulary, path: Unfinished) -> None:
        self._vocabulary = vocabulary
        self._before = path.tokens
        self._text = path.text
        self._count = 0  # of the drawn tokens that the text has

    def with_tokens(self, drawn: Tokens) -> str:
        pieces = self._vocabulary.pieces
        new = drawn[self._count :]
        more = "".join(pieces[token] for token in new if token < len(pieces))
        if BROKEN in more:
            more = self._vocabulary.text_after([*self._before, *drawn[: self._count]], new)
            if more.endswith(BROKEN):  # the rest of that character may follow
                return self._text + more
        self._text += more
        self._count = len(drawn)
        return self._text
