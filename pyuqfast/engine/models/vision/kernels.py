"""Runs an image encoder, which takes most of a request's time, on our CPU kernels."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import GELUTanh
from transformers.modeling_outputs import BaseModelOutputWithPooling

from pyuqfast import _C
from pyuqfast.engine.models import identity, linear
from pyuqfast.engine.models.view import is_hooked
from pyuqfast.ops import products

_ROWS_AT_ONCE = 1024  # of a feed-forward layer, so that its wide middle stays in the cache
# These feed-forward layers are a product, an activation and a product, by the names of those.
_SIGLIPS = "fc1", "activation_fn", "fc2"
_QWENS = "linear_fc1", "act_fn", "linear_fc2"
_PLAIN_LAYERS = {
    "Idefics3VisionMLP": _SIGLIPS,
    "SmolVLMVisionMLP": _SIGLIPS,
    "SiglipMLP": _SIGLIPS,
    "Qwen3VLVisionMLP": _QWENS,
    "Qwen3VLMoeVisionMLP": _QWENS,
    "Qwen3_5VisionMLP": _QWENS,
    "Qwen3_5MoeVisionMLP": _QWENS,
}
# These encoders get an image as a batch of tiles, which never see each other.
_OF_TILES = "Idefics3VisionTransformer", "SmolVLMVisionTransformer"


def use_on(view: nn.Module) -> None:
    for module in view.modules():
        kind = type(module).__name__
        if "forward" in vars(module):
            continue
        if kind.endswith("MLP"):
            forward = _fused(module) or module.forward
            vars(module)["forward"] = functools.partial(_in_parts, forward)
        elif kind in _OF_TILES:
            vars(module)["forward"] = functools.partial(_tile_by_tile, module.forward)
        elif kind.endswith("VisionEmbeddings"):
            vars(module)["forward"] = functools.partial(_by_rows, module.forward)
    linear.use_native_kernel(view.modules())


def _by_rows(forward: Callable[..., Any], *inputs: Any, **options: Any) -> Any:
    """A convolution leaves the patches by columns. Every later norm would transpose them again."""
    patches = forward(*inputs, **options)
    return patches.contiguous() if isinstance(patches, Tensor) else patches


def _fused(mlp: Any) -> Callable[[Tensor], Tensor] | None:
    """Return its forward pass with the activation inside the first product, if it can have one."""
    names = _PLAIN_LAYERS.get(type(mlp).__name__)
    if not names:
        return None
    up, activation, down = (getattr(mlp, name) for name in names)
    is_as_built = type(up) is nn.Linear and type(activation) is GELUTanh
    is_changed = any(is_hooked(part) or "forward" in vars(part) for part in (up, activation))
    if is_changed or not (is_as_built and linear.is_plain(up)):
        return None
    if products.most_native_rows(up.weight.dtype) < _ROWS_AT_ONCE:  # torch's product is faster
        return None

    def forward(rows: Tensor) -> Tensor:
        middle = rows.new_empty(len(rows), up.out_features)
        _C.linear(rows.contiguous(), [up.weight], [up.bias], [middle], "gelu_tanh")
        return down(middle)

    return forward


def _in_parts(forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    parts = [forward(rows) for rows in x.flatten(0, -2).split(_ROWS_AT_ONCE)]
    whole = parts[0] if len(parts) == 1 else torch.cat(parts)
    return whole.view(*x.shape[:-1], -1)


def _tile_by_tile(
    forward: Callable[..., Any], pixel_values: Tensor, patch_attention_mask: Tensor, **options: Any
) -> BaseModelOutputWithPooling:
    """One tile's rows stay in the cache. Equal tiles, such as blank ones, are encoded once."""
    encoded: dict[str, Tensor] = {}
    rows = []
    for pixels, mask in zip(pixel_values.split(1), patch_attention_mask.split(1), strict=True):
        key = identity.hash_of(pixels) + identity.hash_of(mask)
        if key not in encoded:
            output = forward(pixel_values=pixels, patch_attention_mask=mask, **options)
            encoded[key] = output.last_hidden_state
        rows.append(encoded[key])
    hidden: Any = torch.cat(rows)
    return BaseModelOutputWithPooling(last_hidden_state=hidden)
