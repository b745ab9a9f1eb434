"""Finds a path's final answer, and the place where its reasoning ends."""

import copy
import re
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, replace

from pyuqfast.answers import thoughts
from pyuqfast.answers.choices import Labels, lists_options
from pyuqfast.answers.cues import BUILT_IN_CUES, CuedStatement, before_space, cue_pattern
from pyuqfast.answers.json_field import JsonField
from pyuqfast.answers.numbers import format_number
from pyuqfast.answers.quantities import numbers_in
from pyuqfast.answers.reading import MAX_LENGTH, Reading, folded
from pyuqfast.answers.statement import StatementReader

DEFAULT_CUE = "The answer is"

_NEXT_EXAMPLE = re.compile(r"\n[ \t]{0,8}Q:")
_NEXT_TURN = re.compile(r"\n[ \t*#]{0,8}(?:Question|Problem|User|Human)(?: \d{1,3})?\*{0,2}:")
_ANY_FIELD = re.compile(r'(?P<field>"\w{1,40}" ?:)')
_ONLY_MARKUP = re.compile(r"[\W_]*")
_A_NAME = re.compile(
    r"\W*(?:[\w'’.-]{1,24}"
    r"|(?:[A-ZÀ-Þ][\w'’.-]* (?:(?:of|the|and|de|van|von) )*)+[A-ZÀ-Þ\d][\w'’.-]*)[\W_]*"
)
_OPTION_LINE = re.compile(r"\W{0,3}[A-J](?:[.):]|\W*$)")
_MOST_BARE_WORDS = 6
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
    unit: str = ""  # as in `Reading`
    unit_length: int = 0


class Extractor:
    def __init__(
        self, answer_type: str = "auto", cue: str | None = None, labels: Iterable[str] | None = None
    ) -> None:
        self.reader = StatementReader(answer_type, None if labels is None else Labels(labels))
        if cue is not None and not isinstance(cue, str):
            raise TypeError(f"cue must be a string, not {type(cue).__name__}.")
        if cue is not None and not cue.strip():
            raise ValueError("The cue is empty: give a phrase such as 'Result:', or None.")
        self.answer_type = answer_type
        self.labels = self.reader.labels.names if self.reader.labels else ()
        self.cue = DEFAULT_CUE if cue is None else cue.strip()
        self.cues = BUILT_IN_CUES if cue is None else cue_pattern(folded(self.cue))
        self.opened: thoughts.Marks | None = None

    def for_prompt(self, prompt: str, question: str) -> "Extractor":
        """For replies that may begin inside a thought, and may choose among options."""
        other = copy.copy(self)
        other.opened = thoughts.opened_by(prompt)
        other.reader = replace(self.reader, among_options=lists_options(question))
        return other

    def with_built_in_cues(self) -> "Extractor":
        other = copy.copy(self)
        other.cues = BUILT_IN_CUES
        return other

    def find(self, text: str, *, ended: bool = False, guess: bool = False) -> Found | None:
        """Once a text has `ended`, an answer may stand alone. To `guess` takes any last number."""
        first, last = self._own_part(text := folded(text))
        own, cues = text[:last], deque(self.cues.finditer(text, first, last), _MOST_CUES)
        if self.labels and not cues:  # a label shows by itself which field is the answer
            cues = deque(_ANY_FIELD.finditer(text, first, last), _MOST_CUES)
        doubtful, uncued = None, all(cue.lastgroup == "terse" for cue in cues)
        while cues:
            cue = cues.pop()
            statement = (JsonField if cue.lastgroup == "field" else CuedStatement)(own, cue)
            if (reading := statement.read(self.reader)) is None:
                continue
            if reading.answer is None:
                return None
            sure = not statement.is_doubtful(reading)
            complete_at = statement.complete_at(reading, ended=last < len(text)) if sure else None
            found = replace(_found(reading, *statement.span(reading)), complete_at=complete_at)
            if sure:
                return self._with_earlier_boxes(own, found, cue, cues)
            doubtful = doubtful or found
        if doubtful or not uncued:
            return doubtful
        alone = self._alone(own, first) if ended or guess or last < len(text) else None
        return alone or (
            _last_number(text, first, last) if guess and self.answer_type == "number" else None
        )

    def _with_earlier_boxes(
        self, text: str, found: Found, cue: re.Match[str], earlier: deque[re.Match[str]]
    ) -> Found | None:
        """Boxes that only "and" or commas part hold one answer, as two roots do."""
        parts, start = [found.answer], found.start
        while earlier and (box := CuedStatement(text, earlier[-1])).leads_to(cue):
            if (reading := box.read(self.reader)) is None or reading.answer is None:
                break
            parts, start, cue = [reading.answer, *parts], box.span(reading)[0], earlier.pop()
        if len(set(parts)) == 1:
            return found
        whole = None if self.labels else self.reader.read(", ".join(parts), alone=True)
        if whole is None or whole.answer is None:
            return None
        return Found(whole.answer, whole.kind, start, found.end, complete_at=found.complete_at)

    def _alone(self, text: str, first: int) -> Found | None:
        """An answer that is the whole reply. An option or a label may be its first or last line."""
        if not (reply := text[first:].strip()):
            return None
        start = text.index(reply, first)
        head, tail = reply.partition("\n")[0], reply.rpartition("\n")[2].lstrip()
        lines = [(start, reply)] if "\n" not in reply else []
        if not lines and (self.labels or self.answer_type == "choice"):
            is_list = len(re.findall(r"^\W{0,3}[A-J][.):]", reply[: 4 * MAX_LENGTH], re.M)) > 1
            lines = [] if is_list else [(start + len(reply) - len(tail), tail), (start, head)]
        for at, line in lines:
            reading = self.reader.read(line) if len(line) <= MAX_LENGTH else None
            if reading and reading.answer and self._stands_alone(line, reading):
                span = before_space(text, at + reading.start), at + reading.end
                return replace(_found(reading, *span), cued=False)
        return None

    def _stands_alone(self, line: str, reading: Reading) -> bool:
        if reading.kind == "choice" and _OPTION_LINE.match(line):
            return True
        rest = line[: reading.start] + line[reading.end + reading.unit_length :]
        if not _ONLY_MARKUP.fullmatch(rest) or line.endswith(("?", ",", "=")):
            return False
        if reading.kind != "text":
            return True
        # A short sentence such as "Who knows" is an answer only if text is what was asked for.
        short = len(line.split()) <= _MOST_BARE_WORDS
        return short and (self.answer_type == "text" or bool(_A_NAME.fullmatch(line)))

    def is_over(self, text: str) -> bool:
        """Whether the text has a complete answer, or has gone on past its turn."""
        found = self.find(text)
        return bool(found and found.complete_at) or self._own_part(folded(text))[1] < len(text)

    def _own_part(self, text: str) -> tuple[int, int]:
        """The span after any thinking, and before the turn ends or another question is invented."""
        first, last = thoughts.reply_start(text, self.opened)[0], len(text)
        begun = last - len(text[first:].lstrip())
        for pattern in _NEXT_EXAMPLE, thoughts.END_OF_TURN:
            last = end.start() if (end := pattern.search(text, begun, last)) else last
        # A model may restate the question under such a heading, but not after its answer.
        if _NEXT_TURN.search(text, first, last) and (cue := self.cues.search(text, first, last)):
            last = turn.start() if (turn := _NEXT_TURN.search(text, cue.end(), last)) else last
        return first, last

    def with_cue(self, text: str) -> str:
        """An answerless `text`, continued so that an answer comes next."""
        if thinking := thoughts.reply_start(text, self.opened)[1]:
            return thoughts.closed(text, thinking) + self.cue
        text = text[: self._own_part(folded(text))[1]].rstrip()
        tail = folded(text[-99:])
        if any(cue.end() == len(tail) for cue in self.cues.finditer(tail)):
            return text
        return f"{text}\n{self.cue}" if text else self.cue


def _found(reading: Reading, start: int, end: int) -> Found:
    assert reading.answer
    return Found(
        reading.answer, reading.kind, start, end, True, None, reading.unit, reading.unit_length
    )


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


def extract_answer(
    text: str,
    *,
    answer_type: str = "auto",
    cue: str | None = None,
    labels: Iterable[str] | None = None,
) -> str | None:
    """Return the normal form of the answer after the last cue in `text`, or None.

    With no cue in the text, it takes an answer that stands alone, and ``answer_type="number"`` the
    last number. `cue` is a phrase to look for in place of the built-in ones. With `labels`, the
    answer is one of those.
    """
    if not isinstance(text, str):
        raise TypeError(f"text must be a string, not {type(text).__name__}.")
    found = Extractor(answer_type, cue, labels).find(text, guess=True)
    return found.answer if found else None
