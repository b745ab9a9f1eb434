"""Builds a tiny random model of any type, by shrinking its default config."""

import copy

import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig

MOST_PARAMETERS = 30_000_000
LAYERS = 4

_SIZES = {
    257: "vocab_size vocab_size_per_layer_input unpadded_vocab_size ngram_vocab_size_base",
    64: "hidden_size d_model n_embd emb_dim embedding_dim embedding_size input_embedding_size "
    "output_embedding_size word_embed_proj_dim attention_hidden_size lru_width embed_dim "
    "intermediate_size ffn_dim decoder_ffn_dim d_ff dff n_inner d_inner ffn_hidden_size dim_ff "
    "intermediate_size_mlp dense_intermediate_size",
    32: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
    "expert_ffn_hidden_size moe_shared_expert_intermediate_size mamba_d_head mamba_headdim "
    "mamba_head_dim index_n_heads",  # with few, an indexer's scores tie at 0
    16: "head_dim d_head kv_channels dim_head global_head_dim v_head_dim swa_head_dim "
    "swa_v_head_dim kv_lora_rank q_lora_rank index_head_dim attention_head_size o_lora_rank",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim state_size mamba_d_state ssm_state_size "
    "chunk_size mamba_chunk_size linear_key_head_dim linear_value_head_dim linear_head_dim "
    "hidden_size_per_layer_input laurel_rank index_topk",
    6: "sliding_window window_size attention_chunk_size attention_window_size sliding_window_size",
    4: "num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads "
    "num_key_value_heads swa_num_attention_heads swa_num_key_value_heads mamba_n_heads "
    "mamba_num_heads linear_num_key_heads linear_num_value_heads linear_num_heads "
    "num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num",
    2: "num_experts_per_tok num_experts_per_token moe_topk moe_k top_k_experts",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace bos_token_id",
    0: "pad_token_id num_kv_shared_layers",
}
_SMALLER = {name: size for size, names in _SIZES.items() for name in names.split()}
_DEPTHS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers", "num_blocks")
_SMALLER |= dict.fromkeys(_DEPTHS, LAYERS) | {"eos_token_id": 2}
_SMALLER |= {"initializer_range": 0.15, "init_std": 0.15}  # so that a wrong state shows

# What the rules above get wrong.
_ATTENTION = ["linear_attention", "full_attention"] * 2
_ROUTED = {"num_experts_per_tok": 2, "n_routed_experts": 4, "n_shared_experts": 1}
_EXCEPTIONS = {
    "bailing_hybrid": {"num_expert_group": 1},
    "bamba": {"attn_layer_indices": [1, 3]},
    "blenderbot": {"encoder_layers": LAYERS, "max_position_embeddings": 512},
    "cohere_compass_text": {
        "rope_parameters": {
            "full_attention": {
                "rope_type": "default",
                "rope_theta": 1e4,
                "mrope_section": [4, 2, 2],
            }
        }
    },
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v2": _ROUTED,
    "deepseek_v4": {"head_dim": 64, "o_groups": 2},
    "dory": {
        "n_input_layers": 2,
        "n_recurrent_layers": 4,
        "n_output_layers": 2,
        "num_hidden_layers": 8,
        "layer_types": ["sliding_attention", "mlp", "full_attention", "mlp"] * 2,
    },
    "dots1": _ROUTED,
    "falcon_h1": {"mamba_d_ssm": 128},
    "granitemoehybrid": {"layer_types": _ATTENTION},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"index_layers": [1, 3], "index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"head_dim": 8},
    "mamba2": {"head_dim": 32},
    "mimo_v2_flash": {"head_dim": 24, "num_key_value_heads": 2},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * LAYERS},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"attention_hidden_size": 128, "attention_head_dim": 32},
    "zamba2": {
        "hybrid_layer_ids": [1, 3],
        "attention_hidden_size": 128,
        "attention_head_dim": 32,
        "mamba_headdim": 16,
    },
    "zaya": {"num_experts_per_tok": 1},
}
_INDEXER = {"n_heads": 32, "kv_heads": 1, "head_dim": 16, "budget": 8, "compress_ratio": 2}
_EXCEPTIONS["qwen4_exp_text"] = {f"indexer_{name}": size for name, size in _INDEXER.items()}


def _shrunk(config: PreTrainedConfig) -> dict:
    fields = {name: value for name, value in config.to_dict().items() if name[0] != "_"}
    depth = next((fields[name] for name in _DEPTHS if fields.get(name)), None)
    for name, value in list(fields.items()):
        if isinstance(
            inner := getattr(config, name, None) if name in config.sub_configs else 0,
            PreTrainedConfig,
        ):
            fields[name] = _shrunk(inner)
        elif name in _SMALLER and (value is not None or name == "head_dim" or "heads" in name):
            fields[name] = _SMALLER[name]
        elif isinstance(value, list) and len(value) == depth:  # one for each layer
            kinds = list({str(kind): kind for kind in value}.values())
            fields[name] = value[:LAYERS] if len(kinds) > LAYERS else (kinds * LAYERS)[:LAYERS]
    if "qk_rope_head_dim" in fields:
        fields.pop("head_dim", None), fields.pop("qk_head_dim", None)
    fields.pop("per_layer_config", None)  # the config derives it again
    fields |= _EXCEPTIONS.get(config.model_type, {})
    return fields | ({"is_decoder": True} if "is_decoder" in fields else {})


def build(kind: str, **changes):
    fields = _shrunk(AutoConfig.for_model(kind)) | changes
    fields.pop("model_type", None)
    config = AutoConfig.for_model(kind, **fields)
    with torch.device("meta"):
        size = AutoModelForCausalLM.from_config(copy.deepcopy(config)).num_parameters()
    if size > MOST_PARAMETERS:
        raise ValueError(f"it still has {size:,} parameters")
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.dim() == 1:
                parameter.add_(0.1 * torch.randn_like(parameter))
    return model
