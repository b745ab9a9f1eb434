"""Forwarding the draws before the host has seen them changes no result."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pyuqfast import Scorer
from pyuqfast.engine.local import readout
from pyuqfast.engine.local.executor import LocalExecutor
from pyuqfast.engine.local.runner import Runner
from pyuqfast.engine.local.shared import SharedBackend
from pyuqfast.options import Batching
from tests.engine.local.test_scheduler import sampling_job
from tests.models import count_tokens, ids, tiny, tiny_tokenizer, tiny_writer


def ahead(patch):
    """As on a GPU."""
    patch.setattr(SharedBackend, "runs_ahead", True)


@settings(max_examples=15)
@given(
    seed=st.integers(0, 99),
    room=st.sampled_from([60, 150, 9999]),
    temperature=st.sampled_from([0, 0.3, 1]),  # at a low one, paths draw the same tokens
    early_stop=st.booleans(),
)
def test_estimates_are_those_of_steps_in_turn(seed, room, temperature, early_stop):
    model = tiny_writer(tiny_tokenizer(), seed=seed)
    options = {"n_paths": 6, "max_new_tokens": 12, "seed": seed, "early_stop": early_stop}

    def estimates():
        scorer = Scorer(model, tiny_tokenizer(), template=None, max_batch_tokens=room, draft_rows=0)
        questions = ["One?", "Why two?", "One?", "Q: 3"]
        found = list(scorer.ask_many(questions, temperature=temperature, **options))
        store = scorer._pipeline.executor.store
        assert len(store.tree) == len(store.cached)
        return [[p.text for p in e.paths] for e in found], [e.nll or 0 for e in found]

    texts, numbers = estimates()
    with pytest.MonkeyPatch.context() as patch:
        ahead(patch)
        assert estimates() == (texts, pytest.approx(numbers, abs=1e-3))


def test_the_next_pass_starts_before_the_wait_and_new_work_joins_it(monkeypatch):
    ahead(monkeypatch)
    executor, wait = LocalExecutor(model := tiny(), Batching(draft_rows=0)), readout.Results.wait
    events = count_tokens(model)
    monkeypatch.setattr(readout.Results, "wait", lambda self: events.append("wait") or wait(self))

    def two_requests(prefixes):
        yield from sampling_job(prefixes[0], 3, 1)
        yield from sampling_job(prefixes[1], 2, 2)

    list(executor.run([sampling_job(*ids(9), 4, 4), two_requests(ids(5, 7, seed=1))]))
    assert events == [9 + 5, 4, "wait", 4 + 7, "wait", 4 + 2, "wait", "wait"]


def test_a_prompt_that_gives_nan_fails_alone(monkeypatch):
    ahead(monkeypatch)
    model, prefixes = tiny(), [[3, 4], [5, 1], [6, 7]]
    executor = LocalExecutor(model, Batching(draft_rows=0))

    def job(prefix):
        try:
            return (yield from sampling_job(prefix, 2, 5))
        except ValueError:
            return None

    first, _, last = executor.run(map(job, prefixes))
    model.get_input_embeddings().weight.data[1] = math.nan
    assert list(executor.run(map(job, prefixes))) == [first, None, last]
    assert len(executor.store.tree) == 0


def test_running_out_of_memory_ahead_loses_nothing(monkeypatch):
    executor, failures, run = LocalExecutor(tiny(), Batching(draft_rows=0)), [3], Runner.run
    expected = list(executor.run(sampling_job(prefix, 2, 6) for prefix in ids(4, 5)))

    def fail_once(self, one, extras):
        failures[0] -= one.drawn is not None
        if failures[0] == 0 and one.drawn:
            raise torch.OutOfMemoryError
        return run(self, one, extras)

    ahead(monkeypatch)
    monkeypatch.setattr(Runner, "run", fail_once)
    with pytest.warns(RuntimeWarning, match="Memory ran out"):
        assert list(executor.run(sampling_job(prefix, 2, 6) for prefix in ids(4, 5))) == expected
    assert len(executor.store.tree) == 0
