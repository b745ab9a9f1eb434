"""The shared backend: every node of the token tree goes through the model once."""

import functools
from collections.abc import Iterator, Mapping

import numpy as np
from torch import Tensor

from pyuqfast.engine.kernels.transfer import upload
from pyuqfast.engine.local.backend import Arrays, Chunk
from pyuqfast.engine.local.inputs import Drawn
from pyuqfast.engine.local.runner import Pass, Runner
from pyuqfast.engine.models.info import ModelInfo
from pyuqfast.engine.models.pool import HIDDEN_ROWS


class SharedBackend:
    """The trunk's hidden rows stay in the pool, so logits cost only the head when they are read.

    Where the head cannot be run apart, logits come from the pass, and a node that is read again is
    forwarded again.
    """

    incremental = True

    def __init__(self, model: ModelInfo, runner: Runner, most_paths: int | None = None) -> None:
        self.runner = runner
        self.most_paths = most_paths
        self._tree = runner.store.tree
        self._pool = runner.store.pool
        self._device = model.device
        self._most_rows = model.max_logit_rows
        self.pass_tokens = model.hardware.pass_tokens
        if runner.history:
            self.pass_tokens = min(self.pass_tokens, model.hardware.recurrent_pass_tokens)

    @property
    def runs_ahead(self) -> bool:
        """Whether launching a pass leaves the host free while the device works."""
        return self.runner.has_graphs

    def forward(self, nodes: list[int], values: Tensor | None, places: Mapping[int, int]) -> None:
        """Start the passes that give these nodes their hidden rows.

        A node that has one of the `places` takes its token from there among the `values`. It may be
        anywhere in any pass, since recurrent layers may need ancestors to be forwarded first.
        """
        for one in self._passes(nodes, None):
            rows = [row for row, node in enumerate(one.nodes) if node in places]
            if rows and values is not None:
                own = np.array([places[one.nodes[row]] for row in rows])
                one = one._replace(drawn=Drawn(values, own, np.array(rows)))
            self.runner.run(one, [])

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
        """Split the nodes that must be forwarded into passes that read at most `most_read` rows."""
        remaining = self.runner.to_forward(wanted)
        wanted_nodes = set(wanted)
        passes = []
        while nodes := remaining[: self.pass_tokens]:
            nodes = remaining[: len(nodes) + self.runner.store.gallery.rest_of_the_run(nodes[-1])]
            read = [place for place, node in enumerate(nodes) if node in wanted_nodes]
            if most_read and len(read) > most_read:
                nodes = nodes[: read[most_read]]
                read = read[:most_read]
            passes.append(Pass(nodes, read))
            del remaining[: len(nodes)]
        return passes
