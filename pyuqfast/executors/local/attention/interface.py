"""The attention function that the shared backend puts in its view of the model."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from pyuqfast.executors.local.attention.tiles import Layer, NativeTiles, Queries, TorchTiles
from pyuqfast.executors.local.store import Store

NAME = "pyuqfast_tree"

# Keywords that models hand down to attention, and that do not change its result.
_HARMLESS_KEYWORDS = frozenset(
    {"cache_position", "dropout", "logits_to_keep", "position_ids", "return_dict", "use_cache"}
    | {"output_attentions", "output_hidden_states", "output_router_logits"}
)


class UnsupportedModelError(ValueError):
    """The shared backend would give this model wrong results."""


class TreeAttention:
    """Writes keys and values to the KV pool, and attends over the token tree.

    Layers are told apart by the order of their calls within a forward pass.
    """

    def __init__(self, store: Store, *, native: bool, softcap: bool) -> None:
        self.windows: list[int] = []  # of the layers that ran in this pass; 0 for none
        self._tree, self._pool = store.tree, store.pool
        self._tiles_type = NativeTiles if native else TorchTiles
        self._softcap = softcap
        self._tiles: dict[tuple[int, bool], NativeTiles | TorchTiles] = {}

    def begin(self, nodes: Sequence[int], read_rows: Sequence[int], last_layer: int) -> None:
        """Prepare a pass over `nodes`. In `last_layer`, only `read_rows` need a result."""
        self._nodes, self._read_rows = nodes, read_rows
        self._last_layer = last_layer if len(read_rows) < len(nodes) else -1
        self._tiles.clear()
        self.windows.clear()

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scaling: float | None = None,
        sliding_window: int | None = None,
        softcap: float | None = None,
        s_aux: Tensor | None = None,
        is_causal: bool | None = None,
        **others: Any,
    ) -> Tensor:
        """Take [1, heads, tokens, size] and return [1, tokens, heads, size]."""
        for name, setting in others.items():
            if setting is not None and name not in _HARMLESS_KEYWORDS:
                raise UnsupportedModelError(f"its attention takes `{name}`")
        if is_causal is False:
            raise UnsupportedModelError("its attention is not causal")
        layer, window = len(self.windows), sliding_window or 0
        self.windows.append(window)
        last = layer == self._last_layer
        tiles = self._tiles.get((window, last))
        if tiles is None:
            rows = self._read_rows if last else range(len(self._nodes))
            tiles = self._tiles_type(
                Queries(self._tree, self._nodes, rows, window), query, key.shape[1]
            )
            self._tiles[window, last] = tiles
        cache = self._pool.layer(layer, key.shape[1], key.shape[3] + value.shape[3], key)
        scale = query.shape[3] ** -0.5 if scaling is None else scaling
        sinks = None if s_aux is None else s_aux.to(torch.float32).flatten()
        cap = softcap if softcap and self._softcap else 0.0
        return tiles.attend(query, key, value, Layer(cache, scale, cap, sinks))


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    **options: Any,
) -> tuple[Tensor, None]:
    if attention_mask is not None:
        raise UnsupportedModelError("it builds an attention mask of its own")
    config: Any = module.config
    return config.tree_attention(query, key, value, **options), None


AttentionInterface.register(NAME, _attend)
