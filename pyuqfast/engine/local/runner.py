"""One forward pass over nodes of the tree, on the fastest kernels that are right for the model."""

import contextlib
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyuqfast._C import History
from pyuqfast.engine.device import why_no_triton
from pyuqfast.engine.kernels import checks
from pyuqfast.engine.kernels.spec import Spec
from pyuqfast.engine.kernels.tiles import (
    CAUSAL,
    AttentionShape,
    HostTiling,
    NativeTiles,
    TorchTiles,
)
from pyuqfast.engine.kernels.triton_tiles import TritonPlans
from pyuqfast.engine.local import drafts, graphs
from pyuqfast.engine.local.backend import Arrays
from pyuqfast.engine.local.inputs import Drawn, PassInputs
from pyuqfast.engine.local.store import Store
from pyuqfast.engine.models import head, linear
from pyuqfast.engine.models.decoder.cpu import CpuDecoder
from pyuqfast.engine.models.info import ModelInfo
from pyuqfast.engine.models.pool import HIDDEN_ROWS, TAPPED
from pyuqfast.engine.models.transformers_trunk import TransformersTrunk
from pyuqfast.engine.models.trunk import PackedTokens, Trunk
from pyuqfast.engine.models.view import is_hooked

_NO_WORDS = np.zeros(0, np.int32)


@dataclass
class Findings:
    """What the load-time trials have learnt of a model. They start from these values."""

    head_is_data: bool
    # Of each attention call in transformers' pass over the tree, once that has been proven.
    shapes: list[AttentionShape] | None = None
    # By route: why our decoder may not run, or "" if it has matched plain passes.
    decoder_faults: dict[str, str] = field(default_factory=dict)


class Pass(NamedTuple):
    nodes: list[int]  # parents first
    read: list[int]  # the places among them whose logits are wanted
    drawn: Drawn | None = None  # the tokens that only the device knows yet


def best_route(model: ModelInfo) -> str:
    """Return the device's route, or ``"torch"`` where its kernels cannot run this model."""
    if model.dtype not in linear.NATIVE_DTYPES:
        return "torch"
    route = model.hardware.route
    if route == "triton" and (cause := why_no_triton(model.device)):
        checks.warn_of_fallback("its GPU route", cause)
        return "torch"
    return route


class Runner:
    """Runs passes of a model in one state. `parts` says what runs each part of it, and why.

    With a `spec` it runs our decoder, and otherwise transformers' pass.
    """

    def __init__(
        self, model: ModelInfo, store: Store, findings: Findings, route: str, spec: Spec | None
    ) -> None:
        self.store = store
        self.route = route
        self._device = model.device
        self._graphs: graphs.Graphs | None = None
        self.head = (
            head.describe(model.module, route == "native") if findings.head_is_data else None
        )
        shapes = spec.attention_shapes if spec else findings.shapes or []
        self._plans = None
        self.parts = {"attention": "native" if route == "native" else "torch's"}
        if route == "triton" and checks.attention_passes(shapes, self._device, model.dtype):
            self._plans = TritonPlans(shapes, self._device)
            self.parts["attention"] = route
        tapped = store.taps.layers if store.taps else ()
        if store.taps:
            store.taps.weights_on(self._device)  # now, since a graph cannot hold a transfer
        self.history = store.pool.serve(spec) if spec else None
        self.trunk: Trunk
        if spec is None:
            apart = self.head is not None
            self.trunk = TransformersTrunk(
                model, store.pool, tapped, route, len(shapes), head_is_apart=apart
            )
        elif route == "native":
            self.trunk = CpuDecoder(spec, store.pool, tapped)
        else:
            from pyuqfast.engine.models.decoder.gpu import GpuDecoder  # which needs Triton

            self.trunk = GpuDecoder(spec, store.pool, tapped)
        self.parts |= self.trunk.parts
        self.draft_rows = drafts.default_rows(model, route)
        slot_size = sum(x.key_heads * (x.key_size + x.value_size) for x in shapes)
        self.token_bytes = slot_size * model.dtype.itemsize + (
            self.history.token_bytes if self.history else 0
        )

    def to_forward(self, wanted: list[int]) -> list[int]:
        """Return these nodes and the ancestors that they need, parents first."""
        return (self.history or self.store.tree).to_forward(wanted)

    def take_up_graphs(self, model: ModelInfo) -> None:
        if not (self._plans and model.hardware.has_graphs):
            return
        hooked = any(map(is_hooked, model.module.modules()))
        if hooked or self.head is None:
            cause = "they would skip a hook" if hooked else "the head cannot run apart"
            checks.warn_of_fallback("CUDA graphs", cause)
            self.parts["graphs"] = f"none, because {cause}"
        else:
            self._graphs = graphs.Graphs(self.store.pool, self._device)
            self.parts["graphs"] = "CUDA graphs"
            if self.history:
                self.history.allow_graphs()

    @property
    def has_graphs(self) -> bool:
        return self._graphs is not None and not self._graphs.failure

    def renew_graphs(self) -> None:
        """Get ready, so that another call of this size neither moves the pool nor captures."""
        assert self._graphs and self._plans
        with contextlib.suppress(torch.OutOfMemoryError):  # the next call then does it
            self.store.pool.leave_room(self.store.capacity)
            history = self.history.plan([]) if self.history else None
            words, _ = self._plans.words(self.store.tree, [], history)
            empty = PassInputs(np.zeros((3, 0), np.int64), words, False, None)
            self._graphs.renew(self._whole_trunk, empty)

    def run(self, one: Pass, extras: Arrays) -> tuple[Tensor | None, list[Tensor]]:
        """Return the logits of the rows that are read, if they come from the pass, and `extras`."""
        if not self.history:
            return self._run(one, extras, None)
        try:
            return self._run(one, extras, self.history.plan(one.nodes))
        except BaseException:  # the plan has taken for granted that the pass will run
            self.store.tree.forget_forwarded()
            raise

    def _run(
        self, one: Pass, extras: Arrays, history: History | None
    ) -> tuple[Tensor | None, list[Tensor]]:
        tree = self.store.tree
        pool = self.store.pool
        nodes = one.nodes
        ids, positions_on_host, images = self.store.gallery.tokens(nodes, self._device)
        reach = images.reach if images else CAUSAL
        words, has_chains = _NO_WORDS, False
        if self._plans:
            words, has_chains = self._plans.words(tree, nodes, history, reach)
        columns = np.array([ids, positions_on_host, nodes])
        unknown = columns[0] < 0
        if one.drawn:
            unknown[one.drawn.rows] = False
        if unknown.any():  # On a GPU, the embedding would end the process's whole context.
            raise RuntimeError("A pass holds a token that has not been drawn.")
        inputs = PassInputs(columns, words, has_chains, one.drawn)
        if (
            self._graphs
            and not images  # A graph has no input for their rows.
            and (uploaded := self._graphs.run(self._whole_trunk, inputs, extras)) is not None
        ):
            tree.mark_forwarded(nodes, True)
            return None, uploaded

        read = one.read or [len(nodes) - 1]  # not every model copes with no rows at all
        on_device, plans, (keep, *uploaded) = inputs.upload([np.array(read), *extras], self._device)
        tokens, positions, slots = on_device
        kind = NativeTiles if self.route == "native" else TorchTiles
        tiling: Any
        if self._plans:
            tiling = self._plans.tiling(slots, plans, has_chains)
        else:
            tiling = HostTiling(tree, nodes, read, kind, reach)
        rows, tapped = self.trunk(PackedTokens(tokens, positions, keep, tiling, history, images))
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
        """Run the pass of a graph. It keeps every hidden row, since any of them may be read."""
        from pyuqfast.engine.kernels import attention_kernel

        assert self._plans
        tokens, positions, slots = columns
        batch = PackedTokens(tokens, positions, None, self._plans.tiling(slots, words, has_chains))
        hidden, tapped = self.trunk(batch)
        kept = {HIDDEN_ROWS: hidden}
        if self.store.taps:
            kept[TAPPED] = self.store.taps.values(tapped, self._device)
        for number, rows in kept.items():
            layer = self.store.pool.layer(number, 1, rows.shape[-1], rows)
            rows = rows.contiguous()[None, None]
            attention_kernel.store(rows, rows[..., :0], layer, slots)
