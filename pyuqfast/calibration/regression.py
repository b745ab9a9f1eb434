"""The one regression behind a confidence, a probe and a question's model of its options."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]

_LOG_SCALES = -5, 3


class Fit(NamedTuple):
    weights: Array  # [features, classes], or [features, 1] for right and wrong
    scales: list[float]  # of the scores that it was given


class Scores(NamedTuple):
    """Numbers that are added to the logits, times a scale whose log has a normal prior."""

    values: Array  # [rows, classes]
    usual_scale: float = 1.0
    precision: float = 1.0


def fit_softmax(
    table: Any,
    classes: NDArray[Any],
    penalties: Array,
    *,
    scores: Sequence[Scores] = (),
    is_free: NDArray[np.bool_] | None = None,
    row_weights: Array | None = None,
    tolerance: float = 1e-10,
) -> Fit:
    """Fit a multinomial logistic regression, with a normal prior on each weight.

    Args:
        table: [rows, features], dense or sparse.
        classes: Each row's right class.
        penalties: The precision of the prior on each feature's weights.
        scores: Without any there are two classes, and the first's logit is 0.
        is_free: [features, classes]. The other weights stay 0.
        tolerance: The fit ends when a step gains less than this share of the loss.
    """
    from scipy.optimize import minimize

    size = scores[0].values.shape if scores else (table.shape[0], 2)
    fitted = slice(None) if scores else slice(1, None)  # the classes that have weights
    wanted = np.eye(size[1])[classes.astype(int)]
    counts = np.ones((size[0], 1)) if row_weights is None else row_weights[:, None]
    shape = len(penalties), size[1] if scores else 1
    usual = np.array([one.usual_scale for one in scores])
    precisions = np.array([one.precision for one in scores])

    def unpacked(values: Array) -> Fit:
        scales = usual * np.exp(np.clip(values[: len(scores)], *_LOG_SCALES))
        return Fit(values[len(scores) :].reshape(shape), scales.tolist())

    def loss_and_gradient(values: Array) -> tuple[float, Array]:
        weights, scales = unpacked(values)
        log_scales = values[: len(scores)]
        scaled = [scale * one.values for scale, one in zip(scales, scores, strict=True)]
        logits = sum(scaled, np.zeros(size))
        logits[:, fitted] += table @ weights
        logits -= np.logaddexp.reduce(logits, axis=1, keepdims=True)
        prior = (precisions @ log_scales**2 + (penalties[:, None] * weights**2).sum()) / 2

        errors = counts * (np.exp(logits) - wanted)
        by_scales = np.array([(errors * one).sum() for one in scaled]) + precisions * log_scales
        by_weights = table.T @ errors[:, fitted] + penalties[:, None] * weights
        if is_free is not None:
            by_weights *= is_free
        return prior - (counts * logits * wanted).sum(), np.append(by_scales, by_weights)

    start = np.zeros(len(scores) + shape[0] * shape[1])
    limits = {"maxiter": 200 if scores else 1000, "ftol": tolerance}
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
