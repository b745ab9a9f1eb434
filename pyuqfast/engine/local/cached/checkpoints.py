"""The places from which a sequence can go on. A recurrent state cannot be rewound.

An answer is scored from a few tokens before its path's end. So checkpoints lie close together near
each sequence's end and ever further apart behind it: going back by n tokens forwards at most about
n again, and a path of n tokens keeps about log n of them.
"""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from pyuqfast._C import TokenTree
from pyuqfast.engine.local.cached.caches import size_of

_SMALL_STATE_BYTES = 256 << 10


@dataclass(eq=False)
class Checkpoint:
    """The model's state after `node`, but for its keys and values."""

    node: int
    length: int
    lasting: bool  # it is not thinned out: a prompt or a given path ends here
    behind: list["Checkpoint"]  # those on its way that may be
    skeleton: Any = None
    tensors: list[Tensor] | None = None  # None while it exists only inside the model's last cache


class Checkpoints:
    def __init__(self, tree: TokenTree, state_bytes: int, most_bytes: int) -> None:
        self._tree = tree
        self._most_bytes = most_bytes
        # The least gap between two, and how many such gaps are kept before the gap doubles.
        self._gap, self._count = (1, 32) if state_bytes <= _SMALL_STATE_BYTES else (4, 2)
        self._by_node: dict[int, Checkpoint] = {}  # oldest first
        self._added_bytes = 0

    def at(self, node: int) -> Checkpoint | None:
        found = self._by_node.get(node)
        return found if found and self._is_current(found) else None

    def _is_current(self, checkpoint: Checkpoint) -> bool:
        try:  # its node may have been freed, and the number given to another
            return self._tree.has_keys([checkpoint.node])[0]
        except ValueError:
            return False

    def forget(self, nodes: list[int]) -> None:
        for node in nodes:
            self._by_node.pop(node, None)

    def is_worth_copying(self, checkpoint: Checkpoint) -> bool:
        return checkpoint.lasting or checkpoint.length % self._gap == 0

    def add(self, node: int, length: int, after: Checkpoint | None, *, lasting: bool) -> Checkpoint:
        behind = []
        earlier = list(after.behind) if after else []
        if after and not after.lasting:
            earlier.append(after)
        for one in earlier:
            gap = one.length & -one.length  # the largest power of two that divides it
            if (
                one.tensors is not None
                and gap >= self._gap
                and length - one.length < self._count * gap
            ):
                behind.append(one)
            elif self._by_node.get(one.node) is one:
                del self._by_node[one.node]
        self._by_node[node] = Checkpoint(node, length, lasting, behind)
        return self._by_node[node]

    def fill(self, checkpoint: Checkpoint, skeleton: Any, tensors: list[Tensor]) -> None:
        checkpoint.skeleton = skeleton
        checkpoint.tensors = tensors
        self._added_bytes += size_of(tensors)

    def trim(self) -> None:
        """Drop those of finished jobs, and then the oldest until the rest fit."""
        if self._added_bytes < self._most_bytes / 8:
            return
        current = filter(self._is_current, reversed(self._by_node.values()))
        room = self._most_bytes
        kept = set()
        self._added_bytes = 0
        for one in sorted(current, key=lambda one: not one.lasting):
            room -= size_of(one.tensors or ())
            if room >= 0 or one.tensors is None:
                kept.add(one)
        self._by_node = {node: one for node, one in self._by_node.items() if one in kept}
        for one in kept:
            one.behind = [other for other in one.behind if other in kept]
