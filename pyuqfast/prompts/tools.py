"""Tools and their calls in a chat, for templates that know them and for those that do not."""

import contextlib
import hashlib
import json
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from pyuqfast.errors import InputTypeError
from pyuqfast.parsing.json_tree import dumps
from pyuqfast.records.completions import text_of

Messages = list[Mapping[str, Any]]

# A template shows its format when it renders a call with these.
NAME = "Zq7tool"
ARGUMENTS = {"Zq7a": "Zq7x", "Zq7b": "Zq7y"}
CALL_IDS = "a" * 9, "b" * 9

_ASKED = {"role": "user", "content": "Zq7question"}
_ID_LENGTH = 9  # Mistral's templates refuse any other
_THOUGHT = re.compile(r"^.*</think>\s*", re.S)
_INSTRUCTION = (
    "You can call these tools:\n{}\n\nTo call one, reply only with JSON like "
    '{{"name": "the tool\'s name", "arguments": {{...}}}}.'
)


def rendered_calls(tokenizer: Any, variables: Mapping[str, Any], count: int) -> str | None:
    """Have the template write a reply of so many calls. None if it does not write them all."""
    function = {"name": NAME, "arguments": ARGUMENTS}
    calls = [{"type": "function", "id": x, "function": function} for x in CALL_IDS[:count]]

    def after_the_question(*replies: Mapping[str, Any]) -> str:
        text = tokenizer.apply_chat_template(
            [_ASKED, *replies], tokenize=False, add_generation_prompt=not replies, **variables
        )
        return text.partition(_ASKED["content"])[2]

    try:
        prompt = after_the_question()
        whole = after_the_question({"role": "assistant", "content": "", "tool_calls": calls})
    except Exception:  # a template is the model's code, and may raise anything
        return None
    if whole.count(NAME) < count:
        return None

    shared = os.path.commonprefix([prompt, whole])  # noqa: RUF071
    shared = re.sub(r"<[^>]*$", "", shared)  # they may part inside a mark
    before, name, after = whole[len(shared) :].partition(NAME)
    return _THOUGHT.sub("", before) + name + after


def with_marked_calls(messages: Messages) -> tuple[Messages, list[str]]:
    """Give each call a name of its own, by which it can be found in the prompt."""
    marked: Messages = []
    marks: list[str] = []
    for message in messages:
        calls = []
        for call in message.get("tool_calls") or ():
            marks.append(f"{NAME}{len(marks)}x")
            calls.append({**call, "function": {**call["function"], "name": marks[-1]}})
        marked.append({**message, "tool_calls": calls} if calls else message)
    return marked, marks


def described(messages: Messages, tools: Sequence[Any]) -> Messages:
    """Describe the tools in the system message."""
    listed = "\n".join(dumps(tool["function"]) for tool in tools)
    return with_system_text(messages, _INSTRUCTION.format(listed))


def with_system_text(messages: Messages, text: str) -> Messages:
    if messages[0]["role"] != "system":
        return [{"role": "system", "content": text}, *messages]
    return [{**messages[0], "content": f"{messages[0]['content']}\n\n{text}"}, *messages[1:]]


def for_template(messages: Messages, *, knows_calls: bool) -> Messages:
    """A template takes a call's arguments as an object. If it knows no calls, they become text."""
    result: Messages = []
    for message in messages:
        calls = [_parsed(call) for call in message.get("tool_calls") or ()]
        role = message["role"]
        content = message.get("content") or ""
        message = {name: x for name, x in message.items() if name != "tool_calls"}
        message |= _short_id(message, "tool_call_id")
        if calls and knows_calls:
            message = {**message, "content": content, "tool_calls": calls}
        elif calls:
            lines = [content, *(dumps(call["function"]) for call in calls)]
            message = {"role": role, "content": "\n".join(filter(None, lines))}
        elif role == "tool" and not knows_calls:
            message = {"role": "user", "content": f"The tool returned: {content}"}
            if result and result[-1]["role"] == "user":  # some templates insist on turns
                message = {**message, "content": f"{result.pop()['content']}\n{message['content']}"}
        result.append(message)
    return result


def _parsed(call: Any) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not (isinstance(function, Mapping) and isinstance(function.get("name"), str)):
        raise InputTypeError("Each of a message's `tool_calls` needs a function with a name.")
    arguments: Any = function.get("arguments") or {}
    with contextlib.suppress(RecursionError, TypeError, ValueError):  # a model may write bad JSON
        arguments = json.loads(dumps(json.loads(arguments)))
    function = {"name": function["name"], "arguments": arguments}
    return {**call, **_short_id(call, "id"), "function": function}


def _short_id(holder: Mapping[str, Any], name: str) -> dict[str, str]:
    if len(given := str(holder.get(name) or "")) in (0, _ID_LENGTH):
        return {}
    return {name: hashlib.sha256(given.encode(errors="replace")).hexdigest()[:_ID_LENGTH]}


def without_system(messages: Messages) -> Messages:
    """Open the first message with the system prompt, for a template that has no such role."""
    if len(messages) < 2 or messages[0]["role"] != "system":
        return messages
    text = "\n\n".join(text_of(message.get("content")) for message in messages[:2])
    return [{**messages[1], "content": text}, *messages[2:]]
