"""Lines up the fields of several JSON values.

Objects match by name, lists of plain values by place, and sets and lists of objects by content.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pyuqfast.parsing.json_tree import Node, dumps

MISSING = "missing"  # stands for a field that an object lacks. No JSON value has this text.
_MOST_HOLDERS = 16  # a value that more items share does little to tell them apart
_PLAIN_NAME = re.compile(r"[^.\[\]]+")
_INDEX = re.compile(r'\[\d+\]|(\["(?:[^"\\]|\\.)*"\])')


class Leaf(NamedTuple):
    """A field with no fields inside it. A node is None where a value lacks the field."""

    name: str  # such as items[0].price
    own: Node | None
    others: Sequence[Node | None]
    label: str | None = None  # its name in its object
    parent: Node | None = None  # that object
    parents: Sequence[Node | None] = ()  # the same, in each of the others that has it
    absent: str = MISSING  # the key that it has where it is left out: that of its default
    is_length: bool = False  # of a list

    def key(self, node: Node | None, parent: Node | None) -> str:
        if node:
            return node.key
        return self.absent if parent else MISSING

    @property
    def keys(self) -> list[str]:
        """The field's key in its own value, and then in each of the others."""
        parents = self.parents or [None] * len(self.others)
        return [*map(self.key, [self.own, *self.others], [self.parent, *parents])]


def key_of(node: Node | None) -> str:
    return node.key if node else MISSING


def general_name(name: str) -> str:
    """Return the name that all the items of a list share, such as ``items[].price``."""
    return _INDEX.sub(lambda index: index[1] or "[]", name)


def leaves(own: Node, others: Sequence[Node | None] = (), name: str = "") -> Iterator[Leaf]:
    """Yield the leaves of `own`, and the fields that its objects lack and one of the others has."""
    if not own.members:
        yield Leaf(name, own, others)
    elif isinstance(own.members, list):
        matches = [_matched(own, other) for other in others]
        for i, item in enumerate(own.members):
            yield from leaves(item, [some.get(i) for some in matches], f"{name}[{i}]")
        yield Leaf(_joined(name, "length"), _length(own), [*map(_length, others)], is_length=True)
    else:
        members = [o.members if o and isinstance(o.members, dict) else None for o in others]
        parents = [None if m is None else o for o, m in zip(others, members, strict=True)]
        lacking = sorted({label for m in members for label in m or ()} - own.members.keys())
        for label in *own.members, *lacking:
            node = own.members.get(label)
            nodes = [(fields or {}).get(label) for fields in members]
            inner = _joined(name, label)
            if node and node.members:
                yield from leaves(node, nodes, inner)
            else:
                defaults = (x.defaults[label] for x in (own, *parents) if x and label in x.defaults)
                yield Leaf(inner, node, nodes, label, own, parents, next(defaults, MISSING))


def _length(node: Node | None) -> Node | None:
    """Make a node for a list's length, which counts as written where the list closes."""
    if node and isinstance(node.members, list):
        return Node(len(node.members), node.end - 1, node.end)
    return None


def _joined(name: str, label: str) -> str:
    if not _PLAIN_NAME.fullmatch(label):
        return f"{name}[{dumps(label)}]"
    return f"{name}.{label}" if name else label


def content(node: Node) -> Counter[tuple[str, str]]:
    """Count the names and values of the leaves. Only an ordered list's names have indexes."""
    return Counter(_content(node, ""))


def _content(node: Node, name: str) -> Iterator[tuple[str, str]]:
    if not node.members:
        yield name, node.key
    elif isinstance(node.members, list):
        is_in_order = _is_in_order(node)
        for i, item in enumerate(node.members):
            yield from _content(item, f"{name}[{i if is_in_order else ''}]")
    else:
        yield from ((_joined(name, label), key) for label, key in node.defaults.items())
        for label, member in node.members.items():
            yield from _content(member, _joined(name, label))


def _is_in_order(node: Node) -> bool:
    return not (node.is_set or any(isinstance(item, dict) for item in node.value))


def _matched(own: Node, other: Node | None) -> dict[int, Node]:
    """Pair the index of each item with the equal item of `other`, or else with the most alike."""
    items = own.members
    if not (other and isinstance(other.members, list) and isinstance(items, list)):
        return {}
    free = dict(enumerate(other.members))
    if _is_in_order(own):
        return free

    found: dict[int, Node] = {}
    places_by_key = defaultdict(list)
    for j in reversed(free):
        places_by_key[free[j].key].append(j)
    for i, item in enumerate(items):
        if places := places_by_key[item.key]:
            found[i] = free.pop(places.pop())

    holders = defaultdict(list)
    for j, node in free.items():
        for field in content(node):
            holders[field].append(j)
    shared_fields: Counter[tuple[int, int]] = Counter()
    for i, item in enumerate(items):
        if i not in found:
            for field in content(item):
                shared_fields.update((i, j) for j in holders[field][:_MOST_HOLDERS])
    for i, j in sorted(shared_fields, key=lambda pair: (-shared_fields[pair], pair)):
        if i not in found and j in free:
            found[i] = free.pop(j)

    # Items that have nothing in common are rivals for one place.
    unmatched = [i for i in range(len(items)) if i not in found]
    return found | dict(zip(unmatched, free.values(), strict=False))


def most_agreed(values: Sequence[Node]) -> list[Node]:
    """Return the distinct values that differ from all the others in the fewest fields."""
    contents = [
        {(*field, copy) for field, count in content(value).items() for copy in range(count)}
        for value in values
    ]
    holders = Counter(field for some in contents for field in some)
    scores = [sum(2 * holders[field] - len(values) for field in some) for some in contents]
    most = max(scores)
    best = {v.key: v for v, score in zip(values, scores, strict=True) if score == most}
    copies = Counter(value.key for value in values)
    return [best[key] for key in sorted(best, key=lambda key: (-copies[key], key))]
