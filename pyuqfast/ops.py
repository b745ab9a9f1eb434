"""Fused log-softmax and gather: one read of the logits, and no intermediate of their size.

Logits are float32, bfloat16 or float16 with any strides; results are float32. A row that holds NaN
or ``+inf``, or only ``-inf``, gives NaN. A target out of range raises on the CPU and gives NaN on
CUDA. The kernels are for inference: logits that need gradients go to `pyuqfast.reference`.
"""

import functools
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pyuqfast import _C, _checks, reference
from pyuqfast.reference import EnsembleLogprobs, TokenStats, check_tensors

__all__ = ["EnsembleLogprobs", "TokenStats", "ensemble_logprobs", "token_logprobs", "token_stats"]

_BUILT_WITH_CUDA = bool(_C.build_info()["cuda_architectures"])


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
    return _token_logprobs(logits, targets, _checks.temperature(temperature), ignore_index)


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
    return EnsembleLogprobs(*_ensemble_logprobs(logits, targets, ignore_index))


def token_stats(
    logits: Tensor, targets: Tensor, temperature: float = 1.0, ignore_index: int = -100
) -> TokenStats:
    """`token_logprobs`, and each row's entropy, argmax and logsumexp, from the same read."""
    check_tensors(logits, targets)
    if not _has_kernel(logits):
        return reference.token_stats(logits, targets, temperature, ignore_index)
    temperature = _checks.temperature(temperature)
    return TokenStats(*_token_stats(logits, targets, temperature, ignore_index))


def ragged_logprobs(logits: Tensor, rows: Tensor, targets: Tensor, offsets: Tensor) -> Tensor:
    """The engine's form, where paths of any lengths share rows.

    `logits` is [R, V]; `rows` and `targets` are [N]. Result i is the sum of
    ``log p(targets[j] | rows[j])`` for j from ``offsets[i]`` up to ``offsets[i + 1]``.
    """
    if not _has_kernel(logits):
        return reference.ragged_logprobs(logits, rows, targets, offsets)
    return _ragged_paths(logits, rows, targets, offsets)


def _has_kernel(logits: Tensor) -> bool:
    if logits.requires_grad and torch.is_grad_enabled():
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


def _floats(logits: Tensor, shape: tuple[int, ...]) -> Tensor:
    return logits.new_empty(shape, dtype=torch.float32)


def _launch(logits: Tensor, targets: Tensor, *arguments: Any, **tensors: Any) -> None:
    targets = targets.long().contiguous()
    if not logits.is_cuda:
        _C.logprobs(logits, targets, *arguments, **tensors)
        return
    size = _C.cuda_workspace_size(logits, tensors["paths"].numel() if "paths" in tensors else 0)
    with torch.cuda.device(logits.device):
        # It may be freed at once: torch reuses it only for later work on the same stream.
        tensors["workspace"] = logits.new_empty(size, dtype=torch.float64)
        tensors["stream"] = torch.cuda.current_stream().cuda_stream
        _C.logprobs(logits, targets, *arguments, **tensors)


def _skip_launch(*arguments: Any, **tensors: Tensor) -> None:
    """Tracing needs only the shapes of the results."""


_Launch = Callable[..., None]
_LIBRARY = torch.library.Library("pyuqfast", "DEF")


def _operator(schema: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Make a torch operator of a function whose first argument launches the kernel."""

    def register(body: Callable[..., Any]) -> Callable[..., Any]:
        name = _LIBRARY.define(schema)
        for device in "CPU", "CUDA":
            _LIBRARY.impl(name, functools.partial(body, _launch), device)
        fake = functools.partial(body, _skip_launch)
        torch.library.register_fake(f"pyuqfast::{name}", fake, lib=_LIBRARY)
        return getattr(torch.ops.pyuqfast, name).default

    return register


@_operator("token_logprobs(Tensor logits, Tensor targets, float temperature, int ignore) -> Tensor")
def _token_logprobs(
    launch: _Launch, logits: Tensor, targets: Tensor, temperature: float, ignore: int
) -> Tensor:
    logprobs = _floats(logits, targets.shape)
    launch(logits, targets, logprobs, temperature, ignore)
    return logprobs


@_operator("ensemble_logprobs(Tensor logits, Tensor targets, int ignore) -> (Tensor, Tensor)")
def _ensemble_logprobs(
    launch: _Launch, logits: Tensor, targets: Tensor, ignore: int
) -> tuple[Tensor, Tensor]:
    logprobs = _floats(logits, targets.shape)
    paths, ensembles = _floats(logits, targets.shape[:-1]), _floats(logits, targets.shape[:-2])
    launch(logits, targets, logprobs, 1.0, ignore, paths=paths, ensembles=ensembles)
    return paths, ensembles


@_operator(
    "token_stats(Tensor logits, Tensor targets, float temperature, int ignore)"
    " -> (Tensor, Tensor, Tensor, Tensor)"
)
def _token_stats(
    launch: _Launch, logits: Tensor, targets: Tensor, temperature: float, ignore: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    rows = logits.shape[:-1]
    logprobs = _floats(logits, targets.shape)
    entropy, logsumexp = _floats(logits, rows), _floats(logits, rows)
    argmax = logits.new_empty(rows, dtype=torch.int64)
    launch(logits, targets, logprobs, temperature, ignore, entropy, argmax, logsumexp)
    return logprobs, entropy, argmax, logsumexp


@_operator("_ragged_logprobs(Tensor logits, Tensor rows, Tensor targets, Tensor offsets) -> Tensor")
def _ragged_paths(
    launch: _Launch, logits: Tensor, rows: Tensor, targets: Tensor, offsets: Tensor
) -> Tensor:
    logprobs, paths = _floats(logits, targets.shape), _floats(logits, (offsets.shape[0] - 1,))
    launch(logits, targets, logprobs, 1.0, -1, target_rows=rows, path_offsets=offsets, paths=paths)
    return paths


def _borrow_thread_pool() -> None:
    """Use torch's threads, so that no second OpenMP runtime competes for the cores."""
    libraries = (Path(torch.__file__).parent / "lib").glob("libtorch_cpu.*")
    if not any(_C.borrow_thread_pool(str(library)) for library in libraries):
        warnings.warn(
            "pyuqfast did not find torch's thread pool, so its CPU kernels use one thread.",
            RuntimeWarning,
            stacklevel=2,
        )


_borrow_thread_pool()
