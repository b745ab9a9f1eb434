"""The backward pass against float64, for the CPU, the simulator and the GPU."""

import math

import pytest
import torch
from torch.testing import assert_close

from pyuqfast import ops
from tests.ops.contract import INF, NAN, every_dtype, exact_logprobs, peaked


def exact_stats(logits, targets, temperature=1.0):
    """The differentiable results of `token_stats`, in float64."""
    scaled = logits.cpu().double() / temperature
    logprobs = scaled.log_softmax(-1)
    entropy = -(logprobs.exp() * logprobs.masked_fill(logprobs == -INF, 0)).sum(-1)
    return exact_logprobs(logits, targets, temperature), entropy, scaled.logsumexp(-1)


def floats(stats):
    return stats.logprob, stats.entropy, stats.logsumexp


def grads_of(outputs, *inputs, **options):
    """Each output's elements get weights of their own, so that no mix-up cancels."""
    generator = torch.Generator().manual_seed(1)
    weights = [torch.randn(x.shape, generator=generator).to(x) for x in outputs]
    return torch.autograd.grad(outputs, inputs, weights, **options)


def assert_gradient_matches(ours, exact, logits):
    found, wide = logits.detach().requires_grad_(), logits.detach().double().requires_grad_()
    ((found,), (expected,)) = grads_of(ours(found), found), grads_of(exact(wide), wide)
    assert found.dtype == logits.dtype
    assert_close(found.double(), expected, atol=4e-6, rtol=torch.finfo(logits.dtype).eps + 2e-5)


class Gradients:
    @every_dtype
    @pytest.mark.parametrize(("vocab", "temperature"), [(1, 1.0), (7, 3.0), (4099, 0.7)])
    def test_gradients_match_float64(self, device, dtype, vocab, temperature):
        logits, targets = peaked(3, vocab, dtype=dtype, device=device)
        targets[0] = logits[0].argmax()  # whose two terms nearly cancel
        for ours, count in (
            (lambda x: [ops.token_logprobs(x, targets, temperature)], 1),
            (lambda x: floats(ops.token_stats(x, targets, temperature)), 3),
        ):
            exact = lambda x: exact_stats(x, targets, temperature)[:count]  # noqa: B023, E731
            assert_gradient_matches(ours, exact, logits)

    def test_gradients_with_barred_logits_and_ignored_or_repeated_targets(self, device):
        logits = peaked(2, 3, 4400, device=device)[0][:, :-1, ::2]
        logits[..., 5:2100] = -INF
        targets = torch.tensor([0, 0, -100, 2199, 7], device=device).repeat(2, 2, 1)
        targets[1, 0] = -100
        assert_gradient_matches(
            lambda x: floats(ops.token_stats(x, targets)), lambda x: exact_stats(x, targets), logits
        )

    def test_gradients_of_large_logits_keep_their_precision(self, device):
        logits, targets = peaked(2, 90, device=device)
        assert_gradient_matches(
            lambda x: [ops.token_logprobs(x, targets)],
            lambda x: [exact_logprobs(x, targets)],
            logits + 1e4,
        )

    def test_an_undefined_row_has_a_gradient_of_nan_unless_it_is_ignored(self, device):
        logits = torch.tensor([[NAN, 0], [NAN, 0], [-INF, -INF], [0, 0]], device=device)
        targets = torch.tensor([-100, 1, 0, 0], device=device)
        ops.token_logprobs(logits.requires_grad_(), targets).sum().backward()
        expected = torch.tensor([[0, 0], [NAN, NAN], [NAN, NAN], [0.5, -0.5]])
        assert_close(logits.grad.cpu(), expected, equal_nan=True)

    @pytest.mark.parametrize("used", [slice(0, 1), slice(1, 2), slice(2)], ids=str)
    def test_gradients_of_an_ensemble_with_padding(self, device, used):
        logits, targets = peaked(2, 4, 3, 30, device=device)
        targets[0, 1], targets[1, 2, 1:] = -100, -100

        def exact(x):
            real = (targets != -100).any(-1).cpu()
            paths = exact_logprobs(x, targets).sum(-1).masked_fill(~real, -math.inf)
            return (paths, paths.logsumexp(-1) - real.sum(-1).log())[used]

        assert_gradient_matches(
            lambda x: ops.ensemble_logprobs(x, targets)[used], exact, logits / 4
        )
