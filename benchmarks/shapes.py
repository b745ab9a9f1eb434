"""The shapes of real models, for benchmarks that can download nothing."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

_FIELDS = ["model_type", "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"]
_FIELDS += ["num_attention_heads", "num_key_value_heads"]
SHAPES = {
    "random-135M": ("llama", 49152, 576, 1536, 30, 9, 3),  # SmolLM2
    "random-1.7B": ("llama", 49152, 2048, 8192, 24, 32, 32),  # SmolLM2
    "random-8B": ("llama", 128256, 4096, 14336, 32, 32, 8),  # Llama 3
    "random-hybrid": ("qwen3_5_text", 248320, 1024, 3584, 24, 8, 2),  # Qwen3.5-0.8B
}
_MORE = {"random-hybrid": {"linear_num_value_heads": 16, "tie_word_embeddings": True}}


def random_model(name: str, device: torch.device, dtype: torch.dtype):
    fields = dict(zip(_FIELDS, SHAPES[name], strict=True)) | _MORE.get(name, {})
    torch.manual_seed(0)
    with device:
        config = AutoConfig.for_model(**fields, max_position_embeddings=8192)
        return AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
