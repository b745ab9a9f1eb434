"""Has the model write a prompt's paths: to their answers, to their own ends, or under a schema."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from pyuqfast import _checks
from pyuqfast.engine.grammar import Grammar
from pyuqfast.engine.requests import Job, PathStart, Pause, Resume, SampleRequest, Tokens
from pyuqfast.kinds.fields.schema import Schema
from pyuqfast.method.read import PathReader, Written
from pyuqfast.options import Sampling
from pyuqfast.prompts import thoughts
from pyuqfast.prompts.vocabulary import BROKEN, CLOSING_MARKS

Listener = Callable[[int, str], None]  # is given a path's number and its text so far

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
    """Unless it writes `to_end`, a path ends as soon as its answer is complete."""

    def __init__(
        self, reader: PathReader, sampling: Sampling, to_end: bool, listener: Listener | None = None
    ) -> None:
        self._reader, self._sampling, self._listener = reader, sampling, listener
        self._words = words = reader.member.vocabulary
        self.to_end = to_end or reader.schema is not None
        tokens, length, extractor = (
            reader.prompt.tokens,
            reader.member.context_length,
            reader.extractor,
        )
        limit, least = sampling.max_new_tokens, len(tokens) + _CLOSING_TOKENS
        _checks.fits("The prompt with room for an answer", least, length, "prompt")
        self._limit = limit if length is None else min(limit, length - least + 1)
        of_numbers = extractor.answer_type in ("auto", "number") and not extractor.labels
        pauses = b"" if self.to_end else words.closing
        self._request = SampleRequest(
            *(tokens, [], self._limit, sampling, words.stop, words.blank),
            pause_after=words.everything if sampling.stop or listener else pauses,
            to_be_scored=words.around_numbers if of_numbers else (),
            likely_ends=[*["\nQ:"] * (not self.to_end), *(sampling.stop or ())],
        )

    def write(
        self, seeds: Sequence[str], *, stats_follow: bool = False, may_be_empty: bool = False
    ) -> Job[list[Written]]:
        reader, schema = self._reader, self._reader.schema
        paths = [Unfinished(s, reader.tail, "", 0, may_be_empty, i) for i, s in enumerate(seeds)]
        if schema and not schema.is_optional:
            yield from self._think(paths)
            yield from self._write_under(schema, paths)
        elif schema and schema.otherwise:
            yield from self._think(paths)
            yield from self._call_or_write_under(schema, schema.otherwise, paths)
        else:
            yield from self._write_freely(paths, replace(self._request, stats_follow=stats_follow))
        return [*map(self._written, paths)]

    def go_on(self, paths: Sequence[Unfinished], limit: int) -> Job[None]:
        """For a few tokens, to the end of an answer."""
        request = replace(self._request, limit=limit, pause_after=self._words.closing)
        yield from self._draw(paths, request, self._reader.extractor.is_over)

    def _written(self, path: Unfinished) -> Written:
        stopped = self._stopped_at(path.text)
        is_cut_off = path.draws >= self._limit and not self._drew_stop(path) and stopped is None
        return Written(path.text[:stopped], is_cut_off, path.tokens, path.draws)

    def _drew_stop(self, path: Unfinished) -> bool:
        return not self._words.stop.isdisjoint(path.drawn[-1:])

    def _stopped_at(self, text: str) -> int | None:
        places = (text.find(stop) for stop in self._sampling.stop or ())
        return min((place for place in places if place >= 0), default=None)

    def _is_over(self, text: str) -> bool:
        has_answered = not self.to_end and self._reader.extractor.is_over(text)
        return has_answered or self._stopped_at(text) is not None

    def _rewrite(self, path: Unfinished, text: str) -> None:
        path.text, path.drawn = text, []
        path.tokens = self._reader.tokens_for(text, path.tokens)

    def _write_freely(self, growing: list[Unfinished], request: SampleRequest) -> Job[None]:
        """A thought that outlasts its budget is closed."""
        limit, budget, marks = (
            self._limit,
            self._sampling.max_thinking_tokens,
            self._reader.extractor.thoughts,
        )
        used, budget = 0, limit if budget is None else min(budget, limit)
        while growing and used < limit:
            for path in growing if used >= budget else ():
                if opened := marks.reply_start(path.text)[1]:
                    self._rewrite(path, thoughts.closed(path.text, opened))
                path.may_stop = bool(marks.split(path.text)[1])
            # An opening mark may take more tokens than a small budget has, so it is watched for.
            may_open = any(marks.may_open(path.text) for path in growing)
            leg = max(budget - used, int(may_open)) or limit - used
            yield from self._draw(growing, replace(request, limit=leg), self._is_over)
            used += leg
            growing = [
                path
                for path in growing
                if used < limit
                and len(path.drawn) == leg
                and not (self._drew_stop(path) or self._is_over(path.text))
            ]

    def _think(self, paths: list[Unfinished]) -> Job[None]:
        """Lets a thinking model write its thought. Anything else that it begins is taken back."""
        marks, prompt = self._reader.extractor.thoughts, self._reader.prompt.text.rstrip()
        closings = tuple(family.closing for family in marks.families)
        if not (marks.opened or (marks.expected and not prompt.endswith(closings))):
            return

        def is_over(text: str) -> bool:
            opened, end = marks.leading(text)
            return end is not None and bool(opened or not marks.may_open(text))

        budget = self._sampling.max_thinking_tokens
        if limit := self._limit if budget is None else min(budget, self._limit):
            every = self._words.everything
            request = replace(self._request, limit=limit, pause_after=every, likely_ends=closings)
            yield from self._draw(paths, request, is_over, is_heard=False)
        for path in paths:
            opened, end = marks.leading(path.text)
            if opened is None:
                self._rewrite(path, "")
            elif end is not None:
                self._rewrite(path, path.text[:end] + opened.to_reply.partition(opened.closing)[2])
            elif path.draws < self._limit:
                self._rewrite(path, thoughts.closed(path.text, opened))

    def _call_or_write_under(
        self, tools: Schema, form: Schema, paths: list[Unfinished]
    ) -> Job[None]:
        """The model writes freely. A reply that neither calls nor has the form is written again."""
        paths, again = [path for path in paths if path.draws < self._limit], []
        thought = [(path.text, path.draws) for path in paths]
        if paths:
            yield from self._draw(paths, self._request, self._is_over, self._limit, is_heard=False)
        for path, (text, draws) in zip(paths, thought, strict=True):
            reply = path.text[len(text) :].strip()
            tree = form.find(reply)[0]
            is_begun = tools.call_format.mark_in(reply)
            if not (
                is_begun or tools.calls_in(reply) or (tree and tree.end - tree.start == len(reply))
            ):
                self._rewrite(path, text)
                path.seed, path.draws = f"{path.seed} again", draws
                again.append(path)
        yield from self._write_under(form, again)

    def _write_under(self, schema: Schema, paths: list[Unfinished]) -> Job[None]:
        """A call that is not JSON is begun for the model, and checked when it is finished."""
        own = schema.call_format
        grammar = Grammar(schema, self._words.for_grammars) if own.is_json else None
        opening = own.opening + ("" if own.is_json else schema.only_tool)
        paths = [path for path in paths if path.draws < self._limit]
        for path in paths:
            path.may_stop = True  # where the grammar says so
            if opening:
                self._rewrite(path, path.text + opening)
        if paths:
            limit = self._limit - min(path.draws for path in paths)
            request = replace(self._request, limit=limit, grammar=grammar)
            yield from self._draw(paths, request, self._is_over, most=self._limit)

    def _draw(
        self,
        paths: Sequence[Unfinished],
        request: SampleRequest,
        is_over: Callable[[str], bool],
        most: int | None = None,
        is_heard: bool = True,
    ) -> Job[None]:
        """Continue each path until it `is_over`. No path keeps more than `most` draws in all."""
        reader, tail_length = self._reader, len(self._reader.tail)
        is_new = all(path.tokens == reader.tail for path in paths)
        starts = [
            PathStart(
                p.seed, () if is_new else p.tokens, p.draws, p.may_stop, p.tokens[tail_length:]
            )
            for p in paths
        ]
        prefix = reader.prompt.tokens if is_new else reader.prefix
        texts = [_GrowingText(reader, path) for path in paths]
        reply = yield replace(request, prefix=prefix, starts=starts)
        while isinstance(reply, Pause):
            now = {i: texts[i].with_tokens(drawn) for i, drawn in reply.drawn.items()}
            for i, text in now.items():
                if (
                    self._listener
                    and is_heard
                    and paths[i].draws + len(reply.drawn[i]) <= self._limit
                ):
                    self._listener(paths[i].number, text)
            reply = yield Resume(
                end=[i for i, text in now.items() if is_over(text)],
                watch=[i for i in now if not CLOSING_MARKS.isdisjoint(now[i][-_MARK_REACH:])],
            )
        for path, drawn in zip(paths, reply, strict=True):
            path.drawn = drawn[: most and most - path.draws]
            path.draws += len(path.drawn)
            path.tokens, path.text = reader.continued(path.tokens, path.text, path.drawn)


class _GrowingText:
    """Joins the tokens' own texts, which is far quicker than decoding them at every pause."""

    def __init__(self, reader: PathReader, path: Unfinished) -> None:
        self._words, self._before = reader.member.vocabulary, path.tokens
        self._text, self._count = path.text, 0

    def with_tokens(self, drawn: Tokens) -> str:
        pieces, new = self._words.pieces, drawn[self._count :]
        more = "".join(pieces[token] for token in new if token < len(pieces))
        if BROKEN in more:
            more = self._words.text_after([*self._before, *drawn[: self._count]], new)
            if more.endswith(BROKEN):  # the rest of that character may follow
                return self._text + more
        self._text, self._count = self._text + more, len(drawn)
        return self._text
