"""Puts the weights that share an input side by side in memory, so that they are one product."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pyuqfast.engine.kernels.spec import Linear, Spec


@torch.no_grad()
def merge_in_place(spec: Spec) -> None:
    """Lay the weights of our own model side by side. Each tensor becomes a view of the whole."""
    for layer in spec.layers:
        dense = layer.feed_forward.dense if layer.feed_forward else None
        for parts in (
            layer.mixing.input.parts if layer.mixing else [],
            dense.gate_up if dense else [],
        ):
            for given in zip(*parts, strict=True):  # the weights, and then the biases
                tensors = [x for x in given if isinstance(x, Tensor)]
                if len(tensors) == len(parts) and _joined(tensors) is None:
                    pieces = torch.cat(tensors).split([len(x) for x in tensors])
                    for tensor, piece in zip(tensors, pieces, strict=True):
                        tensor.data = piece


def merged(linears: list[Linear]) -> list[Linear]:
    """Return one layer for several whose weights lie side by side. Nothing is copied."""
    weights = [one.weight for one in linears if isinstance(one.weight, Tensor)]
    biases = [one.bias for one in linears if one.bias is not None]
    weight, bias = (_joined(x) if len(x) == len(linears) else None for x in (weights, biases))
    return linears if weight is None or (biases and bias is None) else [Linear(weight, bias)]


def _joined(tensors: Sequence[Tensor]) -> Tensor | None:
    first = tensors[0]
    end = tensors[0].storage_offset()
    for tensor in tensors:
        if (
            tensor.untyped_storage() is not first.untyped_storage()
            or tensor.storage_offset() != end
        ):
            return None
        end += tensor.numel()
    shape = sum(map(len, tensors)), *first.shape[1:]
    return first if len(tensors) == 1 else first.detach().as_strided(shape, first.stride())
