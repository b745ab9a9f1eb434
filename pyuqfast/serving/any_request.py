"""The routes of other APIs take any kind of request, whatever the server's policy is for."""

import contextlib
from dataclasses import replace

from pyuqfast.engine.requests import Job
from pyuqfast.errors import OtherRequestError
from pyuqfast.estimate import Estimate
from pyuqfast.kinds.base import Record
from pyuqfast.pipeline.pipeline import Pipeline


def estimate_of_any(pipeline: Pipeline, record: Record) -> Job[Estimate]:
    """Return the first model's estimate, or the fallback's if that one abstains."""
    first = yield from own_estimate(pipeline, record)
    if not (pipeline.fallback and first.abstain):
        return first
    return (yield from pipeline.fallback.estimate(first, lambda x: estimate_of_any(x, record)))


def own_estimate(
    pipeline: Pipeline, record: Record, work: Job[Estimate] | None = None
) -> Job[Estimate]:
    """A request that the policy is not for gets its numbers, no confidence, and `abstain`."""
    with contextlib.suppress(OtherRequestError):
        pipeline.check(record)
    estimate = yield from pipeline.measure(record, work)
    try:
        return pipeline.policy.apply(estimate) if pipeline.policy else estimate
    except OtherRequestError:
        return replace(estimate, abstain=True)
