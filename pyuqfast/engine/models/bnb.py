"""Reads the layers of bitsandbytes, whose scales are neither parameters nor buffers.

On a processor with bfloat16 dot products, a 4-bit layer repacks its weight for good in its first
pass, and rounds its scales to bfloat16.
"""

import copy
from typing import Any

import torch
from torch import Tensor

REPACKS = "support_avx512bf16_for_cpu"  # a layer's attribute


def lasting_parts(layer: Any) -> list[Tensor] | None:
    """Return what identifies a bitsandbytes layer, repacked or not, or None for other layers."""
    if (state := _state_of(layer)) is None:
        return saved_parts(layer)
    from bitsandbytes import functional

    codes = layer.weight.data
    scales = state.absmax
    if is_repacked(layer):
        unpack = functional._convert_weight_packed_for_cpu_inverse  # noqa: SLF001
        codes = unpack(codes, copy.copy(state))[0]
        scales = scales.T
    elif state.nested:
        scales = functional.dequantize_blockwise(scales, state.state2) + state.offset
    return [codes, *_bias_of(layer), scales.bfloat16(), state.code]


def saved_parts(layer: Any) -> list[Tensor] | None:
    """Return what a bitsandbytes layer's state dict would hold, or None for other layers."""
    if (state := _state_of(layer)) is not None:
        return [layer.weight, *_bias_of(layer), *state.as_dict(packed=True).values()]
    if type(layer).__name__ == "Linear8bitLt":
        for scales in layer.weight.SCB, layer.state.SCB:
            if scales is not None:
                return [layer.weight, *_bias_of(layer), scales, torch.zeros((), dtype=torch.uint8)]
    return None


def is_repacked(layer: Any) -> bool:
    """Whether a layer is repacked, and so computes in bfloat16 whatever the model's dtype."""
    return getattr(_state_of(layer), "packing_format_for_cpu", False)


def _state_of(layer: Any) -> Any:
    return getattr(vars(layer)["_parameters"].get("weight"), "quant_state", None)


def _bias_of(layer: Any) -> list[Tensor]:
    return [] if getattr(layer, "bias", None) is None else [layer.bias]
