"""Our measures as estimators of LM-Polygraph, so that its `UEManager` ranks them with its own."""

import math
from typing import Any

import numpy as np
from lm_polygraph.estimators.estimator import Estimator
from lm_polygraph.stat_calculators.stat_calculator import StatCalculator
from lm_polygraph.utils.factory_stat_calculator import StatCalculatorContainer
from numpy.typing import NDArray

from pyuqfast import _checks
from pyuqfast.estimate import Estimate
from pyuqfast.measures.catalog import FIELDS, MEASURES, OPTIONAL_MEASURES
from pyuqfast.scorer import Scorer

__all__ = ["PyuqfastCalculator", "PyuqfastEstimator"]

_ESTIMATES = "pyuqfast_estimates"


class PyuqfastCalculator(StatCalculator):  # type: ignore[misc]
    """Asks `scorer` once for all our estimators. `options` are those of `Scorer.ask`.

    The voted answer becomes ``greedy_texts``, which is what the correctness metrics grade.
    """

    def __init__(self, scorer: Scorer, **options: Any) -> None:
        super().__init__()
        self._scorer = scorer
        self._options: dict[str, Any] = {"measures": OPTIONAL_MEASURES} | options
        scorer.ask_many([], **self._options)  # checks them now: the manager swallows later errors

    @staticmethod
    def meta_info() -> tuple[list[str], list[str]]:
        return [_ESTIMATES, "greedy_texts"], []

    def container(self) -> Any:
        """Put this last in the manager's `available_stat_calculators`."""
        stats, dependencies = self.meta_info()
        return StatCalculatorContainer(
            obj=type(self), builder=__name__, cfg=self, stats=stats, dependencies=dependencies
        )

    def __call__(
        self,
        dependencies: dict[str, Any],
        texts: list[str],
        model: Any,
        max_new_tokens: int = 100,
        **_: Any,
    ) -> dict[str, Any]:
        options: dict[str, Any] = {"max_new_tokens": max_new_tokens} | self._options
        estimates = list(self._scorer.ask_many(texts, **options))
        for estimate in estimates:
            if estimate.status == "error":
                raise ValueError(estimate.error)
        answers = [estimate.answer or "" for estimate in estimates]
        # The manager keeps a statistic's first value, and its greedy decoding may have run first.
        dependencies["greedy_texts"] = answers
        return {_ESTIMATES: estimates, "greedy_texts": answers}


class PyuqfastEstimator(Estimator):  # type: ignore[misc]
    """One measure, negated if need be so that higher is less certain. No answer is ``inf``."""

    def __init__(self, measure: str = "mean") -> None:
        _checks.one_of("measure", measure, MEASURES)
        super().__init__([_ESTIMATES], "sequence")
        self._measure = measure

    def __str__(self) -> str:
        return f"pyuqfast_{self._measure}"

    def __call__(self, stats: dict[str, Any]) -> NDArray[np.float64]:
        return np.array([self._uncertainty(estimate) for estimate in stats[_ESTIMATES]])

    def _uncertainty(self, estimate: Estimate) -> float:
        name = self._measure
        if estimate.status != "ok":
            return math.inf
        value = getattr(estimate, name) if name in FIELDS else estimate.measures.get(name)
        if value is None:
            raise ValueError(
                f"The estimates have no {name}: ask for it, or give the Scorer a policy."
            )
        return -value if MEASURES[name].higher_is_confident else value


def load_stat_calculator(config: PyuqfastCalculator, environment: object) -> PyuqfastCalculator:
    """LM-Polygraph looks this up by name."""
    return config
