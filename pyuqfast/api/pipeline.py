"""The method on an executor. The classes of the API, batch runs and the server all use this."""

import asyncio
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from pyuqfast.api import items
from pyuqfast.api.call import Call
from pyuqfast.api.items import Item
from pyuqfast.api.progress import tracked
from pyuqfast.calibration.policy import Policy, check_settings
from pyuqfast.calibration.probing.fitted import Fitted
from pyuqfast.estimate import Estimate
from pyuqfast.method.forced import ForcedPaths
from pyuqfast.method.jobs import Method
from pyuqfast.parsing.extract import Extractor
from pyuqfast.runtime.background import Background
from pyuqfast.runtime.loop import Executor
from pyuqfast.runtime.requests import Job

_T = TypeVar("_T")


@dataclass(frozen=True)
class Pipeline:
    method: Method
    executor: Executor
    extractor: Extractor
    own_settings: Callable[[], dict[str, Any]]  # those of the scorer's options and its tokenizer
    policy: Policy | None = None
    probe: Fitted | None = None
    unavailable: Mapping[str, str] = field(default_factory=dict)  # measures, and why
    forced: ForcedPaths = field(default_factory=ForcedPaths)
    background: Background = field(init=False)

    def __post_init__(self) -> None:
        vars(self)["background"] = Background(self.executor)

    @property
    def sampler(self) -> Any:
        return self.method.members[0].sampler if self.method.members else None

    @property
    def upstream(self) -> Any:
        """The server that writes the paths, if one does."""
        return getattr(self.sampler, "_upstream", None) or getattr(self.executor, "upstream", None)

    def settings(self) -> dict[str, Any]:
        """Raises InputError if the policy or the probe was fitted with others.

        Every call checks them, since a user may train the model between two calls.
        """
        is_relied_on = bool(self.policy or self.probe)
        settings = self.executor.describe(is_relied_on=is_relied_on) | self.own_settings()
        if self.probe:
            self.probe.check(settings)
        return self.checked(settings | {"probe": self.probe and self.probe.digest})

    def checked(self, settings: dict[str, Any]) -> dict[str, Any]:
        if self.policy:
            check_settings(self.policy, settings)
        return settings

    def run(self, jobs: Iterable[Job[_T]], **pacing: Any) -> Iterator[_T]:
        yield from self.executor.run(jobs, **pacing)
        self.forced.warn_if_most()

    def one(self, item: Item, options: Mapping[str, Any]) -> Estimate:
        (estimate,) = self.run([Call(self, options).job(item)])
        return estimate

    async def awaited(self, item: Item, options: Mapping[str, Any]) -> Estimate:
        """It joins the batch of the other awaited calls, and leaves that if it is cancelled."""

        def job() -> Job[Estimate]:  # which checks the options, and so the model, in its own thread
            return (yield from Call(self, options).job(item))

        return await asyncio.wrap_future(self.background.submit(job()))

    def many(
        self,
        given: Iterable[Any],
        second: str | None,
        options: Mapping[str, Any],
        shared: Item | None = None,
        progress: bool = False,
    ) -> Iterator[Estimate]:
        """Each of the `given` is as for `items.item_of`. A bad one gives an error result."""
        call, common = Call(self, options), shared or Item()
        # A bad option or schema is refused at once.
        example: dict[str, Any] = {second: []} if second else {}
        call.check(replace(common, **example), is_example=True)

        def job(one: Any) -> Job[Estimate]:
            return (yield from call.job(items.item_of(one, second, common)))

        results = self.run(call.or_failure(job(one)) for one in items.each(given))
        total = len(given) if isinstance(given, Sized) else None
        return tracked(results, total) if progress else results
