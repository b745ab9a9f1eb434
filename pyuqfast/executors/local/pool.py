"""The KV pool: for each node of the tree, a slot in every layer."""

import torch
from torch import Tensor

from pyuqfast._C import TokenTree
from pyuqfast.executors.local.transfer import to_device

HIDDEN_ROWS = -1  # the trunk's output is kept like one more layer


class KVPool:
    def __init__(self, tree: TokenTree) -> None:
        self.layers: dict[int, Tensor] = {}  # each [1, heads, slots, key size + value size]
        self.expected_slots = 0  # allocated at once, since growing copies the pool
        self._tree = tree

    @property
    def slot_bytes(self) -> int:
        return sum(t.shape[1] * t.shape[3] * t.element_size() for t in self.layers.values())

    def layer(self, number: int, heads: int, size: int, like: Tensor) -> Tensor:
        """The layer's tensor, grown if need be to have a slot for every node."""
        old, needed = self.layers.get(number), self._tree.slots
        wanted = like.dtype, like.device, heads, size
        if old is not None and (old.dtype, old.device, old.shape[1], old.shape[3]) != wanted:
            old = None  # the model was cast or moved
            self._tree.forget_forwarded()
        if old is None or old.shape[2] < needed:
            slots = 0 if old is None else old.shape[2]
            new = like.new_empty((1, heads, max(needed, self.expected_slots, slots * 3 // 2), size))
            if old is not None:
                new[:, :, :slots] = old
            self.layers[number] = new
        return self.layers[number]

    @torch.inference_mode()
    def keep_only(self, slots: list[int]) -> None:
        """These slots become the first and only ones."""
        old, self.layers, self.expected_slots = self.layers, {}, 0
        while slots and old:
            number, tensor = old.popitem()
            self.layers[number] = tensor.index_select(2, to_device(slots, tensor.device))
