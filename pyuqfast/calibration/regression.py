"""The logistic regression behind a confidence."""

import functools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from pyuqfast.errors import InputError
from pyuqfast.measures.statistics import sigmoid

Features = dict[str, float]

TERMS = "field:", "null:"  # before a part's name. Such a feature is 0 where it is left out.
_LEAST_FOR_A_TERM = 3  # times that it was seen
_MOST_TERMS = 2048
# Answers with the same votes differ in `mean` by very little, and that little ranks them well. Any
# noisy feature drowns it. So a fit with more features must be more likely by so many nats.
_MARGIN = 2.0


class Form(NamedTuple):
    narrowing: dict[str, float]  # by feature: how many times narrower its weight's prior is
    level: int  # of complexity


def common_names(rows: Sequence[Features]) -> list[str]:
    """The features that every row has."""
    return [n for n in rows[0] if not n.startswith(TERMS) and all(n in row for row in rows)]


@dataclass(frozen=True)
class Regression:
    weights: dict[str, float]
    intercept: float

    @classmethod
    def fit(cls, rows: Sequence[Features], correct: Sequence[bool], forms: Sequence[Form]) -> Self:
        """In the simplest of the forms that the data call for."""
        import numpy as np
        from scipy.sparse import hstack
        from sklearn.feature_extraction import DictVectorizer
        from sklearn.linear_model import LogisticRegression
        from sklearn.preprocessing import StandardScaler

        if not any(correct):
            raise InputError(
                f"These data cannot support a policy: the {len(correct):,} answers that it would "
                "be fitted on are all wrong."
            )
        if all(correct):  # by the rule of succession, with the mistake where it is likeliest
            leading = next(iter(forms[0].narrowing))
            rows = [*rows, min(rows, key=lambda row: row[leading])]
            correct = [*correct, False]
        seen = Counter(name for row in rows for name in row if name.startswith(TERMS))
        terms = [
            name for name, count in seen.most_common(_MOST_TERMS) if count >= _LEAST_FOR_A_TERM
        ]
        indicators = (
            DictVectorizer(sort=False).fit([dict.fromkeys(terms, 1.0)]).transform(rows)
            if terms
            else None
        )
        fits = []
        for narrowing, level in forms:
            numbers = np.array([[row[name] for name in narrowing] for row in rows])
            scaler = StandardScaler().fit(numbers)
            scale = scaler.scale_ * [*narrowing.values()]
            scaled = (numbers - scaler.mean_) / scale
            table = hstack([scaled, indicators]).tocsr() if terms else scaled
            model = LogisticRegression(max_iter=1000).fit(table, correct)
            weights = model.coef_[0] / [*scale, *[1] * len(terms)]
            intercept = float(model.intercept_[0] - weights[: len(scale)] @ scaler.mean_)
            fit = cls(dict(zip([*narrowing, *terms], weights.tolist(), strict=True)), intercept)
            evidence = _evidence(model, scaled, correct) if forms[1:] else 0
            fits.append((evidence - level * _MARGIN, fit))
        return max(fits, key=lambda fit: fit[0])[1]

    @functools.cached_property
    def _needed(self) -> list[str]:
        """A feature that never varied has no weight, so an estimate may lack it."""
        weighty = (name for name, weight in self.weights.items() if abs(weight) > 1e-12)
        return [name for name in weighty if not name.startswith(TERMS)]

    def confidence(self, features: Features) -> float:
        for name in (name for name in self._needed if name not in features):
            name = (
                "paths"
                if name in ("logit_best_path", "probe_share")
                else name.removeprefix("logit_")
            )
            raise InputError(f"An estimate has no `{name}`, which the policy needs.")
        terms = (self.weights[name] * x for name, x in features.items() if name in self.weights)
        return sigmoid(self.intercept + math.fsum(terms))


def _evidence(model: Any, features: Any, correct: Sequence[bool]) -> float:
    """Laplace's approximation of the log marginal likelihood, under a unit normal prior."""
    import numpy as np

    weights = model.coef_[0]
    logits = features @ weights + model.intercept_[0]
    if_right, if_wrong = np.logaddexp(0, -logits), np.logaddexp(0, logits)  # each answer's loss
    curvature = features.T * np.exp(-if_right - if_wrong) @ features + np.eye(len(weights))
    loss = np.where(correct, if_right, if_wrong).sum()
    return float(-loss - (weights @ weights + np.linalg.slogdet(curvature)[1]) / 2)


def logit(probability: float) -> float:
    bounded = min(max(probability, 1e-6), 1 - 1e-6)
    return math.log(bounded / (1 - bounded))
