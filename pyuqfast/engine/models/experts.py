"""Our grouped product as an implementation of transformers' experts.

transformers' own implementations wait for the device with most types and GPUs, and a CUDA graph
cannot hold a wait.
"""

from typing import Any

from torch import Tensor
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from pyuqfast.engine.kernels import checks
from pyuqfast.engine.kernels.check_cases import Product
from pyuqfast.engine.models.info import ModelInfo
from pyuqfast.engine.models.linear import is_plain_weight

NAME = "pyuqfast_grouped"
_NOT_COVERED = "has_post_expert_norm", "_is_expert_parallel"


def can_be_grouped(model: ModelInfo) -> bool:
    """Whether the model has experts, and our grouped kernel can run them."""
    blocks = [module for module in model.module.modules() if "has_gate" in vars(module)]
    for block in blocks:
        weights = [*block.parameters()]
        is_plain = all(is_plain_weight(x) and x.dtype == model.dtype for x in weights)
        if not is_plain or any(vars(block).get(name) for name in _NOT_COVERED):
            return False
    cases = set()
    for block in blocks:
        for name, weight in block.named_parameters():
            if weight.dim() == 3:
                outputs, inputs = (weight.mT if block.is_transposed else weight).shape[1:]
                pairs = (
                    1 if name == "down_proj" else getattr(model.config, "num_experts_per_tok", 2)
                )
                cases.add(Product(inputs, outputs, pairs, block.has_bias, 0, block.is_transposed))
    return bool(blocks) and all(
        checks.passes("experts", model.device, model.dtype, x) for x in cases
    )


def _forward(block: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Any:
    from pyuqfast.engine.kernels.expert_kernel import Groups  # which needs Triton

    groups = Groups.of(top_k_index, len(block.down_proj))

    def product(x: Tensor, name: str) -> Tensor:
        weight = getattr(block, name)
        bias = getattr(block, f"{name}_bias") if block.has_bias else None
        return groups.product(x, weight.mT if block.is_transposed else weight, bias)

    if block.has_gate:
        inner = block._apply_gate(product(hidden_states, "gate_up_proj"))  # noqa: SLF001
    else:
        inner = block.act_fn(product(hidden_states, "up_proj"))
    return groups.weighted_sum(product(inner, "down_proj"), top_k_weights)


ALL_EXPERTS_FUNCTIONS.register(NAME, _forward)
