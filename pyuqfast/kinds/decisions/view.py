"""Shows decisions, and what `eval` finds for each question."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from pyuqfast.estimate import Decision, Estimate
from pyuqfast.kinds.decisions import report
from pyuqfast.records.results import Result
from pyuqfast.views import Line, Section, Span, Table, View, probability, verdict_on


class DecisionsView(View):
    def summary(self, estimate: Estimate) -> str:
        return "; ".join(f"{name}: {_in_words(one)}" for name, one in estimate.decisions.items())

    def headline(self, estimate: Estimate) -> list[Line]:
        return [[Span(self.summary(estimate), "answer")]]

    def table(self, estimate: Estimate) -> Table:
        rows = [
            [
                name,
                one.name_of(one.value),
                _likeliest(one),
                _expected_level(one),
                probability(one.mean),
                probability(one.std),
                verdict_on(one),
            ]
            for name, one in estimate.decisions.items()
        ]
        headings = ["question", "value", "probabilities", "expected", "mean", "std", "confidence"]
        return Table.of(headings, rows, [bool(one.abstain) for one in estimate.decisions.values()])

    def answer_in_words(self, estimate: Estimate) -> str:
        return self.summary(estimate)

    def gold_in_words(self, result: Result) -> str:
        if not isinstance(result.gold, dict):
            return str(result.gold)
        decisions = result.estimate.decisions
        return "; ".join(f"{name}: {decisions[name].name_of(x)}" for name, x in result.gold.items())

    def figures(self, results: Sequence[Result]) -> dict[str, Any]:
        return {"questions": report.by_question(results)}

    def sections(self, figures: Mapping[str, Any]) -> list[Section]:
        return [
            Section(name, own["n"], own["accuracy"], report.tables(own))
            for name, own in figures["questions"].items()
        ]


def _in_words(decision: Decision) -> str:
    verdict = ", abstain" if decision.abstain else ""
    share = decision.probabilities[decision.value]
    return f"{decision.name_of(decision.value)} ({share:.2f}{verdict})"


def _likeliest(decision: Decision) -> str:
    ranked = sorted(decision.probabilities.items(), key=lambda item: -item[1])
    return ", ".join(f"{decision.name_of(value)} {share:.2f}" for value, share in ranked[:3])


def _expected_level(decision: Decision) -> str:
    """Show a score's mean on the user's own scale, or else name the level that is nearest."""
    if decision.expected is None:
        return ""
    try:
        numbers = [float(decision.name_of(index)) for index in decision.probabilities]
    except ValueError:
        return decision.name_of(round(decision.expected))
    return f"{fmean(numbers, list(decision.probabilities.values())):.3f}"
