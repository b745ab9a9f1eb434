"""Time, peak memory, and the rates that set a floor."""

import ctypes
import gc
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch

from pyuqfast import _C


def seconds(run: Callable[[], object], device: torch.device, calls: int = 1) -> float:
    """For one of `calls` calls. On a GPU, by CUDA events."""
    if device.type != "cuda":
        start = time.perf_counter()
        for _ in range(calls):
            run()
        return (time.perf_counter() - start) / calls
    with torch.cuda.device(device):
        before, after = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        if calls > 1:  # lets the host queue every call first, so that the device's time is measured
            torch.cuda._sleep(20_000_000)
        before.record()
        for _ in range(calls):
            run()
        after.record()
        after.synchronize()
    return before.elapsed_time(after) / 1e3 / calls


@dataclass
class Peak:
    bytes: int | None = None


def status_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


@contextmanager
def peak_memory(device: torch.device) -> Iterator[Peak]:
    """The most memory in use, above what was in use at the start. Unknown on a CPU off Linux."""
    peak = Peak()
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        yield peak
        peak.bytes = torch.cuda.max_memory_allocated(device) - before
    elif sys.platform == "linux":
        getattr(ctypes.CDLL(None), "malloc_trim", lambda _: None)(0)
        Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
        before = status_bytes("VmRSS")
        yield peak
        peak.bytes = max(status_bytes("VmHWM") - before, 0)
    else:
        yield peak


def read_once(tensor: torch.Tensor) -> torch.Tensor:
    """The cheapest reduction that torch has, which runs at the speed of memory."""
    return tensor.view(torch.float32).sum()


def bytes_per_second(device: torch.device) -> float:
    data = torch.ones(1 << 27, device=device)
    return data.nbytes / min(seconds(lambda: read_once(data), device) for _ in range(9))


def flops_per_second(device: torch.device, dtype: torch.dtype) -> float:
    """The best rate of a large matrix product, torch's or ours."""
    rows, size = (384, 960) if device.type == "cpu" else (8192, 8192)
    a, out = torch.randn(2, rows, size, device=device).to(dtype)
    b = torch.randn(size, size, device=device).to(dtype)
    products = [lambda: torch.mm(a, b.T, out=out)]
    if device.type == "cpu":
        products.append(lambda: _C.linear(a, [b], [None], [out], ""))
    best = min(seconds(product, device) for product in products for _ in range(40))
    return 2 * rows * size**2 / best
