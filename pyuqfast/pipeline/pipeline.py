"""The method on an executor. The classes of the API, batch runs and the server all use this."""

import asyncio
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self, TypeVar

from pyuqfast import registry
from pyuqfast._progress import tracked
from pyuqfast.calibration import policy as policies
from pyuqfast.calibration.policy import Policy
from pyuqfast.calibration.probing.fitted import Fitted
from pyuqfast.engine.background import Background
from pyuqfast.engine.loop import Executor
from pyuqfast.engine.requests import Job
from pyuqfast.errors import (
    CapacityError,
    InputError,
    ModelError,
    SamplerError,
    TooLongError,
    cause_of,
    fails_every_record,
)
from pyuqfast.estimate import Estimate
from pyuqfast.measures.catalog import OPTIONAL_MEASURES
from pyuqfast.method.steps import Method
from pyuqfast.options import Options, Sampling
from pyuqfast.pipeline.fallback import Fallback, Receipt
from pyuqfast.records.inputs import Inputs
from pyuqfast.records.rows import indexed
from pyuqfast.settings import Settings, as_stored

if TYPE_CHECKING:
    from pyuqfast.kinds.base import Record

_T = TypeVar("_T")
_O = TypeVar("_O", bound=Options)
_S = TypeVar("_S", bound="KindState")
_BEYOND_THE_MODEL = TooLongError, CapacityError, ModelError  # Another model may do better.


class KindState:
    """What a kind keeps from one call to the next, such as a second model."""

    def __init__(self, pipeline: "Pipeline") -> None:
        """The state is made at its first use."""

    def after_a_call(self) -> None:
        """Say whatever the user should hear about the call that has ended."""


@dataclass(frozen=True)
class Pipeline:
    """A scorer has one. `for_call` gives a copy that also has the options of one call."""

    method: Method
    executor: Executor
    options: Mapping[type[Options], Any]  # by their class
    fixed_settings: Callable[[], dict[str, Any]]  # those of the scorer's options and its tokenizer
    policy: Policy | None = None
    probe: Fitted | None = None
    fallback: Fallback | None = None
    unavailable: Mapping[str, str] = field(default_factory=dict)  # measures, and why
    settings: Mapping[str, Any] = field(default_factory=dict)  # of the scorer, at the call's start
    _states: dict[type, Any] = field(default_factory=dict)
    _option_settings: dict[object, dict[str, Any]] = field(init=False, default_factory=dict)
    _background: Background = field(init=False)

    def __post_init__(self) -> None:
        vars(self)["_background"] = Background(self.executor)

    # What it is made of.

    def options_of(self, options: type[_O]) -> _O:
        return self.options[options]

    @property
    def sampling(self) -> Sampling:
        return self.options[Sampling]

    @property
    def sampler(self) -> Any:
        return self.method.members[0].sampler if self.method.members else None

    @property
    def upstream(self) -> Any:
        """The server that writes the paths, if one does."""
        return getattr(self.sampler, "_upstream", None) or getattr(self.executor, "upstream", None)

    def state(self, state_type: type[_S]) -> _S:
        if state_type not in self._states:
            self._states.setdefault(state_type, state_type(self))
        return self._states[state_type]

    # The options and settings of a call.

    def for_call(self, given: Mapping[str, Any]) -> Self:
        """Check a call's options. One that is left out is as the policy was fitted with."""
        options = dict(self.options)
        for_sampling = dict(given)
        for kind in registry.kinds():
            for own in kind.options:
                options[own] = own.among(policies.defaults(self.policy, None, own) | {**given})
                for name in own.names():
                    for_sampling.pop(name, None)
        options[Sampling] = self._sampling_options(for_sampling)
        fallback = self.fallback and self.fallback.for_call(given)
        return replace(self, options=options, settings=self.scorer_settings(), fallback=fallback)

    def _sampling_options(self, given: dict[str, Any]) -> Sampling:
        if given.get("max_new_tokens", 0) is None:
            del given["max_new_tokens"]
        sampling = Sampling.of(**policies.defaults(self.policy, self.probe, Sampling) | given)
        needed = policies.measures_needed(self.policy) if self.policy else ()
        measures = tuple(dict.fromkeys(sampling.measures + needed))

        if impossible := sorted(self.unavailable.keys() & measures):
            name = impossible[0]
            others = ", ".join(x for x in OPTIONAL_MEASURES if x not in self.unavailable)
            message = f"{name} cannot be measured, since {self.unavailable[name]}."
            raise InputError(f"{message} These can: {others}.", "measures")
        if sampling.weighted and not self.probe:
            raise InputError("A weighted vote needs a probe: give one.", "weighted")
        return sampling.model_copy(update={"measures": measures})

    def scorer_settings(self, stored: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """Describe the model and the scorer's options, and refuse a policy or probe for others.

        Every call does this, since a user may train the model between two calls. `stored` are
        further settings that the caller will compare these with.
        """
        fitted = [one.settings for one in (self.policy, self.probe) if one]
        model = self.executor.describe([*fitted, stored or {}], is_relied_on=bool(fitted))
        probe = {"probe": self.probe and self.probe.digest}
        settings = as_stored(model, self.fixed_settings(), probe)
        self._check_fitted(settings)
        return settings

    def _settings_of(
        self, record_type: type["Record"], mode: str, parts: str | None
    ) -> dict[str, Any]:
        """Return the settings that all such requests of this call share."""
        if (record_type, mode, parts) not in self._option_settings:
            kind = {"mode": mode, "parts": parts} if parts else {"mode": mode}
            options = record_type.option_settings(self, mode)
            self._option_settings[record_type, mode, parts] = as_stored(
                self.settings, kind, options
            )
        return self._option_settings[record_type, mode, parts]

    def settings_for(self, record: "Record") -> dict[str, Any]:
        shared = self._settings_of(type(record), record.mode, record.parts)
        return shared | record.input_settings(self)

    def check_kind(self, record_type: type["Record"], mode: str, parts: str | None) -> None:
        """Raise InputError if the options, the policy or the probe suit no such request."""
        self._check_fitted(self._settings_of(record_type, mode, parts))

    def check(self, record: "Record") -> None:
        """Raise InputError if the options, the policy or the probe do not suit this record."""
        settings = self.settings_for(record)
        record.check(self)
        self._check_fitted(settings)

    def _check_fitted(self, settings: Mapping[str, Any]) -> None:
        if not (self.probe or self.policy):
            return
        current = Settings.of(settings)
        if self.probe:
            self.probe.check(current)
        if self.policy:
            policies.check_settings(self.policy, current)

    # The job for one request.

    def estimate(self, record: "Record", receipt: Receipt | None = None) -> Job[Estimate]:
        if not self.fallback:
            return (yield from self._own_estimate(record))
        try:
            first = yield from self._own_estimate(record)
        except _BEYOND_THE_MODEL as error:
            failed = self.failure(error)
            second = yield from self.fallback.estimate(
                failed, lambda x: x.estimate(record), receipt
            )
            if not second.escalated:
                raise
            return second
        if not first.abstain:
            return first
        return (yield from self.fallback.estimate(first, lambda x: x.estimate(record), receipt))

    def _own_estimate(self, record: "Record") -> Job[Estimate]:
        self.check(record)
        estimate = yield from self.measure(record)
        if record.parts is None:  # the work has shown its kind only now
            self._check_fitted(estimate.settings)
        return self.policy.apply(estimate) if self.policy else estimate

    def measure(self, record: "Record", work: Job[Estimate] | None = None) -> Job[Estimate]:
        """Make an estimate that no policy has judged. `work` takes the place of the record's."""
        settings = self.settings_for(record)
        estimate = yield from work or record.run(self)
        settings |= estimate.settings
        digest = record.input_digest
        return replace(estimate, settings=settings, input_digest=digest, origin=record.origin)

    def or_failure(self, job: Job[Estimate]) -> Job[Estimate]:
        """Make a fault of one request its result, so that the rest of the batch goes on."""
        try:
            return (yield from job)
        except Exception as error:
            if fails_every_record(error):
                raise SamplerError(str(error)) from None
            return self.failure(error)

    def failure(self, error: Exception, place: str = "") -> Estimate:
        message = f"{place}: {cause_of(error)}" if place else cause_of(error)
        return Estimate(status="error", error=message, abstain=True if self.policy else None)

    # Running jobs.

    def run(self, jobs: Iterable[Job[_T]], **pacing: Any) -> Iterator[_T]:
        yield from self.executor.run(jobs, **pacing)
        self.after_a_call()

    def after_a_call(self) -> None:
        for state in list(self._states.values()):
            state.after_a_call()
        if self.fallback:
            self.fallback.pipeline.after_a_call()

    def one(self, inputs: Inputs, options: Mapping[str, Any]) -> Estimate:
        call = self.for_call(options)
        (estimate,) = self.run([call.estimate(registry.record_for(inputs))])
        return estimate

    async def awaited(self, inputs: Inputs, options: Mapping[str, Any]) -> Estimate:
        """The request joins the other awaited ones, and leaves their batch if it is cancelled."""

        def job() -> Job[Estimate]:  # which looks at the model in the loop's own thread
            call = self.for_call(options)
            return (yield from call.estimate(registry.record_for(inputs)))

        return await asyncio.wrap_future(self._background.submit(job()))

    def many(
        self,
        items: Iterable[Any],
        inputs_of: Callable[[Any], Inputs],
        options: Mapping[str, Any],
        *,
        mode: str,
        kind: str | None = None,
        defaults: Mapping[str, Any] | None = None,
        progress: bool = False,
    ) -> Iterator[Estimate]:
        """Give each item an estimate, or an error result. Bad options are refused at once.

        `kind` names the items' kind, if the call fixes it, and `defaults` are what all of them get.
        """
        call = self.for_call(options)
        record_type = (registry.named(kind) if kind else registry.default()).record
        call.check_kind(record_type, mode, kind)
        record_type.check_defaults(call, mode, defaults or {})

        def estimate(item: Any) -> Job[Estimate]:
            return (yield from call.estimate(registry.record_for(inputs_of(item))))

        def job(index: Any, item: Any) -> Job[Estimate]:
            found = yield from call.or_failure(estimate(item))
            return replace(found, index=index)

        results = self.run(job(index, item) for index, item in indexed(items))
        if not progress:
            return results
        return tracked(results, len(items) if isinstance(items, Sized) else None)
