"""Replies in OpenAI's formats: chat completions, legacy completions and batch output."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

_FINISHED = (None, "stop", "eos", "eos_token", "stop_sequence", "end_turn", "tool_calls")
_BROKEN_OFF = ("abort", "error")


class Completion(NamedTuple):
    text: str
    finish_reason: str | None = None
    logprobs: Any = None  # the choice's own object, if it has one

    @property
    def cut_off(self) -> bool:
        return self.finish_reason not in _FINISHED

    @property
    def broke_off(self) -> bool:
        """Through the server's fault, and not by a limit or a filter."""
        return self.finish_reason in _BROKEN_OFF


def text_of(content: Any) -> str:
    """A message's content, which may be a list of parts."""
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list):
        raise TypeError(f"A message's content must be text, not {type(content).__name__}.")
    return "".join(map(_part, content))


def _part(part: Any) -> str:
    if isinstance(part, str):
        return part
    kind = part.get("type", "text") if isinstance(part, Mapping) else type(part).__name__
    if kind == "thinking":
        return _thought(text_of(part.get("thinking")))
    if kind not in ("text", "input_text", "output_text") or not isinstance(part.get("text"), str):
        raise ValueError(f"A message has a part of the type {kind!r:.40}, and only text is read.")
    return part["text"]


def _thought(text: str) -> str:
    return f"<think>\n{text}\n</think>\n\n" if text else ""


def is_choice(value: Any) -> bool:
    return isinstance(value, Mapping) and (
        isinstance(value.get("message"), Mapping)
        or ("text" in value and not value.keys().isdisjoint(("finish_reason", "logprobs", "index")))
    )


def _choice(choice: Any) -> Completion:
    if isinstance(choice, str):
        return Completion(choice)
    choice = _plain(choice)
    if not isinstance(choice, Mapping) or choice.keys().isdisjoint(("message", "text")):
        raise TypeError("A choice must be a string, or an object with `message` or `text`.")
    if isinstance(message := choice.get("message"), Mapping):
        # Some servers hand over the thinking apart from the reply.
        thought = message.get("reasoning_content") or message.get("reasoning")
        text = _thought(text_of(thought)) + text_of(message.get("content"))
    elif isinstance(choice.get("text"), str):
        text = choice["text"]
    else:
        raise TypeError("A choice has neither a `message` nor a `text`.")
    reason = str(choice.get("finish_reason") or "").strip().lower()  # some APIs say "STOP"
    return Completion(text, reason or None, choice.get("logprobs"))


def _plain(value: Any) -> Any:
    return value.model_dump(warnings=False) if hasattr(value, "model_dump") else value


def parse(reply: Any) -> tuple[list[Completion], str | None]:
    """The choices of a response, or a list of choices or strings; and the model, if it is named."""
    reply, model = _plain(reply), None
    while isinstance(reply, Mapping):  # batch output has them in `response.body.choices`
        if error := reply.get("error"):
            reason = error.get("message", error) if isinstance(error, Mapping) else error
            raise ValueError(f"The reply is an error: {reason!s:.300}")
        model = reply["model"] if isinstance(reply.get("model"), str) else model
        inner = next((key for key in ("choices", "response", "body") if reply.get(key)), None)
        if inner is None:
            raise ValueError("The reply has no `choices`.")
        reply = reply[inner]
    if isinstance(reply, (str, bytes)) or not isinstance(reply, Sequence):
        raise TypeError(
            "Give a response, its list of choices or a list of strings, not "
            f"{type(reply).__name__}."
        )
    return list(map(_choice, reply)), model
