"""From graded estimates to a confidence and a threshold: for each part, and for a whole record."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from pyuqfast import _checks
from pyuqfast.calibration import features, threshold
from pyuqfast.calibration.options import OptionModel, QuestionModels
from pyuqfast.calibration.regression import Features, Regression, common_names
from pyuqfast.calibration.threshold import Split
from pyuqfast.estimate import Estimate, can_be_wrong, parts_of, with_parts
from pyuqfast.measures.catalog import SEEN_BY_PROBE
from pyuqfast.measures.decisions import with_probabilities
from pyuqfast.settings import Settings

LEAST_ANSWERS = 20
_RISKS = 0.01, 0.02, 0.05, 0.1, 0.15, 0.2, 0.25, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9


class Graded(NamedTuple):
    estimate: Estimate
    grades: Any  # as `Policy.fit` takes them
    group: int = 0  # only groups are independent: records, or the replies to one context


class Rule(NamedTuple):
    regression: Regression
    threshold: float | None  # None if the data prove none safe
    coverage: float
    other_risks: str = ""  # if they prove none: a sentence on the risks that they do support


def answered(estimates: Iterable[Estimate], correct: Iterable[Any]) -> tuple[list[Graded], float]:
    """The distinct estimates that have an answer, and their share of all."""
    estimates, labels = list(_checks.items(estimates)), list(_checks.items(correct))
    if len(estimates) != len(labels):
        raise ValueError(f"There are {len(estimates):,} estimates and {len(labels):,} labels.")
    if not all(isinstance(estimate, Estimate) for estimate in estimates):
        raise TypeError("estimates must be the results of a Scorer.")
    if seen := sum(estimate.seen_by_probe for estimate in estimates):
        warnings.warn(SEEN_BY_PROBE.format(seen), stacklevel=1)
    distinct = {  # results with no probabilities may be alike without being repeats
        i if estimate.mean is None and not estimate.sentences else repr(estimate): Graded(
            estimate, label
        )
        for i, (estimate, label) in enumerate(zip(estimates, labels, strict=True))
        if not estimate.seen_by_probe
    }
    warn_of_repeats(len(estimates) - seen - len(distinct))
    kept = [one for one in distinct.values() if one.estimate.status == "ok"]
    if len(kept) < LEAST_ANSWERS:
        raise ValueError(
            f"{len(kept)} answers cannot support a policy: give at least {LEAST_ANSWERS}, and "
            "better several hundred."
        )
    return kept, len(kept) / len(distinct)


def warn_of_repeats(count: int) -> None:
    if count:
        message = "results repeat others. Repeats are not independent, so each is counted once."
        warnings.warn(f"{count:,} {message}", stacklevel=1)


def common_settings(graded: Sequence[Graded]) -> dict[str, Any]:
    settings = dict(graded[0].estimate.settings)
    for other in (one.estimate.settings for one in graded):
        # Where these vary, the policy holds for any. So it does for the number of given paths.
        is_given = settings.get("temperature") is None and settings.get("mode") not in (
            "decide",
            "ask",
            "check",
        )
        for name in "prompt", "schema", "questions", *["n_paths"] * is_given:
            if other.get(name) != settings.get(name):
                settings.pop(name, None)
        if other != settings and (found := Settings(settings).difference(other)):
            raise ValueError(
                f"Some estimates were made with {found.first} and some with {found.second}: "
                "fit a policy for each."
            )
    return settings


def halves(graded: Sequence[Graded]) -> list[list[Graded]]:
    """At random, but repeatably. A group stays together, and has its number in its half."""
    by_group = defaultdict[Any, list[Graded]](list)
    for i, one in enumerate(graded):
        by_group[one.estimate.context_digest or i].append(one)
    if len(groups := [*by_group.values()]) < LEAST_ANSWERS:
        raise ValueError(
            f"Replies to {len(groups)} contexts cannot support a policy: give at least "
            f"{LEAST_ANSWERS} contexts, and better several hundred."
        )
    both = np.array_split(np.random.default_rng(0).permutation(len(groups)), 2)
    return [
        [one._replace(group=n) for n, i in enumerate(half) for one in groups[i]] for half in both
    ]


def rows_of(one: Graded) -> tuple[list[tuple[Features, bool]], bool | None]:
    """Each graded part's features and grade, and whether the whole record is right, if known."""
    estimate, grades, parts = one.estimate, one.grades, parts_of(one.estimate)
    if None in parts:
        if not isinstance(grades, (int, float, np.number, np.bool_)) or grades not in (False, True):
            raise TypeError("correct must hold True or False for each estimate.")
        return [(features.of_part(estimate, None), bool(grades))], bool(grades)
    kind, what = (Sequence, "list") if estimate.sentences else (Mapping, "dict for its fields")
    try:
        if not isinstance(grades, kind):
            raise TypeError
        # A field that only gold has makes the record wrong, though it is no part.
        every = [*grades.values()] if isinstance(grades, Mapping) else [grades[n] for n in parts]
        names = [name for name in parts if not estimate.decisions or name in grades]
        is_whole, names = len(names) == len(parts), [n for n in names if can_be_wrong(parts[n])]
        rows = [(features.of_part(parts[name], name), bool(grades[name])) for name in names]
        if not all(grade in (False, True) for grade in every):
            raise TypeError
    except (LookupError, TypeError):
        raise TypeError(
            f"For such an estimate, correct must hold a {what}, of True or False."
        ) from None
    return rows, all(every) if is_whole else None


def with_options_learnt(
    both: list[list[Graded]],
) -> tuple[list[list[Graded]], dict[str, QuestionModels]]:
    """Decisions as the first half's models mend them, now graded; and those models by question.

    No decision is mended by a model that has seen it.
    """
    cases = defaultdict[str, list[tuple[int, int, str, int]]](list)  # half, record, name and gold
    for h, half in enumerate(both):
        for i, (estimate, golds, _) in enumerate(half):
            if not (isinstance(golds, Mapping) and golds.keys() <= estimate.decisions.keys()):
                raise TypeError(
                    "For decisions, correct must hold a dict of the right value of each."
                )
            for name, gold in ((name, gold) for name, gold in golds.items() if gold is not None):
                decision = estimate.decisions[name]
                if gold not in decision.probabilities or (
                    decision.type != "noul" and isinstance(gold, bool)
                ):
                    raise ValueError(
                        f"For decisions, correct holds right values, and {gold!r:.80} is none "
                        f"of `{name}`."
                    )
                cases[decision.question_digest].append(
                    (h, i, name, [*decision.probabilities].index(gold))
                )
    parts = [[dict[str, Any]() for _ in half] for half in both]
    models, by_order = {}, not both[0][0].estimate.settings.get("n_paths")
    for digest, some in cases.items():
        decisions, golds = (
            [both[h][i].estimate.decisions[n] for h, i, n, _ in some],
            [x[3] for x in some],
        )
        count = max(sum(h == 0 for h, *_ in some), 1)
        tested, held_out = OptionModel.fit(decisions[:count], golds[:count], by_order=by_order)
        models[digest] = QuestionModels(
            tested, OptionModel.fit(decisions, golds, by_order=by_order)[0]
        )
        mended = [*held_out, *map(tested.probabilities, decisions[count:])]
        for (h, i, name, _), decision, shares in zip(some, decisions, mended, strict=True):
            parts[h][i][name] = with_probabilities(decision, shares)

    def graded(one: Graded, mended: dict[str, Any]) -> Graded:
        grades = {name: decision.value == one.grades[name] for name, decision in mended.items()}
        return Graded(with_parts(one.estimate, mended), grades, one.group)

    return [[*map(graded, half, some)] for half, some in zip(both, parts, strict=True)], models


def rules(both: list[list[Graded]], risk: float, answer_rate: float) -> tuple[Rule, Rule | None]:
    """For parts, and for whole records unless each is one part."""
    records = [[(*rows_of(one), one.group) for one in half] for half in both]
    parts = [
        [(x, right, group) for rows, _, group in half for x, right in rows] for half in records
    ]
    is_answer = None in parts_of(both[0][0].estimate)
    is_flawless = both[0][0].estimate.decisions and all(right for _, right, _ in parts[0])
    for_parts = _rule(
        parts, features.AS_GIVEN if is_flawless else _fitted(parts, is_answer), risk, answer_rate
    )
    records = [[one for one in half if one[0] and one[1] is not None] for half in records]
    if not all(records) or all(
        len(rows) == 1 and rows[0][1] == right for half in records for rows, right, _ in half
    ):
        return for_parts, None
    confidence = for_parts.regression.confidence
    wholes = [
        [
            (features.of_record([confidence(x) for x, _ in rows]), *rest)
            for rows, *rest in half
            if rows
        ]
        for half in records
    ]
    has_both_kinds = len({right for _, right, _ in wholes[0]}) == 2
    regression = _fitted(wholes, False) if has_both_kinds else features.INDEPENDENT
    return for_parts, _rule(wholes, regression, risk, answer_rate)


def of_answers(
    estimates: Iterable[Estimate], correct: Sequence[bool]
) -> Callable[[Estimate], float]:
    """The confidence that a policy would give, with no threshold."""
    rows = [features.of_part(estimate, None) for estimate in estimates]
    fitted = Regression.fit(rows, correct, features.forms(common_names(rows), is_answer=True))
    return lambda estimate: fitted.confidence(features.of_part(estimate, None))


def _fitted(both: list[list[Any]], is_answer: bool) -> Regression:
    rows, correct, _ = zip(*both[0], strict=True)
    names = common_names([row[0] for half in both for row in half])
    return Regression.fit(rows, correct, features.forms(names, is_answer))


def _rule(both: list[list[Any]], regression: Regression, risk: float, answer_rate: float) -> Rule:
    """`both` halves have rows of features, a grade and a group."""
    are_independent = all(len({group for *_, group in half}) == len(half) for half in both)
    splits = []
    for rows, correct, groups in (zip(*half, strict=True) for half in both):
        confidence = np.array([*map(regression.confidence, rows)])
        splits.append(
            Split(
                confidence,
                np.array(correct),
                None if are_independent else np.unique(groups, return_inverse=True)[1],
            )
        )

    def at(risk: float) -> Rule:
        least = threshold.choose(splits[0], splits[1], risk)
        given = 0.0 if least is None else float(np.mean(splits[1].confidence >= least))
        return Rule(regression, least, answer_rate * given)

    if (rule := at(risk)).threshold is not None:
        return rule
    right = np.concatenate([split.correct for split in splits])
    kind = "ones" if are_independent else "records or contexts"
    found = f"of {len(right):,}, {1 - right.mean():.0%} are wrong, and the "
    found += f"{len({group for *_, group in both[1]}):,} held-out {kind} prove no threshold safe."
    no_advice = "They support no higher risk either: give more graded results."
    met = [(x, share) for x in _RISKS if x > risk and (share := at(x).coverage)]
    lines = "".join(f"\n  risk {x:g}: {share:.0%} answered" for x, share in met)
    advice = f"Give more graded results, or accept one of these risks:{lines}"
    return rule._replace(other_risks=f"{found} {advice if met else no_advice}")
