"""Checks each GPU kernel against its twin, the first time that it meets a device and a size."""

import functools
import warnings
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from pyuqfast.engine.device import device_of
from pyuqfast.engine.kernels import twins
from pyuqfast.engine.kernels.check_cases import cases_of
from pyuqfast.engine.kernels.quantised import Quantised
from pyuqfast.engine.kernels.spec import Spec
from pyuqfast.engine.kernels.tiles import AttentionShape
from pyuqfast.errors import ModelError

PARTS: dict[str, Callable[..., bool]] = {
    "attention": twins.attention,
    "layer": twins.layer,
    "experts": twins.experts,
    "history": twins.history,
    "draw": twins.draw,
}


def warn_of_fallback(part: str, cause: str) -> None:
    message = f"pyuqfast is not using {part}, because {cause}. The slower torch route runs instead."
    warnings.warn(message, RuntimeWarning, stacklevel=1)


def failure_of(trial: Callable[[], bool]) -> str | None:
    """Say why a trial did not pass. Running out of memory is no fault of a kernel's."""
    try:
        return None if trial() else "its numbers differ from torch's"
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Triton's compiler and launcher raise many kinds
        return f"it failed with {error!r:.300}"


@functools.cache
def passes(part: str, device: torch.device, dtype: torch.dtype, *details: object) -> bool:
    """Whether a part of `PARTS` is right on this device. If it is not, this warns once."""
    if not device_of(device).has_numbers:
        return True
    generator = torch.Generator().manual_seed(0)

    def noise(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device="cpu").to(device, dtype)

    with torch.inference_mode():
        failure = failure_of(lambda: PARTS[part](noise, *details))
    if failure:
        warn_of_fallback(f"its {part} kernel", failure)
    return not failure


def attention_passes(
    shapes: Iterable[AttentionShape], device: torch.device, dtype: torch.dtype
) -> bool:
    return all(passes("attention", device, dtype, shape) for shape in set(shapes))


def decoder_passes(spec: Spec, device: torch.device, dtype: torch.dtype) -> bool:
    """Whether every kernel that this decoder launches is right."""
    cases = sorted(cases_of(spec), key=repr)
    return all(passes(part, device, dtype, details) for part, details in cases)


def require_expansion(
    weights: Iterable[Quantised], device: torch.device, dtype: torch.dtype
) -> None:
    """Every route would expand these with the same kernel, so there is none to fall back to."""
    kinds = {(weight.format, weight.shape[1], weight.scale_width): weight for weight in weights}
    for weight in kinds.values():
        with torch.cuda.device(device if device.type == "cuda" else -1):
            failure = failure_of(functools.partial(twins.expansion, weight, dtype))
        if failure:
            raise ModelError(
                f"Our kernel for weights in {weight.format} does not work on {device}, because "
                f"{failure}. Use the CPU, or a checkpoint that is not quantised."
            )


def draws_natively(logits: Tensor) -> bool:
    if logits.is_cuda:
        return passes("draw", logits.device, logits.dtype)
    return logits.is_cpu or logits.is_meta
