"""Turns records into result lines, sampled and given paths in one batch."""

import functools
from collections.abc import Iterable, Iterator
from typing import Any

from pyuqfast.answers.extract import gold_answer
from pyuqfast.errors import checking
from pyuqfast.estimate import Estimate
from pyuqfast.executors.base import Pacing
from pyuqfast.pipeline import Pipeline, Plan
from pyuqfast.records.record import Record
from pyuqfast.records.results import Result
from pyuqfast.requests import Job
from pyuqfast.sampling import Sampling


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
        return self._pipeline.executor.run(map(self.job, records), pacing)

    def job(self, record: Record, *, forgiving: bool = True) -> Job[dict[str, Any]]:
        # A policy for other settings is no fault of one record, so this is outside the catch.
        plan = None
        if not record.fault:
            plan = self._plan_to_ask if record.paths is None else self._plan_to_score
        job = self._estimate(record, plan)
        estimate = yield from (self._pipeline.forgiving(job, record.place) if forgiving else job)
        correct = estimate.status == "ok" and estimate.answer == self._gold(record)
        return Result(record.id, record.gold, correct, estimate).line()

    def _estimate(self, record: Record, plan: Plan | None) -> Job[Estimate]:
        if plan is None:
            raise ValueError(record.fault)
        self._gold(record)  # a bad one shows before the work is done
        if record.paths is None:
            return (yield from self._pipeline.ask(record.prompt, self._sampling, plan))
        return (yield from self._pipeline.score(record.prompt, record.paths, plan))

    def _gold(self, record: Record) -> str | None:
        answer_type, right = self._pipeline.answer_type, None
        with checking("gold"):
            if record.gold is not None and (right := gold_answer(record.gold, answer_type)) is None:
                raise ValueError(f"The gold answer is not of the type {answer_type!r}.")
        return right
