"""What a call costs beyond its passes, on a model that the user passed in."""

import copy
import random

import pytest

from benchmarks import measure
from benchmarks.report import Row
from pyuqfast import Engine
from pyuqfast.engine.models.view import OURS

STEPS, ROUNDS = 16, 15


@pytest.fixture(scope="module")
def model(loaded):
    users = copy.copy(loaded[0])
    del vars(users)[OURS]
    return users


def best_in_turns(benchmark, device, calls):
    """Each is an engine, the length of a new prompt, and the tokens to draw."""
    rng, seconds = random.Random(0), [[] for _ in calls]

    def one_round():
        for (engine, prompt, tokens), times in zip(calls, seconds, strict=True):
            prefix = [rng.randrange(1000, 9000) for _ in range(prompt)]
            options = {"n_paths": 1, "max_new_tokens": tokens, "stop_token_ids": ()}
            times.append(measure.seconds(lambda: engine.sample(prefix, **options), device))  # noqa: B023

    benchmark.pedantic(one_round, rounds=ROUNDS)
    return map(min, seconds)


def test_a_call_of_one_step(benchmark, rows, model, device):
    engine, work = Engine(model), "One token for one path"
    call, longer = best_in_turns(benchmark, device, [(engine, 1, 1), (engine, 1, 1 + STEPS)])
    rows += [Row(work, "as a step", (longer - call) / STEPS), Row(work, "as a whole call", call)]


def test_a_new_prompt(benchmark, rows, model, device):
    engines = {"no prefix cache": Engine(model, prefix_cache_tokens=0), "default": Engine(model)}
    times = best_in_turns(benchmark, device, [(engine, 64, 1) for engine in engines.values()])
    rows += [Row("A new prompt of 64 tokens", *pair) for pair in zip(engines, times, strict=True)]
