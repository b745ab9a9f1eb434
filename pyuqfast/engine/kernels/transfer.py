"""Copies between the host and the device. Only a download makes the host wait."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray
from torch import Tensor

_ALIGNMENT = 16  # Triton compiles a kernel again for pointers that have less


def _starts(arrays: Sequence[NDArray[Any]]) -> list[int]:
    return [0, *itertools.accumulate(-(-a.nbytes // _ALIGNMENT) * _ALIGNMENT for a in arrays)]


def packed_size(arrays: Sequence[NDArray[Any]]) -> int:
    return _starts(arrays)[-1]


@functools.cache
def _torch_dtype(dtype: np.dtype[Any]) -> torch.dtype:
    return torch.from_numpy(np.empty(0, dtype)).dtype


def upload(
    arrays: Sequence[NDArray[Any]], device: torch.device, buffer: Tensor | None = None
) -> list[Tensor]:
    """All in one copy, to the start of `buffer` if there is one."""
    if device.type not in ("cuda", "meta") and buffer is None:
        tensors = map(torch.from_numpy, arrays)  # Apple's GPUs have no float64
        return [
            (x.float() if device.type == "mps" and x.is_floating_point() else x).to(device)
            for x in tensors
        ]
    *starts, size = _starts(arrays)
    # A copy from pageable memory may wait for the stream. torch keeps a pinned block from being
    # used again until the copy from it has ended.
    packed = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=device.type == "cuda")
    for start, array in zip(starts, arrays, strict=True):
        packed.numpy()[start : start + array.nbytes] = array.ravel().view(np.uint8)
    target = torch.empty(size, dtype=torch.uint8, device=device) if buffer is None else buffer
    target[:size].copy_(packed, non_blocking=True)
    return [
        target[start : start + array.nbytes].view(_torch_dtype(array.dtype)).view(array.shape)
        for start, array in zip(starts, arrays, strict=True)
    ]


def to_device(values: Any, device: torch.device, dtype: DTypeLike = np.int64) -> Tensor:
    return upload([np.asarray(values, dtype=dtype)], device)[0]


def start_download(tensor: Tensor) -> Callable[[], NDArray[Any]]:
    """The function that it returns waits for this copy, and not for work that is queued later."""
    if not tensor.is_cuda:
        return tensor.cpu().numpy
    copy = tensor.to("cpu", non_blocking=True)
    done = torch.cuda.Event()
    done.record(torch.cuda.current_stream(tensor.device))

    def wait() -> NDArray[Any]:
        done.synchronize()
        return copy.numpy()

    return wait


def in_use(tensor: Tensor) -> Tensor:
    """It is about to be freed, perhaps on another stream than the one that allocated it."""
    if tensor.is_cuda:
        tensor.record_stream(torch.cuda.current_stream(tensor.device))
    return tensor
