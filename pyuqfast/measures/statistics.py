"""The three statistics of the ensemble."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from pyuqfast import _C


@dataclass(frozen=True)
class Summary:
    mean: float
    """Of the paths' probabilities."""
    std: float
    """Of the paths' probabilities, with divisor M."""
    nll: float
    """``-log(mean)``, computed in log space, so it is finite where `mean` underflows."""


def summarize(logprobs: Iterable[float]) -> Summary:
    """Sum up each path's log-probability of one answer, in float64."""
    if isinstance(logprobs, (str, bytes)):
        raise TypeError("logprobs must be a list of numbers, not a string.")
    values = sorted(map(float, logprobs))  # so that the order of the paths cannot show
    if not values:
        raise ValueError("There are no log-probabilities: give one for each path.")
    for value in values:
        if not value <= 0:
            raise ValueError(f"A log-probability must be at most 0, and one is {value}.")
    log_mean = _C.log_mean_exp(values)
    if log_mean == -math.inf:
        return Summary(0.0, 0.0, math.inf)
    # Relative to the mean, which keeps the spread precise both near 1 and near 0.
    spread = math.fsum(math.expm1(value - log_mean) ** 2 for value in values) / len(values)
    mean = math.exp(log_mean)
    return Summary(mean, mean * math.sqrt(spread), 0.0 - log_mean)


def is_exact(low: Any, high: Any) -> Any:
    """Whether bounds of a mean count as one value: to 1e-3, and its `nll` to 1e-2."""
    return (high - low <= 9e-4) & (high - low <= 9e-3 * high)


def sigmoid(logit: float) -> float:
    return 1 / (1 + math.exp(-max(logit, -700)))
