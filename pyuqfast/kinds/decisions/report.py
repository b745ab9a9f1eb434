"""For each question of graded decisions: its confusions, its options, and its risks."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np

from pyuqfast.calibration.metrics import Ranking
from pyuqfast.estimate import Decision
from pyuqfast.records.results import Result
from pyuqfast.views import Table, probability

_LONGEST_HEADING = 5  # a longer name is numbered, so that the confusion matrix stays narrow
_RISKS = 0.01, 0.02, 0.05, 0.1, 0.2, 0.3


def by_question(results: Iterable[Result]) -> dict[str, dict[str, Any]]:
    """Different questions under one name are numbered."""
    graded = defaultdict[tuple[str, str], list[tuple[Decision, Any]]](list)
    for result in results:
        for name, decision in result.estimate.decisions.items():
            if isinstance(result.gold, dict) and name in result.gold:
                graded[name, decision.question_digest].append((decision, result.gold[name]))

    figures = {}
    uses = Counter[str]()
    for (name, _), pairs in graded.items():
        uses[name] += 1
        figures[name if uses[name] == 1 else f"{name} ({uses[name]})"] = _figures(pairs)
    return figures


def _figures(pairs: list[tuple[Decision, Any]]) -> dict[str, Any]:
    decisions = [decision for decision, _ in pairs]
    values = list(decisions[0].probabilities)
    # A gold answer that is no option gets a last row of its own.
    golds = np.array([values.index(gold) if gold in values else len(values) for _, gold in pairs])
    chosen = np.array([values.index(decision.value) for decision in decisions])
    confusion = np.zeros((max(len(values), golds.max() + 1), len(values)), int)
    np.add.at(confusion, (golds, chosen), 1)

    options = []
    for i, value in enumerate(values):
        right = int(confusion[i, i])
        times_gold = int(confusion[i].sum())
        times_chosen = int(confusion[:, i].sum())
        shares = np.array([list(decision.probabilities.values())[i] for decision in decisions])
        auroc = float(Ranking(shares, golds == i, probability=False).auroc(np.ones(len(pairs))))
        options.append(
            {
                "value": value,
                "name": decisions[0].name_of(value),
                "n": times_gold,
                "chosen": times_chosen,
                "precision": right / times_chosen if times_chosen else None,
                "recall": right / times_gold if times_gold else None,
                "auroc": None if np.isnan(auroc) else auroc,
            }
        )
    return {
        "n": len(pairs),
        "accuracy": float(np.mean(golds == chosen)),
        "confusion": confusion.tolist(),
        "options": options,
        "answered": _answered(decisions, golds == chosen),
    }


def _answered(decisions: list[Decision], is_right: Any) -> list[dict[str, float]]:
    """Find for each risk the largest share of the surest decisions that stays within it."""
    sureness = np.array(
        [one.mean if one.confidence is None else one.confidence for one in decisions]
    )
    risks = Ranking(sureness, is_right, probability=False).risks(np.ones(len(decisions)))
    answered = []
    for risk in _RISKS:
        most = np.flatnonzero(np.append(True, risks <= risk + 1e-9))[-1]
        answered.append({"risk": risk, "share": float(most / len(decisions))})
    return answered


def tables(figures: dict[str, Any]) -> dict[str, Table]:
    """Return a question's tables by their titles."""
    options = figures["options"]
    names = headings = [option["name"] for option in options]
    if max(map(len, names)) > _LONGEST_HEADING:
        headings = [f"#{number}" for number in range(1, len(names) + 1)]
        names = [f"{heading} {name}" for heading, name in zip(headings, names, strict=True)]

    by_option = []
    for name, option in zip(names, options, strict=True):
        shares = [probability(option[figure]) for figure in ("precision", "recall", "auroc")]
        by_option.append([name, str(option["n"]), str(option["chosen"]), *shares])
    confusion = [
        [name, *(str(count or ".") for count in row)]
        for name, row in zip([*names, "(no option)"], figures["confusion"], strict=False)
    ]
    risks = [[f"{one['risk']:.0%}", f"{one['share']:.0%}"] for one in figures["answered"]]
    return {
        "By option": Table(
            ["option", "right in", "chosen in", "precision", "recall", "AUROC"], by_option
        ),
        "Confusion matrix: a row is the gold, and a column the decision": Table(
            ["", *headings], confusion
        ),
        "The surest decisions: what share stays within each risk, on these records": Table(
            ["risk", "answered"], risks
        ),
    }
