"""A full batch, the whole of `ask_many`, and where the time goes by kernel."""

import random

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks import shapes
from benchmarks.report import OURS
from benchmarks.workloads import TEMPERATURE, problems, request
from pyuqfast import Engine, Scorer
from pyuqfast.engine.requests import PathStart, SampleRequest
from pyuqfast.options import Sampling

pytestmark = pytest.mark.long

PROMPTS, ROUNDS = 64, 2  # on a GPU, the first round captures the graphs
RNG = random.Random(0)


@pytest.fixture(scope="module")
def works(loaded, size):
    """Each takes the number of prompts."""
    engine, vocab = Engine(loaded[0]), loaded[0].config.vocab_size
    sampling = Sampling(
        n_paths=size.paths, max_new_tokens=size.path_tokens, temperature=TEMPERATURE, seed=0
    )

    def job():
        starts = [PathStart(str(i)) for i in range(size.paths)]
        prompt = request(size, vocab, RNG)[0]
        return (yield SampleRequest(prompt, starts, size.path_tokens, sampling, frozenset()))

    def sample(count):
        for paths in engine._executor.run(job() for _ in range(count)):
            assert [*map(len, paths)] == [size.path_tokens] * size.paths

    def score(count):
        requests = (request(size, vocab, RNG) for _ in range(count))
        tables = engine.score_many((prompt, paths, [answer]) for prompt, paths, answer in requests)
        assert torch.stack(tables).isfinite().all()

    return {"SCORE": score, "SAMPLE": sample}


@pytest.mark.parametrize("work", ["SCORE", "SAMPLE"])
def test_a_full_batch(timed, works, work):
    timed(f"{PROMPTS} prompts of {work}", OURS, lambda: works[work](PROMPTS), rounds=ROUNDS)


def test_the_whole_of_ask_many(timed, loaded, size):
    model, tokenizer = loaded
    scorer = Scorer(model, tokenizer or shapes.random_tokenizer(model.config.vocab_size))

    def run():
        questions = [question for question, _ in problems(PROMPTS, RNG.random())]
        estimates = scorer.ask_many(questions, n_paths=size.paths, max_new_tokens=size.path_tokens)
        assert all(estimate.status != "error" for estimate in estimates)

    timed(f"ask_many, {PROMPTS} questions of {size.paths} paths", OURS, run, rounds=ROUNDS)


@pytest.mark.parametrize("work", ["SCORE", "SAMPLE"])
def test_a_profile_by_kernel(works, work, device, capsys):
    for _ in range(3):
        works[work](1)
    on_gpu = device.type == "cuda"
    with profile(activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU]) as found:
        works[work](1)
    order = "self_device_time_total" if on_gpu else "self_cpu_time_total"
    with capsys.disabled():
        print(f"\n{work}\n{found.key_averages().table(order, 15, max_name_column_width=60)}")
