"""The Triton kernels against float64: in the interpreter, or on a GPU if there is one."""

import importlib.util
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
from pyuqfast.engine.kernels import (
    attention_kernel,
    chain_kernel,
    expert_kernel,
    layer_kernels,
    triton_tiles,
)
from pyuqfast.engine.kernels.spec import Norm
from pyuqfast.engine.kernels.tiles import AttentionShape, LayerAttention
from pyuqfast.engine.kernels.transfer import upload
from pyuqfast.engine.kernels.triton_tiles import TritonPlans
from pyuqfast.engine.models.decoder.adapter import read_spec
from pyuqfast.engine.models.decoder.merging import merge_in_place
from pyuqfast.engine.models.info import ModelInfo
from tests.engine.gpu.stand_ins import DEVICE, ON_GPU, mutate, triton_engine
from tests.engine.local.test_decoder import FAMILIES, MIXTURES, family
from tests.engine.local.test_native_layers import (
    ACTIVATIONS,
    assert_rounded,
    dense_attention,
    randn,
    random_tree,
)
from tests.models import ids, long_but, plain_logprobs, plain_table, tiny
from tests.ops.contract import DTYPES, every_dtype


def tiles_of(plans, shape, tree, nodes):
    words, has_chains = plans.words(tree, nodes)
    return plans.tiling(*upload([np.array(nodes), words], DEVICE), has_chains).tiles(shape, None)


@pytest.fixture(params=["tiles", "chains"])
def kernel(request, monkeypatch):
    if request.param == "chains":  # and tiles for the short branches between them
        monkeypatch.setattr(triton_tiles, "LEAST_IN_CHAINS", 1)
        monkeypatch.setattr(triton_tiles, "_LEAST_CHAIN", 4)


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
    layer = LayerAttention(pool, scale, shape.softcap, None if sinks is None else sinks.to(DEVICE))
    plans = TritonPlans([shape._replace(window=3), shape], DEVICE)
    for part in filter(len, np.split(np.arange(tokens), [max(tokens - 5, 0)])):
        some = [nodes[i] for i in part]
        inputs = [x[:, :, part].to(DEVICE) for x in (query, key, value)]
        found = tiles_of(plans, shape, tree, some).attend(*inputs, layer)
        assert_rounded(found.cpu(), expected[:, part], slack=4)


@pytest.mark.parametrize("dtype", long_but([torch.bfloat16], DTYPES), ids=str)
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
def test_attention_matches_float64(shape, dtype, kernel):
    assert_attends(shape, dtype, forking=0.01)


@pytest.mark.long
@settings(max_examples=3 if ON_GPU else 15)  # a GPU compiles a kernel for each
@given(
    tokens=st.integers(1, 200),
    forking=st.sampled_from([0, 0.05, 0.5]),
    heads=st.sampled_from([(1, 1), (6, 2)]),
    sizes=st.sampled_from([(5, 9), (24, 16)]),
    options=st.tuples(st.sampled_from([0, 1, 50]), st.sampled_from([0.0, 2.0]), st.booleans()),
    dtype=st.sampled_from(DTYPES),
)
def test_attention_on_any_tree_matches_float64(
    tokens, forking, heads, sizes, options, dtype, kernel
):
    assert_attends(AttentionShape(*heads, *sizes, *options), dtype, tokens, forking)


def test_a_prefix_in_more_pieces_than_the_merge_takes_at_once(monkeypatch):
    monkeypatch.setattr(triton_tiles, "_MULTIPROCESSORS", 8)
    tree, size = _C.TokenTree(), 16
    nodes = tree.walk(-1, range(1300))[1:]
    plans = TritonPlans([shape := AttentionShape(1, 1, size, size, 0, 0.0, False)], DEVICE)
    words, _ = plans.words(tree, nodes[-1:])
    assert words[words[1] :][:2].tolist() == [21, 1]  # pieces, and merges
    pool, query = torch.randn(1, 1, 1300, 2 * size), 3 * torch.randn(1, 1, 1, size)
    key, value = pool.split(size, -1)
    inputs = (x[:, :, -1:].to(DEVICE) for x in (query, key, value))
    found = tiles_of(plans, shape, tree, nodes[-1:]).attend(
        *inputs, LayerAttention(pool.to(DEVICE), 1.0, 0.0, None)
    )
    assert_rounded(
        found.cpu(), dense_attention(query, key, value, torch.tensor(True), 1, 0, None), 4
    )


def test_the_plan_lists_a_prompt_once_for_all_its_paths():
    tree, tips, counts = _C.TokenTree(), [], [16, 3, 11, 16, 7, 7, 1, 15]
    for prompt, count in enumerate(counts):
        end = tree.walk(-1, [prompt] * 700)[-1]
        tips += [tree.walk(end, [path] * 40)[-1] for path in range(count)]
    plans = TritonPlans([AttentionShape(32, 8, 128, 128, 0, 0.0, False)], DEVICE)
    words, has_chains = plans.words(tree, tips)
    assert (words[words[1] + 2], has_chains) == (len(tree), False)


def test_a_prompt_and_its_paths_are_chains_with_no_mask():
    tree = _C.TokenTree()
    end = tree.walk(-1, range(768))[-1]
    nodes = tree.to_forward([tree.walk(end, [path] * 99)[-1] for path in range(16)])
    plans = TritonPlans([AttentionShape(32, 8, 128, 128, 0, 0.0, False)], DEVICE)
    words, has_chains = plans.words(tree, nodes)
    assert (has_chains, words[words[0]], words[words[1] :].tolist()) == (True, 7 + 15, [0, 0, 0])


def normed(x, norm):
    return x if norm is None else torch.rms_norm(x, x.shape[-1:], norm.weight.double() + 1, 0.1)


def some_norm(size, dtype):
    return Norm(randn(size, dtype=dtype).to(DEVICE), 0.1, 1.0)


def assert_adds_and_norms(dtype=torch.float32):
    torch.manual_seed(0)
    (stream, rows), norm = randn(2, 9, 22, dtype=dtype).to(DEVICE), some_norm(22, dtype)
    assert_rounded(layer_kernels.add_and_norm(stream, None, norm)[1], normed(stream.double(), norm))
    for inner in None, some_norm(22, dtype):
        found = layer_kernels.add_and_norm(stream, layer_kernels.Update(rows, inner, 0.3), norm)
        added = stream.double() + 0.3 * normed(rows.double(), inner)
        assert_rounded(found[0], added)
        assert_rounded(found[1], normed(added, norm))


def assert_rotates_and_stores(dtype=torch.float32, pairs=6, has_norms=True):
    torch.manual_seed(0)
    tokens, size = 37, 22  # more tokens than one program takes
    q, k, v = randn(tokens, 7 * size, dtype=dtype).to(DEVICE).split([3 * size, 44, 44], -1)
    norms = [some_norm(size, dtype) if has_norms else None for _ in "qk"]
    angles, slots = torch.randn(2, tokens, pairs).to(DEVICE), torch.randperm(tokens).to(DEVICE)
    pool = torch.zeros(1, 2, tokens, 2 * size, dtype=dtype, device=DEVICE)
    given = torch.cat((slots[:-1], slots[-1:] * 0 - 1))  # the last is padding
    query = layer_kernels.rotate_and_store(q, k, v, *norms, angles if pairs else None, pool, given)

    def heads(x):
        return x.double().unflatten(1, (-1, size)).transpose(0, 1)

    def rotated(x, norm):
        low, high, rest = normed(heads(x), norm).split([pairs, pairs, size - 2 * pairs], -1)
        cos, sin = angles
        return torch.cat((low * cos - high * sin, high * cos + low * sin, rest), -1)

    assert_rounded(query[0], rotated(q, norms[0]))
    stored = torch.cat((rotated(k, norms[1]), heads(v)), -1)
    stored[:, -1] = 0
    assert_rounded(pool[0][:, slots], stored)


@every_dtype
def test_the_layer_kernels_match_float64(dtype):
    assert_adds_and_norms(dtype)
    for pairs, has_norms in (6, True), (11, False), (0, True):
        assert_rotates_and_stores(dtype, pairs, has_norms)
    gate, partner = randn(2, 2 * 1100, dtype=dtype).to(DEVICE).chunk(2, -1)
    for name in "silu", "gelu_tanh":
        expected = ACTIVATIONS[name](gate.double()) * partner.double()
        assert_rounded(layer_kernels.gate(name, gate, partner), expected)


def assert_groups(dtype=torch.float32, tokens=60, transposed=False):
    """Expert 0 gets every token, and expert 4 none."""
    torch.manual_seed(0)
    x, weight, bias = (randn(*s, dtype=dtype) for s in [(tokens, 70), (5, 130, 70), (5, 130)])
    chosen = torch.stack([torch.randint(1, 4, [tokens]), torch.zeros(tokens).long()], 1)
    expected = (weight.double()[chosen] @ x.double()[:, None, :, None])[..., 0] + bias[chosen]
    weight = weight.mT.contiguous().mT if transposed else weight
    groups = expert_kernel.Groups.of(chosen.to(DEVICE), 5)
    for rows in x, x.repeat_interleave(2, 0):
        found = groups.product(*(t.to(DEVICE) for t in (rows, weight, bias)))
        assert_rounded(found.cpu(), expected.flatten(0, 1))


@every_dtype
@pytest.mark.parametrize(("tokens", "transposed"), [(1, False), (30, True), (90, False)])
def test_the_grouped_product_matches_float64(dtype, tokens, transposed):
    assert_groups(dtype, tokens, transposed)


(PREFIX,) = ids(20)
PATHS, ANSWERS = ids(0, 3, 11, seed=1), ids(1, 3, seed=2)


def assert_engine_is_right(engine, model):
    expected = plain_table(model, PREFIX, PATHS, ANSWERS)
    assert_close(engine.score(PREFIX, PATHS, ANSWERS), expected, atol=1e-4, rtol=0)
    (path,) = engine.sample(PREFIX, n_paths=1, max_new_tokens=3, temperature=0, stop_token_ids=())
    assert path == plain_logprobs(model, PREFIX + path)[-4:-1].argmax(-1).tolist()


@pytest.mark.parametrize("name", long_but(["qwen3", "mixtral"], [*FAMILIES, *MIXTURES]))
def test_our_decoder_matches_plain_passes(name):
    model = family(name, num_attention_heads=2, num_key_value_heads=1).to(DEVICE)
    expected = plain_table(model, PREFIX, PATHS, ANSWERS)
    if is_merged := name not in ("llama", "gemma2"):
        merge_in_place(read_spec(ModelInfo(model)))
    engine = triton_engine(model)
    assert_close(engine.score(PREFIX, PATHS, ANSWERS), expected, atol=1e-4, rtol=0)
    parts = engine._executor.explain()
    assert (parts["decoder"], parts["q, k and v"] == "merged") == ("ours, in Triton", is_merged)


@pytest.mark.parametrize("name", long_but(["gpt2"], ["llama", "gpt2", "gpt_oss", "deepseek_v3"]))
def test_the_whole_engine_matches_plain_passes(name):
    engine = triton_engine(model := tiny(name, "eager"))
    assert_engine_is_right(engine, model)
    parts, has_experts = engine._executor.explain(), name in ("gpt_oss", "deepseek_v3")
    assert (parts["attention"], parts.get("experts") == "triton") == ("triton", has_experts)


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


def assert_attends_in_chains():
    for window in 0, 40:
        assert_attends(AttentionShape(4, 2, 16, 16, window, 1.0, True), tokens=300, forking=0.005)


CHAIN = chain_kernel, assert_attends_in_chains
ROTATION, NORM = (layer_kernels, assert_rotates_and_stores), (layer_kernels, assert_adds_and_norms)
EXPERTS = expert_kernel, assert_groups
OTHER_MUTANTS = {
    "a chain sees ahead": (*CHAIN, "(distance >= 0)", "(distance >= -1)"),
    "a chain's window is too wide": (*CHAIN, "(distance < window)", "(distance <= window)"),
    "a chain's window is unmasked": (*CHAIN, "end <= window", "end > 0"),
    "a chain has one key head": (*CHAIN, "head // GROUP * pool", "0 * pool"),
    "a chain has no sink": (*CHAIN, "if SINKS:", "if False:"),
    "the rotation is backwards": (*ROTATION, "(below - above)", "(above - below)"),
    "padding is stored": (*ROTATION, "(slot >= 0) &", "(slot + 1 >= 0) & real & (key_head > 0) &"),
    "the update is not scaled": (*NORM, "update_scale * more", "more"),
    "an expert has one turn": (*EXPERTS, "tl.num_programs(0) * BLOCK_PAIRS", "1 << 20"),
    "an expert overruns": (*EXPERTS, "wanted = (place < end) &", "wanted = (place <= end) &"),
}


@pytest.mark.skipif(ON_GPU, reason="a stray write would spoil the device for the other tests")
@pytest.mark.parametrize("name", OTHER_MUTANTS)
@pytest.mark.long
def test_a_mutant_of_another_kernel_is_caught(name, monkeypatch, tmp_path):
    module, check, old, new = OTHER_MUTANTS[name]
    check()
    mutate(monkeypatch, tmp_path, module, old, new)
    with pytest.raises(AssertionError, match="not close"):
        check()


@pytest.mark.parametrize(
    ("part", "module", "old", "new", "cause"),
    [
        ("attention", attention_kernel, *MUTANTS["pieces merged unweighted"], "numbers differ"),
        ("attention", attention_kernel, "tl.trans(keys)", "tl.nothing(keys)", "failed with"),
        ("attention", chain_kernel, *OTHER_MUTANTS["a chain sees ahead"][2:], "numbers differ"),
        ("layer", layer_kernels, "(below - above)", "(above - below)", "numbers differ"),
        ("experts", expert_kernel, "pair // PAIRS_PER_ROW", "0 * pair", "numbers differ"),
    ],
)
@pytest.mark.long
def test_a_kernel_that_is_wrong_on_the_device_gives_way_to_torch(
    part, module, old, new, cause, monkeypatch, tmp_path, unchecked
):
    mutate(monkeypatch, tmp_path, module, old, new)
    model = family("qwen3_moe", num_attention_heads=2, num_key_value_heads=1, num_hidden_layers=1)
    with pytest.warns(RuntimeWarning, match=f"its {part} kernel, because .*{cause}") as caught:
        assert_engine_is_right(triton_engine(model), model)
    assert len({str(x.message) for x in caught if "kernel, because" in str(x.message)}) == 1


def test_info_says_when_triton_is_missing(cli, monkeypatch):
    assert "not used" not in cli("info")[1]
    monkeypatch.setattr(importlib.util, "find_spec", lambda name, *_: None)
    assert "Triton is not installed, so a GPU takes the torch route" in cli("info")[1]


@pytest.mark.long
def test_it_compiles_for_ampere_and_hopper():
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.engine.gpu.compile_ahead", "--quick"]
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    print(run.stdout)
    assert run.returncode == 0, run.stdout + run.stderr[-3000:]
    assert run.stdout.count("| sm_80 |") == run.stdout.count("| sm_90 |") >= 6
