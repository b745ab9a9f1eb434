"""Turns the entries of a run into result lines. Sampled and given paths share one batch."""

from functools import partial
from typing import Any

from pyuqfast.engine.requests import Job
from pyuqfast.errors import SamplerError, fails_every_record
from pyuqfast.estimate import Estimate
from pyuqfast.method.batched_jobs import in_a_thread
from pyuqfast.pipeline.pipeline import Pipeline
from pyuqfast.prompts.prompter import last_message
from pyuqfast.records.entries import Entry
from pyuqfast.records.results import Result

_QUESTION_REACH = 500  # characters at each end of a long question that a result keeps


def line_of(pipeline: Pipeline, entry: Entry) -> Job[dict[str, Any]]:
    """Make an entry's result line. A bad entry gives a line that says so."""
    if record := entry.record:
        # Options or a policy that suit no such request stop the run.
        pipeline.check_kind(type(record), record.mode, record.parts)
    try:
        return (yield from graded_line(pipeline, entry))
    except Exception as error:
        if fails_every_record(error):
            raise SamplerError(f"{entry.place}: {error}") from None
        is_correct = None if entry.truth is None else False
        return _line(entry, pipeline.failure(error, entry.place), is_correct, None, entry.gold)


def graded_line(pipeline: Pipeline, entry: Entry) -> Job[dict[str, Any]]:
    """Estimate and grade an entry, and return its line. Errors are left to the caller."""
    record = entry.checked_record()
    truth = entry.truth
    # Beside the user's own grade, a short gold answer may be anything.
    is_graded = truth is not None and (entry.own_grade is None or record.grades_parts(truth))
    if is_graded:
        record.check_truth(pipeline, truth)

    estimate = yield from pipeline.estimate(record)
    if not is_graded:
        return _line(entry, estimate, None, None, entry.gold)
    grade = partial(record.grade, pipeline, estimate, truth)
    if record.is_slow_to_grade(pipeline):
        return _line(entry, estimate, *(yield from in_a_thread(grade)))
    return _line(entry, estimate, *grade())


def _line(
    entry: Entry, estimate: Estimate, is_correct: bool | None, grades: Any, gold: Any
) -> dict[str, Any]:
    if entry.own_grade is not None:
        is_correct = entry.own_grade
    question = None if is_correct is None else last_message(entry.prompt)
    if question and len(question) > 2 * _QUESTION_REACH:
        question = f"{question[:_QUESTION_REACH]} [...] {question[-_QUESTION_REACH:]}"
    return Result(entry.id, gold, is_correct, estimate, question, entry.kept, grades).line()
