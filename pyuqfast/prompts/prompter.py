"""Turns a question or a chat into the tokens that the model sees."""

import copy
import json
import re
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from pyuqfast import _checks
from pyuqfast.errors import InputError, InputTypeError, TooLongError
from pyuqfast.kinds.answer.extract import Extractor
from pyuqfast.kinds.fields.calls import CallFormat
from pyuqfast.kinds.fields.schema import Schema
from pyuqfast.options import Prompts
from pyuqfast.prompts import quoting
from pyuqfast.prompts.chat import (
    ChatOptions,
    begun_reply,
    checked_messages,
    has_system,
    with_system,
)
from pyuqfast.prompts.tools import Messages

Prompt = str | Sequence[Mapping[str, Any]]

_PLACEHOLDER = re.compile(r"\{(question|context|system|labels)\}")
_JSON_INSTRUCTION = "Reply only with JSON that fits this schema:"


class Question(NamedTuple):
    """A prompt, with the passage that it is about and its system prompt."""

    prompt: Prompt
    context: str | None = None
    system: str | None = None
    schema: Schema | None = None
    has_own_format: bool = False  # then no instruction or example of ours is added
    reasoning_effort: str | None = None


@dataclass(frozen=True)
class Rendered:
    text: str
    tokens: list[int]
    joiner: str = ""  # goes before a path that does not begin with white space
    question: str = ""  # without the template
    messages: Messages | None = None  # if the text is a chat's
    form: str = "text"  # or "messages": what the user gave
    asked: str = ""  # all that the user asked, with its context: a probe knows a question by this
    instructed: bool = True  # whether it may say what form the answer should take
    call_format: CallFormat | None = None  # if there are tools, and the template has one
    variables: dict[str, Any] = field(default_factory=dict)  # that the question gave its template


class Prompter:
    """Renders the prompts of one model."""

    def __init__(
        self, tokenizer: Any, options: Prompts, extractor: Extractor, context_length: int | None
    ) -> None:
        template, self._system = options.template, options.system
        self.chat = ChatOptions.checked(options.chat_template_kwargs)
        self._tokenizer, self._template, self._context_length = tokenizer, template, context_length
        self.quoted = quoting.Quoter(tokenizer).quoted
        self._labels, cue = ", ".join(extractor.labels), extractor.cue
        self._instruction = f'Reason step by step, then end with "{_ending(cue, "...")}"'
        self._instruction += " The answer must be one of the labels." if self._labels else ""
        kind = "label" if self._labels else extractor.answer_type
        self._examples = _examples(kind, cue) if template == "auto" else [[], []]

    def render(self, question: Question) -> Rendered:
        prompter, schema, effort = copy.copy(self), question.schema, question.reasoning_effort
        tools = json.loads(schema.tools) if schema and schema.tools else None
        variables = self.chat.of_effort(self._tokenizer, effort) if effort else {}
        prompter.chat = replace(self.chat, variables=self.chat.variables | variables, tools=tools)
        if schema or question.has_own_format:
            is_asked = schema and not (schema.tools or question.has_own_format)
            prompter._ask_for(f"{_JSON_INSTRUCTION} {schema.text}" if schema and is_asked else "")  # noqa: SLF001
        is_shown = not question.has_own_format and (
            isinstance(question.prompt, str) or self._template == "instruction"
        )
        if schema and not (tools or is_shown) and '"description": "' in schema.text:
            text = f"{_JSON_INSTRUCTION} {schema.text}"  # a grammar cannot enforce a description
            prompter.chat = replace(prompter.chat, schema_text=text)
        if schema and schema.otherwise:
            text = f"Unless you call a tool: {_JSON_INSTRUCTION} {schema.otherwise.text}"
            prompter.chat = replace(prompter.chat, schema_text=text)
        rendered = prompter._rendered(*question[:3])  # noqa: SLF001
        if tools and not rendered.messages:
            raise InputError(
                "Tools need a chat: use a chat model and a built-in template.", "tools"
            )
        if schema and rendered.messages and begun_reply(rendered.messages):
            raise InputError("A reply under a schema cannot be begun: drop the last message.")
        call_format = prompter.chat.call_format(self._tokenizer) if tools else None
        return replace(rendered, call_format=call_format, variables=variables)

    def _ask_for(self, instruction: str) -> None:
        """In place of a short answer."""
        self._instruction, self._examples = instruction, [[], []]

    def _rendered(self, prompt: Prompt, context: str | None, system: str | None) -> Rendered:
        context = context and _checks.text("The context", context)
        system = system and _checks.text("The system prompt", system)
        if isinstance(prompt, (list, tuple)):
            messages = checked_messages(prompt)
            system = system or (None if has_system(messages) else self._system)
            asked = _paragraphs(
                context, *(m.get("content") for m in messages if m["role"] == "user")
            )
            return replace(self._conversation(messages, context, system), asked=asked)
        if not isinstance(prompt, str):
            kind = type(prompt).__name__
            raise InputTypeError(
                f"A prompt must be a string or a list of chat messages, not {kind}."
            )
        if not _checks.text("The prompt", prompt).strip():
            raise InputError("The prompt is empty: give a question.")
        asked, system = _paragraphs(context, prompt), system or self._system
        if self._template in ("auto", "instruction"):
            rendered, instructed = self._worked(prompt, context, system), bool(self._instruction)
            return replace(rendered, question=prompt, asked=asked, instructed=instructed)
        # With no template, the prompt is the user's own rendering, control tokens and all.
        question = prompt if self._template is None else self.quoted(prompt)
        context = context and self.quoted(context)
        fields = {
            "question": question,
            "context": context,
            "system": system,
            "labels": self._labels,
        }
        rendered = self._plain(_filled(self._template or "{question}", fields))
        return replace(
            rendered, question=prompt, asked=asked, instructed=self._template is not None
        )

    def as_it_is(self, text: str, system: str | None) -> Question:
        """One message from a user, with no template or example. A base model gets the bare text."""
        if self._tokenizer.chat_template:
            return Question([{"role": "user", "content": text}], None, system, has_own_format=True)
        return Question(text, None, system, has_own_format=True)

    def frame(self, text: str, system: str | None) -> Rendered:
        """That message, rendered for a reply with no thought."""
        if not self._tokenizer.chat_template:
            return Rendered(_paragraphs(system or self._system, text), [])
        can_skip = "enable_thinking" in self.chat.source(self._tokenizer)
        return self.render(
            self.as_it_is(text, system)._replace(reasoning_effort="none" if can_skip else None)
        )

    def plain_tokens(self, text: str) -> list[int]:
        """Tokenise text with no chat template and no final EOS."""
        return quoting.encode(self._tokenizer, text, add_bos=True)

    def refuse_far_too_long(self, name: str, text: str) -> None:
        """Judged by its start, since tokenising all of it could take seconds."""
        if self._context_length and len(text) > (start := 16 * self._context_length):
            tokens = self._tokenizer.encode(text[:start], verbose=False)
            if len(tokens) > self._context_length + 16:  # the cut may have split a few
                raise TooLongError(
                    f"{name} has over {len(tokens) - 16:,} tokens and the model's context is "
                    f"{self._context_length:,}: shorten it or choose another model."
                )

    def _listed_labels(self) -> str:
        return f"Labels: {self._labels}\n" if self._labels and self._instruction else ""

    def _worked(self, question: str, context: str | None, system: str | None) -> Rendered:
        """Labels come first, so that questions share them as part of their preamble."""
        examples = self._examples[bool(context)]
        question = self._listed_labels() + _paragraphs(context, question.strip())
        if not self._tokenizer.chat_template:
            worked = "".join(f"Q: {example}\nA: {reply}\n\n" for example, reply in examples)
            lead = _paragraphs(
                system,
                None if worked else self._instruction,
                f"{worked}Q: {self.quoted(question)}\nA:",
            )
            return self._plain(lead, joiner=" ")
        turns = [text for example in examples for text in example] + [question]
        # The instruction is no system message, which some templates refuse.
        parts = (self._instruction, turns[0]) if examples else (question, self._instruction)
        turns[0] = _paragraphs(*parts)
        chat = [{"role": ("user", "assistant")[i % 2], "content": t} for i, t in enumerate(turns)]
        return self._chat(with_system(system, chat))

    def _conversation(
        self, messages: Messages, context: str | None, system: str | None
    ) -> Rendered:
        asking = messages[:-1] if begun_reply(messages) and messages[:-1] else messages
        question = asking[-1].get("content") or ""
        instructed = self._template == "instruction" and bool(self._instruction)
        if context or instructed:
            users = [i for i, message in enumerate(messages) if message["role"] == "user"]
            if not users or not isinstance(text := messages[users[-1]].get("content"), str):
                raise InputError("A context or an instruction needs a user's message to go into.")
            instruction = self._listed_labels() + self._instruction if instructed else None
            messages[users[-1]] = {
                **messages[users[-1]],
                "content": _paragraphs(context, text, instruction),
            }
        rendered = self._chat(with_system(system, messages))
        return replace(rendered, question=question, form="messages", instructed=instructed)

    def _chat(self, messages: Messages) -> Rendered:
        # Many templates trim a message. A space is best left to the path's first token anyway.
        begun = begun_reply(messages)
        space = begun[len(kept := begun.rstrip()) :]
        messages = [*messages[:-1], {**messages[-1], "content": kept}] if space else messages
        lines, joiner = space.rstrip(" "), " " * space.endswith(" ")
        text = self.chat.text(self._tokenizer, [*map(self._with_quotes, messages)]) + lines
        rendered = self._tokenised(_checks.text("The prompt", text), add_bos=False, joiner=joiner)
        return replace(rendered, messages=messages)

    def _with_quotes(self, message: Mapping[str, Any]) -> Mapping[str, Any]:
        """A system prompt and the model's own turns may use control tokens on purpose."""
        if message["role"] in ("system", "developer", "assistant") or not message.get("content"):
            return message
        return {**message, "content": self.quoted(message["content"])}

    def _plain(self, text: str, joiner: str = "") -> Rendered:
        self.chat.warn_of_unused(None)
        bos = self._tokenizer.bos_token
        return self._tokenised(text, add_bos=not (bos and text.startswith(bos)), joiner=joiner)

    def _tokenised(self, text: str, *, add_bos: bool, joiner: str = "") -> Rendered:
        self.refuse_far_too_long("The prompt", text)
        tokens = quoting.encode(self._tokenizer, text, add_bos=add_bos)
        if not tokens:
            raise InputError("The prompt has no tokens: check that the tokenizer is the model's.")
        return Rendered(text.replace(quoting.BREAK, ""), tokens, joiner)


def _paragraphs(*texts: str | None) -> str:
    return "\n\n".join(filter(None, texts))


def _filled(template: str, fields: dict[str, str | None]) -> str:
    """In one pass, so that braces in a field stay text. A field with no place goes in front."""
    for name in (places := _PLACEHOLDER.findall(template)):
        if not fields[name] and (name, fields[name]) != ("context", ""):  # left out on purpose
            raise InputError(f"The template has {{{name}}}, and there is no `{name}` to put there.")
    if "context" not in places:
        fields = fields | {"question": _paragraphs(fields["context"], fields["question"])}
    text = _PLACEHOLDER.sub(lambda place: fields[place[1]] or "", template)
    return text if "system" in places else _paragraphs(fields["system"], text)


def _ending(cue: str, answer: str) -> str:
    return f"{cue}{answer.strip('$')}}}" if cue.endswith("{") else f"{cue} {answer}."


def _examples(kind: str, cue: str) -> list[list[tuple[str, str]]]:
    """Questions and their replies: for a prompt without a context, and for one with."""
    file = tomllib.loads(Path(__file__).with_name("examples.toml").read_text("utf-8"))
    chosen = ([file["examples"][x] for x in file[use][kind]] for use in ("plain", "with_context"))
    return [
        [(one["question"], f"{one['reasoning']} {_ending(cue, one['answer'])}") for one in some]
        for some in chosen
    ]


def last_message(prompt: Any) -> str | None:
    """The text of a question, or of a chat's last message."""
    if isinstance(prompt, list) and prompt and isinstance(prompt[-1], dict):
        prompt = prompt[-1].get("content")
    return prompt if isinstance(prompt, str) else None
