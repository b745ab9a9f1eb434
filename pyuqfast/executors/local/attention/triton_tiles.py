"""The host's side of the Triton attention kernel: its plans, and its launches."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pyuqfast import _C
from pyuqfast.executors.local.attention.tiles import Layer

_PROGRAMS_PER_MULTIPROCESSOR = 4
_MULTIPROCESSORS = 132  # an H100's, for counts that are made without a GPU


class AttentionShape(NamedTuple):
    heads: int
    key_heads: int
    key_size: int
    value_size: int
    window: int  # 0 for none
    softcap: float  # 0 for none
    has_sinks: bool


class _PlanOptions(NamedTuple):
    tile: int
    window: int
    pieces: int


def _options(shape: AttentionShape, device: torch.device) -> _PlanOptions:
    units = _MULTIPROCESSORS
    if device.type == "cuda":
        units = torch.cuda.get_device_properties(device).multi_processor_count
    # A tile's lanes all multiply every key, so with grouped heads it holds one prompt's paths only.
    tile = 32 if shape.heads <= 2 * shape.key_heads else 16
    pieces = math.ceil(_PROGRAMS_PER_MULTIPROCESSOR * units / shape.key_heads)
    return _PlanOptions(tile, shape.window, pieces)


class TritonTiles(NamedTuple):
    slots: Tensor  # -1 for padding
    words: Tensor
    plan_number: int
    options: _PlanOptions

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: Layer) -> Tensor:
        from pyuqfast.executors.local.gpu import attention_kernel  # which needs Triton

        query, key, value = (x if x.stride(3) == 1 else x.contiguous() for x in (query, key, value))
        # Zeros, because no piece writes the rows that pad a graph's bucket.
        output = query.new_zeros((1, query.shape[2], query.shape[1], value.shape[3]))
        plan = self.words, self.plan_number, self.options.tile, self.options.pieces
        attention_kernel.store(key, value, layer.pool, self.slots)
        attention_kernel.attend(query, layer.pool, output, *plan, *layer[1:])
        return output


class TritonPlans:
    """Layers of one window and one size of tile share a plan."""

    def __init__(self, shapes: Iterable[AttentionShape], device: torch.device) -> None:
        self._options = {shape: _options(shape, device) for shape in set(shapes)}
        self._plans = sorted(set(self._options.values()))

    def words(self, tree: _C.TokenTree, nodes: Sequence[int]) -> NDArray[np.int32]:
        """Every plan for a pass, as the kernel reads them."""
        plans = [_C.divided_plan(tree, nodes, *options) for options in self._plans]
        starts = np.cumsum([len(plans), *map(len, plans[:-1])], dtype=np.int32)
        return np.concatenate([starts, *plans])

    def tiles(self, shape: AttentionShape, slots: Tensor, words: Tensor) -> TritonTiles:
        if (options := self._options.get(shape)) is None:
            raise RuntimeError("The model's attention has changed: make a new Engine for it.")
        return TritonTiles(slots, words, self._plans.index(options), options)
