"""Bounds how often each option's true records are given another answer.

A decision passes only if it rules out every other option. An option is ruled out by a probability
below that of all but a few of its true records. So few are a tolerance limit (Wilks 1941), which
holds for any distribution. A rare option has no records to spare, so both halves are used. Those
of the first are decided by cross-validation, which makes the limit approximate (Vovk 2015).
"""

from collections.abc import Sequence

import numpy as np

from pyuqfast.calibration.guarantee import MISS
from pyuqfast.estimate import Decision

_ANY = 2.0  # A limit above every probability rules its option out wherever another is chosen.


def limit_of(option: int, records: Sequence[tuple[Decision, bool]], risk: float) -> float:
    """Return the probability below which an option is ruled out, or 0 if none is proven.

    `records` are its true ones: each decision, from a fit that left it out, and whether its input
    is a repeat. The limit holds both with the repeats and without them.
    """

    def score(decision: Decision) -> float:
        shares = list(decision.probabilities.values())
        return _ANY if np.argmax(shares) == option else shares[option]

    of_all = [score(decision) for decision, _ in records]
    of_distinct = [score(decision) for decision, is_repeat in records if not is_repeat]
    return min(_tolerance_limit(of_all, risk), _tolerance_limit(of_distinct, risk))


def _tolerance_limit(scores: list[float], risk: float) -> float:
    """Return a score that at most `risk` of all true records are below, or 0 if none is proven."""
    from scipy.stats import binom

    rank = int((binom.cdf(np.arange(len(scores)), len(scores), risk) <= MISS).sum())
    return sorted(scores)[rank - 1] if rank else 0.0


def rules_out_the_others(decision: Decision, limits: Sequence[float]) -> bool:
    pairs = zip(decision.probabilities.items(), limits, strict=True)
    return all(share < limit for (value, share), limit in pairs if value != decision.value)
