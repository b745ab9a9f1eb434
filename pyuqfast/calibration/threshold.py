"""Picks a confidence threshold with a guarantee, by Learn then Test (Angelopoulos et al. 2021)."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import stats

from pyuqfast.calibration.guarantee import MISS
from pyuqfast.estimate import least_confidence

Array = NDArray[np.float64]

_CANDIDATES = 100
_CLEAR_GAIN = 0.05  # in the chance that the first test passes
_FACTORS = 1.5, 2, 3, 4, 6, 10, 20
_STAKES = np.linspace(0.03, 0.95, 24)  # the shares of its wealth that a bet may lose


class Split(NamedTuple):
    """One half of the graded answers."""

    confidence: Array
    weakest: Array  # an answer is given only if this too reaches the least confidence
    correct: NDArray[np.bool_]
    is_repeat: NDArray[np.bool_]
    # Of the parts of records: a number for each group. Only the groups are independent.
    groups: NDArray[np.int64] | None = None

    def is_given(self, thresholds: Array, least: float) -> NDArray[np.bool_]:
        """Return [thresholds, answers]."""
        return (self.confidence >= thresholds[:, None]) & (self.weakest >= least)

    def without_repeats(self) -> "Split":
        kept = ~self.is_repeat
        groups = None if self.groups is None else self.groups[kept]
        return Split(
            self.confidence[kept],
            self.weakest[kept],
            self.correct[kept],
            self.is_repeat[kept],
            groups,
        )

    def counts(self, thresholds: Array, least: float) -> tuple[Array, Array]:
        """Count the answers that are given, and the wrong ones of those: [thresholds, groups]."""
        groups = np.zeros(len(self.correct), int) if self.groups is None else self.groups
        groups = np.unique(groups, return_inverse=True)[1]
        given = self.is_given(thresholds, least)
        given_counts = [np.bincount(groups, row, minlength=1) for row in given]
        wrong_counts = [np.bincount(groups, row, minlength=1) for row in given & ~self.correct]
        return np.array(given_counts), np.array(wrong_counts)


Halves = tuple[Split, Split]  # the one that was fitted on, and the one that was held out


def choose(fitted: Split, held_out: Split, risk: float) -> float | None:
    """Return the lowest threshold that `held_out` proves safe, or None if it proves none.

    The tests run in a fixed sequence and stop at the first failure, so together they err with
    probability `MISS` at most. The sequence comes from `fitted` alone. It starts where that split's
    evidence is strongest, since the very highest thresholds leave too few answers to pass a test.
    """
    if not (len(fitted.correct) and len(held_out.correct)):
        return None
    levels = np.linspace(0, 1, _CANDIDATES + 1)
    quantiles = np.quantile(fitted.confidence, levels, method="lower").astype(np.float64)
    thresholds = np.unique(np.maximum(quantiles, least_confidence(risk)))[::-1]

    p_values = _p_values(fitted, held_out, thresholds, risk)
    if fitted.is_repeat.any() or held_out.is_repeat.any():
        distinct = _p_values(fitted.without_repeats(), held_out.without_repeats(), thresholds, risk)
        p_values = np.maximum(p_values, distinct)  # so that a threshold must pass both tests

    start = int(np.argmin(p_values[0]))
    if fitted.groups is None:  # A few lucky answers must not put the start too low.
        power = _chances_to_pass(fitted.without_repeats(), thresholds[: start + 1], risk)
        if power.max() > power[start] + _CLEAR_GAIN:
            start = int(np.argmax(power))
    passed = np.logical_and.accumulate(p_values[1, start:] <= MISS)
    return float(thresholds[start:][passed][-1]) if passed.any() else None


def _chances_to_pass(fitted: Split, thresholds: Array, risk: float) -> Array:
    """Say how often each threshold's test would pass.

    The mistakes that were made are few and noisy, and those that the confidences expect may be
    biased, so the two are averaged.
    """
    given = fitted.is_given(thresholds, least_confidence(risk))
    counts = given.sum(1)
    rates = given @ (1 - (fitted.confidence + fitted.correct) / 2) / np.maximum(counts, 1)
    allowed = stats.binom.ppf(MISS, counts, risk) - 1
    return stats.binom.cdf(allowed, counts, rates)


def with_one_shared(
    pooled: Halves, own: Mapping[str, tuple[Halves, float | None]], risk: float
) -> dict[str, float | None]:
    """Let strata that are too small to prove a threshold alone prove one together.

    `own` has each stratum's halves and own threshold. The guarantee is then over all of them
    together, so none may keep a lower threshold. Returns the thresholds that change.
    """
    unproven = [halves for halves, threshold in own.values() if threshold is None]
    shared = choose(*pooled, risk) if unproven else None
    if shared is None or not any(_bears_out(halves, shared, risk) for halves in unproven):
        return {}
    thresholds: dict[str, float | None] = {}
    for name, (halves, threshold) in own.items():
        if _bears_out(halves, shared, risk):
            thresholds[name] = shared
        elif threshold is not None:
            thresholds[name] = max(threshold, shared)
    return thresholds


def _bears_out(halves: Halves, threshold: float, risk: float) -> bool:
    """Whether enough of these answers reach the threshold, and those are within the risk."""
    fewest = 2 * math.log(MISS) / math.log1p(-risk)  # as many in each half as a proof would take
    for splits in halves, [half.without_repeats() for half in halves]:
        counts = [split.counts(np.array([threshold]), least_confidence(risk)) for split in splits]
        given = sum(count.sum() for count, _ in counts)
        wrong = sum(count.sum() for _, count in counts)
        if given < fewest or wrong > risk * given:
            return False
    return True


def factor_needed(halves: Halves, risk: float) -> float | None:
    """Estimate how many times as many rows would prove a threshold, or None if none would.

    It takes the surest answers to stay as often wrong as they are now.
    """
    confidence = np.concatenate([half.confidence for half in halves])
    if not len(confidence):
        return None
    least = least_confidence(risk)
    thresholds = np.unique(np.maximum(np.quantile(confidence, np.linspace(0, 0.9, 19)), least))
    counts = [half.without_repeats().counts(thresholds, least) for half in halves]
    given, wrong = (sum(own[i].sum(1) for own in counts) for i in (0, 1))
    rates = (wrong + 0.5) / (given + 1)
    for factor in _FACTORS:
        held_out = np.floor(factor * given / 2)
        if (stats.binom.cdf(np.ceil(rates * held_out), held_out, risk) <= MISS).any():
            return float(factor)
    return None


def _p_values(fitted: Split, held_out: Split, thresholds: Array, risk: float) -> Array:
    """Test, in each split, that the error rate at a threshold is above `risk`: [2, thresholds]."""
    counts = [split.counts(thresholds, least_confidence(risk)) for split in (fitted, held_out)]
    if fitted.groups is None:  # then the test is exact
        return np.array([stats.binom.cdf(wrong, given, risk)[:, 0] for given, wrong in counts])

    gains = [_log_gains(given, wrong, risk) for given, wrong in counts]
    stakes = np.arange(len(thresholds)), gains[0].argmax(1)
    by_group = np.exp(-np.maximum([gain[stakes] for gain in gains], 0))
    pooled = [_pooled_p_values(given, wrong, risk) for given, wrong in counts]
    return np.maximum(by_group, pooled)


def _log_gains(given: Array, wrong: Array, risk: float) -> Array:
    """Return the log wealth from betting that each group is below `risk`: [thresholds, stakes].

    If the groups' mean error rate is `risk` or more, the expected wealth is at most 1. So its
    inverse is an exact p-value, however the parts of a group depend on each other (Waudby-Smith and
    Ramdas 2024). The stake must be chosen on other data.
    """
    margins = np.where(given > 0, risk - wrong / np.maximum(given, 1), 0) / (1 - risk)
    return np.stack([np.log1p(stake * margins).sum(1) for stake in _STAKES], 1)


def _pooled_p_values(given: Array, wrong: Array, risk: float) -> Array:
    """Test the error rate among all parts by a t-test over groups. Large groups weigh more."""
    excess = wrong - risk * given
    size = given.shape[1]
    error = np.maximum(excess.std(1), 1e-12) / np.sqrt(max(size - 1, 1))
    return stats.t.cdf(excess.mean(1) / error, max(size - 1, 1))
