"""Fits a model of the options for each question of graded decisions."""

import warnings
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

from pyuqfast.calibration.graded import Graded
from pyuqfast.estimate import Decision, with_parts
from pyuqfast.kinds.decisions.option_model import OptionModel, QuestionModels
from pyuqfast.kinds.decisions.probabilities import with_probabilities

_Place = tuple[int, int, str]  # of a decision: its half, its record there, and its question's name


class _Case(NamedTuple):
    place: _Place
    decision: Decision
    gold: int | None  # the right option's index, or None if the right answer is no option
    is_repeat: bool


def with_options_learnt(
    both: list[list[Graded]],
) -> tuple[list[list[Graded]], dict[str, QuestionModels]]:
    """Fit each question's model on the first half, and decide and grade both halves again with it.

    The models are returned by their questions' digests.
    """
    by_order = not both[0][0].estimate.settings.get("n_paths")
    models = {}
    decisions = defaultdict[tuple[int, int], dict[str, Decision]](dict)
    grades = defaultdict[tuple[int, int], dict[str, bool]](dict)
    for digest, cases in _cases_by_question(both).items():
        models[digest], probabilities = _fit(cases, by_order)
        for case, shares in zip(cases, probabilities, strict=True):
            half, record, name = case.place
            decisions[half, record][name] = with_probabilities(case.decision, shares)
            grades[half, record][name] = int(shares.argmax()) == case.gold

    regraded: list[list[Graded]] = [[], []]
    for half, records in enumerate(both):
        for record, one in enumerate(records):
            estimate = with_parts(one.estimate, decisions[half, record])
            regraded[half].append(one._replace(estimate=estimate, grades=grades[half, record]))
    return regraded, models


def _cases_by_question(both: list[list[Graded]]) -> dict[str, list[_Case]]:
    cases = defaultdict[str, list[_Case]](list)
    for half, records in enumerate(both):
        for record, one in enumerate(records):
            decisions, golds = one.estimate.decisions, one.grades
            if not (isinstance(golds, Mapping) and golds.keys() <= decisions.keys()):
                raise TypeError(
                    "For decisions, correct must hold a dict of the right value of each."
                )
            for name, gold in golds.items():
                if gold is not None and gold == gold:  # pandas has NaN for a blank cell
                    decision = decisions[name]
                    index = _index_of(gold, decision, name)
                    case = _Case((half, record, name), decision, index, one.is_repeat)
                    cases[decision.question_digest].append(case)
    return cases


def _index_of(gold: Any, decision: Decision, name: str) -> int | None:
    gold = gold.item() if hasattr(gold, "item") else gold
    values = list(decision.probabilities)
    if gold in values and isinstance(gold, bool) == (decision.type == "noul"):
        return values.index(gold)
    if gold in decision.levels:
        return decision.levels.index(gold)
    if decision.type == "noul" and gold in (0, 1):
        return values.index(gold)
    if isinstance(gold, str):
        return None
    hint = " A score's value is its level's index, from 0." if decision.type == "score" else ""
    raise ValueError(
        f"For decisions, correct holds right values, and {gold!r:.80} is none of `{name}`.{hint}"
    )


def _fit(cases: list[_Case], by_order: bool) -> tuple[QuestionModels, list[Any]]:
    """Also return each case's probabilities. Those that a model was fitted on come from folds."""
    name = cases[0].place[2]
    usable = [case for case in cases if case.gold is not None and not case.is_repeat]
    if outside := sum(case.gold is None for case in cases):
        warnings.warn(
            f"{outside:,} of the {len(cases):,} gold answers of `{name}` are none of its options, "
            "so those decisions count as wrong.",
            stacklevel=1,
        )

    first = [case for case in usable if case.place[0] == 0]
    tested, from_folds = _model_of(first, cases[0].decision, by_order)
    final, _ = _model_of(usable, cases[0].decision, by_order)
    _warn_of_unseen(name, cases[0].decision, usable, tested)

    known = {case.place: shares for case, shares in zip(first, from_folds, strict=True)}
    probabilities = [
        known[case.place] if case.place in known else tested.probabilities(case.decision)
        for case in cases
    ]
    return QuestionModels(tested, final), probabilities


def _model_of(cases: list[_Case], example: Decision, by_order: bool) -> tuple[OptionModel, Any]:
    if not cases:
        return OptionModel(1.0, [0.0] * len(example.probabilities), []), []
    golds = [case.gold or 0 for case in cases]
    return OptionModel.fit([case.decision for case in cases], golds, by_order=by_order)


def _warn_of_unseen(name: str, example: Decision, cases: list[_Case], tested: OptionModel) -> None:
    counts = Counter(case.gold for case in cases)
    names = [example.name_of(value) for value in example.probabilities]
    listed = ", ".join(f"{names[i]!r} ({counts[i]})" for i in tested.unseen)
    if listed:
        warnings.warn(
            f"Too few graded records have these options of `{name}`, so the policy abstains where "
            f"it decides for one: {listed:.500}.",
            stacklevel=1,
        )


def warn_of_unproven(both: list[list[Graded]], thresholds: Mapping[str, float | None]) -> None:
    """Name the questions that the policy never passes."""
    graded = Counter[str]()
    names = {}
    for one in both[0] + both[1]:
        for name, decision in one.estimate.decisions.items():
            names[decision.question_digest] = name
            graded[decision.question_digest] += name in one.grades
    for digest, name in names.items():
        if thresholds[digest] is None:
            count = graded[digest]
            cause = (
                f"its {count:,} gold answers prove no threshold safe" if count else "it has no gold"
            )
            warnings.warn(f"The policy always abstains on `{name}`, since {cause}.", stacklevel=1)
