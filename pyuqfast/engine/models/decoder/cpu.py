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
from pyuqfast.engine.kernels.spec import Attention, LayerEmbeddings, Norm, Spec
from pyuqfast.engine.kernels.tiles import HostTiling, NativeTiles
from pyuqfast.engine.models import linear
from pyuqfast.engine.models.pool import KVPool
from pyuqfast.engine.models.trunk import Output, PackedTokens

_MOST_ROWS_IN_ONE_CALL = 256  # a longer pass goes layer by layer, so that Ctrl-C can stop it

_Angles = dict[str | None, Tensor]


class CpuDecoder:
    """`tapped` are the layers whose input a probe reads."""

    def __init__(self, spec: Spec, pool: KVPool, tapped: Sequence[int]) -> None:
        self._spec = spec
        self._pool = pool
        self._tapped = tapped
        self._kernels = [*map(_C.DecoderLayer, spec.layers)]
        self._mixers = [layer.mixer for layer in spec.layers]
        self.parts = {"decoder": "ours, in native code"}
        dtype = spec.norm.weight.dtype
        if dtype != torch.float32 and any(layer.has_quantised_weights for layer in spec.layers):
            # Its three further bits make up for some of the error of eight-bit activations.
            dtype = torch.float16
            self.parts["products"] = "8-bit activations where the weights are quantised"
        self._like_cache = spec.norm.weight.new_empty(0, dtype=dtype)
        # Once this layer has stored what later tokens need, only the tokens that are read go on.
        # In Gemma 4 that spares a prompt all the layers that share their keys.
        storing = [number for number, layer in enumerate(spec.layers) if layer.has_memory]
        self._last_whole = max([0, *storing, *tapped])

    def __call__(self, batch: PackedTokens) -> Output:
        spec = self._spec
        tiling = batch.tiling
        keep = batch.keep
        assert isinstance(tiling, HostTiling) and keep is not None
        embedded = spec.embed(batch.tokens, batch.image_rows)
        # The residual stream is in float32 in every dtype. The layers work on it in place.
        x = embedded.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        depth = len(spec.layers)
        is_narrowed = len(keep) < len(x)
        first_narrow = self._last_whole + 1 if is_narrowed else depth
        own_rows = self._own_embeddings(batch, embedded)

        angles = spec.angles(batch.rotary_positions)
        calls = [self._call(n, batch, tiling, angles, own_rows[n]) for n in range(first_narrow)]
        deep_rows = batch.images.deep_rows if batch.images else []
        is_stepwise = deep_rows or len(x) > _MOST_ROWS_IN_ONE_CALL
        starts = range(first_narrow) if is_stepwise else {0, *self._tapped}
        inputs: dict[int, Tensor] = {}
        for first, end in itertools.pairwise([*sorted(starts), first_narrow]):
            if batch.images and 0 < first <= len(deep_rows):
                x.index_add_(0, batch.images.places, deep_rows[first - 1].float())
            if first in self._tapped:
                inputs[first] = x.to(embedded.dtype, copy=True)
            wanted = keep.numpy() if end == first_narrow else None
            _C.run_layers(calls[first:end], tiling.slots, x, wanted)

        read = x[: len(keep)]
        if first_narrow < depth:
            tiling = tiling.of_read_tokens()
            angles = spec.angles(batch.rotary_positions[..., keep])
            numbers = range(first_narrow, depth)
            calls = [self._call(n, batch, tiling, angles, own_rows[n]) for n in numbers]
            _C.run_layers(calls, tiling.slots, read, None)
        return Output(_normed(read, spec.norm), [inputs[number] for number in self._tapped])

    def _call(
        self,
        number: int,
        batch: PackedTokens,
        tiling: HostTiling,
        angles: _Angles,
        embedded: Tensor | None,
    ) -> Any:
        """Return a layer's kernel with its memory, its plan and its own embedding."""
        kernel = self._kernels[number]
        mixer = self._mixers[number]
        if mixer is None:
            return kernel, [], None, embedded
        if not isinstance(mixer, Attention):
            assert self._pool.history
            return kernel, self._pool.history.layers[number], batch.history, embedded
        shape = mixer.shape
        tiles = tiling.tiles(shape, self._like_cache, only_read=number == self._last_whole)
        assert isinstance(tiles, NativeTiles)
        owner = number if mixer.keys_from is None else mixer.keys_from
        cache = self._pool.layer(owner, shape.key_heads, 2 * shape.key_size, self._like_cache)
        memory = [cache] if mixer.rotation is None else [cache, angles[mixer.rotation]]
        return kernel, memory, tiles.plan, embedded

    def _own_embeddings(self, batch: PackedTokens, embedded: Tensor) -> Sequence[Tensor | None]:
        """Return each layer's own embedding of the tokens that get to its end."""
        tables = self._spec.layer_embeddings
        if tables is None:
            return [None] * len(self._kernels)
        rows = _for_each_layer(tables, batch.tokens, embedded).transpose(0, 1)
        of_all = rows[: self._last_whole].contiguous()
        of_read = rows[self._last_whole :, batch.keep].contiguous()
        return [*of_all.unbind(), *of_read.unbind()]


def _for_each_layer(tables: LayerEmbeddings, tokens: Tensor, embedded: Tensor) -> Tensor:
    """Return the tokens' embeddings as [tokens, layers, size]."""
    shape = len(tokens), -1, len(tables.norm.weight)
    projected = linear.native(embedded, tables.projection, None, torch.float32)
    # Its scale of ``hidden ** -0.5`` would be undone by the norm, but for the epsilon.
    norm = tables.norm._replace(epsilon=tables.norm.epsilon * embedded.shape[1])
    normed = _normed(projected.view(shape), norm)
    return normed.add_(tables.table(tokens).view(shape)).mul_(0.5**0.5)


def _normed(rows: Tensor, norm: Norm) -> Tensor:
    weight, epsilon, offset = norm
    normed = weight.new_empty(rows.shape)
    _C.norm(rows, weight, normed, epsilon, offset)
    return normed
