"""Fuzzes the bindings' checks. `make test-sanitized` also catches a read out of bounds."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pyuqfast import _C
from pyuqfast.engine.kernels import spec
from pyuqfast.engine.kernels.quantised import Quantised
from pyuqfast.engine.kernels.tiles import AttentionShape

pytestmark = pytest.mark.isa

GUARD, MARK = 256, 77
F, I, D = torch.float32, torch.int64, torch.float64  # noqa: E741
CHAIN = np.arange(3)


def attention(query, key, value, cache, output, sinks):
    tree = _C.TokenTree()
    plan = _C.TilePlan(tree, tree.walk(-1, CHAIN)[1:], CHAIN, 8, 0)
    _C.attention(query, key, value, cache, CHAIN, plan, output, 1.0, 0.0, sinks)


def layer_of(mixer, projected, mixed):
    norm, output = spec.Norm(torch.ones(6), 1e-5, 0.0), spec.Linear(torch.ones(6, mixed), None)
    dense = spec.Mlp([spec.Linear(torch.ones(16, 6), None)], spec.Linear(torch.ones(6, 8), None))
    given = spec.Projection([spec.Linear(weight, None) for weight in projected])
    parts = given, mixer, spec.Projection([output])
    return spec.Layer(spec.Mixing(norm, *parts, norm), spec.FeedForward(norm, dense), "silu")


def attention_layer():
    return spec.Attention(AttentionShape(2, 1, 4, 4, 0, 0.0, False), 1.0, "", None, None, False)


def run_twice(layer, memory, x, rule=None, embedded=None):
    nodes = (tree := _C.TokenTree()).walk(-1, CHAIN)[1:]
    plan = rule.plan(tree, nodes) if rule else _C.TilePlan(tree, nodes, CHAIN, 8, 0)
    _C.run_layers([(_C.DecoderLayer(layer), memory, plan, embedded)] * 2, CHAIN, x, None)


def layer(x, angles, cache, wide, narrow):
    run_twice(layer_of(attention_layer(), [wide, narrow, narrow], 8), [cache, angles], x)


def gemma_layer(sinks, gate, projection, embedded, output_scale):
    layer = layer_of(attention_layer()._replace(sinks=sinks), [torch.ones(16, 6)], 8)
    linears = spec.Linear(gate, None), spec.Linear(projection, None)
    embedding = spec.LayerEmbedding(*linears, layer.first_norm)
    layer = replace(layer, embedding=embedding, output_scale=output_scale)
    run_twice(layer, [torch.zeros(1, 1, 3, 8)], torch.ones(3, 6), embedded=embedded)


def experts(router, gate_up, down, shared_gate, order, bias=None, form="gated"):
    layer = layer_of(attention_layer(), [torch.ones(16, 6)], 8)
    chooser = spec.Router(layer.first_norm, spec.Linear(router, bias), 2, False, choice_bias=bias)
    mlp = spec.Mlp([spec.Linear(gate_up, None)], spec.Linear(down, None), form)
    mixture = spec.Experts(chooser, mlp, spec.Linear(shared_gate, None))
    mixing = layer.mixing._replace(input=layer.mixing.input._replace(output_order=order))
    layer = replace(layer, mixing=mixing, feed_forward=layer.feed_forward._replace(experts=mixture))
    run_twice(layer, [torch.zeros(1, 1, 3, 8)], torch.ones(3, 6))


def transposed_experts(router, gate_up, down, *others):
    experts(router, *(x.mT if x.dim() > 1 else x for x in (gate_up, down)), *others, "interleaved")


def recurrent(taps, rates, *memory):
    shape, norm = spec.RecurrentShape(True, 2, 1, 3, 4), spec.Norm(torch.ones(4), 1e-5, 0.0)
    mixer = spec.Recurrent(shape, spec.Filter(taps, None), rates, rates, None, 0.0, 9.0, norm)
    rule = _C.HistoryRule(3, [1, 1, 1], 13, 32, 512)
    run_twice(layer_of(mixer, [torch.ones(26, 6)], 8), memory, torch.ones(3, 6), rule)


def quantised(x, data, scales, y, expanded):
    _C.linear(x, [weight := Quantised(data, "FP8", scales, 32)], [None], [y], "")
    _C.expand(weight, expanded)


def ragged(logits, targets, logprobs, rows, offsets, paths):
    _C.logprobs(
        logits, targets, logprobs, 1.0, -1, target_rows=rows, path_offsets=offsets, paths=paths
    )


# A valid call of each: its tensors' dtypes and shapes.
CALLS = {
    "stats": (
        lambda *t: _C.logprobs(*t[:3], 1.0, -100, *t[3:]),
        [(F, 3, 37), (I, 3, 2), (F, 3, 2), (F, 3), (I, 3), (F, 3)],
    ),
    "ensemble": (
        lambda *t: _C.logprobs(*t[:3], 1.0, -100, paths=t[3], ensembles=t[4]),
        [(F, 2, 3, 2, 37), (I, 2, 3, 2), (F, 2, 3, 2), (F, 2, 3), (F, 2)],
    ),
    "gradient": (
        lambda *t: _C.gradient(*t[:3], 1.0, -100, *t[3:]),
        [(F, 3, 37), (I, 3, 2), (F, 3, 37), (F, 3, 2), (F, 3), (F, 3)],
    ),
    "layer": (layer, [(F, 3, 6), (F, 2, 3, 2), (F, 1, 1, 3, 8), (F, 8, 6), (F, 4, 6)]),
    "experts": (experts, [(F, 3, 6), (F, 3, 8, 6), (F, 3, 6, 4), (F, 1, 6), (I, 16)]),
    "transposed experts": (
        transposed_experts,
        [(F, 3, 6), (F, 3, 6, 8), (F, 3, 4, 6), (F, 1, 6), (I, 16), (F, 3)],
    ),
    "gemma layer": (gemma_layer, [(F, 2), (F, 5, 6), (F, 6, 5), (F, 3, 5), (F, 1)]),
    "mxfp4": (
        lambda data, scales, y: _C.expand(Quantised(data, "MXFP4_APART", scales), y),
        [(torch.uint8, 5, 48), (torch.uint8, 5, 3), (F, 5, 96)],
    ),
    "recurrent": (
        recurrent,
        [(F, 14, 1, 4), (F, 2), (F, 3, 14), (F, 3, 11), (F, 3, 2), (F, 1, 2, 3, 16)],
    ),
    "quantised": (
        quantised,
        [(F, 3, 64), (torch.uint8, 5, 64), (F, 5, 2), (F, 3, 5), (F, 5, 64)],
    ),
    "ragged": (ragged, [(F, 3, 37), (I, 4), (F, 4), (I, 4), (I, 3), (F, 2)]),
    "draw": (lambda *t: _C.draw(*t, 0.7, 0.9, 5, None, 0), [(F, 3, 37), (I, 4), (D, 4), (I, 4)]),
    "linear": (
        lambda x, w, b, y: _C.linear(x, [w], [b], [y], ""),
        [(F, 3, 9), (F, 5, 9), (F, 5), (F, 3, 5)],
    ),
    "transposed linear": (
        lambda x, w, y: _C.linear(x, [w.transpose(0, -1)], [None], [y], "gelu_tanh"),
        [(F, 3, 9), (F, 9, 5), (F, 3, 5)],
    ),
    "norm": (lambda *t: _C.norm(*t, 1e-5, 0), [(F, 3, 9), (F, 9), (F, 3, 9)]),
    "attention": (
        attention,
        [
            (F, 1, 4, 3, 8),
            (F, 1, 2, 3, 8),
            (F, 1, 2, 3, 6),
            (F, 1, 2, 3, 14),
            (F, 1, 3, 4, 6),
            (F, 4),
        ],
    ),
}
SIZES = st.lists(st.sampled_from([0, 1, 2, 3, 4, 8, 37]), max_size=4)
VALUES = st.sampled_from([-(2**63), -(2**31), -100, -1, 1, 3, 37, 2**31, 2**63 - 1])
DTYPES = st.sampled_from([F, I, D, torch.bfloat16, torch.float16, torch.int32, torch.uint8])


@pytest.mark.parametrize("name", CALLS)
@settings(max_examples=200)
@given(data=st.data())
def test_any_tensors_are_refused_or_kept_within_bounds(name, data):
    call, specifications = CALLS[name]
    tensors, buffers, changed = [], [], data.draw(st.sets(st.integers(0, 5), max_size=2))
    for place, (dtype, *shape) in enumerate(specifications):
        change = data.draw(st.integers(0, 4)) if place in changed else None
        if change == 0:
            shape = data.draw(SIZES)
        if change == 1:
            shape[data.draw(st.integers(0, len(shape) - 1))] += data.draw(st.sampled_from([-1, 1]))
        size = math.prod(shape)
        buffers.append(
            torch.full([size + GUARD], MARK, dtype=data.draw(DTYPES) if change == 2 else dtype)
        )
        tensors.append(buffers[-1][:size].zero_().view(shape))
        if change == 3 and dtype != torch.uint8:
            tensors[-1].view(-1)[-1] = data.draw(VALUES if dtype == I else st.floats(width=32))
        if change == 4:
            tensors[-1] = tensors[-1].view(-1)[-1:].expand(shape)
    try:
        call(*tensors)
    except ValueError:
        assert changed
    assert all((buffer[-GUARD:] == MARK).all() for buffer in buffers)
    # Without the guards, the sanitizer sees a read past the end too.
    copies = [t.clone() if t.is_contiguous() else t for t in tensors]
    try:
        call(*copies)
    except ValueError:
        assert changed
