"""Linear layers on the native CPU kernel."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from pyuqfast import _C
from pyuqfast.ops.products import most_native_rows

NATIVE_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def is_plain(layer: nn.Module) -> bool:
    """Whether its parameters are ordinary tensors, not quantised, sharded or offloaded."""
    weight, bias = getattr(layer, "weight", None), getattr(layer, "bias", None)
    return all(
        type(tensor) is nn.Parameter
        and tensor.dtype in NATIVE_DTYPES
        and tensor.layout == torch.strided
        and tensor.is_contiguous()
        for tensor in ([weight] if bias is None else [weight, bias])
    )


class Linears:
    """Linear layers that share an input. Each weight is [outputs, inputs]."""

    def __init__(self, weights: Sequence[Tensor], biases: Sequence[Tensor | None]) -> None:
        self.weights, self.biases = weights, biases
        self._sizes = [weight.shape[0] for weight in weights]
        self._most = most_native_rows(weights[0].dtype) * weights[0].shape[1]
        self._input: Tensor | None = None
        self._waiting: dict[int, Tensor] = {}

    @classmethod
    def joined(cls, layers: Sequence[Any]) -> "Linears | None":
        """None unless all the layers are native."""
        own = [getattr(getattr(layer, "forward", None), "__self__", None) for layer in layers]
        native = [one for one in own if isinstance(one, Linears)]
        if len(native) < len(layers) or len({one.weights[0].shape[1] for one in native}) > 1:
            return None
        return cls([one.weights[0] for one in native], [one.biases[0] for one in native])

    def _run(self, x: Tensor, sizes: list[int], activation: str = "") -> list[Tensor]:
        if x.numel() > self._most:
            return list(map(functools.partial(nn.functional.linear, x), self.weights, self.biases))
        rows = x.shape[:-1]
        outputs = [x.new_empty((*rows, size)) for size in sizes]
        _C.linear(x.contiguous(), self.weights, self.biases, outputs, activation)
        return outputs

    def one(self, x: Tensor) -> Tensor:
        return self._run(x, self._sizes)[0]

    def activated(self, activation: str, x: Tensor) -> Tensor:
        """``activation(first(x))``, times ``second(x)`` if there are two layers."""
        first, *second = self._run(x, self._sizes[:1], activation)
        if x.numel() > self._most and activation == "silu":
            first = nn.functional.silu(first, inplace=True)
        elif x.numel() > self._most:
            first = nn.functional.gelu(first, approximate="tanh")
        return first.mul_(*second) if second else first

    def member(self, index: int, x: Tensor) -> Tensor:
        """The first member to be called computes them all."""
        if x is not self._input or index not in self._waiting:
            self._input, self._waiting = x, dict(enumerate(self._run(x, self._sizes)))
        if len(self._waiting) == 1:
            self._input = None
        return self._waiting.pop(index)
