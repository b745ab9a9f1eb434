"""A sentence's `support`, from 0 to 1: how far its context bears it out."""

import math

from pyuqfast.estimate import LOW_SUPPORT
from pyuqfast.measures.statistics import sigmoid

MISCITED = -8.0  # the log-probability of entailment, for a fact that its cited passage lacks
_SLOPE = 3.0
_GAIN_AT_THE_LIMIT = 0.25  # nats. With no checker, a sentence is doubtful under this.
_GAIN_UNKNOWN = 1.5  # what stands for the gain where there is none
_SHIFT = 1.275  # so that two thirds of RAGTruth's unsupported sentences of answers are doubtful


def of_gain(gain: float) -> float:
    return sigmoid(_SLOPE * (gain - _GAIN_AT_THE_LIMIT) + math.log(LOW_SUPPORT / (1 - LOW_SUPPORT)))


def joined(gain: float | None, entailment: float, contradiction: float) -> float:
    """The last two are the checker's log-probabilities.

    A high gain says that the sentence copies the context. The checker is surest of those, and
    the gain cannot see a changed word in them. So there the checker counts for up to twice as much.
    """
    gain = _GAIN_UNKNOWN if gain is None else gain
    read = (
        entailment * min(max(gain, 1), 2) / 4 - math.exp(contradiction) * min(max(gain, 0), 1) / 2
    )
    return of_gain(min(gain, 0.5) + read + _SHIFT)
