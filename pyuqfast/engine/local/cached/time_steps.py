"""transformers' Mamba 2 layers limit their time step in a run of tokens, and not in a lone one."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor


def limit_in_every_pass(modules: Iterable[Any]) -> None:
    """Make a view's mixers limit their time steps when decoding too, as a plain pass does."""
    for mixer in modules:
        limits = tuple(getattr(mixer, "time_step_limit", None) or (0, math.inf))
        if limits != (0, math.inf) and hasattr(mixer, "dt_bias"):
            steps = torch.tensor(limits, device=mixer.dt_bias.device)[:, None]
            low, high = steps + (-(-steps).expm1()).log() - mixer.dt_bias  # softplus, inverted
            if (scale := getattr(mixer, "mup_vector", None)) is not None:  # Falcon-H1's
                low, high = (x / scale.flatten()[-len(x) :] for x in (low, high))
            mixer.in_proj.forward = functools.partial(_limited, mixer.in_proj.forward, low, high)


def _limited(project: Callable[[Tensor], Tensor], low: Tensor, high: Tensor, x: Tensor) -> Tensor:
    """The time steps are the projection's last columns."""
    projected = project(x)
    projected[..., -len(low) :].clamp_(low.to(projected.dtype), high.to(projected.dtype))
    return projected
