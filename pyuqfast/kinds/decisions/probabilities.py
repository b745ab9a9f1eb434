"""A decision's numbers, from its options' log-probabilities under each order or path."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyuqfast.estimate import Decision
from pyuqfast.measures.statistics import summarize

Array = NDArray[np.float64]


def normalised(logprobs: Any) -> Array:
    """Return the logs of each row's shares of its own total."""
    table = np.asarray(logprobs, np.float64)
    return table - np.logaddexp.reduce(table, -1, keepdims=True)


def unfitted(decision: Decision) -> Array:
    """The options' probabilities, averaged over the orders or paths."""
    return np.exp(normalised(decision.logprobs)).mean(0)


def with_probabilities(decision: Decision, probabilities: Array) -> Decision:
    """Copy a decision with new probabilities, and so with a new value and statistics."""
    values = [*decision.probabilities]
    best = int(probabilities.argmax())
    return replace(
        decision,
        value=values[best],
        probabilities=dict(zip(values, probabilities.tolist(), strict=True)),
        expected=float(probabilities @ values) if decision.type == "score" else None,
        **vars(summarize(np.minimum(normalised(decision.logprobs)[:, best], 0).tolist())),
    )
