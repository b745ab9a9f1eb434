"""Calls of tools in a reply, in the format that the model's own chat template writes."""

import functools
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from pyuqfast.errors import InputError
from pyuqfast.parsing import json_tree
from pyuqfast.parsing.json_tree import Node
from pyuqfast.prompts.tools import ARGUMENTS, CALL_IDS, NAME

_SHOWN = re.compile(r"(.*?)Zq7tool(.*?)Zq7a(.*?)Zq7x(.*?)Zq7b.*?Zq7y", re.S)
_OPENS_JSON = re.compile(r'\[?\{\s*"name": ?"$')
_MARK = r"<\|?/?\w+\|?>|\[[A-Z_]+\]"
_NAMED = re.compile(rf"([\w.-]+)(?:{_MARK}|\W)")
# What may stand around calls and is no text: marks, a channel's name, a fence, or a separator.
_WRAPPING = rf"(?:<\|(?:channel|start)\|>\w+|{_MARK}|```(?:json)?|[\s\[\],;])*+"
_IS_WRAPPING = re.compile(_WRAPPING).fullmatch
_CLOSING_WRAPPING = re.compile(_WRAPPING.replace(r"\],;", "") + r"\Z")
_A_MARK = re.compile(_MARK).match
_TO_NEXT_MARK = re.compile(r">?\s*<[^<>]+>")
_LEADING_WRAPPING = re.compile(r"\s*(?:```(?:json)?\s*)?")
_SPACE = re.compile(r"\s*")
_SEPARATOR = re.compile(r"[\s,;]*")
_NAME_IN_JSON = re.compile(r'"name"\s*:\s*"([\w.-]{1,200})"')
_BEGINS_A_CALL = re.compile(r'\s*\{\s*"name"')
_ESCAPED = re.compile(r"\\u[dD][89abAB]..\\u....|\\u....|\\.|.", re.S)
_REACH = 120  # characters between a call's name and its arguments
_PYTHON = {"True": "true", "False": "false", "None": "null"}

_BESIDE_A_CALL = {"name", "arguments", "parameters", "id", "type", "index"}
_PIECE = re.compile(rf"\s+|{CALL_IDS[0]}|(?<=>)(?=<)|.", re.S)
_VALUE_ON_ITS_OWN_LINES = re.compile(r"[ \t]*\r?\n(?P<value>.*?)(?:\r?\n[ \t]*)?", re.S)

IsText = Callable[[str, str, str], bool]  # whether, for a tool's parameter, this text is a string


@functools.cache
def _loosely(shown: str) -> re.Pattern[str]:
    """Match what a template wrote, with any white space around its marks and any call's id."""
    pattern = ""
    for piece in _PIECE.findall(shown.strip()):
        if piece == CALL_IDS[0]:
            pattern += r"[\w.:-]*"
        else:
            pattern += re.escape(piece) if piece.strip() else r"\s*"
    return re.compile(pattern)


@dataclass(frozen=True)
class CallFormat:
    """After `opening` stands JSON that holds the name, or the name and then its arguments."""

    opening: str = ""
    is_json: bool = True
    quote: str = '"'  # of strings, where the arguments are an object
    # Where each argument has tags of its own: before its name, before its value, and after that.
    tags: tuple[str, str, str] | None = None
    closing: str = ""  # what follows the last of those tags, up to the end of its next mark
    next_opening: str = ""  # before the name of a further call, if that is not the whole opening

    @classmethod
    def shown_by(cls, text: str, two_calls: str | None = None) -> "CallFormat | None":
        """Learn a format from a template's rendering of the call. None if we cannot read it back.

        `two_calls` is its rendering of two in one reply, if it has one.
        """
        if not (shown := _SHOWN.match(text)):
            return None
        opening, to_name, to_value, between = shown.groups()
        if start := _OPENS_JSON.search(opening):
            found = cls(opening[: start.start()])
        elif to_name.rstrip('" \n').endswith("{"):
            found = cls(opening, False, to_value.partition(":")[2].strip())
        else:
            tag = _common_end(to_name, between)
            after_value = between.removesuffix(tag)
            closing = _TO_NEXT_MARK.match(text[shown.end() :].removeprefix(after_value))
            tags = tag, to_value, after_value
            found = cls(opening, False, tags=tags, closing=closing[0] if closing else "")
        if two_calls and not found.is_json:
            before_second = two_calls.split(NAME)[1]
            found = replace(found, next_opening=_common_end(opening, before_second))

        if not (found.is_json or (opening.strip() and found.quote and all(found.tags or "-"))):
            return None
        for count, rendering in enumerate(filter(None, [text, two_calls]), 1):
            read = [call.value for call in found.calls(rendering, 0, lambda *_: True)]
            if read != [{"name": NAME, "arguments": ARGUMENTS}] * count:
                return None
        return found

    def mark_in(self, text: str, first: int = 0) -> re.Match[str] | None:
        """Find the next mark that opens a call, if the format has one."""
        return _loosely(self.opening).search(text, first) if self.opening.strip() else None

    def calls(self, text: str, first: int, is_text: IsText) -> list[Node]:
        """Find calls, each with a `name` and `arguments`. Unreadable arguments are a string."""
        mark = self.mark_in(text, first)
        if mark is None:
            return _unmarked_calls(text, first)

        calls: list[Node] = []
        while mark:
            if self.is_json:
                calls += _calls_in_a_row(text, mark.end()) or [_unread(text, mark.end())]
            else:
                calls.append(self._named(text, mark.end(), is_text))
            mark = self._next_mark(text, max(calls[-1].end, mark.end()))
        return calls

    def _next_mark(self, text: str, start: int) -> re.Match[str] | None:
        if self.next_opening.strip():
            near = _loosely(self.next_opening).search(text, start, start + 2 * _REACH)
            if near:
                return near
        return self.mark_in(text, start)

    def before(self, text: str, call: Node) -> str:
        """Return what the reply says before a call, without the call's mark or wrapping."""
        text = text[: call.start]
        if mark := self.mark_in(text):
            text = text[: mark.start()]
        tail = _CLOSING_WRAPPING.search(text, max(len(text) - _REACH, 0))
        return text[: tail.start()] if tail else text

    def _named(self, text: str, start: int, is_text: IsText) -> Node:
        if not (named := _NAMED.match(text, start)):
            return _unread(text, start)
        name = Node(named[1], named.start(1), named.end())
        if self.tags:
            arguments = self._tagged(text, named.end(1), functools.partial(is_text, named[1]))
        else:
            arguments = self._object(text, named.end(1))
        return _call(name, arguments, name.start, max(named.end(1), arguments.end))

    def _object(self, text: str, start: int) -> Node:
        start = max(text.find("{", start, start + _REACH), start)
        try:
            return json_tree.parse(text, start, quote=self.quote)
        except ValueError:
            return _up_to_a_mark(text, start)

    def _tagged(self, text: str, start: int, is_text: Callable[[str, str], bool]) -> Node:
        assert self.tags
        opening, middle, closing = (_loosely(tag).pattern for tag in self.tags)
        pattern = re.compile(rf"\s*{opening}([^\n<>]+?){middle}(.*?){closing}", re.S)
        has_own_lines = self.tags[1].endswith("\n")

        members: dict[str, Node] = {}
        at = start
        while (found := pattern.match(text, at)) and found[1].strip() not in members:
            name = found[1].strip()
            span = found.span(2)
            if _loosely(self.tags[0].lstrip(">")).search(found[2]):  # its closing tag is missing
                break
            if has_own_lines and (lines := _VALUE_ON_ITS_OWN_LINES.fullmatch(text, *span)):
                span = lines.span("value")
            written = text[slice(*span)]
            value = None if is_text(name, written) else _value(text, *span)
            members[name] = value or Node(written, span[0], found.end())
            at = found.end()

        is_closed = re.compile(rf"\s*(?:{_loosely(self.closing).pattern}|>?\s*\Z)").match(text, at)
        if not is_closed:  # it was cut off, or it holds more than was read
            following = self.mark_in(text, at)
            end = following.start() if following else len(text)
            return Node(text[start:end], start, end)
        return Node({name: node.value for name, node in members.items()}, start, at, members)


def call_format_of(example_calls: Sequence[str]) -> CallFormat:
    """Learn it from a template's examples. A template that writes no calls is asked for JSON."""
    if not example_calls:
        return CallFormat()
    if found := CallFormat.shown_by(*example_calls):
        return found
    raise InputError(
        f"This model calls tools in a format that cannot be read: {example_calls[0]!r:.160}. "
        "Ask for the arguments with a schema instead.",
        "tools",
    )


def _common_end(first: str, second: str) -> str:
    return os.path.commonprefix([first[::-1], second[::-1]])[::-1]  # noqa: RUF071


def _up_to_a_mark(text: str, start: int) -> Node:
    mark = re.compile(_MARK).search(text, start)
    end = mark.start() if mark else len(text)
    return Node(text[start:end], start, end)


def _unread(text: str, start: int) -> Node:
    """Stand in for a call that cannot be read, so that it is still there and is not valid."""
    arguments = _up_to_a_mark(text, start)
    named = _NAME_IN_JSON.search(arguments.value)
    name = Node(named[1] if named else "", start, start)
    return _call(name, arguments, start, arguments.end)


def _calls_in_a_row(text: str, start: int) -> list[Node]:
    """Read the JSON that begins here, and any that follows with no words in between."""
    calls: list[Node] = []
    at = _skip(_LEADING_WRAPPING, text, start)
    while text.startswith(("{", "["), at) and not _A_MARK(text, at):
        try:
            value = json_tree.parse(text, at)
        except ValueError:
            return [*calls, _unread(text, at)]
        for node in _items_of(value):
            calls.append(_as_a_call(node, text) or _unread(text, node.start))
        at = _skip(_SEPARATOR, text, value.end)
    return calls


def _skip(pattern: re.Pattern[str], text: str, start: int) -> int:
    match = pattern.match(text, start)
    return match.end() if match else start


def _unmarked_calls(text: str, first: int) -> list[Node]:
    """Find calls with no mark. They stand on lines of their own, and open or end the reply."""
    runs: list[list[Node]] = []
    for value in json_tree.values_in(text, first):
        if runs and _IS_WRAPPING(text, runs[-1][-1].end, value.start):
            runs[-1].append(value)
        else:
            runs.append([value])
    if not runs:
        return []

    opening = runs[0]
    final = runs[-1]
    rest_of_line, _, below = text[opening[-1].end :].partition("\n")
    if _IS_WRAPPING(text, first, opening[0].start) and _IS_WRAPPING(rest_of_line):
        calls = list(calls_among(opening, text))
        if calls and _BEGINS_A_CALL.match(below):  # and is no JSON, or it would be in the run
            calls.append(_unread(text, len(text) - len(below)))
        if calls:
            return calls

    lead = text[first : final[0].start].rpartition("\n")[2].rpartition(":")[2]
    if _IS_WRAPPING(lead.rpartition(". ")[2]) and _IS_WRAPPING(text, final[-1].end):
        return list(calls_among(final, text))
    return []


def _value(text: str, start: int, end: int) -> Node | None:
    start = _skip(_SPACE, text, start)
    if (word := text[start:end].rstrip()) in _PYTHON:
        return Node(json.loads(_PYTHON[word]), start, end)
    try:
        node = json_tree.parse(text, start)
    except ValueError:
        return None
    return None if text[node.end : end].strip() else node


def _call(name: Node, arguments: Node, start: int, end: int) -> Node:
    members = {"name": name, "arguments": arguments}
    return Node({label: node.value for label, node in members.items()}, start, end, members)


def calls_among(values: Iterable[Node], text: str) -> Iterator[Node]:
    """Pick out the calls among JSON values and the items of lists."""
    for value in values:
        for node in _items_of(value):
            if call := _as_a_call(node, text):
                yield call


def _as_a_call(node: Node, text: str) -> Node | None:
    """Llama's templates call the arguments `parameters`, and Granite writes them as a string."""
    members = node.members if isinstance(node.members, dict) else {}
    name = members.get("name")
    arguments = members.get("arguments") or members.get("parameters")
    if not (name and arguments and isinstance(name.value, str)):
        return None
    if members.keys() - _BESIDE_A_CALL or members.keys() >= {"arguments", "parameters"}:
        arguments = Node(text[node.start : node.end], node.start, node.end)  # some would go unread
        return _call(name, arguments, node.start, node.end)
    return _call(name, _unquoted(arguments, text), node.start, node.end)


def _unquoted(node: Node, text: str) -> Node:
    """The JSON that a string holds, with its places in the reply."""
    if not isinstance(node.value, str):
        return node
    places = [x.start() for x in _ESCAPED.finditer(text, node.start + 1, node.end)]

    def moved(one: Node) -> Node:
        members = one.members
        if isinstance(members, dict):
            members = {name: moved(x) for name, x in members.items()}
        elif members:
            members = [*map(moved, members)]
        label = places[one.label[0]], places[one.label[1]]
        return replace(
            one, start=places[one.start], end=places[one.end], members=members, label=label
        )

    inner = _value(node.value, 0, len(node.value))
    return moved(inner) if inner and isinstance(inner.value, dict) else node


def _items_of(value: Node) -> list[Node]:
    """Return the items of a list, or any other value by itself."""
    return value.members if isinstance(value.members, list) else [value]
