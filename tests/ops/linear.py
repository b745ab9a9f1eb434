"""`linear_token_stats` against float64, for the CPU and the GPU."""

import math

import pytest
import torch
from torch.testing import assert_close

from pyuqfast import ops, reference
from pyuqfast.ops import linear
from tests.ops.contract import INF, NAN, assert_relatively_close, every_dtype
from tests.ops.gradients import exact_stats, floats, grads_of

VOCAB = 203


def head(dtype=torch.float32, device="cpu", rows=(3, 7), targets=()):
    """Hidden rows, a weight, a bias and targets."""
    generator = torch.Generator().manual_seed(0)
    shapes = (*rows, 9), (VOCAB, 9), (VOCAB,)
    tensors = (torch.randn(shape, generator=generator).to(device, dtype) for shape in shapes)
    wanted = torch.randint(VOCAB, (*rows, *targets), generator=generator)
    return *(x.requires_grad_() for x in tensors), wanted.to(device)


def exact(hidden, weight, bias, targets, softcap=None, temperature=1.0):
    logits = hidden.double() @ weight.double().T + bias.double()
    logits = softcap * (logits / softcap).tanh() if softcap else logits
    return exact_stats(logits, targets, temperature), logits.argmax(-1)


class LinearStats:
    @pytest.fixture
    def small_tiles(self, monkeypatch):
        for name in "_CPU_TILE", "_GPU_TILE":
            monkeypatch.setattr(linear, name, (8, 50))

    @pytest.mark.parametrize("impl", [ops, reference], ids=["ops", "reference"])
    @pytest.mark.parametrize("several", [(), (4,), (0,)], ids=str)
    @pytest.mark.parametrize(("softcap", "temperature"), [(None, 1.0), (4.0, 0.6)])
    def test_linear_stats_and_gradients(
        self, small_tiles, device, impl, several, softcap, temperature
    ):
        *inputs, targets = head(device=device, targets=several)
        targets[0, :3] = -100
        with torch.no_grad():  # this bars a whole part
            inputs[2][40:110] = -INF
        expected, argmax = exact(*inputs, targets, softcap, temperature)
        found = impl.linear_token_stats(*inputs[:2], targets, inputs[2], softcap, temperature)
        assert torch.equal(found.argmax, argmax)
        for ours, theirs in zip(floats(found), expected, strict=True):
            assert_close(ours.cpu().double(), theirs, atol=2e-5, rtol=2e-6)
        ours, theirs = grads_of(floats(found), *inputs), grads_of(expected, *inputs)
        assert_close(ours, theirs, atol=1e-4, rtol=1e-4)

    @every_dtype
    @pytest.mark.parametrize("frozen", [0, 1])
    def test_linear_gradients_in_every_dtype(self, small_tiles, device, dtype, frozen):
        *inputs, targets = head(dtype, device)
        inputs[frozen].requires_grad_(False)
        found = ops.linear_token_stats(*inputs[:2], targets, inputs[2])
        leaves, expected = [inputs[1 - frozen], inputs[2]], exact(*inputs, targets)[0]
        pairs = zip(grads_of(floats(found), *leaves), grads_of(expected, *leaves), strict=True)
        for ours, theirs in pairs:
            assert (ours - theirs).norm() < (8 * torch.finfo(dtype).eps + 1e-5) * theirs.norm()

    def test_linear_stats_at_the_edges(self, small_tiles, device):
        weight = torch.zeros(VOCAB, 1, device=device).index_fill_(
            0, torch.tensor(120).to(device), 1
        )
        hidden = torch.tensor([[25.0], [0.0], [NAN]], device=device)
        found = ops.linear_token_stats(hidden, weight, torch.tensor([120, 3, 3], device=device))
        assert_relatively_close(found.logprob[:2], [-202 * math.exp(-25), -math.log(VOCAB)])
        assert (found.argmax.tolist(), found.logprob[2].isnan().item()) == ([120, 0, -1], True)
        none = ops.linear_token_stats(hidden[:0], weight, torch.zeros(0, device=device).long())
        assert [x.shape for x in none] == [(0,)] * 4
