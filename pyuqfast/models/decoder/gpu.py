"""Our decoder on a GPU: cuBLAS for the dense products, and Triton for all between them.

With merged weights a layer is ten kernels: the norm, q with k and v, the rotation with the store,
attention and its merge, the output, the norm, the gate with its partner, the activation, and down.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

from torch import Tensor
from torch.nn.functional import linear

from pyuqfast.kernels import expert_kernel, layer_kernels, tiles
from pyuqfast.kernels.spec import Dense, Experts, Layer, Linear, Norm, Spec
from pyuqfast.kernels.triton_tiles import DeviceTiling
from pyuqfast.models.decoder.merging import merged
from pyuqfast.models.pool import KVPool
from pyuqfast.models.trunk import Batch, Output


class GpuDecoder:
    """`tapped` are the layers whose input a probe reads."""

    def __init__(self, spec: Spec, pool: KVPool, tapped: Sequence[int]) -> None:
        self._spec, self._pool, self._tapped = spec, pool, tapped
        self._layers = [*map(_with_merged_weights, spec.layers)]
        is_merged = all(len(layer.qkv) == 1 for layer in self._layers)
        apart = "apart, because we do not move the weights of a model that was passed in"
        self.parts = {"decoder": "ours, in Triton", "q, k and v": "merged" if is_merged else apart}

    def __call__(self, batch: Batch) -> Output:
        spec, inputs = self._spec, dict[int, Tensor]()
        angles = spec.angles(batch.positions)
        stream, update = spec.embed(batch.tokens).contiguous(), None
        # One buffer serves every layer's attention, so its padding is zeroed once.
        zeros = functools.cache(lambda heads, size: stream.new_zeros((1, len(stream), heads, size)))
        for number, layer in enumerate(self._layers):
            norms, scale = layer.norms, layer.residual_scale
            stream, x = layer_kernels.add_and_norm(stream, update, norms.before_attention)
            if number in self._tapped:
                inputs[number] = stream
            x = self._attend(number, layer, x, angles.get(layer.rotation), batch, zeros)
            update = layer_kernels.Update(x, norms.after_attention, scale)
            stream, x = layer_kernels.add_and_norm(stream, update, norms.before_mlp)
            update = layer_kernels.Update(_mlp(layer, x), norms.after_mlp, scale)
        _, x = layer_kernels.add_and_norm(stream, update, spec.norm)
        rows = x if batch.keep is None else x.index_select(0, batch.keep)
        return Output(rows, [inputs[number] for number in self._tapped])

    def _attend(
        self,
        number: int,
        layer: Layer,
        x: Tensor,
        angles: Tensor | None,
        batch: Batch,
        zeros: Callable[[int, int], Tensor],
    ) -> Tensor:
        assert isinstance(batch.tiling, DeviceTiling)
        (heads, key_heads, size, *_), slots = layer.shape, batch.tiling.slots
        pool = self._pool.layer(number, key_heads, 2 * size, x)
        q, k, v = _products(x, layer.qkv, [heads * size, key_heads * size, key_heads * size])
        norms: tuple[Norm | None, Norm | None] = layer.norms.query, layer.norms.key
        query = layer_kernels.rotate_and_store(q, k, v, *norms, angles, pool, slots)
        stored = tiles.Layer(pool, layer.scale, layer.shape.softcap, None)
        attended = batch.tiling.tiles(layer.shape, query).attend_to_stored(
            query, stored, zeros(heads, size)
        )
        return linear(attended.view(len(x), -1), *layer.output)


def _with_merged_weights(layer: Layer) -> Layer:
    mlp = layer.mlp
    mlp = mlp._replace(gate_up=merged(mlp.gate_up)) if isinstance(mlp, Dense) else mlp
    return replace(layer, qkv=merged(layer.qkv), mlp=mlp)


def _products(x: Tensor, linears: list[Linear], widths: list[int]) -> Sequence[Tensor]:
    outputs = [linear(x, *one) for one in linears]
    return outputs[0].split(widths, -1) if len(outputs) == 1 else outputs


def _mlp(layer: Layer, x: Tensor) -> Tensor:
    gate = functools.partial(layer_kernels.gate, layer.activation)
    if isinstance(mlp := layer.mlp, Experts):
        weights, chosen = linear(x, mlp.router).float().softmax(-1).topk(mlp.top_k)
        weights = weights / weights.sum(-1, keepdim=True) if mlp.renormalises else weights
        groups = expert_kernel.Groups.of(chosen, len(mlp.router))
        inner = gate(*groups.product(x, mlp.gate_up).chunk(2, -1))
        return groups.weighted_sum(groups.product(inner, mlp.down), weights)
    inner = gate(*_products(x, mlp.gate_up, [mlp.down.weight.shape[1]] * 2))
    return linear(inner, *mlp.down)
