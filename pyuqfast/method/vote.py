"""The vote on a prompt's paths, which may come from several models."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from pyuqfast.method.events import Spelling
from pyuqfast.method.paths import Reasoning

# A candidate costs a few tokens under every path, so their number is bounded.
LEADING_CANDIDATES = 4
MOST_TIED_CANDIDATES = 16
ABSENT = "absent"  # the kind of a value that a path gives by leaving it out. It has no spelling.


@dataclass(frozen=True)
class Vote:
    answer: str | None
    """The most frequent normal form: the first in sorted order if tied; None if there is none."""
    share: float
    """Its votes divided by the number of paths, answerless ones included."""
    counts: dict[str, int]
    """Votes by normal form, most first."""
    tied: bool


def tally(votes: Sequence[str | None]) -> Vote:
    counts = Counter(answer for answer in votes if answer is not None)
    ranked = sorted(counts.items(), key=lambda item: (-item[1], item[0]))
    if not ranked:
        return Vote(None, 0.0, {}, tied=False)
    answer, most = ranked[0]
    tied = len(ranked) > 1 and ranked[1][1] == most
    return Vote(answer, most / len(votes), dict(ranked), tied)


def weighed(votes: Sequence[str | None], weights: Sequence[float]) -> dict[str, float]:
    """Add up each answer's weights, in a way that does not depend on the order of the paths."""
    by_answer = defaultdict(list)
    for answer, weight in zip(votes, weights, strict=True):
        if answer is not None:
            by_answer[answer].append(weight)
    return {answer: math.fsum(own) for answer, own in by_answer.items()}


def spelling_in(path: Reasoning | None) -> Spelling | None:
    if path is None or path.found is None:
        return None
    return Spelling(path.spelling, path.found.answer, path.found.kind)


class Ballot:
    """The paths' votes, and the candidates that are to be scored.

    Args:
        named: A path that is none of the voters. Its answer takes the place of the winner.
        same: Maps an answer to the one that represents all which mean the same.
        labels: If there are any, they are the candidates.
        weighted: Whether a vote counts by its path's probe value.
    """

    def __init__(
        self,
        paths: Sequence[Reasoning],
        named: Reasoning | None = None,
        same: Mapping[str, str] | None = None,
        labels: Sequence[str] = (),
        weighted: bool = False,
    ) -> None:
        self._same = _with_leader(same or {}, named.answer if named else None)
        self.labels = [Spelling(label, label, "label") for label in labels]
        self.spellings = self._ranked_spellings([*paths, named])
        self.answers = [path.answer and self._represented(path.answer) for path in paths]
        pairs = zip(paths, self.answers, strict=True)
        self.votes = [None if path.is_guess else answer for path, answer in pairs]
        self.compared = self.votes  # what the text measures compare
        self.counts = tally(self.votes).counts

        weights = [path.probe if weighted else 1.0 for path in paths]
        totals = weighed(self.votes, weights)
        most = max(totals.values(), default=0)
        # The contenders may become the answer. They are among the candidates, which are all scored.
        self.contenders = [answer for answer in self.counts if totals[answer] == most]
        if named and named.answer is not None:
            self.contenders = [named.answer]
        self.is_tied = len(self.contenders) > 1
        leading = list(self.counts)[:LEADING_CANDIDATES]
        self.candidates = list(labels or dict.fromkeys(self.contenders + leading))

    def _represented(self, answer: str) -> str:
        return self._same.get(answer, answer)

    def _ranked_spellings(self, paths: Sequence[Reasoning | None]) -> list[Spelling]:
        """List the labels, and then the paths' spellings and normal forms, the most used first."""
        used = list(filter(None, map(spelling_in, paths)))
        used += [spelling._replace(text=spelling.answer) for spelling in used]
        uses = Counter(one._replace(answer=self._represented(one.answer)) for one in used)
        ranked = sorted(uses, key=lambda spelling: (-uses[spelling], spelling))
        return [one for one in dict.fromkeys(self.labels + ranked) if one.kind != ABSENT]

    def spelling_of(self, path: Reasoning) -> Spelling | None:
        spelling = spelling_in(path)
        return spelling and spelling._replace(answer=self._represented(spelling.answer))

    def as_written(self, answer: str) -> str:
        """Return the answer as it should be shown."""
        return answer

    def also_score(self, spellings: Sequence[Spelling]) -> None:
        self.spellings = list(dict.fromkeys([*self.spellings, *spellings]))
        answers = (spelling.answer for spelling in spellings)
        self.candidates = list(dict.fromkeys([*self.candidates, *answers]))

    def shortlist(self, support: Mapping[str, float]) -> None:
        """Keep the answers with the most support, where too many are tied."""
        ranked = sorted(self.contenders, key=lambda answer: (-support[answer], answer))
        self.contenders = self.candidates = ranked[:LEADING_CANDIDATES]


def _with_leader(same: Mapping[str, str], answer: str | None) -> Mapping[str, str]:
    """Have this answer represent all that mean the same as it."""
    if answer is None:
        return same
    former = same.get(answer)
    return {other: answer if leader == former else leader for other, leader in same.items()}
