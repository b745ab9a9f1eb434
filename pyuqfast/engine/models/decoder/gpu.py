"""Our decoder on a GPU: cuBLAS for the dense products, and Triton for all between them.

With merged weights a plain layer is ten kernels: the norm, q with k and v, the rotation with the
store, attention and its merge, the output, the norm, the gate with its partner, the activation, and
down.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from pyuqfast.engine.kernels import expert_kernel, history_kernels, layer_kernels, tiles
from pyuqfast.engine.kernels.layer_kernels import Update, add_and_norm, gate
from pyuqfast.engine.kernels.quantised import Quantised
from pyuqfast.engine.kernels.spec import (
    Attention,
    Experts,
    Layer,
    Linear,
    Mlp,
    Projection,
    Recurrent,
    Spec,
)
from pyuqfast.engine.kernels.triton_tiles import DeviceTiling
from pyuqfast.engine.models.decoder.merging import merged
from pyuqfast.engine.models.pool import KVPool
from pyuqfast.engine.models.trunk import Output, PackedTokens


class GpuDecoder:
    """`tapped` are the layers whose input a probe reads."""

    def __init__(self, spec: Spec, pool: KVPool, tapped: Sequence[int]) -> None:
        self._spec = spec
        self._pool = pool
        self._tapped = tapped
        self._layers = [_prepared(layer, spec.norm.weight.device) for layer in spec.layers]
        is_merged = all(len(layer.input.parts) == 1 for layer in self._layers)
        apart = "apart, because they are quantised, or are those of a model that was passed in"
        self.parts = {"decoder": "ours, in Triton", "q, k and v": "merged" if is_merged else apart}

    def __call__(self, batch: PackedTokens) -> Output:
        spec = self._spec
        inputs: dict[int, Tensor] = {}
        tiling = batch.tiling
        assert isinstance(tiling, DeviceTiling)
        angles = spec.angles(batch.positions)
        stream = spec.embed(batch.tokens).contiguous()
        update = None
        # The mixers share their output's buffer, so the rows that pad it are zeroed once.
        zeros = functools.cache(lambda width: stream.new_zeros((len(stream), width)))
        for number, layer in enumerate(self._layers):
            stream, x = add_and_norm(stream, update, layer.before_mixer)
            if number in self._tapped:
                inputs[number] = stream
            output = zeros(layer.output.parts[0].weight.shape[1])
            if isinstance(layer.mixer, Attention):
                x = self._attend(number, layer, x, angles.get(layer.mixer.rotation), tiling, output)
            else:
                x = self._recall(number, layer, x, tiling, output)
            update = Update(
                _linear(x, layer.output.parts[0]), layer.after_mixer, layer.residual_scale
            )
            stream, x = add_and_norm(stream, update, layer.before_mlp)
            update = Update(_feed_forward(layer, x), layer.after_mlp, layer.residual_scale)
        _, x = add_and_norm(stream, update, spec.norm)
        rows = x if batch.keep is None else x.index_select(0, batch.keep)
        return Output(rows, [inputs[number] for number in self._tapped])

    def _attend(
        self,
        number: int,
        layer: Layer,
        x: Tensor,
        angles: Tensor | None,
        tiling: DeviceTiling,
        output: Tensor,
    ) -> Tensor:
        mixer = layer.mixer
        assert isinstance(mixer, Attention)
        heads, key_heads, size, *_ = mixer.shape
        pool = self._pool.layer(number, key_heads, 2 * size, x)
        widths = [
            count * size for count in (heads, key_heads, key_heads, *[heads] * mixer.is_gated)
        ]
        q, k, v, *gates = _products(x, layer.input, widths)
        norms = mixer.query_norm, mixer.key_norm
        query = layer_kernels.rotate_and_store(q, k, v, *norms, angles, pool, tiling.slots)
        stored = tiles.LayerAttention(pool, mixer.scale, mixer.shape.softcap, None)
        tiling.tiles(mixer.shape, query).attend_to_stored(
            query, stored, output.view(1, -1, heads, size)
        )
        return gate("sigmoid", gates[0], output) if gates else output

    def _recall(
        self, number: int, layer: Layer, x: Tensor, tiling: DeviceTiling, output: Tensor
    ) -> Tensor:
        """A mixer that reads the history."""
        mixer = layer.mixer
        assert self._pool.history and not isinstance(mixer, Attention)
        windows, *memory = self._pool.history.layers[number]
        plan = tiling.history
        channels = windows.shape[1]
        (x,) = _products(x, layer.input)
        if not isinstance(mixer, Recurrent):
            b, c, x = x.split(channels, -1)
            return gate(
                "", c, history_kernels.convolve(gate("", b, x), mixer.filter, windows, plan)
            )
        shape = mixer.shape
        at = mixer.shape.layout
        mixed = history_kernels.convolve(
            x.narrow(1, at.channels, channels), mixer.filter, windows, plan, silu=True
        )
        history_kernels.recur(mixer, x, mixed, memory, plan, output)
        gates = x.narrow(1, at.gate, shape.values)
        weight, epsilon, _ = mixer.norm
        if shape.is_delta_rule:
            _, normed = add_and_norm(output.view(-1, shape.value_size), None, mixer.norm)
            return gate("silu", gates, normed.view_as(output))
        groups = gate("silu", gates, output).unflatten(1, (shape.key_heads, -1))
        return torch.rms_norm(groups, groups.shape[2:], None, epsilon).flatten(1) * weight


def _prepared(layer: Layer, device: torch.device) -> Layer:
    parts, _, order = layer.input
    dense = layer.dense
    given = Projection(merged(parts), None, None if order is None else order.to(device))
    return replace(
        layer, input=given, dense=dense and dense._replace(gate_up=merged(dense.gate_up))
    )


def _linear(x: Tensor, layer: Linear) -> Tensor:
    if isinstance(layer.weight, Quantised):
        return expert_kernel.Groups.of_one(x).product(x, layer.weight, layer.bias)
    return torch.nn.functional.linear(x, layer.weight, layer.bias)


def _products(x: Tensor, given: Projection, widths: list[int] | None = None) -> Sequence[Tensor]:
    """The projection's columns in parts of these widths, or else in one."""
    outputs = [_linear(x, part) for part in given.parts]
    if given.output_order is None and widths and len(outputs) == len(widths):
        return outputs
    whole = outputs[0] if len(outputs) == 1 else torch.cat(outputs, -1)
    whole = whole if given.output_order is None else whole.index_select(1, given.output_order)
    return whole.split(widths or whole.shape[1], -1)


def _mlp(
    mlp: Mlp, x: Tensor, activation: str, product: Callable[[Tensor, Linear], Tensor]
) -> Tensor:
    parts = [product(x, part) for part in mlp.gate_up]
    first, partner = parts if len(parts) == 2 else parts[0].chunk(2, -1)
    return product(gate(activation, first, partner), mlp.down)


def _feed_forward(layer: Layer, x: Tensor) -> Tensor:
    dense = _mlp(layer.dense, x, layer.activation, _linear) if layer.dense else None
    if (experts := layer.experts) is None:
        assert dense is not None
        return dense
    routed = _routed(experts, x, layer.activation)
    if dense is not None and experts.shared_gate:
        return routed.addcmul_(_linear(x, experts.shared_gate).sigmoid(), dense)
    return routed if dense is None else routed.add_(dense)


def _routed(experts: Experts, x: Tensor, activation: str) -> Tensor:
    weights, chosen = _linear(x, experts.router).float().softmax(-1).topk(experts.top_k)
    weights = weights / weights.sum(-1, keepdim=True) if experts.renormalises else weights
    groups = expert_kernel.Groups.of(chosen, len(experts.router.weight))
    rows = _mlp(experts.stacked, x, activation, lambda rows, part: groups.product(rows, *part))
    return groups.weighted_sum(rows, weights)
