"""A request to OpenAI's chat completions, and what it asks of the method."""

from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from pyuqfast.errors import InputError, checking
from pyuqfast.kinds.answer import AnswerRecord
from pyuqfast.kinds.base import question_in
from pyuqfast.kinds.fields import FieldsRecord, Schema
from pyuqfast.options import Sampling
from pyuqfast.records.completions import text_of
from pyuqfast.records.image_parts import taken_from, without_marks
from pyuqfast.records.images import Image, Sources
from pyuqfast.records.inputs import Inputs
from pyuqfast.serving import bodies
from pyuqfast.serving.bodies import RefusalError

# These change nothing at these values, and are refused at any other.
_NEUTRAL: dict[str, list[Any]] = {
    "logit_bias": [{}],
    "modalities": [["text"]],
    "verbosity": ["medium"],
    "min_p": [0],
    "typical_p": [1],
    "min_tokens": [0],
    "best_of": [1],
    "stop_token_ids": [[]],
    "bad_words": [[]],
    "skip_special_tokens": [True],
    "add_generation_prompt": [True],
    **{name: [1] for name in ("repetition_penalty", "repeat_penalty", "length_penalty")},
    **{name: [False] for name in ("echo", "ignore_eos", "use_beam_search")},
    **{name: [False] for name in ("include_stop_str_in_output", "continue_final_message")},
}
_HARMLESS = {"user", "safety_identifier", "metadata", "store", "service_tier", "prediction"}
_HARMLESS |= {"prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "cache_prompt"}
# Under --check, these shape the check. Every other option shapes the reply alone.
OF_THE_CHECK = "n_paths", "early_stop", "weighted", "measures"
_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_ERROR_CODES = {401: "invalid_api_key", 404: "model_not_found", 429: "rate_limit_exceeded"}


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class Chat(bodies.Common):
    """OpenAI's chat request, with the options of /v1/ask. Other parameters must be at default."""

    model_config = ConfigDict(title="ChatCompletionRequest")

    messages: Annotated[list[dict[str, Any]], Field(min_length=1)]
    context: str | list[str] | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    n: Annotated[int, Field(ge=1, le=128)] = 1
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=20)] = 0
    response_format: dict[str, Any] | None = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: Literal["none", "auto", "required"] | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Annotated[str, Field(pattern="^[a-z]{1,16}$")] | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None

    def record(self, *, with_context: bool = True) -> AnswerRecord | FieldsRecord:
        """Make the request as it is, with no instruction of ours. Raises InputError."""
        context = self.context if with_context else None
        question = question_in(Inputs({"prompt": self.messages, "context": context}))
        question = question._replace(reasoning_effort=self.reasoning_effort)
        calls = self._of_tools()
        form = self._of_format()
        schema = replace(calls, otherwise=form) if calls and calls.is_optional else calls or form
        if schema:
            return FieldsRecord(question, schema=schema, has_own_format=True)
        return AnswerRecord(question, has_own_format=True)

    def images(self) -> tuple[Image, ...]:
        return taken_from(self.messages, [], Sources())[1]

    @checking("prompt")
    def requests(self) -> str:
        """Return all that the application and the user have written."""
        messages, _ = taken_from(self.messages, [], Sources())
        asking = (m for m in messages if m.get("role") in ("system", "developer", "user"))
        return without_marks("\n".join(text_of(message.get("content")) for message in asking))

    @checking("tools")
    def _of_tools(self) -> Schema | None:
        choice = self.tool_choice
        if not self.tools and choice not in ("none", "auto"):
            raise InputError("tool_choice asks for a call, and there are no tools.")
        if not self.tools or choice == "none":
            return None
        name = None
        if isinstance(choice, dict):
            function = choice.get("function")
            name = function.get("name") if isinstance(function, dict) else None
            if not isinstance(name, str):
                raise InputError("tool_choice must be none, auto, required, or name a function.")
        return Schema.of_tools(self.tools, name, is_optional=choice == "auto")

    @checking("schema")
    def _of_format(self) -> Schema | None:
        given = self.response_format or {"type": "text"}
        if (kind := given.get("type")) == "json_schema" and isinstance(given.get(kind), dict):
            return Schema.of(given[kind].get("schema") or {})
        if kind not in ("text", "json_object"):
            raise InputError("Its type must be text, json_object, or json_schema with a schema.")
        return None if kind == "text" else Schema.of(given.get("schema") or {"type": "object"})


def parse(values: dict[str, Any], *, is_relayed: bool = False) -> Chat:
    """Read a request, and give its options our names in `values`.

    If it is relayed, the other server judges the parameters that we do not know.
    """
    known = {*Chat.model_fields, *_HARMLESS, *Sampling.names()}
    unknown = [] if is_relayed else sorted(values.keys() - known)
    for name in unknown:
        if values[name] not in _NEUTRAL.get(name, ()):
            raise RefusalError(400, "It is not supported: leave it out.", name[:100])
    chat = bodies.validated(values, Chat)
    limits = {chat.max_tokens, chat.max_completion_tokens} - {None}
    if len(limits) > 1 and not is_relayed:
        raise RefusalError(400, "It differs from another limit: give one.", "max_tokens")
    if chat.top_logprobs and not chat.logprobs:
        raise RefusalError(400, "It needs `logprobs` to be true.", "top_logprobs")
    if limits:
        values["max_new_tokens"] = limits.pop()
    if "stop" in values:
        stop = values["stop"] or None
        values["stop"] = [stop] if isinstance(stop, str) else stop
    if values.get("top_k") in (-1, 0):  # how other servers say "all"
        values["top_k"] = None
    return chat


def error(refusal: RefusalError) -> tuple[int, dict[str, Any]]:
    status = 400 if refusal.status == 422 else refusal.status
    kind = _ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    fields = {"message": refusal.detail, "type": kind, "param": refusal.field}
    return status, {"error": fields | {"code": _ERROR_CODES.get(status)} | refusal.passed_on}
