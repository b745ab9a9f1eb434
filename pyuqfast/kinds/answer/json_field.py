"""An answer that is the value of a JSON field."""

import json
import re
from dataclasses import dataclass, replace

from pyuqfast.kinds.answer.statement import StatementReader
from pyuqfast.parsing.reading import MAX_LENGTH, Reading, before_space

# The object may be unfinished, or not quite JSON, so only the value is read.
_VALUE = re.compile(
    r""""(?:[^"\\]|\\.)*"|'[^']*'|\[[^\n]*?\](?=\s*(?:\}|,\s*"\w+":|$))|[-\w][^,}\n]*"""
)
_AFTER_VALUE = re.compile(r"\s{0,16}[,}]")
_STRUCTURE = re.compile(r"""(?:"((?:[^"\\\n]|\\.){0,2000})"|'(\w{1,40})')(\s?:)?|[{}]""")
_IDENTIFIER = re.compile(
    r"0\d+|\+\d{7,}"
)  # in quotes, a postcode or a phone number and no quantity
_MOST_DEPTH = 32


@dataclass
class Object:
    """An outermost one."""

    end: int | None = None  # once it has closed


@dataclass(frozen=True)
class Place:
    path: tuple[str, ...]  # the field's name, after those of the fields that it lies in
    outermost: Object


def places(text: str, first: int) -> dict[int, Place]:
    """Where each field of the text's objects lies, by the end of its colon."""
    found, names, outermost, name = {}, list[str](), Object(), ""
    for token in _STRUCTURE.finditer(text, first):
        if token[0] == "{":
            outermost = outermost if names else Object()
            names.append(name)
        elif token[0] == "}" and names:
            name = names.pop()
            outermost.end = None if names else token.end()
        elif token[3] and 0 < len(names) <= _MOST_DEPTH:
            name = (token[1] or token[2] or "").lower()
            found[token.end()] = Place((*names[1:], name), outermost)
    return found


class JsonField:
    """The value of a JSON field that a cue names."""

    def __init__(self, text: str, cue: re.Match[str]) -> None:
        window = text[cue.end() : cue.end() + 2 * MAX_LENGTH]
        self._text, self._at = text, cue.end() + len(window) - len(window.lstrip())
        self._value, self._raw, self._quoted, self._end = "", "", False, self._at
        if value := _VALUE.match(window.lstrip()):
            self._quoted, self._end = value[0][0] in "\"'", self._at + value.end()
            self._raw = value[0][1:-1] if self._quoted else value[0].rstrip()
            # Models often leave LaTeX's backslashes single, and "\frac" is not a form feed.
            escaped = re.sub(
                r'\\(?:["\\/]|u[\da-fA-F]{4}|n(?![a-z]))',
                lambda m: json.loads(f'"{m[0]}"'),
                self._raw,
            )
            self._value = escaped.encode("utf-16", "surrogatepass").decode("utf-16", "replace")

    def read(self, reader: StatementReader) -> Reading | None:
        value = " ".join(self._value.split())
        if value.startswith('["'):  # ["B", "D"] is B and D
            value = value.strip("[]").replace('"', "")
        if value in ("", "null", "None") or len(value) > MAX_LENGTH:
            return None
        is_open = reader.answer_type in ("auto", "math") and not reader.labels
        if self._quoted and is_open and _IDENTIFIER.fullmatch(value):
            return Reading(value, "text", 0, len(self._raw))
        reading = reader.read(value, alone=True)
        if reading and value != self._raw:  # places in the value are not places in the text
            qualifier = reading.qualifier._replace(start=0, end=len(self._raw))
            return replace(reading, start=0, end=len(self._raw), qualifier=qualifier)
        return reading

    def span(self, start: int, end: int) -> tuple[int, int]:
        first = self._at + self._quoted
        return before_space(self._text, first + start), first + end

    def complete_at(self, reading: Reading, *, ended: bool) -> int | None:
        """After the object's closing brace if that comes next, and else after the value."""
        if following := _AFTER_VALUE.match(self._text, self._end):
            return following.end() if following[0].endswith("}") else self._end
        return self._end if ended else None
