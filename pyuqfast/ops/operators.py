"""The kernels as torch operators. `autograd.py` gives them their backward passes."""

import functools
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pyuqfast import _C

LIBRARY = torch.library.Library("pyuqfast", "DEF")


def _floats(logits: Tensor, shape: tuple[int, ...]) -> Tensor:
    return logits.new_empty(shape, dtype=torch.float32)


def _launch(kernel: str, logits: Tensor, targets: Tensor, *arguments: Any, **tensors: Any) -> None:
    targets = targets.long().contiguous()
    if not logits.is_cuda:
        getattr(_C, kernel)(logits, targets, *arguments, **tensors)
        return
    size = _C.cuda_workspace_size(logits, tensors["paths"].numel() if "paths" in tensors else 0)
    with torch.cuda.device(logits.device):
        # It may be freed at once: torch reuses it only for later work on the same stream.
        tensors["workspace"] = logits.new_empty(size, dtype=torch.float64)
        tensors["stream"] = torch.cuda.current_stream().cuda_stream
        getattr(_C, kernel)(logits, targets, *arguments, **tensors)


def _skip_launch(*arguments: Any, **tensors: Tensor) -> None:
    """Tracing needs only the shapes of the results."""


_Launch = Callable[..., None]


def operator(schema: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Make a torch operator of a function whose first argument launches the kernel."""

    def register(body: Callable[..., Any]) -> Callable[..., Any]:
        name = LIBRARY.define(schema)
        for device in "CPU", "CUDA":
            LIBRARY.impl(name, functools.partial(body, _launch), device)
        fake = functools.partial(body, _skip_launch)
        torch.library.register_fake(f"pyuqfast::{name}", fake, lib=LIBRARY)
        return getattr(torch.ops.pyuqfast, name).default

    return register


@operator("token_logprobs(Tensor logits, Tensor targets, float temperature, int ignore) -> Tensor")
def token_logprobs(
    launch: _Launch, logits: Tensor, targets: Tensor, temperature: float, ignore: int
) -> Tensor:
    logprobs = _floats(logits, targets.shape)
    launch("logprobs", logits, targets, logprobs, temperature, ignore)
    return logprobs


@operator("ensemble_logprobs(Tensor logits, Tensor targets, int ignore) -> (Tensor, Tensor)")
def ensemble_logprobs(
    launch: _Launch, logits: Tensor, targets: Tensor, ignore: int
) -> tuple[Tensor, Tensor]:
    logprobs = _floats(logits, targets.shape)
    paths = _floats(logits, targets.shape[:-1])
    ensembles = _floats(logits, targets.shape[:-2])
    launch("logprobs", logits, targets, logprobs, 1.0, ignore, paths=paths, ensembles=ensembles)
    return paths, ensembles


@operator(
    "token_stats(Tensor logits, Tensor targets, float temperature, int ignore)"
    " -> (Tensor, Tensor, Tensor, Tensor)"
)
def token_stats(
    launch: _Launch, logits: Tensor, targets: Tensor, temperature: float, ignore: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    rows = logits.shape[:-1]
    logprobs = _floats(logits, targets.shape)
    entropy = _floats(logits, rows)
    logsumexp = _floats(logits, rows)
    argmax = logits.new_empty(rows, dtype=torch.int64)
    launch("logprobs", logits, targets, logprobs, temperature, ignore, entropy, argmax, logsumexp)
    return logprobs, entropy, argmax, logsumexp


@operator("_ragged_logprobs(Tensor logits, Tensor rows, Tensor targets, Tensor offsets) -> Tensor")
def ragged_logprobs(
    launch: _Launch, logits: Tensor, rows: Tensor, targets: Tensor, offsets: Tensor
) -> Tensor:
    logprobs = _floats(logits, targets.shape)
    paths = _floats(logits, (offsets.shape[0] - 1,))
    launch(
        "logprobs",
        logits,
        targets,
        logprobs,
        1.0,
        -1,
        target_rows=rows,
        path_offsets=offsets,
        paths=paths,
    )
    return paths


@operator(
    "_gradient(Tensor logits, Tensor targets, float temperature, int ignore, Tensor logprob_grads,"
    " Tensor? entropy_grads, Tensor? logsumexp_grads) -> Tensor"
)
def gradient(
    launch: _Launch, logits: Tensor, targets: Tensor, temperature: float, ignore: int, *grads: Any
) -> Tensor:
    """Return the gradient of the logits, from those of the results of `token_stats`."""
    result = logits.new_empty(logits.shape)
    dense = (None if grad is None else grad.contiguous() for grad in grads)
    launch("gradient", logits, targets, result, temperature, ignore, *dense)
    return result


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
