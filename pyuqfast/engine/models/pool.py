"""The KV pool: for each node of the tree, a slot in every layer."""

from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from pyuqfast._C import TokenTree
from pyuqfast.engine.kernels.history import History
from pyuqfast.engine.kernels.spec import Attention, Spec
from pyuqfast.engine.kernels.transfer import in_use, to_device

HIDDEN_ROWS = -1  # the trunk's output is kept like one more layer
TAPPED = -2  # and so is what a probe reads

_IDLE_BYTES = 128 << 20  # in free slots, which an idle pool may keep
_STEP_SLOTS = 1024  # the most that a step of sampling adds


class KVPool:
    def __init__(self, tree: TokenTree) -> None:
        self.layers: dict[int, Tensor] = {}  # each [1, heads, slots, key size + value size]
        self.history: History | None = None  # of the layers that have no keys and values
        self.expected_slots = 0  # allocated at once, since growing copies the pool
        self.budget = 0  # the slots that a full batch needs
        self._has_grown = False  # beyond the size that it got when a call first needed it
        self._idle_slots = 0  # that it kept when it last shrank
        self.graphs: WeakSet[Any] = WeakSet()  # sets of graphs that hold the addresses of `layers`
        self._tree = tree
        self._stream: torch.cuda.Stream | None = None

    def follow_last_step(self) -> None:
        """A step leaves a pass running on its stream, and the next caller may use another."""
        if (tensor := next(iter(self.layers.values()), None)) is not None and tensor.is_cuda:
            stream = torch.cuda.current_stream(tensor.device)
            if self._stream is not None and self._stream != stream:
                stream.wait_stream(self._stream)
            self._stream = stream

    def serve(self, spec: Spec) -> History | None:
        """Return the history of that decoder, if it has one."""
        layers = enumerate(layer.mixer for layer in spec.layers)
        if not (mixers := {n: x for n, x in layers if x and not isinstance(x, Attention)}):
            return None
        history = History(self._tree, mixers, self.graphs)
        if not (self.history and self.history.layout == history.layout):
            self._tree.forget_forwarded()
            self.history = history
        return self.history

    def _drop_graphs(self) -> None:
        for graphs in self.graphs:
            graphs.clear()

    @property
    def slot_bytes(self) -> int:
        return sum(t.shape[1] * t.shape[3] * t.element_size() for t in self.layers.values())

    @property
    def nbytes(self) -> int:
        others = self.history.layers.values() if self.history else ()
        return sum(x.nbytes for tensors in (self.layers.values(), *others) for x in tensors)

    @property
    def is_on_host(self) -> bool:
        return all(tensor.is_cpu for tensor in self.layers.values())

    def _grown(self, slots: int, needed: int) -> int:
        """Grow the slots by half, up to the budget. Only a job that is alone can need more."""
        ceiling = self.budget + _STEP_SLOTS
        most = ceiling if needed <= ceiling else needed + max(needed // 16, _STEP_SLOTS)
        return max(needed, self.expected_slots, min(slots * 3 // 2, most))

    def layer(self, number: int, heads: int, size: int, like: Tensor, spare: int = 0) -> Tensor:
        """The layer's tensor, grown if need be to have a slot for every node, and `spare` more."""
        old = self.layers.get(number)
        needed = self._tree.slots + spare
        wanted = like.dtype, like.device, heads, size
        if old is not None and (old.dtype, old.device, old.shape[1], old.shape[3]) != wanted:
            old = None  # the model was cast or moved
            self._tree.forget_forwarded()
        # On a CPU, free slots cost nothing, and growing early copies less.
        is_small = old is not None and old.is_cpu and 2 * old.shape[2] < self.expected_slots
        if old is None or old.shape[2] < needed or is_small:
            self._drop_graphs()
            slots = 0 if old is None else old.shape[2]
            new = like.new_empty((1, heads, self._grown(slots, needed), size))
            if old is not None:
                used = min(slots, self._tree.slots)
                new[:, :, :used] = in_use(old)[:, :, :used]
            self.layers[number] = new
            self._has_grown = self._has_grown or slots > self._idle_slots
            self.follow_last_step()
        return self.layers[number]

    def grow(self, spare: int = 0) -> None:
        """Grow every layer now, and not in the middle of a pass."""
        for number, tensor in self.layers.items():
            if tensor.shape[2] < self._tree.slots + spare:
                self.layer(number, tensor.shape[1], tensor.shape[3], tensor, spare)

    def leave_room(self, cached: int) -> None:
        """If a call made the pool grow, make room to repeat it beside a full prefix cache."""
        if self._has_grown:
            self.grow(spare=cached)
        if self.history and self.history.has_grown:
            self.history.grow(spare=0.25)
            self.history.has_grown = False
        self._has_grown = False

    def is_too_large_to_idle(self) -> bool:
        slots = max((tensor.shape[2] for tensor in self.layers.values()), default=0)
        if self.is_on_host:  # where slots that were never written take no memory
            slots = self._tree.slots
        is_wide = bool(self.history and self.history.is_too_large_to_idle)
        return is_wide or (slots - len(self._tree)) * self.slot_bytes > _IDLE_BYTES

    @torch.inference_mode()
    def keep_only(self, slots: list[int]) -> None:
        """Move these slots to the front, and drop all the others."""
        self.follow_last_step()
        old = self.layers
        self.layers = {}
        self.expected_slots = 0
        self._idle_slots = len(slots)
        self._drop_graphs()
        if self.history:
            self.history.compact()
        while old:
            number, tensor = old.popitem()
            in_use(tensor)
            if slots:
                self.layers[number] = tensor.index_select(2, to_device(slots, tensor.device))
