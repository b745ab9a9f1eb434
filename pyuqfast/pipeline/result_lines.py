"""Turns records into result lines. Sampled and given paths share one batch."""

from typing import Any

from pyuqfast.engine.requests import Job
from pyuqfast.estimate import Estimate
from pyuqfast.kinds.base import Request
from pyuqfast.method.batched_jobs import in_a_thread
from pyuqfast.pipeline.call import Call
from pyuqfast.prompts.prompter import last_message
from pyuqfast.records.results import Result
from pyuqfast.records.rows import Record
from pyuqfast.registry import request_for

_QUESTION_CHARACTERS = 1000  # of a longer one, a result keeps the start and the end


def line_of(call: Call, record: Record) -> Job[dict[str, Any]]:
    """A bad record gives a line that says so."""
    try:
        request = request_for(record)
    except Exception as error:
        return (yield from graded(call, record, None, call.failure(error, record.place)))
    call.settings_of_kind(request)  # a policy for other settings stops the run
    estimate = yield from call.or_failure(estimate_of(call, record, request), record.place)
    try:
        return (yield from graded(call, record, request, estimate))
    except Exception as error:
        return (yield from graded(call, record, None, call.failure(error, record.place)))


def estimate_of(call: Call, record: Record, request: Request) -> Job[Estimate]:
    if _is_graded(record):  # a bad gold answer shows before the work is done
        request.check_truth(call.setup, record.truth)
    return (yield from call.job(request))


def _is_graded(record: Record) -> bool:
    """With the user's own grade, a short gold answer may be anything."""
    is_short = not (
        record.sentences or record.schema or record.questions or isinstance(record.gold, dict)
    )
    return record.truth is not None and not (is_short and record.correct is not None)


def graded(
    call: Call, record: Record, request: Request | None, estimate: Estimate
) -> Job[dict[str, Any]]:
    correct, grades, half = None if record.truth is None else False, None, _QUESTION_CHARACTERS // 2
    gold = record.gold
    if request and estimate.status != "error" and _is_graded(record):

        def grade() -> Any:
            return request.grade(call.setup, estimate, record.truth)

        is_slow = call.pipeline.extractor.answer_type == "math"
        correct, grades = (yield from in_a_thread(grade)) if is_slow else grade()
        gold = None if record.sentences else request.stored_truth(gold)
    correct = correct if record.correct is None else record.correct
    question = None if correct is None else last_message(record.prompt)
    if question and len(question) > 2 * half:
        question = f"{question[:half]} [...] {question[-half:]}"
    return Result(record.id, gold, correct, estimate, question, record.kept, grades).line()
