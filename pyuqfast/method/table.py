"""The path-by-candidate table: the probability that the answer is `a` and ends there.

A server lists only some tokens, and each further list costs a request. So there the table is a pair
of bounds, which is narrowed as far as the result needs.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pyuqfast.engine.requests import Bounds, Job, Query, ScoreRequest
from pyuqfast.measures.statistics import is_exact
from pyuqfast.method import events
from pyuqfast.method.events import Event, Spelling, bounds_of
from pyuqfast.method.paths import Reasoning
from pyuqfast.method.prompt_tokens import PromptTokens
from pyuqfast.method.vote import Ballot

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
_FINEST = 1e-30

_Array = NDArray[np.float64]


class Precision(NamedTuple):
    has_all_paths: bool  # if not, another member of an ensemble has some, and may change the winner
    is_tight: bool  # whether every candidate's probability matters, and not only the winner's


class _Cut(NamedTuple):
    """All that tells two paths apart here."""

    stem: tuple[int, ...]
    rest: str
    gap: str
    rare_spellings: tuple[Spelling, ...]


class _Fork(NamedTuple):
    stem: list[int]  # the tokens that all of a path's events share
    events: list[Event]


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
    """Return for each answer about the log of its probabilities' sum over the paths."""
    totals = defaultdict[str, float](lambda: -math.inf)
    for one in sums:
        totals[one.answer] = float(np.logaddexp(totals[one.answer], one.at_most))
    return totals


class TableScorer:
    """Scores the ballot's candidates under one member's paths."""

    def __init__(self, prompt: PromptTokens, ballot: Ballot) -> None:
        self._prompt = prompt
        self._ballot = ballot
        self._candidates = dict.fromkeys(ballot.candidates)

        # Another answer's spelling matters only if it extends a candidate's, and so comes off that.
        most = _MOST_SPELLINGS + len(ballot.labels)
        own = [one for one in ballot.spellings if one.answer in self._candidates]
        others = [one for one in ballot.spellings if one.answer not in self._candidates]
        needed = own + [other for other in others if any(map(other.extends, own[:most]))]
        self._common = sorted(needed[:most])
        self._rare = set(needed[most:])

    def fill(self, paths: Sequence[Reasoning], precision: Precision) -> Job[_Array]:
        """Return the lower and the upper bounds of the log-probabilities, [2, M, K]."""
        # Equal paths are scored once, and in one order, so that their order cannot show.
        cuts = [self._cut_of(path) for path in paths]
        forks = {cut: self._fork_at(cut) for cut in sorted(set(cuts))}
        are_given = all(path.drawn is None for path in paths)
        first_tolerance = _TIGHT if precision.is_tight or are_given else _ROUGH
        allowed = np.full((len(paths), len(self._candidates)), first_tolerance)
        while True:
            tolerances = dict(zip(cuts, allowed, strict=True))
            rows = yield from self._rows(forks, tolerances, precision.has_all_paths)
            table = np.array([rows[cut] for cut in cuts]).transpose(2, 0, 1)
            low, high = np.exp(table)
            needed = self._needed(paths, low, high, allowed)
            is_worth_a_turn = (high - low > needed) & (needed < allowed / 2) & (allowed > _FINEST)
            if not is_worth_a_turn.any():
                return table
            allowed = needed

    def _cut_of(self, path: Reasoning) -> _Cut:
        rare = self._rare & {self._ballot.spelling_of(path)}
        return _Cut(tuple(path.stem), path.rest, path.gap, tuple(rare))

    def _fork_at(self, cut: _Cut) -> _Fork:
        spellings = [*self._common, *cut.rare_spellings]
        texts = [cut.gap + spelling.text for spelling in spellings]
        shared, sequences = self._prompt.forked(cut.stem, cut.rest, texts)
        found = events.events_of(self._prompt.vocabulary, spellings, sequences)
        return _Fork(shared, [x for x in found if self._counts(x) or self._counts(x.parent)])

    def _counts(self, event: Event | None) -> bool:
        return event is not None and event.spelling.answer in self._candidates

    def _needed(
        self, paths: Sequence[Reasoning], low: _Array, high: _Array, allowed: _Array
    ) -> _Array:
        """Return the tolerances that these probabilities call for."""
        needed = allowed.copy()
        contends = np.array([answer in self._ballot.contenders for answer in self._candidates])
        if contends.any():
            may_win = contends & (high.mean(0) >= low.mean(0)[contends].max())
            too_wide = may_win & ~is_exact(low.mean(0), high.mean(0))
            narrower = np.minimum(allowed, (high - low).max(0)) / _NARROWING
            needed[:, too_wide] = narrower[:, too_wide]
            if all(path.drawn is None for path in paths):  # given paths get an exact winner
                needed[:, may_win] = 0
        if self._ballot.labels:  # a path that names none must choose, however unlikely all are
            choosing = np.array([path.found is None for path in paths])
            needed[choosing] = np.minimum(needed, _TIGHT * high.max(1, keepdims=True))[choosing]
        return np.minimum(needed, allowed)

    def _rows(
        self, forks: dict[_Cut, _Fork], tolerances: dict[_Cut, _Array], has_all_paths: bool
    ) -> Job[dict[_Cut, list[Bounds]]]:
        rows = {cut: self._empty_sums(fork, tolerances[cut]) for cut, fork in forks.items()}
        yield from self._score_spellings([fork.stem for fork in forks.values()], [*rows.values()])

        # Only likely winners need the fine look past separators. The totals can name them, unless
        # another member has some of the paths, or a longer spelling is still to be subtracted.
        sums = [one for row in rows.values() for one in row]
        likely = self._ballot.contenders
        has_differences = any(one.event.is_in_a_difference for one in sums)
        if len(likely) > 1 and has_all_paths and not has_differences:
            yield from self._look_past_separators(sums, len(forks), fine=())
            totals = _totals(sums)
            best = max(totals[answer] for answer in likely)
            likely = [answer for answer in likely if totals[answer] >= best + _CLOSE]
        yield from self._look_past_separators(sums, len(forks), fine=likely)

        table = {}
        for cut, row in rows.items():
            logprobs = {one.event: events.total(one.terms) for one in row}
            table[cut] = events.answer_logprobs(logprobs, self._candidates)
        return table

    def _empty_sums(self, fork: _Fork, tolerances: _Array) -> list[_Sum]:
        """An event must be as exact as its own answer, and as the one that it comes off."""
        allowed = dict(zip(self._candidates, tolerances.tolist(), strict=True))
        sums = []
        for event in fork.events:
            answers = [one.spelling.answer for one in (event, event.parent) if one]
            sums.append(_Sum(event, min(allowed.get(answer, 1.0) for answer in answers)))
        return sums

    def _score_spellings(self, stems: list[list[int]], rows: list[list[_Sum]]) -> Job[None]:
        queries: list[list[Query]] = [[] for _ in stems]
        for asked, row in zip(queries, rows, strict=True):
            for one in row:
                asked += [Query(x.tokens, x.then, one.tolerance) for x in one.event.queries]
                asked += [Query(tokens, None, one.tolerance) for tokens in one.event.open_ends]

        results = yield ScoreRequest(self._prompt.prefix, stems, queries)
        for stem, row, replies in zip(stems, rows, results, strict=True):
            values = map(bounds_of, replies)
            for one in row:
                one.terms = [next(values) for _ in one.event.queries]
                one.open_ends = [(next(values), stem + tokens) for tokens in one.event.open_ends]

    def _look_past_separators(self, sums: list[_Sum], paths: int, fine: Sequence[str]) -> Job[None]:
        """The largest open ends go first. The rest are judged again by what those have added."""
        while due := _take_open_ends(sums, paths, fine):
            endings = self._prompt.vocabulary.endings("number", after=".")
            queries = [
                [Query((), endings, one.tolerance * math.exp(min(-reached.high, 700)))]
                for one, reached, _ in due
            ]
            stems = [stem for _, _, stem in due]
            results = yield ScoreRequest(self._prompt.prefix, stems, queries)
            for (one, reached, _), (reply,) in zip(due, results, strict=True):
                ended = bounds_of(reply)
                one.terms.append(Bounds(reached.low + ended.low, reached.high + ended.high))


def _take_open_ends(
    sums: list[_Sum], paths: int, fine: Sequence[str]
) -> list[tuple[_Sum, Bounds, list[int]]]:
    """Remove and return the open ends that are likely enough to matter."""
    totals = _totals(sums)
    due = []
    for one in sums:
        if one.event.is_in_a_difference:
            least = -math.inf
        elif one.answer in fine:
            least = _FINE + one.at_most
        else:
            least = _COARSE + totals[one.answer] - math.log(paths)
        due += [(one, reached, stem) for reached, stem in one.open_ends if reached.high > least]
        one.open_ends = [end for end in one.open_ends if end[0].high <= least]
    return due
