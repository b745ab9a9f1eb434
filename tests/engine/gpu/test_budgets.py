"""A decode step of an 8B model, counted on the meta device. Its time is for the benchmark."""

import pytest

from benchmarks import decode_step
from pyuqfast.engine.device import Device
from pyuqfast.engine.kernels import triton_tiles
from tests.engine.local.test_scheduler import sampling_job
from tests.models import ids


@pytest.fixture(autouse=True)
def an_h100(interpreter, monkeypatch):
    monkeypatch.setattr(triton_tiles, "_MULTIPROCESSORS", 132)


def test_a_step_is_one_graph_and_reads_everything_once():
    step = decode_step.count()
    assert (step.graphs, step.uploads, step.downloads) == (1, 2, 1)
    assert (step.graph_nodes <= 330, step.launches <= 12) == (True, True)
    assert step.weight_passes == pytest.approx(1, abs=1e-3)
    assert step.least_bytes <= step.weight_bytes + step.key_value_bytes <= 1.3 * step.least_bytes


def test_the_count_sees_a_head_and_a_prompt_that_are_read_again(monkeypatch):
    monkeypatch.setattr(Device, "logits_bytes", 128 << 20)
    options = triton_tiles._options
    monkeypatch.setattr(triton_tiles, "_options", lambda *given: options(*given)._replace(tile=4))
    step = decode_step.count()
    assert (step.uploads, step.launches > 12, step.weight_passes > 1.2) == (5, True, True)
    assert step.key_value_bytes > step.least_bytes


@pytest.mark.parametrize(("prompts", "paths", "tokens"), [(1, 16, 768), (8, 4, 200)])
def test_a_hybrids_first_call_keeps_the_graphs_that_it_captures(prompts, paths, tokens):
    device = decode_step.Device("random-hybrid")
    pool = device.executor.store.pool

    def captures_that_are_dropped():
        device.captures = 0
        jobs = (sampling_job(prefix, paths, 96, ()) for prefix in ids(*[tokens] * prompts))
        with device.running():
            list(device.executor.run(jobs))
        return device.captures - sum(len(graphs._graphs) for graphs in pool.graphs)

    assert captures_that_are_dropped() == 0
    device.executor.store.shrink()  # as after an idle minute
    assert captures_that_are_dropped() == 0


def test_score_is_one_graph():
    assert decode_step.score(is_ours=False, calls=3)[1] == 1
