"""Turns records into result lines, sampled and given paths in one batch."""

import functools
from collections.abc import Iterable, Iterator
from typing import Any

from pyuqfast.answers.extract import Extractor
from pyuqfast.answers.grading import Gold
from pyuqfast.errors import checking
from pyuqfast.estimate import Estimate
from pyuqfast.executors.base import Pacing, RunningJob
from pyuqfast.logs import LogScorer
from pyuqfast.method.render import Briefed
from pyuqfast.pipeline import Pipeline, Plan, forgiven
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
        return self._pipeline.plan_to_score(self.plan, self._sampling.weighted)

    def lines(self, records: Iterable[Record], pacing: Pacing | None = None) -> Iterator[Any]:
        """A bad record gives a line that says so."""
        return self._pipeline.run(map(self.job, records), pacing)

    def job(self, record: Record, *, forgiving: bool = True) -> Job[dict[str, Any]]:
        # A policy for other settings is no fault of one record, so this is outside the catch.
        plan = None
        if not record.fault:
            plan = self._plan_to_ask if record.paths is None else self._plan_to_score
        job, pipeline = self._estimate(record, plan), self._pipeline
        estimate = yield from (forgiven(job, pipeline.policy, record.place) if forgiving else job)
        return _line(record, estimate, pipeline.extractor)

    def _estimate(self, record: Record, plan: Plan | None) -> Job[Estimate]:
        _check(record, self._pipeline.extractor)
        assert plan
        prompt = Briefed(record.prompt, record.context, record.system)
        if record.paths is None:
            return (yield from self._pipeline.ask(prompt, self._sampling, plan))
        return (yield from self._pipeline.score(prompt, record.paths, plan))


class LogProcessor:
    """For records that bring their replies, where there is no model."""

    def __init__(self, scorer: LogScorer) -> None:
        self._scorer, self.plan = scorer, scorer.plan

    def lines(self, records: Iterable[Record], pacing: Pacing | None = None) -> Iterator[Any]:
        for record in records:
            job = RunningJob(forgiven(self._estimate(record), self.plan.policy, record.place))
            yield _line(record, job.result(), self._scorer.extractor)

    def _estimate(self, record: Record) -> Job[Estimate]:
        yield from ()
        _check(record, self._scorer.extractor)
        return self._scorer.estimate(record.paths, record.model, _question_of(record.prompt) or "")


def _check(record: Record, extractor: Extractor) -> None:
    if record.fault:
        raise ValueError(record.fault)
    if record.correct is None and record.gold is not None:
        with checking("gold"):  # a bad one shows before the work is done
            Gold(record.gold, extractor)


def _line(record: Record, estimate: Estimate, extractor: Extractor) -> dict[str, Any]:
    correct = record.correct
    if correct is None and record.gold is not None:
        correct = estimate.status == "ok" and Gold(record.gold, extractor).accepts(estimate)
    question = None if correct is None else _question_of(record.prompt)
    return Result(record.id, record.gold, correct, estimate, question, record.kept).line()


def _question_of(prompt: Any) -> str | None:
    if isinstance(prompt, list) and prompt and isinstance(prompt[-1], dict):
        prompt = prompt[-1].get("content")
    if not isinstance(prompt, str):
        return None
    half = _QUESTION_CHARACTERS // 2
    return prompt if len(prompt) <= 2 * half else f"{prompt[:half]} [...] {prompt[-half:]}"
