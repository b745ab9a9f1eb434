"""A confidence: the logistic regression of a part's being right on its features."""

import functools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from pyuqfast.calibration.regression import fit_logistic
from pyuqfast.errors import InputError
from pyuqfast.measures.statistics import sigmoid

Features = dict[str, float]

# A term is a feature named by one of these and a part's name. It is 0 where it is left out.
PART_TERM = "field:"
NULL_TERM = "null:"
TERMS = PART_TERM, NULL_TERM
_LEAST_FOR_A_TERM = 3  # times that it was seen
_MOST_TERMS = 2048
# Answers with the same votes differ in `mean` by very little, and that little ranks them well. Any
# noisy feature drowns it. So a fit with more features must be more likely by so many nats.
_MARGIN = 2.0


class Form(NamedTuple):
    narrowing: dict[str, float]  # by feature: how many times narrower its weight's prior is
    level: int  # of complexity


def common_names(rows: Sequence[Features]) -> list[str]:
    """Name the features that every row has."""
    numbers = (name for name in rows[0] if not name.startswith(TERMS))
    return [name for name in numbers if all(name in row for row in rows)]


@dataclass(frozen=True)
class Regression:
    weights: dict[str, float]
    intercept: float

    @classmethod
    def fit(cls, rows: Sequence[Features], correct: Sequence[bool], forms: Sequence[Form]) -> Self:
        """Fit it in the simplest of the forms that the data call for."""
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
        fits = [cls._in_form(rows, np.array(correct, bool), form, terms) for form in forms]
        return max(fits, key=lambda fit: fit[1])[0]

    @classmethod
    def _in_form(
        cls, rows: Sequence[Features], correct: Any, form: Form, terms: list[str]
    ) -> tuple[Self, float]:
        """Fit the model in one form. Also return its evidence, less a margin for its complexity."""
        from scipy import sparse
        from sklearn.feature_extraction import DictVectorizer
        from sklearn.preprocessing import StandardScaler

        numbers = np.array([[row[name] for name in form.narrowing] for row in rows])
        scaler = StandardScaler().fit(numbers)
        spread = scaler.scale_ * list(form.narrowing.values())
        table = scaled = (numbers - scaler.mean_) / spread
        if terms:
            indicators = DictVectorizer(sort=False).fit([dict.fromkeys(terms, 1.0)]).transform(rows)
            table = sparse.hstack([scaled, indicators]).tocsr()

        weights, intercept = fit_logistic(table, correct)
        of_numbers = weights[: len(spread)]
        of_terms = weights[len(spread) :]
        evidence = _evidence(scaled, of_numbers, table @ weights + intercept, correct)
        unscaled = of_numbers / spread
        by_name = zip(
            [*form.narrowing, *terms], [*unscaled.tolist(), *of_terms.tolist()], strict=True
        )
        fitted = cls(dict(by_name), float(intercept - unscaled @ scaler.mean_))
        return fitted, evidence - form.level * _MARGIN

    @functools.cached_property
    def _needed(self) -> list[str]:
        """A feature that never varied has no weight, so an estimate may lack it."""
        weighty = (name for name, weight in self.weights.items() if abs(weight) > 1e-12)
        return [name for name in weighty if not name.startswith(TERMS)]

    def confidence(self, features: Features) -> float:
        for name in self._needed:
            if name not in features:
                is_of_paths = name in ("logit_best_path", "probe_share")
                lacking = "paths" if is_of_paths else name.removeprefix("logit_")
                raise InputError(f"An estimate has no `{lacking}`, which the policy needs.")
        terms = (self.weights[name] * x for name, x in features.items() if name in self.weights)
        return sigmoid(self.intercept + math.fsum(terms))


def _evidence(features: Any, weights: Any, logits: Any, correct: Any) -> float:
    """Approximate the log marginal likelihood by Laplace's method, under a unit normal prior."""
    loss_if_right = np.logaddexp(0, -logits)
    loss_if_wrong = np.logaddexp(0, logits)
    variances = np.exp(-loss_if_right - loss_if_wrong)
    curvature = features.T * variances @ features + np.eye(len(weights))
    loss = np.where(correct, loss_if_right, loss_if_wrong).sum()
    return float(-loss - (weights @ weights + np.linalg.slogdet(curvature)[1]) / 2)


def logit(probability: float) -> float:
    bounded = min(max(probability, 1e-6), 1 - 1e-6)
    return math.log(bounded / (1 - bounded))
