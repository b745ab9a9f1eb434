"""An image encoder's attention, in which every patch sees all the others, on our CPU kernel."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from pyuqfast import _C
from pyuqfast.engine.kernels.tiles import LayerAttention, NativeTiles, Queries, Reach

NAME = "pyuqfast_patches"
_MOST_PATCHES = 16_384  # A plan's size is the square of their number.
_OTHER_SCORES = "position_bias", "softcap", "s_aux", "sliding_window"
# The kernel reads a key once for all the heads of a group. All patches see the same keys, so
# the queries are cut into parts, which pass for the heads of one group.
_PARTS = 4


@functools.lru_cache(2)
def _tiles(patches: int, queries: int, key_heads: int) -> NativeTiles:
    tree = _C.TokenTree()
    nodes = tree.walk(tree.new_root(), [0] * patches)[1:]
    sees_all = Reach(nodes[-1:] * patches)
    return NativeTiles(Queries(tree, nodes, range(queries), 0, sees_all), torch.empty(0), key_heads)


def _of_one_image(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """Takes [1, heads, patches, size], and returns [1, patches, heads, size]."""
    _, heads, patches, size = query.shape
    key_heads = key.shape[1]
    parts = _PARTS if patches % _PARTS == 0 else 1
    grouped = query.reshape(1, heads * parts, patches // parts, size)

    pool = key.new_empty((1, key_heads, patches, size + value.shape[3]))
    layer = LayerAttention(pool, scale, 0.0, None)
    output = _tiles(patches, patches // parts, key_heads).attend(grouped, key, value, layer)
    by_part = output.view(patches // parts, heads, parts, -1).permute(2, 0, 1, 3)
    return by_part.reshape(1, patches, heads, -1)


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    **options: Any,
) -> tuple[Tensor, None]:
    """Our kernel takes plain attention. torch's takes any with a mask, such as one for padding."""
    _, _, patches, size = key.shape
    is_causal = options.get("is_causal")
    is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    has_other_scores = any(options.get(name) is not None for name in _OTHER_SCORES)
    is_plain = _hides_nothing(attention_mask) and not has_other_scores
    if is_causal or not (is_plain and query.shape[2] == patches <= _MOST_PATCHES):
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)

    scale = options.get("scaling") or size**-0.5
    each = zip(query.split(1), key.split(1), value.split(1), strict=True)
    outputs = [_of_one_image(*tensors, scale) for tensors in each]
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs), None


def _hides_nothing(mask: Tensor | None) -> bool:
    if mask is None:
        return True
    return bool(mask.all() if mask.dtype == torch.bool else not mask.any())


AttentionInterface.register(NAME, _attend)
AttentionMaskInterface.register(NAME, sdpa_mask)
