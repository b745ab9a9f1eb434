"""From graded estimates to a confidence and a threshold: for each part, and for a whole record."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from pyuqfast.calibration import features, threshold
from pyuqfast.calibration.graded import Graded
from pyuqfast.calibration.regression import Features, Regression, common_names
from pyuqfast.calibration.threshold import Split
from pyuqfast.estimate import Decision, Estimate, can_be_wrong, least_confidence, parts_of

_RISKS = 0.01, 0.02, 0.05, 0.1, 0.15, 0.2, 0.25, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9
_WELL_GRADED = 0.95  # the share of the records that ask a question, and have its gold


class Rule(NamedTuple):
    regression: Regression
    # By a question's digest, or else under "". A threshold is None if the data prove none safe.
    thresholds: dict[str, float | None]
    coverage: float
    other_risks: str = ""  # if they prove none at all: a sentence on the risks that they support

    @property
    def lowest(self) -> float | None:
        return min((x for x in self.thresholds.values() if x is not None), default=None)


class _Row(NamedTuple):
    """A graded part, or a whole record."""

    features: Features | None  # None for a part that is always passed
    is_right: bool
    group: int
    is_repeat: bool
    question: str = ""  # each question passes only on evidence of its own
    # It passes only if this too is a confidence that may pass: that of a record's weakest part.
    weakest: float = 1.0


def rules(
    both: list[list[Graded]],
    risk: float,
    answer_rate: float,
    may_pass: Callable[[Any], bool] = lambda part: True,
) -> tuple[Rule, Rule | None]:
    """Fit the rule for parts, and one for whole records unless each record is one part."""
    graded = [[_rows_of(one, may_pass) for one in half] for half in both]
    parts = [[row for rows, _ in half for row in rows] for half in graded]
    is_answer = None in parts_of(both[0][0].estimate)
    for_parts = _rule(parts, _fitted(parts, is_answer), risk, answer_rate, _seldom_graded(both))

    records = [
        [(rows, whole) for rows, whole in half if rows and whole is not None] for half in graded
    ]
    every = [record for half in records for record in half]
    has_several = any(len(rows) > 1 or rows[0].is_right != whole for rows, whole in every)
    if not (all(records) and has_several):
        return for_parts, None

    wholes = [[_whole_row(rows, whole, for_parts) for rows, whole in half] for half in records]
    has_both_grades = len({row.is_right for row in wholes[0] if not row.is_repeat}) == 2
    regression = _fitted(wholes, is_answer=False) if has_both_grades else features.INDEPENDENT
    return for_parts, _rule(wholes, regression, risk, answer_rate)


def of_answers(
    estimates: Iterable[Estimate], correct: Sequence[bool]
) -> Callable[[Estimate], float]:
    """Fit the confidence that a policy would give, with no threshold."""
    rows = [features.of_part(estimate, None) for estimate in estimates]
    fitted = Regression.fit(rows, correct, features.forms(common_names(rows), is_answer=True))
    return lambda estimate: fitted.confidence(features.of_part(estimate, None))


def _rows_of(one: Graded, may_pass: Callable[[Any], bool]) -> tuple[list[_Row], bool | None]:
    """Make a row of each graded part, and grade the whole record if all its parts are graded."""
    parts = parts_of(one.estimate)
    grades = _grades_by_part(one)
    rows = []
    for name, part in parts.items():
        if name not in grades:
            continue
        row = _Row(None, grades[name], one.group, one.is_repeat)
        if can_be_wrong(part):
            question = part.question_digest if isinstance(part, Decision) else ""
            own = features.of_part(part, name)
            rows.append(row._replace(features=own, question=question, weakest=may_pass(part)))
        elif not row.is_right:  # it was taken for no claim, so it counts, but only against us
            rows.append(row)
    # A field that only gold has makes the record wrong, though it is no part.
    return rows, all(grades.values()) if grades.keys() >= parts.keys() else None


def _grades_by_part(one: Graded) -> dict[Any, bool]:
    estimate, given = one.estimate, one.grades
    parts = parts_of(estimate)
    if None in parts:
        grades, wanted = {None: given}, "True or False for each estimate"
    elif estimate.sentences:
        is_whole = isinstance(given, Sequence) and len(given) == len(estimate.sentences)
        grades = {number: given[number] for number in parts} if is_whole else {}
        wanted = "a list for such an estimate, of True or False for each sentence"
    else:
        grades = dict(given) if isinstance(given, Mapping) else {}
        wanted = "a dict for its fields, of True or False"

    is_complete = estimate.decisions or grades.keys() >= parts.keys()
    if not (is_complete and all(map(_is_a_grade, grades.values()))):
        raise TypeError(f"correct must hold {wanted}.")
    return {name: bool(grade) for name, grade in grades.items()}


def _is_a_grade(value: Any) -> bool:
    return isinstance(value, (int, float, np.number, np.bool_)) and value in (False, True)


def _whole_row(rows: list[_Row], is_right: bool, for_parts: Rule) -> _Row:
    regression = for_parts.regression
    confidences = [regression.confidence(row.features) for row in rows if row.features] or [1.0]
    weakest = min(*confidences, *(row.weakest for row in rows))
    if any(row.question and for_parts.thresholds[row.question] is None for row in rows):
        weakest = 0.0
    own = features.of_record(confidences)
    return _Row(own, is_right, rows[0].group, rows[0].is_repeat, weakest=weakest)


def _fitted(both: list[list[_Row]], is_answer: bool) -> Regression:
    names = common_names([row.features for half in both for row in half if row.features])
    fitted_on = [(x.features, x.is_right) for x in both[0] if x.features and not x.is_repeat]
    if not fitted_on:
        raise ValueError("These data cannot support a policy: too few of them are graded.")
    rows, correct = zip(*fitted_on, strict=True)
    return Regression.fit(rows, correct, features.forms(names, is_answer))


def _seldom_graded(both: list[list[Graded]]) -> set[str]:
    """Find the questions that the graded decisions hold less often than the traffic does."""
    is_graded = defaultdict[str, list[bool]](list)
    for one in both[0] + both[1]:
        for name, decision in one.estimate.decisions.items():
            is_graded[decision.question_digest].append(name in one.grades)
    return {question for question, some in is_graded.items() if np.mean(some) < _WELL_GRADED}


def _rule(
    both: list[list[_Row]],
    regression: Regression,
    risk: float,
    answer_rate: float,
    seldom_graded: Collection[str] = (),
) -> Rule:
    by_question = defaultdict[str, list[list[_Row]]](lambda: [[], []])
    for number, half in enumerate(both):
        for row in half:
            by_question[row.question][number].append(row)
    splits = {question: _splits(some, regression) for question, some in by_question.items()}

    well_graded = [question for question in splits if question not in seldom_graded]
    pooled_rows = [[row for row in half if row.question in well_graded] for half in both]
    pooled = _splits(pooled_rows, regression) if len(well_graded) > 1 else None

    def at(risk: float) -> Rule:
        thresholds = {name: threshold.choose(*halves, risk) for name, halves in splits.items()}
        if pooled:
            own = {name: (splits[name], thresholds[name]) for name in well_graded}
            thresholds |= threshold.with_one_shared(pooled, own, risk)
        given = 0
        for question, (_, held_out) in splits.items():
            if (least := thresholds[question]) is not None:
                given += held_out.is_given(np.array([least]), least_confidence(risk)).sum()
        return Rule(regression, thresholds, float(answer_rate * given / max(len(both[1]), 1)))

    rule = at(risk)
    if rule.lowest is not None:
        return rule
    coverages = {other: at(other).coverage for other in _RISKS if other > risk}
    return rule._replace(other_risks=_advice(both, coverages))


def _splits(both: list[list[_Row]], regression: Regression) -> tuple[Split, Split]:
    are_independent = all(len({row.group for row in half}) == len(half) for half in both)
    splits = []
    for rows in both:
        confidence = [regression.confidence(row.features) if row.features else 1.0 for row in rows]
        splits.append(
            Split(
                confidence=np.array(confidence),
                weakest=np.array([row.weakest for row in rows], float),
                correct=np.array([row.is_right for row in rows], bool),
                is_repeat=np.array([row.is_repeat for row in rows], bool),
                groups=None if are_independent else np.array([row.group for row in rows], int),
            )
        )
    return splits[0], splits[1]


def _advice(both: list[list[_Row]], coverages: dict[float, float]) -> str:
    rows = both[0] + both[1]
    wrong = sum(not row.is_right for row in rows) / len(rows)
    held_out = len({row.group for row in both[1] if not row.is_repeat})
    found = (
        f"of {len(rows):,}, {wrong:.0%} are wrong, and the {held_out:,} held-out inputs or "
        "contexts prove no threshold safe."
    )
    lines = [
        f"\n  risk {risk:g}: {share:.0%} answered" for risk, share in coverages.items() if share
    ]
    if not lines:
        return f"{found} They support no higher risk either: give more graded results."
    return f"{found} Give more graded results, or accept one of these risks:{''.join(lines)}"
