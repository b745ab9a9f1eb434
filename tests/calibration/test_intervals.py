"""Each interval holds its 95%, and each test its 5%. `make test-guarantee` takes 1,000 draws."""

import os

import numpy as np
import pytest
from scipy.stats import binom, binomtest

from pyuqfast import Estimate
from pyuqfast.calibration.evaluation import cascade, intervals
from pyuqfast.calibration.traffic import Traffic, drift

DRAWS = int(os.environ.get("PYUQFAST_DRAWS", 60))


def assert_seldom(events, name):
    """It fails if 5% would seldom give so many."""
    print(f"\n{name}: {sum(events)} of {len(events)}")
    assert sum(events) <= binom.ppf(0.995, len(events), 0.05)


def misses(interval, truth):
    return not interval[0] <= truth <= interval[1]


@pytest.mark.parametrize(("count", "size"), [(0, 20), (3, 50), (20, 20)])
def test_a_share_has_the_exact_interval(count, size):
    expected = binomtest(count, size).proportion_ci()
    assert intervals.of_share(count, size) == pytest.approx(list(expected))
    rows = np.arange(size)
    assert intervals.of_grouped_share(rows < count, rows) == pytest.approx(list(expected))


@pytest.mark.parametrize("spread", [0.2, 20])
def test_draws_of_parts_that_are_right_together(spread):
    rng, missed = np.random.default_rng(0), []
    groups = np.repeat(np.arange(60), 10)
    for _ in range(DRAWS):
        is_right = rng.random(600) < rng.beta(9 * spread, spread, 60)[groups]
        missed.append(misses(intervals.of_grouped_share(is_right, groups), 0.9))
    assert_seldom(missed, "grouped accuracy")


@pytest.mark.parametrize(("gain", "loss", "size"), [(0.1, 0.05, 200), (0.02, 0.0, 40)])
def test_draws_of_paired_runs(gain, loss, size):
    counts = np.random.default_rng(0).multinomial(size, [gain, loss, 1 - gain - loss], DRAWS)
    found = (intervals.of_paired_difference(gains, losses, size) for gains, losses, _ in counts)
    assert_seldom([misses(interval, gain - loss) for interval in found], "paired difference")


@pytest.mark.parametrize(("share", "graded"), [(0.3, 100), (0.02, 50)])
def test_draws_of_a_corrected_share(share, graded):
    rng, missed, widths, estimates = np.random.default_rng(0), [], [], []
    for _ in range(DRAWS):
        is_true = rng.random(3000) < share
        chosen = rng.random(3000) < np.where(is_true, 0.97, 0.06)
        estimate, interval = intervals.corrected_share(chosen, np.arange(3000) < graded, is_true)
        missed.append(misses(interval, share))
        alone = intervals.of_share(is_true[:graded].sum(), graded)
        widths.append(np.diff(interval)[0] / np.diff(alone)[0])
        estimates.append(estimate)
    assert_seldom(missed, "corrected share")
    assert np.mean(estimates) == pytest.approx(share, abs=0.01)  # The decided share is 0.03 off.
    assert share < 0.1 or np.mean(widths) < 0.8


def test_draws_of_drift():
    rng = np.random.default_rng(0)

    def sample(size, new):
        distances = rng.normal(np.where(np.arange(size) < new, 4, 0))
        return Traffic.of(Estimate(abstain=x > 1.3) for x in distances), distances.tolist()

    def drifted(new):
        (fitted, usual), (now, distances) = sample(150, 0), sample(200, new)
        return drift(fitted, now, usual, distances)["drifted"]

    assert_seldom([drifted(0) for _ in range(DRAWS)], "false alarms")
    assert np.mean([drifted(40) for _ in range(20)]) >= 0.95


def test_the_least_sure_records_are_escalated_first():
    first = np.array([True] * 7 + [False] * 3)
    second = np.array([False] + [True] * 9)
    curve = cascade.curve(np.linspace(1, 0.1, 10), first, second)
    assert [one["error"] for one in curve] == pytest.approx([0.3, 0.2, 0.1, 0, 0, 0, 0.1])
