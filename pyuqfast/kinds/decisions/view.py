"""For each question of graded decisions: its confusions, its options, and its risks."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np

from pyuqfast.calibration.metrics import Ranking
from pyuqfast.estimate import Decision
from pyuqfast.records.results import Result
from pyuqfast.tables import Table, probability

_LONGEST_HEADING = 5  # a longer name is numbered, so that the confusion matrix stays narrow
_RISKS = 0.01, 0.02, 0.05, 0.1, 0.2, 0.3


def by_question(results: Iterable[Result]) -> dict[str, dict[str, Any]]:
    """Different questions under one name are numbered."""
    graded = defaultdict[tuple[str, str], list[tuple[Decision, Any]]](list)
    for result in results:
        for name, decision in result.estimate.decisions.items():
            if isinstance(result.gold, dict) and name in result.gold:
                graded[name, decision.question_digest].append((decision, result.gold[name]))
    found: dict[str, dict[str, Any]] = {}
    for number, ((name, _), pairs) in enumerate(graded.items()):
        earlier = sum(other == name for other, _ in [*graded][:number])
        found[f"{name} ({earlier + 1})" if earlier else name] = _figures(pairs)
    return found


def _figures(pairs: list[tuple[Decision, Any]]) -> dict[str, Any]:
    example = pairs[0][0]
    values = list(example.probabilities)
    # A gold answer that is no option gets a last row of its own.
    golds = np.array([values.index(x) if x in values else len(values) for _, x in pairs])
    given = np.array([values.index(decision.value) for decision, _ in pairs])
    confusion = np.zeros((max(len(values), golds.max() + 1), len(values)), int)
    once = np.ones(len(pairs))
    np.add.at(confusion, (golds, given), 1)
    shares, options = np.array([[*d.probabilities.values()] for d, _ in pairs]), []
    for i, value in enumerate(values):
        right, count, chosen = (
            int(confusion[i, i]),
            int(confusion[i].sum()),
            int(confusion[:, i].sum()),
        )
        auroc = float(Ranking(shares[:, i], golds == i, probability=False).auroc(once))
        options.append(
            {"value": value, "name": example.name_of(value), "n": count, "chosen": chosen}
            | {
                "precision": right / chosen if chosen else None,
                "recall": right / count if count else None,
            }
            | {"auroc": None if np.isnan(auroc) else auroc}
        )
    sureness = np.array([d.mean if d.confidence is None else d.confidence for d, _ in pairs])
    risks = Ranking(sureness, golds == given, probability=False).risks(once)
    answered = [
        float(np.flatnonzero(np.append(True, risks <= risk + 1e-9))[-1] / len(pairs))
        for risk in _RISKS
    ]
    return {
        "n": len(pairs),
        "accuracy": float(np.mean(golds == given)),
        "confusion": confusion.tolist(),
        "options": options,
        "answered": [{"risk": risk, "share": x} for risk, x in zip(_RISKS, answered, strict=True)],
    }


def tables(figures: dict[str, Any]) -> dict[str, Table]:
    """By their titles."""
    options, columns = figures["options"], ("precision", "recall", "auroc")
    names = headings = [one["name"] for one in options]
    if max(map(len, names)) > _LONGEST_HEADING:
        headings = [f"#{number}" for number in range(1, len(names) + 1)]
        names = [f"{heading} {name}" for heading, name in zip(headings, names, strict=True)]
    by_option = [
        [name, str(one["n"]), str(one["chosen"]), *(probability(one[x]) for x in columns)]
        for name, one in zip(names, options, strict=True)
    ]
    confusion = [
        [name, *(str(x or ".") for x in row)]
        for name, row in zip([*names, "(no option)"], figures["confusion"], strict=False)
    ]
    risks = [[f"{one['risk']:.0%}", f"{one['share']:.0%}"] for one in figures["answered"]]
    found = {
        "By option": (
            ["option", "right in", "chosen in", "precision", "recall", "AUROC"],
            by_option,
        ),
        "Confusion matrix: a row is the gold, and a column the decision": (
            ["", *headings],
            confusion,
        ),
        "The surest decisions: what share stays within each risk, on these records": (
            ["risk", "answered"],
            risks,
        ),
    }
    return {
        title: Table(headings, rows, [False] * len(rows))
        for title, (headings, rows) in found.items()
    }
