"""The Triton kernels for convolutions and recurrent layers: in the interpreter, or on a GPU."""

import pytest
import torch
from torch.testing import assert_close

from pyuqfast.engine.kernels import checks, history, history_kernels
from pyuqfast.engine.kernels.check_cases import Recall
from pyuqfast.engine.kernels.spec import RecurrentShape
from pyuqfast.engine.local.runner import Pass
from tests.engine.gpu.stand_ins import DEVICE, ON_GPU, mutate, triton_engine, use_graphs
from tests.engine.local.test_hybrids import assert_greedy
from tests.hybrids import HYBRIDS, hybrid
from tests.models import ids, long_but, plain_table
from tests.ops.contract import every_dtype

NARROW = {"num_attention_heads": 2, "num_key_value_heads": 1}
NARROW |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "mamba_n_heads": 2}
DELTA = Recall(RecurrentShape(True, 2, 1, 24, 40), 128, 4, True)
MAMBA = Recall(RecurrentShape(False, 4, 2, 16, 8), 96, 4, True)


def assert_scores(name, tokens):
    model, request = (
        hybrid(name, **NARROW),
        (*ids(tokens), ids(0, 3, 20, seed=1), ids(1, 3, seed=2)),
    )
    expected, engine = plain_table(model, *request), triton_engine(model)
    assert_close(engine.score(*request), expected, atol=1e-4, rtol=0)
    assert engine._executor.explain()["decoder"] == "ours, in Triton"


@pytest.mark.parametrize("name", long_but(["qwen3_5"], HYBRIDS))
def test_our_decoder_matches_plain_passes(name):
    assert_scores(name, 70)


@pytest.mark.parametrize("name", ["qwen3_5", "granite_4_dense"])
@pytest.mark.long
def test_it_does_over_a_thousand_tokens(name):
    assert_scores(name, 1000)


@every_dtype
@pytest.mark.parametrize("case", [DELTA, MAMBA, Recall(None, 48, 3, False)])
def test_the_check_on_first_use_passes(case, dtype, unchecked):
    assert checks.passes("history", DEVICE, dtype, case)


def test_drawn_tokens_go_to_their_own_rows_when_ancestors_are_forwarded_again(monkeypatch):
    use_graphs(monkeypatch)
    engine = triton_engine(model := hybrid("qwen3_5", **NARROW), draft_rows=0)
    (prefix,) = ids(40)
    how = {"n_paths": 1, "max_new_tokens": 3, "temperature": 0, "stop_token_ids": ()}
    for prompt in prefix, prefix[:12]:
        assert_greedy(model, prompt, *engine.sample(prompt, **how))


def test_the_host_refuses_a_token_that_was_never_drawn():
    engine = triton_engine(hybrid("qwen3_5", **NARROW))
    runner = engine._executor._backend().runner
    nodes = runner.store.tree.step([runner.store.tree.new_root()], [-1])
    with pytest.raises(RuntimeError, match="has not been drawn"):
        runner.run(Pass(runner.to_forward(nodes), [0]), [])


@pytest.mark.parametrize(
    "name", long_but(["granite_4_dense"], ["qwen3_5", "granite_4_dense", "lfm2"])
)
def test_steps_are_replayed_from_graphs_across_folds(name, monkeypatch):
    """A graph's first pass and its check each run twice, which must not fold a state twice."""
    monkeypatch.setattr(history, "_RECENT", 1)
    monkeypatch.setattr(history, "_LEAST_FOLD", 16)
    replays, (prefix,) = use_graphs(monkeypatch), ids(49)
    engine = triton_engine(model := hybrid(name, **NARROW), draft_rows=0)
    (path,) = engine.sample(prefix, n_paths=1, max_new_tokens=20, temperature=0, stop_token_ids=())
    assert_greedy(model, prefix, path)
    assert len(replays) >= 12


MUTANTS = {
    "no decay": ("return tl.exp(later), tl.exp(tl.sum(logs, 0))", "return tl.exp(0 * later), 1.0"),
    "a record is dropped": ("range(folded, ancestors, 16)", "range(folded + 1, ancestors, 16)"),
    "no checkpoint": ("is_state & (slot >= 0)", "is_state & (slot < -1)"),
    "no correction": ("for j in range(count - 1)", "for j in range(0)"),
    "no window is kept": ("own, (slot >= 0) & real", "own * 0, (slot >= 0) & real"),
}


@pytest.mark.skipif(ON_GPU, reason="a stray read would spoil the device for the other tests")
@pytest.mark.parametrize("name", MUTANTS)
@pytest.mark.long
def test_a_mutant_fails_the_check_on_first_use(name, monkeypatch, tmp_path, unchecked):
    mutate(monkeypatch, tmp_path, history_kernels, *MUTANTS[name])
    with pytest.warns(RuntimeWarning, match="its history kernel, because its numbers differ"):
        assert not checks.passes("history", DEVICE, torch.float32, DELTA)
