"""A sentence's `support`, from 0 to 1: how far its context bears it out."""

import math

from pyuqfast.estimate import LOW_SUPPORT
from pyuqfast.measures.statistics import sigmoid

# What stands for the log-probability of entailment where the evidence lacks a sentence's number,
# or its cited passage lacks the fact.
MISMATCHED = -8.0
_SLOPE = 3.0
_GAIN_AT_THE_LIMIT = 0.25  # nats. With no checker, a sentence is doubtful under this.
_GAIN_UNKNOWN = 1.5  # what stands for the gain where there is none
_SHIFT = 1.325  # so that about two thirds of RAGTruth's unsupported sentences are doubtful


def of_gain(gain: float) -> float:
    return sigmoid(_SLOPE * (gain - _GAIN_AT_THE_LIMIT) + math.log(LOW_SUPPORT / (1 - LOW_SUPPORT)))


def joined(gain: float | None, entailment: float, contradiction: float) -> float:
    """The last two are the checker's log-probabilities.

    A high gain says that the sentence copies the context. The checker is surest of those, and
    the gain cannot see a changed word in them. So there the checker counts for up to twice as much.
    """
    gain = _GAIN_UNKNOWN if gain is None else gain
    contradicted = math.exp(contradiction)
    read = entailment * min(max(gain, 1), 2) / 4 - contradicted * min(max(gain, 0), 1) / 2
    value = of_gain(min(gain, 0.5) + read + _SHIFT)
    return min(value, LOW_SUPPORT * (1 - contradicted)) if contradicted > 0.5 else value


def mismatched(contradiction: float = -math.inf) -> float:
    """The support of a sentence whose evidence does not have what it says, whatever its gain."""
    return joined(None, MISMATCHED, contradiction)
