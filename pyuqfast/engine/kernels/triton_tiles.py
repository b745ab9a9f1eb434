"""The host's side of the Triton attention kernels: their plans, and their launches."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pyuqfast import _C
from pyuqfast.engine.kernels.tiles import CAUSAL, AttentionShape, LayerAttention, Reach

_PROGRAMS_PER_MULTIPROCESSOR = 4
_MULTIPROCESSORS = 132  # an H100's, for counts that are made without a GPU
_CHAIN_BLOCK = 128  # queries
_LEAST_CHAIN = 48  # a shorter one would leave most of a block empty
LEAST_IN_CHAINS = 256  # tokens of a pass. Fewer fill the GPU only as tiles, whose keys are split.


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
    tiling: "DeviceTiling"
    plan_number: int
    options: _PlanOptions

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: LayerAttention) -> Tensor:
        from pyuqfast.engine.kernels import attention_kernel

        query, key, value = (x if x.stride(3) == 1 else x.contiguous() for x in (query, key, value))
        attention_kernel.store(key, value, layer.pool, self.tiling.slots)
        _, heads, tokens, _ = query.shape
        size = value.shape[3]
        return self.attend_to_stored(query, layer, query.new_zeros((1, tokens, heads, size)))

    def attend_to_stored(self, query: Tensor, layer: LayerAttention, output: Tensor) -> Tensor:
        """The rows that pad a graph's bucket are not written, so they must be 0 in `output`.

        A quantised layer with one scale for all its input would spread their NaN to real rows.
        """
        from pyuqfast.engine.kernels import attention_kernel, chain_kernel

        tile, window, pieces = self.options
        tensors = query, layer.pool, output, self.tiling.words
        if self.tiling.has_chains:
            chain_kernel.attend(*tensors, _CHAIN_BLOCK, window, *layer[1:])
        attention_kernel.attend(*tensors, self.plan_number, tile, pieces, *layer[1:])
        return output


class PlanAddress(NamedTuple):
    words: Tensor
    number: int  # of the word that says where the plan begins


class DeviceTiling(NamedTuple):
    """The tiles of one pass, whose plans are already on the device."""

    plans: dict[AttentionShape, tuple[int, _PlanOptions]]
    slots: Tensor  # -1 for padding
    words: Tensor
    has_chains: bool
    history: PlanAddress

    def tiles(self, shape: AttentionShape, query: Tensor) -> TritonTiles:
        if shape not in self.plans:
            raise RuntimeError("The model's attention has changed: make a new Engine for it.")
        return TritonTiles(self, *self.plans[shape])


class TritonPlans:
    """Layers of one window and one size of tile share a plan. Plan 0 is that of the chains."""

    def __init__(self, shapes: Iterable[AttentionShape], device: torch.device) -> None:
        options = {shape: _options(shape, device) for shape in set(shapes)}
        self._distinct = sorted(set(options.values()))
        self._plans = {s: (1 + self._distinct.index(one), one) for s, one in options.items()}

    def words(
        self,
        tree: _C.TokenTree,
        nodes: Sequence[int],
        history: _C.History | None = None,
        reach: Reach = CAUSAL,
    ) -> tuple[NDArray[np.int32], bool]:
        """Every plan for a pass, as the kernels read them, and whether it has chains."""
        chains = _CHAIN_BLOCK, _LEAST_CHAIN, LEAST_IN_CHAINS
        return _C.gpu_plan(tree, nodes, self._distinct, *chains, history, *reach)

    def tiling(self, slots: Tensor, words: Tensor, has_chains: bool) -> DeviceTiling:
        return DeviceTiling(
            self._plans, slots, words, has_chains, PlanAddress(words, 1 + len(self._distinct))
        )
