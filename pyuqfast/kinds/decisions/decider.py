"""Typed questions about one input. Each option is scored by its name, in several orders.

A question's prompt depends on that question alone, so questions never see each other.
"""

import random
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from pyuqfast import _checks
from pyuqfast.engine.requests import Bounds, Job, Query, ScoreRequest
from pyuqfast.errors import ModelError
from pyuqfast.estimate import Decision, Estimate, Usage
from pyuqfast.kinds.answer import AnswerReader
from pyuqfast.kinds.decisions.frame import Frame, once
from pyuqfast.kinds.decisions.probabilities import unfitted, with_probabilities
from pyuqfast.kinds.decisions.questions import Option, TypedQuestion
from pyuqfast.method import events
from pyuqfast.method.batched_jobs import let_others_run
from pyuqfast.method.events import Event, Spelling, bounds_of
from pyuqfast.method.member import Member
from pyuqfast.method.prompt_tokens import TAIL, prefix_and_tail
from pyuqfast.options import Sampling
from pyuqfast.parsing.endings import WORD
from pyuqfast.prompts.quoting import BREAK
from pyuqfast.prompts.vocabulary import Vocabulary, common_length
from pyuqfast.records.images import Image

# From so many options on, the question comes first, so that all inputs share its list. Otherwise
# the input comes first, so that all questions share that.
_QUESTION_FIRST = 5
_LEAST_LOGPROB = -1e4
_TOLERANCE = 0.01  # on a server. It is relative, since a policy also reads the unlikely options.
_OPTIONS_IN_A_STEP = 1024  # that are prepared, or scored, before other jobs get a turn
_CUES = {"choice": "Option:", "score": "Option:", "noul": "Answer:"}
_REASON = 'Reason step by step, then end with "The answer is ...."'
_WHAT = "The input with a question"


class _Row(NamedTuple):
    """One order of a question's options, or one path. The options are scored after its tokens."""

    prefix: list[int]
    stem: list[int]
    gap: str = " "


class _Options:
    """A question's options as events, after the last tokens of a row."""

    def __init__(
        self, vocabulary: Vocabulary, question: TypedQuestion, tail: tuple[int, ...], gap: str
    ) -> None:
        self._names = [option.name for option in question.options]
        kind = WORD if question.type == "noul" else "option"
        spellings = [Spelling(name, name, kind) for name in self._names]
        shared, sequences = events.forked(vocabulary, tail, "", [gap + x for x in self._names])
        self._events = events.events_of(vocabulary, spellings, sequences)
        self.dropped = len(tail) - len(shared)  # tokens of the row that an option's name takes in
        self.longest = max(map(len, sequences))
        self.queries: list[Query] = []
        for event in self._events:
            tolerance = 0.0 if event.is_in_a_difference else _TOLERANCE
            self.queries += [x._replace(relative_tolerance=tolerance) for x in event.queries]

    def logprobs(self, replies: Sequence[float]) -> list[float]:
        """Give each option its log-probability, from the replies to `queries`."""
        values = map(bounds_of, replies)
        found: dict[Event, Bounds] = {}
        for event in self._events:
            found[event] = events.total([next(values) for _ in event.queries])
        return [bounds.high for bounds in events.answer_logprobs(found, self._names)]


def _options_after(vocabulary: Vocabulary, question: TypedQuestion, row: _Row) -> _Options:
    """Rows end on the same cue, so all the inputs of a batch share these."""
    tail = tuple(row.stem[-TAIL // 2 :])
    key = _Options, question.digest, tail, row.gap
    return once(vocabulary, key, lambda: _Options(vocabulary, question, tail, row.gap))


class _Scored(NamedTuple):
    """A row of the question with this name, ready to be scored."""

    name: str
    stem: list[int]
    options: _Options


def _in_steps(rows: list[_Scored]) -> Iterator[list[_Scored]]:
    step = []
    size = 0
    for row in rows:
        step.append(row)
        size += len(row.options.queries)
        if size >= _OPTIONS_IN_A_STEP:
            yield step
            step = []
            size = 0
    if step:
        yield step


def orders(question: TypedQuestion, count: int) -> list[list[Option]]:
    """List the options as given, reversed, and then shuffled. A scale is never shuffled."""
    options = list(question.options)
    rng = random.Random(0)
    found = [options, options[::-1]]
    for _ in range(20 * count if question.type == "choice" else 0):
        if len(found) < count and (order := rng.sample(options, len(options))) not in found:
            found.append(order)
    return found[:count]


def _asked(question: TypedQuestion, order: Sequence[Option]) -> str:
    if question.type == "noul":
        about = [f"{x.name} means: {x.description}" for x in question.options if x.description]
        asked = "\n".join([f"Question: {question.instructions}", *about])
        # Small models do best with the bare question, so that stands for the first order.
        is_bare = order[0].value and asked.endswith("?")
        return asked if is_bare else f"{asked} ({order[0].name}/{order[1].name})"
    lines = [f"- {x.name}: {x.description}" if x.description else f"- {x.name}" for x in order]
    return "\n".join([question.instructions, "Answer with one of these options:", *lines]).strip()


class Decider:
    """Decides questions about one input."""

    def __init__(
        self, member: Member, text: str, system: str | None, images: tuple[Image, ...] = ()
    ) -> None:
        self._images = images
        self._member = member
        self._vocabulary = member.vocabulary
        self._system = system
        self._text = member.prompter.quoted(text)
        member.prompter.refuse_far_too_long("The input", text)
        self._frame = Frame.of(member, system, images)
        self._input_first: list[int] | None = None

    def _tokens(self, text: str) -> list[int]:
        prompter = self._member.prompter
        text = self._frame.opening + text
        prompter.refuse_far_too_long(_WHAT, text)
        tokens = (
            self._vocabulary.encode(text) if self._frame.is_chat else prompter.plain_tokens(text)
        )
        if self._frame.shown:
            tokens = self._frame.shown.attached(tokens)
        self._vocabulary.check(tokens)
        return tokens

    def _is_question_first(self, question: TypedQuestion) -> bool:
        """Images always come first, so that all the questions share them."""
        is_long = question.type == "choice" and len(question.options) >= _QUESTION_FIRST
        return is_long and not self._images

    def _around_the_input(
        self, question: TypedQuestion, order: Sequence[Option]
    ) -> tuple[str, str]:
        if self._is_question_first(question):
            return f"{_asked(question, order)}\n\nInput: ", ""
        if not self._text:
            return "", _asked(question, order)
        return "Input: ", f"\n\n{_asked(question, order)}"

    def _rows(self, question: TypedQuestion, n_orders: int) -> list[_Row]:
        def texts() -> list[list[str]]:
            around = (
                self._around_the_input(question, order) for order in orders(question, n_orders)
            )
            return [[*map(self._member.prompter.quoted, both)] for both in around]

        key = _Row, question.digest, n_orders, bool(self._images), bool(self._text)
        known = once(self._vocabulary, key, texts)
        return [self._row(question, before, after) for before, after in known]

    def _row(self, question: TypedQuestion, before: str, after: str) -> _Row:
        closing = self._frame.closing + _CUES[question.type]
        if self._is_question_first(question):
            listing = before.rstrip()
            head = once(self._vocabulary, (self._frame, listing), lambda: self._tokens(listing))
            rest = f" {self._text}{after}"
        else:
            head = self._input_first = self._input_first or self._tokens(before + self._text)
            rest = after
        self._member.prompter.refuse_far_too_long(_WHAT, rest)
        rest += closing
        prefix, tail = prefix_and_tail(head)
        # A join would read the end of the input again, without a break. It also needs a tail.
        if BREAK in self._text or self._images:
            tokens = self._tokens(before + self._text + after + closing)
            shared = common_length([prefix, tokens])
            return _Row(tokens[:shared], tokens[shared:])
        keep, more = self._vocabulary.join(tail, rest)
        return _Row(prefix, tail[:keep] + more)

    def _paths(self, question: TypedQuestion, sampling: Sampling) -> Job[tuple[list[_Row], int]]:
        """Sample the model's reasoning up to its answer, and count the tokens drawn."""
        before, after = self._around_the_input(question, question.options)
        asked = f"{before}{self._text}{after}\n\n{_REASON}"
        reader = AnswerReader(
            self._member, self._member.prompter.as_it_is(asked, self._system, self._images)
        )
        seeds = sampling.path_seeds(reader.prompt.tokens)
        written = yield from reader.writer(sampling, to_end=False).write(seeds)

        rows = []
        for reply in written:
            if found := reader.extractor.find(reply.text):
                text = reply.text[: found.start]
            else:
                text = reader.spaced(reader.extractor.with_cue(reply.text))
            stem = reader.tokens_for(text, reply.tokens or reader.tail)
            rows.append(_Row(reader.prefix, stem, "" if text[-1:] in ' \n{"' else " "))
        return rows, sum(reply.draws for reply in written)

    def estimate(
        self, questions: Mapping[str, TypedQuestion], n_orders: int, sampling: Sampling | None
    ) -> Job[Estimate]:
        """Answer each question in `n_orders` orders of its options, or on sampled paths."""
        # Rows with one prefix are scored together. Nothing is scored until all are known to fit.
        by_prefix: dict[tuple[int, ...], list[_Scored]] = {}
        drawn = prepared = 0
        for name, question in questions.items():
            if sampling:
                rows, count = yield from self._paths(question, sampling)
                drawn += count
            else:
                rows = self._rows(question, n_orders)
            for row in rows:
                by_prefix.setdefault(tuple(row.prefix), []).append(self._ready(name, question, row))
            prepared += len(rows) * len(question.options)
            if prepared >= _OPTIONS_IN_A_STEP:
                prepared = 0
                yield from let_others_run()

        tables: dict[str, list[list[float]]] = {name: [] for name in questions}
        read = 0
        for prefix, scored in by_prefix.items():
            read += len(prefix) + sum(len(one.stem) for one in scored)
            for step in _in_steps(scored):
                stems = [one.stem for one in step]
                replies = yield ScoreRequest([*prefix], stems, [x.options.queries for x in step])
                for one, reply in zip(step, replies, strict=True):
                    tables[one.name].append(one.options.logprobs(reply))

        decisions = {name: _decision(questions[name], table) for name, table in tables.items()}
        weakest = max(decisions.values(), key=lambda decision: decision.nll or 0)
        statistics = {name: getattr(weakest, name) for name in ("mean", "std", "nll")}
        return Estimate(decisions=decisions, usage=Usage(read, drawn), **statistics)

    def _ready(self, name: str, question: TypedQuestion, row: _Row) -> _Scored:
        options = _options_after(self._vocabulary, question, row)
        stem = row.stem[: len(row.stem) - options.dropped]
        length = len(row.prefix) + len(stem) + options.longest
        _checks.fits(_WHAT, length, self._member.context_length, "input")
        return _Scored(name, stem, options)


def _decision(question: TypedQuestion, table: list[list[float]]) -> Decision:
    logprobs = np.maximum(np.array(table), _LEAST_LOGPROB)  # a stored result has no -inf
    if (logprobs.max(1) == _LEAST_LOGPROB).any():
        raise ModelError("The model gives none of a question's options any probability.")
    decision = Decision(
        type=question.type,  # type: ignore[arg-type]
        probabilities=dict.fromkeys((option.value for option in question.options), 0.0),
        measures={"option_mass": float(np.exp(logprobs).sum(1).mean())},
        logprobs=logprobs.tolist(),
        question_digest=question.digest,
        levels=question.level_names,
    )
    return with_probabilities(decision, unfitted(decision))
