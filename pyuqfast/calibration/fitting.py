"""From graded estimates to a confidence and a threshold: for each part, and for a whole record."""

import math
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from pyuqfast import registry
from pyuqfast.calibration import features, threshold
from pyuqfast.calibration.confidence import Features, Form, Regression, common_names
from pyuqfast.calibration.graded import Graded
from pyuqfast.calibration.parts import PartModel, Parts
from pyuqfast.calibration.threshold import Halves, Split
from pyuqfast.estimate import Estimate, least_confidence, parts_of

_RISKS = 0.01, 0.02, 0.05, 0.1, 0.15, 0.2, 0.25, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9
_WELL_GRADED = 0.95  # the share of a stratum's parts that have a grade


class Rule(NamedTuple):
    regression: Regression
    thresholds: dict[str, float | None]  # by stratum. None if the data prove no threshold safe.
    coverage: float
    advice: str = ""  # if they prove none at all: a sentence on the risks that they support

    @property
    def lowest(self) -> float | None:
        return min((x for x in self.thresholds.values() if x is not None), default=None)


class _Row(NamedTuple):
    """A graded part, or a whole record."""

    features: Features | None  # None for a part that is always passed
    is_right: bool
    group: int
    is_repeat: bool
    stratum: str = ""
    # It passes only if this too is a confidence that may pass: that of a record's weakest part.
    weakest: float = 1.0


class _GradedRecord(NamedTuple):
    rows: list[_Row]
    is_right: bool | None  # None unless all its parts are graded

    @property
    def is_one_part(self) -> bool:
        return len(self.rows) == 1 and self.rows[0].is_right == self.is_right


def rules(
    halves: list[list[Graded]], parts: Parts, model: PartModel, risk: float, answer_rate: float
) -> tuple[Rule, Rule | None]:
    """Fit the rule for parts, and one for whole records unless each record is one part."""
    records = [[_graded_record(one, parts, model) for one in half] for half in halves]
    rows = [[row for record in half for row in record.rows] for half in records]
    regression = _fitted(rows, parts.forms)
    for_parts = _rule(rows, regression, risk, answer_rate, _seldom_graded(halves, parts))

    whole = [[one for one in half if one.rows and one.is_right is not None] for half in records]
    if not all(whole) or all(record.is_one_part for half in whole for record in half):
        return for_parts, None
    rows = [[_row_of_the_whole(record, for_parts) for record in half] for half in whole]
    has_both_grades = len({row.is_right for row in rows[0] if not row.is_repeat}) == 2
    regression = _fitted(rows, Parts().forms) if has_both_grades else features.INDEPENDENT
    return for_parts, _rule(rows, regression, risk, answer_rate)


def confidence_of(
    estimates: Iterable[Estimate], correct: Sequence[bool]
) -> Callable[[Estimate], float]:
    """Fit the confidence that a policy would give estimates of one part, with no threshold."""
    parts = registry.default().parts
    rows = [parts.features(estimate, None) for estimate in estimates]
    fitted = Regression.fit(rows, correct, parts.forms(common_names(rows)))
    return lambda estimate: fitted.confidence(parts.features(estimate, None))


def warn_of_unproven(halves: list[list[Graded]], parts: Parts, rule: Rule) -> None:
    """Name the strata that the policy never passes, by a part of each."""
    if "" in rule.thresholds:
        return
    graded = Counter[str]()
    names = {}
    for one in halves[0] + halves[1]:
        for name, part in parts_of(one.estimate).items():
            names[parts.stratum(part)] = name
            graded[parts.stratum(part)] += name in one.grades
    for stratum, name in names.items():
        if rule.thresholds.get(stratum) is None:
            count = graded[stratum]
            cause = f"its {count:,} gold answers prove no threshold safe"
            cause = cause if count else "it has no gold"
            warnings.warn(f"The policy always abstains on `{name}`, since {cause}.", stacklevel=1)


def _graded_record(one: Graded, parts: Parts, model: PartModel) -> _GradedRecord:
    own = parts_of(one.estimate)
    grades = parts.grades(one.estimate, one.grades)
    is_familiar = model.familiarity(one.estimate) in (None, 1)
    rows = []
    for name, part in own.items():
        if name not in grades:
            continue
        row = _Row(None, grades[name], one.group, one.is_repeat, parts.stratum(part))
        if parts.can_be_wrong(part):
            weakest = float(is_familiar and model.may_pass(part))
            rows.append(row._replace(features=parts.features(part, name), weakest=weakest))
        elif not row.is_right:  # it always passes, so it counts, but only against us
            rows.append(row)
    # A part that only the gold has makes the record wrong, though it has no row.
    return _GradedRecord(rows, all(grades.values()) if grades.keys() >= own.keys() else None)


def _row_of_the_whole(record: _GradedRecord, for_parts: Rule) -> _Row:
    rows = record.rows
    confidences = [for_parts.regression.confidence(row.features) for row in rows if row.features]
    confidences = confidences or [1.0]
    weakest = min(*confidences, *(row.weakest for row in rows))
    if any(row.stratum and for_parts.thresholds[row.stratum] is None for row in rows):
        weakest = 0.0
    own = features.of_record(confidences)
    return _Row(own, bool(record.is_right), rows[0].group, rows[0].is_repeat, weakest=weakest)


def _fitted(halves: list[list[_Row]], forms: Callable[[Sequence[str]], list[Form]]) -> Regression:
    """Fit on the distinct inputs of the first half, with the features that all rows have."""
    fitted_on = [(x.features, x.is_right) for x in halves[0] if x.features and not x.is_repeat]
    if not fitted_on:
        raise ValueError("These data cannot support a policy: too few of them are graded.")
    names = common_names([row.features for half in halves for row in half if row.features])
    rows, correct = zip(*fitted_on, strict=True)
    return Regression.fit(rows, correct, forms(names))


def _seldom_graded(halves: list[list[Graded]], parts: Parts) -> set[str]:
    """Find the strata that the graded parts hold less often than the traffic does."""
    is_graded = defaultdict[str, list[bool]](list)
    for one in halves[0] + halves[1]:
        for name, part in parts_of(one.estimate).items():
            if stratum := parts.stratum(part):
                is_graded[stratum].append(name in one.grades)
    return {stratum for stratum, each in is_graded.items() if np.mean(each) < _WELL_GRADED}


def _rule(
    halves: list[list[_Row]],
    regression: Regression,
    risk: float,
    answer_rate: float,
    seldom_graded: Collection[str] = (),
) -> Rule:
    by_stratum = defaultdict[str, list[list[_Row]]](lambda: [[], []])
    for number, half in enumerate(halves):
        for row in half:
            by_stratum[row.stratum][number].append(row)
    splits = {stratum: _splits(own, regression) for stratum, own in by_stratum.items()}
    well_graded = [stratum for stratum in splits if stratum not in seldom_graded]
    pooled = None
    if len(well_graded) > 1:
        pooled_rows = [[row for row in half if row.stratum in well_graded] for half in halves]
        pooled = _splits(pooled_rows, regression)

    def at(risk: float) -> Rule:
        thresholds = {stratum: threshold.choose(*own, risk) for stratum, own in splits.items()}
        if pooled:
            alone = {stratum: (splits[stratum], thresholds[stratum]) for stratum in well_graded}
            thresholds |= threshold.with_one_shared(pooled, alone, risk)
        given = 0
        for stratum, (_, held_out) in splits.items():
            if (least := thresholds[stratum]) is not None:
                given += held_out.is_given(np.array([least]), least_confidence(risk)).sum()
        return Rule(regression, thresholds, float(answer_rate * given / max(len(halves[1]), 1)))

    rule = at(risk)
    if rule.lowest is not None:
        return rule
    coverages = {other: at(other).coverage for other in _RISKS if other > risk}
    factors = (threshold.factor_needed(own, risk) for own in (pooled, *splits.values()) if own)
    return rule._replace(
        advice=_advice(halves, coverages, min(filter(None, factors), default=None))
    )


def _splits(halves: list[list[_Row]], regression: Regression) -> Halves:
    are_independent = all(len({row.group for row in half}) == len(half) for half in halves)

    def split(rows: list[_Row]) -> Split:
        confidence = [regression.confidence(row.features) if row.features else 1.0 for row in rows]
        return Split(
            confidence=np.array(confidence),
            weakest=np.array([row.weakest for row in rows], float),
            correct=np.array([row.is_right for row in rows], bool),
            is_repeat=np.array([row.is_repeat for row in rows], bool),
            groups=None if are_independent else np.array([row.group for row in rows], int),
        )

    return split(halves[0]), split(halves[1])


def _advice(halves: list[list[_Row]], coverages: dict[float, float], factor: float | None) -> str:
    rows = halves[0] + halves[1]
    wrong = sum(not row.is_right for row in rows) / len(rows)
    held_out = len({row.group for row in halves[1] if not row.is_repeat})
    found = (
        f"of {len(rows):,}, {wrong:.0%} are wrong, and the {held_out:,} held-out inputs or "
        "contexts prove no threshold safe."
    )
    more = "Even the surest are wrong too often, so more graded results are unlikely to help."
    if factor:
        records = sum(len({row.group for row in half}) for half in halves)
        count = 10 * math.ceil(records * (factor - 1) / 10)
        more = f"At these error rates, about {count:,} more graded results would do."
    lines = [f"\n  - risk {risk:g}: {x:.0%} answered" for risk, x in coverages.items() if x]
    if not lines:
        return f"{found} {more} They support no higher risk either."
    return f"{found} {more} You may accept one of these risks:{''.join(lines)}"
