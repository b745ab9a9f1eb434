"""Experts whose weights stay as their file has them.

A stored weight holds each expert's [outputs, inputs] in turn, whichever way the family's own module
has it. It is one part, or two that are the gates and their partners.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from pyuqfast.engine.kernels.quantised import Quantised
from pyuqfast.engine.kernels.spec import Stored
from pyuqfast.engine.models import linear

WEIGHTS = "gate_up_proj", "up_proj", "down_proj"


def are_experts(module: nn.Module) -> bool:
    return isinstance(getattr(module, "down_proj", None), Tensor)


def is_transposed(module: nn.Module, name: str) -> bool:
    """Whether the module has this parameter as [experts, inputs, outputs], as gpt-oss does."""
    return name in WEIGHTS and vars(module).get("is_transposed", False)


def joined(module: nn.Module, parts: list[Tensor], dim: int) -> Tensor:
    """Join the gates and their partners along `dim`, which counts from the end."""
    if len(parts) == 1:
        return parts[0]
    if vars(module).get("is_concatenated", True):
        return torch.cat(parts, dim)
    return torch.stack(parts, dim).flatten(dim - 1, dim)


class StoredExperts(nn.Module):
    def __init__(self, weights: Mapping[str, Stored], original: Any) -> None:
        super().__init__()
        self._count = len(original.down_proj)
        self._first = "gate_up_proj" if "gate_up_proj" in weights else "up_proj"
        for name, weight in weights.items():
            setattr(self, name, weight)
            self.register_parameter(f"{name}_bias", getattr(original, f"{name}_bias", None))
        # Its weights hold nothing, so it is no submodule. It knows the family's activation.
        vars(self)["_original"] = original

    def forward(self, x: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        original: Any = self._original
        is_gated = self._first == "gate_up_proj"
        activate = original._apply_gate if is_gated else original.act_fn  # noqa: SLF001
        if not x.is_cpu:
            return self._on_a_gpu(x, top_k_index, top_k_weights, activate)
        sums = torch.zeros_like(x)
        for expert in top_k_index.unique().tolist():
            tokens, ranks = (top_k_index == expert).nonzero(as_tuple=True)
            inner = activate(self._apply_one(self._first, expert, x[tokens]))
            rows = self._apply_one("down_proj", expert, inner)
            sums.index_add_(0, tokens, (rows * top_k_weights[tokens, ranks, None]).to(x.dtype))
        return sums

    def _on_a_gpu(
        self, x: Tensor, chosen: Tensor, weights: Tensor, activate: Callable[[Tensor], Tensor]
    ) -> Tensor:
        """All the experts are one grouped product, so the host waits for nothing."""
        from pyuqfast.engine.kernels import expert_kernel, gpu_products  # which need Triton

        groups = expert_kernel.Groups.of(chosen, self._count)

        def apply(name: str, rows: Tensor) -> Tensor:
            outputs = [gpu_products.grouped(groups, rows, x) for x in getattr(self, name).parts]
            whole = joined(vars(self)["_original"], outputs, -1)
            bias = getattr(self, f"{name}_bias")
            return whole if bias is None else whole + bias.index_select(0, chosen.flatten())

        return groups.weighted_sum(apply("down_proj", activate(apply(self._first, x))), weights)

    def _apply_one(self, name: str, expert: int, x: Tensor) -> Tensor:
        outputs = []
        for part in getattr(self, name).parts:
            own = part.chunk(self._count, expert) if isinstance(part, Quantised) else part[expert]
            outputs.append(linear.product(x, own))
        whole = joined(vars(self)["_original"], outputs, -1)
        bias = getattr(self, f"{name}_bias")
        return whole if bias is None else whole + bias[expert]
