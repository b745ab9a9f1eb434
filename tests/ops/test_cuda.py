from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from pyuqfast import build_info, ops
from pyuqfast.cli.info import check_kernel
from tests.ops.contract import (
    Contract,
    GivesNanOnBadTargets,
    assert_within_bound,
    exact_logprobs,
    peaked,
)
from tests.ops.gradients import Gradients
from tests.ops.linear import LinearStats


@pytest.mark.cuda
class TestCuda(Contract, Gradients, LinearStats, GivesNanOnBadTargets):
    @pytest.fixture
    def device(self):
        assert build_info()["cuda_architectures"], "this would test `reference`: build with nvcc"
        return "cuda"

    def test_more_rows_than_a_grids_second_dimension_holds(self, device):
        logits, targets = peaked(70_000, 33, device=device)
        assert_within_bound(ops.token_logprobs(logits, targets), exact_logprobs(logits, targets))

    def test_work_is_ordered_on_the_current_stream(self, device):
        source, targets = peaked(8, 50257, device=device)
        logits = torch.zeros_like(source)
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(200_000_000)  # a kernel on any other stream would read zeros
            found = ops.token_logprobs(logits.copy_(source), targets)
        torch.cuda.synchronize()
        assert_within_bound(found, exact_logprobs(source, targets))

    def test_the_host_never_waits(self, device):
        logits, targets = peaked(4, 2, 5000, device=device)
        ops.ensemble_logprobs(logits, targets)  # loading a kernel may wait
        torch.cuda._sleep(2_000_000_000)
        found = ops.ensemble_logprobs(logits, targets)
        assert not torch.cuda.current_stream().query()
        assert_within_bound(found.paths, exact_logprobs(logits, targets).sum(-1), tokens=2)

    def test_a_graph_replays_on_new_logits(self, device):
        logits, targets = peaked(4, 2, 5000, device=device)
        ops.ensemble_logprobs(logits, targets)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            found = ops.ensemble_logprobs(logits, targets)
        logits.copy_(peaked(4, 2, 5000, seed=1)[0])
        graph.replay()
        assert_within_bound(found.paths, exact_logprobs(logits, targets).sum(-1), tokens=2)

    def test_a_new_thread_can_launch(self, device):
        logits, targets = peaked(3, 500, device=device)
        with ThreadPoolExecutor(1) as pool:
            found = pool.submit(ops.token_logprobs, logits, targets).result()
        assert_within_bound(found, exact_logprobs(logits, targets))

    @pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
    def test_a_device_that_is_not_current_works_and_stays_so(self):
        logits, targets = peaked(3, 500, device="cuda:1")
        assert_within_bound(ops.token_logprobs(logits, targets), exact_logprobs(logits, targets))
        assert torch.cuda.current_device() == 0

    def test_mixed_devices_raise(self, device):
        with pytest.raises(ValueError, match="targets on cpu"):
            ops.token_logprobs(torch.zeros(3, device=device), torch.tensor(0))

    def test_the_ops_compile(self, device):
        logits, targets = peaked(3, 500, device=device)
        found = torch.compile(ops.token_logprobs, fullgraph=True)(logits, targets)
        assert_within_bound(found, exact_logprobs(logits, targets))

    def test_info_checks_the_kernel(self, device):
        assert check_kernel(device)[0]


def test_infos_check_can_pass_and_fail(monkeypatch):
    assert check_kernel("cpu")[0]
    right = ops.token_stats
    monkeypatch.setattr(ops, "token_stats", lambda x, targets: right(x * torch.nan, targets))
    works, verdict = check_kernel("cpu")
    assert not works
    assert "DIFFERS" in verdict


def test_a_build_without_cuda_says_once_how_to_rebuild(monkeypatch):
    monkeypatch.setattr(ops, "_BUILT_WITH_CUDA", False)
    ops._warn_of_missing_kernel.cache_clear()
    on_gpu = SimpleNamespace(
        requires_grad=False, is_cpu=False, is_meta=False, is_cuda=True, device=torch.device("cuda")
    )
    with pytest.warns(RuntimeWarning, match="PYUQFAST_CUDA=ON") as warnings:
        assert [ops._has_kernel(on_gpu), ops._has_kernel(on_gpu)] == [False, False]
    assert len(warnings) == 1
