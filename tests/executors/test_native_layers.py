"""Each native layer against float64, at sizes that leave every kind of remainder."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close
from transformers import LlamaModel
from transformers.modeling_outputs import BaseModelOutputWithPast

from pyuqfast import _C, Engine
from pyuqfast.executors.local.attention import tiles
from pyuqfast.executors.local.models import head
from tests.families.shrink import build
from tests.models import ids, plain_table, tiny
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
def test_norm_and_rotation_match_float64(dtype, size):
    torch.manual_seed(0)
    x, weight = randn(1, 700, 3, size, dtype=dtype), randn(size, dtype=dtype)
    output, exact = torch.empty_like(x), x.double()
    for offset in 0, 1:
        _C.norm(x, weight, None, output, 0.1, offset, False)
        assert_rounded(output, torch.rms_norm(exact, [size], weight.double() + offset, 0.1))
    _C.norm(x, weight, -weight, output, 0.1, 0, True)
    assert_rounded(output, torch.layer_norm(exact, [size], weight.double(), -weight.double(), 0.1))

    cos, sin = randn(2, 1, 700, size, dtype=dtype)
    _C.rotate(x.transpose(1, 2), cos, sin, output.transpose(1, 2))
    low, high = exact.chunk(2, -1)
    assert_rounded(output, exact * cos[:, :, None] + torch.cat((-high, low), -1) * sin[:, :, None])
    wider = torch.cat((x, x[..., :1]), -1).transpose(1, 2)  # only its first part is rotated
    _C.rotate(wider, cos, sin, turned := torch.empty_like(wider))
    assert torch.equal(turned.transpose(1, 2), torch.cat((output, x[..., :1]), -1))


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
    sizes=st.sampled_from([(64, 64), (5, 9), (24, 16)]),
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
        layer = tiles.Layer(cache, 0.3, softcap, sink.to(device) if sinks else None)
        found = kind(queries, inputs[0], heads[1]).attend(*inputs, layer)
        assert_rounded(found.cpu(), expected[:, part], slack=4)


@pytest.mark.parametrize(
    "name", ["llama", "qwen3", "mistral", "gemma2", "gemma3_text", "phi3", "gpt2"]
)
def test_the_native_layers_are_the_ones_that_run(name, monkeypatch):
    engine, calls = Engine(model := tiny(name)), []
    assert engine._executor.explain()["layers"].startswith("native") == (
        name not in ("phi3", "gpt2")
    )
    for module in model.modules():  # with a hook, a layer runs in parts
        if type(module).__name__.endswith("DecoderLayer"):
            module.register_forward_hook(lambda *_: None)
    for kernel in "linear", "norm", "rotate", "attention":
        real = getattr(_C, kernel)
        monkeypatch.setattr(_C, kernel, lambda *a, k=kernel, f=real: calls.append(k) or f(*a))
    engine.score(*ids(5), [[]], [[3]])  # a new rotation kernel is first checked
    calls.clear()
    engine.score(*ids(5), [[]], [[3]])
    assert calls.count("linear") == 2 * 4 + 1  # q, k and v at once; so too the gate and its partner
    assert (calls.count("rotate"), calls.count("attention")) == (0 if name == "gpt2" else 4, 2)
    assert calls.count("norm") >= 5
    parts = engine._executor.explain()
    assert [parts[part] for part in ("attention", "linear", "mlp", "norm")] == ["native"] * 4


@pytest.fixture
def layer_calls(monkeypatch):
    """How many layers each native call has run."""
    calls, real = [], _C.run_layers
    monkeypatch.setattr(_C, "run_layers", lambda *a: calls.append(len(a[0])) or real(*a))
    return calls


@every_dtype
@pytest.mark.parametrize("name", ["llama", "qwen3", "gemma2", "gemma3_text"])
def test_the_layers_are_one_call_and_match_float64(name, dtype, layer_calls):
    sizes = {
        "hidden_size": 104,
        "intermediate_size": 150,
        "head_dim": 26,
        "initializer_range": 0.05,
        "num_hidden_layers": 4,
    }
    if name.startswith("gemma"):  # in Gemma 3, the two kinds differ in their rotation too
        sizes["layer_types"] = ["sliding_attention", "full_attention"] * 2
    model = tiny(name, "eager", attention_bias=True, **sizes).to(dtype)
    engine, (prefix,), paths, answers = Engine(model), ids(40), ids(30, 1, 7, seed=1), ids(3)
    layer_calls.clear()
    found = engine.score(prefix, paths, answers)
    assert layer_calls == [3]  # the last layer runs apart, to skip the rows that none reads
    expected = plain_table(model.double(), prefix, paths, answers)
    assert_close(found, expected, atol=20 * torch.finfo(dtype).eps + 1e-4, rtol=0)


def test_a_hooked_layer_gets_the_output_of_those_before_it(layer_calls):
    model, (prefix,), answers = tiny(num_hidden_layers=6), ids(9), ids(3)
    engine = Engine(model)
    model.model.layers[2].register_forward_pre_hook(lambda _, inputs: inputs[0].tanh())
    layer_calls.clear()
    found = engine.score(prefix, [[]], answers)
    assert layer_calls == [2, 2]
    assert_close(found, plain_table(model, prefix, [[]], answers), atol=1e-4, rtol=0)


def test_a_loop_that_is_not_the_familys_gets_each_layers_output(layer_calls):
    class Damped(LlamaModel):
        def forward(self, input_ids, position_ids=None, **_):
            x = self.embed_tokens(input_ids)
            places = torch.arange(x.shape[1])[None] if position_ids is None else position_ids
            for layer in self.layers:
                x = layer(x, position_embeddings=self.rotary_emb(x, places)).tanh()
            return BaseModelOutputWithPast(self.norm(x))

    model, (prefix,), answers = tiny("llama", "sdpa", num_hidden_layers=3), ids(9), ids(3)
    model.model.__class__ = Damped
    engine = Engine(model)
    layer_calls.clear()
    found = engine.score(prefix, [[]], answers)
    assert layer_calls == [1, 1]
    assert_close(found, plain_table(model, prefix, [[]], answers), atol=1e-4, rtol=0)


def test_a_stack_of_layers_with_no_config_stays_on_the_shared_backend():
    model, (prefix,), answers = build("hrm_text"), ids(9), ids(3)
    engine = Engine(model)
    assert engine.backend == "shared"
    expected = plain_table(model, prefix, [[]], answers)
    assert_close(engine.score(prefix, [[]], answers), expected, atol=1e-4, rtol=0)


def test_a_layer_whose_class_was_patched_runs_as_it_is(monkeypatch):
    model, (prefix,), answers = tiny(), ids(9), ids(3)
    kind, engine = type(model.model.layers[0]), Engine(model)
    monkeypatch.setattr(kind, "forward", lambda *a, f=kind.forward, **k: f(*a, **k).tanh())
    expected = plain_table(model, prefix, [[]], answers)
    assert_close(engine.score(prefix, [[]], answers), expected, atol=1e-4, rtol=0)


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
        found = native.attend(query, key, value, tiles.Layer(cache, 0.3, 0.0, sinks))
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
        lambda: _C.linear(X, [torch.zeros(3, 4).half()], [None], [torch.zeros(2, 3)], ""),
        lambda: _C.linear(X, [X, torch.zeros(1, 4)], [None, None], [torch.zeros(2, 2)], ""),
        lambda: _C.norm(X.T, torch.zeros(2), None, X, 0.1, 0, False),
        lambda: _C.norm(X.to("meta"), X[0], None, X, 0.1, 0, False),
        lambda: _C.rotate(X[None, None], X[:1], X[:1], X[None, None]),
        lambda: _C.draw(X, LONGS + 2, LONGS.double(), LONGS, 1.0, 1.0, 0, 0),
        lambda: _C.logprobs(X, LONGS, torch.zeros(1), 1.0, -100),
        lambda: _C.logprobs(X, LONGS, torch.zeros(2), 1.0, -100, target_rows=LONGS - 1),
        lambda: _C.TilePlan(_C.TokenTree(), [0], [0], 32, 0),
    ],
)
def test_the_bindings_refuse_what_would_reach_outside_a_tensor(call):
    with pytest.raises(ValueError, match=r"\w"):
        call()
