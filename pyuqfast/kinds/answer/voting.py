"""The majority vote."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from pyuqfast.errors import InputTypeError
from pyuqfast.kinds.answer import equality
from pyuqfast.kinds.answer.statement import StatementReader, as_statement
from pyuqfast.measures.similarity import Similarity
from pyuqfast.parsing.qualifiers import kept_apart
from pyuqfast.parsing.reading import TEXTS

ROUND = 4  # the paths that are sampled between two looks at the vote
_SETTLED = 0.8  # docs/quality.md has what it saves and costs
WEIGHTED_ROUND = 2  # after the first round; weights can settle a vote on fewer paths
_WEIGHTED_LEAD = 5 / 3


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


def weighed(normal_forms: Sequence[str | None], weights: Sequence[float]) -> dict[str, float]:
    """Each answer's total, which does not depend on the order of the paths."""
    own = defaultdict(list)
    for answer, weight in zip(normal_forms, weights, strict=True):
        if answer is not None:
            own[answer].append(weight)
    return {answer: math.fsum(some) for answer, some in own.items()}


def is_settled_by_weight(
    normal_forms: Sequence[str | None], weights: Sequence[float], most_paths: int
) -> bool:
    """Whether the leader's weight is well above the runner-up's."""
    first, second, *_ = [*sorted(weighed(normal_forms, weights).values(), reverse=True), 0, 0]
    return len(normal_forms) == most_paths or first > _WEIGHTED_LEAD * second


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
    answers: Sequence[tuple[str, str]], answer_type: str, similarity: Similarity, question: str = ""
) -> dict[str, str]:
    """Map each answer that means the same as others to the most frequent, then shortest, of them.

    `answers` are pairs of a normal form and its kind.
    """

    def merged(kinds: Sequence[str], classes: Callable[[list[str]], list[int]]) -> dict[str, str]:
        counts = Counter(answer for answer, kind in answers if kind in kinds)
        ranked = sorted(counts, key=lambda answer: (-counts[answer], len(answer), answer))
        return {a: ranked[first] for a, first in zip(ranked, classes(ranked), strict=True)}

    # A number that has kept its words is no formula: math-verify would drop them again.
    answers = [(a, "" if kind == "number" and " " in a else kind) for a, kind in answers]
    same = merged(["number", "formula"], equality.classes) if answer_type == "math" else {}
    if similarity.name == "exact":
        return same | merged(TEXTS, _but_for_the_article)
    return same | merged(TEXTS, lambda texts: similarity.compare(texts, question).classes)


def _but_for_the_article(texts: list[str]) -> list[int]:
    firsts = dict[str, int]()
    return [firsts.setdefault(text.removeprefix("the "), i) for i, text in enumerate(texts)]


def vote(
    answers: Iterable[str | float | None], *, answer_type: str = "auto", similarity: str = "exact"
) -> Vote:
    """Normalise `answers` and count them. None stands for a path with no answer.

    `similarity` says which free-text answers count as one, as in `text_measures`.
    """
    reader = StatementReader(answer_type)
    if isinstance(answers, str):
        raise InputTypeError("answers must be a list of answers, not one string.")
    readings = kept_apart(
        [None if a is None else reader.read(as_statement(a), alone=True) for a in answers]
    )
    given = [(r.answer, r.kind) for r in readings if r and r.answer]
    same = representatives(given, answer_type, Similarity(similarity))
    return tally([same.get(r.answer, r.answer) if r and r.answer else None for r in readings])
