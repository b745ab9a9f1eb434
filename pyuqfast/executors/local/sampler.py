"""Draws tokens from logits by inverting the cumulative distribution at a given quantile.

The quantiles come from the host, one stream for each path, so a draw depends on nothing else in
its batch and torch's own generator is left alone.
"""

import torch
from torch import Tensor

from pyuqfast import _C


def draw(
    logits: Tensor, rows: Tensor, uniforms: Tensor, temperature: float, top_p: float
) -> Tensor:
    """Draw token i from ``logits[rows[i]]`` at quantile ``uniforms[i]``; -1 if it is undefined.

    The nucleus is the fewest most likely tokens that hold `top_p`, and all that tie with them.
    """
    if not logits.is_cpu:
        return draw_in_torch(logits, rows, uniforms, temperature, top_p)
    tokens = torch.empty_like(rows)
    _C.draw(logits, rows, uniforms, tokens, temperature, top_p)
    return tokens


def draw_in_torch(
    logits: Tensor, rows: Tensor, uniforms: Tensor, temperature: float, top_p: float
) -> Tensor:
    """The twin of the native `draw`, for any device. It never waits for the device."""
    logits = logits[rows].float()
    top, tokens = logits.max(-1, keepdim=True)
    if temperature > 0:
        weights = ((logits - top) / temperature).exp()
        # A float32 running sum would swallow the long tail of a large vocabulary.
        wide = torch.float32 if logits.is_mps else torch.float64
        if top_p < 1:
            ranked = weights.sort(descending=True).values
            running = ranked.cumsum(-1, dtype=wide)
            edge = (running < top_p * running[:, -1:]).sum(-1, keepdim=True)
            weights = weights.masked_fill(weights < ranked.gather(-1, edge), 0.0)
        running = weights.cumsum(-1, dtype=wide)
        # A parallel scan may rise by a rounding error at a token of no weight, so those are barred.
        passed = (running > uniforms[:, None] * running[:, -1:]) & (weights > 0)
        found, first = passed.to(torch.uint8).max(-1, keepdim=True)
        tokens = first.where(found > 0, tokens)
    return tokens.where(top.isfinite(), -1)[:, 0]
