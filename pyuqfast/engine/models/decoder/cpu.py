"""Our decoder on a CPU, where one native call runs all the layers (csrc/cpu/decoder.h).

A layer's weights push the interpreter's own code and data out of the processor's cache, so Python
between two layers would be several times slower than it usually is.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pyuqfast import _C
from pyuqfast.engine.kernels.quantised import Quantised
from pyuqfast.engine.kernels.spec import Attention, Spec
from pyuqfast.engine.kernels.tiles import HostTiling, NativeTiles
from pyuqfast.engine.models.pool import KVPool
from pyuqfast.engine.models.trunk import Output, PackedTokens

_MOST_ROWS_IN_ONE_CALL = 256  # a longer pass goes layer by layer, so that Ctrl-C can stop it


def _has_quantised_weights(spec: Spec) -> bool:
    mlps = [x.experts.stacked if x.experts else x.dense for x in spec.layers]
    linears = [part for mlp in mlps if mlp for part in mlp.gate_up]
    linears += [part for layer in spec.layers for part in layer.input.parts]
    return any(isinstance(linear.weight, Quantised) for linear in linears)


class CpuDecoder:
    """`tapped` are the layers whose input a probe reads."""

    def __init__(self, spec: Spec, pool: KVPool, tapped: Sequence[int]) -> None:
        self._spec = spec
        self._pool = pool
        self._tapped = tapped
        self._kernels = [*map(_C.DecoderLayer, spec.layers)]
        self.parts = {"decoder": "ours, in native code"}
        self._cache_dtype = spec.norm.weight.dtype
        if self._cache_dtype != torch.float32 and _has_quantised_weights(spec):
            # Its three further bits make up for some of the error of eight-bit activations.
            self._cache_dtype = torch.float16
            self.parts["products"] = "8-bit activations where the weights are quantised"

    def __call__(self, batch: PackedTokens) -> Output:
        spec = self._spec
        tiling = batch.tiling
        assert isinstance(tiling, HostTiling) and batch.keep is not None
        embedded = spec.embed(batch.tokens)
        # The residual stream is in float32 in every dtype. The layers work on it in place.
        x = embedded.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        angles = spec.angles(batch.positions)
        like_cache = embedded.new_empty(0, dtype=self._cache_dtype)
        calls: list[Any] = []
        for number, (layer, kernel) in enumerate(zip(spec.layers, self._kernels, strict=True)):
            if not isinstance(layer.mixer, Attention):
                assert self._pool.history
                calls.append((kernel, self._pool.history.layers[number], batch.history))
                continue
            shape = layer.mixer.shape
            rotation = layer.mixer.rotation
            # The last layer's output is needed only for the tokens that are read.
            tiles = tiling.tiles(shape, embedded, only_read=layer is spec.layers[-1])
            assert isinstance(tiles, NativeTiles)
            cache = self._pool.layer(number, shape.key_heads, 2 * shape.key_size, like_cache)
            calls.append(
                (kernel, [cache] if rotation is None else [cache, angles[rotation]], tiles.plan)
            )

        starts = range(len(calls)) if len(x) > _MOST_ROWS_IN_ONE_CALL else {0, *self._tapped}
        inputs: dict[int, Tensor] = {}
        for first, end in itertools.pairwise([*sorted(starts), len(calls)]):
            if first in self._tapped:
                inputs[first] = x.to(embedded.dtype, copy=True)
            wanted = batch.keep.numpy() if end == len(calls) else None
            _C.run_layers(calls[first:end], tiling.slots, x, x, wanted)
        read = x[: len(batch.keep)]
        normed = embedded.new_empty(read.shape)
        weight, epsilon, offset = spec.norm
        _C.norm(read, weight, normed, epsilon, offset)
        return Output(normed, [inputs[number] for number in self._tapped])
