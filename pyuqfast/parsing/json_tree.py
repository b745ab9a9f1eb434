"""Reads the JSON in a reply, and keeps where each value is written.

`parse` and `values_in` build trees of valid JSON. A path that is still being written has none, so
`field_places` and `draft_value` read single fields of an object that is unfinished or untidy.
"""

import decimal
import functools
import json
import math
import re
import unicodedata
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from pyuqfast.errors import InputError

MAX_DEPTH = 32
_MOST_MEMBERS = 16_384
# So many brackets may open no JSON. Each of them may cost a pass over the text.
_MOST_FAILURES = 32
_SPACE = re.compile(r"[ \t\r\n]*")
_OPENING = re.compile(r'\{\s*["}]|\[')
_SCALARS = json.JSONDecoder()
_BARE_NAME = re.compile(r"[^\s:,{}]+")
_FLOAT_DIGITS = 15  # A float keeps this many digits.
# A string, which is a name if a colon follows it, or a brace. A stray escaped quote opens nothing.
_STRUCTURE = re.compile(
    r"""(?P<string>"(?:[^"\\\n]|\\.)*+"|'\w{1,40}')(?P<colon>\s?:)?|[{}]|\\["]"""
)
_DRAFT_VALUE = re.compile(
    r""""(?:[^"\\]|\\.)*"|'[^']*'|\[[^\n]*?\](?=\s*(?:\}|,\s*"\w+":|$))|[-\w][^,}\n]*"""
)
# Models often leave LaTeX's backslashes single, so "\frac" holds no form feed.
_SURE_ESCAPE = re.compile(r'\\(?:["\\/]|u[\da-fA-F]{4}|n(?![a-z]))')


@dataclass(frozen=True, eq=False)
class Node:
    """``text[start:end]`` spells the value. In an object, `label` spans its name and colon."""

    value: Any
    start: int
    end: int
    members: "dict[str, Node] | list[Node] | None" = None
    label: tuple[int, int] = (0, 0)
    meaning: str | None = None  # the key of a plain value, where `value` does not show it
    defaults: Mapping[str, str] = field(default_factory=dict)  # keys of the fields that it lacks
    options: tuple[str, ...] = ()  # the keys of its enum
    is_set: bool = False

    @functools.cached_property
    def key(self) -> str:
        """JSON text that equal values share. ``1.0`` is ``1``, and ``"1"`` and ``true`` are not."""
        if self.meaning:
            return self.meaning
        if isinstance(self.members, dict):
            keys = {**self.defaults, **{name: node.key for name, node in self.members.items()}}
            return "{" + ", ".join(f"{dumps(name)}: {keys[name]}" for name in sorted(keys)) + "}"
        if isinstance(self.members, list):
            items = [node.key for node in self.members]
            return "[" + ", ".join(sorted(items) if self.is_set else items) + "]"
        if isinstance(self.value, str):  # an accent may be stored apart from its letter
            return dumps(unicodedata.normalize("NFC", self.value))
        is_whole = isinstance(self.value, float) and self.value.is_integer()
        return dumps(int(self.value) if is_whole and abs(self.value) < 1e16 else self.value)


def decimal_key(number: decimal.Decimal) -> str:
    """Return the key of the equal float, unless the number has more digits than a float keeps."""
    number = number.normalize(decimal.Context(decimal.MAX_PREC))
    near = float(number)
    is_kept = math.isfinite(near) and decimal.Decimal(repr(near)) == number
    return Node(near, 0, 0).key if is_kept else str(number)


def dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)


def tree_of(value: Any) -> Node:
    return parse(dumps(value), 0)


def list_of(nodes: list[Node]) -> Node:
    """Join values that stand one after another in a text into one list."""
    return Node([node.value for node in nodes], nodes[0].start, nodes[-1].end, nodes)


def values_in(text: str, first: int = 0) -> Iterator[Node]:
    """Yield the outermost objects and lists from `first` on, or the one value that fills it all."""
    start = _skip(text, first)
    try:
        whole = parse(text, start)
        if not text[whole.end :].strip():
            yield whole
            return
    except ValueError:
        pass
    failures = 0
    while failures < _MOST_FAILURES and (opening := _OPENING.search(text, start)):
        try:
            node = parse(text, opening.start())
        except json.JSONDecodeError as error:
            failures += 1
            # Skip what lies inside the broken value: an inner object must not pass for the reply.
            if opening[0] == "[":
                start = max(error.pos, opening.start() + 1)
            else:
                start = _end_of_object(text, opening.start())
        else:
            start = node.end
            yield node


def _end_of_object(text: str, start: int) -> int:
    depth = 0
    for token in _STRUCTURE.finditer(text, start):
        depth += {"{": 1, "}": -1}.get(token[0], 0)
        if not depth:
            return token.end()
    return len(text)


@dataclass
class OutermostObject:
    end: int | None = None  # None while the object is open.


class Place(NamedTuple):
    path: tuple[str, ...]  # The field's name comes after those of the fields that it lies in.
    outermost: OutermostObject


def field_places(text: str, first: int) -> dict[int, Place]:
    """Say where each field of the text's objects lies, by the end of its colon."""
    places = {}
    open_names: list[str] = []
    outermost = OutermostObject()
    name = ""
    for token in _STRUCTURE.finditer(text, first):
        if token[0] == "{":
            if not open_names:
                outermost = OutermostObject()
            open_names.append(name)
        elif token[0] == "}" and open_names:
            name = open_names.pop()
            if not open_names:
                outermost.end = token.end()
        elif token["colon"] and 0 < len(open_names) <= MAX_DEPTH:
            name = token["string"][1:-1].lower()
            places[token.end()] = Place((*open_names[1:], name), outermost)
    return places


class DraftValue(NamedTuple):
    """``text[start:end]`` spells the value with its quotes, and `written` lacks them."""

    start: int
    end: int
    written: str = ""
    is_quoted: bool = False

    @property
    def unescaped(self) -> str:
        text = _SURE_ESCAPE.sub(lambda escape: json.loads(f'"{escape[0]}"'), self.written)
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def draft_value(text: str, after_colon: int, most_characters: int) -> DraftValue:
    """Read the value that follows a colon, which may be in single quotes or in none."""
    window = text[after_colon : after_colon + most_characters]
    stripped = window.lstrip()
    start = after_colon + len(window) - len(stripped)
    value = _DRAFT_VALUE.match(stripped)
    if not value:
        return DraftValue(start, start)
    is_quoted = value[0][0] in "\"'"
    written = value[0][1:-1] if is_quoted else value[0].rstrip()
    return DraftValue(start, start + value.end(), written, is_quoted)


def parse(text: str, start: int, depth: int = 0, quote: str = '"') -> Node:
    """Parse the value that begins at `start`, or raise JSONDecodeError.

    With another `quote`, as in Gemma's calls, strings have no escapes and names need no quotes.
    """
    closer = {"{": "}", "[": "]"}.get(text[start : start + 1])
    if closer is None:
        return _scalar(text, start, quote)
    if depth == MAX_DEPTH:
        raise json.JSONDecodeError("Nested too deeply", text, start)
    named: dict[str, Node] = {}
    items: list[Node] = []
    at = _skip(text, start + 1)
    while not text.startswith(closer, at):
        if len(named) + len(items) > _MOST_MEMBERS:
            raise InputError(f"The reply has a list or an object of over {_MOST_MEMBERS:,} fields.")
        if named or items:
            at = _skip(text, _after(",", text, at))
        if closer == "]":
            node = parse(text, at, depth + 1, quote)
            items.append(node)
        else:
            name = _name(text, at, quote)
            after_colon = _after(":", text, _skip(text, name.end))
            node = parse(text, _skip(text, after_colon), depth + 1, quote)
            named.pop(name.value, None)  # The last one counts, and members stay in their order.
            named[name.value] = replace(node, label=(at, after_colon))
        at = _skip(text, node.end)
    if closer == "]":
        return Node([item.value for item in items], start, at + 1, items)
    return Node({name: node.value for name, node in named.items()}, start, at + 1, named)


def _name(text: str, start: int, quote: str) -> Node:
    may_be_bare = quote != '"' and not text.startswith(quote, start)
    if may_be_bare and (bare := _BARE_NAME.match(text, start)):
        return Node(bare[0], *bare.span())
    _after(quote, text, start)
    return _scalar(text, start, quote)


def _scalar(text: str, start: int, quote: str) -> Node:
    if quote != '"' and text.startswith("None", start):
        return Node(None, start, start + len("None"))
    if quote != '"' and text.startswith(quote, start):
        end = text.find(quote, start + len(quote))
        return Node(text[start + len(quote) : end], start, _after(quote, text, max(end, start + 1)))
    try:
        value, end = _SCALARS.raw_decode(text, start)
        if isinstance(value, str):
            value.encode()  # This fails for half of a surrogate pair.
    except ValueError:
        raise json.JSONDecodeError("No value", text, start) from None
    if isinstance(value, float) and not math.isfinite(value):
        raise json.JSONDecodeError("Not a finite number", text, start)
    is_long = isinstance(value, float) and end - start > _FLOAT_DIGITS and value
    meaning = decimal_key(decimal.Decimal(text[start:end])) if is_long else None
    return Node(value, start, end, meaning=meaning)


def _skip(text: str, start: int) -> int:
    space = _SPACE.match(text, start)
    return space.end() if space else start


def _after(mark: str, text: str, at: int) -> int:
    if not text.startswith(mark, at):
        raise json.JSONDecodeError(f"Expected {mark}", text, at)
    return at + len(mark)
