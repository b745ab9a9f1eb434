"""Takes a transformers cache apart into rows, and puts rows together into another batch.

Keys and values grow with the sequence, so they go to the KV pool, where a token's are stored once.
Everything else in a cache, such as a recurrent state, is copied for each row.
"""

import copy
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, cache_utils

from pyuqfast.engine.models.pool import KVPool

# The layers whose fields we know. Rows of different lengths share a batch only if all are these.
_WITH_KEYS = {
    "DynamicLayer",
    "DynamicSlidingWindowLayer",
    "LinearAttentionAndFullAttentionLayer",
    "LinearAttentionAndSlidingWindowAttentionLayer",
}
_KNOWN = {*_WITH_KEYS, "LinearAttentionLayer", "DummyLayer", "DynamicCache", "EncoderDecoderCache"}
_LENGTHS = ("cumulative_length", "cumulative_length_linear")


class _Pooled(NamedTuple):
    """Stands for keys or values, of which a layer may keep only the last few."""

    number: int  # in the pool
    most_kept: int | None


class _OwnRow(NamedTuple):
    """Stands for a tensor that has a row for each sequence."""

    number: int  # among a row's tensors


def _rebuilt(
    value: Any, leaf: Callable[[Any, Any, str], Any], owner: Any = None, name: str = ""
) -> Any:
    """A copy, with ``leaf(value, owner, name)`` for all that is no container."""
    if type(value) in (list, tuple):
        return type(value)(_rebuilt(item, leaf) for item in value)
    if type(value) is dict:
        return {key: _rebuilt(item, leaf) for key, item in value.items()}
    opaque = Tensor, nn.Module, PreTrainedConfig, type
    if isinstance(value, opaque) or callable(value) or not hasattr(value, "__dict__"):
        return leaf(value, owner, name)
    other = copy.copy(value)
    vars(other).update({n: _rebuilt(item, leaf, value, n) for n, item in vars(value).items()})
    return other


class Parts:
    """A cache of `rows` sequences. `skeleton` is the cache without its large tensors."""

    def __init__(self, cache: Any, rows: int) -> None:
        self.pooled: list[Tensor] = []  # each [rows, heads, tokens, size]
        self.own: list[Tensor] = []  # each [rows, ...]
        self.is_known = True
        self._rows = rows
        self.skeleton = _rebuilt(cache, self._take)

    def _take(self, value: Any, owner: Any, name: str) -> Any:
        kind = type(owner)
        is_known = kind.__module__ == cache_utils.__name__ and kind.__name__ in _KNOWN
        self.is_known &= is_known or owner is None
        if not isinstance(value, Tensor):
            return value
        if (
            is_known
            and kind.__name__ in _WITH_KEYS
            and name in ("keys", "values")
            and value.dim() == 4
        ):
            self.pooled.append(value)
            return _Pooled(
                len(self.pooled) - 1, owner.sliding_window - 1 if owner.is_sliding else None
            )
        if value.dim() > 1 and len(value) == self._rows:
            self.own.append(value)
            return _OwnRow(len(self.own) - 1)
        return value.clone()

    def row(self, index: int) -> list[Tensor]:
        """Copies, since a model updates its state in place."""
        return [tensor[index].clone() for tensor in self.own]

    def store(self, pool: KVPool, slots: Tensor) -> None:
        """`slots` [rows, tokens] are those of the tokens that the last pass added."""
        for number, tensor in enumerate(self.pooled):
            count = min(slots.shape[1], tensor.shape[2])
            new = tensor[:, :, tensor.shape[2] - count :].transpose(0, 1).flatten(1, 2)
            layer = pool.layer(number, tensor.shape[1], tensor.shape[3], tensor)
            places = slots[:, slots.shape[1] - count :].flatten()
            layer[0].index_copy_(1, places.to(layer.device), new)  # layers may lie on several GPUs


def joined(skeleton: Any, rows: Sequence[list[Tensor]], pool: KVPool, slots: Tensor) -> Any:
    """`slots` [rows, tokens] are each row's tokens, padded on the left to the longest."""
    length = slots.shape[1]

    def fill(value: Any, owner: Any, name: str) -> Any:
        if isinstance(value, _OwnRow):
            return torch.stack([row[value.number] for row in rows])
        if isinstance(value, _Pooled):
            kept = slots[:, max(length - (value.most_kept or length), 0) :]
            layer = pool.layers[value.number]
            return layer[0][:, kept.to(layer.device)].transpose(0, 1)
        if name in _LENGTHS and type(owner).__name__ in _KNOWN:
            return torch.full_like(value, length) if isinstance(value, Tensor) else length
        return value.clone() if isinstance(value, Tensor) else value

    return _rebuilt(skeleton, fill)


def size_of(tensors: Sequence[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)
