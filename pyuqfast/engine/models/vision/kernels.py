"""Runs an image encoder, which takes most of a request's time, on our CPU kernels."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from pyuqfast import _C
from pyuqfast.engine.kernels.tiles import LayerAttention, NativeTiles, Queries, Reach
from pyuqfast.engine.models import linear

ATTENTION = "pyuqfast_patches"
_MOST_PATCHES = 16_384  # A plan's size is the square of their number.
_ROWS_AT_ONCE = 1024  # of a feed-forward layer, so that its wide middle stays in the cache
_OTHER_SCORES = "position_bias", "softcap", "s_aux", "sliding_window"


def use_on(view: nn.Module) -> None:
    """The view's configs must name `ATTENTION`."""
    linear.use_native_kernel(view.modules())
    for module in view.modules():
        if type(module).__name__.endswith("MLP") and "forward" not in vars(module):
            vars(module)["forward"] = functools.partial(_in_parts, module.forward)


def _in_parts(forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    parts = [forward(rows) for rows in x.flatten(0, -2).split(_ROWS_AT_ONCE)]
    return torch.cat(parts).view(*x.shape[:-1], -1)


@functools.lru_cache(2)
def _tiles(patches: int, key_heads: int) -> NativeTiles:
    """The patches are one run, in which each sees all."""
    tree = _C.TokenTree()
    nodes = tree.walk(tree.new_root(), [0] * patches)[1:]
    queries = Queries(tree, nodes, range(patches), 0, Reach(nodes[-1:] * patches))
    return NativeTiles(queries, torch.empty(0), key_heads)


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    **options: Any,
) -> tuple[Tensor, None]:
    """Our kernel takes plain attention. torch's takes any with a mask, such as one for padding."""
    _, key_heads, patches, size = key.shape
    is_causal = options.get("is_causal")
    is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    has_other_scores = any(options.get(name) is not None for name in _OTHER_SCORES)
    is_plain = _hides_nothing(attention_mask) and not has_other_scores
    if is_causal or not (is_plain and query.shape[2] == patches <= _MOST_PATCHES):
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)

    pool = key.new_empty((1, key_heads, patches, size + value.shape[3]))
    layer = LayerAttention(pool, options.get("scaling") or size**-0.5, 0.0, None)
    tiles = _tiles(patches, key_heads)
    each = zip(query.split(1), key.split(1), value.split(1), strict=True)
    return torch.cat([tiles.attend(*tensors, layer) for tensors in each]), None


def _hides_nothing(mask: Tensor | None) -> bool:
    if mask is None:
        return True
    return bool(mask.all() if mask.dtype == torch.bool else not mask.any())


AttentionInterface.register(ATTENTION, _attend)
AttentionMaskInterface.register(ATTENTION, sdpa_mask)
