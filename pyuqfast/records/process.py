"""Turns records into result lines, sampled and given paths in one batch."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from pyuqfast.answers.extract import gold_answer
from pyuqfast.engine.tasks import Job, caught
from pyuqfast.records.record import Record
from pyuqfast.records.results import Result
from pyuqfast.sampling import Sampling
from pyuqfast.scorer import Plan, Scorer


def process(
    scorer: Scorer,
    records: Iterable[Record],
    sampling: Sampling,
    measures: Sequence[str],
    **pacing: Any,
) -> Iterator[dict[str, Any]]:
    """A bad record gives a line that says so. `pacing` is for the scheduler."""
    plan = scorer._plan(measures)

    def forgiving(record: Record) -> Job[dict[str, Any]]:
        if not record.fault:  # a policy for other settings is no fault of one record
            how = scorer._how_sampled(sampling) if record.paths is None else {"mode": "score"}
            scorer._settings(plan, how)
        outcome = yield from caught(result(scorer, record, sampling, plan))
        if not isinstance(outcome, Exception):
            return outcome
        failure = scorer._failure(f"{record.place}: {outcome}")
        return Result(record.id, record.gold, False, failure).line()

    return scorer._engine._run(map(forgiving, records), **pacing)


def result(scorer: Scorer, record: Record, sampling: Sampling, plan: Plan) -> Job[dict[str, Any]]:
    if record.fault:
        raise ValueError(record.fault)
    right, answer_type = None, scorer._extractor.answer_type
    if record.gold is not None and (right := gold_answer(record.gold, answer_type)) is None:
        raise ValueError(f"The gold answer is not of the type {answer_type!r}.")
    if record.paths is None:
        estimate = yield from scorer._ask(record.prompt, sampling, plan)
    else:
        estimate = yield from scorer._score(record.prompt, record.paths, None, plan)
    return Result(record.id, record.gold, estimate.answer == right, estimate).line()
