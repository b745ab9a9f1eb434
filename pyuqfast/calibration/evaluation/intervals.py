"""Intervals that hold 95%, also for rare events and small samples."""

import numpy as np
from numpy.typing import NDArray
from scipy import stats

TAILS = 0.025, 0.975
_DRAWS = 20_000


def of_share(count: float, size: float) -> list[float]:
    """Return Clopper and Pearson's exact interval."""
    low = stats.beta.ppf(TAILS[0], count, size - count + 1) if count > 0 else 0.0
    high = stats.beta.ppf(TAILS[1], count + 1, size - count) if count < size else 1.0
    return [float(low), float(high)]


def of_grouped_share(is_so: NDArray[np.bool_], groups: NDArray[np.int64]) -> list[float]:
    """The same, where only groups are independent. They count as fewer rows (Korn and Graubard)."""
    sizes = np.bincount(groups)
    share = float(is_so.mean())
    size = float(len(sizes))
    if 1 < len(sizes) < len(is_so) and 0 < share < 1:
        deviations = np.bincount(groups, is_so - share) / len(is_so)
        variance = (deviations**2).sum() * len(sizes) / (len(sizes) - 1)
        shrinkage = (stats.norm.ppf(TAILS[1]) / stats.t.ppf(TAILS[1], len(sizes) - 1)) ** 2
        size = min(share * (1 - share) / max(variance, 1e-300) * shrinkage, len(is_so))
    return of_share(share * size, size)


def of_paired_difference(gains: int, losses: int, size: int) -> list[float]:
    """Bound (gains - losses) / size. As an exact interval does, each end adds a pair against it."""
    rng = np.random.default_rng(0)
    ties = size - gains - losses
    low = rng.gamma([gains, losses + 1, ties], size=(_DRAWS, 3))
    high = rng.gamma([gains + 1, losses, ties], size=(_DRAWS, 3))
    ends = [(x[:, 0] - x[:, 1]) / x.sum(1) for x in (low, high)]
    return [float(np.quantile(end, tail)) for end, tail in zip(ends, TAILS, strict=True)]


def corrected_share(
    chosen: NDArray[np.bool_], is_graded: NDArray[np.bool_], is_true: NDArray[np.bool_]
) -> tuple[float, list[float]]:
    """Estimate an option's true share from all the records, of which a random few are graded.

    This is prediction-powered inference (Angelopoulos et al. 2023), in strata. The graded records
    say how often the option is true where it was chosen, and where it was not. All the records say
    how often it is chosen. The three exact intervals are melded (Fay et al. 2015).
    """
    rng = np.random.default_rng(0)
    strata = [is_true[is_graded & (chosen == was)] for was in (True, False)]
    rates = [x.mean() if len(x) else float(was) for x, was in zip(strata, (1, 0), strict=True)]
    estimate = chosen.mean() * rates[0] + (1 - chosen.mean()) * rates[1]

    def drawn(events: NDArray[np.bool_], is_high: bool) -> NDArray[np.float64]:
        counts = [events.sum() + is_high, (~events).sum() + (not is_high)]
        masses = rng.gamma(counts, size=(_DRAWS, 2))
        return masses[:, 0] / masses.sum(1)

    interval = []
    for is_high, tail in zip((False, True), TAILS, strict=True):
        share = drawn(chosen, is_high)
        true_share = share * drawn(strata[0], is_high) + (1 - share) * drawn(strata[1], is_high)
        interval.append(float(np.quantile(true_share, tail)))
    return float(estimate), interval


def in_words(value: float, interval: list[float] | None, sign: str = "") -> str:
    if not interval:
        return f"{value:{sign}.1%}"
    return f"{value:{sign}.1%} ({interval[0]:{sign}.1%} to {interval[1]:{sign}.1%})"
