"""Fused log-softmax and gather: one read of the logits, and no intermediate of their size.

Logits are float32, bfloat16 or float16 with any strides; results are float32. A row that holds NaN
or ``+inf``, or only ``-inf``, gives NaN. A target out of range raises on the CPU and gives NaN on
CUDA. All are differentiable, and the backward pass allocates only the gradient.
"""

import functools
import warnings

import torch
from torch import Tensor
from torch.autograd import forward_ad

from pyuqfast import _C, _checks, reference
from pyuqfast.ops import autograd, linear, operators
from pyuqfast.reference import EnsembleLogprobs, TokenStats, check_linear, check_tensors

__all__ = [
    "EnsembleLogprobs",
    "TokenStats",
    "ensemble_logprobs",
    "linear_token_stats",
    "token_logprobs",
    "token_stats",
]

_BUILT_WITH_CUDA = bool(_C.build_info()["cuda_architectures"])

autograd.register()


def token_logprobs(
    logits: Tensor, targets: Tensor, temperature: float = 1.0, ignore_index: int = -100
) -> Tensor:
    """Equal to ``(logits / temperature).log_softmax(-1).gather(-1, targets)``.

    `logits` is [..., V] and `targets` is [...] or [..., K]. The result is shaped like `targets`,
    and is 0 where a target is `ignore_index`.
    """
    check_tensors(logits, targets)
    if not _has_kernel(logits):
        return reference.token_logprobs(logits, targets, temperature, ignore_index)
    return operators.token_logprobs(logits, targets, _checks.temperature(temperature), ignore_index)


def ensemble_logprobs(
    logits: Tensor, targets: Tensor, ignore_index: int = -100
) -> EnsembleLogprobs:
    """Sum `token_logprobs` over T, then take the log of the mean probability over M.

    `logits` is [..., M, T, V] and `targets` is [..., M, T]. A path whose targets are all
    `ignore_index` is padding: ``-inf`` in ``paths``, and left out of the mean.
    """
    check_tensors(logits, targets, paths=True)
    if not _has_kernel(logits):
        return reference.ensemble_logprobs(logits, targets, ignore_index)
    return EnsembleLogprobs(*operators.ensemble_logprobs(logits, targets, ignore_index))


def token_stats(
    logits: Tensor, targets: Tensor, temperature: float = 1.0, ignore_index: int = -100
) -> TokenStats:
    """`token_logprobs`, and each row's entropy, argmax and logsumexp, from the same read."""
    check_tensors(logits, targets)
    if not _has_kernel(logits):
        return reference.token_stats(logits, targets, temperature, ignore_index)
    temperature = _checks.temperature(temperature)
    return TokenStats(*operators.token_stats(logits, targets, temperature, ignore_index))


def linear_token_stats(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    bias: Tensor | None = None,
    softcap: float | None = None,
    temperature: float = 1.0,
    ignore_index: int = -100,
) -> TokenStats:
    """``token_stats(hidden @ weight.T + bias, ...)``, in tiles: the logits are never held whole.

    `hidden` is [..., D] and `weight` is [V, D]. With `softcap`, a logit x becomes
    ``softcap * tanh(x / softcap)`` before the temperature divides it.
    """
    hidden, weight, bias = check_linear(hidden, weight, targets, bias, softcap)
    temperature = _checks.temperature(temperature)
    given = (hidden, weight) if bias is None else (hidden, weight, bias)
    stats = linear.token_stats if all(map(_has_kernel, given)) else reference.linear_token_stats
    return stats(hidden, weight, targets, bias, softcap, temperature, ignore_index)


def ragged_logprobs(logits: Tensor, rows: Tensor, targets: Tensor, offsets: Tensor) -> Tensor:
    """The engine's form, where paths of any lengths share rows.

    `logits` is [R, V]; `rows` and `targets` are [N]. Result i is the sum of
    ``log p(targets[j] | rows[j])`` for j from ``offsets[i]`` up to ``offsets[i + 1]``.
    """
    if not _has_kernel(logits):
        return reference.ragged_logprobs(logits, rows, targets, offsets)
    return operators.ragged_logprobs(logits, rows, targets, offsets)


def _has_kernel(logits: Tensor) -> bool:
    # torch's custom operators take part in neither `torch.func` nor forward-mode differentiation.
    if logits.requires_grad and torch._C._are_functorch_transforms_active():  # noqa: SLF001
        return False
    if forward_ad.unpack_dual(logits).tangent is not None:
        return False
    if logits.is_cpu or logits.is_meta or (logits.is_cuda and _BUILT_WITH_CUDA):
        return True
    if not torch.compiler.is_compiling():
        _warn_of_missing_kernel(logits.device.type)
    return False


@functools.cache
def _warn_of_missing_kernel(device: str) -> None:
    message = f"pyuqfast has no kernel for {device} tensors, so they go to the slower `reference`."
    if device == "cuda":
        message += (
            " This build was made without nvcc: put nvcc on the PATH, then reinstall with "
            "`PYUQFAST_CUDA=ON pip install --force-reinstall --no-deps --no-cache-dir <source>`."
        )
    warnings.warn(message, RuntimeWarning, stacklevel=4)
