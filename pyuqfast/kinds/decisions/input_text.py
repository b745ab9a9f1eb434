"""Writes out the input of a decision: text, JSON values or chat messages."""

from collections.abc import Mapping
from typing import Any

from pyuqfast.errors import InputError
from pyuqfast.kinds.decisions.questions import as_text
from pyuqfast.records.completions import text_of


def text_of_input(given: Any) -> str:
    """Messages become a transcript, since the question is about them and is not their next turn."""
    are_messages = isinstance(given, (list, tuple)) and given and all(map(_is_message, given))
    shown = "\n".join(filter(None, map(_turn, given))) if are_messages else given
    text = as_text(shown, "The input")
    if not text.strip() or _is_hollow(given):
        raise InputError("The input is empty.")
    return text


def _is_hollow(given: Any) -> bool:
    """Whether it has nothing in it to judge, as ``[]`` and ``[""]`` have not."""
    if isinstance(given, Mapping):
        return not given
    if isinstance(given, (list, tuple)):
        return all(item is None or _is_hollow(item) for item in given)
    return isinstance(given, str) and not given.strip()


def _is_message(given: Any) -> bool:
    has_role = isinstance(given, Mapping) and isinstance(given.get("role"), str)
    return has_role and bool(given.keys() & {"content", "tool_calls", "function_call"})


def _turn(message: Mapping[str, Any]) -> str:
    """Write out all that a message holds, since any of it may bear on a question."""
    fields = {name: x for name, x in message.items() if x is not None and not _is_hollow(x)}
    speaker = fields.pop("role", "")
    if "name" in fields:
        speaker += f" ({as_text(fields.pop('name'), 'A name')})"
    content = text_of(fields.pop("content", None))
    calls = as_text(fields.pop("tool_calls", None), "A call")
    rest = as_text(fields or None, "A message")
    said = " ".join(filter(None, [content, calls, rest]))
    return f"{speaker}: {said}" if said else ""
