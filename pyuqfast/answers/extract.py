"""Finds a path's final answer, and the place where its reasoning ends."""

import re
from collections import deque
from dataclasses import dataclass

from pyuqfast import _checks
from pyuqfast.answers.cues import BUILT_IN_CUES, CuedStatement, before_space, cue_pattern
from pyuqfast.answers.numbers import format_number
from pyuqfast.answers.statement import (
    ANSWER_TYPES,
    MAX_LENGTH,
    normal_form,
    numbers_in,
)

DEFAULT_CUE = "The answer is"

_NEXT_EXAMPLE = re.compile(r"\n[ \t]{0,8}Q:")
_NEXT_TURN = re.compile(r"\n[ \t*#]{0,8}(?:Question|Problem|User|Human)(?: \d{1,3})?\*{0,2}:")
_MOST_CUES = 16  # tried from the last one back


@dataclass(frozen=True)
class Found:
    """``text[:start]`` is the reasoning, and ``text[start:end]`` spells the answer."""

    answer: str
    kind: str
    start: int
    end: int
    cued: bool = True
    # Where the answer's sentence ends, once no further text could change it.
    complete_at: int | None = None


class Extractor:
    """With `thinking`, a text begins inside a ``<think>`` block that its prompt opened."""

    def __init__(self, answer_type: str = "auto", cue: str | None = None) -> None:
        _checks.one_of("answer_type", answer_type, ANSWER_TYPES)
        if cue is not None and not isinstance(cue, str):
            raise TypeError(f"cue must be a string, not {type(cue).__name__}.")
        if cue is not None and not cue.strip():
            raise ValueError("The cue is empty: give a phrase such as 'Result:', or None.")
        self.answer_type = answer_type
        self.cue = DEFAULT_CUE if cue is None else cue.strip()
        self._cues = BUILT_IN_CUES if cue is None else cue_pattern(self.cue)

    def find(self, text: str, *, thinking: bool = False, guess: bool = False) -> Found | None:
        """With `guess`, a number needs no cue."""
        first, last = self.own_part(text, thinking=thinking)
        own, cues = text[:last], deque(self._cues.finditer(text, first, last), _MOST_CUES)
        doubtful = None
        for cue in reversed(cues):
            statement = CuedStatement(own, cue)
            reading = statement.read(self.answer_type)
            if reading is None:
                continue
            if reading.answer is None:
                return None
            sure = not statement.is_doubtful(reading)
            complete_at = statement.complete_at(reading, ended=last < len(text)) if sure else None
            start, end = statement.span(reading)
            found = Found(reading.answer, reading.kind, start, end, complete_at=complete_at)
            if sure:
                return found
            doubtful = doubtful or found
        uncued = not doubtful and all(cue.lastgroup == "terse" for cue in cues)
        if guess and uncued and self.answer_type == "number":
            return _last_number(text, first, last)
        return doubtful

    def own_part(self, text: str, *, thinking: bool = False) -> tuple[int, int]:
        """The span after any thinking, and before the model invents another question."""
        if _is_thinking(text, thinking):
            return len(text), len(text)
        first = text.rfind("</think>") + len("</think>") if "</think>" in text else 0
        example = _NEXT_EXAMPLE.search(text, len(text) - len(text[first:].lstrip()))
        last = example.start() if example else len(text)
        # A model may restate the question under such a heading, but not after its answer.
        cue = self._cues.search(text, first, last)
        turn = _NEXT_TURN.search(text, cue.end(), last) if cue else None
        return first, turn.start() if turn else last

    def with_cue(self, text: str, *, thinking: bool = False) -> str:
        """An answerless `text`, continued so that an answer comes next."""
        if _is_thinking(text, thinking):
            return f"{text.rstrip()}\n</think>\n\n{self.cue}"
        text = text[: self.own_part(text, thinking=thinking)[1]].rstrip()
        if any(cue.end() == len(text) for cue in self._cues.finditer(text, max(len(text) - 99, 0))):
            return text
        return f"{text}\n{self.cue}" if text else self.cue


def _is_thinking(text: str, opened_before: bool = False) -> bool:
    opening, closing = text.rfind("<think>"), text.rfind("</think>")
    return opening > closing or (opened_before and closing < 0)


def _last_number(text: str, first: int, last: int) -> Found | None:
    digit = re.search(r"\d", text[first:last][::-1])
    end = last - digit.start() if digit else last
    start = max(first, end - MAX_LENGTH)
    window = text[start : min(last, end + 32)]
    numbers = [(at, n) for at, n in numbers_in(window) if not (digit and n.in_words)]
    if not numbers or (numbers[-1][0] == 0 and start > first):
        return None
    at, number = numbers[-1]
    reasoning_end = before_space(text, start + at)
    return Found(format_number(number.value), "number", reasoning_end, start + number.end, False)


def extract_answer(text: str, *, answer_type: str = "auto", cue: str | None = None) -> str | None:
    """Return the normal form of the answer after the last cue in `text`, or None.

    With no cue in the text, ``answer_type="number"`` takes the last number. `cue` is a phrase to
    look for in place of the built-in ones.
    """
    if not isinstance(text, str):
        raise TypeError(f"text must be a string, not {type(text).__name__}.")
    found = Extractor(answer_type, cue).find(text, guess=True)
    return found.answer if found else None


def gold_answer(gold: object, answer_type: str) -> str | None:
    """The normal form of a reference: a value, or a worked solution that ends in its answer."""
    if isinstance(gold, bool):
        gold = str(gold)
    if isinstance(gold, str) and (found := Extractor(answer_type).find(gold)):
        return found.answer
    if isinstance(gold, str) and ("\n" in gold.strip() or len(gold) > MAX_LENGTH):
        return extract_answer(gold, answer_type=answer_type)
    return normal_form(gold, answer_type)
