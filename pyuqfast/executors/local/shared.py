"""The shared backend: every node of the token tree goes through the model once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from pyuqfast.executors.local.attention import interface
from pyuqfast.executors.local.models import head, layers
from pyuqfast.executors.local.models.info import ModelInfo
from pyuqfast.executors.local.models.view import view_of
from pyuqfast.executors.local.pool import HIDDEN_ROWS
from pyuqfast.executors.local.store import Store
from pyuqfast.executors.local.transfer import to_device

# Bounds the activations. On a CPU they should also fit the cache.
_CPU_PASS_TOKENS = 1024
_GPU_PASS_TOKENS = 4096


@dataclass
class Findings:
    """What the load-time probe has learnt of a model. It starts from these values."""

    depth: int | None = None  # the number of attention calls in a pass
    slot_size: int = 0  # the numbers in one token's keys and values
    head_is_data: bool = False
    matches: dict[type, bool] = field(default_factory=dict)  # layers that equal their native twins


class SharedBackend:
    """The trunk's hidden rows stay in the pool, so logits cost only the head when they are read.

    Where the head cannot be run apart, logits come from the pass, and a node that is read again is
    forwarded again.
    """

    incremental = True

    def __init__(self, model: ModelInfo, store: Store, findings: Findings, *, native: bool) -> None:
        self._model, self._tree, self._pool = model, store.tree, store.pool
        self._device, self._depth = model.device, findings.depth
        on_cpu = self._device.type == "cpu"
        self.pass_tokens = _CPU_PASS_TOKENS if on_cpu else _GPU_PASS_TOKENS
        native = native and on_cpu and model.dtype in layers.NATIVE_DTYPES
        self.attention = interface.TreeAttention(store, native=native, softcap=model.caps_attention)
        self._view = view_of(
            model.module,
            _attn_implementation_internal=interface.NAME,
            tree_attention=self.attention,
        )
        self.head = head.detach(self._view, native=native) if findings.head_is_data else None
        modules = list(self._view.modules())
        self.native_layers = layers.use_native(modules, findings.matches) if native else {}
        blocks = [vars(module)["mlp"] for module in modules if vars(module).get("mlp")]
        self._last_mlp = layers.ReadRowsOnly(blocks[-1]) if len(blocks) == self._depth else None

    def row_keys(self, nodes: list[int], ends: list[int]) -> list[int]:
        return nodes

    def logits(self, keys: list[int]) -> Iterator[tuple[Sequence[int], Tensor]]:
        most_rows = self._model.max_logit_rows
        if self.head is None:
            for nodes, read in self._passes(keys, most_rows):
                logits = self._forward(nodes, read)
                if read:
                    yield [nodes[i] for i in read], logits
            return
        known = zip(keys, self._tree.has_hidden(keys), strict=True)
        for nodes, read in self._passes([node for node, is_known in known if not is_known], None):
            self._forward(nodes, read)
        for start in range(0, len(keys), most_rows):
            some = keys[start : start + most_rows]
            hidden = self._pool.layers[HIDDEN_ROWS][0, 0]
            yield some, self.head(hidden.index_select(0, to_device(some, self._device)))

    def _passes(
        self, wanted: list[int], most_read: int | None
    ) -> Iterator[tuple[list[int], list[int]]]:
        """The nodes of each forward pass, and the places of the wanted among them."""
        left, is_wanted = self._tree.to_forward(wanted), set(wanted)
        while nodes := left[: self.pass_tokens]:
            read = [i for i, node in enumerate(nodes) if node in is_wanted]
            if most_read and len(read) > most_read:
                nodes, read = nodes[: read[most_read]], read[:most_read]
            yield nodes, read
            del left[: len(nodes)]

    def _forward(self, nodes: list[int], read: list[int]) -> Tensor:
        tree = self._tree
        read = read or [len(nodes) - 1]  # not every model copes with no rows at all
        self.attention.begin(nodes, read, last_layer=(self._depth or 0) - 1)
        columns = tree.tokens(nodes), tree.positions(nodes), nodes
        tokens, positions, slots = to_device(columns, self._device).split(1)
        keep = to_device(read, self._device)
        if self._last_mlp:
            self._last_mlp.rows = keep if len(read) < len(nodes) else None
        options = {"logits_to_keep": keep, "use_cache": False, "return_dict": True}
        output = self._view(input_ids=tokens, position_ids=positions, **options)
        if self._depth not in (None, len(self.attention.windows)):
            raise RuntimeError("The model's layers have changed: make a new Engine for it.")
        if self.head:
            hidden = self.head.tap.take()
            kept = self._pool.layer(HIDDEN_ROWS, 1, hidden.shape[-1], hidden)
            kept[0].index_copy_(1, slots[0, keep], hidden)
            tree.mark_forwarded([nodes[i] for i in read], True)
        tree.mark_forwarded(nodes, False)
        return output.logits[0]
