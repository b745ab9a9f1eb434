"""The one regression behind a confidence, a probe and a question's model of its options."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]

_LOG_SCALES = -5, 3


class Fit(NamedTuple):
    weights: Array  # [features, classes], or [features, 1] for right and wrong
    scale: float  # of the log-probabilities that it was given


def fit_softmax(
    table: Any,
    classes: NDArray[Any],
    penalties: Array,
    *,
    logprobs: Array | None = None,
    row_weights: Array | None = None,
    tolerance: float = 1e-10,
) -> Fit:
    """Fit a multinomial logistic regression, with a normal prior on each weight.

    Args:
        table: [rows, features], dense or sparse.
        classes: Each row's right class.
        penalties: The precision of the prior on each feature's weights.
        logprobs: [rows, classes]. These are added to the logits, times a scale whose log has a
            unit normal prior. Without them there are two classes, and the first's logit is 0.
        tolerance: The fit ends when a step gains less than this share of the loss.
    """
    from scipy.optimize import minimize

    base = np.zeros((table.shape[0], 2)) if logprobs is None else logprobs
    free = slice(1, None) if logprobs is None else slice(None)  # the classes that have weights
    wanted = np.eye(base.shape[1])[classes.astype(int)]
    counts = np.ones((len(base), 1)) if row_weights is None else row_weights[:, None]
    shape = len(penalties), base[:, free].shape[1]

    def unpacked(values: Array) -> Fit:
        return Fit(values[1:].reshape(shape), float(np.exp(np.clip(values[0], *_LOG_SCALES))))

    def loss_and_gradient(values: Array) -> tuple[float, Array]:
        weights, scale = unpacked(values)
        logits = scale * base
        logits[:, free] += table @ weights
        logits -= np.logaddexp.reduce(logits, axis=1, keepdims=True)
        prior = (values[0] ** 2 + (penalties[:, None] * weights**2).sum()) / 2

        errors = counts * (np.exp(logits) - wanted)
        by_scale = scale * (errors * base).sum() + values[0]
        by_weights = table.T @ errors[:, free] + penalties[:, None] * weights
        return prior - (counts * logits * wanted).sum(), np.append(by_scale, by_weights)

    start = np.zeros(1 + shape[0] * shape[1])
    limits = {"maxiter": 200 if logprobs is not None else 1000, "ftol": tolerance}
    return unpacked(
        minimize(loss_and_gradient, start, jac=True, method="L-BFGS-B", options=limits).x
    )


def fit_logistic(
    table: Any, is_right: NDArray[Any], penalty: float = 1.0, row_weights: Array | None = None
) -> tuple[Array, float]:
    """Fit it for right and wrong. Return the weights, and an intercept that has no prior."""
    from scipy import sparse

    ones = np.ones((table.shape[0], 1))
    if sparse.issparse(table):
        with_ones = sparse.hstack([table, ones]).tocsr()
    else:
        with_ones = np.hstack([table, ones])
    penalties = np.append(np.full(table.shape[1], penalty), 0.0)
    weights = fit_softmax(with_ones, is_right, penalties, row_weights=row_weights).weights[:, 0]
    return weights[:-1], float(weights[-1])
