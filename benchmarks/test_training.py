"""The ops with gradients, and from hidden states, against PyTorch and TRL."""

import pytest
import torch
from torch.testing import assert_close

from benchmarks.report import OURS
from pyuqfast import ops

BARE = "the bare product"
TURNS = 3  # the contenders take turns, so that a slow spell of the machine decides no ratio


@pytest.fixture(scope="module", params=range(TURNS))
def turn(request):
    return request.param


def plain(logits, targets):
    return logits.log_softmax(-1, dtype=torch.float32).gather(-1, targets[:, None])[:, 0]


def trl():
    return pytest.importorskip("trl.trainer.utils").selective_log_softmax


def fused_loss(hidden, weight, targets):
    options = torch.nn.LinearCrossEntropyOptions()
    return -torch.nn.functional.linear_cross_entropy(
        hidden, weight, targets, reduction="sum", options=options
    )


OF_LOGITS = {
    OURS: ops.token_logprobs,
    "log_softmax and gather": plain,
    "cross_entropy": lambda x, t: -torch.nn.functional.cross_entropy(x, t, reduction="none"),
}
OF_HIDDEN = {
    OURS: lambda *tensors: ops.linear_token_stats(*tensors).logprob,
    BARE: lambda hidden, weight, _: hidden @ weight.T,
    "log_softmax and gather": lambda hidden, weight, targets: plain(hidden @ weight.T, targets),
    "torch's linear_cross_entropy": fused_loss,
    "TRL's selective_log_softmax": lambda hidden, weight, t: trl()(hidden @ weight.T, t),
}


@pytest.fixture(scope="module")
def dtype(loaded):
    return loaded[0].dtype


def randn(*shape, like):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(*like)


def with_gradients(function, *tensors):
    leaves = [x.detach().requires_grad_() for x in tensors[:-1]]
    return torch.autograd.grad(function(*leaves, tensors[-1]).sum(), leaves)


def assert_same_gradients(function, exact, *tensors):
    wide = [x.float() for x in tensors[:-1]]
    pairs = with_gradients(function, *tensors), with_gradients(exact, *wide, tensors[-1])
    for found, expected in zip(*pairs, strict=True):
        assert (found - expected).norm() < 0.1 * expected.norm()


@pytest.mark.parametrize("name", OF_LOGITS)
def test_forward_and_backward(timed, device, dtype, turn, name):
    logits = 3 * randn(1024, 49152, like=(device, dtype))
    targets = torch.arange(len(logits), device=device)
    assert_same_gradients(OF_LOGITS[name], plain, logits[:8], targets[:8])
    work = f"token_logprobs with backward, 1,024 x 49,152 {str(dtype).removeprefix('torch.')}"
    timed(work, name, lambda: with_gradients(OF_LOGITS[name], logits, targets), rounds=3)


@pytest.fixture(scope="module")
def head(device, dtype):
    hidden, weight = (
        randn(2048, 576, like=(device, dtype)),
        randn(128256, 576, like=(device, dtype)),
    )
    return hidden.flip(1), weight / 8, 60 * torch.arange(len(hidden), device=device)


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.long] * n.startswith("torch")) for n in OF_HIDDEN]
)
@pytest.mark.parametrize("backward", [False, True], ids=["forward", "backward"])
def test_from_hidden_states(timed, head, turn, backward, name):
    if name == BARE if backward else name not in (OURS, BARE):
        pytest.skip("not compared")
    function, exact = OF_HIDDEN[name], OF_HIDDEN["log_softmax and gather"]
    few = head[0][:8], head[1], head[2][:8]
    if backward and not turn:
        assert_same_gradients(function, exact, *few)
    elif name == OURS:
        assert_close(function(*few), exact(*few), atol=0.1, rtol=0)
    work = f"linear_token_stats{' with backward' * backward}, 2,048 x 576 x 128,256"
    run = (lambda: with_gradients(function, *head)) if backward else lambda: function(*head)
    timed(
        f"{work} {str(head[0].dtype).removeprefix('torch.')}",
        name,
        run,
        rounds=1 if backward else 2,
    )
