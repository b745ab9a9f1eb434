"""Grades stored decisions."""

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pyuqfast.errors import InputError
from pyuqfast.estimate import Decision, Estimate
from pyuqfast.kinds.decisions.questions import Option, TypedQuestion, gold_values, shortened_level
from pyuqfast.records.results import Result
from pyuqfast.records.sheets.grader import GoldRow, Grader, OptionOutcome

_NOTHING = "(no answer)"  # the gold of a model that gave none


class DecisionGrader(Grader):
    input_column = "input"

    def value_of(self, part: Decision) -> Any:
        return _shown(part, part.value)

    def golds(self, result: Result) -> dict[Any, Any]:
        decisions = result.estimate.decisions
        golds = super().golds(result).items()
        return {name: _shown(decisions[name], gold) for name, gold in golds if name in decisions}

    def truth_in(self, row: GoldRow, result: Result) -> Any:
        decisions = result.estimate.decisions
        questions = {name: _question_of(decision) for name, decision in decisions.items()}
        cells = row.of_parts(decisions)
        for name, cell in cells.items():
            if name in decisions and decisions[name].levels and isinstance(cell, str):
                cells[name] = shortened_level(cell)

        golds = gold_values(questions, cells)
        for name, gold in gold_values(questions, {} if row.whole is None else row.whole).items():
            if golds.setdefault(name, gold) != gold:
                raise InputError(f"It has two gold answers for `{name}`.")
        return golds or None

    def truth_of(self, other: Estimate, result: Result) -> Any:
        own = result.estimate.decisions
        if other.status != "ok":
            return dict.fromkeys(own, _NOTHING)
        values = {one.question_digest: one.value for one in other.decisions.values()}
        golds = {
            name: values[x.question_digest]
            for name, x in own.items()
            if x.question_digest in values
        }
        if not golds:
            raise InputError("It decides none of the result's questions, in the same words.")
        return golds

    def graded(self, result: Result, truth: Any) -> Result:
        decisions = result.estimate.decisions
        grades = {name: decisions[name].value == gold for name, gold in truth.items()}
        return replace(result, gold=truth, grades=grades, correct=all(grades.values()))

    def outcomes(self, result: Result) -> dict[str, OptionOutcome]:
        golds = result.gold if isinstance(result.gold, Mapping) else {}
        found = {}
        for name, decision in result.estimate.decisions.items():
            values = list(decision.probabilities)
            gold = None
            if name in golds:
                gold = values.index(golds[name]) if golds[name] in values else -1
            options = tuple(map(decision.name_of, values))
            found[name] = OptionOutcome(options, values.index(decision.value), gold)
        return found


def _shown(decision: Decision, value: Any) -> Any:
    return decision.name_of(value) if decision.levels else value


def _question_of(decision: Decision) -> TypedQuestion:
    """Rebuild as much of a question as it takes to read a gold answer."""
    values = tuple(decision.probabilities)
    return _question(decision.type, values, tuple(map(decision.name_of, values)))


@functools.lru_cache(512)
def _question(kind: str, values: tuple[Any, ...], names: tuple[str, ...]) -> TypedQuestion:
    return TypedQuestion(kind, "", tuple(map(Option, values, names)))
