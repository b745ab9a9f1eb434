"""Compares two runs on the records that both have."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

from pyuqfast.calibration.evaluation import cascade, intervals
from pyuqfast.calibration.evaluation.comparison import RESAMPLES, sureness
from pyuqfast.calibration.metrics import Ranking
from pyuqfast.records.results import Result
from pyuqfast.records.sheets.cells import are_the_same_text
from pyuqfast.records.sheets.gold import id_as_text
from pyuqfast.views import Table

_MOST_NAMED = 10
_MOST_PARTS = 100


class _Row(NamedTuple):
    question: str | None
    is_right: bool
    sureness: float
    grades: dict[str, bool]


def compared(first: Iterable[Result], second: Iterable[Result], names: list[str]) -> dict[str, Any]:
    """Return the figures as JSON. A difference is the second run's figure less the first's."""
    runs = [_by_id(results, name) for results, name in zip((first, second), names, strict=True)]
    shared = [label for label in runs[0] if label in runs[1]]
    if not shared:
        raise ValueError(
            "The runs have no graded record in common: give them the same ids and gold."
        )
    pairs = [(runs[0][label], runs[1][label]) for label in shared]
    others = [
        str(label)
        for label, (a, b) in zip(shared, pairs, strict=True)
        if a.question and b.question and not are_the_same_text(a.question, b.question)
    ]
    if others:
        listed = ", ".join(others[:_MOST_NAMED])
        raise ValueError(f"The runs have other inputs under {len(others):,} ids: {listed:.300}.")

    grades = np.array([(a.is_right, b.is_right) for a, b in pairs]).T
    scores = np.array([(a.sureness, b.sureness) for a, b in pairs]).T
    by_part = defaultdict[str, list[tuple[bool, bool]]](list)
    for a, b in pairs:
        for name in (name for name in a.grades if name in b.grades):
            by_part[name].append((a.grades[name], b.grades[name]))
    parts = list(by_part.items())[:_MOST_PARTS] if len(by_part) > 1 else []

    figures = {"schema": 1, "runs": names, **_accuracies(grades), **_aurocs(scores, grades)}
    figures["parts"] = {name: _accuracies(np.array(own).T) for name, own in parts}
    figures["cascade"] = cascade.curve(scores[0], grades[0], grades[1])
    figures["verdict"] = _verdict(figures)
    left_out = len(runs[0]) + len(runs[1]) - 2 * len(shared)
    note = f"Graded records that only one run has are left out: {left_out:,}."
    return figures | {"notes": [note] if left_out else []}


def _by_id(results: Iterable[Result], name: str) -> dict[str | None, _Row]:
    rows: dict[str | None, _Row] = {}
    for result in results:
        estimate = result.estimate
        if result.correct is None or estimate.seen_by_probe:
            continue
        if (label := id_as_text(result.id)) in rows:
            raise ValueError(f"{name} has the id {label!r:.40} twice, so it cannot be paired.")
        score = sureness(result) if estimate.confidence is None else estimate.confidence
        if estimate.mean is None and estimate.vote_share is not None:
            score = estimate.confidence or estimate.vote_share
        is_ok = estimate.status == "ok"
        grades = result.grades if isinstance(result.grades, dict) else {}
        rows[label] = _Row(
            result.question, result.correct and is_ok, score if is_ok else -1, grades
        )
    return rows


def _accuracies(grades: Any) -> dict[str, Any]:
    """The p-value is that of McNemar's exact test."""
    first, second = grades
    gains = int((second & ~first).sum())
    losses = int((first & ~second).sum())
    return {
        "n": len(first),
        "accuracy": [float(run.mean()) for run in grades],
        "accuracy_interval": [intervals.of_share(run.sum(), len(run)) for run in grades],
        "only_right": [losses, gains],
        "difference": (gains - losses) / len(first),
        "difference_interval": intervals.of_paired_difference(gains, losses, len(first)),
        "p_value": float(stats.binomtest(gains, gains + losses).pvalue) if gains + losses else 1.0,
    }


def _aurocs(scores: Any, grades: Any) -> dict[str, Any]:
    size = scores.shape[1]
    rankings = [Ranking(*run, probability=False) for run in zip(scores, grades, strict=True)]
    own = [ranking.auroc(np.ones(size)) for ranking in rankings]
    if np.isnan(own).any():
        return dict.fromkeys(["auroc", "auroc_difference", "auroc_difference_interval"])
    rng = np.random.default_rng(0)
    resamples = (
        np.bincount(rng.integers(size, size=size), minlength=size) for _ in range(RESAMPLES)
    )
    weights = (counts.astype(np.float64) for counts in resamples)
    differences = [rankings[1].auroc(x) - rankings[0].auroc(x) for x in weights]
    return {
        "auroc": [*map(float, own)],
        "auroc_difference": float(own[1] - own[0]),
        "auroc_difference_interval": np.nanquantile(differences, intervals.TAILS).tolist(),
    }


def _verdict(figures: dict[str, Any]) -> str:
    first, second = figures["runs"]
    low, high = figures["difference_interval"]
    difference = intervals.in_words(figures["difference"], [low, high], "+")
    found = f"On {figures['n']:,} records, the accuracy of {second} differs by {difference}."
    if low > 0 or high < 0:
        return f"{second if low > 0 else first} is right more often. {found}"
    return f"These records do not show that either run is right more often. {found}"


def tables(figures: dict[str, Any]) -> dict[str, Table]:
    first, second = figures["runs"]
    rows = [
        [
            name,
            f"{own['n']:,}",
            *(f"{accuracy:.1%}" for accuracy in own["accuracy"]),
            intervals.in_words(own["difference"], own["difference_interval"], "+"),
            f"{own['p_value']:.2g}",
        ]
        for name, own in [("whole records", figures), *figures["parts"].items()]
    ]
    found = {"Accuracy": Table(["", "graded", first, second, "difference", "p-value"], rows)}
    if figures["auroc"]:
        low, high = figures["auroc_difference_interval"]
        difference = f"{figures['auroc_difference']:+.3f} ({low:+.3f} to {high:+.3f})"
        row = [*(f"{auroc:.3f}" for auroc in figures["auroc"]), difference]
        found["AUROC of the confidence, or else the mean"] = Table(
            [first, second, "difference"], [row]
        )
    rows = [[f"{one['escalated']:.0%}", f"{one['error']:.1%}"] for one in figures["cascade"]]
    title = f"If the least sure records of {first} were escalated to {second}"
    return found | {title: Table(["escalated", "wrong, of all"], rows)}
