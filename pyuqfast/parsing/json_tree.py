"""JSON in a reply, as a tree that knows where each value is written."""

import decimal
import functools
import json
import math
import re
import unicodedata
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from pyuqfast.errors import InputError

MAX_DEPTH = 32
_MOST_MEMBERS = 16_384
_MOST_FAILURES = 32  # brackets that open no JSON. Each may cost a pass over the text.
_SPACE = re.compile(r"[ \t\r\n]*")
_OPENING = re.compile(r'\{\s*["}]|\[')
_SCALARS = json.JSONDecoder()
_BARE_NAME = re.compile(r"[^\s:,{}]+")
_FLOAT_DIGITS = 15  # a float keeps so many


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
    """As a float's key, unless it has more digits than a float keeps."""
    number = number.normalize(decimal.Context(decimal.MAX_PREC))
    near = float(number)
    is_kept = math.isfinite(near) and decimal.Decimal(repr(near)) == number
    return Node(near, 0, 0).key if is_kept else str(number)


def dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)


def tree_of(value: Any) -> Node:
    return parse(dumps(value), 0)


def list_of(nodes: list[Node]) -> Node:
    """Values that stand one after another in a text."""
    return Node([node.value for node in nodes], nodes[0].start, nodes[-1].end, nodes)


def values_in(text: str, first: int = 0) -> Iterator[Node]:
    """The outermost objects and lists from `first` on, or the one value that fills that text."""
    start, failures = _skip(text, first), 0
    try:
        if not text[(whole := parse(text, start)).end :].strip():
            yield whole
            return
    except ValueError:
        pass
    while failures < _MOST_FAILURES and (opening := _OPENING.search(text, start)):
        try:
            yield (node := parse(text, opening.start()))
            start = node.end
        except json.JSONDecodeError as error:  # what it read lies inside a broken value
            start, failures = max(error.pos, opening.start() + 1), failures + 1
            if opening[0] != "[":  # an inner object must not pass for the reply
                start = _after_balanced(text, opening.start())


def _after_balanced(text: str, start: int) -> int:
    depth = 0
    for brace in re.compile(r'"(?:[^"\\\n]|\\.)*+"|[{}]').finditer(text, start):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return brace.end()
    return len(text)


def parse(text: str, start: int, depth: int = 0, quote: str = '"') -> Node:
    """The value that begins at `start`. Raises JSONDecodeError.

    With another `quote`, as in Gemma's calls, strings have no escapes and names need no quotes.
    """
    closer = {"{": "}", "[": "]"}.get(text[start : start + 1])
    if closer is None:
        return _scalar(text, start, quote)
    if depth == MAX_DEPTH:
        raise json.JSONDecodeError("Nested too deeply", text, start)
    named, items, at = dict[str, Node](), list[Node](), _skip(text, start + 1)
    while not text.startswith(closer, at):
        if len(named) + len(items) > _MOST_MEMBERS:
            raise InputError(f"The reply has a list or an object of over {_MOST_MEMBERS:,} fields.")
        if named or items:
            at = _skip(text, _after(",", text, at))
        if closer == "]":
            items.append(node := parse(text, at, depth + 1, quote))
        else:
            if (
                quote != '"'
                and not text.startswith(quote, at)
                and (x := _BARE_NAME.match(text, at))
            ):
                name = Node(x[0], *x.span())
            else:
                _after(quote, text, at)
                name = _scalar(text, at, quote)
            label = at, _after(":", text, _skip(text, name.end))
            node = parse(text, _skip(text, label[1]), depth + 1, quote)
            named.pop(name.value, None)  # the last one counts, and members stay in their order
            named[name.value] = replace(node, label=label)
        at = _skip(text, node.end)
    if closer == "]":
        return Node([item.value for item in items], start, at + 1, items)
    return Node({name: node.value for name, node in named.items()}, start, at + 1, named)


def _scalar(text: str, start: int, quote: str) -> Node:
    if quote != '"' and text.startswith("None", start):
        return Node(None, start, start + len("None"))
    if quote != '"' and text.startswith(quote, start):
        end = text.find(quote, start + len(quote))
        return Node(text[start + len(quote) : end], start, _after(quote, text, max(end, start + 1)))
    try:
        value, end = _SCALARS.raw_decode(text, start)
        if isinstance(value, str):
            value.encode()  # which fails for half of a surrogate pair
    except ValueError:
        raise json.JSONDecodeError("No value", text, start) from None
    if isinstance(value, float) and not math.isfinite(value):
        raise json.JSONDecodeError("Not a finite number", text, start)
    is_long = isinstance(value, float) and end - start > _FLOAT_DIGITS and value
    meaning = decimal_key(decimal.Decimal(text[start:end])) if is_long else None
    return Node(value, start, end, meaning=meaning)


def _skip(text: str, start: int) -> int:
    return match.end() if (match := _SPACE.match(text, start)) else start


def _after(mark: str, text: str, at: int) -> int:
    if not text.startswith(mark, at):
        raise json.JSONDecodeError(f"Expected {mark}", text, at)
    return at + len(mark)
