"""The operators' backward passes.

The kernel's result cannot itself be differentiated. So for ``create_graph=True`` the gradient comes
from `reference`, which can.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from pyuqfast import reference
from pyuqfast.ops import operators

Grads = Sequence[Tensor | None]


def differentiably(outputs: Sequence[Tensor], grads: Grads, inputs: Sequence[Tensor]) -> Grads:
    used = [(output, grad) for output, grad in zip(outputs, grads, strict=True) if grad is not None]
    tensors, weights = zip(*used, strict=True)
    return torch.autograd.grad(tensors, inputs, weights, create_graph=True, allow_unused=True)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.options = inputs[2:]
    ctx.set_materialize_grads(False)


def _save_with_paths(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    _save(ctx, inputs, output)
    ctx.save_for_backward(*inputs[:2], output[0])


def _of_stats(ctx: Any, *grads: Tensor | None) -> Grads:
    logits, targets = ctx.saved_tensors
    logprob, entropy, _, logsumexp = grads
    if torch.is_grad_enabled():
        stats = reference.token_stats(logits, targets, *ctx.options)
        return *differentiably(stats, (logprob, entropy, None, logsumexp), [logits]), *[None] * 3
    logprob = torch.zeros_like(targets, dtype=torch.float32) if logprob is None else logprob
    gradient = operators.gradient(logits, targets, *ctx.options, logprob, entropy, logsumexp)
    return gradient, None, None, None


def _of_logprobs(ctx: Any, grad: Tensor | None) -> Grads:
    return _of_stats(ctx, grad, None, None, None)


def _of_ensemble(ctx: Any, of_paths: Tensor | None, of_mean: Tensor | None) -> Grads:
    logits, targets, paths = ctx.saved_tensors
    if torch.is_grad_enabled():
        outputs = reference.ensemble_logprobs(logits, targets, *ctx.options)
        return *differentiably(outputs, (of_paths, of_mean), [logits]), None, None
    grad = torch.zeros_like(paths) if of_paths is None else of_paths
    if of_mean is not None:  # each path takes its share of the probability
        grad = grad + of_mean[..., None] * paths.softmax(-1).masked_fill(paths == -math.inf, 0.0)
    grad = grad[..., None].expand(targets.shape)
    return operators.gradient(logits, targets, 1.0, *ctx.options, grad, None, None), None, None


def register() -> None:
    passes: list[tuple[Any, Callable[..., Grads], Callable[..., None]]] = [
        (operators.token_logprobs, _of_logprobs, _save),
        (operators.token_stats, _of_stats, _save),
        (operators.ensemble_logprobs, _of_ensemble, _save_with_paths),
    ]
    for op, backward, save in passes:
        torch.library.register_autograd(op, backward, setup_context=save, lib=operators.LIBRARY)
