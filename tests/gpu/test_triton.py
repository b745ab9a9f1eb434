"""The Triton kernels against float64: in the interpreter, or on a GPU if there is one."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from pyuqfast import _C
from pyuqfast.executors.local.attention import triton_tiles
from pyuqfast.executors.local.attention.tiles import Layer
from pyuqfast.executors.local.attention.triton_tiles import AttentionShape, TritonPlans
from pyuqfast.executors.local.gpu import attention_kernel, checks, layer_kernels
from pyuqfast.executors.local.transfer import upload
from tests.executors.test_native_layers import (
    ACTIVATIONS,
    assert_rounded,
    dense_attention,
    randn,
    random_tree,
)
from tests.gpu.stand_ins import DEVICE, ON_GPU, mutate, triton_engine
from tests.models import ids, plain_logprobs, plain_table, tiny
from tests.ops.contract import DTYPES, every_dtype


def assert_attends(shape, dtype=torch.float32, tokens=150, forking=0.05):
    torch.manual_seed(tokens)
    tree, nodes, visible = random_tree(tokens, forking, shape.window)
    query = randn(1, tokens, shape.heads, shape.key_size, dtype=dtype).transpose(1, 2)
    key, value = (randn(1, shape.key_heads, tokens, size, dtype=dtype) for size in shape[2:4])
    sinks = torch.randn(shape.heads) if shape.has_sinks else None
    scale = shape.key_size**-0.5
    expected = dense_attention(query, key, value, visible, scale, shape.softcap, sinks)

    # A prefill, and then a few tokens whose keys are cut into pieces. Unwritten slots hold NaN.
    size = 1, shape.key_heads, tree.slots, shape.key_size + shape.value_size
    pool = torch.full(size, torch.nan, dtype=dtype, device=DEVICE)
    layer = Layer(pool, scale, shape.softcap, None if sinks is None else sinks.to(DEVICE))
    plans = TritonPlans([shape._replace(window=3), shape], DEVICE)
    for part in filter(len, np.split(np.arange(tokens), [max(tokens - 5, 0)])):
        some = [nodes[i] for i in part]
        slots, words = upload([np.array(some), plans.words(tree, some)], DEVICE)
        inputs = [x[:, :, part].to(DEVICE) for x in (query, key, value)]
        found = plans.tiles(shape, slots, words).attend(*inputs, layer)
        assert_rounded(found.cpu(), expected[:, part], slack=4)


@every_dtype
@pytest.mark.parametrize(
    "shape",
    [
        AttentionShape(
            2, 2, 64, 64, 0, 0.0, False
        ),  # tiles of 32, whose last query has the sign bit
        AttentionShape(4, 1, 128, 128, 0, 0.0, False),  # Llama's
        AttentionShape(2, 1, 256, 256, 100, 2.0, False),  # Gemma's
        AttentionShape(8, 1, 64, 64, 120, 0.0, True),  # gpt-oss's
        AttentionShape(9, 1, 96, 80, 0, 50.0, True),  # no power of two, and more lanes than a block
    ],
    ids=lambda shape: "-".join(map(str, shape)),
)
def test_attention_matches_float64(shape, dtype):
    assert_attends(shape, dtype, forking=0.01)


@settings(max_examples=3 if ON_GPU else 15)  # a GPU compiles a kernel for each
@given(
    tokens=st.integers(1, 200),
    forking=st.sampled_from([0, 0.05, 0.5]),
    heads=st.sampled_from([(1, 1), (6, 2)]),
    sizes=st.sampled_from([(5, 9), (24, 16)]),
    options=st.tuples(st.sampled_from([0, 1, 50]), st.sampled_from([0.0, 2.0]), st.booleans()),
    dtype=st.sampled_from(DTYPES),
)
def test_attention_on_any_tree_matches_float64(tokens, forking, heads, sizes, options, dtype):
    assert_attends(AttentionShape(*heads, *sizes, *options), dtype, tokens, forking)


def test_a_prefix_in_more_pieces_than_the_merge_takes_at_once(monkeypatch):
    monkeypatch.setattr(triton_tiles, "_MULTIPROCESSORS", 8)
    tree, size = _C.TokenTree(), 16
    nodes = tree.walk(-1, range(1300))[1:]
    plans = TritonPlans([shape := AttentionShape(1, 1, size, size, 0, 0.0, False)], DEVICE)
    slots, words = upload([np.array(nodes[-1:]), plans.words(tree, nodes[-1:])], DEVICE)
    assert words[1:3].tolist() == [21, 1]  # pieces, and merges
    pool, query = torch.randn(1, 1, 1300, 2 * size), 3 * torch.randn(1, 1, 1, size)
    key, value = pool.split(size, -1)
    inputs = (x[:, :, -1:].to(DEVICE) for x in (query, key, value))
    found = plans.tiles(shape, slots, words).attend(*inputs, Layer(pool.to(DEVICE), 1.0, 0.0, None))
    assert_rounded(
        found.cpu(), dense_attention(query, key, value, torch.tensor(True), 1, 0, None), 4
    )


def test_the_plan_lists_a_prompt_once_for_all_its_paths():
    tree, tips, counts = _C.TokenTree(), [], [16, 3, 11, 16, 7, 7, 1, 15]
    for prompt, count in enumerate(counts):
        end = tree.walk(-1, [prompt] * 700)[-1]
        tips += [tree.walk(end, [path] * 40)[-1] for path in range(count)]
    words = TritonPlans([AttentionShape(32, 8, 128, 128, 0, 0.0, False)], DEVICE).words(tree, tips)
    assert words[3] == len(tree)


@every_dtype
def test_the_layer_kernels_match_float64(dtype):
    torch.manual_seed(0)
    x, weight = randn(1, 3, 9, 22, dtype=dtype).to(DEVICE), randn(22, dtype=dtype).to(DEVICE)
    output, exact = torch.empty_like(x), x.double()
    layer_kernels.norm(x, weight, None, output, 0.1, 1.0, False)
    assert_rounded(output, torch.rms_norm(exact, [22], weight.double() + 1, 0.1))
    layer_kernels.norm(x, weight, -weight, output, 0.1, 0.0, True)
    assert_rounded(output, torch.layer_norm(exact, [22], weight.double(), -weight.double(), 0.1))

    cos, sin = randn(2, 1, 3, 12, dtype=dtype).to(DEVICE)
    layer_kernels.rotate(x.transpose(1, 2), cos, sin, output.transpose(1, 2))
    low, high, rest = exact.split([6, 6, 10], -1)
    turned = exact[..., :12] * cos[:, :, None] + torch.cat((-high, low), -1) * sin[:, :, None]
    assert_rounded(output, torch.cat((turned, rest), -1))

    gate, partner = randn(2, 2 * 1100, dtype=dtype).to(DEVICE).chunk(2, -1)
    for name in "silu", "gelu_tanh":
        layer_kernels.gate(gate, partner, output := gate.new_empty(gate.shape), name)
        assert_rounded(output, ACTIVATIONS[name](gate.double()) * partner.double())


(PREFIX,) = ids(20)
PATHS, ANSWERS = ids(0, 3, 11, seed=1), ids(1, 3, seed=2)


def assert_engine_is_right(engine, model):
    expected = plain_table(model, PREFIX, PATHS, ANSWERS)
    assert_close(engine.score(PREFIX, PATHS, ANSWERS), expected, atol=1e-4, rtol=0)
    (path,) = engine.sample(PREFIX, n_paths=1, max_new_tokens=3, temperature=0, stop_token_ids=())
    assert path == plain_logprobs(model, PREFIX + path)[-4:-1].argmax(-1).tolist()


@pytest.mark.parametrize("family", ["llama", "gemma2", "phi3", "gpt2", "gpt_oss", "deepseek_v3"])
@pytest.mark.filterwarnings("ignore:pyuqfast is not using CUDA graphs")  # for experts, on a GPU
def test_the_whole_engine_matches_plain_passes(family):
    engine = triton_engine(model := tiny(family, "eager"))
    assert_engine_is_right(engine, model)
    parts = engine._executor.explain()
    assert (parts["attention"], parts["norm"]) == ("triton", "triton")


MUTANTS = {
    "no mask": ('tl.where(visible, scores, float("-inf"))', "scores"),
    "no rescaling": ("sums * shrink[:, None]", "sums"),
    "the wrong head": (
        "tl.program_id(1) * GROUP + lane % GROUP",
        "tl.program_id(1) * GROUP + lane * 0",
    ),
    "no cap": ("if CAPPED:", "if False:"),
    "no sink in a whole tile": ("total += tl.exp(tl.load(sinks + head) - top)", "pass"),
    "no sink in a merge": ("total += tl.exp(tl.load(sinks + lane % HEADS) - top)", "pass"),
    "pieces merged unweighted": ("tl.exp(tops - new_top)", "tl.exp(tops - tops)"),
    "past a piece's end": ("real = index < end", "real = index <= end"),
}


@pytest.mark.skipif(ON_GPU, reason="a stray read would spoil the device for the other tests")
@pytest.mark.parametrize("name", MUTANTS)
@pytest.mark.long
def test_a_mutant_is_caught(name, monkeypatch, tmp_path):
    mutate(monkeypatch, tmp_path, attention_kernel, *MUTANTS[name])
    with pytest.raises(AssertionError, match="not close"):
        assert_attends(AttentionShape(2, 1, 16, 16, 0, 1.0, True), forking=0.01)


@pytest.mark.parametrize(
    ("part", "module", "old", "new", "cause"),
    [
        ("attention", attention_kernel, *MUTANTS["pieces merged unweighted"], "numbers differ"),
        ("attention", attention_kernel, "tl.trans(keys)", "tl.nothing(keys)", "failed with"),
        ("layer", layer_kernels, "-sine, sine", "sine, sine", "numbers differ"),
    ],
)
def test_a_kernel_that_is_wrong_on_the_device_gives_way_to_torch(
    part, module, old, new, cause, monkeypatch, tmp_path, unchecked
):
    mutate(monkeypatch, tmp_path, module, old, new)
    engine = triton_engine(model := tiny())
    with pytest.warns(RuntimeWarning, match=f"its {part} kernel, because .*{cause}") as caught:
        assert_engine_is_right(engine, model)
    assert sum("pyuqfast is not using" in str(warning.message) for warning in caught) == 1


def test_info_says_when_triton_is_missing(cli, monkeypatch):
    assert "not used" not in cli("info")[1]
    monkeypatch.setattr(checks.importlib.util, "find_spec", lambda name, *_: None)
    assert "Triton is not installed, so a GPU takes the torch route" in cli("info")[1]


def test_it_compiles_for_ampere_and_hopper():
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.gpu.compile_ahead", "--quick"]
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    print(run.stdout)
    assert run.returncode == 0, run.stdout + run.stderr[-3000:]
    assert run.stdout.count("| sm_80 |") == run.stdout.count("| sm_90 |") >= 6
