"""Turns a question or a chat into the tokens that the model sees."""

import itertools
import json
import re
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any, NamedTuple

from pyuqfast import _checks
from pyuqfast.engine.seeing import Eyes, Page, Shown
from pyuqfast.errors import InputError, InputTypeError, TooLongError, checking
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
from pyuqfast.records.image_parts import MARK, without_marks
from pyuqfast.records.images import MAX_IMAGES, Image

Prompt = str | Sequence[Mapping[str, Any]]
Examples = Sequence[tuple[str, str]]  # questions and their replies

_PLACEHOLDER = re.compile(r"\{(question|context|system|labels)\}")
_CHARACTERS_IN_A_TOKEN = 16  # more than any text has on average
_TOKENS_AT_A_CUT = 16  # that cutting a text may add


class Instruction(NamedTuple):
    """What the built-in templates add to a question, to say what form its reply should have."""

    text: str = ""
    heading: str = ""  # goes before the question, so that all questions share it
    examples: Examples = ()
    examples_with_context: Examples = ()
    is_needed: bool = True  # or else a reply that ignores it can be read too


class Question(NamedTuple):
    """A prompt, with the passage that it is about and all else that goes into its template."""

    prompt: Prompt
    context: str | None = None
    system: str | None = None
    instruction: Instruction = Instruction()
    tools: str | None = None  # their definitions as JSON
    system_note: str = ""  # is added to a chat's system message
    reasoning_effort: str | None = None
    images: tuple[Image, ...] = ()  # Messages have a mark for each. Before a text, they come first.

    @property
    def form(self) -> str:
        return "messages" if isinstance(self.prompt, (list, tuple)) else "text"


@dataclass(frozen=True)
class Rendered:
    text: str
    tokens: list[int]
    joiner: str = ""  # goes before a path that does not begin with white space
    question: str = ""  # without the template
    messages: Messages | None = None  # if the text is a chat's
    asked: str = ""  # all that the user asked, with its context: a probe knows a question by this
    instructed: bool = True  # whether it may say what form the answer should take
    is_a_question: bool = False  # It is no chat, so it has a short answer even if it does not say.
    example_calls: Sequence[str] = ()  # how the template writes calls, if there are tools
    variables: dict[str, Any] = field(default_factory=dict)  # that the question gave its template
    pages: Sequence[Page] = ()  # of its images. The messages have a mark for each.
    shown: Shown | None = None  # the same, as the model takes them


class _Seen(NamedTuple):
    shown: Shown
    marker: str | None  # that stands for an image, if the template writes none


class Prompter:
    """Renders the prompts of one model."""

    def __init__(
        self,
        tokenizer: Any,
        options: Prompts,
        labels: Sequence[str],
        context_length: int | None,
        eyes: Eyes | None = None,
    ) -> None:
        self.eyes = eyes
        self.chat = ChatOptions.checked(options.chat_template_kwargs)
        self.quoted = quoting.Quoter(tokenizer).quoted
        self._tokenizer = tokenizer
        self._template = options.template
        self._system = options.system
        self._labels = ", ".join(labels)
        self._context_length = context_length

    @property
    def template_state(self) -> Hashable:
        """While this stays equal, the same messages give the same text."""
        source = str(self._tokenizer.chat_template)
        return source, datetime.now().strftime("%F %R") if "strftime_now" in source else None

    def takes_an_instruction(self, question: Question) -> bool:
        """Chat messages go in as they are, unless the template is "instruction"."""
        return isinstance(question.prompt, str) or self._template == "instruction"

    def render(self, question: Question) -> Rendered:
        effort = question.reasoning_effort
        variables = self.chat.of_effort(self._tokenizer, effort) if effort else {}
        chat = replace(
            self.chat,
            variables=self.chat.variables | variables,
            tools=json.loads(question.tools) if question.tools else None,
            system_note=question.system_note,
        )
        if question.context:
            _checks.text("The context", question.context)
        if question.system:
            _checks.text("The system prompt", question.system)

        if question.images:
            rendered = self._with_images(question, chat)
        elif question.form == "messages":
            rendered = self._of_messages(question, chat)
        else:
            rendered = self._of_text(question, chat)
        if not chat.tools:
            return replace(rendered, variables=variables)
        if not rendered.messages:
            raise InputError("Tools need a chat: use a chat model and a built-in template.")
        example_calls = chat.example_calls(self._tokenizer)
        return replace(rendered, variables=variables, example_calls=example_calls)

    def as_it_is(self, text: str, system: str | None, images: tuple[Image, ...] = ()) -> Question:
        """Put a text as one message from a user. A base model gets the bare text."""
        if images:
            message = {"role": "user", "content": MARK * len(images) + text}
            return Question([message], system=system, images=images)
        prompt: Prompt = (
            [{"role": "user", "content": text}] if self._tokenizer.chat_template else text
        )
        return Question(prompt, system=system)

    def frame(self, text: str, system: str | None, images: tuple[Image, ...] = ()) -> Rendered:
        """Render that message for a reply with no thought."""
        if not (self._tokenizer.chat_template or images):
            return Rendered(_paragraphs(system or self._system, text), [])
        question = self.as_it_is(text, system, images)
        if "enable_thinking" in self.chat.source(self._tokenizer):
            question = question._replace(reasoning_effort="none")
        return self.render(question)

    def plain_tokens(self, text: str) -> list[int]:
        """Tokenise text with no chat template and no final EOS."""
        return quoting.encode(self._tokenizer, text, add_bos=True)

    def refuse_far_too_long(self, name: str, text: str) -> None:
        """Judge a text by its start, since tokenising all of it could take seconds."""
        limit = self._context_length
        if not limit or len(text) <= _CHARACTERS_IN_A_TOKEN * limit:
            return
        start = text[: _CHARACTERS_IN_A_TOKEN * limit]
        at_least = len(self._tokenizer.encode(start, verbose=False)) - _TOKENS_AT_A_CUT
        if at_least > limit:
            raise TooLongError(
                f"{name} has over {at_least:,} tokens and the model's context is {limit:,}: "
                "shorten it or choose another model."
            )

    def _with_images(self, question: Question, chat: ChatOptions) -> Rendered:
        eyes = self.eyes
        assert eyes
        marker = eyes.marker()
        if template := eyes.chat_template():
            chat = replace(chat, variables={"chat_template": template} | chat.variables)
        by_image = [
            [Page(f"{image.digest} {i}", pixels) for i, pixels in enumerate(image.pages)]
            for image in question.images
        ]
        pages = [page for own in by_image for page in own]
        with checking("images"):
            _checks.whole_number("The number of images and their pages", len(pages), 1, MAX_IMAGES)

        is_text = question.form == "text"
        messages, instructed = self._as_messages(question) if is_text else (question.prompt, False)
        messages = checked_messages(messages)
        if sum((message.get("content") or "").count(MARK) for message in messages) != len(by_image):
            raise InputError("The prompt holds the character U+FDD1, which marks our images.")
        counts = iter(map(len, by_image))
        for i, message in enumerate(messages):
            if content := message.get("content"):
                messages[i] = {
                    **message,
                    "content": re.sub(MARK, lambda _: MARK * next(counts), content),
                }

        question = question._replace(prompt=messages)
        if is_text:  # Its context and its instruction are in the message already.
            question = question._replace(context=None, instruction=Instruction())
        seen = _Seen(eyes.shown(pages), marker)
        rendered = self._of_messages(question, replace(chat, has_images=not marker), seen)
        return replace(
            rendered,
            question=without_marks(rendered.question),
            asked=_paragraphs(
                *(image.digest for image in question.images), without_marks(rendered.asked)
            ),
            instructed=instructed or rendered.instructed,
            is_a_question=is_text and self._template is not None,
            pages=pages,
            shown=seen.shown,
        )

    def _as_messages(self, question: Question) -> tuple[Messages, bool]:
        """Put a text after its images, and say whether it has an instruction.

        It gets no worked examples. Those have no images, and lead a model away from the picture.
        """
        prompt = _checked_text(question.prompt)
        instruction = question.instruction
        if self._template not in ("auto", "instruction"):
            fields = {"question": prompt, "context": question.context, "labels": self._labels}
            text = _filled(self._template or "{question}", fields | {"system": None})
            instructed = self._template is not None
        else:
            instructed = instruction.is_needed or self._template == "instruction"
            asked = instruction.heading + _paragraphs(question.context, prompt.strip())
            text = _paragraphs(asked, instruction.text if instructed else None)
        return [{"role": "user", "content": MARK * len(question.images) + text}], instructed

    def _of_text(self, question: Question, chat: ChatOptions) -> Rendered:
        prompt = _checked_text(question.prompt)
        question = question._replace(system=question.system or self._system)
        if self._template in ("auto", "instruction"):
            rendered = self._in_a_built_in_template(prompt, question, chat)
            instructed = bool(question.instruction.text)
        else:
            rendered = self._in_the_users_template(prompt, question, chat)
            instructed = self._template is not None
        asked = _paragraphs(question.context, prompt)
        return replace(rendered, question=prompt, asked=asked, instructed=instructed)

    def _in_the_users_template(
        self, prompt: str, question: Question, chat: ChatOptions
    ) -> Rendered:
        fields = {
            # With no template, the prompt is the user's own rendering, control tokens and all.
            "question": prompt if self._template is None else self.quoted(prompt),
            "context": question.context and self.quoted(question.context),
            "system": question.system,
            "labels": self._labels,
        }
        return self._plain(_filled(self._template or "{question}", fields), chat)

    def _in_a_built_in_template(
        self, prompt: str, question: Question, chat: ChatOptions
    ) -> Rendered:
        instruction = question.instruction
        examples: Examples = ()
        if self._template == "auto":
            examples = (
                instruction.examples_with_context if question.context else instruction.examples
            )
        asked = instruction.heading + _paragraphs(question.context, prompt.strip())

        if not self._tokenizer.chat_template:
            worked = "".join(f"Q: {example}\nA: {reply}\n\n" for example, reply in examples)
            lead = None if worked else instruction.text
            text = _paragraphs(question.system, lead, f"{worked}Q: {self.quoted(asked)}\nA:")
            return self._plain(text, chat, joiner=" ")

        # The instruction is no system message, which some templates refuse.
        turns = [text for example in examples for text in example] + [asked]
        if examples:
            turns[0] = _paragraphs(instruction.text, turns[0])
        else:
            turns[0] = _paragraphs(asked, instruction.text)
        roles = itertools.cycle(["user", "assistant"])
        messages = [
            {"role": role, "content": text} for role, text in zip(roles, turns, strict=False)
        ]
        return self._chat(with_system(question.system, messages), chat)

    def _of_messages(
        self, question: Question, chat: ChatOptions, seen: _Seen | None = None
    ) -> Rendered:
        messages = checked_messages(question.prompt)
        system = question.system or (None if has_system(messages) else self._system)
        of_the_user = [i for i, message in enumerate(messages) if message["role"] == "user"]
        asked = _paragraphs(question.context, *(messages[i].get("content") for i in of_the_user))
        last = messages[-2] if begun_reply(messages) and len(messages) > 1 else messages[-1]

        instruction = question.instruction
        instructed = self._template == "instruction" and bool(instruction.text)
        if question.context or instructed:
            text = messages[of_the_user[-1]].get("content") if of_the_user else None
            if not isinstance(text, str):
                raise InputError("A context or an instruction needs a user's message to go into.")
            added = instruction.heading + instruction.text if instructed else None
            marks = text[: len(text) - len(text.lstrip(MARK))]  # Images stay first, to be shared.
            content = marks + _paragraphs(question.context, text[len(marks) :], added)
            messages[of_the_user[-1]] = {**messages[of_the_user[-1]], "content": content}

        rendered = self._chat(with_system(system, messages), chat, seen)
        last_text = last.get("content") or ""
        return replace(rendered, question=last_text, asked=asked, instructed=instructed)

    def _chat(self, messages: Messages, chat: ChatOptions, seen: _Seen | None = None) -> Rendered:
        # Many templates trim a begun reply. A last space is best left to the path's first token.
        begun = begun_reply(messages)
        white_space = begun[len(begun.rstrip()) :]
        if white_space:
            messages = [*messages[:-1], {**messages[-1], "content": begun.rstrip()}]
        text = chat.text(self._tokenizer, [self._with_quotes(message) for message in messages])
        text = _checks.text("The prompt", text + white_space.rstrip(" "))
        joiner = " " if white_space.endswith(" ") else ""
        if seen:
            text = seen.shown.expanded(text.replace(MARK, seen.marker or MARK))
        rendered = self._tokenised(text, add_bos=False, joiner=joiner)
        if seen:  # The encoder is slow, so it runs only for a prompt that fits.
            _checks.fits("The prompt with its images", len(rendered.tokens), self._context_length)
            rendered = replace(rendered, tokens=seen.shown.attached(rendered.tokens))
        return replace(rendered, messages=messages)

    def _with_quotes(self, message: Mapping[str, Any]) -> Mapping[str, Any]:
        """A system prompt and the model's own turns may use control tokens on purpose."""
        if message["role"] in ("system", "developer", "assistant") or not message.get("content"):
            return message
        return {**message, "content": self.quoted(message["content"])}

    def _plain(self, text: str, chat: ChatOptions, joiner: str = "") -> Rendered:
        chat.warn_of_unused(None)
        bos = self._tokenizer.bos_token
        return self._tokenised(text, add_bos=not (bos and text.startswith(bos)), joiner=joiner)

    def _tokenised(self, text: str, *, add_bos: bool, joiner: str = "") -> Rendered:
        self.refuse_far_too_long("The prompt", text)
        tokens = quoting.encode(self._tokenizer, text, add_bos=add_bos)
        if not tokens:
            raise InputError("The prompt has no tokens: check that the tokenizer is the model's.")
        return Rendered(text.replace(quoting.BREAK, ""), tokens, joiner)


def _checked_text(prompt: Any) -> str:
    if not isinstance(prompt, str):
        kind = type(prompt).__name__
        raise InputTypeError(f"A prompt must be a string or a list of chat messages, not {kind}.")
    if not _checks.text("The prompt", prompt).strip():
        raise InputError("The prompt is empty: give a question.")
    return prompt


def _paragraphs(*texts: str | None) -> str:
    return "\n\n".join(filter(None, texts))


def _filled(template: str, fields: dict[str, str | None]) -> str:
    """Fill it in one pass, so that braces stay text. A field that has no place goes first."""
    places = _PLACEHOLDER.findall(template)
    for name in places:
        is_left_out_on_purpose = name == "context" and fields[name] == ""
        if not (fields[name] or is_left_out_on_purpose):
            raise InputError(f"The template has {{{name}}}, and there is no `{name}` to put there.")
    if "context" not in places:
        fields = fields | {"question": _paragraphs(fields["context"], fields["question"])}
    text = _PLACEHOLDER.sub(lambda place: fields[place[1]] or "", template)
    return text if "system" in places else _paragraphs(fields["system"], text)


def last_message(prompt: Any) -> str | None:
    """Return the text of a question, or of a chat's last message."""
    if isinstance(prompt, list) and prompt and isinstance(prompt[-1], dict):
        prompt = prompt[-1].get("content")
    return without_marks(prompt) if isinstance(prompt, str) else None
