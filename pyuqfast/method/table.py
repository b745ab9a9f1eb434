"""The path-by-candidate table: the probability that the answer is `a` and ends there.

A spelling's event is that its tokens come next, followed by an ending. A candidate's probability is
the sum over its spellings, less the part that a longer spelling claims: "3 1/2" comes off "3".
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pyuqfast.answers.endings import ends
from pyuqfast.engine.model import ModelInfo
from pyuqfast.engine.tasks import Job, Query, Score
from pyuqfast.method.paths import Reasoning
from pyuqfast.method.vocabulary import Vocabulary, common_length

# Looking past "18," costs a token, so it is skipped where it could add less than a share of:
_FINE = math.log(1e-5)  # the path's own probability, for the answer
_COARSE = math.log(1e-3)  # the candidate's mean, for the others
_CLOSE = math.log(0.99)  # a contender this near the best may still win


class Spelling(NamedTuple):
    text: str
    answer: str
    kind: str

    def extends(self, other: "Spelling") -> bool:
        return self.text.startswith(other.text) and ends(other.kind, self.text[len(other.text) :])


@dataclass(eq=False)
class _Event:
    spelling: Spelling
    tokens: list[int]
    parent: "_Event | None" = None  # the longest other event that contains this one
    terms: list[float] = field(default_factory=list)  # the log-probabilities of its endings
    # Separators not yet looked past: the log-probability of reaching each, and the tokens to it.
    open_ends: list[tuple[float, list[int]]] = field(default_factory=list)
    precise: bool = False  # it is a term of a difference, which magnifies errors

    @property
    def logprob(self) -> float:
        return float(np.logaddexp.reduce(self.terms))

    @property
    def at_most(self) -> float:
        return float(np.logaddexp.reduce(self.terms + [reached for reached, _ in self.open_ends]))


def _totals(events: list[_Event]) -> dict[str, float]:
    """For each answer, about the log of its probabilities' sum over the paths."""
    totals: dict[str, float] = defaultdict(lambda: -math.inf)
    for event in events:
        answer = event.spelling.answer
        totals[answer] = float(np.logaddexp(totals[answer], event.at_most))
    return totals


class Table:
    """Scores `candidates` under every path. `contenders` are those that may become the answer."""

    def __init__(
        self,
        spellings: Sequence[Spelling],
        candidates: Sequence[str],
        contenders: Sequence[str],
        vocabulary: Vocabulary,
        model: ModelInfo,
    ) -> None:
        self._candidates, self._contenders = candidates, contenders
        self._vocabulary, self._model = vocabulary, model
        own = [spelling for spelling in spellings if spelling.answer in candidates]
        self._spellings = [s for s in spellings if s in own or any(s.extends(o) for o in own)]

    def fill(
        self, prefix: list[int], paths: Sequence[Reasoning], *, whole: bool
    ) -> Job[NDArray[np.float64]]:
        """Return the log-probabilities, [M, K]. Unless `whole`, other paths count in the means."""
        # Equal paths are scored once, and in one order, so that their order cannot show.
        keys = [(tuple(path.context), path.rest, path.gap) for path in paths]
        forks = {key: self._fork(len(prefix), *key) for key in sorted(set(keys))}
        contexts = [context for context, _ in forks.values()]
        events = [some for _, some in forks.values()]
        yield from self._score_spellings(prefix, contexts, events)
        everything = [event for some in events for event in some]
        likely = self._contenders
        # The totals cannot tell the winner if they lack some paths, or what rivals claim.
        if len(likely) > 1 and whole and not any(event.precise for event in everything):
            yield from self._look_past_separators(prefix, everything, len(forks), fine=())
            totals = _totals(everything)
            best = max(totals[answer] for answer in likely)
            likely = [answer for answer in likely if totals[answer] >= best + _CLOSE]
        yield from self._look_past_separators(prefix, everything, len(forks), fine=likely)
        rows = {key: self._row(some) for key, (_, some) in forks.items()}
        return np.array([rows[key] for key in keys])

    def _fork(
        self, prefix_length: int, context: Sequence[int], rest: str, gap: str
    ) -> tuple[list[int], list[_Event]]:
        """All spellings fork at one token, or their probabilities could add up to more than 1."""
        joins = [self._vocabulary.join(context, rest + gap + s.text) for s in self._spellings]
        keep, more = self._vocabulary.join(context, rest) if rest else (len(context), [])
        reasoning = [*context[:keep], *more]
        sequences = [[*context[:keep], *more] for keep, more in joins]
        fork = common_length([reasoning, *(sequence[:-1] for sequence in sequences)])
        longest = prefix_length + max(map(len, sequences)) + 1
        self._model.check_fits("The prompt with a path and an answer", longest)

        by_tokens: dict[tuple[int, ...], _Event] = {}
        for spelling, sequence in zip(self._spellings, sequences, strict=True):
            by_tokens.setdefault(tuple(sequence[fork:]), _Event(spelling, sequence[fork:]))
        for event in by_tokens.values():
            around = [other for other in by_tokens.values() if self._contains(other, event)]
            event.parent = max(around, key=lambda other: len(other.spelling.text), default=None)
            if event.parent:
                event.precise = event.parent.precise = True
        needed = [e for e in by_tokens.values() if self._counts(e) or self._counts(e.parent)]
        return reasoning[:fork], needed

    def _counts(self, event: _Event | None) -> bool:
        return event is not None and event.spelling.answer in self._candidates

    def _contains(self, outer: _Event, inner: _Event) -> bool:
        """Whether `inner` is `outer` and then an ending, as "3 1/2" is "3" and a space."""
        *stem, last = outer.tokens
        if outer is inner or inner.tokens[: len(stem)] != stem or len(inner.tokens) == len(stem):
            return False
        piece = self._vocabulary.pieces[last]
        first, *more = (self._vocabulary.pieces[token] for token in inner.tokens[len(stem) :])
        following = first.removeprefix(piece) + "".join(more)
        same_start = inner.tokens[len(stem)] == last or (first != piece and first.startswith(piece))
        return same_start and ends(outer.spelling.kind, following)

    def _other_endings(self, event: _Event) -> list[tuple[list[int], bool]]:
        *stem, last = event.tokens
        others = self._vocabulary.other_endings(event.spelling.kind, last)
        return [(stem + tokens, is_open) for tokens, is_open in others]

    def _score_spellings(
        self, prefix: list[int], contexts: list[list[int]], events: list[list[_Event]]
    ) -> Job[None]:
        queries: list[list[Query]] = [[] for _ in contexts]
        for asked, some in zip(queries, events, strict=True):
            for event in some:
                asked.append(Query(event.tokens, self._vocabulary.endings(event.spelling.kind)))
                asked += [Query(tokens) for tokens, _ in self._other_endings(event)]
        results = yield from Score(prefix, contexts, queries).run()

        for context, some, values in zip(contexts, events, map(iter, results), strict=True):
            for event in some:
                event.terms.append(next(values))
                for tokens, is_open in self._other_endings(event):
                    if is_open:
                        event.open_ends.append((next(values), context + tokens))
                    else:
                        event.terms.append(next(values))

    def _look_past_separators(
        self, prefix: list[int], events: list[_Event], paths: int, fine: Sequence[str]
    ) -> Job[None]:
        """The largest open ends go first. The rest are judged again by what those have added."""
        while True:
            totals, due = _totals(events), []
            for event in events:
                if event.precise:
                    least = -math.inf
                elif event.spelling.answer in fine:
                    least = _FINE + event.at_most
                else:
                    least = _COARSE + totals[event.spelling.answer] - math.log(paths)
                due += [(event, *end) for end in event.open_ends if end[0] > least]
                event.open_ends = [end for end in event.open_ends if end[0] <= least]
            if not due:
                return
            ending = [Query((), self._vocabulary.endings("number", after="."))]
            contexts = [tokens for _, _, tokens in due]
            results = yield from Score(prefix, contexts, [ending] * len(due)).run()
            for (event, reached, _), (ended,) in zip(due, results, strict=True):
                event.terms.append(reached + ended)

    def _row(self, events: list[_Event]) -> list[float]:
        row = dict.fromkeys(self._candidates, -math.inf)
        for event in filter(self._counts, events):
            own = event.logprob
            claimed = sum(math.exp(e.logprob - own) for e in events if e.parent is event)
            if claimed < 1:
                answer = event.spelling.answer
                row[answer] = float(np.logaddexp(row[answer], own + math.log1p(-claimed)))
        return [min(logprob, 0.0) for logprob in row.values()]
