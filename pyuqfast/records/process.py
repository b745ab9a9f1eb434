"""Turns records into result lines, sampled and given paths in one batch."""

import functools
from collections.abc import Iterable, Iterator
from typing import Any

from pyuqfast.answers.grading import Gold
from pyuqfast.errors import checking
from pyuqfast.estimate import Estimate
from pyuqfast.executors.base import Pacing
from pyuqfast.method.render import Briefed
from pyuqfast.pipeline import Pipeline, Plan
from pyuqfast.records.record import Record
from pyuqfast.records.results import Result
from pyuqfast.requests import Job
from pyuqfast.sampling import Sampling

_QUESTION_CHARACTERS = 1000  # of a longer one, a result keeps the start and the end


class Processor:
    def __init__(self, pipeline: Pipeline, plan: Plan, sampling: Sampling) -> None:
        self._pipeline, self.plan, self._sampling = pipeline, plan, sampling

    # A policy suits only one of these two, so each is made when a record first needs it.
    @functools.cached_property
    def _plan_to_ask(self) -> Plan:
        return self._pipeline.plan_to_ask(self.plan, self._sampling)

    @functools.cached_property
    def _plan_to_score(self) -> Plan:
        return self.plan.with_settings(mode="score")

    def lines(self, records: Iterable[Record], pacing: Pacing | None = None) -> Iterator[Any]:
        """A bad record gives a line that says so."""
        return self._pipeline.run(map(self.job, records), pacing)

    def job(self, record: Record, *, forgiving: bool = True) -> Job[dict[str, Any]]:
        # A policy for other settings is no fault of one record, so this is outside the catch.
        plan = None
        if not record.fault:
            plan = self._plan_to_ask if record.paths is None else self._plan_to_score
        job = self._estimate(record, plan)
        estimate = yield from (self._pipeline.forgiving(job, record.place) if forgiving else job)
        correct, question = record.correct, None
        if correct is None and record.gold is not None:
            correct = estimate.status == "ok" and self._gold(record).accepts(estimate)
        if correct is not None:
            question = _question_of(record.prompt)
        return Result(record.id, record.gold, correct, estimate, question, record.kept).line()

    def _estimate(self, record: Record, plan: Plan | None) -> Job[Estimate]:
        if plan is None:
            raise ValueError(record.fault)
        if record.correct is None and record.gold is not None:
            self._gold(record)  # a bad one shows before the work is done
        prompt = Briefed(record.prompt, record.context, record.system)
        if record.paths is None:
            return (yield from self._pipeline.ask(prompt, self._sampling, plan))
        return (yield from self._pipeline.score(prompt, record.paths, plan))

    @checking("gold")
    def _gold(self, record: Record) -> Gold:
        return Gold(record.gold, self._pipeline.extractor)


def _question_of(prompt: Any) -> str | None:
    if isinstance(prompt, list) and prompt and isinstance(prompt[-1], dict):
        prompt = prompt[-1].get("content")
    if not isinstance(prompt, str):
        return None
    half = _QUESTION_CHARACTERS // 2
    return prompt if len(prompt) <= 2 * half else f"{prompt[:half]} [...] {prompt[-half:]}"
