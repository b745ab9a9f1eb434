"""Chat messages, and the model's template for them."""

import contextlib
import itertools
import json
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any, Self

from pyuqfast import _checks
from pyuqfast.errors import InputError, InputTypeError
from pyuqfast.prompts import tools
from pyuqfast.prompts.thoughts import Marks, marks_among
from pyuqfast.prompts.tools import Messages
from pyuqfast.records.completions import text_of
from pyuqfast.records.image_parts import MARK

# These would change what transformers returns, or where the prompt ends.
_RESERVED = {"conversation", "messages", "add_generation_prompt", "continue_final_message"}
_RESERVED |= {"tokenize", "return_assistant_tokens_mask"}
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(?P<form>[^"'\\]*)\1\s*\)""")
_MARKER = "Zq7marker"
_THOUGHT_FIELDS = "reasoning_content", "reasoning", "thinking"
_TAG = r"[<\[][^\s<>\[\]]{2,40}[>\]]"
_AROUND_A_THOUGHT = re.compile(rf"({_TAG})\s*{_MARKER}(\s*({_TAG})\s*)\.")
_CONTINUING = {"add_generation_prompt": False, "continue_final_message": True}


@dataclass(frozen=True)
class ChatOptions:
    """The user's `chat_template_kwargs`. The date is apart, since a policy holds on any day."""

    variables: dict[str, Any] = field(default_factory=dict)
    date: datetime | None = None
    tools: list[Any] | None = None  # of one request, in OpenAI's format
    system_note: str = ""  # of one request, for the system message
    has_images: bool = False  # whether the messages of that request have marks for some

    @classmethod
    def checked(cls, given: Mapping[str, Any] | None) -> Self:
        try:
            variables = json.loads(json.dumps(dict(given or {}), allow_nan=False))
        except (TypeError, ValueError) as error:
            raise InputTypeError(f"chat_template_kwargs must hold JSON values: {error}.") from None
        reserved = _RESERVED & variables.keys()
        if reserved:
            raise InputError(f"chat_template_kwargs cannot set {min(reserved)}: leave it out.")
        date = variables.pop("date", None)
        try:
            return cls(variables, None if date is None else datetime.fromisoformat(date))
        except (TypeError, ValueError):
            raise InputError(f"The date must be like 2026-01-31, and it is {date!r:.40}.") from None

    def warn_of_unused(self, template: object) -> None:
        """`template` is None for a prompt that is no chat."""
        for name in self.variables.keys() - {"chat_template"}:
            if name not in str(self.variables.get("chat_template", template) if template else ""):
                cause = "the chat template does not use it" if template else "the prompt is no chat"
                message = f"{name} in chat_template_kwargs has no effect, since {cause}."
                warnings.warn(message, stacklevel=1)

    def source(self, tokenizer: Any) -> str:
        """Return the template in use. A tokenizer may have a second one, for chats with tools."""
        if not (tokenizer.chat_template or self.variables.get("chat_template")):
            return ""
        listed = self.tools or self.variables.get("tools")
        return tokenizer.get_chat_template(self.variables.get("chat_template"), listed)

    def text(self, tokenizer: Any, messages: Messages) -> str:
        if not self.source(tokenizer):
            raise InputError("This tokenizer has no chat template: give the prompt as a string.")
        self.warn_of_unused(tokenizer.chat_template)
        template = self.source(tokenizer)
        if self.tools and "tools" in template and self.example_calls(tokenizer, most=1):
            variables = self.variables | {"tools": self.tools}
            return replace(self, variables=variables, tools=None).text(tokenizer, messages)

        if "developer" not in template:
            messages = _with_developer_as_system(messages)
        messages = self._with_calls_shown(tokenizer, messages)
        if self.tools:
            messages = tools.described(messages, self.tools)
        if self.system_note:
            messages = tools.with_system_text(messages, self.system_note)
        return self._in_a_form_that_works(tokenizer, messages)

    def _in_a_form_that_works(self, tokenizer: Any, messages: Messages) -> str:
        # Some templates read only a list of parts, and drop or choke on plain text.
        in_parts = [
            {**m, "content": [{"type": "text", "text": m["content"]}]} if m.get("content") else m
            for m in messages
        ]
        forms = [messages, in_parts]
        if self.tools or self.system_note:  # then the system message may be ours
            forms.append(tools.without_system(messages))

        faults = []
        for form in forms:
            try:
                text = self._rendered(tokenizer, form)
                if (role := self._left_out(tokenizer, form, text)) is None:
                    _warn_of_lost_names(form, text)
                    return text
                faults.append(f"leaves out a message with the role {role!r:.40}: use another role.")
            except Exception as error:  # a template is the model's code, and may raise anything
                faults.append(f"refused the messages: {error!s:.300}")
        raise InputError(f"The model's chat template {faults[0]}")

    def _with_calls_shown(self, tokenizer: Any, messages: Messages) -> Messages:
        """Put earlier calls in the first form in which the template leaves none of them out.

        Some templates show a call only beside no content, and some only the first of several.
        """
        as_text = tools.for_template(messages, knows_calls=False)
        if "tool_calls" not in self.source(tokenizer):
            return as_text
        native = tools.for_template(messages, knows_calls=True)
        if not any(message.get("tool_calls") for message in native):
            return native

        without_content = [
            {**m, "content": m["content"] or None} if m.get("tool_calls") else m for m in native
        ]
        for form in native, without_content:
            marked, marks = tools.with_marked_calls(form)
            with contextlib.suppress(Exception):  # a template may raise anything
                text = self._rendered(tokenizer, marked)
                if all(mark in text for mark in marks):
                    return form
        return as_text

    def example_calls(self, tokenizer: Any, most: int = 2) -> list[str]:
        """Have the template write a reply of one call, and one of two, as far as it can."""
        variables = self.variables | ({"tools": self.tools} if self.tools else {})
        replies = (tools.rendered_calls(tokenizer, variables, n) for n in range(1, most + 1))
        return [reply for reply in itertools.takewhile(bool, replies) if reply]

    def of_effort(self, tokenizer: Any, effort: str) -> dict[str, Any]:
        """Return the template's variables for OpenAI's `reasoning_effort`. Most have neither."""
        both = {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        return {name: x for name, x in both.items() if name in self.source(tokenizer)}

    def _rendered(self, tokenizer: Any, messages: Messages) -> str:
        options = _CONTINUING if begun_reply(messages) else {"add_generation_prompt": True}
        if self.has_images:
            messages = [*map(_with_image_parts, messages)]
        return tokenizer.apply_chat_template(
            messages, tokenize=False, **options, **(self.variables | self._dated(tokenizer))
        )

    def _left_out(self, tokenizer: Any, messages: Messages, text: str) -> str | None:
        """Return the role of a message that is not in `text`."""
        for i, message in enumerate(messages):
            if text_of(content := message.get("content")).strip() in text:
                continue
            # A template may escape a message, or cut an old thought out of it. A word stays whole.
            marked = _MARKER if isinstance(content, str) else [{"type": "text", "text": _MARKER}]
            others = [*messages[:i], {**message, "content": marked}, *messages[i + 1 :]]
            is_beside_a_call = message.get("tool_calls")  # many templates have no place for it
            if not is_beside_a_call and _MARKER not in self._rendered(tokenizer, others):
                return message["role"]
        return None

    def thought_marks(self, tokenizer: Any) -> list[Marks]:
        """Find the marks that the model's own added tokens and template show."""
        template = str(self.variables.get("chat_template", tokenizer.chat_template) or "")
        found = marks_among([template, *getattr(tokenizer, "get_added_vocab", dict)()])
        if any(name in template for name in _THOUGHT_FIELDS):
            reply = {"role": "assistant", "content": "."} | dict.fromkeys(_THOUGHT_FIELDS, _MARKER)
            with contextlib.suppress(Exception):
                chat = [{"role": "user", "content": "?"}, reply]
                text = tokenizer.apply_chat_template(chat, tokenize=False, **self.variables)
                if marks := _AROUND_A_THOUGHT.search(text):
                    found.append(Marks(marks[1], marks[3], marks[2]))
        return found

    def _dated(self, tokenizer: Any) -> dict[str, str]:
        """transformers lets no function into a template, so the date is written into its source."""
        if not (date := self.date):
            return {}
        source = _TODAY.sub(lambda call: repr(date.strftime(call["form"])), self.source(tokenizer))
        if "strftime_now(" in source:
            warnings.warn("The date in this chat template cannot be fixed.", stacklevel=1)
        return {"chat_template": source}

    def for_a_server(self, messages: Messages) -> dict[str, Any]:
        """Return the fields that have vLLM or SGLang render `messages` in the same way."""
        fields = {"chat_template_kwargs": self.variables} if self.variables else {}
        return fields | (_CONTINUING if begun_reply(messages) else {})


def _with_image_parts(message: Mapping[str, Any]) -> Mapping[str, Any]:
    if not message.get("content"):
        return message
    return {
        **message,
        "content": parts_of_text(text_of(message["content"]), lambda: {"type": "image"}),
    }


def parts_of_text(text: str, image_part: Callable[[], dict[str, Any]]) -> list[dict[str, Any]]:
    """Split a text at the marks of its images."""
    pieces = filter(None, re.split(f"({MARK})", text))
    return [image_part() if piece == MARK else {"type": "text", "text": piece} for piece in pieces]


def _warn_of_lost_names(messages: Messages, text: str) -> None:
    speakers = (m.get("name") for m in messages if m["role"] in ("user", "assistant"))
    if any(name and str(name) not in text for name in speakers):
        warnings.warn(
            "The model's chat template does not show a message's `name`. If it matters who spoke, "
            "put that in the content.",
            stacklevel=1,
        )


def begun_reply(messages: Messages) -> str:
    """Return the start of a reply that the paths continue, if the messages end with one."""
    last = messages[-1]
    is_open = last["role"] == "assistant" and not last.get("tool_calls")
    return text_of(last.get("content")) if is_open else ""


def has_system(messages: Sequence[Mapping[str, Any]]) -> bool:
    return any(message["role"] in ("system", "developer") for message in messages)


def _with_developer_as_system(messages: Messages) -> Messages:
    """Most templates take one system message, so two in a row become one."""
    result: Messages = []
    for message in messages:
        if message["role"] == "developer":
            message = {**message, "role": "system"}
            if result and result[-1]["role"] == "system":
                message |= {"content": f"{result.pop()['content']}\n\n{message['content']}"}
        result.append(message)
    return result


def with_system(system: str | None, messages: Sequence[Mapping[str, Any]]) -> Messages:
    if system and has_system(messages):
        raise InputError("The messages have a system message, and `system` is another: give one.")
    return [{"role": "system", "content": system}, *messages] if system else list(messages)


def _in_todays_form(message: Mapping[str, Any]) -> Mapping[str, Any]:
    """OpenAI's API once had `function_call` and the role "function". No template knows those."""
    if message["role"] == "function":
        return {**message, "role": "tool"}
    if call := message.get("function_call"):
        calls = [*(message.get("tool_calls") or ()), {"type": "function", "function": call}]
        return {**message, "function_call": None, "tool_calls": calls}
    if message.get("refusal") and not message.get("content"):
        return {**message, "content": message["refusal"]}
    return message


def checked_messages(given: Sequence[Any]) -> Messages:
    """Content in parts becomes their text, and an empty reply at the end is dropped."""
    messages: Messages = []
    for i, message in enumerate(given):
        if not isinstance(message, Mapping) or "role" not in message:
            raise InputTypeError(f"Message {i} must be a mapping with 'role' and 'content'.")
        _checks.text(f"The role of message {i}", message["role"])
        message = _in_todays_form(message)
        if isinstance(message.get("content"), list):
            message = {**message, "content": text_of(message["content"])}
        if not isinstance(message.get("tool_calls") or [], (list, tuple)):
            raise InputTypeError(f"The `tool_calls` of message {i} must be a list.")
        if not message.get("tool_calls") or message.get("content") is not None:
            _checks.text(f"The content of message {i}", message.get("content"))
        messages.append(message)
    if not any((message.get("content") or "").strip() for message in messages):
        raise InputError("The prompt is empty: give at least one message with content.")
    last = messages[-1]
    is_empty = not (last.get("tool_calls") or (last.get("content") or "").strip())
    return messages[:-1] if last["role"] == "assistant" and is_empty else messages
