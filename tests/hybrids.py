"""Tiny hybrids whose state lasts for hundreds of tokens. Random weights would forget in a few."""

import torch

from tests.models import tiny

THREE = {"num_hidden_layers": 3, "max_position_embeddings": 2048, "initializer_range": 0.15}
DELTA = THREE | {"layer_types": ["linear_attention", "full_attention", "linear_attention"]}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
MAMBA = THREE | {"layer_types": ["mamba", "attention", "mamba"]}
HYBRIDS = {
    "qwen3_5": ("qwen3_5_text", DELTA),
    "qwen3_5_moe": (
        "qwen3_5_text",
        DELTA | EXPERTS | {"model_type": "qwen3_5_moe_text", "shared_expert_intermediate_size": 24},
    ),
    "qwen3_next": ("qwen3_next", DELTA | {"norm_topk_prob": False, "mlp_only_layers": [1]}),
    "granite_4": ("granitemoehybrid", MAMBA | {"residual_multiplier": 0.7}),
    "granite_4_dense": (
        "granitemoehybrid",
        MAMBA
        | {"num_local_experts": 0, "position_embedding_type": "rope", "mamba_proj_bias": True}
        | {"time_step_limit": (0.3, 0.9)},
    ),
    "lfm2": (
        "lfm2",
        THREE | {"layer_types": ["conv", "full_attention", "conv"], "conv_bias": True},
    ),
}
SCALED = {"routed_scaling_factor": 2.5, "moe_intermediate_size": 32}
NEMOTRON = {"model_type": "nemotron_h", "head_dim": 8, "mamba_num_heads": 8, "mamba_head_dim": 8}
NEMOTRON |= {"n_groups": 2, "ssm_state_size": 16, "num_hidden_layers": 5, "chunk_size": 16}
NEMOTRON |= {"max_position_embeddings": 2048, "initializer_range": 0.15}
NEMOTRONS_EXPERTS = SCALED | {"n_routed_experts": 4, "moe_shared_expert_intermediate_size": 64}
LFM2_MOE = {"model_type": "lfm2_moe", "num_dense_layers": 1}
# Our GPU kernels do not run these.
CPU_HYBRIDS = {
    "lfm2_moe": (
        "lfm2",
        THREE | EXPERTS | SCALED | LFM2_MOE | {"layer_types": ["conv", "full_attention", "conv"]},
    ),
    "nemotron_h": ("llama", NEMOTRON | {"hybrid_override_pattern": "M-M*-"}),
    "nemotron_h_moe": (
        "llama",
        NEMOTRON | NEMOTRONS_EXPERTS | {"hybrid_override_pattern": "ME*ME"},
    ),
}


def make_states_last(model):
    """Each layer's heads keep a third of their state over about 3 to 1,000 tokens."""
    # The delta rule also forgets by overwriting, so a constant input makes one head's updates weak.
    model.get_input_embeddings().weight.data[:, 0] = 0.5
    for name, weight in model.named_parameters():
        if name.endswith(("in_proj_b.weight", "in_proj_ba.weight")):
            weight.data[0, 0] = -1.5
        elif name.endswith("A_log"):
            weight.data = torch.linspace(-7, -1, len(weight))
        elif name.endswith("dt_bias"):
            weight.data = torch.linspace(-1, 0.5, len(weight))
        elif name.endswith(("conv1d.weight", "conv.weight")):
            weight.data = 0.5 * torch.randn(
                weight.shape, generator=torch.Generator().manual_seed(0)
            )
    return model


def hybrid(name, **changes):
    base, own = (HYBRIDS | CPU_HYBRIDS)[name]
    return make_states_last(tiny(base, "eager", **own | changes))
