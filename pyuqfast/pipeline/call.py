"""The options of one call, and the job for each of its requests."""

import asyncio
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from dataclasses import replace
from typing import Any

from pyuqfast._progress import tracked
from pyuqfast.calibration import policy as policies
from pyuqfast.engine.requests import Job
from pyuqfast.errors import InputError, SamplerError, cause_of, fails_every_record
from pyuqfast.estimate import Estimate
from pyuqfast.kinds.base import Request, Setup
from pyuqfast.measures import catalog
from pyuqfast.options import Deciding, Sampling
from pyuqfast.pipeline.pipeline import Pipeline
from pyuqfast.records import rows
from pyuqfast.records.rows import Record
from pyuqfast.registry import request_for
from pyuqfast.settings import OF_THE_INPUT, Settings

NO_INPUT = "..."  # of an example that only shows which kind of request the items are


class Call:
    """Its options are checked against the model, the policy and the probe.

    A request of another kind than the policy's is an error. If the call `is_lenient`, such a
    request gets its numbers, no confidence, and `abstain`.
    """

    def __init__(
        self, pipeline: Pipeline, options: Mapping[str, Any], *, is_lenient: bool = False
    ) -> None:
        orders = Deciding.among(policies.defaults(pipeline.policy, None, Deciding) | {**options})
        options = {name: x for name, x in options.items() if name not in Deciding.names()}
        given = {
            name: x for name, x in options.items() if x is not None or name != "max_new_tokens"
        }
        sampling = Sampling.of(
            **policies.defaults(pipeline.policy, pipeline.probe, Sampling) | given
        )
        needed = policies.measures_needed(pipeline.policy) if pipeline.policy else ()
        sampling = sampling.model_copy(
            update={"measures": (*dict.fromkeys(sampling.measures + needed),)}
        )
        for name in sorted(pipeline.unavailable.keys() & sampling.measures):
            others = (x for x in catalog.OPTIONAL_MEASURES if x not in pipeline.unavailable)
            message = f"{name} cannot be measured, since {pipeline.unavailable[name]}."
            raise InputError(f"{message} These can: {', '.join(others)}.", "measures")
        if sampling.weighted and not pipeline.probe:
            raise InputError("A weighted vote needs a probe: give one.", "weighted")
        self.pipeline, self.sampling, self.settings = pipeline, sampling, pipeline.settings()
        self.setup = Setup(pipeline, sampling, is_lenient, orders.n_orders)
        self._by_kind: dict[tuple[str, ...], Settings] = {}

    def settings_of_kind(self, request: Request, ignoring: tuple[str, ...] = ()) -> Settings:
        """Raises InputError if the options, the policy or the probe suit no request of its kind."""
        if (kind := (*request.kind.values(),)) not in self._by_kind:
            settings = self.settings | request.kind | request.option_settings(self.setup)
            self._policy_holds(settings, ignoring)
            if ignoring:
                return settings
            self._by_kind[kind] = settings
        return self._by_kind[kind]

    def _policy_holds(self, settings: Settings, ignoring: tuple[str, ...] = ()) -> bool:
        """Raises InputError in place of False, unless the call is lenient."""
        policy = self.pipeline.policy
        self.pipeline.check(settings, OF_THE_INPUT if self.setup.is_lenient else ignoring)
        return bool(
            policy and not (self.setup.is_lenient and policies.difference(policy, settings))
        )

    def job(self, request: Request, work: Job[Estimate] | None = None) -> Job[Estimate]:
        """`work` takes the place of the request's own `run`."""
        settings = self.settings_of_kind(request) | request.input_settings(self.setup)
        holds = self._policy_holds(settings)
        estimate = yield from work or request.run(self.setup)
        if estimate.settings:
            holds = self._policy_holds(settings := settings | estimate.settings)
        estimate = replace(estimate, settings=dict(settings), input_digest=request.input_digest)
        if not (policy := self.pipeline.policy):
            return estimate
        holds = holds and policies.knows(policy, estimate)
        return policies.decided(policy, estimate) if holds else replace(estimate, abstain=True)

    def job_for(self, record: Record) -> Job[Estimate]:
        return (yield from self.job(request_for(record)))

    def or_failure(self, job: Job[Estimate], place: str = "") -> Job[Estimate]:
        """A fault of this one request becomes its result, so that the rest of the batch goes on."""
        try:
            return (yield from job)
        except Exception as error:
            if fails_every_record(error):
                raise SamplerError(f"{place}: {error}" if place else str(error)) from None
            return self.failure(error, place)

    def failure(self, error: Exception, place: str = "") -> Estimate:
        message = f"{place}: {cause_of(error)}" if place else cause_of(error)
        abstain = True if self.pipeline.policy else None
        return Estimate(status="error", error=message, abstain=abstain)


def one(pipeline: Pipeline, record: Record, options: Mapping[str, Any]) -> Estimate:
    (estimate,) = pipeline.run([Call(pipeline, options).job_for(record)])
    return estimate


async def awaited(pipeline: Pipeline, record: Record, options: Mapping[str, Any]) -> Estimate:
    """It joins the batch of the other awaited calls, and leaves that if it is cancelled."""

    def job() -> Job[Estimate]:  # which checks the options, and so the model, in the loop's thread
        return (yield from Call(pipeline, options).job_for(record))

    return await asyncio.wrap_future(pipeline.background.submit(job()))


def many(
    pipeline: Pipeline,
    items: Iterable[Any],
    record_of: Callable[[Any], Record],
    example: Record,
    options: Mapping[str, Any],
    progress: bool = False,
) -> Iterator[Estimate]:
    """A bad item gives an error result. Bad options are refused at once, for the `example`."""
    call, request = Call(pipeline, options), request_for(example)
    call.settings_of_kind(request, () if example.schema or example.questions else ("parts",))
    if example.prompt != NO_INPUT:
        request.input_settings(call.setup)

    def estimate(item: Any) -> Job[Estimate]:
        return (yield from call.job_for(record_of(item)))

    def job(index: Any, item: Any) -> Job[Estimate]:
        found = yield from call.or_failure(estimate(item))
        return replace(found, index=index)

    results = pipeline.run(job(*pair) for pair in rows.indexed(items))
    return (
        tracked(results, len(items) if isinstance(items, Sized) else None) if progress else results
    )
