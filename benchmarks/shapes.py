"""The shapes of real models, for benchmarks that can download nothing."""

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

_FIELDS = ["vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"]
_FIELDS += ["num_attention_heads", "num_key_value_heads"]
SHAPES = {
    "random-135M": (49152, 576, 1536, 30, 9, 3),  # SmolLM2
    "random-1.7B": (49152, 2048, 8192, 24, 32, 32),  # SmolLM2
    "random-8B": (128256, 4096, 14336, 32, 32, 8),  # Llama 3
}


def random_model(name: str, device: torch.device, dtype: torch.dtype):
    sizes = dict(zip(_FIELDS, SHAPES[name], strict=True))
    torch.manual_seed(0)
    with device:
        config = LlamaConfig(**sizes, max_position_embeddings=8192)
        return AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
