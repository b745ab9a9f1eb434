"""Chat messages, and the model's template for them."""

import json
import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Self

from jinja2 import TemplateError

from pyuqfast import _checks
from pyuqfast.completions import text_of

Messages = list[Mapping[str, Any]]

# These would change what transformers returns, or where the prompt ends.
_RESERVED = {"conversation", "messages", "add_generation_prompt", "continue_final_message"}
_RESERVED |= {"tokenize", "return_assistant_tokens_mask"}
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(?P<form>[^"'\\]*)\1\s*\)""")
_CONTINUING = {"add_generation_prompt": False, "continue_final_message": True}


@dataclass(frozen=True)
class ChatOptions:
    """The user's `chat_template_kwargs`. The date is apart, since a policy holds on any day."""

    variables: dict[str, Any] = field(default_factory=dict)
    date: datetime | None = None

    @classmethod
    def checked(cls, given: Mapping[str, Any] | None) -> Self:
        _checks.optional("chat_template_kwargs", given, Mapping)
        try:
            variables = json.loads(json.dumps(dict(given or {}), allow_nan=False))
        except (TypeError, ValueError) as error:
            raise TypeError(f"chat_template_kwargs must hold JSON values: {error}.") from None
        for name in sorted(_RESERVED & variables.keys()):
            raise ValueError(f"chat_template_kwargs cannot set {name}: leave it out.")
        date = variables.pop("date", None)
        try:
            return cls(variables, None if date is None else datetime.fromisoformat(date))
        except (TypeError, ValueError):
            raise ValueError(f"The date must be like 2026-01-31, and it is {date!r:.40}.") from None

    def warn_of_unused(self, template: object) -> None:
        """`template` is None for a prompt that is no chat."""
        for name in self.variables.keys() - {"chat_template"}:
            if name not in str(self.variables.get("chat_template", template) if template else ""):
                cause = "the chat template does not use it" if template else "the prompt is no chat"
                message = f"{name} in chat_template_kwargs has no effect, since {cause}."
                warnings.warn(message, stacklevel=1)

    def text(self, tokenizer: Any, messages: Messages) -> str:
        if not tokenizer.chat_template:
            raise ValueError("This tokenizer has no chat template: give the prompt as a string.")
        self.warn_of_unused(tokenizer.chat_template)
        options = _CONTINUING if begun_reply(messages) else {"add_generation_prompt": True}
        try:
            return tokenizer.apply_chat_template(
                messages, tokenize=False, **options, **(self.variables | self._dated(tokenizer))
            )
        except TemplateError as error:
            raise ValueError(f"The model's chat template refused the messages: {error}") from None

    def _dated(self, tokenizer: Any) -> dict[str, str]:
        """transformers lets no function into a template, so the date is written into its source."""
        if not (date := self.date):
            return {}
        source = tokenizer.get_chat_template(*map(self.variables.get, ("chat_template", "tools")))
        source = _TODAY.sub(lambda call: repr(date.strftime(call["form"])), source)
        if "strftime_now(" in source:
            warnings.warn("The date in this chat template cannot be fixed.", stacklevel=1)
        return {"chat_template": source}

    def for_a_server(self, messages: Messages) -> dict[str, Any]:
        """The fields that have vLLM or SGLang render `messages` in the same way."""
        fields = {"chat_template_kwargs": self.variables} if self.variables else {}
        return fields | (_CONTINUING if begun_reply(messages) else {})


def begun_reply(messages: Messages) -> str:
    """The start of a reply that the paths continue, if the messages end with one."""
    last = messages[-1]
    is_open = last["role"] == "assistant" and not last.get("tool_calls")
    return (last.get("content") or "") if is_open else ""


def with_system(system: str | None, messages: Sequence[Mapping[str, Any]]) -> Messages:
    if system and any(message["role"] in ("system", "developer") for message in messages):
        raise ValueError("The messages have a system message, and `system` is another: give one.")
    return [{"role": "system", "content": system}, *messages] if system else list(messages)


def checked_messages(given: Sequence[Any]) -> Messages:
    """Content in parts becomes their text, and an empty reply at the end is dropped."""
    messages: Messages = []
    for i, message in enumerate(given):
        if not isinstance(message, Mapping) or "role" not in message:
            raise TypeError(f"Message {i} must be a mapping with 'role' and 'content'.")
        _checks.text(f"The role of message {i}", message["role"])
        if isinstance(message.get("content"), list):
            message = {**message, "content": text_of(message["content"])}
        if "tool_calls" not in message or message.get("content") is not None:
            _checks.text(f"The content of message {i}", message.get("content"))
        messages.append(message)
    if not any((message.get("content") or "").strip() for message in messages):
        raise ValueError("The prompt is empty: give at least one message with content.")
    last = messages[-1]
    is_empty = not (last.get("tool_calls") or (last.get("content") or "").strip())
    return messages[:-1] if last["role"] == "assistant" and is_empty else messages
