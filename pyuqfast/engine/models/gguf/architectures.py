"""The settings of a config that only some architectures have.

Each function takes the file's settings and the fields that all architectures share. It returns
further fields, or none if the file is of another architecture.
"""

from typing import Any

from pyuqfast.engine.models.gguf import rotation
from pyuqfast.engine.models.gguf.settings import Settings
from pyuqfast.errors import ModelFileError

_LAYERS_OF_GEMMA_27B = {"gemma2": 46, "gemma3": 62}
_NEMOTRONS_LAYERS = {
    "linear_attention": "ssm_a",
    "full_attention": "attn_output.weight",
    "moe": "ffn_gate_inp.weight",
}
_SIGMOID = 2  # among GGUF's numbers for a router's function


def _experts(own: Settings, _: Any) -> dict[str, Any]:
    count = own.get("expert_count", 0)
    architecture = own.file.architecture
    if architecture.startswith(("gemma4", "lfm2moe", "nemotron_h")):
        return {}
    inner = own.rows_of("ffn_up_exps") or own.rows_of("ffn_gate_up_exps") // 2
    shared = own.rows_of("ffn_up_shexp")
    fields = {"num_experts_per_tok": own.get("expert_used_count", 0)}
    if architecture == "granitehybrid" or (count and not architecture.startswith("qwen")):
        fields |= {
            "num_local_experts": count,
            "shared_intermediate_size": shared or own.rows_of("ffn_up"),
        }
        return fields | {"intermediate_size": inner or None}
    fields |= {"num_experts": count, "moe_intermediate_size": inner}
    fields |= {
        "shared_expert_intermediate_size": shared,
        "norm_topk_prob": architecture != "qwen2moe",
    }
    dense = [n for n, is_dense in enumerate(own.layers_with("ffn_up.weight")) if is_dense]
    return fields | {"mlp_only_layers": dense} if count else {}


def _granite(own: Settings, fields: dict[str, Any]) -> dict[str, Any]:
    if not own.file.architecture.startswith("granite"):
        return {}
    return {
        "attention_multiplier": own.get("attention.scale") or fields["head_dim"] ** -0.5,
        "embedding_multiplier": own.get("embedding_scale") or 1.0,
        "residual_multiplier": own.get("residual_scale") or 1.0,
        "logits_scaling": own.get("logit_scale") or 1.0,
    }


def _sliding_layers(own: Settings, every: int) -> list[str]:
    """Unless the file says otherwise, the last of `every` so many layers has no window."""
    pattern = own.get("attention.sliding_window_pattern", every)
    slides = pattern if isinstance(pattern, list) else [(n + 1) % pattern for n in range(own.depth)]
    return ["sliding_attention" if has_window else "full_attention" for has_window in slides]


def _windows(own: Settings, fields: dict[str, Any]) -> dict[str, Any]:
    """Return the attention windows and the other special settings of Phi-3 and Gemma 2 and 3."""
    architecture = own.file.architecture
    window = own.get("attention.sliding_window") or None
    if architecture == "phi3":
        trained = own.get("rope.scaling.original_context_length")
        return {"sliding_window": window, "original_max_position_embeddings": trained}
    if architecture not in _LAYERS_OF_GEMMA_27B:
        return {}
    if architecture == "gemma2":
        window = window or 4096
    kinds = _sliding_layers(own, every=2 if architecture == "gemma2" else 6)
    is_27b = own.depth == _LAYERS_OF_GEMMA_27B[architecture]
    hidden_per_head = fields["hidden_size"] // fields["num_attention_heads"]
    more = {
        "sliding_window": window or 4096,
        "layer_types": kinds if window else ["full_attention"] * own.depth,
        "query_pre_attn_scalar": hidden_per_head if is_27b else fields["head_dim"],
        "attn_logit_softcapping": own.get("attn_logit_softcapping"),
        "final_logit_softcapping": own.get("final_logit_softcapping"),
    }
    local = rotation.local_parameters(own.file)
    both = {"full_attention": fields["rope_parameters"], "sliding_attention": local}
    return more | ({"rope_parameters": both} if architecture == "gemma3" else {})


def _recurrent_layers(own: Settings) -> list[str]:
    return ["linear_attention" if has else "full_attention" for has in own.layers_with("ssm_a")]


def _delta_rule(own: Settings, _: Any) -> dict[str, Any]:
    if not own.file.architecture.startswith(("qwen35", "qwen3next")):
        return {}
    return {
        "layer_types": _recurrent_layers(own),
        "linear_conv_kernel_dim": own["ssm.conv_kernel"],
        "linear_key_head_dim": own["ssm.state_size"],
        "linear_num_key_heads": own["ssm.group_count"],
        "linear_num_value_heads": own["ssm.time_step_rank"],
        "linear_value_head_dim": own["ssm.inner_size"] // own["ssm.time_step_rank"],
    }


def _mamba(own: Settings, fields: dict[str, Any]) -> dict[str, Any]:
    if own.file.architecture != "granitehybrid":
        return {}
    return {
        "layer_types": _recurrent_layers(own),
        "position_embedding_type": "rope" if own.get("rope.scaling.finetuned", True) else "nope",
        "mamba_d_conv": own["ssm.conv_kernel"],
        "mamba_d_state": own["ssm.state_size"],
        "mamba_n_groups": own["ssm.group_count"],
        "mamba_n_heads": own["ssm.time_step_rank"],
        "mamba_d_head": own["ssm.inner_size"] // own["ssm.time_step_rank"],
        "mamba_expand": own["ssm.inner_size"] // fields["hidden_size"],
        "mamba_conv_bias": any(own.layers_with("ssm_conv1d.bias")),
        "mamba_proj_bias": any(own.layers_with("ssm_in.bias")),
    }


def _short_convolution(own: Settings, _: Any) -> dict[str, Any]:
    if not own.file.architecture.startswith("lfm2"):
        return {}
    return {
        "layer_types": [
            "conv" if x else "full_attention" for x in own.layers_with("shortconv.conv.weight")
        ],
        "conv_L_cache": own["shortconv.l_cache"],
        "conv_bias": any(own.layers_with("shortconv.conv.bias")),
        "block_auto_adjust_ff_dim": False,
    }


def _routed_by_sigmoid(own: Settings, _: Any) -> dict[str, Any]:
    architecture = own.file.architecture
    if architecture not in ("lfm2moe", "nemotron_h_moe"):
        return {}
    if own.get("expert_gating_func", _SIGMOID) != _SIGMOID or own.get("expert_group_count", 1) > 1:
        raise ModelFileError(f"{own.name} chooses its experts in a way that we do not know.")
    fields = {
        "num_experts_per_tok": own["expert_used_count"],
        "moe_intermediate_size": own["expert_feed_forward_length"],
        "routed_scaling_factor": own.get("expert_weights_scale") or 1.0,
    }
    if architecture == "lfm2moe":
        return fields | {
            "num_experts": own["expert_count"],
            "num_dense_layers": own.get("leading_dense_block_count", 0),
            "use_expert_bias": any(own.layers_with("exp_probs_b.bias")),
        }
    return fields | {
        "n_routed_experts": own["expert_count"],
        "moe_shared_expert_intermediate_size": own["expert_shared_feed_forward_length"],
        "norm_topk_prob": own.get("expert_weights_norm", False),
    }


def _nemotron(own: Settings, _: Any) -> dict[str, Any]:
    if not own.file.architecture.startswith("nemotron_h"):
        return {}
    kinds = ["mlp"] * own.depth
    for kind, tensor in _NEMOTRONS_LAYERS.items():
        for number, has_it in enumerate(own.layers_with(tensor)):
            kinds[number] = kind if has_it else kinds[number]
    return {
        "layers_block_type": kinds,
        "conv_kernel": own["ssm.conv_kernel"],
        "ssm_state_size": own["ssm.state_size"],
        "n_groups": own["ssm.group_count"],
        "mamba_num_heads": own["ssm.time_step_rank"],
        "mamba_head_dim": own["ssm.inner_size"] // own["ssm.time_step_rank"],
        "use_conv_bias": any(own.layers_with("ssm_conv1d.bias")),
    }


def _gpt_oss(own: Settings, fields: dict[str, Any]) -> dict[str, Any]:
    if own.file.architecture != "gpt-oss":
        return {}
    return {
        "sliding_window": own["attention.sliding_window"],
        "layer_types": _sliding_layers(own, every=2),
        # It was trained so. A file has no place for this, and llama.cpp rounds YaRN's ramp.
        "rope_parameters": fields["rope_parameters"] | {"truncate": False},
    }


def _gemma_4(own: Settings, fields: dict[str, Any]) -> dict[str, Any]:
    if own.file.architecture != "gemma4":
        return {}
    kinds = _sliding_layers(own, every=6)
    key_heads = dict(zip(kinds, own.of_each_layer("attention.head_count_kv"), strict=True))
    widths = own.of_each_layer("feed_forward_length")
    shared = own.get("attention.shared_kv_layers", 0)
    local_size = own["attention.key_length_swa"]
    if own.get("rope.dimension_count_swa", local_size) != local_size:
        raise ModelFileError(f"{own.name} rotates only part of each head, unlike any Gemma 4.")
    has_experts = any(own.layers_with("ffn_gate_inp.weight"))
    return {
        "layer_types": kinds,
        "sliding_window": own["attention.sliding_window"],
        "head_dim": local_size,
        "global_head_dim": fields["head_dim"],
        "num_key_value_heads": key_heads.get("sliding_attention", key_heads["full_attention"]),
        "num_global_key_value_heads": key_heads["full_attention"],
        "attention_k_eq_v": not all(own.layers_with("attn_v.weight")[: own.depth - shared]),
        "num_kv_shared_layers": shared,
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "hidden_size_per_layer_input": own.get("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": fields["vocab_size"],
        "final_logit_softcapping": own.get("final_logit_softcapping"),
        "enable_moe_block": has_experts,
        "num_experts": own["expert_count"] if has_experts else None,
        "top_k_experts": own["expert_used_count"] if has_experts else None,
        "moe_intermediate_size": own["expert_feed_forward_length"] if has_experts else None,
        "rope_parameters": {
            "full_attention": fields["rope_parameters"],
            "sliding_attention": rotation.local_parameters(own.file),
        },
    }


PARTS = [
    _experts,
    _routed_by_sigmoid,
    _granite,
    _windows,
    _gemma_4,
    _gpt_oss,
    _delta_rule,
    _mamba,
    _nemotron,
    _short_convolution,
]
