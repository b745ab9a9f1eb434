"""Every measure side by side, with bootstrap intervals."""

import heapq
import json
import math
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from pyuqfast import registry
from pyuqfast.calibration.evaluation import intervals
from pyuqfast.calibration.metrics import Array, Ranking, ece_interval
from pyuqfast.measures.catalog import FIELDS, MEASURES, SEEN_BY_PROBE, Measure
from pyuqfast.records.results import Result

BASELINE = "vote_share"
RESAMPLES = 1000
_MISTAKES = 10
NO_GOLD = (
    "No result is graded: run on records that have `gold`, or grade a sample from `pyuqfast export "
    "--to-grade` and give it as --gold."
)
PartOf = Callable[[Result], Any]


class Comparison:
    """It keeps a few numbers of each result, and the most confident mistakes whole."""

    def __init__(self, results: Iterable[Result], part_of: PartOf = lambda _: None) -> None:
        """`part_of` names a result's part, if the results are of parts."""
        self.notes: list[str] = []
        self.mistakes: list[Result] = []
        self._ungraded = self._seen = 0
        self._groups: list[str | None] = []
        self._golds = defaultdict[Any, Counter[str | None]](Counter)  # by the name of their part
        labels, scored, values = self._collect(results, part_of)
        scores = self._scores(values, scored)
        # One order, whatever the file's, so that the bootstrap draws the same rows.
        order = np.lexsort([labels, *scores.values()])
        self.correct = labels[order]
        self.scored = scored[order]
        # The parts of one record, and replies to one context, are resampled together.
        self._units = np.arange(len(labels))
        if all(self._groups):
            self._units = np.unique(np.array(self._groups), return_inverse=True)[1][order]
        self.scores = {name: column[order] for name, column in scores.items()}
        self.rankings = {
            name: Ranking(column, self.correct, probability=_measure(name).is_probability)
            for name, column in self.scores.items()
        }
        if labels.all() or not labels.any():
            self.notes.append(
                f"All {len(labels):,} answers are {'right' if labels.all() else 'wrong'}, so there "
                "is nothing to rank: AUROC and PRR need both kinds."
            )

    def _scores(self, values: dict[str, "array[float]"], scored: Any) -> dict[str, Array]:
        """Give every result a score by each measure that all answers have. Higher is surer."""
        known = {*MEASURES, *(name for kind in registry.kinds() for name in kind.parts.measures)}
        scores = {}
        for name in sorted(values, key=lambda name: (name not in MEASURES, _place(name), name)):
            if len(values[name]) < scored.sum():
                self.notes.append(f"{name} is left out, since only some of the answers have it.")
                continue
            if np.isnan(values[name]).all():
                self.notes.append(f"{name} is left out, since no answer has a finite one.")
                continue
            if name not in known:
                self.notes.append(f"{name} is unknown, so higher is taken as more confident.")
            sign = 1 if _measure(name).higher_is_confident else -1
            scores[name] = np.full(len(scored), -np.inf)
            # A value that was not finite ranks below every other, but above no answer at all.
            scores[name][scored] = np.nan_to_num(sign * np.array(values[name]), nan=-1e300)
        return scores

    def _collect(
        self, results: Iterable[Result], part_of: PartOf
    ) -> tuple[Any, Any, dict[str, "array[float]"]]:
        labels = array("b")
        scored = array("b")
        values: dict[str, array[float]] = defaultdict(lambda: array("d"))
        for result in results:
            estimate = result.estimate
            if result.correct is None:
                self._ungraded += 1
                continue
            if estimate.seen_by_probe:
                self._seen += 1
                continue
            self._groups.append(result.group)
            self._golds[part_of(result)][_gold_of(result)] += 1
            scored.append(estimate.status == "ok")
            labels.append(result.correct and scored[-1])
            if not scored[-1]:
                continue
            fields = {name: getattr(estimate, name) for name in FIELDS}
            for name, value in (estimate.measures | fields).items():
                if value is not None:
                    values[name].append(value if math.isfinite(value) else math.nan)
            if not result.correct:
                self.mistakes = heapq.nlargest(_MISTAKES, [*self.mistakes, result], _boldness)
        if self._seen:
            self.notes.append(SEEN_BY_PROBE.format(self._seen))
        if self._seen and not labels:
            raise ValueError(f"{self.notes[-1]} That leaves none: run on other questions.")
        if not labels:
            raise ValueError(NO_GOLD)
        if self._ungraded:
            self.notes.append(f"Results with no gold answer are left out: {self._ungraded:,}.")
        return np.array(labels, dtype=bool), np.array(scored, dtype=bool), values

    def summary(self) -> dict[str, Any]:
        """Return the figures as JSON. All measures are judged on the same resamples."""
        size = len(self.correct)
        rng = np.random.default_rng(0)
        samples: dict[str, list[dict[str, float]]] = {name: [] for name in self.rankings}
        gaps: dict[str, list[Array]] = {n: [] for n in samples if _measure(n).is_probability}
        units = int(self._units.max()) + 1
        counts = np.ones(size)  # the first sample is the data itself
        for _ in range(1 + RESAMPLES):
            for name, ranking in self.rankings.items():
                samples[name].append(ranking.figures(counts))
            for name, some in gaps.items():
                some.append(self.rankings[name].gaps(counts))
            drawn = np.bincount(rng.integers(units, size=units), minlength=units)
            counts = drawn[self._units].astype(np.float64)
        series = {
            name: {metric: np.array([row[metric] for row in rows]) for metric in rows[0]}
            for name, rows in samples.items()
        }
        measures: dict[str, dict[str, Any]] = {}
        for name, metrics in series.items():
            measures[name] = {"higher_is_confident": _measure(name).higher_is_confident}
            for metric, values in metrics.items():
                measures[name] |= _with_interval(metric, values)
                if metric in series.get(BASELINE, ()):
                    difference = values - series[BASELINE][metric]
                    measures[name] |= _with_interval(f"{metric}_minus_{BASELINE}", difference)
            if name in gaps:
                measures[name]["ece_interval"] = ece_interval(np.array(gaps[name]))
        return {
            "schema": 1,
            "n": size,
            "n_unscored": int(size - self.scored.sum()),
            "n_ungraded": self._ungraded,
            "n_seen_by_probe": self._seen,
            "accuracy": float(self.correct.mean()),
            "accuracy_interval": intervals.of_grouped_share(self.correct, self._units),
            "commonest_accuracy": self._commonest_accuracy(),
            "measures": measures,
            "notes": self.notes,
        }

    def _commonest_accuracy(self) -> float | None:
        """Return the accuracy of always giving each part its commonest gold, if golds are known."""
        known = [[x for gold, x in own.items() if gold is not None] for own in self._golds.values()]
        total = sum(map(sum, known))
        return sum(max(counts, default=0) for counts in known) / total if total else None


def _gold_of(result: Result) -> str | None:
    gold = result.gold
    if gold is not None and result.estimate.answer is not None and not result.estimate.fields:
        gold = registry.kind_of(result.estimate).grader.golds(result).get(None)
    return None if gold is None else json.dumps(gold, sort_keys=True)


def _measure(name: str) -> Measure:
    return MEASURES.get(name, Measure(higher_is_confident=True))


def _place(name: str) -> int:
    return list(MEASURES).index(name) if name in MEASURES else 0


def sureness(result: Result) -> float:
    """Return the number by which an estimate is judged with no policy."""
    estimate = result.estimate
    return estimate.measures.get(registry.kind_of(estimate).parts.baseline, estimate.mean or 0)


def _boldness(result: Result) -> tuple[float, float, float, str]:
    estimate = result.estimate
    return estimate.confidence or 0, sureness(result), estimate.vote_share or 0, str(result.id)


def _with_interval(name: str, values: Array) -> dict[str, Any]:
    if np.isnan(values[0]):
        return {name: None, f"{name}_interval": None}
    interval = np.nanquantile(values[1:], [0.025, 0.975]).tolist()
    return {name: float(values[0]), f"{name}_interval": interval}


COLUMNS = {
    "auroc": "AUROC",
    f"auroc_minus_{BASELINE}": f"AUROC less {BASELINE}'s",
    "aurc": "AURC",
    "prr": "PRR",
    "ece": "ECE",
    "brier": "Brier",
}


def columns_of(summary: dict[str, Any]) -> list[str]:
    """Name the columns that some measure has a figure for."""
    measures = summary["measures"].values()
    return [name for name in COLUMNS if any(one.get(name) is not None for one in measures)]


def cell(figures: dict[str, Any], column: str) -> tuple[str, str]:
    """Write a figure and its interval as text."""
    if figures.get(column) is None:
        return "", ""
    sign = "+" if BASELINE in column else ""
    low, high = figures[f"{column}_interval"]
    return f"{figures[column]:{sign}.3f}", f"{low:{sign}.2f} to {high:{sign}.2f}"
