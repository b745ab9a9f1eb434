"""Attention for tiles of queries: the native CPU kernel, and its twin in torch for any device.

A tile's keys are the union of its queries' ancestors, so the paths in a tile read their prompt
once. A plan is made once for each forward pass and serves every layer.
"""

import math
import threading
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from pyuqfast import _C
from pyuqfast.engine.kernels.transfer import to_device

_TILE = 32  # a plan has one bit of a word for each query
# Not cuDNN, torch's first choice on an H100, which plans again for every new shape.
_BACKENDS = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]
_CHOOSING = threading.Lock()  # the choice is global, and two threads would restore it wrongly


class AttentionShape(NamedTuple):
    heads: int
    key_heads: int
    key_size: int
    value_size: int
    window: int  # 0 for none
    softcap: float  # 0 for none
    has_sinks: bool


class Reach(NamedTuple):
    """For each token of a pass, the last node that it sees. Empty means the token's own."""

    full: Sequence[int] = ()  # in the layers with no window
    windowed: Sequence[int] = ()


CAUSAL = Reach()


class Queries(NamedTuple):
    """The tokens of a forward pass, and the `rows` among them that need a result."""

    tree: _C.TokenTree
    nodes: Sequence[int]
    rows: Sequence[int]
    window: int  # 0 for none
    reach: Reach = CAUSAL

    def plan(self, tile_size: int) -> _C.TilePlan:
        reach = self.reach.windowed if self.window else self.reach.full
        return _C.TilePlan(self.tree, self.nodes, self.rows, tile_size, self.window, reach)


class LayerAttention(NamedTuple):
    pool: Tensor
    scale: float
    softcap: float  # 0 for none
    sinks: Tensor | None


def _new_output(query: Tensor, value: Tensor, *, complete: bool) -> Tensor:
    shape = (1, query.shape[2], query.shape[1], value.shape[3])
    return query.new_empty(shape) if complete else query.new_zeros(shape)


class NativeTiles:
    def __init__(self, queries: Queries, query: Tensor, key_heads: int) -> None:
        # A task is a tile, a key head and a part of the keys. Smaller tiles share less, so they pay
        # only while threads would stand idle.
        size = _TILE
        threads = torch.get_num_threads()
        while size > 8 and 4 * math.ceil(len(queries.rows) / size) * key_heads < threads:
            size //= 2
        self.plan = queries.plan(size)
        self.slots = np.array(queries.nodes)
        self.complete = len(queries.rows) == len(queries.nodes)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: LayerAttention) -> Tensor:
        cache, scale, softcap, sinks = layer
        query, key, value = (x if x.stride(3) == 1 else x.contiguous() for x in (query, key, value))
        output = _new_output(query, value, complete=self.complete)
        _C.attention(query, key, value, cache, self.slots, self.plan, output, scale, softcap, sinks)
        return output


def _merge_tiles(plan: _C.TilePlan) -> tuple[NDArray[np.int32], NDArray[np.uint32]]:
    """Join neighbouring tiles until gathering each tile's keys costs little more than the cache.

    Returns the keys [tiles, keys] and who sees them [tiles, words, keys]. Padding is seen by none.
    """
    offsets = plan.offsets
    keys = plan.keys
    seen_by = plan.seen_by
    count = len(offsets) - 1
    words = 1
    allowance = max(2 * len(np.unique(keys)), 8192)
    while True:
        starts = range(0, count, words)
        unions = [np.unique(keys[offsets[t] : offsets[min(t + words, count)]]) for t in starts]
        longest = -(-max(map(len, unions)) // 16) * 16  # the fused kernel wants aligned masks
        if len(unions) == 1 or len(unions) * longest <= allowance:
            break
        words = min(2 * words, count)

    # Padding repeats a real key: an unwritten slot may hold NaN, which no mask removes.
    merged = np.stack([np.pad(union, (0, longest - len(union)), "edge") for union in unions])
    masks = np.zeros((len(unions), words, longest), dtype=np.uint32)
    for tile in range(count):
        part = slice(offsets[tile], offsets[tile + 1])
        places = np.searchsorted(unions[tile // words], keys[part])
        masks[tile // words, tile % words, places] = seen_by[part]
    return merged, masks


class TorchTiles:
    """All tiles go through one call of torch's fused attention."""

    def __init__(self, queries: Queries, query: Tensor, key_heads: int) -> None:
        device = query.device
        rows = np.array(queries.rows)
        self._slots = to_device(queries.nodes, device)
        self._rows = to_device(rows, device)
        keys, masks = _merge_tiles(queries.plan(_TILE))
        tiles, words, _ = masks.shape
        size = min(words * _TILE, len(rows))
        # Spare places in the last tile repeat the last query, so that every softmax has a key.
        places = np.minimum(np.arange(tiles * size), len(rows) - 1)
        self._keys = to_device(keys, device)
        self._queries = to_device(rows[places].reshape(tiles, size), device)
        word = to_device(places // _TILE, device)
        bit = to_device(places % _TILE, device, np.int32)
        seen_by = to_device(masks.view(np.int32), device, np.int32).flatten(0, 1)
        hidden = ((seen_by[word] >> bit[:, None]) & 1) == 0
        bias = query.new_zeros(hidden.shape).masked_fill_(hidden, -math.inf)
        # Grouped heads become further queries of their key head.
        self._bias = bias.view(tiles, 1, size, -1).repeat(1, 1, query.shape[1] // key_heads, 1)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: LayerAttention) -> Tensor:
        cache, scale, softcap, sinks = layer
        cache.index_copy_(2, self._slots, torch.cat((key, value), dim=-1))
        output = _new_output(query, value, complete=False)
        tiles, size = self._queries.shape
        heads = query.shape[1]
        key_heads = key.shape[1]
        gathered = cache[0][:, self._keys].transpose(0, 1)
        keys, values = gathered.split((key.shape[3], value.shape[3]), dim=-1)
        queries = query[0][:, self._queries].transpose(0, 1)
        queries = queries.reshape(tiles, key_heads, -1, query.shape[3])
        if softcap or sinks is not None:  # the fused kernel has neither
            scores = (queries @ keys.mT).float() * scale
            scores = (softcap * (scores / softcap).tanh() if softcap else scores) + self._bias
            total = scores.logsumexp(-1, keepdim=True)
            if sinks is not None:
                total = total.logaddexp(sinks.repeat_interleave(size).view(key_heads, -1, 1))
            result = (scores - total).exp().to(values.dtype) @ values
        else:
            with _CHOOSING, sdpa_kernel(_BACKENDS):
                result = scaled_dot_product_attention(
                    queries, keys, values, self._bias, scale=scale
                )
        result = result.reshape(tiles, heads, size, -1).transpose(1, 2).flatten(0, 1)
        output[0].index_copy_(0, self._rows, result[: len(self._rows)])
        return output


class HostTiling:
    """The tiles of one pass, planned when a layer first asks. `read` are places among `nodes`."""

    def __init__(
        self,
        tree: _C.TokenTree,
        nodes: Sequence[int],
        read: Sequence[int],
        kind: type[NativeTiles | TorchTiles],
        reach: Reach = CAUSAL,
    ) -> None:
        self._reach = reach
        self._tree = tree
        self._nodes = nodes
        self._read = read
        self._kind = kind
        self._made: dict[tuple[AttentionShape, bool], NativeTiles | TorchTiles] = {}
        self.slots = np.array(nodes)

    def of_read_tokens(self) -> "HostTiling":
        """Return the tiling of a pass that holds only the tokens which this one reads."""
        nodes = [self._nodes[place] for place in self._read]
        return HostTiling(self._tree, nodes, range(len(nodes)), self._kind)

    def tiles(
        self, shape: AttentionShape, query: Tensor, *, only_read: bool = False
    ) -> NativeTiles | TorchTiles:
        only_read = only_read and len(self._read) < len(self._nodes)
        if (shape, only_read) not in self._made:
            rows = self._read if only_read else range(len(self._nodes))
            queries = Queries(self._tree, self._nodes, rows, shape.window, self._reach)
            self._made[shape, only_read] = self._kind(queries, query, shape.key_heads)
        return self._made[shape, only_read]
