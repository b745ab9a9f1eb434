"""Each option's share of all the records, as the few graded ones correct it."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np

from pyuqfast import registry
from pyuqfast.calibration.evaluation import intervals
from pyuqfast.records.results import Result
from pyuqfast.views import Table

_UNGRADED = -2


def corrected(results: Iterable[Result]) -> dict[str, Any]:
    """Return the figures of each question that only some of its records have gold for."""
    outcomes = defaultdict[tuple[str, tuple[str, ...]], list[tuple[int, int]]](list)
    for result in results:
        if result.estimate.status != "error":
            for name, one in registry.kind_of(result.estimate).grader.outcomes(result).items():
                gold = _UNGRADED if one.gold is None else one.gold
                outcomes[name, one.options].append((one.chosen, gold))

    figures: dict[str, Any] = {}
    for (name, options), pairs in outcomes.items():
        chosen, golds = np.array(pairs).T
        is_graded = golds != _UNGRADED
        if is_graded.all() or not is_graded.any():
            continue
        shares = []
        for number, option in enumerate(options):
            share, interval = intervals.corrected_share(
                chosen == number, is_graded, golds == number
            )
            decided = float(np.mean(chosen == number))
            shares.append(
                {"name": option, "decided": decided, "share": share, "interval": interval}
            )
        own = f"{name} ({len(figures) + 1})" if name in figures else name
        figures[own] = {"n": len(pairs), "n_graded": int(is_graded.sum()), "options": shares}
    return figures


def tables(figures: dict[str, Any]) -> dict[str, Table]:
    found = {}
    for name, own in figures.items():
        title = (
            f"{name}: shares of {own['n']:,} records, corrected by {own['n_graded']:,} graded ones"
        )
        rows = [
            [x["name"], f"{x['decided']:.1%}", intervals.in_words(x["share"], x["interval"])]
            for x in own["options"]
        ]
        found[title] = Table(["option", "as decided", "corrected"], rows)
    return found
