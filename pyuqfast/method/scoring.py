"""The path-by-candidate table: the probability that the answer is `a` and ends there.

A server lists only some tokens, and each further list costs a request. So there the table is a pair
of bounds, which is narrowed as far as the result needs.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from pyuqfast.engine.requests import (
    Bounds,
    Job,
    Query,
    ScoreRequest,
    TokenReading,
    TokenStatsRequest,
)
from pyuqfast.kinds.answer.extract import Extractor, Found
from pyuqfast.kinds.answer.mentions import is_denied
from pyuqfast.measures.statistics import is_exact
from pyuqfast.method import events
from pyuqfast.method.events import Event, Spelling, bounds_of
from pyuqfast.method.member import Member
from pyuqfast.method.read import REFUSED, PathReader, Reasoning
from pyuqfast.method.vote import Ballot
from pyuqfast.prompts.vocabulary import common_length

_MOST_SPELLINGS = 64  # the most used are scored under every path, and another only under its own

# Whether "18," ends the number takes one more token to tell. That look is skipped where it could
# change a result by less than these shares.
_FINE = math.log(1e-5)  # of a likely winner's probability under that path
_COARSE = math.log(1e-3)  # of another candidate's mean
_CLOSE = math.log(0.99)  # a contender this near the best may still win

# How far apart a server may leave the bounds of one event, at first.
_ROUGH = 1e-2
_TIGHT = 4e-4  # for given paths and the table's measures; and among labels, as a share of the best
_NARROWING = 4  # at each turn in which a likely winner is not yet exact

_Array = NDArray[np.float64]
_Key = tuple[tuple[int, ...], str, str, tuple[Spelling, ...]]  # what tells paths apart here


@dataclass(eq=False)
class _Sum:
    """The terms of an event's probability that are known so far."""

    event: Event
    tolerance: float
    terms: list[Bounds] = field(default_factory=list)
    # Separators not yet looked past: the log-probability of reaching each, and the tokens to it.
    open_ends: list[tuple[Bounds, list[int]]] = field(default_factory=list)

    @property
    def answer(self) -> str:
        return self.event.spelling.answer

    @property
    def at_most(self) -> float:
        return events.total(self.terms + [reached for reached, _ in self.open_ends]).high


def _totals(sums: list[_Sum]) -> dict[str, float]:
    """For each answer, about the log of its probabilities' sum over the paths."""
    totals: dict[str, float] = defaultdict(lambda: -math.inf)
    for one in sums:
        totals[one.answer] = float(np.logaddexp(totals[one.answer], one.at_most))
    return totals


def _forked(
    reader: PathReader, stem: Sequence[int], rest: str, continuations: Sequence[str]
) -> tuple[list[int], list[list[int]]]:
    """As `events.forked`, and refuse continuations that do not fit the model's context."""
    shared, sequences = events.forked(reader.member.vocabulary, stem, rest, continuations)
    longest = len(shared) + max(map(len, sequences))
    reader.check_fits("The prompt with a path and an answer", longest + 1)
    return shared, sequences


def shares(
    reader: PathReader, choices: Sequence[tuple[list[int], str, tuple[str, str]]]
) -> Job[_Array]:
    """Each choice is a stem, the text after it, and two texts of which one must come next.

    Returns the bounds of the logs of each text's share of the two: [2, choices, texts].
    """
    forks = [_forked(reader, *choice) for choice in choices]
    vocabulary = reader.member.vocabulary
    queries = [[events.spelled(vocabulary, tokens) for tokens in both] for _, both in forks]
    rows = yield ScoreRequest(reader.prefix, [stem for stem, _ in forks], queries)
    own = np.array([[*map(bounds_of, row)] for row in rows]).transpose(2, 0, 1).clip(min=-1e30)
    return own - np.logaddexp(own, own[::-1, :, ::-1])


def support_of_answers(
    reader: PathReader, paths: Sequence[Reasoning], ballot: Ballot
) -> Job[dict[str, float]]:
    """For each answer: its spellings' probabilities, summed over only the paths that gave it."""
    own = sorted((p.stem, p.rest, p.gap, s) for p in paths if (s := ballot.spelling_of(p)))
    forks = [_forked(reader, stem, rest, [gap + s.text]) for stem, rest, gap, s in own]
    queries = [[Query(tokens)] for _, (tokens,) in forks]
    logprobs = yield ScoreRequest(reader.prefix, [stem for stem, _ in forks], queries)
    support: dict[str, float] = defaultdict(float)
    for (*_, spelling), (logprob,) in zip(own, logprobs, strict=True):
        support[spelling.answer] += math.exp(bounds_of(logprob).low)
    return support


def choose_labels(
    paths: Sequence[Reasoning], extractor: Extractor, table: _Array
) -> list[Reasoning]:
    """A path with no label takes the one that it makes most likely, unless it was cut off.

    That is a vote only if the path had mentioned the label.
    """
    chosen, labels = list(paths), extractor.reader.labels
    for i, path in enumerate(paths):
        may_choose = path.found is None and not path.is_cut_off and path.error != REFUSED
        if labels and may_choose and table[i].max() > -math.inf:
            label, reply = labels.names[int(table[i].argmax())], extractor.reply_in(path.said)[1]
            named = (x.answer for x in labels.mentions(reply) if not is_denied(reply, x.start))
            chosen[i] = path.with_label(label, is_guess=label not in named or bool(path.error))
    return chosen


def choose_numbers(reader: PathReader, paths: Sequence[Reasoning]) -> Job[list[Found | None]]:
    """Of each path's last numbers, the one that the model finds likeliest after the path's cue."""
    numbers = [reader.extractor.numbers(path.said) for path in paths]
    chosen = [some[0] if some else None for some in numbers]
    if due := [i for i, some in enumerate(numbers) if len(some) > 1]:
        texts = {
            i: [paths[i].gap + paths[i].said[x.start : x.end].strip() for x in numbers[i]]
            for i in due
        }
        forks = [_forked(reader, paths[i].stem, paths[i].rest, texts[i]) for i in due]
        endings = reader.member.vocabulary.endings("number", after=".")  # anything but a digit
        queries = [[Query(tokens, endings) for tokens in some] for _, some in forks]
        rows = yield ScoreRequest(reader.prefix, [stem for stem, _ in forks], queries)
        for i, row in zip(due, rows, strict=True):
            chosen[i] = numbers[i][int(np.argmax([bounds_of(reply).low for reply in row]))]
    return chosen


def logprobs_of(member: Member, prompts: Sequence[list[int]], texts: Sequence[str]) -> Job[_Array]:
    """[prompts, texts]: that the text comes next. The prompts end alike."""
    queries = [Query(member.vocabulary.join(prompts[0], text)[1]) for text in texts]
    fork = common_length([prompt[:-1] for prompt in prompts])
    stems = [prompt[fork:] for prompt in prompts]
    rows = yield ScoreRequest(prompts[0][:fork], stems, [queries] * len(stems))
    return np.array([[bounds_of(reply).high for reply in row] for row in rows])


def token_readings(reader: PathReader, paths: Sequence[Reasoning]) -> Job[list[list[TokenReading]]]:
    """At each token of each path's whole text."""
    stems, texts = [], []
    for path in paths:
        text = reader.spaced(path.text) if path.drawn is None else path.text
        tokens = reader.tokens_for(text, path.drawn or reader.tail)
        reader.check_fits("The prompt with a path", len(tokens))
        start = common_length([tokens, reader.tail])
        stems.append(tokens[:start])
        texts.append(tokens[start:])
    return (yield TokenStatsRequest(reader.prefix, stems, texts))


class TableScorer:
    """Scores the ballot's candidates under one member's paths."""

    def __init__(self, reader: PathReader, ballot: Ballot) -> None:
        self._reader, self._vocabulary, self._ballot = reader, reader.member.vocabulary, ballot
        self._candidates = dict.fromkeys(ballot.candidates)
        own = [s for s in ballot.spellings if s.answer in self._candidates]
        most, others = _MOST_SPELLINGS + len(ballot.labels), set(ballot.spellings) - set(own)
        rivals = (s for s in ballot.spellings if s in others and any(map(s.extends, own[:most])))
        needed = list(dict.fromkeys([*own, *rivals]))
        self._common, self._rare = sorted(needed[:most]), set(needed[most:])

    def fill(self, paths: Sequence[Reasoning], *, has_all_paths: bool, tight: bool) -> Job[_Array]:
        """Return the lower and the upper bounds of the log-probabilities, [2, M, K]."""
        # Equal paths are scored once, and in one order, so that their order cannot show.
        keys = [
            (tuple(p.stem), p.rest, p.gap, tuple(self._rare & {self._ballot.spelling_of(p)}))
            for p in paths
        ]
        forks = {key: self._events(*key) for key in sorted(set(keys))}
        given = all(path.drawn is None for path in paths)
        allowed = np.full((len(paths), len(self._candidates)), _TIGHT if tight or given else _ROUGH)
        while True:
            rows = yield from self._rows(
                forks, dict(zip(keys, allowed, strict=True)), has_all_paths
            )
            table = np.array([rows[key] for key in keys]).transpose(2, 0, 1)
            low, high = np.exp(table)
            needed = self._needed(paths, low, high, allowed)
            if not ((high - low > needed) & (needed < allowed / 2) & (allowed > 1e-30)).any():
                return table
            allowed = needed

    def _needed(
        self, paths: Sequence[Reasoning], low: _Array, high: _Array, allowed: _Array
    ) -> _Array:
        """The tolerances that these probabilities call for. Given paths get an exact winner."""
        needed = allowed.copy()
        contends = np.array([answer in self._ballot.contenders for answer in self._candidates])
        if contends.any():
            likely = contends & (high.mean(0) >= low.mean(0)[contends].max())
            inexact = ~is_exact(low.mean(0), high.mean(0))
            gaps = (high - low).max(0) / _NARROWING
            needed[:, likely & inexact] = np.minimum(allowed / _NARROWING, gaps)[
                :, likely & inexact
            ]
            needed[:, likely & all(path.drawn is None for path in paths)] = 0
        if self._ballot.labels:  # a path that names none must choose, however unlikely all are
            choosing = np.array([path.found is None for path in paths])
            needed[choosing] = np.minimum(needed, _TIGHT * high.max(1, keepdims=True))[choosing]
        return np.minimum(needed, allowed)

    def _rows(
        self,
        forks: dict[_Key, tuple[list[int], list[Event]]],
        tolerances: dict[_Key, _Array],
        has_all_paths: bool,
    ) -> Job[dict[_Key, list[Bounds]]]:
        rows: dict[_Key, list[_Sum]] = {}
        for key, (_, some) in forks.items():
            allowed = dict(zip(self._candidates, tolerances[key].tolist(), strict=True))
            rows[key] = []
            for event in some:
                answers = (one.spelling.answer for one in (event, event.parent) if one)
                rows[key].append(_Sum(event, min(allowed.get(x, 1.0) for x in answers)))
        stems = [stem for stem, _ in forks.values()]
        yield from self._score_spellings(stems, list(rows.values()))

        sums = [one for row in rows.values() for one in row]
        likely = self._ballot.contenders
        # Only likely winners need the fine look past separators. The totals can name them, unless
        # another member has some of the paths, or a longer spelling is still to be subtracted.
        has_differences = any(one.event.is_in_a_difference for one in sums)
        if len(likely) > 1 and has_all_paths and not has_differences:
            yield from self._look_past_separators(sums, len(forks), fine=())
            totals = _totals(sums)
            best = max(totals[answer] for answer in likely)
            likely = [answer for answer in likely if totals[answer] >= best + _CLOSE]
        yield from self._look_past_separators(sums, len(forks), fine=likely)

        table = {}
        for key, row in rows.items():
            logprobs = {one.event: events.total(one.terms) for one in row}
            table[key] = events.answer_logprobs(logprobs, self._candidates)
        return table

    def _events(
        self, stem: Sequence[int], rest: str, gap: str, rare: Sequence[Spelling]
    ) -> tuple[list[int], list[Event]]:
        spellings = [*self._common, *rare]
        shared, sequences = _forked(self._reader, stem, rest, [gap + s.text for s in spellings])
        found = events.events_of(self._vocabulary, spellings, sequences)
        return shared, [x for x in found if self._counts(x) or self._counts(x.parent)]

    def _counts(self, event: Event | None) -> bool:
        return event is not None and event.spelling.answer in self._candidates

    def _score_spellings(self, stems: list[list[int]], rows: list[list[_Sum]]) -> Job[None]:
        queries: list[list[Query]] = [[] for _ in stems]
        for asked, row in zip(queries, rows, strict=True):
            for one in row:
                asked += [Query(x.tokens, x.then, one.tolerance) for x in one.event.queries]
                asked += [Query(tokens, None, one.tolerance) for tokens in one.event.open_ends]

        results = yield ScoreRequest(self._reader.prefix, stems, queries)
        for stem, row, replies in zip(stems, rows, results, strict=True):
            values = map(bounds_of, replies)
            for one in row:
                one.terms = [next(values) for _ in one.event.queries]
                one.open_ends = [(next(values), stem + tokens) for tokens in one.event.open_ends]

    def _look_past_separators(self, sums: list[_Sum], paths: int, fine: Sequence[str]) -> Job[None]:
        """The largest open ends go first. The rest are judged again by what those have added."""
        while True:
            totals, due = _totals(sums), []
            for one in sums:
                if one.event.is_in_a_difference:
                    least = -math.inf
                elif one.answer in fine:
                    least = _FINE + one.at_most
                else:
                    least = _COARSE + totals[one.answer] - math.log(paths)
                due += [(one, *end) for end in one.open_ends if end[0].high > least]
                one.open_ends = [end for end in one.open_ends if end[0].high <= least]
            if not due:
                return

            endings = self._vocabulary.endings("number", after=".")
            queries = [
                [Query((), endings, one.tolerance * math.exp(min(-reached.high, 700)))]
                for one, reached, _ in due
            ]
            results = yield ScoreRequest(self._reader.prefix, [end for *_, end in due], queries)
            for (one, reached, _), (reply,) in zip(due, results, strict=True):
                ended = bounds_of(reply)
                one.terms.append(Bounds(reached.low + ended.low, reached.high + ended.high))
