"""Typed questions about one input. Each option is scored by its name, in several orders.

A question's prompt depends on that question alone, so questions never see each other.
"""

import random
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from pyuqfast import _checks
from pyuqfast.config import Sampling
from pyuqfast.estimate import Decision, Estimate, Usage
from pyuqfast.measures.decisions import unfitted, with_probabilities
from pyuqfast.method.member import Member
from pyuqfast.method.prompt import TAIL
from pyuqfast.method.read import PathReader
from pyuqfast.method.score import bounds_of
from pyuqfast.method.vocabulary import common_length
from pyuqfast.method.write import Writer
from pyuqfast.questions import Option, TypedQuestion
from pyuqfast.runtime.requests import Job, Query, ScoreRequest

# From so many options on, the question comes first, so that all inputs share its list. Otherwise
# the input comes first, so that all questions share that.
_QUESTION_FIRST = 5
_MARKER = "Zq7marker"
_LEAST_LOGPROB = -1e4
_TOLERANCE = 0.01  # on a server. It is relative, since a policy also reads the unlikely options.
_CUES = {"choice": "Option:", "score": "Option:", "noul": "Answer:"}
_REASON = 'Reason step by step, then end with "The answer is ...."'
_WHAT = "The input with a question"


class _Row(NamedTuple):
    """One order of a question's options, or one path. The options are scored after its tokens."""

    prefix: list[int]
    stem: list[int]
    gap: str = " "


def orders(question: TypedQuestion, count: int) -> list[list[Option]]:
    """As given, reversed, and then shuffled. A scale keeps its levels in sequence."""
    options, rng = [*question.options], random.Random(0)
    found = [options, options[::-1]]
    for _ in range(20 * count if question.type == "choice" else 0):
        if len(found) < count and (order := rng.sample(options, len(options))) not in found:
            found.append(order)
    return found[:count]


def _is_question_first(question: TypedQuestion) -> bool:
    return question.type == "choice" and len(question.options) >= _QUESTION_FIRST


def _asked(question: TypedQuestion, order: Sequence[Option]) -> str:
    if question.type == "noul":
        about = [f"{x.name} means: {x.description}" for x in question.options if x.description]
        asked = "\n".join([f"Question: {question.instructions}", *about])
        # Small models do best with the bare question, so that stands for the first order.
        is_bare = order[0].value and asked.endswith("?")
        return asked if is_bare else f"{asked} ({order[0].name}/{order[1].name})"
    lines = [f"- {x.name}: {x.description}" if x.description else f"- {x.name}" for x in order]
    return "\n".join([question.instructions, "Answer with one of these options:", *lines]).strip()


def _around_the_input(question: TypedQuestion, order: Sequence[Option]) -> tuple[str, str]:
    if _is_question_first(question):
        return f"{_asked(question, order)}\n\nInput: ", ""
    return "Input: ", f"\n\n{_asked(question, order)}"


class Decider:
    """For one input."""

    def __init__(self, member: Member, text: str, system: str | None) -> None:
        self._member, self._words, self._text, self._system = (
            member,
            member.vocabulary,
            text,
            system,
        )
        member.prompter.refuse_far_too_long("The input", text)
        frame = member.prompter.frame(_MARKER, system)
        self._opening, _, closing = frame.text.rpartition(_MARKER)
        self._is_chat = bool(frame.messages)
        thoughts = member.extractor.thoughts
        self._closing = closing + thoughts.skipped(frame.text) if self._is_chat else "\n"
        self._input_first: list[int] | None = None

    def _tokens(self, text: str) -> list[int]:
        prompter = self._member.prompter
        prompter.refuse_far_too_long(_WHAT, text := self._opening + text)
        self._words.check(
            tokens := self._words.encode(text) if self._is_chat else prompter.plain_tokens(text)
        )
        return tokens

    def _row(self, question: TypedQuestion, order: Sequence[Option]) -> _Row:
        before, after = _around_the_input(question, order)
        if _is_question_first(question):
            head, rest = self._tokens(before.rstrip()), f" {self._text}{after}"
        else:
            head = self._input_first = self._input_first or self._tokens(before + self._text)
            rest = after
        self._member.prompter.refuse_far_too_long(_WHAT, rest)
        keep, more = self._words.join(head[-TAIL:], rest + self._closing + _CUES[question.type])
        return _Row(head[:-TAIL], head[-TAIL:][:keep] + more)

    def _paths(self, question: TypedQuestion, sampling: Sampling) -> Job[tuple[list[_Row], int]]:
        """The model's reasoning, each up to where its answer begins; and the tokens drawn."""
        before, after = _around_the_input(question, question.options)
        asked = f"{before}{self._text}{after}\n\n{_REASON}"
        reader = PathReader(self._member, self._member.prompter.as_it_is(asked, self._system))
        written = yield from Writer(reader, sampling, False).write(
            sampling.path_seeds(reader.prompt.tokens)
        )
        rows = []
        for reply in written:
            found = reader.extractor.find(reply.text)
            text = (
                reply.text[: found.start]
                if found
                else reader.spaced(reader.extractor.with_cue(reply.text))
            )
            stem = reader.tokens_for(text, reply.tokens or reader.tail)
            rows.append(_Row(reader.prefix, stem, "" if text[-1:] in ' \n{"' else " "))
        return rows, sum(reply.draws for reply in written)

    def estimate(
        self, questions: Mapping[str, TypedQuestion], n_orders: int, sampling: Sampling | None
    ) -> Job[Estimate]:
        """With `sampling`, the paths take the place of the orders."""
        rows, drawn = dict[str, list[_Row]](), 0
        for name, question in questions.items():
            if sampling:
                rows[name], count = yield from self._paths(question, sampling)
                drawn += count
            else:
                rows[name] = [self._row(question, order) for order in orders(question, n_orders)]
        # Rows with one prefix make one request. Nothing is scored until all are known to fit.
        by_prefix: dict[tuple[int, ...], list[tuple[str, list[int], list[Query]]]] = {}
        for name, some in rows.items():
            for row, queries in zip(some, self._queries(questions[name], some), strict=True):
                by_prefix.setdefault(tuple(row.prefix), []).append((name, *queries))
        tables = {name: list[list[float]]() for name in questions}
        for prefix, asked in by_prefix.items():
            names, stems, queries = zip(*asked, strict=True)
            replies = yield ScoreRequest([*prefix], stems, queries)  # type: ignore[arg-type]
            for name, reply in zip(names, replies, strict=True):
                tables[name].append([bounds_of(x).high for x in reply])
        decisions = {name: _decision(questions[name], table) for name, table in tables.items()}
        weakest = max(decisions.values(), key=lambda decision: decision.nll or 0)
        read = sum(
            len(prefix) + sum(len(stem) for _, stem, _ in x) for prefix, x in by_prefix.items()
        )
        statistics = {name: getattr(weakest, name) for name in ("mean", "std", "nll")}
        return Estimate(decisions=decisions, usage=Usage(read, drawn), **statistics)

    def _queries(
        self, question: TypedQuestion, rows: list[_Row]
    ) -> list[tuple[list[int], list[Query]]]:
        """Each row's stem, and the event that an option's whole name comes next and ends there."""
        # Yes and No are whole words, so the pass that would look at their ends is saved.
        ending = None if question.type == "noul" else self._words.endings("option")
        by_end: dict[tuple[object, ...], tuple[int, list[Query]]] = {}
        found = []
        for prefix, stem, gap in rows:
            if (key := (gap, *(tail := stem[-TAIL // 2 :]))) not in by_end:
                joins = [self._words.join(tail, gap + option.name) for option in question.options]
                sequences = [tail[:keep] + more for keep, more in joins]
                fork = common_length([tail, *(sequence[:-1] for sequence in sequences)])
                by_end[key] = (
                    len(tail) - fork,
                    [Query(x[fork:], ending, relative_tolerance=_TOLERANCE) for x in sequences],
                )
            dropped, queries = by_end[key]
            longest = len(prefix) + len(stem) + max(len(query.tokens) for query in queries)
            _checks.fits(_WHAT, longest, self._member.context_length, "input")
            found.append((stem[: len(stem) - dropped], queries))
        return found


def _decision(question: TypedQuestion, table: list[list[float]]) -> Decision:
    logprobs = np.maximum(np.array(table), _LEAST_LOGPROB)
    decision = Decision(
        type=question.type,  # type: ignore[arg-type]
        probabilities=dict.fromkeys((option.value for option in question.options), 0.0),
        measures={"option_mass": min(float(np.exp(logprobs).sum(1).mean()), 1.0)},
        logprobs=logprobs.tolist(),
        question_digest=question.digest,
    )
    return with_probabilities(decision, unfitted(decision))
