"""Draws tokens from logits by inverting the cumulative distribution at a given quantile.

The quantiles come from the host, one stream for each path, so a draw depends on nothing else in
its batch and torch's own generator is left alone. csrc/core/draw.h says which tokens are kept.
"""

from typing import Any

import torch
from torch import Tensor

from pyuqfast import _C
from pyuqfast.engine.kernels.operators import operator
from pyuqfast.reference import widest_float


@operator(
    "_draw(Tensor logits, Tensor rows, Tensor uniforms, Tensor(a!) tokens, float temperature,"
    " float top_p, int top_k) -> ()"
)
def _launch(logits: Tensor, rows: Tensor, *arguments: Any) -> None:
    # torch's dispatcher has not made the tensors' device the current one.
    with torch.cuda.device_of(logits):
        workspace = None
        stream = 0
        if logits.is_cuda:
            size = _C.cuda_draw_workspace_size(logits, len(rows))
            workspace = logits.new_empty(size, dtype=torch.float64)
            stream = torch.cuda.current_stream().cuda_stream
        _C.draw(logits, rows, *arguments, workspace, stream)  # type: ignore[call-arg]


def draw_natively(
    logits: Tensor, rows: Tensor, uniforms: Tensor, temperature: float, top_p: float, top_k: int
) -> Tensor:
    """Draw token i from ``logits[rows[i]]`` at quantile ``uniforms[i]``; -1 if it is undefined."""
    tokens = torch.empty_like(rows)
    _launch(logits, rows, uniforms, tokens, temperature, top_p, top_k)
    return tokens


def draw_in_torch(
    logits: Tensor, rows: Tensor, uniforms: Tensor, temperature: float, top_p: float, top_k: int
) -> Tensor:
    """The twin of `draw_natively`, for any device. It never waits for the device."""
    logits = logits[rows].float()
    top, tokens = logits.max(-1, keepdim=True)
    if temperature > 0:
        weights = ((logits - top) / temperature).exp()
        if 0 < top_k < logits.shape[-1]:
            weights = weights.masked_fill(logits < logits.topk(top_k).values[:, -1:], 0.0)
        # A float32 running sum would swallow the long tail of a large vocabulary.
        wide = widest_float(logits)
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
