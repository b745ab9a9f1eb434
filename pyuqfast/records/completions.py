"""Replies as APIs give them: OpenAI's, Anthropic's, Gemini's, Cohere's and Ollama's."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from pydantic import BaseModel
from pydantic.alias_generators import to_camel

from pyuqfast import _checks
from pyuqfast.errors import InputError, InputTypeError
from pyuqfast.parsing.json_tree import dumps

_FINISHED = {None, "stop", "eos", "eos_token", "stop_sequence", "end_turn", "tool_calls"}
_FINISHED |= {"complete", "completed", "finished", "tool_call", "tool_use", "function_call"}
_BROKEN_OFF = ("abort", "error")
# Why a reply ended, as each API names it. In vLLM, `stop_reason` is the text that it stopped at.
REASON_FIELDS = "finish_reason", "finishReason", "stop_reason", "done_reason", "status"
_STOP_TEXT_FIELDS = "stop_reason", "matched_stop", "stop_sequence"
_ARGUMENT_FIELDS = ("arguments", "args", "input")
_CALL_TYPES = ("function_call", "tool_use")
_CLOSES_AN_ANSWER = re.compile(r"""</\w+>|["\]}]+""")


class Completion(NamedTuple):
    text: str
    finish_reason: str | None = None
    logprobs: Any = None  # the choice's own object, if it has one
    calls: str = ""  # of tools: a JSON object with `name` and `arguments` on each line

    @property
    def with_calls(self) -> str:
        return f"{self.text}\n{self.calls}".lstrip("\n") if self.calls else self.text

    @property
    def cut_off(self) -> bool:
        return self.finish_reason not in _FINISHED

    @property
    def broke_off(self) -> bool:
        """Whether it ended through the server's fault, and not by a limit or a filter."""
        return self.finish_reason in _BROKEN_OFF


def text_of(content: Any) -> str:
    """Return the text of a message's content, which may be a list of parts."""
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list):
        raise InputTypeError(f"A message's content must be text, not {type(content).__name__}.")
    return "".join(map(_part, content))


def _part(part: Any) -> str:
    if isinstance(part, str):
        return part
    kind = part.get("type", "text") if isinstance(part, Mapping) else type(part).__name__
    if kind == "thinking":
        return _thought(text_of(part.get("thinking")))
    if kind == "redacted_thinking":
        return ""
    if kind == "text" and part.get("thought"):  # Gemini's
        return _thought(text_of(part.get("text")))
    if kind not in ("text", "input_text", "output_text") or not isinstance(part.get("text"), str):
        raise InputError(f"A message has a part of the type {kind!r:.40}, and only text is read.")
    return part["text"]


def _thought(text: str) -> str:
    return f"<think>\n{text}\n</think>\n\n" if text else ""


def is_choice(value: Any) -> bool:
    return isinstance(value, Mapping) and (
        isinstance(value.get("message"), Mapping)
        or ("text" in value and not value.keys().isdisjoint(("finish_reason", "logprobs", "index")))
    )


def _said(parts: Any) -> str:
    """Return a reply's text, without its tool calls and refusals."""
    if not isinstance(parts, list):
        return text_of(parts)
    is_text = (not isinstance(p, Mapping) or p.get("text") or p.get("thinking") for p in parts)
    return text_of([part for part, wanted in zip(parts, is_text, strict=True) if wanted])


def _content(choice: Mapping[str, Any]) -> tuple[str, Any]:
    """Return a choice's text, and its log-probabilities in OpenAI's format."""
    logprobs = choice.get("logprobs")
    content = choice.get("content")
    if isinstance(logprobs, list) and all(isinstance(place, Mapping) for place in logprobs):
        # Ollama lists them as OpenAI does. Cohere's are of runs of tokens, and of no use here.
        logprobs = {"content": logprobs} if all("token" in place for place in logprobs) else None
    if isinstance(message := choice.get("message"), Mapping):
        # Some servers hand over the thinking apart from the reply.
        thought = message.get("reasoning_content") or message.get("reasoning")
        text = _thought(text_of(thought or message.get("thinking"))) + _said(message.get("content"))
        return text, logprobs
    if isinstance(output := choice.get("output"), list):  # the Responses API
        messages = [item for item in output if item.get("type", "message") == "message"]
        messages = [item for item in messages if item.get("phase") != "commentary"] or messages
        parts = [part for item in messages for part in item.get("content") or ()]
        places = [place for part in parts for place in part.get("logprobs") or ()]
        return _said(parts), {"content": places} if places else None
    if isinstance(content, Mapping) or "finishReason" in choice:  # Gemini
        return _said((content or {}).get("parts")), _from_gemini(_field(choice, "logprobs_result"))
    for said in choice.get("text"), content, choice.get("response"):
        if isinstance(said, (str, list)):
            return _said(said), logprobs
    raise InputTypeError("A choice has neither a `message` nor a `text`.")


def _field(value: Any, name: str) -> Any:
    """Gemini's API names its fields in camel case, and its client in snake case."""
    return (value or {}).get(name) or (value or {}).get(to_camel(name))


def _from_gemini(result: Any) -> Any:
    def entry(one: Any) -> dict[str, Any]:  # its JSON leaves out values that are 0 or empty
        return {"token": one.get("token") or "", "logprob": _field(one, "log_probability") or 0.0}

    chosen = _field(result, "chosen_candidates") or ()
    tops = _field(result, "top_candidates") or ()
    lists = [[*map(entry, top.get("candidates") or ())] for top in tops] or [[]] * len(chosen)
    places = [entry(one) | {"top_logprobs": top} for one, top in zip(chosen, lists, strict=True)]
    return {"content": places} if places else None


def _calls(choice: Mapping[str, Any]) -> str:
    """Write each call as a line of JSON. Arguments that came as text keep their spelling."""
    content = choice.get("content")
    parts = content.get("parts") if isinstance(content, Mapping) else content
    message = choice.get("message") or {}
    listed = message.get("tool_calls") or choice.get("output") or parts
    if message.get("function_call"):
        listed = [message]
    if not isinstance(listed, list):
        return ""
    lines = []
    for part in listed:
        if not isinstance(part, Mapping):
            continue
        call = part.get("function") or _field(part, "function_call") or part
        arguments = next((call[name] for name in _ARGUMENT_FIELDS if name in call), None)
        if call.get("name") and (call is not part or part.get("type") in _CALL_TYPES):
            lines.append(f'{{"name": {json.dumps(call["name"])}, "arguments": {_json(arguments)}}}')
    return "\n".join(lines)


def _json(arguments: Any) -> str:
    """Text that is no JSON becomes a string, so that its call is still there, and not valid."""
    if not isinstance(arguments, str):
        return json.dumps(arguments or {})
    try:
        return "{}" if json.loads(arguments.strip() or "null") is None else arguments
    except (RecursionError, ValueError):
        return json.dumps(arguments)


def _choice(choice: Any) -> Completion:
    if isinstance(choice, str):
        return Completion(choice)
    if not isinstance(choice, Mapping):
        raise InputTypeError("A choice must be a string, or an object with `message` or `text`.")
    try:
        text, logprobs = _content(choice)
        calls = _calls(choice)
    except AttributeError:
        raise InputTypeError("A reply's parts must be objects.") from None
    reason = next((choice[name] for name in REASON_FIELDS if choice.get(name)), "")
    reason = str(getattr(reason, "value", reason)).strip().lower()  # some APIs say "STOP"
    # A server drops the text that it stopped at, and the answer may need it.
    stops = (choice.get(name) for name in _STOP_TEXT_FIELDS)
    stop = next((x for x in stops if isinstance(x, str) and _CLOSES_AN_ANSWER.fullmatch(x)), "")
    if logprobs and not isinstance(logprobs, Mapping):
        raise InputError("A choice's `logprobs` are not in OpenAI's format.")
    has_tokens = logprobs and (logprobs.get("content") or logprobs.get("tokens"))
    return Completion(text + stop, reason or None, logprobs if has_tokens else None, calls)


def _plain(value: Any) -> Any:
    """Turn a client's object into its JSON, in which Gemini's fields have other names."""
    if hasattr(value, "model_dump"):
        return value.model_dump(by_alias=True, warnings=False)
    return value


def is_response(value: Any) -> bool:
    """Whether it is a whole response that holds one reply, and has no list of choices."""
    return isinstance(value, Mapping) and (
        isinstance(value.get("output"), list)
        or (value.get("type") == "message" and "content" in value)
        or ("done" in value and "model" in value)
        or (isinstance(value.get("message"), Mapping) and "finish_reason" in value)
    )


def is_from_an_api(value: Mapping[str, Any]) -> bool:
    """Whether it is a response or a choice, and not an object that a model wrote."""
    choices = value.get("choices") or value.get("candidates")
    first = choices[0] if isinstance(choices, list) and choices else value
    first = first if isinstance(first, Mapping) else {}
    said = first.get("message") or first.get("content")
    is_message = isinstance(said, Mapping) and bool(said.keys() & {"role", "parts"})
    return is_message or is_response(value) or (is_choice(first) and "finish_reason" in first)


def holds_replies(value: Any) -> bool:
    """Whether a log's `response`, or the `result` in one of Anthropic's batches, has replies."""
    inner = {"choices", "body", "candidates"}
    is_result = isinstance(value, dict) and value.get("type") in ("succeeded", "errored")
    return isinstance(value, dict) and bool(value.keys() & inner or is_result or is_response(value))


def parse(reply: Any, *, may_be_values: bool = False) -> tuple[list[Completion], str | None]:
    """Read a response, or a list of responses, choices or strings. Also return the model's name.

    If they `may_be_values`, an object or a list that is from no API stands for its JSON.
    """
    reply = _plain(reply)
    models: list[str] = []
    if may_be_values and isinstance(reply, (list, tuple)):
        items = map(_plain, reply)
        reply = [json.dumps(one, ensure_ascii=False) if _is_a_value(one) else one for one in items]
    if isinstance(reply, (str, bytes)) or not isinstance(reply, (Mapping, Sequence)):
        raise InputTypeError(
            "Give a response, its list of choices or a list of strings, not "
            f"{type(reply).__name__}."
        )
    if isinstance(reply, Mapping):
        choices = _choices_of(reply, models, may_be_a_choice=False)
    else:
        choices = [
            c for one in reply for c in _choices_of(_plain(one), models, may_be_a_choice=True)
        ]
    # Replies of several models have no one name, so no policy takes them for one model's.
    return [_choice(_plain(choice)) for choice in choices], " and ".join(sorted({*models})) or None


def checked_paths(texts: Iterable[str | Completion]) -> list[Completion]:
    if isinstance(texts, (str, bytes, dict)) or not isinstance(texts, Iterable):
        raise InputTypeError(f"paths must be a list of strings, not {type(texts).__name__}.")
    paths = [text if isinstance(text, Completion) else Completion(text) for text in texts]
    if not paths:
        raise InputError("There are no paths: give at least one.")
    if len(paths) > _checks.MAX_PATHS:
        raise InputError(f"There are {len(paths):,} paths; the limit is {_checks.MAX_PATHS:,}.")
    for i, path in enumerate(paths):
        _checks.text(f"Path {i}", path.text)
    return paths


def one_reply(reply: Any, *, may_be_an_object: bool) -> Completion:
    """Read a reply that is to be checked: text, a number, an object, or an API's response."""
    if isinstance(reply, BaseModel):
        reply = reply.model_dump(mode="json", by_alias=True)
    if isinstance(reply, Mapping) and reply.get("role") == "assistant" and "type" not in reply:
        reply = {"message": reply}
    if isinstance(reply, Mapping) and is_from_an_api(reply):
        reply = parse([reply])[0][0]
    elif isinstance(reply, Mapping) and not may_be_an_object:
        raise InputTypeError("The reply is an object: give its schema.")

    if not isinstance(reply, (str, Completion)):
        try:
            reply = dumps(reply)
        except (RecursionError, TypeError, ValueError):
            raise InputTypeError(f"reply must be text, not {type(reply).__name__}.") from None
    completion = Completion(reply) if isinstance(reply, str) else reply
    _checks.text("The reply", completion.with_calls)
    return completion


def _is_a_value(one: Any) -> bool:
    if not isinstance(one, Mapping):
        return isinstance(one, list)
    is_reply = is_from_an_api(one) or is_choice(one) or one.keys() >= {"choices", "model"}
    return not (is_reply or holds_replies(one.get("response") or one.get("result")))


def _choices_of(reply: Any, models: list[str], *, may_be_a_choice: bool) -> Sequence[Any]:
    """Find the choices, which a batch nests in `response.body`, and add their model to `models`."""
    while isinstance(reply, Mapping):
        if error := reply.get("error"):
            reason = error.get("message", error) if isinstance(error, Mapping) else error
            raise InputError(f"The reply is an error: {reason!s:.300}")
        if isinstance(name := reply.get("model") or _field(reply, "model_version"), str):
            models.append(name)
        inner = [reply.get(key) for key in ("choices", "candidates", "response", "body", "result")]
        if reply.get("type") == "succeeded":
            inner = [reply.get("message")]
        found = next((x for x in inner if x and isinstance(x, (Mapping, list))), None)
        if isinstance(found, list):
            return found
        if found is None and not (may_be_a_choice or is_response(reply)):
            raise InputError("The reply has no `choices`.")
        if found is None:
            break
        reply = found
    return [reply]
