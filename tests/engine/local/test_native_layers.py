"""Each native layer against float64, at sizes that leave every kind of remainder."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from pyuqfast import _C, Engine
from pyuqfast.engine.kernels import tiles
from pyuqfast.engine.models import head
from tests.models import ids, tiny
from tests.ops.contract import DTYPES, every_dtype

pytestmark = pytest.mark.isa


ACTIVATIONS = {
    "": lambda x: x,
    "silu": torch.nn.functional.silu,
    "gelu_tanh": lambda x: torch.nn.functional.gelu(x, approximate="tanh"),
}


def randn(*shape, dtype):
    return torch.randn(shape).to(dtype)


def assert_rounded(found, expected, slack=1):
    """Within a rounding of the result's dtype, and float32's error in the sums."""
    tolerance = slack * (torch.finfo(found.dtype).eps + 2e-6)
    assert_close(found.double(), expected, rtol=tolerance, atol=tolerance * expected.abs().max())


@settings(max_examples=60)
@given(
    rows=st.integers(1, 70) | st.sampled_from([200, 900]),
    inputs=st.integers(1, 70) | st.sampled_from([576, 1201]),
    sizes=st.lists(st.integers(1, 150), min_size=1, max_size=3),
    dtype=st.sampled_from(DTYPES),
    gated=st.booleans(),
    transposed=st.booleans(),
    activation=st.sampled_from(list(ACTIVATIONS)),
)
def test_linear_layers_match_float64(rows, inputs, sizes, dtype, gated, transposed, activation):
    torch.manual_seed(0)
    sizes = sizes[:1] * 2 if gated else sizes
    x = randn(rows, inputs, dtype=dtype)
    weights = [randn(size, inputs, dtype=dtype) / inputs**0.5 for size in sizes]
    biases = [randn(size, dtype=dtype) if size % 2 else None for size in sizes]
    expected = [
        x.double() @ weight.double().T + (0 if bias is None else bias.double())
        for weight, bias in zip(weights, biases, strict=True)
    ]
    act, weights = (
        ACTIVATIONS[activation],
        [w.T.contiguous().T if transposed else w for w in weights],
    )
    expected = [act(expected[0]) * expected[1]] if gated else list(map(act, expected))
    outputs = [torch.full(e.shape, torch.nan, dtype=dtype) for e in expected]
    _C.linear(x, weights, biases, outputs, activation)
    for output, exact in zip(outputs, expected, strict=True):
        assert_rounded(output, exact, slack=1 if exact.numel() > 20 else 30)
    alone = [torch.empty_like(output[-1:]) for output in outputs]
    _C.linear(x[-1:], weights, biases, alone, activation)
    assert torch.equal(alone[0], outputs[0][-1:])


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_results_are_rounded_as_torch_rounds_them(dtype):
    values = torch.arange(-(2**15), 2**15).short().view(dtype)[:, None]
    values = values[~((values != 0) & (values.float().abs() < 1e-37))][:, None]  # may be flushed
    factors = torch.tensor([[1.0], [1.5], [0.37], [3.0]], dtype=dtype)
    output = torch.empty(len(values), 4, dtype=dtype)
    _C.linear(values, [factors], [None], [output], "")
    expected = (values.float() * factors.float().T).to(dtype)
    assert_close(output, expected, rtol=0, atol=0, equal_nan=True)


@every_dtype
@pytest.mark.parametrize("size", [2, 22, 64])
def test_the_norm_matches_float64(dtype, size):
    torch.manual_seed(0)
    x, weight = randn(1, 700, 3, size, dtype=dtype), randn(size, dtype=dtype)
    output, exact = torch.empty_like(x), x.double()
    for offset in 0, 1:
        _C.norm(x, weight, output, 0.1, offset)
        assert_rounded(output, torch.rms_norm(exact, [size], weight.double() + offset, 0.1))


def random_tree(tokens, forking, window):
    """The tree, its nodes with parents first, and which of them sees which."""
    rng = np.random.default_rng(tokens)
    tree, slots = _C.TokenTree(), []
    clutter = tree.step([-1] * (2 * tokens), range(-2 * tokens, 0))  # freed to scatter the slots
    tree.release(rng.permutation(clutter)[:tokens].tolist())
    visible = torch.eye(tokens, dtype=torch.bool)
    for i in range(tokens):
        above = rng.integers(-1, i) if rng.random() < forking else i - 1
        slots += tree.step([slots[above] if above >= 0 else -1], [i])
        visible[i] |= visible[above] & bool(above >= 0)
    if window:
        position = torch.tensor(tree.positions(slots))
        visible &= position[:, None] - position < window
    return tree, slots, visible


def dense_attention(query, key, value, visible, scale, softcap, sinks):
    keys, values = (
        x.double().repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value)
    )
    scores = scale * query.double() @ keys.mT
    scores = softcap * (scores / softcap).tanh() if softcap else scores
    sinks = torch.tensor(-torch.inf) if sinks is None else sinks.view(-1, 1, 1)
    scores = scores.masked_fill(~visible, -torch.inf), sinks.expand(*scores.shape[:3], 1)
    return (torch.cat(scores, -1).softmax(-1)[..., :-1] @ values).transpose(1, 2)


@pytest.mark.parametrize(
    ("kind", "device"),
    [
        (tiles.NativeTiles, "cpu"),
        (tiles.TorchTiles, "cpu"),
        pytest.param(tiles.TorchTiles, "cuda", marks=pytest.mark.cuda),
    ],
)
@settings(max_examples=40)
@given(
    tokens=st.integers(1, 200),
    forking=st.sampled_from([0, 0.05, 0.5]),
    heads=st.sampled_from([(1, 1), (6, 2), (7, 1)]),
    sizes=st.sampled_from([(64, 64), (5, 9), (24, 16), (16, 48)]),
    window=st.sampled_from([0, 1, 50]),
    softcap=st.sampled_from([0.0, 2.0, 50.0]),
    sinks=st.booleans(),
    dtype=st.sampled_from(DTYPES),
)
def test_tree_attention_matches_a_dense_mask(
    kind, device, tokens, forking, heads, sizes, window, softcap, sinks, dtype
):
    torch.manual_seed(tokens)
    tree, slots, visible = random_tree(tokens, forking, window)
    query = randn(1, heads[0], tokens, sizes[0], dtype=dtype)
    key, value = (randn(1, heads[1], tokens, size, dtype=dtype) for size in sizes)
    sink = torch.randn(heads[0]) if sinks else None
    expected = dense_attention(query, key, value, visible, 0.3, softcap, sink)

    # In two passes, so that the second reads the cache. Unwritten slots hold NaN.
    cache = torch.full((1, heads[1], tree.slots, sum(sizes)), torch.nan, dtype=dtype, device=device)
    for part in filter(len, np.array_split(np.arange(tokens), 2)):
        inputs = [x[:, :, part].to(device) for x in (query, key, value)]
        queries = tiles.Queries(tree, [slots[i] for i in part], range(len(part)), window)
        layer = tiles.LayerAttention(cache, 0.3, softcap, sink.to(device) if sinks else None)
        found = kind(queries, inputs[0], heads[1]).attend(*inputs, layer)
        assert_rounded(found.cpu(), expected[:, part], slack=4)


@every_dtype
@pytest.mark.parametrize("threads", [2, 5])
def test_attention_in_parts_of_the_keys_matches_a_dense_mask(dtype, threads):
    torch.manual_seed(0)
    tree, slots, visible = random_tree(900, 0.003, 0)
    query, key, value = (randn(1, heads, 900, 24, dtype=dtype) for heads in (3, 1, 1))
    cache, sinks = torch.empty(1, 1, tree.slots, 48, dtype=dtype), torch.randn(3)
    cache[:, :, slots] = torch.cat((key, value), -1)
    rows = sorted(visible.sum(1).topk(400).indices[::57].tolist())
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        native = tiles.NativeTiles(tiles.Queries(tree, slots, rows, 0), query, 1)
        found = native.attend(query, key, value, tiles.LayerAttention(cache, 0.3, 0.0, sinks))
    finally:
        torch.set_num_threads(before)
    assert len(native.plan.keys) > 2 * 192  # enough for three parts
    expected = dense_attention(query, key, value, visible, 0.3, 0.0, sinks)
    assert_rounded(found[:, rows], expected[:, rows], slack=4)


def test_the_engine_scores_without_logits(monkeypatch):
    engine = Engine(tiny())
    monkeypatch.setattr(head.Head, "__call__", None)
    assert engine.score(*ids(5), [[]], [[3]]).isfinite().all()


X, LONGS = torch.zeros(2, 4), torch.zeros(2).long()


@pytest.mark.parametrize(
    "call",
    [
        lambda: _C.linear(X, [torch.zeros(3, 5)], [None], [torch.zeros(2, 3)], ""),
        lambda: _C.linear(X, [torch.zeros(3, 4)], [None], [torch.zeros(1, 3)], ""),
        lambda: _C.linear(X.half(), [torch.zeros(3, 4)], [None], [torch.zeros(2, 3)], ""),
        lambda: _C.linear(X, [X, torch.zeros(1, 4)], [None, None], [torch.zeros(2, 2)], ""),
        lambda: _C.norm(X.T, torch.zeros(2), X, 0.1, 0),
        lambda: _C.norm(X.to("meta"), X[0], X, 0.1, 0),
        lambda: _C.draw(X, LONGS + 2, LONGS.double(), LONGS, 1.0, 1.0, 0, None, 0),
        lambda: _C.logprobs(X, LONGS, torch.zeros(1), 1.0, -100),
        lambda: _C.logprobs(X, LONGS, torch.zeros(2), 1.0, -100, target_rows=LONGS - 1),
        lambda: _C.TilePlan(_C.TokenTree(), [0], [0], 32, 0),
    ],
)
def test_the_bindings_refuse_what_would_reach_outside_a_tensor(call):
    with pytest.raises(ValueError, match=r"\w"):
        call()
