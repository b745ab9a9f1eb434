"""The CUDA kernels, run on the CPU through the same Python code that a GPU goes through."""

import sys

import pytest
import torch

from pyuqfast import _C, ops
from tests.ops.contract import Contract, GivesNanOnBadTargets, peaked
from tests.ops.gradients import Gradients
from tests.ops.simt.device import Device, SimulatorError

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the simulator needs ELF")


@pytest.fixture(scope="module")
def simulator():
    return Device()


class TestSimulated(Contract, Gradients, GivesNanOnBadTargets):
    @pytest.fixture
    def device(self, simulator, monkeypatch):
        monkeypatch.setattr(_C, "logprobs", simulator.logprobs)
        monkeypatch.setattr(_C, "gradient", simulator.gradient)
        return "cpu"

    def test_no_result_depends_on_the_schedule(self, device):
        logits, targets = peaked(40, 2, 70)
        first, *others = (ops.ensemble_logprobs(logits, targets) for _ in range(5))
        for other in others:
            self.assert_same(tuple(other), tuple(first))


def edges(contract):
    contract.test_the_first_and_last_logits_of_a_row_count(ops, "cpu", torch.bfloat16)


def ensembles(contract):
    for _ in range(3):  # each has another schedule. One block finishes these few tokens itself.
        contract.test_an_ensemble_sums_tokens_and_averages_paths(
            ops, "cpu", torch.float32, (40, 3, 20)
        )


def far_rows(contract):
    contract.test_offsets_are_64_bit(ops, "cpu")


def gradients(_):
    Gradients().test_gradients_match_float64("cpu", torch.float32, 4099, 0.7)


SLICE, FINISH = "cuda/slice.cuh", "cuda/finish.cuh"
WRONG = "not close|not equal"
MUTANTS = {
    "no barrier before the warps merge": (SLICE, "__syncthreads();", "", edges, WRONG),
    "no barrier before paths": (FINISH, "__syncthreads();  // a path", "//", ensembles, WRONG),
    "no barrier before the mean": (FINISH, "__syncthreads();  // and", "//", ensembles, WRONG),
    "tail dropped": (SLICE, "index < vocab ?", "index < vocab / 8 * 8 ?", edges, WRONG),
    "tail overrun": (SLICE, "index < vocab ?", "index <= vocab ?", edges, "out of bounds"),
    "unaligned load": (SLICE, "kWidth - before;", "kWidth;", edges, "misaligned"),
    "gradient overrun": (
        "cuda/gradient.cuh",
        "if (index < vocab) put",
        "put",
        gradients,
        "out of bounds",
    ),
    "32-bit offset": ("core/types.h", "int64_t offset", "int offset", far_rows, "out of bounds"),
}


@pytest.mark.parametrize("name", MUTANTS)
@pytest.mark.long
def test_a_mutant_is_caught(name, monkeypatch):
    *mutation, case, symptom = MUTANTS[name]
    monkeypatch.setattr(_C, "logprobs", (mutant := Device(tuple(mutation))).logprobs)
    monkeypatch.setattr(_C, "gradient", mutant.gradient)
    with pytest.raises((AssertionError, SimulatorError), match=symptom):
        case(Contract())
