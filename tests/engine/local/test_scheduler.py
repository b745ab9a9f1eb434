"""Who is in a step, and what one job can do to the others."""

import math
import threading
from concurrent.futures import Future

import pytest
import torch

from pyuqfast import Engine, Scorer
from pyuqfast.engine.background import Background
from pyuqfast.engine.local.executor import LocalExecutor
from pyuqfast.engine.loop import Loop
from pyuqfast.engine.requests import PathStart, SampleRequest
from pyuqfast.engine.token_engine import _job
from pyuqfast.options import Batching, Sampling
from tests.models import count_tokens, ids, plain_table, tiny, tiny_tokenizer, tiny_writer


def sampling_job(prefix, paths, limit, stop=()):
    starts = [PathStart(f"{prefix} {i}") for i in range(paths)]
    return (
        yield SampleRequest(
            prefix,
            starts,
            limit,
            Sampling(n_paths=1, max_new_tokens=1, temperature=3.0, seed=0),
            frozenset(stop),
        )
    )


@pytest.mark.parametrize("route", ["native", "torch"])
@pytest.mark.parametrize("mode", ["ask", "score"])
def test_a_prompt_that_gives_nan_fails_alone_and_leaves_nothing_behind(route, mode):
    tokenizer = tiny_tokenizer()
    model = tiny_writer(tokenizer)
    scorer = Scorer(model, tokenizer, template="A long preamble, " * 6 + "{question}")
    scorer._pipeline.executor.route = route
    prompts = ["Why ~?", *(f"Is it {i}?" for i in range(12)), "Or ~?"]

    def results(prompts):
        if mode == "score":
            return list(scorer.score_many((prompt, [" Answer: 4", " A: 5"]) for prompt in prompts))
        return list(scorer.ask_many(prompts, n_paths=2, max_new_tokens=3, temperature=0))

    expected = [estimate.nll for estimate in results(prompts[1:-1])]
    model.get_input_embeddings().weight.data[tokenizer.convert_tokens_to_ids("~")] = math.nan
    first, *good, last = results(prompts)
    assert "NaN" in first.error
    assert "NaN" in last.error
    for batch in good, results(prompts[1:-1]):
        assert [estimate.nll for estimate in batch] == pytest.approx(expected, abs=1e-3)


def test_room_goes_by_the_tokens_that_paths_use():
    """Only one of these jobs would fit if each path were given its 400 tokens."""
    model = tiny()
    executor, passes = LocalExecutor(model, Batching(max_batch_tokens=3000)), count_tokens(model)
    list(executor.run(sampling_job(prefix, 4, 400, range(60)) for prefix in ids(*[20] * 8)))
    assert passes[0] == 8 * 20


def test_paths_that_outgrow_the_batch_take_turns_and_come_out_the_same():
    model, prefixes = tiny(), ids(*[10] * 4)
    roomy, tight = (LocalExecutor(model, Batching(max_batch_tokens=n)) for n in (9999, 700))
    expected = list(roomy.run(sampling_job(prefix, 2, 150) for prefix in prefixes))
    passes = count_tokens(model)
    assert list(tight.run(sampling_job(prefix, 2, 150) for prefix in prefixes)) == expected
    assert passes[0] == 4 * 10
    assert tight.store.tree.slots <= 700 + 8 + 10  # one step, and a prompt that is tried
    assert sum(passes) < 1.5 * 4 * 310


@pytest.mark.parametrize("large", [[127], [128], [128, 128], [4096]])
def test_a_short_request_joins_large_ones_at_the_next_step(large):
    model = tiny()
    executor, passes = LocalExecutor(model), count_tokens(model)
    with executor.open((loop := Loop()).wake, in_order=False) as batch:
        for i, paths in enumerate(large):
            loop.submit(sampling_job([3, i], paths, 30))
        while len(passes) < 2:
            loop.turn(batch, lambda: None)
        short = loop.submit(sampling_job([4], 2, 3))
        while not short.done():
            loop.turn(batch, lambda: None)
    assert (len(short.result()), len(passes)) == (2, 2 + 3)
    assert max(passes) <= 128 + 2


def test_a_large_table_is_read_in_steps_and_can_be_cancelled_between_them():
    model = tiny()
    engine, passes = Engine(model), count_tokens(model)
    request = engine._score_request([3], ids(*[50] * 400), [[4]])

    def job():
        yield request

    with engine._executor.open((loop := Loop()).wake, in_order=False) as batch:
        future = loop.submit(job())
        loop.turn(batch, lambda: None)
        future.cancel()
        loop.turn(batch, lambda: None, timeout=0)
        assert (len(loop), batch.step()) == (0, False)
    assert 0 < sum(passes) < 400 * 50 / 4


def test_jobs_from_other_threads_share_passes_and_a_cancelled_one_never_runs():
    model = tiny()
    engine, passes, submitted = Engine(model), count_tokens(model), threading.Event()
    jobs = [_job(engine._score_request([5, 6, i], [[7]], [[8]])) for i in range(9)]
    in_a_pass, background = threading.Event(), Background(engine._executor)
    model.register_forward_hook(lambda *_: (in_a_pass.set(), submitted.wait(60))[0])
    background.submit(jobs[0])
    in_a_pass.wait(60)
    futures = [*map(background.submit, jobs[1:])]
    futures[2].cancel()
    submitted.set()
    futures[-1].result(60)
    assert passes == [4, 7 * 2]


def test_the_loop_sleeps_while_a_job_waits_for_another_thread(monkeypatch):
    turns, turn, outside = [], Loop.turn, Future()
    monkeypatch.setattr(Loop, "turn", lambda *given: turns.append(1) or turn(*given))

    def job():
        return (yield outside)

    threading.Timer(0.3, outside.set_result, [7]).start()
    assert ([*LocalExecutor(tiny()).run([job()])], len(turns) < 6) == ([7], True)


def test_calls_that_interleave_or_are_abandoned_leave_only_the_cache():
    tokenizer = tiny_tokenizer()
    scorer = Scorer(tiny_writer(tokenizer), tokenizer, prefix_cache_tokens=100)
    options = {"n_paths": 40, "max_new_tokens": 4, "seed": 0}
    first, second = (scorer.ask_many(["One?", "Two?"] * 4, **options) for _ in range(2))
    for _ in range(3):
        assert next(first).nll == pytest.approx(next(second).nll, abs=1e-3)
    del first, second
    assert len(scorer._pipeline.executor.store.tree) == 100


def test_an_interrupt_leaves_a_working_engine():
    model, request = tiny(), (*ids(60), ids(3, 4), ids(2))
    engine = Engine(model)

    def interrupt(*_):
        hook.remove()
        raise KeyboardInterrupt

    hook = model.model.layers[1].register_forward_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        engine.score(*request)
    torch.testing.assert_close(
        engine.score(*request), plain_table(model, *request), atol=1e-4, rtol=0
    )
