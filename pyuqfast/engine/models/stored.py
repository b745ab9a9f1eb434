"""A transformers model whose weights stay as their file has them.

Our decoder reads those weights itself. These modules serve the load-time trial and the other
backends, and expand no more than a block of a weight at a time.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM

from pyuqfast.engine.kernels.quantised import Quantised
from pyuqfast.engine.kernels.spec import Stored, Weight
from pyuqfast.engine.models import linear
from pyuqfast.errors import ModelFileError

ORIGIN = "pyuqfast_origin"  # a model's attribute


class Origin(NamedTuple):
    """What a model was made from, which is the same on every device and in every dtype."""

    tensors: list[Tensor]
    formats: str  # in words


def _product(x: Tensor, weight: Weight) -> Tensor:
    if x.is_cpu:
        return linear.native(x, weight, None)
    return x @ (weight.expanded(x.dtype) if isinstance(weight, Quantised) else weight).T


class StoredLinear(nn.Module):
    def __init__(self, weight: Stored, bias: nn.Parameter | None) -> None:
        super().__init__()
        self.weight = weight
        self.bias = bias

    def forward(self, x: Tensor) -> Tensor:
        parts, rows, columns = self.weight
        x = x if columns is None else x[..., columns.argsort()]
        y = torch.cat([_product(x, part) for part in parts], -1)
        y = y if rows is None else y[..., rows]
        return y if self.bias is None else y + self.bias


class StoredEmbedding(nn.Module):
    def __init__(self, weight: Quantised, dtype: torch.dtype, scale: Tensor | None) -> None:
        super().__init__()
        self.weight = weight
        self._dtype = dtype
        self._scale = scale  # Gemma scales its embeddings.

    def forward(self, tokens: Tensor) -> Tensor:
        rows = self.weight.expanded(self._dtype, tokens)
        return rows if self._scale is None else rows * self._scale.to(self._dtype)


class StoredExperts(nn.Module):
    """Each part of a weight holds every expert's rows in turn."""

    def __init__(self, gate_up: Stored, down: Stored, original: Any) -> None:
        super().__init__()
        self.gate_up_proj = gate_up
        self.down_proj = down
        self._count = len(original.down_proj)
        self.act_fn = original.act_fn

    def forward(self, x: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        sums = torch.zeros_like(x)
        for expert in top_k_index.unique().tolist():
            tokens, ranks = (top_k_index == expert).nonzero(as_tuple=True)
            gate, up = self._apply_one(self.gate_up_proj, expert, x[tokens]).chunk(2, -1)
            rows = self._apply_one(self.down_proj, expert, self.act_fn(gate) * up)
            sums.index_add_(0, tokens, (rows * top_k_weights[tokens, ranks, None]).to(x.dtype))
        return sums

    def _apply_one(self, weight: Stored, expert: int, x: Tensor) -> Tensor:
        own = (
            part.chunk(self._count, expert) if isinstance(part, Quantised) else part[expert]
            for part in weight.parts
        )
        return torch.cat([_product(x, part) for part in own], -1)


def empty_model(config: Any, dtype: torch.dtype) -> Any:
    """Build a model that has its buffers, and parameters that hold nothing yet."""
    # The default attention would drop Gemma 2's soft cap.
    attention = "eager" if getattr(config, "attn_logit_softcapping", None) else None
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation=attention)
    for module in model.modules():
        if buffers := dict(module.named_buffers(recurse=False)):
            for name, buffer in buffers.items():
                setattr(module, name, torch.empty_like(buffer, device="cpu"))
            model._init_weights(module)  # noqa: SLF001 (as from_pretrained does)
    return model.eval()


def fill(
    model: Any,
    read: Callable[[str], Stored | None],
    name: str,
    device: torch.device,
    *,
    keeps_formats: bool,
) -> None:
    """Give each parameter its weight, which `read` finds by that parameter's name."""
    dtype = model.dtype
    is_tied = model.lm_head.weight is model.model.embed_tokens.weight
    for path, module in list(model.named_modules()):
        empty = dict(module.named_parameters(recurse=False))
        if not empty or (is_tied and module is model.lm_head):
            continue
        found = {
            own: _checked(read(f"{path}.{own}"), x, f"{path}.{own}", name)
            for own, x in empty.items()
        }
        is_experts = "down_proj" in found
        is_embedding = isinstance(module, nn.Embedding)
        kept = [x for x in ("weight", "gate_up_proj", "down_proj") if x in found]
        has_module = is_experts or is_embedding or type(module) is nn.Linear
        if not (keeps_formats and has_module) or all(found[x].is_plain for x in kept):
            kept = []
        for own in found.keys() - kept:
            values = _expanded(found[own], empty[own].shape, dtype).to(device)
            setattr(module, own, nn.Parameter(values, requires_grad=False))
        if not kept:
            continue
        weights = [_moved(found[x], dtype, device) for x in kept]
        new = nn.Module()
        if is_experts:
            new = StoredExperts(weights[0], weights[1], module)
        elif is_embedding:
            (table,) = weights[0].parts
            assert isinstance(table, Quantised)
            new = StoredEmbedding(table, dtype, getattr(module, "embed_scale", None))
        else:
            new = StoredLinear(weights[0], module.bias)
        model.set_submodule(path, new)
    if is_tied and isinstance(table := model.model.embed_tokens.weight, Quantised):
        model.lm_head = StoredLinear(Stored([table]), None)
    elif is_tied:
        model.lm_head.weight = table
    model.to(device)


def note_origin(model: Any, name: str, tensors: list[Tensor], formats: str) -> None:
    model.name_or_path = name
    vars(model)[ORIGIN] = Origin(tensors, formats)


def _checked(weight: Stored | None, empty: Tensor, own_name: str, name: str) -> Stored:
    if weight is None:
        raise ModelFileError(f"{name} lacks the weight {own_name}: give a whole checkpoint.")
    if (count := sum(math.prod(part.shape) for part in weight.parts)) != empty.numel():
        raise ModelFileError(
            f"{name} has {count:,} numbers for {own_name}, and its settings say {empty.numel():,}."
        )
    return weight


def _expanded(weight: Stored, shape: torch.Size, dtype: torch.dtype) -> Tensor:
    """A plain weight that is in this dtype and in order is not copied."""
    parts = [x.expanded(dtype) if isinstance(x, Quantised) else x.to(dtype) for x in weight.parts]
    if len(parts) > 1:
        parts = [torch.cat([x.view(*shape[:-2], -1, shape[-1]) for x in parts], -2)]
    values = parts[0].view(shape)
    values = values if weight.row_order is None else values[weight.row_order]
    return values if weight.column_order is None else values[..., weight.column_order]


def _moved(weight: Stored, dtype: torch.dtype, device: torch.device) -> Stored:
    parts = [
        x.to(device) if isinstance(x, Quantised) else x.to(device, dtype) for x in weight.parts
    ]
    return weight._replace(parts=parts)
