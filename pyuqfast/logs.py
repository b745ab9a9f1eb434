"""Estimates from replies that were sampled elsewhere, with no model."""

from collections.abc import Sequence
from typing import Any

from pyuqfast.calibration.policy import Policy
from pyuqfast.estimate import Estimate
from pyuqfast.options import Answers, takes
from pyuqfast.pipeline import building
from pyuqfast.records import completions
from pyuqfast.records.inputs import Inputs


@takes(Answers)
def score_completion(
    completion: Any,
    *,
    schema: Any = None,
    measures: Sequence[str] = (),
    policy: Policy | None = None,
    **options: Any,
) -> Estimate:
    """Vote on replies that were sampled with ``n > 1``. No model is needed.

    `completion` is an API's response (a dict or the client's object), a list of responses or
    choices, or a list of strings. If the choices have log-probabilities, the estimate has `mean`
    and `mean_bounds`. If not, its `mean`, `std` and `nll` are None. With a `schema`, or for
    tool calls, each field gets those numbers.
    """
    pipeline = building.without_a_model(building.checked_options(options, policy, Answers), policy)
    paths, model = completions.parse(completion, may_be_values=schema is not None)
    inputs = Inputs({"paths": paths, "model": model, "schema": schema})
    return pipeline.one(inputs, {"measures": measures})
