"""Turns a question or a chat into the tokens that the model sees."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from jinja2 import TemplateError

Prompt = str | Sequence[Mapping[str, Any]]

# Refused before it is tokenised, which would take seconds. About a million tokens.
MAX_CHARACTERS = 4_000_000

_NUMBERS = [
    (
        "A tray holds 14 muffins. Noor sells 5 of them. How many muffins are left?",
        "Noor starts with 14 muffins and sells 5. That leaves 14 - 5 = 9 muffins.",
        "9",
    ),
    (
        "A ferry carries 6 vans on each trip. It made 4 trips in the morning and 3 in the "
        "afternoon. How many vans did it carry?",
        "The ferry made 4 + 3 = 7 trips. With 6 vans on each, it carried 7 * 6 = 42 vans.",
        "42",
    ),
    (
        "A club has 12 red balls, 20 blue balls and 8 nets. How many more blue balls than red "
        "balls does it have?",
        "The club has 20 blue balls and 12 red balls. The difference is 20 - 12 = 8.",
        "8",
    ),
]
_CHOICES = [
    (
        "A 60 m rope is cut into 4 equal pieces. How long is each?\nA) 12 m\nB) 15 m\nC) 20 m",
        "Each piece is 60 / 4 = 15 m long, which is option B.",
        "B",
    ),
    (
        "Which of these is a metal?\nA) Glass\nB) Oak\nC) Wool\nD) Copper",
        "Glass, oak and wool are not metals. Copper is a metal, which is option D.",
        "D",
    ),
    (
        "What is 10% of 250?\nA) 25\nB) 2.5\nC) 50\nD) 100\nE) 240",
        "10% of 250 is 250 / 10 = 25, which is option A.",
        "A",
    ),
]
_TEXTS = [
    (
        "Which planet is closest to the Sun?",
        "The planets in order from the Sun begin with Mercury, Venus and Earth.",
        "Mercury",
    ),
    (
        "Would an iron nail float in water?",
        "Iron is denser than water, so a nail sinks.",
        "no",
    ),
]
# Small models ignore an instruction about the format, and follow examples of it.
_EXAMPLES = {
    "auto": [_TEXTS[0], _CHOICES[0], *_NUMBERS],
    "number": _NUMBERS,
    "choice": _CHOICES,
    "text": _TEXTS,
}


@dataclass(frozen=True)
class Rendered:
    text: str
    tokens: list[int]
    joiner: str = ""  # goes before a path that does not begin with white space
    question: str = ""  # without the template
    messages: list[Mapping[str, Any]] | None = None  # if the text is a chat's


def check_text(name: str, text: object) -> str:
    if not isinstance(text, str):
        raise TypeError(f"{name} must be a string, not {type(text).__name__}.")
    if len(text) > MAX_CHARACTERS:
        raise ValueError(f"{name} has {len(text):,} characters; the limit is {MAX_CHARACTERS:,}.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"{name} has a broken character at position {error.start}.") from None
    return text


class Prompter:
    def __init__(
        self, tokenizer: Any, template: str | None, answer_type: str, cue: str, context: int | None
    ) -> None:
        if template not in (None, "auto") and "{question}" not in check_text("template", template):
            raise ValueError("template must be 'auto', None, or a string that holds {question}.")
        self._tokenizer, self._template, self._context = tokenizer, template, context
        ending = f"{cue}{{}}}}" if cue.endswith("{") else f"{cue} {{}}."
        self._instruction = f'Reason step by step, then end with "{_fill(ending, "...")}"'
        self._examples = [
            (question, f"{reasoning} {_fill(ending, answer)}")
            for question, reasoning, answer in _EXAMPLES[answer_type]
        ]

    def render(self, prompt: Prompt) -> Rendered:
        if isinstance(prompt, (list, tuple)):
            messages = _checked_messages(prompt)
            return replace(self._chat(messages), question=str(messages[-1].get("content") or ""))
        if not isinstance(prompt, str):
            kind = type(prompt).__name__
            raise TypeError(f"A prompt must be a string or a list of chat messages, not {kind}.")
        if not check_text("The prompt", prompt).strip():
            raise ValueError("The prompt is empty: give a question.")
        return replace(self._wrapped(prompt), question=prompt)

    def refuse_far_too_long(self, name: str, text: str) -> None:
        """Judged by its start, since tokenising all of it could take seconds."""
        if self._context and len(text) > (start := 16 * self._context):
            tokens = self._tokenizer.encode(text[:start], verbose=False)
            if len(tokens) > self._context + 16:  # the cut may have split a few
                raise ValueError(
                    f"{name} has over {len(tokens) - 16:,} tokens and the model's context is "
                    f"{self._context:,}: shorten it or choose another model."
                )

    def _wrapped(self, prompt: str) -> Rendered:
        if self._template is None:
            return self._plain(prompt)
        if self._template != "auto":
            return self._plain(self._template.replace("{question}", prompt))
        if self._tokenizer.chat_template:
            return self._chat(self._worked_chat(prompt))
        worked = "".join(f"Q: {question}\nA: {reply}\n\n" for question, reply in self._examples)
        return self._plain(f"{worked}Q: {prompt.strip()}\nA:", joiner=" ")

    def _worked_chat(self, question: str) -> list[Mapping[str, Any]]:
        messages: list[dict[str, str]] = []
        for example, reply in self._examples:
            messages.append({"role": "user", "content": example})
            messages.append({"role": "assistant", "content": reply})
        # Not a system message, which some templates refuse.
        messages[0]["content"] = f"{self._instruction}\n\n{messages[0]['content']}"
        return [*messages, {"role": "user", "content": question.strip()}]

    def _chat(self, messages: list[Mapping[str, Any]]) -> Rendered:
        if not self._tokenizer.chat_template:
            raise ValueError("This tokenizer has no chat template: give the prompt as a string.")
        try:
            text = self._tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=True
            )
        except TemplateError as error:
            raise ValueError(f"The model's chat template refused the messages: {error}") from None
        rendered = self._tokenised(check_text("The prompt", text), add_bos=False)
        return replace(rendered, messages=messages)

    def _plain(self, text: str, joiner: str = "") -> Rendered:
        bos = self._tokenizer.bos_token
        return self._tokenised(text, add_bos=not (bos and text.startswith(bos)), joiner=joiner)

    def _tokenised(self, text: str, *, add_bos: bool, joiner: str = "") -> Rendered:
        self.refuse_far_too_long("The prompt", text)
        tokens = self._tokenizer.encode(text, add_special_tokens=add_bos, verbose=False)
        eos = self._tokenizer.eos_token
        if tokens[-1:] == [self._tokenizer.eos_token_id] and not text.endswith(eos):
            tokens.pop()  # added by a tokenizer that was set up for training
        if not tokens:
            raise ValueError("The prompt has no tokens: check that the tokenizer is the model's.")
        return Rendered(text, tokens, joiner)


def _fill(ending: str, answer: str) -> str:
    before, _, after = ending.rpartition("{}")
    return before + answer + after


def _checked_messages(messages: Sequence[Any]) -> list[Mapping[str, Any]]:
    for i, message in enumerate(messages):
        if not isinstance(message, Mapping) or "role" not in message:
            raise TypeError(f"Message {i} must be a mapping with 'role' and 'content'.")
        check_text(f"The role of message {i}", message["role"])
        if not isinstance(message.get("content"), list) and "tool_calls" not in message:
            check_text(f"The content of message {i}", message.get("content"))
    if not any(str(message.get("content") or "").strip() for message in messages):
        raise ValueError("The prompt is empty: give at least one message with content.")
    return list(messages)
