"""The pool and its graphs over several calls, counted on the meta device."""

import gc
import random
import time
import weakref

import pytest

from benchmarks.decode_step import Device
from pyuqfast.engine.kernels import triton_tiles
from pyuqfast.engine.local import store
from tests.engine.local.test_scheduler import sampling_job


@pytest.fixture(autouse=True)
def an_h100(interpreter, monkeypatch):
    monkeypatch.setattr(triton_tiles, "_MULTIPROCESSORS", 132)


def call(device, prompts, seed, tokens=6):
    """Returns the graphs that it captures."""
    rng, before = random.Random(seed), device.captures
    jobs = (sampling_job(rng.sample(range(9999), 768), 16, tokens, ()) for _ in range(prompts))
    with device.running():
        list(device.executor.run(jobs))
    return device.captures - before


def slots(device):
    return max((x.shape[2] for x in device.executor.store.pool.layers.values()), default=0)


@pytest.mark.parametrize(("name", "prompts"), [("8B", 1), ("8B", 64), ("hybrid", 4)])
def test_only_the_first_call_of_a_size_captures_graphs(name, prompts):
    device = Device(f"random-{name}")
    assert call(device, prompts, seed=0) > 0
    assert [call(device, prompts, seed) for seed in (1, 2)] == [0, 0]


def test_the_pool_passes_its_budget_by_at_most_a_step():
    device = Device("random-135M", batch_tokens=48_000)
    call(device, 80, seed=0)
    assert 48_000 <= slots(device) <= 48_000 + 2048 + 64 + 1024  # the prefix cache, and drafts


def test_memory_goes_back_on_request_and_after_a_time_of_idleness(monkeypatch):
    device = Device("random-135M")
    call(device, 16, seed=0)
    assert slots(device) > 16 * 768
    device.engine.release_memory()
    assert slots(device) == 2048  # the prefix cache

    monkeypatch.setattr(store, "_IDLE_SECONDS", 0.05)
    call(device := Device("random-135M"), 16, seed=0)
    deadline = time.monotonic() + 60
    while slots(device) != 2048 and time.monotonic() < deadline:
        time.sleep(0.01)
    assert slots(device) == 2048


def test_the_wait_for_idleness_keeps_no_pool_alive():
    call(device := Device("random-135M"), 16, seed=0)
    pool = weakref.ref(device.executor.store.pool)
    del device
    gc.collect()
    assert pool() is None
