"""The plain backend: full, unpadded forward passes, for models that no other can run."""

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
from torch import Tensor

from pyuqfast.engine.kernels.transfer import upload
from pyuqfast.engine.local.backend import Arrays, Chunk
from pyuqfast.engine.local.store import Store
from pyuqfast.engine.models import image_rows
from pyuqfast.engine.models.info import ModelInfo
from pyuqfast.engine.models.taps import Recorder
from pyuqfast.engine.models.view import view_of

_PASS_TOKENS = 4096

# A row of logits: the node that it follows, and the last node of the sequence that it is read in.
# The two differ only for a model whose logits depend on the sequence's length.
_Key = tuple[int, int]


class PlainBackend:
    """With a probe it `marks` nodes as forwarded, unless another backend keeps those marks."""

    incremental = False
    most_paths = None

    def __init__(self, model: ModelInfo, store: Store, *, marks: bool = True) -> None:
        self._model = model
        self._tree = store.tree
        self._gallery = store.gallery
        self.pass_tokens = _PASS_TOKENS
        self._taps = store.taps
        self._pool = store.pool
        self._marks = marks
        self._by_length = model.fixed_rope_length is not None

    def row_keys(self, nodes: list[int], ends: list[int]) -> list[_Key]:
        return list(zip(nodes, ends if self._by_length else nodes, strict=True))

    def chunks(self, keys: list[_Key]) -> Iterator[Chunk]:
        # Only sequences of one length share a pass: padding could reach a window or a recurrence.
        for length, sequences in self._sequences(keys).items():
            first = min(self._tree.positions([node for _, part in sequences for node, _ in part]))
            made = length - first if self._model.keeps_logits else length
            size = max(1, min(self.pass_tokens // length, self._model.max_logit_rows // made))
            for start in range(0, len(sequences), size):
                some = sequences[start : start + size]
                rows = [row for _, served in some for row in served]
                yield Chunk(rows, functools.partial(self._forward, some, length - first))

    def _sequences(self, rows: Sequence[_Key]) -> dict[int, list[tuple[int, list[_Key]]]]:
        """Group the sequences by length. Each is its last node and the rows that it serves."""
        tree = self._tree
        own_end = self._by_length
        left = set(rows)
        sequences = defaultdict(list)
        for row in sorted(rows, key=lambda row: -tree.positions(row)[1]):
            if row in left:
                end = row[1]
                on_the_way = ((node, end if own_end else node) for node in tree.lineage(end))
                served = [other for other in on_the_way if other in left]
                left.difference_update(served)
                sequences[tree.positions([end])[0] + 1].append((end, served))
        return sequences

    def _forward(
        self, sequences: list[tuple[int, list[_Key]]], tail: int, extras: Arrays
    ) -> tuple[Tensor, list[Tensor]]:
        nodes = [self._tree.lineage(end) for end, _ in sequences]
        ids, _, images = self._gallery.tokens(
            [n for some in nodes for n in some], self._model.device
        )
        tokens = ids.reshape(len(nodes), -1)
        which = [i for i, (_, served) in enumerate(sequences) for _ in served]
        positions = self._tree.positions([node for _, served in sequences for node, _ in served])
        places = np.array([which, np.array(positions) - tokens.shape[1]])
        arrays = [tokens, np.array(nodes), places, *extras]
        inputs, slots, (rows, from_end), *uploaded = upload(arrays, self._model.device)
        options = {"logits_to_keep": tail} if self._model.keeps_logits else {}
        # A new view for each pass, since dynamic RoPE remembers the longest sequence so far.
        view = view_of(self._model.module)
        recorder = Recorder(self._taps.layers if self._taps else (), view)
        with image_rows.given_to(view, images):
            output = view(input_ids=inputs, use_cache=False, return_dict=True, **options)
        if self._taps:
            self._taps.store(recorder.take(), self._pool, slots)
            if self._marks:
                for some in nodes:
                    self._tree.mark_forwarded(some, False)
        return output.logits[rows, from_end], uploaded
