"""Convolutions and recurrent layers on the tree equal plain passes, whatever is kept of them."""

import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from pyuqfast import _C, Engine, Scorer
from pyuqfast.engine.device import Cpu
from pyuqfast.engine.kernels import history
from pyuqfast.engine.models.loading import adopt
from pyuqfast.measures.catalog import OPTIONAL_MEASURES
from tests.engine.local.test_cached import distinct
from tests.engine.local.test_scheduler import sampling_job
from tests.hybrids import CPU_HYBRIDS, HYBRIDS, hybrid
from tests.models import count_tokens, ids, plain_logprobs, plain_table, tiny_tokenizer
from tests.ops.contract import every_dtype
from tests.probes import random_probe

pytestmark = pytest.mark.filterwarnings("error:pyuqfast is not using")
KINDS = ["qwen3_5", "granite_4", "lfm2"]
LONG = *ids(1000), ids(0, 3, 70, 130, seed=1), ids(1, 3, seed=2)


def engine_of(model, **options):
    engine = Engine(model, **options)
    assert engine._executor.explain()["decoder"] == "ours, in native code"
    return engine


def assert_scores(engine, model, *request):
    assert_close(engine.score(*request), plain_table(model, *request), atol=1e-4, rtol=0)


def assert_greedy(model, prefix, path):
    rows = plain_logprobs(model, prefix + path)[len(prefix) - 1 : -1]
    assert (rows.amax(-1) - rows[range(len(path)), path]).max() < 1e-4


@pytest.mark.isa
@pytest.mark.parametrize("name", HYBRIDS | CPU_HYBRIDS)
def test_a_thousand_tokens_match_plain_passes(name):
    assert_scores(engine_of(model := hybrid(name)), model, *LONG)


@pytest.mark.parametrize("name", KINDS[:2])
def test_the_state_of_these_models_lasts(name):
    model, (prefix,) = hybrid(name), ids(1000)
    model.model.layers[1].self_attn.o_proj.weight.data.zero_()
    first, second = (plain_logprobs(model, x + prefix[200:])[-1] for x in ids(200, 200, seed=1))
    assert (first - second).abs().max() > 0.01


@pytest.mark.isa
@every_dtype
@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("qwen3_5", {"linear_key_head_dim": 128, "linear_value_head_dim": 128}),
        (
            "qwen3_5",
            {"linear_key_head_dim": 21, "linear_value_head_dim": 83, "linear_conv_kernel_dim": 2},
        ),
        ("granite_4_dense", {"mamba_n_heads": 16, "mamba_d_head": 4, "mamba_d_state": 40}),
        ("lfm2", {"hidden_size": 552, "conv_L_cache": 5}),
    ],
)
def test_every_size_and_dtype_matches_float32(name, sizes, dtype):
    model, request = hybrid(name, initializer_range=0.03, **sizes).to(dtype), (*ids(200), *LONG[1:])
    found = engine_of(model).score(*request)
    expected = plain_table(model.float(), *request)
    assert_close(found, expected, atol=8 * torch.finfo(dtype).eps + 1e-4, rtol=0)


@pytest.mark.parametrize("name", KINDS)
def test_long_paths_are_drawn_as_plain_passes_draw_them_and_each_token_is_forwarded_once(name):
    model, (prefix,) = hybrid(name), ids(70)
    engine, passes = engine_of(model, draft_rows=0), count_tokens(model)
    how = {"n_paths": 3, "max_new_tokens": 600, "stop_token_ids": (), "seed": 0}
    paths = engine.sample(prefix, **how)
    assert sum(passes) == distinct([prefix + path[:-1] for path in paths])
    assert paths == Engine(model, backend="cached").sample(prefix, **how)


@pytest.mark.parametrize("name", KINDS)
def test_drafts_save_steps_and_no_rejected_one_leaves_a_trace(name):
    model, (start,) = hybrid(name, vocab_size=12), ids(30)
    prefix, how = [token % 12 for token in start], {"temperature": 0, "stop_token_ids": ()}
    engine, passes = engine_of(model, draft_rows=48), count_tokens(model)
    (path,) = engine.sample(prefix, n_paths=1, max_new_tokens=300, **how)
    assert len(passes) < 280
    assert max(passes[1:]) <= 48  # nothing was forwarded again
    assert_greedy(model, prefix, path)


@pytest.mark.parametrize("name", KINDS)
def test_the_prefix_cache_serves_a_prompt_and_a_preamble(name):
    model, (preamble, *questions) = adopt(hybrid(name)), ids(700, 40, 41, 42, 43)
    requests = [(preamble + question, [[]], [[3, 4]]) for question in [questions[0], *questions]]
    expected = [plain_table(model, *request) for request in requests]
    engine, passes = engine_of(model), count_tokens(model)
    assert_close([engine.score(*request) for request in requests], expected, atol=1e-4, rtol=0)
    passes[:2] = [sum(passes[:2])]  # a long prompt takes two
    again = passes[2] - 42  # from the last checkpoint that stays, to the first fork
    assert passes == [741, 1, 42 + again, 43, 44]
    assert again == 0 if name == "lfm2" else 0 < again < 512


@pytest.mark.parametrize("name", KINDS[:2])
@settings(max_examples=25)
@given(seed=st.integers(0, 10**6), budget=st.sampled_from([0, 30_000, 1 << 30]))
def test_any_order_of_branches_is_right_under_any_budget(name, seed, budget):
    """Each request leaves the cached tree at a random node, in passes of a random length."""
    rng, model = random.Random(seed), adopt(hybrid(name))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(history, "_LEAST_PATHS", 0)
        patch.setattr(history, "_LASTING", rng.choice([40, 512]))
        patch.setattr(history, "_IDLE_BYTES", rng.choice([0, 1 << 30]))
        patch.setattr(Cpu, "cache_bytes", lambda *_: budget)
        patch.setattr(Cpu, "recurrent_pass_tokens", rng.choice([7, 50, 1024]))
        engine, known = engine_of(model, max_batch_tokens=4096), ids(150, seed=seed)
        for turn in range(5):
            base = rng.choice(known)
            prefix = base[: rng.randint(1, len(base))] + ids(rng.choice([0, 2, 60]), seed=turn)[0]
            stem = base[len(prefix) :][:50]
            paths = [
                stem[: rng.randint(0, 50)] + x for x in ids(0, 1, rng.randint(0, 70), seed=turn)
            ]
            assert_scores(engine, model, prefix, paths, ids(1, 4, seed=turn))
            known.append(prefix)


@pytest.mark.parametrize("name", KINDS)
def test_a_preempted_job_goes_on_with_the_same_paths(name):
    def paths(**options):
        jobs = (sampling_job(prefix, 3, 150, ()) for prefix in ids(20, 50, 9))
        return list(engine_of(model, draft_rows=0, **options)._executor.run(jobs))

    model = hybrid(name)
    passes = count_tokens(model)
    expected, without = paths(), sum(passes)
    assert paths(max_batch_tokens=700) == expected
    assert sum(passes) > 2.1 * without  # some were forwarded again


@pytest.mark.parametrize("name", KINDS)
def test_a_whole_job_with_a_probe_or_a_schema_is_that_of_plain_passes(name):
    tokenizer = tiny_tokenizer()
    model = hybrid(name, vocab_size=len(tokenizer))
    model.lm_head.weight.data[tokenizer.eos_token_id, 0] = 1
    words = {"type": "string", "minLength": 40, "maxLength": 60}
    schema = {"type": "object", "properties": dict.fromkeys("abc", words), "required": [*"abc"]}
    how = {"n_paths": 3, "max_new_tokens": 250, "seed": 3}
    for options, more in (
        (
            {"probe": random_probe(model, tokenizer, labels=["7", "8"]), "labels": ["7", "8"]},
            {"measures": OPTIONAL_MEASURES},
        ),
        ({}, {"schema": schema}),
    ):
        found, expected = (
            Scorer(model, tokenizer, backend=backend, template=None, **options).ask(
                "Why? " * 9, **how, **more
            )
            for backend in ("shared", "cached")
        )
        assert [path.text for path in found.paths] == [path.text for path in expected.paths]
        assert (found.status, found.nll) == ("ok", pytest.approx(expected.nll, abs=1e-3))
        assert found.measures == pytest.approx(expected.measures, rel=1e-3, abs=1e-4)
        assert [x.nll for x in found.fields.values()] == pytest.approx(
            [x.nll for x in expected.fields.values()], abs=1e-3
        )


def test_paths_share_one_state_until_their_records_outgrow_it():
    model = hybrid("qwen3_5", linear_key_head_dim=128, linear_value_head_dim=128)
    engine = engine_of(model, draft_rows=0)
    engine.sample(*ids(300), n_paths=16, max_new_tokens=40, stop_token_ids=(), seed=0)
    windows, records, states = engine._executor.store.pool.history._touched
    assert (states <= 2, records <= 16 * 40 + 32, windows <= 16 * 18) == (True, True, True)


def test_a_pass_that_fails_leaves_nothing_that_a_later_one_trusts(monkeypatch):
    engine, failures, run = (
        engine_of(model := adopt(hybrid("qwen3_5"))),
        [ValueError()],
        _C.run_layers,
    )

    def fail_once(*arguments):
        if failures:
            raise failures.pop()
        run(*arguments)

    engine.score(LONG[0][:100], [[]], [[3]])
    monkeypatch.setattr(_C, "run_layers", fail_once)
    with pytest.raises(ValueError):
        engine.score(*LONG)
    assert_scores(engine, model, *LONG)


def test_a_hook_sends_a_hybrid_to_the_cached_backend():
    engine, request = engine_of(model := hybrid("qwen3_5")), (*ids(30), *LONG[1:])
    assert_scores(engine, model, *request)
    model.model.layers[1].register_forward_pre_hook(lambda _, inputs: inputs[0].tanh())
    assert_scores(engine, model, *request)
    assert "a hook watches" in engine._executor.explain()["backend"]
    assert engine.backend == "cached"


@pytest.mark.parametrize("name", KINDS[:2])
@pytest.mark.parametrize("part", ["windows", "records", "decays", "states"])
def test_a_kernel_that_drops_a_part_of_the_history_is_caught(name, part, monkeypatch):
    engine, run = engine_of(model := hybrid(name)), _C.run_layers

    def forgetful(calls, *arguments):
        for _, memory, *_ in calls:
            if len(memory) == 4:
                memory[["windows", "records", "decays", "states"].index(part)][:99].fill_(
                    part == "decays"
                )
        run(calls, *arguments)

    monkeypatch.setattr(_C, "run_layers", forgetful)
    with pytest.raises(AssertionError, match="not close"):
        assert_scores(engine, model, *LONG)
