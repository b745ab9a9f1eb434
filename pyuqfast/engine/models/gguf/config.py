"""A transformers config from a GGUF file's metadata, read as llama.cpp reads it."""

from typing import Any

from transformers import AutoConfig

from pyuqfast.engine.models.gguf import rotation
from pyuqfast.engine.models.gguf.file import GgufFile
from pyuqfast.errors import ModelFileError

_SAME_NAME = "gemma gemma2 granite granitemoe lfm2 llama phi3 qwen2 qwen3 smollm3"
MODEL_TYPES = {name: name for name in _SAME_NAME.split()} | {
    "gemma3": "gemma3_text",
    "granitehybrid": "granitemoehybrid",
    "qwen2moe": "qwen2_moe",
    "qwen35": "qwen3_5_text",
    "qwen35moe": "qwen3_5_moe_text",
    "qwen3moe": "qwen3_moe",
    "qwen3next": "qwen3_next",
    "qwen3vl": "qwen3",  # on text, its rotation is the plain one
}
_LARGEST = 1 << 31
_OF_ATTENTION = """head_count head_count_kv key_length value_length layer_norm_rms_epsilon
layer_norm_epsilon sliding_window sliding_window_pattern recurrent_layers"""
_OF_ROTATION = """freq_base freq_base_swa global.freq_base local.freq_base dimension_count
dimension_sections mrope_section mrope_interleaved scale_linear scaling.type scaling.factor
scaling.attn_factor scaling.original_context_length scaling.finetuned scaling.yarn_beta_fast
scaling.yarn_beta_slow"""
_KNOWN_SETTINGS = {f"attention.{name}" for name in _OF_ATTENTION.split()}
_KNOWN_SETTINGS |= {f"rope.{name}" for name in _OF_ROTATION.split()}
# Any other setting changes nothing at 0.
_IDLE_VALUES = {"attention.causal": True, "rope.scaling.yarn_attn_factor": 1.0}
_LAYERS_OF_GEMMA_27B = {"gemma2": 46, "gemma3": 62}


class _Settings:
    def __init__(self, file: GgufFile, name: str) -> None:
        self.file = file
        self._name = name
        self.get = file.setting
        self.depth = self["block_count"] - self.get("nextn_predict_layers", 0)  # those only draft
        if not 0 < self.depth <= len(file.tensors):
            raise ModelFileError(
                f"{name} says that it has {self.depth:,} layers, which it cannot hold."
            )

    def __getitem__(self, key: str) -> Any:
        if (value := self.get(key)) is None:
            raise ModelFileError(f"{self._name} lacks the setting {self.file.architecture}.{key}.")
        values = set(value) - {0} if isinstance(value, list) else {value}  # 0 is for other layers
        if len(values) > 1 or not all(
            type(x) in (int, float) and 0 <= x < _LARGEST for x in values
        ):
            key = f"{self.file.architecture}.{key}"
            raise ModelFileError(
                f"{self._name} has {value!r:.80} for {key}, which must be one number."
            )
        return max(values, default=0)

    def layers_with(self, tensor: str) -> list[bool]:
        return [f"blk.{n}.{tensor}" in self.file.tensors for n in range(self.depth)]

    def rows_of(self, tensor: str) -> int:
        """Return a tensor's number of rows in the first layer that has it, or else 0."""
        found = (
            x.shape[-2]
            for name, x in self.file.tensors.items()
            if name.endswith(f".{tensor}.weight")
        )
        return next(found, 0)


def _refuse_unknown_settings(file: GgufFile, name: str) -> None:
    """A setting of the attention or of its rotation shapes the numbers, so none may be ignored."""
    prefix = f"{file.architecture}."
    for key, value in file.metadata.items():
        setting = key.removeprefix(prefix)
        if not setting.startswith(("attention.", "rope.")) or setting in _KNOWN_SETTINGS:
            continue
        is_granites = setting == "attention.scale" and prefix.startswith("granite")
        if not (is_granites or value == _IDLE_VALUES.get(setting, 0)):
            raise ModelFileError(
                f"{name} has the setting {key}, which we cannot apply to {prefix[:-1]}."
            )


def config_of(file: GgufFile, name: str) -> Any:
    if file.architecture not in MODEL_TYPES:
        raise ModelFileError(
            f"{name} has the architecture {file.architecture!r}, and we run GGUF files of "
            f"{', '.join(sorted(MODEL_TYPES))}. Serve it with llama-server, and give --server."
        )
    if "token_embd.weight" not in file.tensors:
        raise ModelFileError(
            f"{name} has no embedding, so it is an adapter or a vocabulary, and no model."
        )
    _refuse_unknown_settings(file, name)
    own = _Settings(file, name)
    kind = MODEL_TYPES[file.architecture]
    hidden = own["embedding_length"]
    heads = own["attention.head_count"]
    head_size = own.get("attention.key_length") or hidden // heads
    key_heads = own["attention.head_count_kv"] if own.get("attention.head_count_kv") else heads
    fields: dict[str, Any] = {
        "vocab_size": file.tensors["token_embd.weight"].shape[0],
        "hidden_size": hidden,
        "intermediate_size": own.get("feed_forward_length") and own["feed_forward_length"],
        "num_hidden_layers": own.depth,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "head_dim": head_size,
        "max_position_embeddings": own["context_length"],
        "norm_eps" if kind == "lfm2" else "rms_norm_eps": own["attention.layer_norm_rms_epsilon"],
        "rope_parameters": rotation.parameters(file, head_size, name),
        "tie_word_embeddings": "output.weight" not in file.tensors,
        "attention_bias": any(own.layers_with("attn_q.bias")),
        "mlp_bias": any(own.layers_with("ffn_up.bias")),
    }
    for part in _experts, _granite, _windows, _delta_rule, _mamba, _short_convolution:
        fields |= part(own, fields)
    if kind == "llama" and own.get("expert_count"):
        kind = "mixtral"
    elif kind == "granitemoe" and own.rows_of("ffn_up_shexp"):
        kind = "granitemoeshared"
    given = {name: x for name, x in fields.items() if x is not None or name == "sliding_window"}
    return AutoConfig.for_model(
        kind, **given, **dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"])
    )


def _experts(own: _Settings, _: Any) -> dict[str, Any]:
    count = own.get("expert_count", 0)
    architecture = own.file.architecture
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


def _granite(own: _Settings, fields: dict[str, Any]) -> dict[str, Any]:
    if not own.file.architecture.startswith("granite"):
        return {}
    return {
        "attention_multiplier": own.get("attention.scale") or fields["head_dim"] ** -0.5,
        "embedding_multiplier": own.get("embedding_scale") or 1.0,
        "residual_multiplier": own.get("residual_scale") or 1.0,
        "logits_scaling": own.get("logit_scale") or 1.0,
    }


def _windows(own: _Settings, fields: dict[str, Any]) -> dict[str, Any]:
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
    pattern = own.get("attention.sliding_window_pattern", 2 if architecture == "gemma2" else 6)
    slides = pattern if isinstance(pattern, list) else [(n + 1) % pattern for n in range(own.depth)]
    is_27b = own.depth == _LAYERS_OF_GEMMA_27B[architecture]
    hidden_per_head = fields["hidden_size"] // fields["num_attention_heads"]
    more = {
        "sliding_window": window or 4096,
        "layer_types": ["sliding_attention" if x and window else "full_attention" for x in slides],
        "query_pre_attn_scalar": hidden_per_head if is_27b else fields["head_dim"],
        "attn_logit_softcapping": own.get("attn_logit_softcapping"),
        "final_logit_softcapping": own.get("final_logit_softcapping"),
    }
    local = rotation.local_parameters(own.file)
    both = {"full_attention": fields["rope_parameters"], "sliding_attention": local}
    return more | ({"rope_parameters": both} if architecture == "gemma3" else {})


def _recurrent_layers(own: _Settings) -> list[str]:
    return ["linear_attention" if has else "full_attention" for has in own.layers_with("ssm_a")]


def _delta_rule(own: _Settings, _: Any) -> dict[str, Any]:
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


def _mamba(own: _Settings, fields: dict[str, Any]) -> dict[str, Any]:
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


def _short_convolution(own: _Settings, _: Any) -> dict[str, Any]:
    if own.file.architecture != "lfm2":
        return {}
    return {
        "layer_types": [
            "conv" if x else "full_attention" for x in own.layers_with("shortconv.conv.weight")
        ],
        "conv_L_cache": own["shortconv.l_cache"],
        "conv_bias": any(own.layers_with("shortconv.conv.bias")),
        "block_auto_adjust_ff_dim": False,
    }
