"""Launches of kernels as torch operators, so that whatever watches torch's dispatch sees them."""

from collections.abc import Callable
from typing import Any

import torch

_LIBRARY = torch.library.Library("pyuqfast", "FRAGMENT")


def operator(schema: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Register a function that writes into its arguments as an op. The meta device skips it."""

    def register(launch: Callable[..., None]) -> Any:
        name = _LIBRARY.define(schema)
        for device in "CUDA", "CPU":  # the second is for Triton's interpreter
            _LIBRARY.impl(name, launch, device)
        _LIBRARY.impl(name, lambda *_: None, "Meta")
        return getattr(torch.ops.pyuqfast, name).default

    return register
