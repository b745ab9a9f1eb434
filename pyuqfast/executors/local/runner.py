"""One forward pass over nodes of the tree, on the fastest kernels that are right for the model."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from pyuqfast.executors.local.attention import interface
from pyuqfast.executors.local.attention.triton_tiles import AttentionShape, TritonPlans
from pyuqfast.executors.local.backend import Arrays
from pyuqfast.executors.local.gpu import checks, graphs
from pyuqfast.executors.local.models import decoder, fingerprint, head, layers, linear
from pyuqfast.executors.local.models.info import ModelInfo
from pyuqfast.executors.local.models.view import is_hooked, view_of
from pyuqfast.executors.local.pool import HIDDEN_ROWS, TAPPED
from pyuqfast.executors.local.store import Store
from pyuqfast.executors.local.taps import Recorder
from pyuqfast.executors.local.transfer import upload


@dataclass
class Findings:
    """What the load-time trial has learnt of a model. It starts from these values."""

    shapes: list[AttentionShape] = field(default_factory=list)  # of each attention call in a pass
    head_is_data: bool = False
    matches: dict[Any, bool] = field(default_factory=dict)  # layers that equal their kernels

    @property
    def slot_size(self) -> int:
        """The numbers in one token's keys and values."""
        return sum(shape.key_heads * (shape.key_size + shape.value_size) for shape in self.shapes)


class Pass(NamedTuple):
    nodes: list[int]  # parents first
    read: list[int]  # the places among them whose logits are wanted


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
    """`parts` says what runs each part of the model, and why."""

    def __init__(self, model: ModelInfo, store: Store, findings: Findings, route: str) -> None:
        self._tree, self._pool, self._device = store.tree, store.pool, model.device
        self._depth, self._plans = len(findings.shapes), None
        self._graphs: graphs.Graphs | None = None
        self.attention = interface.TreeAttention(store, route == "native", model.caps_attention)
        self._view = view_of(
            model.module,
            _attn_implementation_internal=interface.NAME,
            tree_attention=self.attention,
        )
        self.head = (
            head.detach(self._view, native=route == "native") if findings.head_is_data else None
        )
        modules, where = list(self._view.modules()), (self._device, model.dtype)
        self.parts = {"attention": "native" if route == "native" else "torch's"}
        whole = decoder.DecoderLayers(modules) if route == "native" and findings.shapes else None
        if route == "native" or (route == "triton" and checks.passes("layer", *where)):
            with model.inference():
                self.parts |= layers.use_kernels(modules, route, findings.matches)
        if whole:
            self.parts["layers"] = whole.fuse(self.attention, findings.shapes)
        if route == "triton" and all(
            checks.passes("attention", *where, s) for s in set(findings.shapes)
        ):
            self._plans, self.parts["attention"] = (
                TritonPlans(findings.shapes, self._device),
                "triton",
            )
        if self._plans and graphs.has_graphs(self._device):
            self.parts["graphs"] = self._take_up_graphs(model, store, any(map(is_hooked, modules)))
        blocks = [vars(module)["mlp"] for module in modules if vars(module).get("mlp")]
        self._last_mlp = (
            layers.ReadRowsOnly(blocks[-1]) if blocks and len(blocks) == self._depth else None
        )
        self._recorder = store.taps and Recorder(store.taps, self._view)
        if whole:
            whole.join()

    def _take_up_graphs(self, model: ModelInfo, store: Store, hooked: bool) -> str:
        if hooked or self.head is None:
            cause = "they would skip a hook" if hooked else "the head cannot run apart"
            checks.warn_of_fallback("CUDA graphs", cause)
            return f"none, because {cause}"
        settings = fingerprint.settings_of(model.module)
        with store.locked(), model.inference():
            if store.graphs is None or store.graphs.settings != settings:
                store.pool.graphs.clear()
                store.graphs = graphs.Graphs(settings, store.pool, self._device)
        self._store, self._graphs = store, store.graphs
        return f"none, because {store.graphs.failure}" if store.graphs.failure else "CUDA graphs"

    def run(self, one: Pass, extras: Arrays) -> tuple[Any, list[Tensor]]:
        """Return the logits of the rows that are read, if they come from the pass, and `extras`."""
        tree, nodes = self._tree, one.nodes
        columns = np.array([tree.tokens(nodes), tree.positions(nodes), nodes])
        words = self._plans.words(tree, nodes) if self._plans else np.zeros(0, np.int32)
        if self._graphs and self._graphs is self._store.graphs:
            uploaded = self._graphs.run(self._whole_trunk, columns, words, extras)
            if uploaded is not None:
                tree.mark_forwarded(nodes, True)
                return None, uploaded
        read = one.read or [len(nodes) - 1]  # not every model copes with no rows at all
        inputs, keep, plans, *uploaded = upload(
            [columns, np.array(read), words, *extras], self._device
        )
        if self._plans:
            self.attention.begin_planned(self._plans, inputs[2], plans)
        else:
            self.attention.begin(nodes, read, last_layer=self._depth - 1)
        logits = self._forward(inputs, keep)
        if self._recorder:
            self._recorder.store(self._pool, inputs[2])
        tree.mark_forwarded(nodes, False)
        if self.head:
            hidden = self.head.tap.take()
            kept = self._pool.layer(HIDDEN_ROWS, 1, hidden.shape[-1], hidden)
            kept[0].index_copy_(1, inputs[2].index_select(0, keep), hidden)
            tree.mark_forwarded([nodes[i] for i in read], True)
        return logits, uploaded

    def _whole_trunk(self, inputs: Tensor, words: Tensor) -> None:
        """What a graph holds. It keeps every hidden row, since it cannot know which are read."""
        from pyuqfast.executors.local.gpu import attention_kernel  # which needs Triton

        assert self._plans and self.head
        self.attention.begin_planned(self._plans, inputs[2], words)
        self._forward(inputs, None)
        kept = {HIDDEN_ROWS: self.head.tap.take().contiguous()[None]}
        if self._recorder:
            kept[TAPPED] = self._recorder.take(self._device)[None, None]
        for number, rows in kept.items():
            attention_kernel.store(rows, rows[..., :0], self._pool.layers[number], inputs[2])

    def _forward(self, inputs: Tensor, keep: Tensor | None) -> Tensor:
        if self._last_mlp:
            self._last_mlp.rows = keep if keep is not None and len(keep) < inputs.shape[1] else None
        output = self._view(
            input_ids=inputs[:1],
            position_ids=inputs[1:2],
            logits_to_keep=0 if keep is None else keep,
            use_cache=False,
            return_dict=True,
        )
        if self._depth not in (0, len(self.attention.shapes)):
            raise RuntimeError("The model's layers have changed: make a new Engine for it.")
        return output.logits[0]
