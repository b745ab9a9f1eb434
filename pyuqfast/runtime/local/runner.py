"""One forward pass over nodes of the tree, on the fastest kernels that are right for the model."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyuqfast.errors import UnsupportedModelError
from pyuqfast.kernels import checks
from pyuqfast.kernels.spec import Experts
from pyuqfast.kernels.tiles import AttentionShape, HostTiling, NativeTiles, TorchTiles
from pyuqfast.kernels.triton_tiles import TritonPlans
from pyuqfast.models import head, linear
from pyuqfast.models.decoder.cpu import CpuDecoder
from pyuqfast.models.decoder.families import read_spec
from pyuqfast.models.info import ModelInfo
from pyuqfast.models.pool import HIDDEN_ROWS, TAPPED
from pyuqfast.models.transformers_trunk import TransformersTrunk
from pyuqfast.models.trunk import Batch, Trunk
from pyuqfast.models.view import is_hooked
from pyuqfast.runtime.local import drafts, graphs
from pyuqfast.runtime.local.backend import Arrays
from pyuqfast.runtime.local.inputs import Drawn, PassInputs
from pyuqfast.runtime.local.store import Store

_NO_WORDS = np.zeros(0, np.int32)


@dataclass
class Findings:
    """What the load-time trial has learnt of a model. It starts from these values."""

    shapes: list[AttentionShape] = field(default_factory=list)  # of each attention call in a pass
    head_is_data: bool = False
    # By route: why our decoder may not run, or "" if it has matched the model's own pass.
    decoder_faults: dict[str, str] = field(default_factory=dict)

    @property
    def slot_size(self) -> int:
        """The numbers in one token's keys and values."""
        return sum(shape.key_heads * (shape.key_size + shape.value_size) for shape in self.shapes)


class Pass(NamedTuple):
    nodes: list[int]  # parents first
    read: list[int]  # the places among them whose logits are wanted
    drawn: Drawn | None = None  # the first nodes' tokens, if only the device knows them yet


def best_route(model: ModelInfo) -> str:
    """``"native"`` on a CPU, ``"triton"`` on a CUDA GPU, and ``"torch"`` where those cannot run."""
    if model.dtype not in linear.NATIVE_DTYPES:
        return "torch"
    if model.device.type == "cuda":
        if cause := checks.why_no_triton(model.device):
            checks.warn_of_fallback("its GPU route", cause)
        return "torch" if cause else "triton"
    return "native" if model.device.type == "cpu" else "torch"


class Runner:
    """For one state of a model. `parts` says what runs each part of it, and why."""

    def __init__(self, model: ModelInfo, store: Store, findings: Findings, route: str) -> None:
        self.store, self.route, self.snapshot = store, route, model.snapshot()
        self._device, self._plans = model.device, None
        self._graphs: graphs.Graphs | None = None
        self.head = (
            head.describe(model.module, route == "native") if findings.head_is_data else None
        )
        self.parts = {"attention": "native" if route == "native" else "torch's"}
        if route == "triton" and all(
            checks.passes("attention", self._device, model.dtype, s) for s in set(findings.shapes)
        ):
            self._plans, self.parts["attention"] = TritonPlans(findings.shapes, self._device), route
        tapped = store.taps.layers if store.taps else ()
        if store.taps:
            store.taps.weights_on(self._device)  # now, since a graph cannot hold a transfer
        try:
            self.trunk = self._decoder(model, findings, tapped)
        except UnsupportedModelError as cause:
            self.parts["decoder"] = f"transformers', because {cause}"
            depth, apart = len(findings.shapes), self.head is not None
            self.trunk = TransformersTrunk(
                model, store.pool, tapped, route, depth, head_is_apart=apart
            )
        self.parts |= self.trunk.parts
        self.draft_rows = drafts.default_rows(model, route)

    def _decoder(self, model: ModelInfo, findings: Findings, tapped: Sequence[int]) -> Trunk:
        if fault := findings.decoder_faults.get(self.route):
            raise UnsupportedModelError(fault)
        spec, where = read_spec(model), (self._device, model.dtype)
        if self.head is None:
            raise UnsupportedModelError("its head cannot run apart")
        if [layer.shape for layer in spec.layers] != findings.shapes:
            raise UnsupportedModelError("its attention is not what it was when the engine was made")
        if self.route == "native":
            return CpuDecoder(spec, self.store.pool, tapped)
        has_experts = any(isinstance(layer.mlp, Experts) for layer in spec.layers)
        kernels = ["layer", "experts"] if has_experts else ["layer"]
        if not (self._plans and all(checks.passes(name, *where) for name in kernels)):
            raise UnsupportedModelError("our kernels do not run on this device, or in this type")
        from pyuqfast.models.decoder.gpu import GpuDecoder  # which needs Triton

        return GpuDecoder(spec, self.store.pool, tapped)

    def take_up_graphs(self, model: ModelInfo) -> None:
        if not (self._plans and graphs.has_graphs(self._device)):
            return
        hooked = any(map(is_hooked, model.module.modules()))
        if hooked or self.head is None:
            cause = "they would skip a hook" if hooked else "the head cannot run apart"
            checks.warn_of_fallback("CUDA graphs", cause)
            self.parts["graphs"] = f"none, because {cause}"
        else:
            self._graphs = graphs.Graphs(self.store.pool, self._device)
            self.parts["graphs"] = "CUDA graphs"

    @property
    def has_graphs(self) -> bool:
        return self._graphs is not None and not self._graphs.failure

    def renew_graphs(self) -> None:
        """After a call, so that the next of its size neither moves the pool nor captures."""
        assert self._graphs and self._plans
        store, words = self.store, self._plans.words(self.store.tree, [])[0]
        with contextlib.suppress(torch.OutOfMemoryError):  # the next call then does it
            if store.pool.has_grown:
                store.pool.grow(spare=store.capacity)  # the next begins with a full prefix cache
            empty = PassInputs(np.zeros((3, 0), np.int64), words, False, None)
            self._graphs.renew(self._whole_trunk, empty)
        store.pool.has_grown = False

    def run(self, one: Pass, extras: Arrays) -> tuple[Tensor | None, list[Tensor]]:
        """Return the logits of the rows that are read, if they come from the pass, and `extras`."""
        tree, pool, nodes = self.store.tree, self.store.pool, one.nodes
        words, has_chains = self._plans.words(tree, nodes) if self._plans else (_NO_WORDS, False)
        columns = np.array([tree.tokens(nodes), tree.positions(nodes), nodes])
        inputs = PassInputs(columns, words, has_chains, one.drawn)
        if (
            self._graphs
            and (uploaded := self._graphs.run(self._whole_trunk, inputs, extras)) is not None
        ):
            tree.mark_forwarded(nodes, True)
            return None, uploaded

        read = one.read or [len(nodes) - 1]  # not every model copes with no rows at all
        on_device, plans, (keep, *uploaded) = inputs.upload([np.array(read), *extras], self._device)
        tokens, positions, slots = on_device
        kind = NativeTiles if self.route == "native" else TorchTiles
        tiling = (
            self._plans.tiling(slots, plans, has_chains)
            if self._plans
            else HostTiling(tree, nodes, read, kind)
        )
        rows, tapped = self.trunk(Batch(tokens, positions, keep, tiling))
        if self.store.taps:
            self.store.taps.store(tapped, pool, slots)
        tree.mark_forwarded(nodes, False)
        if self.head is None:
            return rows, uploaded
        kept = pool.layer(HIDDEN_ROWS, 1, rows.shape[-1], rows)
        kept[0, 0].index_copy_(0, slots.index_select(0, keep), rows)
        tree.mark_forwarded([nodes[i] for i in read], True)
        return None, uploaded

    def _whole_trunk(self, columns: Tensor, words: Tensor, has_chains: bool) -> None:
        """What a graph holds. It keeps every hidden row, since it cannot know which are read."""
        from pyuqfast.kernels import attention_kernel  # which needs Triton

        assert self._plans
        tokens, positions, slots = columns
        batch = Batch(tokens, positions, None, self._plans.tiling(slots, words, has_chains))
        hidden, tapped = self.trunk(batch)
        kept = {HIDDEN_ROWS: hidden}
        if self.store.taps:
            kept[TAPPED] = self.store.taps.values(tapped, self._device)
        for number, rows in kept.items():
            layer = self.store.pool.layer(number, 1, rows.shape[-1], rows)
            rows = rows.contiguous()[None, None]
            attention_kernel.store(rows, rows[..., :0], layer, slots)
