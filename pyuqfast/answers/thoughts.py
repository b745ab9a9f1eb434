"""How each family of models marks its thoughts, and the end of its turn."""

import re
from typing import NamedTuple


class Marks(NamedTuple):
    opening: str
    closing: str
    to_reply: str  # what ends an unfinished thought, as the family's template writes it


_HARMONY_REPLY = "<|channel|>final<|message|>"
_FAMILIES = [
    *(
        Marks(f"<{tag}>", f"</{tag}>", f"\n</{tag}>\n\n")
        for tag in ("think", "thinking", "thought")
    ),
    Marks("<seed:think>", "</seed:think>", "</seed:think>"),
    Marks("[THINK]", "[/THINK]", "[/THINK]"),
    Marks("◁think▷", "◁/think▷", "◁/think▷"),
    Marks("<|channel|>analysis", _HARMONY_REPLY, f"<|end|><|start|>assistant{_HARMONY_REPLY}"),
    Marks("<|channel>thought", "<channel|>", "\n<channel|>"),
    Marks("<|START_THINKING|>", "<|END_THINKING|>", "<|END_THINKING|><|START_RESPONSE|>"),
    Marks("<|begin_of_thought|>", "<|end_of_thought|>", "\n<|end_of_thought|>\n\n"),
]
_OPENED_BY = {marks.opening: marks for marks in _FAMILIES}
_MARK = re.compile("|".join(re.escape(mark) for marks in _FAMILIES for mark in marks[:2]))

END_OF_TURN = re.compile(
    r"<(?:\|(?:im_end|eo[tms]\w*|end|return|(?i:end.?(?:of.?)?(?:text|turn|sentence|response)\w*))\|"
    r"|/s|eos|end_of_turn|turn\||seed:eos)>"
)


def reply_start(text: str, opened: Marks | None) -> tuple[int, Marks | None]:
    """Where the reply begins, and the marks of a thought that is still open at the end of `text`.

    `opened` are those of a thought that the prompt left open.
    """
    start = 0
    for mark in _MARK.finditer(text):
        start, opened = mark.end(), _OPENED_BY.get(mark[0])
    return (len(text) if opened else start), opened


def opened_by(prompt: str) -> Marks | None:
    """Some chat templates end by opening the thought themselves."""
    end = prompt.rstrip().removesuffix("<|message|>")
    return next((marks for marks in _FAMILIES if end.endswith(marks.opening)), None)


def after_opening(text: str, marks: Marks, prompt: str) -> str | None:
    """What `text` adds to a `prompt` that ends on an opening mark, if it begins with that too."""
    if not text.lstrip().startswith(marks.opening):
        return None
    written = prompt.rpartition(marks.opening)[2]  # after the mark, such as a new line
    return text.lstrip().removeprefix(marks.opening).removeprefix(written)


def may_open(text: str) -> bool:
    """Whether more text could turn all of this into an opening mark."""
    return any(opening.startswith(text.lstrip()) for opening in _OPENED_BY)


def closed(text: str, marks: Marks) -> str:
    """An unfinished thought, without any half character or half mark at its end, and its close."""
    return text.rstrip("\ufffd").rstrip().removesuffix("<|end|>") + marks.to_reply


def split(text: str, opened: Marks | None) -> tuple[str, str]:
    """The thought and the reply, without their marks."""
    start = reply_start(text, opened)[0]
    thought = re.sub(r"<\|start\|>assistant|<\|(?:message|end)\|>", "", _MARK.sub("", text[:start]))
    return thought.strip(), text[start:].strip()
