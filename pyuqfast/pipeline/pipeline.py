"""The method on an executor. The classes of the API, batch runs and the server all use this."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from pyuqfast.calibration.policy import Policy, check_settings
from pyuqfast.calibration.probing.fitted import Fitted
from pyuqfast.engine.background import Background
from pyuqfast.engine.loop import Executor
from pyuqfast.engine.requests import Job
from pyuqfast.kinds.answer.extract import Extractor
from pyuqfast.kinds.answer.forced_answers import ForcedPaths
from pyuqfast.kinds.sentences.checker import Checker
from pyuqfast.method.steps import Method
from pyuqfast.records import migration
from pyuqfast.settings import Settings

_T = TypeVar("_T")


@dataclass(frozen=True)
class Pipeline:
    method: Method
    executor: Executor
    extractor: Extractor
    fixed_settings: Callable[[], dict[str, Any]]  # those of the scorer's options and its tokenizer
    policy: Policy | None = None
    probe: Fitted | None = None
    unavailable: Mapping[str, str] = field(default_factory=dict)  # measures, and why
    checker: Checker | None = None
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

    def settings(self, stored: Mapping[str, Any] | None = None) -> Settings:
        """Raises InputError if the policy or the probe was fitted with others.

        Every call checks them, since a user may train the model between two calls. `stored` are
        further settings that they will be compared with.
        """
        fitted = [one.settings for one in (self.policy, self.probe) if one]
        settings = Settings(self.executor.describe(is_relied_on=bool(fitted)))
        if any(map(migration.needs_sample, [*fitted, stored or {}])):
            settings |= self.executor.describe_by_sample()
        settings |= self.fixed_settings() | {"probe": self.probe and self.probe.digest}
        self.check(settings)
        return settings

    def check(self, settings: Settings, ignoring: Collection[str] = ()) -> None:
        if self.probe:
            self.probe.check(settings, ignoring)
        if self.policy:
            check_settings(self.policy, settings, ignoring)

    def run(self, jobs: Iterable[Job[_T]], **pacing: Any) -> Iterator[_T]:
        yield from self.executor.run(jobs, **pacing)
        self.forced.warn_if_most()
