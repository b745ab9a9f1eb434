"""The kinds of request. Each says what shapes its result, how it runs, and how it is graded."""

from pyuqfast.errors import InputError, InputTypeError, checking
from pyuqfast.kinds.answer.record import AnswerRequest
from pyuqfast.kinds.base import Request, question_of, reply_of
from pyuqfast.kinds.decisions.record import DecisionsRequest
from pyuqfast.kinds.fields.record import FieldsRequest
from pyuqfast.kinds.fields.schema import ANY_CALL, Schema
from pyuqfast.kinds.sentences.record import SentencesRequest
from pyuqfast.method.read import checked_paths
from pyuqfast.records.rows import Record


def request_for(record: Record) -> Request:
    """The one place that looks at which fields a record has. Raises InputError for a bad one."""
    if record.fault:
        raise InputError(record.fault, record.faulty_field)
    if record.questions is not None:
        return DecisionsRequest.of(record)
    reply = None if record.reply is None else reply_of(record)
    if record.sentences and reply:
        return SentencesRequest.of(question_of(record), record.context, reply)
    with checking("paths"):
        paths = None if record.paths is None else checked_paths(record.paths)
    has_calls = any(one.calls for one in paths or filter(None, [reply]))
    if not (schema := _schema_of(record) or (ANY_CALL if has_calls else None)):
        return AnswerRequest(question_of(record), paths, reply, record.model, answer=record.answer)
    if record.answer is not None:
        raise InputError("A schema does not work with answer: leave one out.", "schema")
    return FieldsRequest(question_of(record)._replace(schema=schema), paths, reply, record.model)


def _schema_of(record: Record) -> Schema | None:
    if not record.tools:
        return None if record.schema is None else Schema.of(record.schema)
    if record.schema is not None:
        raise InputError("Give a schema or tools, and not both.", "schema")
    if not isinstance(record.tools, (list, tuple)):
        raise InputTypeError("tools must be a list, in OpenAI's format.", "tools")
    return Schema.of_tools(record.tools, None, is_optional=record.paths is not None)
