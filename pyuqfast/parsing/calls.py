"""Calls of tools in a reply, in the format that the model's own chat template writes."""

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

from pyuqfast.parsing import json_tree
from pyuqfast.parsing.json_tree import Node

# A template shows its format when it renders a call with these.
NAME, ARGUMENTS = "Zq7tool", {"Zq7a": "Zq7x", "Zq7b": "Zq7y"}
_SHOWN = re.compile(r"(.*?)Zq7tool(.*?)Zq7a(.*?)Zq7x(.*?)Zq7b.*?Zq7y", re.S)
_OPENS_JSON = re.compile(r'\[?\{\s*"name": ?"$')
_MARK = r"<\|?/?\w+\|?>|\[[A-Z_]+\]"
_NAMED = re.compile(rf"([\w.-]+)(?:{_MARK}|\W)")
# What may stand around calls and is no text: marks, a channel's name, a fence, or a separator.
_WRAPPING = rf"(?:<\|(?:channel|start)\|>\w+|{_MARK}|```(?:json)?|[\s\[\],;])*+"
_IS_WRAPPING = re.compile(_WRAPPING).fullmatch
_CLOSING_WRAPPING = re.compile(_WRAPPING.replace(r"\],;", "") + r"\Z")
_ESCAPED = re.compile(r"\\u[dD][89abAB]..\\u....|\\u....|\\.|.", re.S)
_REACH = 120  # characters between a call's name and its arguments
_PYTHON = {"True": "true", "False": "false", "None": "null"}

TakesText = Callable[[str, str], bool]  # whether a tool's parameter is a string


@dataclass(frozen=True)
class CallFormat:
    """After `opening` stands JSON that holds the name, or the name and then its arguments."""

    opening: str = ""
    is_json: bool = True
    quote: str = '"'  # of strings, where the arguments are an object
    # Where each argument has tags of its own: before its name, before its value, and after that.
    tags: tuple[str, str, str] | None = None

    @classmethod
    def shown_by(cls, text: str) -> "CallFormat | None":
        """`text` is a template's rendering of the call. None if we cannot read it back."""
        if not (shown := _SHOWN.match(text)):
            return None
        opening, to_name, to_value, between = shown.groups()
        if start := _OPENS_JSON.search(opening):
            found = cls(opening[: start.start()])
        elif to_name.rstrip('" \n').endswith("{"):
            found = cls(opening, False, to_value.partition(":")[2].strip())
        else:
            tag = os.path.commonprefix([to_name[::-1], between[::-1]])[::-1]  # noqa: RUF071
            found = cls(opening, False, tags=(tag, to_value, between.removesuffix(tag)))
        is_usable = found.is_json or (opening.strip() and found.quote and all(found.tags or "-"))
        read = found.calls(text, 0, lambda *_: True) if is_usable else []
        return (
            found if [x.value for x in read] == [{"name": NAME, "arguments": ARGUMENTS}] else None
        )

    def calls(self, text: str, first: int, takes_text: TakesText) -> list[Node]:
        """Each has a `name` and `arguments`. Arguments that cannot be read are a string."""
        mark = self.opening.strip()
        if mark and (at := text.find(mark, first)) >= 0:
            if self.is_json:
                return [*calls_among(json_tree.values_in(text, at + len(mark)), text)]
            return [*self._named(text, at, takes_text)]
        # With no mark, JSON is a call only where nothing but other calls comes after it.
        values = [*json_tree.values_in(text, first)]
        if not values or not _IS_WRAPPING(text, values[-1].end):
            return []
        return [*calls_among(values, text)]

    def before(self, text: str, call: Node) -> str:
        """What the reply says before that call."""
        text = text[: call.start]
        text = text.partition(mark)[0] if (mark := self.opening.strip()) else text
        tail = _CLOSING_WRAPPING.search(text, max(len(text) - _REACH, 0))
        return text[: tail.start()] if tail else text

    def _named(self, text: str, at: int, takes_text: TakesText) -> Iterator[Node]:
        mark = self.opening.strip()
        while at >= 0 and (named := _NAMED.match(text, at + len(mark))):
            name, start = Node(named[1], named.start(), named.end()), named.end(1)
            if self.tags:
                arguments = self._tagged(text, start, lambda key, x=name: takes_text(x.value, key))  # type: ignore[misc]
            else:
                arguments = self._object(text, start)
            yield _call(name, arguments, name.start, max(name.end, arguments.end))
            at = text.find(mark, arguments.end)

    def _object(self, text: str, start: int) -> Node:
        start = max(text.find("{", start, start + _REACH), start)
        try:
            return json_tree.parse(text, start, quote=self.quote)
        except ValueError:
            broken = re.split(_MARK, text[start:], maxsplit=1)[0]
            return Node(broken, start, start + len(broken))

    def _tagged(self, text: str, start: int, takes_text: Callable[[str], bool]) -> Node:
        assert self.tags
        # A model may put other white space around a tag than its template does.
        opening, middle, closing = (re.escape(x).replace("\\\n", r"\n?") for x in self.tags)
        pattern = re.compile(rf"{opening}([^\n<>]+?){middle}(.*?){closing}", re.S)
        members, at = dict[str, Node](), start
        while found := pattern.match(text, at):
            node, at = Node(found[2], found.start(2), found.end()), found.end()
            if not takes_text(found[1]):
                node = _value(text, *found.span(2)) or node
            members[found[1]] = node
        if re.compile(opening).match(text, at):  # it was cut off
            return Node(text[start:], start, len(text))
        return Node({name: node.value for name, node in members.items()}, start, at, members)


def _value(text: str, start: int, end: int) -> Node | None:
    if (word := text[start:end]) in _PYTHON:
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
    """Llama's templates call the arguments `parameters`, and Granite writes them as a string."""
    for value in values:
        for node in value.members if isinstance(value.members, list) else [value]:
            members = node.members if isinstance(node.members, dict) else {}
            name = members.get("name")
            arguments = members.get("arguments") or members.get("parameters")
            if name and arguments and isinstance(name.value, str):
                yield _call(name, _unquoted(arguments, text), node.start, node.end)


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
