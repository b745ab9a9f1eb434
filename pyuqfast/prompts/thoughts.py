"""How a model marks its thoughts. Only the reply after them counts."""

import functools
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from pyuqfast.records.completions import Completion


class Marks(NamedTuple):
    opening: str
    closing: str
    to_reply: str  # what ends an unfinished thought, as the family's template writes it

    def closing_in(self, text: str) -> re.Match[str] | None:
        return re.search(_closing_pattern(self), text)


_HARMONY_REPLY = "<|channel|>final<|message|>"
# gpt-oss also leaves its thought to call a tool, and then never opens the final channel.
_HARMONY_CALL = r"<\|end\|><\|start\|>assistant(?= to=|<\|channel\|>commentary)"
_TAGS = "think", "thinking", "thought", "reasoning", "mm:think", "longcat_think"
_KNOWN = (
    *(Marks(f"<{tag}>", f"</{tag}>", f"\n</{tag}>\n\n") for tag in _TAGS),
    Marks("<seed:think>", "</seed:think>", "</seed:think>"),
    Marks("[THINK]", "[/THINK]", "[/THINK]"),
    Marks("◁think▷", "◁/think▷", "◁/think▷"),
    Marks("<|channel|>analysis", _HARMONY_REPLY, f"<|end|><|start|>assistant{_HARMONY_REPLY}"),
    Marks("<|channel>thought", "<channel|>", "\n<channel|>"),
    Marks("<|START_THINKING|>", "<|END_THINKING|>", "<|END_THINKING|><|START_RESPONSE|>"),
    Marks("<|begin_of_thought|>", "<|end_of_thought|>", "\n<|end_of_thought|>\n\n"),
    Marks("<|inner_prefix|>", "<|inner_suffix|>", "<|inner_suffix|>"),
    *(
        Marks(
            f"Here{verb} my thought process:",
            f"Here{verb} my response:",
            f"\nHere{verb} my response:",
        )
        for verb in (" is", "'s")
    ),
)
# A tag that is named for thinking. Its closing tag has a slash before the name.
_NAMED_FOR_THINKING = re.compile(
    r"([<\[◁]\|?)([\w:]*(?:think|thought|reason)[\w:]*\|?[>\]▷])", re.I
)


def marks_among(texts: Iterable[str]) -> list[Marks]:
    """The pairs of thinking tags in a model's chat template and added tokens."""
    text = "\n".join(texts)
    pairs = {(a + b, f"{a}/{b}") for a, b in _NAMED_FOR_THINKING.findall(text)}
    known = [marks for marks in _KNOWN if marks.closing in text]
    return known + [Marks(*pair, pair[1]) for pair in sorted(pairs) if pair[1] in text]


def _closing_pattern(marks: Marks) -> str:
    closing = re.escape(marks.closing)
    return f"{closing}|{_HARMONY_CALL}" if marks.closing == _HARMONY_REPLY else closing


@functools.cache
def _pattern(families: tuple[Marks, ...]) -> re.Pattern[str]:
    return re.compile("|".join(f"{re.escape(x.opening)}|{_closing_pattern(x)}" for x in families))


def _is_quoted(text: str, start: int, at: int) -> bool:
    """Whether a reply that begins at `start` is JSON, and this place is in one of its strings."""
    reply = text[start:at].lstrip().removeprefix("```json").lstrip()
    quotes = reply.replace("\\\\", "").replace('\\"', "").count('"')
    return reply.startswith(("{", "[")) and quotes % 2 == 1


@dataclass(frozen=True)
class Thoughts:
    """`opened` are the marks of a thought that the prompt has left open."""

    families: tuple[Marks, ...] = _KNOWN
    opened: Marks | None = None
    expected: Marks | None = None  # if the model's template or tokens have marks of their own

    def with_own(self, own: Sequence[Marks]) -> Self:
        known = {marks.opening for marks in self.families}
        families = self.families + tuple(marks for marks in own if marks.opening not in known)
        return replace(self, families=families, expected=next(iter(own), None))

    def after(self, prompt: str, begun: str = "") -> Self:
        """Some chat templates end by opening the thought. So may a reply that has been `begun`."""
        if begun:
            return replace(self, opened=self.reply_start(begun)[1])
        end = prompt.rstrip().removesuffix("<|message|>")
        return replace(self, opened=next((m for m in self.families if end.endswith(m[0])), None))

    def skipped(self, prompt: str) -> str:
        """What must follow a prompt for the reply to begin at once, with no thought."""
        if opened := self.after(prompt).opened:
            return opened.to_reply
        if not (marks := self.expected) or prompt.rstrip().endswith(
            tuple(m.closing for m in self.families)
        ):
            return ""
        return marks.closing if marks.closing == _HARMONY_REPLY else marks.opening + marks.to_reply

    def as_shown_by(self, replies: Iterable[str]) -> Self:
        """A reply that closes a thought which it never opened shows that the prompt opened it."""
        marks = (_pattern(self.families).search(text) for text in replies)
        firsts = {
            mark[0] for mark in marks if mark and not _is_quoted(mark.string, 0, mark.start())
        }
        shown = next((marks for marks in self.families if marks.closing in firsts), None)
        return replace(self, opened=self.opened or shown)

    def reply_start(self, text: str) -> tuple[int, Marks | None]:
        """Where the reply begins, and the marks of a thought that is still open at the end."""
        start = 0
        opened = self.opened
        for mark in _pattern(self.families).finditer(text):
            if opened or not _is_quoted(text, start, mark.start()):
                start = mark.end()
                opened = next((m for m in self.families if m[0] == mark[0]), None)
        return (len(text) if opened else start), opened

    def may_open(self, text: str) -> bool:
        """Whether more text could turn all of this into an opening mark."""
        return any(marks.opening.startswith(text.lstrip()) for marks in self.families)

    def leading(self, text: str) -> tuple[Marks | None, int | None]:
        """The marks of a thought with which the text begins, and the place after its closing."""
        start = text.lstrip()
        marks = self.opened or next((m for m in self.families if start.startswith(m[0])), None)
        if marks is None:
            return None, 0
        closing = marks.closing_in(text)
        return marks, closing.end() if closing else None

    def split(self, text: str) -> tuple[str, str]:
        """The thought and the reply, without their marks."""
        start = self.reply_start(text)[0]
        thought = _pattern(self.families).sub("", text[:start])
        thought = re.sub(r"<\|start\|>assistant|<\|(?:message|end)\|>", "", thought)
        return thought.strip(), text[start:].strip()

    def going_on(self, paths: list[Completion], prompt: str) -> list[Completion]:
        """Where the prompt has opened a thought, a path from outside must go on from there.

        It may repeat the opening mark. Or a server may have dropped the thought, which is assumed
        of a finished path with no marks, unless another path shows that thoughts were kept.
        """
        if not (marks := self.opened):
            return paths
        written = prompt.rpartition(marks.opening)[2]  # after the mark, such as a new line
        repeats = [path.text.lstrip().startswith(marks.opening) for path in paths]
        are_kept = any(
            marks.closing in p.text and not r for r, p in zip(repeats, paths, strict=True)
        )

        def fitted(path: Completion, repeats: bool) -> str:
            if repeats:
                return path.text.lstrip().removeprefix(marks.opening).removeprefix(written)
            return path.text if are_kept or path.cut_off else marks.to_reply + path.text

        return [p._replace(text=fitted(p, r)) for r, p in zip(repeats, paths, strict=True)]


def closed(text: str, marks: Marks) -> str:
    """An unfinished thought, without any half character or half mark at its end, and its close."""
    return text.rstrip("\ufffd").rstrip().removesuffix("<|end|>") + marks.to_reply
