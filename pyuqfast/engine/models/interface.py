"""The attention function that the shared backend puts in its view of the model."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from pyuqfast.engine.kernels.tiles import AttentionShape, HostTiling, LayerAttention
from pyuqfast.engine.kernels.triton_tiles import DeviceTiling
from pyuqfast.engine.models.pool import KVPool
from pyuqfast.errors import UnsupportedModelError

NAME = "pyuqfast_tree"

# Keywords that models hand down to attention, and that do not change its result.
_HARMLESS_KEYWORDS = frozenset(
    {"cache_position", "dropout", "logits_to_keep", "position_ids", "return_dict", "use_cache"}
    | {"output_attentions", "output_hidden_states", "output_router_logits"}
)


class TreeAttention:
    """Writes keys and values to the KV pool, and attends over the token tree.

    Layers are told apart by the order of their calls within a forward pass.
    """

    def __init__(self, pool: KVPool, softcap: bool) -> None:
        self.shapes: list[AttentionShape] = []  # of the layers that have run in this pass
        self._pool = pool
        self._softcap = softcap

    def begin(self, tiling: HostTiling | DeviceTiling) -> None:
        self._tiling = tiling
        self.shapes = []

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
        _, heads, _, key_size = query.shape
        _, key_heads, _, value_size = value.shape
        cap = softcap if softcap and self._softcap else 0.0
        shape = AttentionShape(
            heads, key_heads, key_size, value_size, sliding_window or 0, cap, s_aux is not None
        )
        tiles = self._tiling.tiles(shape, query)
        pool = self._pool.layer(len(self.shapes), key_heads, key_size + value_size, key)
        self.shapes.append(shape)
        scale = key_size**-0.5 if scaling is None else scaling
        sinks = None if s_aux is None else s_aux.to(torch.float32).flatten()
        return tiles.attend(query, key, value, LayerAttention(pool, scale, cap, sinks))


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
