"""Linear layers on the native CPU kernel."""

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from pyuqfast import _C
from pyuqfast.engine.kernels.spec import Weight
from pyuqfast.ops import products

NATIVE_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def is_plain_weight(tensor: object) -> bool:
    """Whether it is an ordinary parameter, not quantised, sharded or offloaded."""
    return (
        type(tensor) is nn.Parameter
        and tensor.dtype in NATIVE_DTYPES
        and tensor.layout == torch.strided
        and tensor.is_contiguous()
    )


def is_plain(layer: Any) -> bool:
    return is_plain_weight(layer.weight) and (layer.bias is None or is_plain_weight(layer.bias))


def native(
    x: Tensor, weight: Weight, bias: Tensor | None, dtype: torch.dtype | None = None
) -> Tensor:
    """Equal to ``torch.nn.functional.linear``. A `dtype` of float32 keeps the sums unrounded."""
    output = x.new_empty((*x.shape[:-1], len(weight)), dtype=dtype)
    if isinstance(weight, Tensor):
        products.linear(x.reshape(-1, x.shape[-1]), weight, bias, output.view(-1, len(weight)))
    else:
        _C.linear(x.contiguous(), [weight], [bias], [output], "")
    return output


def product(
    x: Tensor, weight: Weight, bias: Tensor | None = None, dtype: torch.dtype | None = None
) -> Tensor:
    """The same for a stored weight on any device. Only a CPU heeds `dtype`."""
    if x.is_cpu:
        return native(x, weight, bias, dtype)
    if isinstance(weight, Tensor):
        return nn.functional.linear(x, weight, bias)
    from pyuqfast.engine.kernels import gpu_products  # which needs Triton

    return gpu_products.linear(x, weight, bias)


def use_native_kernel(modules: Iterable[Any]) -> str:
    """Give a view's linear layers our kernel. Return what runs them, and why."""
    layers = [m for m in modules if type(m) in (nn.Linear, Conv1D) and "forward" not in vars(m)]
    for layer in filter(is_plain, layers):
        vars(layer)["forward"] = functools.partial(_forward, layer.weight, layer.bias, type(layer))
    if layers and all(map(is_plain, layers)):
        return "native"
    return "native where the weights are plain, and torch's where they are quantised or offloaded"


def _forward(weight: Tensor, bias: Tensor | None, kind: type, x: Tensor) -> Tensor:
    return native(x, weight.T if kind is Conv1D else weight, bias)
