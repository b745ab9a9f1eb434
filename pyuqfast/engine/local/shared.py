"""The shared backend: every node of the token tree goes through the model once."""

import functools
from collections.abc import Iterator

import numpy as np
from torch import Tensor

from pyuqfast.engine.kernels.transfer import upload
from pyuqfast.engine.local.backend import Arrays, Chunk
from pyuqfast.engine.local.inputs import Drawn
from pyuqfast.engine.local.runner import Pass, Runner
from pyuqfast.engine.models.info import ModelInfo
from pyuqfast.engine.models.pool import HIDDEN_ROWS

# Bounds the activations. On a CPU they should also fit the cache.
_CPU_PASS_TOKENS = 1024
_CPU_HYBRID_PASS_TOKENS = 384  # a recurrent layer has three times as many
_GPU_PASS_TOKENS = 4096


class SharedBackend:
    """The trunk's hidden rows stay in the pool, so logits cost only the head when they are read.

    Where the head cannot be run apart, logits come from the pass, and a node that is read again is
    forwarded again.
    """

    incremental = True

    def __init__(self, model: ModelInfo, runner: Runner, most_paths: int | None = None) -> None:
        self._tree, self._pool, self._device = runner.store.tree, runner.store.pool, model.device
        self._most_rows = model.max_logit_rows
        self.pass_tokens = _CPU_PASS_TOKENS if self._device.type == "cpu" else _GPU_PASS_TOKENS
        if runner.history and self._device.type == "cpu":
            self.pass_tokens = min(self.pass_tokens, _CPU_HYBRID_PASS_TOKENS)
        self.runner, self.most_paths = runner, most_paths

    @property
    def runs_ahead(self) -> bool:
        """Whether launching a pass leaves the host free while the device works."""
        return self.runner.has_graphs

    def forward(self, nodes: list[int], drawn: Drawn | None) -> None:
        """Start the passes that give these nodes their hidden rows."""
        for number, one in enumerate(self._passes(nodes, None)):
            self.runner.run(one._replace(drawn=None if number else drawn), [])

    def row_keys(self, nodes: list[int], ends: list[int]) -> list[int]:
        return nodes

    def chunks(self, keys: list[int]) -> Iterator[Chunk]:
        if self.runner.head is None:
            for one in self._passes(keys, self._most_rows):
                yield Chunk(
                    [one.nodes[i] for i in one.read], functools.partial(self.runner.run, one)
                )
            return
        known = zip(keys, self._tree.has_hidden(keys), strict=True)
        passes = self._passes([node for node, is_known in known if not is_known], None)
        for start in range(0, len(keys), self._most_rows):
            some = keys[start : start + self._most_rows]
            yield Chunk(
                some,
                functools.partial(self._hidden, [] if start else passes, some),
                self.runner.head,
            )

    def _hidden(
        self, passes: list[Pass], nodes: list[int], arrays: Arrays
    ) -> tuple[Tensor, list[Tensor]]:
        arrays = [np.array(nodes), *arrays]
        for one in passes[:-1]:
            self.runner.run(one, [])
        slots, *tensors = (
            self.runner.run(passes[-1], arrays)[1] if passes else upload(arrays, self._device)
        )
        return self._pool.layers[HIDDEN_ROWS][0, 0].index_select(0, slots), tensors

    def _passes(self, wanted: list[int], most_read: int | None) -> list[Pass]:
        left, is_wanted, passes = self.runner.to_forward(wanted), set(wanted), []
        while nodes := left[: self.pass_tokens]:
            read = [i for i, node in enumerate(nodes) if node in is_wanted]
            if most_read and len(read) > most_read:
                nodes, read = nodes[: read[most_read]], read[:most_read]
            passes.append(Pass(nodes, read))
            del left[: len(nodes)]
        return passes
