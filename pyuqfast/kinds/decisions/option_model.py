"""Learns from graded decisions which option is right: a multinomial regression for a question."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from pyuqfast.calibration.regression import fit_softmax
from pyuqfast.estimate import Decision
from pyuqfast.kinds.decisions.probabilities import Array, normalised, unfitted

_FLOOR = -30.0  # of a log-probability, so that one extreme value cannot decide a fit
_FOLDS = 5
_MOST_READINGS = 1024  # orders times options, beyond which the orders are averaged
# From simple to rich: the penalties on an offset for each option, and on a weight for each pair.
# None leaves those out. The first form changes no answer, and only how sure it is.
_FORMS = (None, None), (0.3, None), (0.1, 30.0), (0.1, 3.0), (0.1, 0.3)
# Records that never have an option show only where it is wrong. So such options are made less
# likely only as far as it takes for them to win in no more than this share of those records.
_WINS_OF_UNSEEN = 0.05
_STANDARD_ERRORS = 1.5  # by which a richer form must beat the first on held-out records


def _inputs(decisions: Sequence[Decision], by_order: bool) -> tuple[Array, Array]:
    """Return the logs of the options' mean probabilities, and what the weights of pairs read.

    Each order errs in its own way, so it is read apart. Paths have no such place, and are averaged.
    """
    table = np.maximum(normalised([one.logprobs for one in decisions]), _FLOOR)
    table -= table.mean(2, keepdims=True)
    logs = np.log(np.maximum([*map(unfitted, decisions)], np.exp(_FLOOR)))
    return logs, table.reshape(len(table), -1) if by_order else table.mean(1)


def _leads(logs: Array, options: list[int]) -> Array:
    """Say by how many nats each of these options leads the likeliest of the others."""
    return logs[:, options] - np.delete(logs, options, axis=1).max(1, keepdims=True)


@dataclass(frozen=True)
class OptionModel:
    """An option's logit is ``scale * log p + offset + weights @ (all the log-probabilities)``."""

    scale: float
    offsets: list[float]
    weights: list[list[float]]  # or empty
    # The options that no graded record had. Each keeps its lead over the best of the others.
    unseen: list[int] = field(default_factory=list)

    def probabilities(self, decision: Decision) -> Array:
        by_order = len(self.weights) > len(self.offsets)
        return np.exp(self.logprobs_of(*_inputs([decision], by_order))[0])

    def logprobs_of(self, logs: Array, readings: Array) -> Array:
        logits = self.scale * logs + self.offsets
        if self.weights:
            logits += readings @ np.array(self.weights)
        if self.unseen:
            best_seen = np.delete(logits, self.unseen, axis=1).max(1, keepdims=True)
            leads = _leads(logs, self.unseen) + np.array(self.offsets)[self.unseen]
            logits[:, self.unseen] = best_seen + self.scale * leads
        return normalised(logits)

    @classmethod
    def fit(
        cls, decisions: Sequence[Decision], golds: Sequence[int], *, by_order: bool
    ) -> tuple[Self, Array]:
        """Fit the model, and give each decision probabilities from a fit that did not see it."""
        by_order = by_order and np.size(decisions[0].logprobs) <= _MOST_READINGS
        logs, readings = _inputs(decisions, by_order)
        right = np.array(golds)
        rows = np.arange(len(right))
        folds = rows % _FOLDS
        held_out = []
        forms = _FORMS if len(right) >= 2 * _FOLDS else _FORMS[:1]
        for form in forms:
            found = np.empty_like(logs)
            held_out.append(found)
            for fold in np.unique(folds):
                rest = folds != fold
                fitted = cls._fit(logs[rest], readings[rest], right[rest], *form)
                found[~rest] = fitted.logprobs_of(logs[~rest], readings[~rest])

        def gain(found: Array) -> float:
            gains = (found - held_out[0])[rows, right]
            harms = np.mean(found.argmax(1) == right) < np.mean(held_out[0].argmax(1) == right)
            is_clear = gains.mean() > _STANDARD_ERRORS * gains.std() / np.sqrt(len(gains))
            return float(gains.mean()) if is_clear and not harms else 0.0

        best = int(np.argmax([*map(gain, held_out)]))
        return cls._fit(logs, readings, right, *_FORMS[best]), np.exp(held_out[best])

    @classmethod
    def _fit(
        cls,
        logs: Array,
        readings: Array,
        right: Any,
        on_offsets: float | None,
        on_weights: float | None,
    ) -> Self:
        size = logs.shape[1]
        if not len(right):
            return cls(1.0, [0.0] * size, [])
        seen, places = np.unique(right, return_inverse=True)
        among_seen = cls._fit_among_seen(logs[:, seen], readings, places, on_offsets, on_weights)

        offsets = np.zeros(size)
        offsets[seen] = among_seen.offsets
        weights = np.zeros((len(among_seen.weights), size))
        if among_seen.weights:
            weights[:, seen] = among_seen.weights
        unseen = np.setdiff1d(np.arange(size), seen).tolist()
        if unseen:
            level = 1 - _WINS_OF_UNSEEN / len(unseen)
            excess = np.quantile(_leads(logs, unseen), level, axis=0, method="higher")
            offsets[unseen] = np.minimum(-excess, 0)
        return cls(among_seen.scale, offsets.tolist(), weights.tolist(), unseen)

    @classmethod
    def _fit_among_seen(
        cls,
        logs: Array,
        readings: Array,
        right: Any,
        on_offsets: float | None,
        on_weights: float | None,
    ) -> Self:
        centre = readings.mean(0)
        spread = readings.std(0) + 0.1
        table = np.c_[np.ones(len(right)), (readings - centre) / spread]
        penalties = np.array([x for x in (on_offsets, *[on_weights] * len(centre)) if x])
        fit = fit_softmax(
            table[:, : len(penalties)], right, penalties, logprobs=logs, tolerance=1e-6
        )

        offsets = fit.weights[:1].sum(0)
        if not on_weights:
            return cls(fit.scale, offsets.tolist(), [])
        weights = fit.weights[1:] / spread[:, None]
        return cls(fit.scale, (offsets - centre @ weights).tolist(), weights.tolist())
