"""The CUDA draw, run on the CPU."""

import sys

import pytest
import torch

from pyuqfast import _C
from pyuqfast.engine.kernels import checks, sampler
from tests.engine.local.draws import DrawContract, drawer
from tests.ops.contract import peaked
from tests.ops.simt.device import Device, SimulatorError

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the simulator needs ELF")


@pytest.fixture(scope="module")
def simulator():
    return Device()


class TestSimulatedDraw(DrawContract):
    DRAWS = 13  # each takes the simulator a while

    @pytest.fixture
    def draw(self, simulator, monkeypatch):
        monkeypatch.setattr(_C, "draw", simulator.draw)
        return drawer(sampler.draw_natively, "cpu")

    def test_it_draws_the_tokens_that_the_cpu_draws(self, draw, monkeypatch):
        row, uniforms = peaked(50257, dtype=torch.bfloat16)[0], [0.1, 0.5, 0.9]  # 13 slices
        found = draw(row, uniforms, 3.0, 0.9, 500)
        monkeypatch.undo()
        assert found.tolist() == draw(row, uniforms, 3.0, 0.9, 500).tolist()
        assert len(set(found.tolist())) > 1

    def test_a_row_that_is_out_of_range_is_not_read(self, draw):
        rows, uniforms = torch.tensor([-1, 1]), torch.zeros(2).double()
        assert (
            sampler.draw_natively(torch.zeros(1, 5), rows, uniforms, 1.0, 1.0, 0).tolist()
            == [-1] * 2
        )

    def test_a_greedy_draw_is_the_largest_logit(self, draw):
        greedy(draw)

    def test_it_passes_its_own_check(self, draw):
        assert checks.passes.__wrapped__("draw", torch.device("cpu"), torch.bfloat16)


def nucleus(draw):
    TestSimulatedDraw().test_a_draw_is_the_token_at_its_quantile(draw, torch.float32, 3, 0.8, 40)


def slices(draw):
    TestSimulatedDraw().test_a_row_that_several_blocks_share(draw, 0.8, 900)


def greedy(draw):
    """At a temperature, a wrong maximum would cancel out."""
    for row in peaked(8, 3001)[0]:
        assert draw(row, [0.5], temperature=0).tolist() == [row.argmax()]


def extremes(draw):
    TestSimulatedDraw().test_extreme_rows(draw)


MUTANTS = {
    "no barrier after the maximum": (
        "__syncthreads();  // the first thread reads",
        "//",
        greedy,
    ),
    "no barrier after the bins": ("__syncthreads();  // the first threads", "//", nucleus),
    "no barrier after the totals": ("__syncthreads();  // and the first", "//", nucleus),
    "no barrier before the masses": ("__syncthreads();  // a slower", "//", nucleus),
    "no barrier after the masses": (
        "__syncthreads();  // every thread reads every warp's mass",
        "//",
        nucleus,
    ),
    "no barrier before a slice's mass": (
        "__syncthreads();  // the first thread adds",
        "//",
        nucleus,
    ),
    "a slice left out of the bins": (
        "i < work.slices_per_draw; ++i) sum",
        "i < 1; ++i) sum",
        slices,
    ),
    "tail overrun": ("token < end ?", "token <= end ?", nucleus),
    "ties dropped": ("sort_key(logit) >= least", "sort_key(logit) > least", extremes),
    "NaN passed over": ("x != x ? INFINITY", "false ? INFINITY", extremes),
}


@pytest.mark.parametrize("name", MUTANTS)
@pytest.mark.long
def test_a_draw_mutant_is_caught(name, monkeypatch):
    old, new, case = MUTANTS[name]
    monkeypatch.setattr(_C, "draw", Device(("cuda/draw.cuh", old, new)).draw)
    with pytest.raises((AssertionError, SimulatorError)):
        case(drawer(sampler.draw_natively, "cpu"))


@pytest.mark.long
def test_a_draw_that_is_wrong_on_the_device_fails_its_check(monkeypatch):
    monkeypatch.setattr(_C, "draw", Device(("cuda/draw.cuh", *MUTANTS["ties dropped"][:2])).draw)
    with pytest.warns(RuntimeWarning, match="its draw kernel, because its numbers differ"):
        assert not checks.passes.__wrapped__("draw", torch.device("cpu"), torch.float32)
