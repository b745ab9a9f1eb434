"""Turns the entries of a run into result lines. Sampled and given paths share one batch."""

from dataclasses import replace
from functools import partial
from typing import Any

from pyuqfast.engine.requests import Job
from pyuqfast.errors import SamplerError, fails_every_record
from pyuqfast.estimate import Estimate, Origin
from pyuqfast.method.batched_jobs import in_a_thread
from pyuqfast.pipeline.fallback import Receipt
from pyuqfast.pipeline.pipeline import Pipeline
from pyuqfast.prompts.prompter import last_message
from pyuqfast.records.entries import Entry
from pyuqfast.records.results import Result
from pyuqfast.records.sheets.cells import shortened


def line_of(
    pipeline: Pipeline, entry: Entry, receipt: Receipt | None = None
) -> Job[dict[str, Any]]:
    """Make an entry's result line. A bad entry gives a line that says so."""
    if record := entry.record:
        # Options or a policy that suit no such request stop the run.
        pipeline.check_kind(type(record), record.mode, record.parts)
    try:
        result = yield from graded_result(pipeline, entry, receipt)
    except Exception as error:
        if fails_every_record(error):
            raise SamplerError(f"{entry.place}: {error}") from None
        is_correct = None if entry.truth is None else False
        result = _result(entry, pipeline.failure(error, entry.place), is_correct, None, entry.gold)

    # With these, a result can be exported and graded later.
    origin = result.estimate.origin or (record.origin if record else Origin())
    context = shortened(origin.context) if origin.context else None
    grading = record.grading(pipeline) if record else None
    return replace(result, context=context, images=origin.images, grading=grading).line()


def graded_result(pipeline: Pipeline, entry: Entry, receipt: Receipt | None = None) -> Job[Result]:
    """Estimate and grade an entry. Errors are left to the caller."""
    record = entry.checked_record()
    truth = entry.truth
    # Beside the user's own grade, a short gold answer may be anything.
    is_graded = truth is not None and (entry.own_grade is None or record.grades_parts(truth))
    if is_graded:
        record.check_truth(pipeline, truth)

    estimate = yield from pipeline.estimate(record, receipt)
    if not is_graded:
        return _result(entry, estimate, None, None, entry.gold)
    grade = partial(record.grade, pipeline, estimate, truth)
    if record.is_slow_to_grade(pipeline):
        return _result(entry, estimate, *(yield from in_a_thread(grade)))
    return _result(entry, estimate, *grade())


def _result(
    entry: Entry, estimate: Estimate, is_correct: bool | None, grades: Any, gold: Any
) -> Result:
    if entry.own_grade is not None:
        is_correct = entry.own_grade
    origin = estimate.origin or (entry.record.origin if entry.record else Origin())
    question = origin.question or last_message(entry.prompt)
    question = question and shortened(question)
    return Result(entry.id, gold, is_correct, estimate, question, entry.kept, grades)
