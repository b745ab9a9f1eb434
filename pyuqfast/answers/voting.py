"""The majority vote."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from pyuqfast import _checks
from pyuqfast.answers.similarity import Similarity
from pyuqfast.answers.statement import ANSWER_TYPES, as_statement, read_statement

ROUND = 4  # the paths that are sampled between two looks at the vote
_SETTLED = 0.8  # docs/quality.md has what it saves and costs


@dataclass(frozen=True)
class Vote:
    answer: str | None
    """The most frequent normal form: the first in sorted order if tied; None if there is none."""
    share: float
    """Its votes divided by the number of paths, answerless ones included."""
    counts: dict[str, int]
    """Votes by normal form, most first."""
    tied: bool


def tally(normal_forms: list[str | None]) -> Vote:
    counts = Counter(answer for answer in normal_forms if answer is not None)
    ranked = sorted(counts.items(), key=lambda item: (-item[1], item[0]))
    if not ranked:
        return Vote(None, 0.0, {}, tied=False)
    answer, votes = ranked[0]
    tied = len(ranked) > 1 and ranked[1][1] == votes
    return Vote(answer, votes / len(normal_forms), dict(ranked), tied)


def is_settled(normal_forms: list[str | None], most_paths: int) -> bool:
    """Whether the paths still to come cannot change the winner, or probably would not.

    The second test is that of Aggarwal et al. 2023: under a uniform prior, the posterior
    probability that the leader is more likely than the runner-up.
    """
    first, second, *_ = [*tally(normal_forms).counts.values(), 0, 0]
    left, draws = most_paths - len(normal_forms), first + second + 1
    if left == 0 or first - second > left:
        return True
    return sum(math.comb(draws, k) for k in range(second + 1)) / 2**draws <= 1 - _SETTLED


def representatives(
    answers: Sequence[str], similarity: Similarity, question: str = ""
) -> dict[str, str]:
    """Map each answer to the most frequent, then the shortest, of those that mean the same."""
    if similarity.name == "exact":
        return {answer: answer for answer in answers}
    counts = Counter(answers)
    ranked = sorted(counts, key=lambda answer: (-counts[answer], len(answer), answer))
    classes = similarity.compare(ranked, question).classes
    return {answer: ranked[first] for answer, first in zip(ranked, classes, strict=True)}


def vote(
    answers: Iterable[str | float | None], *, answer_type: str = "auto", similarity: str = "exact"
) -> Vote:
    """Normalise `answers` and count them. None stands for a path with no answer.

    `similarity` says which free-text answers count as one, as in `text_measures`.
    """
    _checks.one_of("answer_type", answer_type, ANSWER_TYPES)
    if isinstance(answers, str):
        raise TypeError("answers must be a list of answers, not one string.")
    readings = [
        None if a is None else read_statement(as_statement(a), answer_type) for a in answers
    ]
    free = [r.answer for r in readings if r and r.answer and r.kind == "text"]
    same = representatives(free, Similarity(similarity))
    return tally([same.get(r.answer, r.answer) if r and r.answer else None for r in readings])
