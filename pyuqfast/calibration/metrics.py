"""Metrics of one measure, for rows that may each be counted any number of times.

Rows with equal scores form one group, and a figure is its average over all orders within groups.
So ties never let the order of the rows show. A bootstrap sample is only another set of counts.
"""

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]

ECE_BINS = 10


class Ranking:
    """A higher score is more confident, and ``-inf`` is no score."""

    def __init__(self, scores: Array, correct: NDArray[np.bool_], *, probability: bool) -> None:
        self._groups = np.unique(-scores, return_inverse=True)[1]  # the most confident is 0
        self._correct = correct.astype(np.float64)
        self._probabilities = np.maximum(scores, 0) if probability else None

    def risks(self, counts: Array) -> Array:
        """Entry k is the error rate among the k + 1 most confident rows."""
        sizes, wrong = (np.bincount(self._groups, counts * x) for x in (1, 1 - self._correct))
        kept = np.arange(1, counts.sum() + 1)
        return np.interp(kept, np.append(0, sizes.cumsum()), np.append(0, wrong.cumsum())) / kept

    def bins(self, counts: Array) -> tuple[Array, ...]:
        """Return each bin's number of rows, their summed probability, and its right rows."""
        assert self._probabilities is not None
        bins = np.minimum(self._probabilities * ECE_BINS, ECE_BINS - 1).astype(np.int64)
        columns = 1, self._probabilities, self._correct
        return tuple(np.bincount(bins, counts * x, ECE_BINS).astype(np.float64) for x in columns)

    def gaps(self, counts: Array) -> Array:
        """Each bin's signed part of the ECE."""
        _, claimed, observed = self.bins(counts)
        return (claimed - observed) / counts.sum()

    def auroc(self, counts: Array) -> float:
        """Compute scikit-learn's AUROC with `counts` as weights, and without sorting again."""
        right, wrong = (
            np.bincount(self._groups, counts * x) for x in (self._correct, 1 - self._correct)
        )
        pairs = right.sum() * wrong.sum()
        return wrong @ (right.cumsum() - right / 2) / pairs if pairs else np.nan

    def figures(self, counts: Array) -> dict[str, float]:
        """AUROC and PRR are NaN unless there are both right and wrong rows."""
        total = counts.sum()
        right = counts @ self._correct
        figures = {"auroc": self.auroc(counts), "aurc": self.risks(counts).mean(), "prr": np.nan}
        if 0 < right < total:
            chance = 1 - right / total
            oracle = np.maximum(1 - right / np.arange(1, total + 1), 0).mean()
            figures["prr"] = (chance - figures["aurc"]) / (chance - oracle)
        if self._probabilities is not None:
            figures["ece"] = np.abs(self.gaps(counts)).sum()
            figures["brier"] = counts @ (self._probabilities - self._correct) ** 2 / total
        return {name: float(value) for name, value in figures.items()}


def ece_interval(gaps: Array) -> list[float]:
    """Return a 95% interval, from the gaps [1 + resamples, bins] of the data and its resamples.

    Noise only ever inflates an ECE, so the lower percentile would never reach a true value of 0.
    The triangle inequality gives that end: the error is at most the summed error of the gaps.
    """
    errors = np.abs(gaps).sum(1)
    noise = np.quantile(np.abs(gaps[1:] - gaps[0]).sum(1), 0.975)
    return [max(float(errors[0] - noise), 0.0), float(np.quantile(errors[1:], 0.975))]
