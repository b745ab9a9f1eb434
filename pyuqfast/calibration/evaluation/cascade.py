"""The share of records that go to a larger model, against the error."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyuqfast.calibration.evaluation import intervals
from pyuqfast.calibration.metrics import Ranking
from pyuqfast.records.results import Result
from pyuqfast.records.sheets.gold import of_the_first_model
from pyuqfast.views import Table

_SHARES = 0.0, 0.1, 0.2, 0.3, 0.5, 0.75, 1.0


def of_a_run(results: Iterable[Result]) -> dict[str, Any] | None:
    """Return the figures of a run with a fallback, or None if that answered no record."""
    total = escalated = 0
    rows = []
    for result in results:
        is_escalated = result.estimate.escalated is not None
        total += 1
        escalated += is_escalated
        if result.correct is not None:
            rows.append((is_escalated, result.correct, bool(of_the_first_model(result).correct)))
    if not escalated:
        return None

    figures: dict[str, Any] = {"n": total, "escalated": escalated / total}
    figures["escalated_interval"] = intervals.of_share(escalated, total)
    was_escalated, is_right, first_is_right = np.array(rows, bool).reshape(-1, 3).T
    for name, grades in {
        "error": is_right,
        "error_with_no_fallback": first_is_right,
        "error_of_the_kept": is_right[~was_escalated],
        "error_of_the_escalated": is_right[was_escalated],
    }.items():
        wrong = int((~grades).sum())
        figures[name] = wrong / len(grades) if len(grades) else None
        figures[f"{name}_interval"] = (
            intervals.of_share(wrong, len(grades)) if len(grades) else None
        )
    return figures


def table_of_a_run(figures: dict[str, Any]) -> Table:
    names = {
        "escalated": "escalated",
        "error": "wrong, of all",
        "error_with_no_fallback": "wrong, had there been no fallback",
        "error_of_the_kept": "wrong, of those that the first model kept",
        "error_of_the_escalated": "wrong, of the escalated",
    }
    rows = [
        [words, intervals.in_words(figures[name], figures[f"{name}_interval"])]
        for name, words in names.items()
        if figures[name] is not None
    ]
    return Table(["records", "share"], rows)


def curve(
    sureness: NDArray[np.float64], first: NDArray[np.bool_], second: NDArray[np.bool_]
) -> list[dict[str, float]]:
    """Give the error if the first run's least sure records took the second run's answers."""
    size = len(sureness)
    kept = np.arange(size + 1)
    wrong_of_first, wrong_of_second = (
        np.append(0, Ranking(sureness, grades, probability=False).risks(np.ones(size))) * kept
        for grades in (first, second)
    )
    errors = (wrong_of_first + wrong_of_second[-1] - wrong_of_second) / size
    return [{"escalated": x, "error": float(errors[size - round(x * size)])} for x in _SHARES]
