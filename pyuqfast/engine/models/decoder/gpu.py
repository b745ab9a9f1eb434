"""Our decoder on a GPU: cuBLAS for the dense products, and Triton for all between them.

With merged weights a plain layer is ten kernels: the norm, q with k and v, the rotation with the
store, attention and its merge, the output, the norm, the gate with its partner, the activation, and
down.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pyuqfast.engine.kernels import (
    expert_kernel,
    gpu_products,
    history_kernels,
    layer_kernels,
    tiles,
)
from pyuqfast.engine.kernels.layer_kernels import Update, add_and_norm, gate
from pyuqfast.engine.kernels.spec import (
    Attention,
    Experts,
    FeedForward,
    Layer,
    Linear,
    Mixing,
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
        is_merged = all(len(layer.mixing.input.parts) == 1 for layer in self._layers)
        apart = "apart, because they are quantised, or are those of a model that was passed in"
        self.parts = {"decoder": "ours, in Triton", "q, k and v": "merged" if is_merged else apart}

    def __call__(self, batch: PackedTokens) -> Output:
        spec = self._spec
        inputs: dict[int, Tensor] = {}
        tiling = batch.tiling
        assert isinstance(tiling, DeviceTiling)
        angles = spec.angles(batch.rotary_positions)
        stream = spec.embed(batch.tokens, batch.image_rows).contiguous()
        update = None
        # The mixers share their output's buffer, so the rows that pad it are zeroed once.
        zeros = functools.cache(lambda width: stream.new_zeros((len(stream), width)))
        for number, layer in enumerate(self._layers):
            mixing, feed_forward, activation, residual_scale = layer
            if batch.images and 0 < number <= len(batch.images.deep_rows):
                stream = stream.index_add(
                    0, batch.images.places, batch.images.deep_rows[number - 1]
                )
            stream, x = add_and_norm(stream, update, mixing.before)
            if number in self._tapped:
                inputs[number] = stream
            output = zeros(mixing.output.parts[0].weight.shape[1])
            if isinstance(mixing.mixer, Attention):
                own_angles = angles.get(mixing.mixer.rotation)
                x = self._attend(number, mixing, x, own_angles, tiling, output)
            else:
                x = self._recall(number, mixing, x, tiling, output)
            if mixing.output.input_order is not None:
                x = x.index_select(1, mixing.output.input_order)
            update = Update(_linear(x, mixing.output.parts[0]), mixing.after, residual_scale)
            stream, x = add_and_norm(stream, update, feed_forward.before)
            x = _feed_forward(feed_forward, x, activation)
            update = Update(x, feed_forward.after, residual_scale)
        _, x = add_and_norm(stream, update, spec.norm)
        rows = x if batch.keep is None else x.index_select(0, batch.keep)
        return Output(rows, [inputs[number] for number in self._tapped])

    def _attend(
        self,
        number: int,
        mixing: Mixing,
        x: Tensor,
        angles: Tensor | None,
        tiling: DeviceTiling,
        output: Tensor,
    ) -> Tensor:
        mixer = mixing.mixer
        assert isinstance(mixer, Attention)
        heads, key_heads, size, *_ = mixer.shape
        pool = self._pool.layer(number, key_heads, 2 * size, x)
        widths = [
            count * size for count in (heads, key_heads, key_heads, *[heads] * mixer.is_gated)
        ]
        q, k, v, *gates = _products(x, mixing.input, widths)
        norms = mixer.query_norm, mixer.key_norm
        query = layer_kernels.rotate_and_store(q, k, v, *norms, angles, pool, tiling.slots)
        stored = tiles.LayerAttention(pool, mixer.scale, mixer.shape.softcap, None)
        tiling.tiles(mixer.shape, query).attend_to_stored(
            query, stored, output.view(1, -1, heads, size)
        )
        return gate("sigmoid", gates[0], output) if gates else output

    def _recall(
        self, number: int, mixing: Mixing, x: Tensor, tiling: DeviceTiling, output: Tensor
    ) -> Tensor:
        """A mixer that reads the history."""
        mixer = mixing.mixer
        assert self._pool.history and not isinstance(mixer, Attention)
        windows, *memory = self._pool.history.layers[number]
        plan = tiling.history
        channels = windows.shape[1]
        (x,) = _products(x, mixing.input)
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


class _Layer(NamedTuple):
    """A layer that has both its parts, with its weights merged."""

    mixing: Mixing
    feed_forward: FeedForward
    activation: str
    residual_scale: float


def _prepared(layer: Layer, device: torch.device) -> _Layer:
    assert layer.mixing and layer.feed_forward
    parts, _, order = layer.mixing.input
    given = Projection(merged(parts), None, None if order is None else order.to(device))
    output = layer.mixing.output
    if output.input_order is not None:
        output = output._replace(input_order=output.input_order.to(device))
    dense = layer.feed_forward.dense
    merged_dense = dense._replace(gate_up=merged(dense.gate_up)) if dense else None
    return _Layer(
        layer.mixing._replace(input=given, output=output),
        layer.feed_forward._replace(dense=merged_dense),
        layer.activation,
        layer.residual_scale,
    )


def _linear(x: Tensor, layer: Linear) -> Tensor:
    return gpu_products.linear(x, *layer)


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


def _feed_forward(part: FeedForward, x: Tensor, activation: str) -> Tensor:
    dense = _mlp(part.dense, x, activation, _linear) if part.dense else None
    if (experts := part.experts) is None:
        assert dense is not None
        return dense
    routed = _routed(experts, x, activation)
    if dense is not None and experts.shared_gate:
        return routed.addcmul_(_linear(x, experts.shared_gate).sigmoid(), dense)
    return routed if dense is None else routed.add_(dense)


def _routed(experts: Experts, x: Tensor, activation: str) -> Tensor:
    router = experts.router
    weights, chosen = _linear(x, router.linear).float().softmax(-1).topk(router.top_k)
    weights = weights / weights.sum(-1, keepdim=True) if router.renormalises else weights
    groups = expert_kernel.Groups.of(chosen, len(router.linear.weight))
    rows = _mlp(
        experts.stacked, x, activation, lambda rows, part: gpu_products.grouped(groups, rows, *part)
    )
    return groups.weighted_sum(rows, weights)
