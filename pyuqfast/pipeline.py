"""The method on an executor. `Scorer`, `Ensemble`, batch runs and the server all go through it."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from pyuqfast import _checks
from pyuqfast.answers.extract import Extractor
from pyuqfast.estimate import Estimate
from pyuqfast.executors.base import Executor, Pacing
from pyuqfast.measures import catalog
from pyuqfast.method.forced import ForcedPaths
from pyuqfast.method.jobs import Method
from pyuqfast.method.render import Briefed, Prompt
from pyuqfast.method.vote import Spelling
from pyuqfast.policy.policy import Policy, check_settings, measures_needed
from pyuqfast.requests import Job
from pyuqfast.sampling import Sampling

_T = TypeVar("_T")


@dataclass(frozen=True)
class Plan:
    """What the prompts of one call have in common. No plan exists that its policy refuses."""

    settings: dict[str, Any]
    measures: tuple[str, ...]
    policy: Policy | None

    def __post_init__(self) -> None:
        if self.policy:
            check_settings(self.policy, self.settings)

    def measuring(self, measures: Sequence[str]) -> "Plan":
        needed = measures_needed(self.policy) if self.policy else ()
        return replace(self, measures=tuple(dict.fromkeys(catalog.checked(measures) + needed)))

    def with_settings(self, **more: Any) -> "Plan":
        return replace(self, settings=self.settings | more)


@dataclass(frozen=True)
class Pipeline:
    """`options` are the settings that do not come from the model or from a call."""

    method: Method
    executor: Executor
    options: dict[str, Any]
    policy: Policy | None = None
    sampler_name: str | None = None
    forced: ForcedPaths = field(default_factory=ForcedPaths)

    @property
    def extractor(self) -> Extractor:
        return self.method.members[0].extractor

    def plan(self, measures: Sequence[str] = ()) -> Plan:
        return Plan(self.executor.describe() | self.options, (), self.policy).measuring(measures)

    def plan_to_ask(self, plan: Plan, sampling: Sampling) -> Plan:
        mode = "ensemble" if self.method.is_ensemble else "ask"
        unseeded = {name: value for name, value in vars(sampling).items() if name != "seed"}
        return plan.with_settings(mode=mode, sampler=self.sampler_name, **unseeded)

    def ask(self, prompt: Prompt | Briefed, sampling: Sampling, plan: Plan) -> Job[Estimate]:
        """`plan` is from `plan_to_ask`."""
        groups = yield from self.method.sample(prompt, sampling, plan.measures)
        rendered = groups[0].reader.prompt
        plan = plan.with_settings(prompt=rendered.form)
        estimate = yield from self.method.estimate(groups, plan.measures)
        self.forced.add(estimate, instructed=rendered.instructed)
        return _decided(estimate, plan)

    def score(
        self, prompt: Prompt | Briefed, texts: Iterable[str], plan: Plan, answer: object = None
    ) -> Job[Estimate]:
        named = None if answer is None else Spelling.named(answer, self.extractor)
        group = self.method.read(prompt, texts)
        mode = "score a named answer" if named else "score"
        plan = plan.with_settings(
            mode=mode, n_paths=len(group.paths), prompt=group.reader.prompt.form
        )
        return _decided((yield from self.method.estimate([group], plan.measures, named)), plan)

    def forgiving(self, job: Job[Estimate], place: str = "") -> Job[Estimate]:
        """A fault of this one item becomes its result, so that the rest of the batch goes on."""
        try:
            return (yield from job)
        except (MemoryError, TypeError, ValueError) as error:
            reason = f"{place}: {error}" if place else str(error)
            return Estimate(status="error", error=reason, abstain=True if self.policy else None)

    def run(self, jobs: Iterable[Job[_T]], pacing: Pacing | None = None) -> Iterator[_T]:
        yield from self.executor.run(jobs, pacing)
        self.forced.warn_if_most()

    def one(self, job: Job[Estimate]) -> Estimate:
        (estimate,) = self.run([job])
        return estimate

    def many(self, jobs: Iterable[Job[Estimate]]) -> Iterator[Estimate]:
        return self.run(map(self.forgiving, jobs))

    def ask_one(self, prompt: Prompt, sampling: Sampling, measures: Sequence[str]) -> Estimate:
        return self.one(self.ask(prompt, sampling, self.plan_to_ask(self.plan(measures), sampling)))

    def ask_many(
        self, prompts: Iterable[Prompt], sampling: Sampling, measures: Sequence[str]
    ) -> Iterator[Estimate]:
        plan = self.plan_to_ask(self.plan(measures), sampling)
        return self.many(self.ask(prompt, sampling, plan) for prompt in _checks.items(prompts))


def _decided(estimate: Estimate, plan: Plan) -> Estimate:
    return replace(plan.policy.apply(estimate) if plan.policy else estimate, settings=plan.settings)
