"""A sentence's `support`, from 0 to 1: how far its context bears it out."""

import math

from pyuqfast.estimate import LOW_SUPPORT
from pyuqfast.measures.statistics import sigmoid

MISCITED = -8.0  # the log-probability of entailment, for a fact that its cited passage lacks
_SLOPE = 3.0
_GAIN_AT_THE_LIMIT = 0.25  # nats. With no checker, a sentence is doubtful under this.
_NATS_FOR_ONE = 8.0  # of entailment's log-probability, that weigh as one nat of gain
_GAIN_UNKNOWN = 0.75  # what stands for the gain where there is none


def of_gain(gain: float) -> float:
    return sigmoid(_SLOPE * (gain - _GAIN_AT_THE_LIMIT) + math.log(LOW_SUPPORT / (1 - LOW_SUPPORT)))


def joined(gain: float | None, entailment: float, contradiction: float) -> float:
    """The last two are the checker's log-probabilities. docs/sentences.md has the formula."""
    return of_gain((_GAIN_UNKNOWN if gain is None else min(gain, 1.0)) + entailment / _NATS_FOR_ONE)
