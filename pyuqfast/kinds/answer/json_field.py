"""Reads an answer that is the value of a JSON field."""

import re
from dataclasses import replace

from pyuqfast.kinds.answer.statement import StatementReader
from pyuqfast.parsing.json_tree import draft_value
from pyuqfast.parsing.reading import MAX_LENGTH, Reading, before_space

_AFTER_VALUE = re.compile(r"\s{0,16}[,}]")
# In quotes, these digits are a postcode or a phone number, and no quantity.
_IDENTIFIER = re.compile(r"0\d+|\+\d{7,}")


class JsonField:
    """The value of a JSON field that a cue names."""

    def __init__(self, text: str, cue: re.Match[str]) -> None:
        self._text = text
        self._value = draft_value(text, cue.end(), 2 * MAX_LENGTH)

    def read(self, reader: StatementReader) -> Reading | None:
        written = self._value.written
        value = " ".join(self._value.unescaped.split())
        if value.startswith('["'):  # ["B", "D"] is B and D.
            value = value.strip("[]").replace('"', "")
        if value in ("", "null", "None") or len(value) > MAX_LENGTH:
            return None
        is_open = reader.answer_type in ("auto", "math") and not reader.labels
        if self._value.is_quoted and is_open and _IDENTIFIER.fullmatch(value):
            return Reading(value, "text", 0, len(written))
        reading = reader.read(value, alone=True)
        if reading and value != written:  # Places in the value are then not places in the text.
            qualifier = reading.qualifier._replace(start=0, end=len(written))
            return replace(reading, start=0, end=len(written), qualifier=qualifier)
        return reading

    def span(self, start: int, end: int) -> tuple[int, int]:
        first = self._value.start + self._value.is_quoted
        return before_space(self._text, first + start), first + end

    def complete_at(self, reading: Reading, *, ended: bool) -> int | None:
        """The answer ends after the object's closing brace if that is next, or after the value."""
        end = self._value.end
        following = _AFTER_VALUE.match(self._text, end)
        if following and following[0].endswith("}"):
            return following.end()
        return end if following or ended else None
