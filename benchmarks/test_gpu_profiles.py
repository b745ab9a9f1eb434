"""Where a GPU's time goes, by kernel, and what other block sizes and warps would give."""

import functools
import itertools
import random
from unittest.mock import patch

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks import measure, shapes
from benchmarks.report import OURS, Row
from benchmarks.workloads import problems
from pyuqfast import Engine, Scorer
from pyuqfast.engine.models.loading import adopt

pytestmark = pytest.mark.long

RNG = random.Random(0)
# For each kernel: its module, a model that runs it, and the values to try for its options.
SWEEPS = {
    "chain_kernel": ("chain_kernel", "8B", {"BLOCK_KEYS": [32, 64, 128], "num_warps": [4, 8]}),
    "attend_kernel": ("attention_kernel", "8B", {"BLOCK_KEYS": [32, 64, 128], "num_warps": [4, 8]}),
    "grouped_kernel": ("expert_kernel", "30B-A3B", {"num_stages": [2, 4], "num_warps": [4, 8]}),
    "recur_kernel": ("history_kernels", "9B-hybrid", {"num_warps": [2, 4]}),
    "expand_kernel": ("expand_kernel", "8B-Q8_0", {"num_warps": [2, 4, 8]}),
}


@pytest.fixture(autouse=True)
def needs_a_gpu(device):
    if device.type != "cuda":
        pytest.skip("give --device cuda")


@pytest.fixture(scope="module")
def model_of(device):
    return functools.lru_cache(1)(lambda name: shapes.four_layers(name, device)[0])


def works(model):
    engine = Engine(model, draft_rows=0, prefix_cache_tokens=0)

    def sample(prompt, paths, tokens):
        prefix = RNG.choices(range(model.config.vocab_size), k=prompt)
        engine.sample(prefix, n_paths=paths, max_new_tokens=tokens, stop_token_ids=())

    return {
        "a prompt of 2,000": functools.partial(sample, 2000, 1, 1),
        "32 steps of 16 paths": functools.partial(sample, 64, 16, 32),
        "32 steps of 64 paths": functools.partial(sample, 64, 64, 32),
    }


def profiled(run):
    for _ in range(3):  # which compile, capture and check
        run()
    with profile(activities=[ProfilerActivity.CUDA]) as found:
        run()
    return found.key_averages()


@pytest.mark.parametrize("name", shapes.ON_A_GPU)
def test_a_profile_by_kernel(rows, device, model_of, name, capsys):
    for work, run in works(model_of(name)).items():
        table = profiled(run).table("self_device_time_total", 12, max_name_column_width=60)
        rows.append(Row(f"Four layers: {work}", name, measure.seconds(run, device)))
        with capsys.disabled():
            print(f"\n{name}: {work}\n{table}")


def test_decide_many(timed, device):
    model = adopt(shapes.random_model("random-8B", device, torch.bfloat16))
    scorer = Scorer(model, shapes.random_tokenizer(model.config.vocab_size))
    options = [f"shelf {letter}" for letter in "abcdefgh"]
    questions = {"place": {"type": "choice", "instructions": "Where is it?", "criteria": options}}

    def run():
        inputs = [text for text, _ in problems(2000, RNG.random())]
        assert not any(estimate.error for estimate in scorer.decide_many(inputs, questions))

    timed("8B: decide_many, 2,000 inputs of 8 options", OURS, run, rounds=2)


@pytest.mark.parametrize("name", SWEEPS)
def test_a_sweep(rows, model_of, name):
    module, model, choices = SWEEPS[name]
    kernel = getattr(pytest.importorskip(f"pyuqfast.engine.kernels.{module}"), name)
    launch = kernel.run
    for values in itertools.product(*choices.values()):
        options = dict(zip(choices, values, strict=True))
        with patch.object(kernel, "run", lambda *a, own=options, **k: launch(*a, **k | own)):
            for work, run in itertools.islice(works(model_of(model)).items(), 2):
                times = [x.self_device_time_total for x in profiled(run) if x.key == name]
                rows += [Row(f"{name}: {work}", str(options), time / 1e6) for time in times]
