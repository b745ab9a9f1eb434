"""Cuts a prompt's replies at each field, so that every field can be voted on and scored."""

import itertools
import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from pyuqfast.errors import InputError
from pyuqfast.kinds.fields.groups import (
    Choice,
    FieldPath,
    FieldPaths,
    LengthPaths,
    LoggedLengths,
    lacks_the_field,
)
from pyuqfast.kinds.fields.leaves import Leaf, leaves, most_agreed
from pyuqfast.kinds.fields.reader import TypedPath
from pyuqfast.kinds.fields.schema import MAX_FIELDS, Schema
from pyuqfast.method.events import Spelling
from pyuqfast.method.groups import Group, LoggedPaths, ModelPaths
from pyuqfast.method.paths import Found, Reasoning, status_of
from pyuqfast.method.reply_tokens import ReplyTokens
from pyuqfast.method.steps import Part
from pyuqfast.method.vote import ABSENT
from pyuqfast.parsing.endings import CLOSED
from pyuqfast.parsing.json_tree import Node, dumps
from pyuqfast.parsing.reading import before_space

_MOST_TIED = 3  # objects that are scored, of those that agree equally with the others
_MOST_OPTIONS = 256


class Value(NamedTuple):
    """A valid object, and the path that wrote it."""

    path: Reasoning
    tree: Node


def tree_in(path: Reasoning) -> Node | None:
    return path.tree if isinstance(path, TypedPath) else None


def values_of(paths: Sequence[Reasoning]) -> list[Value]:
    return [Value(path, tree) for path in paths if (tree := tree_in(path))]


def whole_text(path: Reasoning) -> str:
    return path.written.text if path.written else path.text


class Splitter:
    """Splits one model's replies into their fields."""

    def __init__(self, whole: Group, schema: Schema) -> None:
        self._whole = whole
        self._is_call = schema.tools is not None
        self._is_json = schema.call_format.is_json
        self._reply_tokens: dict[int, ReplyTokens] = {}

    def best(self) -> list[Value]:
        """Find the objects that agree most with the others."""
        values = {one.tree: one for one in values_of(sorted(self._whole.paths, key=whole_text))}
        return [values[tree] for tree in most_agreed(list(values))[:_MOST_TIED]] if values else []

    def root(self, tree: Node) -> Node:
        """A lone tool call stands for the list that holds it."""
        calls = tree.members if self._is_call and isinstance(tree.members, list) else []
        return calls[0] if len(calls) == 1 else tree

    def parts(self, own: Value) -> dict[str, tuple[Leaf, Part]]:
        """Make a part of each field of an object, by the field's name."""
        others = [tree_in(path) for path in self._whole.paths]
        fields = list(itertools.islice(leaves(own.tree, others), MAX_FIELDS + 1))
        if len(fields) > MAX_FIELDS:
            message = f"The reply has over {MAX_FIELDS:,} fields: split the schema."
            raise InputError(message, "schema")

        is_a_lone_call = self.root(own.tree) is not own.tree
        if is_a_lone_call and all(count is None or count.value == 1 for count in fields[-1].others):
            fields.pop()  # the number of calls, where no path makes more than one
        parts = {}
        for leaf in fields:
            name = leaf.name.removeprefix("[0].") if is_a_lone_call else leaf.name
            named = _with_value(own.path, leaf.own, leaf.keys[0])
            parts[name] = leaf, Part(self._group(leaf), named, self._options(leaf))
        return parts

    def _options(self, leaf: Leaf) -> Sequence[Spelling]:
        """An enum's values are candidates whether or not a path wrote them."""
        keys = leaf.own.options if leaf.own and self._is_json and self._whole.has_model else ()
        return [Spelling(key, key, _kind(json.loads(key))) for key in keys[:_MOST_OPTIONS]]

    def _group(self, leaf: Leaf) -> Group:
        whole = self._whole
        paths: list[Reasoning] = list(map(_with_value, whole.paths, leaf.others, leaf.keys[1:]))
        if isinstance(whole, LoggedPaths):
            logged = LoggedLengths if leaf.is_length else LoggedPaths
            return logged(paths, whole.question, whole.logprobs)

        assert isinstance(whole, ModelPaths)
        parents = leaf.parents if self._is_json and leaf.parents else [None] * len(paths)
        objects = list(zip([leaf.parent, *parents], [leaf.own, *leaf.others], strict=True))
        with_it = [parent for parent, node in objects if parent and node]
        may_be_left_out = any(parent and not node for parent, node in objects)

        choices = {}
        for i, (path, parent) in enumerate(zip(paths, parents, strict=True)):
            if not path.found:
                continue
            tokens = self._tokens_of(whole, i)
            gap = None
            if parent and may_be_left_out:
                gap = _gap_for(path.text, parent, str(leaf.label), with_it[0])
                choices[i] = Choice(*tokens.before(gap.place), gap.adding, gap.skipping)
            paths[i] = _cut(path, tokens, gap)
        scored = LengthPaths if leaf.is_length else FieldPaths
        return scored(paths, whole.question, whole.reader, choices, leaf.absent)

    def _tokens_of(self, whole: ModelPaths, i: int) -> ReplyTokens:
        if i not in self._reply_tokens:
            written = whole.paths[i].written
            assert written
            self._reply_tokens[i] = ReplyTokens(whole.reader, written.text, written.tokens)
        return self._reply_tokens[i]


def _kind(value: Any) -> str:
    return "json_number" if type(value) in (int, float) else CLOSED


def _with_value(path: Reasoning, node: Node | None, key: str) -> FieldPath:
    """Give a path one of its values as its answer. A path that is not valid casts no vote."""
    text = whole_text(path)
    found = None
    if node:
        found = Found(key, _kind(node.value), before_space(text, node.start), node.end)
    elif tree_in(path):
        found = Found(key, ABSENT, 0, 0)
    drawn = path.written.tokens if path.written else None
    return FieldPath(text, status_of(found), found, drawn=drawn)


class _Gap(NamedTuple):
    """Where an object has a field or would have it, and the texts that add it and skip it."""

    place: int
    adding: str
    skipping: str


def _cut(path: Reasoning, tokens: ReplyTokens, gap: _Gap | None) -> Reasoning:
    """Cut a path where its value begins. One that lacks the field is made to name it."""
    assert path.found and isinstance(path, FieldPath)
    if not lacks_the_field(path):
        start = path.found.start
        end = path.found.end
        stem, rest = tokens.before(start)
    elif gap:
        start = gap.place - 1
        end = gap.place
        stem, rest = tokens.before(gap.place)
        rest += gap.adding
    else:
        start = len(path.text) - 1
        end = len(path.text)
        stem = []
        rest = ""
    space = " " if lacks_the_field(path) or path.text[start] == " " else ""
    value_span = tokens.span(start, end)
    return replace(
        path, stem=stem, rest=rest, gap=space, tokens=tokens.tokens, value_span=value_span
    )


def _gap_for(text: str, parent: Node, label: str, model: Node) -> _Gap:
    """If `parent` lacks the field, it belongs where the object `model` has it."""
    assert isinstance(parent.members, dict) and isinstance(model.members, dict)
    members = parent.members
    order = members if label in members else model.members
    earlier = set(itertools.takewhile(lambda name: name != label, order))
    count = max((n for n, name in enumerate(members, 1) if name in earlier), default=0)
    nodes = list(members.values())

    # Both texts have the object's own white space.
    lead = text[parent.start + 1 : nodes[0].label[0]] if nodes else ""
    if count and len(nodes) > 1:
        lead = text[nodes[0].end : nodes[1].label[0]]
    elif count:
        lead = f",{lead or ' '}"

    if later := [name for name in list(members)[count:] if name != label]:
        skipping = f"{lead}{dumps(later[0])}:"
    else:
        skipping = text[nodes[-1].end : parent.end] if nodes else "}"
    place = nodes[count - 1].end if count else parent.start + 1
    return _Gap(place, f"{lead}{dumps(label)}:", skipping)
