"""Lists what a decoder launches on a GPU.

Triton compiles a kernel anew for each set of sizes and options. A case holds all of those, so that
the binary which is checked is the one that the model runs.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from pyuqfast.engine.kernels.quantised import Quantised
from pyuqfast.engine.kernels.spec import (
    Attention,
    Linear,
    Mlp,
    Recurrent,
    RecurrentShape,
    ShortConvolution,
    Spec,
)


class Norming(NamedTuple):
    size: int
    norms_the_update: bool


class Rotating(NamedTuple):
    heads: int
    key_heads: int
    size: int
    pairs: int
    has_norms: bool


class Gating(NamedTuple):
    activation: str
    size: int
    padding: int = 0  # of the gate's rows. Triton compiles apart for rows that are not aligned.


class Product(NamedTuple):
    inputs: int
    outputs: int
    pairs_per_row: int
    has_bias: bool
    scale_width: int = 0  # of FP8
    is_transposed: bool = False


class Recall(NamedTuple):
    shape: RecurrentShape | None
    channels: int
    width: int
    has_bias: bool


_Case = tuple[str, Any]  # a part of `checks.PARTS`, and its details


def cases_of(spec: Spec) -> set[_Case]:
    hidden = len(spec.norm.weight)
    cases: set[_Case] = set()
    for layer in spec.layers:
        assert layer.mixing and layer.feed_forward
        _, dense, experts, after = layer.feed_forward
        cases |= {("layer", Norming(hidden, x is not None)) for x in (layer.mixing.after, after)}
        if isinstance(layer.mixing.mixer, Attention):
            cases.update(_of_attention(layer.mixing.mixer, spec))
        else:
            width = sum(part.weight.shape[0] for part in layer.mixing.input.parts)
            cases.update(_of_a_recall(layer.mixing.mixer, width))
        linears = [*layer.mixing.input.parts, *layer.mixing.output.parts]
        if dense:
            cases.add(("layer", Gating(layer.activation, dense.down.weight.shape[-1])))
            linears += [*dense.gate_up, dense.down]
        cases |= {("experts", _product(x, 1, 1)) for x in linears if _scale_width(x)}
        if experts:
            count = len(experts.router.linear.weight)
            cases.update(_of_experts(experts.stacked, count, experts.router.top_k))
            cases.add(("layer", Gating(layer.activation, experts.stacked.down.weight.shape[-1])))
    return cases


def _of_attention(mixer: Attention, spec: Spec) -> Iterator[_Case]:
    heads, key_heads, size, *_ = mixer.shape
    pairs = 0 if mixer.rotation is None else len(spec.rotations[mixer.rotation].frequencies)
    yield "attention", mixer.shape
    yield "layer", Rotating(heads, key_heads, size, pairs, mixer.query_norm is not None)
    if mixer.is_gated:
        yield "layer", Gating("sigmoid", heads * size)


def _of_a_recall(mixer: Recurrent | ShortConvolution, width: int) -> Iterator[_Case]:
    """`width` is that of the layer's input product, of which the gate is a part."""
    weight, bias = mixer.filter
    shape = mixer.shape if isinstance(mixer, Recurrent) else None
    yield "history", Recall(shape, len(weight), weight.shape[-1], bias is not None)
    gating = Gating("silu", shape.values) if shape else Gating("", len(weight))
    yield "layer", gating._replace(padding=(width - gating.size) % 16)
    if shape and shape.is_delta_rule:
        yield "layer", Norming(shape.value_size, False)


def _of_experts(stacked: Mlp, count: int, top_k: int) -> Iterator[_Case]:
    for linear, pairs_per_row in [*((x, top_k) for x in stacked.gate_up), (stacked.down, 1)]:
        product = _product(linear, count, pairs_per_row)
        yield "experts", product
        yield "experts", product._replace(scale_width=0)  # With many rows, FP8 is expanded first.


def _product(linear: Linear, experts: int, pairs_per_row: int) -> Product:
    *_, outputs, inputs = linear.weight.shape
    if isinstance(linear.weight, Quantised):
        outputs //= experts
    return Product(inputs, outputs, pairs_per_row, linear.bias is not None, _scale_width(linear))


def _scale_width(linear: Linear) -> int:
    return linear.weight.scale_width if isinstance(linear.weight, Quantised) else 0
