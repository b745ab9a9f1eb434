"""Hands a request to a larger model, where the first one abstains."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Protocol, Self, TypeVar

from pyuqfast.engine.background import Background
from pyuqfast.engine.requests import Job
from pyuqfast.errors import InputError, cause_of
from pyuqfast.estimate import Estimate

if TYPE_CHECKING:
    from pyuqfast.pipeline.pipeline import Pipeline

_T = TypeVar("_T")
_IDLE_SECONDS = 0.05  # that its batch waits for the next request


class Receipt(Protocol):
    """Keeps the fallback's estimate of one record, so that it is not paid for again."""

    def read(self) -> Estimate | None: ...

    def write(self, estimate: Estimate) -> None: ...


@dataclass(frozen=True)
class Fallback:
    """Its model has a loop of its own, so the requests that it is given share a batch."""

    pipeline: "Pipeline"
    _loop: Background

    @classmethod
    def of(cls, pipeline: "Pipeline") -> Self:
        return cls(pipeline, Background(pipeline.executor, _IDLE_SECONDS))

    def for_call(self, given: Mapping[str, Any]) -> Self:
        """It gets the options of the call, but for one that needs the first model's probe."""
        own = {name: x for name, x in given.items() if name != "weighted" or self.pipeline.probe}
        try:
            return replace(self, pipeline=self.pipeline.for_call(own))
        except InputError as error:
            raise InputError(f"The fallback cannot take this call. {error}", error.field) from None

    def run(self, job: Job[_T]) -> Job[_T]:
        """Run a job on the fallback's model, from a job on the first."""
        return (yield self._loop.submit(job))

    def estimate(
        self,
        first: Estimate,
        job_of: Callable[["Pipeline"], Job[Estimate]],
        receipt: Receipt | None = None,
    ) -> Job[Estimate]:
        """Return the fallback's estimate, or else `first` with the cause as its `error`."""

        def job() -> Job[Estimate]:
            estimate = yield from job_of(self.pipeline)
            if receipt:
                receipt.write(estimate)
            return estimate

        try:
            second = (receipt and receipt.read()) or (yield from self.run(job()))
        except Exception as error:
            cause = f"The fallback failed: {cause_of(error)}"
            warnings.warn(f"{cause} Its record keeps the first estimate.", stacklevel=1)
        else:
            if second.status == "ok":
                return replace(second, escalated=first)
            cause = "The fallback has no answer."
        return replace(first, error=" ".join(filter(None, [first.error, cause])))
