"""The logistic regression behind a confidence, and the features that it reads."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from pyuqfast.estimate import Estimate
from pyuqfast.measures.catalog import OPTIONAL_MEASURES

_STATISTICS = ("mean", "logit_mean", "std", "vote_share")
_BEST_PATH = "logit_best_path"
FEATURES = (*_STATISTICS, _BEST_PATH, *OPTIONAL_MEASURES)

# These two usually hold most of the signal. The others' weights are then mostly noise, so their
# prior is narrower by one of these factors: that under which the answers are most likely.
_LEADING = ("mean", "vote_share")
_RESTRAINTS = (5, 1)


@dataclass(frozen=True)
class Regression:
    weights: dict[str, float]
    intercept: float

    @classmethod
    def fit(cls, estimates: Sequence[Estimate], correct: Sequence[bool]) -> Self:
        """On every feature that all the estimates have."""
        import numpy as np
        from sklearn.linear_model import LogisticRegression
        from sklearn.preprocessing import StandardScaler

        if len(set(correct)) == 1:
            raise ValueError(
                f"These data cannot support a policy: the {len(correct):,} answers that it would "
                f"be fitted on are all {'right' if correct[0] else 'wrong'}. Give results of both "
                "kinds."
            )
        names = [*_STATISTICS, *([_BEST_PATH] if all(e.paths for e in estimates) else [])]
        if all(e.mean is None for e in estimates):  # replies without log-probabilities
            names = ["vote_share"]
        names += [name for name in OPTIONAL_MEASURES if all(name in e.measures for e in estimates)]
        features = np.array([[_feature(e, name) for name in names] for e in estimates])
        scaler = StandardScaler().fit(features)
        fits = []
        for restraint in _RESTRAINTS:
            scale = scaler.scale_ * [1 if name in _LEADING else restraint for name in names]
            scaled = (features - scaler.mean_) / scale
            model = LogisticRegression(max_iter=1000).fit(scaled, correct)
            fits.append((_evidence(model, scaled, correct), model, scale))
        _, model, scale = max(fits, key=lambda fit: fit[0])
        weights = model.coef_[0] / scale
        intercept = float(model.intercept_[0] - weights @ scaler.mean_)
        return cls(dict(zip(names, weights.tolist(), strict=True)), intercept)

    def confidence(self, estimate: Estimate) -> float:
        terms = (weight * _feature(estimate, name) for name, weight in self.weights.items())
        return 1 / (1 + math.exp(-max(self.intercept + math.fsum(terms), -700)))


def _evidence(model: Any, features: Any, correct: Sequence[bool]) -> float:
    """Laplace's approximation of the log marginal likelihood, under a unit normal prior."""
    import numpy as np

    weights = model.coef_[0]
    logits = features @ weights + model.intercept_[0]
    if_right, if_wrong = np.logaddexp(0, -logits), np.logaddexp(0, logits)  # each answer's loss
    curvature = features.T * np.exp(-if_right - if_wrong) @ features + np.eye(len(weights))
    loss = np.where(correct, if_right, if_wrong).sum()
    return float(-loss - (weights @ weights + np.linalg.slogdet(curvature)[1]) / 2)


def _feature(estimate: Estimate, name: str) -> float:
    """Bounded, so that one extreme or infinite value cannot decide a fit."""
    if name == "logit_mean":
        return _logit(_feature(estimate, "mean"))
    if name == _BEST_PATH:
        if not estimate.paths:
            raise ValueError("An estimate has an answer but no `paths`, which the policy needs.")
        # A stored result has null for -inf.
        logprobs = [path.logprob for path in estimate.paths if path.logprob is not None]
        return _logit(math.exp(max(logprobs, default=-math.inf)))
    value = getattr(estimate, name) if name in _STATISTICS else estimate.measures.get(name)
    if value is None or math.isnan(value):
        raise ValueError(f"An estimate has an answer but no `{name}`, which the policy needs.")
    if name in ("perplexity", "sequence_logprob"):
        return math.log1p(min(abs(value), 1e6))
    return value


def _logit(probability: float) -> float:
    bounded = min(max(probability, 1e-6), 1 - 1e-6)
    return math.log(bounded / (1 - bounded))
