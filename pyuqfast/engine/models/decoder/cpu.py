"""Our decoder on a CPU, where one native call runs all the layers (csrc/cpu/decoder.h).

A layer's weights push the interpreter's own code and data out of the processor's cache, so Python
between two layers would be several times slower than it usually is.
"""

import itertools
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from pyuqfast import _C
from pyuqfast.engine.kernels.spec import Attention, Spec
from pyuqfast.engine.kernels.tiles import HostTiling, NativeTiles
from pyuqfast.engine.models.pool import KVPool
from pyuqfast.engine.models.trunk import Output, PackedTokens

_MOST_ROWS_IN_ONE_CALL = 256  # a longer pass goes layer by layer, so that Ctrl-C can stop it


class CpuDecoder:
    """`tapped` are the layers whose input a probe reads."""

    def __init__(self, spec: Spec, pool: KVPool, tapped: Sequence[int]) -> None:
        self._spec = spec
        self._pool = pool
        self._tapped = tapped
        self._kernels = [*map(_C.DecoderLayer, spec.layers)]
        self.parts = {"decoder": "ours, in native code"}

    def __call__(self, batch: PackedTokens) -> Output:
        spec = self._spec
        tiling = batch.tiling
        assert isinstance(tiling, HostTiling) and batch.keep is not None
        x = spec.embed(batch.tokens).contiguous()
        angles = spec.angles(batch.positions)
        calls: list[Any] = []
        for number, (layer, kernel) in enumerate(zip(spec.layers, self._kernels, strict=True)):
            if not isinstance(layer.mixer, Attention):
                assert self._pool.history
                calls.append((kernel, self._pool.history.layers[number], batch.history))
                continue
            shape = layer.mixer.shape
            rotation = layer.mixer.rotation
            # The last layer's output is needed only for the tokens that are read.
            tiles = tiling.tiles(shape, x, only_read=layer is spec.layers[-1])
            assert isinstance(tiles, NativeTiles)
            cache = self._pool.layer(number, shape.key_heads, 2 * shape.key_size, x)
            calls.append(
                (kernel, [cache] if rotation is None else [cache, angles[rotation]], tiles.plan)
            )

        starts = range(len(calls)) if len(x) > _MOST_ROWS_IN_ONE_CALL else {0, *self._tapped}
        inputs: dict[int, Tensor] = {}
        for first, end in itertools.pairwise([*sorted(starts), len(calls)]):
            if first in self._tapped:
                inputs[first] = x
            wanted = batch.keep.numpy() if end == len(calls) else None
            output = x.new_empty(x.shape)
            _C.run_layers(calls[first:end], tiling.slots, x, output, wanted)
            x = output
        read = x[: len(batch.keep)]
        weight, epsilon, offset = spec.norm
        _C.norm(read, weight, read, epsilon, offset)
        return Output(read, [inputs[number] for number in self._tapped])
