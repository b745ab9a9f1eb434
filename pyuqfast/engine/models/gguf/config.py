"""A transformers config from a GGUF file's metadata, read as llama.cpp reads it."""

from typing import Any

from transformers import AutoConfig

from pyuqfast.engine.models.decoder.families import FAMILIES
from pyuqfast.engine.models.gguf import architectures, rotation
from pyuqfast.engine.models.gguf.file import GgufFile
from pyuqfast.engine.models.gguf.settings import Settings, refuse_unknown_settings
from pyuqfast.errors import ModelFileError

_SAME_NAME = "gemma gemma2 granite granitemoe lfm2 llama nemotron_h phi3 qwen2 qwen3 smollm3"
MODEL_TYPES = {name: name for name in _SAME_NAME.split()} | {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "gpt-oss": "gpt_oss",
    "granitehybrid": "granitemoehybrid",
    "lfm2moe": "lfm2_moe",
    "mistral3": "llama",
    "nemotron_h_moe": "nemotron_h",
    "qwen2moe": "qwen2_moe",
    "qwen35": "qwen3_5_text",
    "qwen35moe": "qwen3_5_moe_text",
    "qwen3moe": "qwen3_moe",
    "qwen3next": "qwen3_next",
    "qwen3vl": "qwen3",  # on text, its rotation is the plain one
    "qwen3vlmoe": "qwen3_moe",
}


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
    refuse_unknown_settings(file, name)
    own = Settings(file, name)
    kind = MODEL_TYPES[file.architecture]
    hidden = own["embedding_length"]
    heads = own["attention.head_count"]
    head_size = own.get("attention.key_length") or hidden // heads
    # Gemma 4's layers differ in these two, and its own part reads them.
    is_uniform = kind != "gemma4_text"
    has_key_heads = is_uniform and own.get("attention.head_count_kv")
    has_width = is_uniform and own.get("feed_forward_length")
    is_named_otherwise = kind == "nemotron_h" and not own.get("attention.layer_norm_rms_epsilon")
    epsilon = "layer_norm_epsilon" if is_named_otherwise else "layer_norm_rms_epsilon"
    fields: dict[str, Any] = {
        "vocab_size": file.tensors["token_embd.weight"].shape[0],
        "hidden_size": hidden,
        "intermediate_size": own["feed_forward_length"] if has_width else None,
        "num_hidden_layers": own.depth,
        "num_attention_heads": heads,
        "num_key_value_heads": own["attention.head_count_kv"] if has_key_heads else heads,
        "head_dim": head_size,
        "max_position_embeddings": own["context_length"],
        FAMILIES[kind].epsilon: own[f"attention.{epsilon}"],
        "rope_parameters": rotation.parameters(file, head_size, name),
        "tie_word_embeddings": "output.weight" not in file.tensors,
        "attention_bias": any(own.layers_with("attn_q.bias")),
        "mlp_bias": any(own.layers_with("ffn_up.bias")),
    }
    for part in architectures.PARTS:
        fields |= part(own, fields)
    if kind == "llama" and own.get("expert_count"):
        kind = "mixtral"
    elif own.get("attention.temperature_scale"):
        kind = "ministral3"
    elif kind == "granitemoe" and own.rows_of("ffn_up_shexp"):
        kind = "granitemoeshared"
    given = {name: x for name, x in fields.items() if x is not None or name == "sliding_window"}
    return AutoConfig.for_model(
        kind, **given, **dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"])
    )
