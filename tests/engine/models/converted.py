"""Tiny models of every family, and the GGUF files that llama.cpp's own converter made of them.

    python -m tests.engine.models.converted FOLDER

renews the files. FOLDER is one that `.ci/llama_cpp build` has filled. Q8_0 holds these weights
exactly, so a file must give the numbers of its model.
"""

import json
import sys
import tarfile
import tempfile
import zlib
from pathlib import Path

import numpy as np
import torch

from tests.engine.local.test_decoder import FAMILIES, MIXTURES, YARN
from tests.hybrids import HYBRIDS
from tests.models import CHAT, tiny, tiny_tokenizer

ARCHIVE = Path(__file__).parents[2] / "data" / "gguf.tar.xz"
LLAMA_3 = {"rope_type": "llama3", "rope_theta": 100.0, "factor": 8.0, "low_freq_factor": 1.0}
LLAMA_3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 64}
# A file has no place for some settings, so those are as llama.cpp takes them to be.
CHANGES = {
    "llama": {"rope_parameters": LLAMA_3},
    "qwen2": {"use_sliding_window": False, "layer_types": None, "tie_word_embeddings": True},
    "qwen3": {"rope_parameters": YARN | {"original_max_position_embeddings": 512}},
    "smollm3": {"num_hidden_layers": 4, "no_rope_layers": None},
    "gemma": {"head_dim": 8},
    "gemma2": {"query_pre_attn_scalar": 8, "head_dim": 8},
    "gemma3": {
        "query_pre_attn_scalar": 8,
        "head_dim": 8,
        "num_hidden_layers": 6,
        "vocab_size": 326,  # the converter drops the rows that have no token
        "layer_types": None,
    },
    "phi3": {},
    "granite": {},
    "mixtral": {"sliding_window": None},
    "qwen2_moe": {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 32},
    "qwen3_moe": {"moe_intermediate_size": 32, "norm_topk_prob": True},
    "granitemoe": {"intermediate_size": 32},
    "granitemoeshared": {"intermediate_size": 32, "shared_intermediate_size": 32},
    "qwen3_5": {},
    "qwen3_5_moe": {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 32},
    "qwen3_next": {"moe_intermediate_size": 32, "norm_topk_prob": True, "mlp_only_layers": []},
    "granite_4": {"intermediate_size": 32},
    "granite_4_dense": {"position_embedding_type": None, "time_step_limit": (0.0, float("inf"))},
    "lfm2": {"conv_bias": False},
}


def model_of(name, **changes):
    """Its weights depend on their names alone."""
    base, own = (FAMILIES | MIXTURES | HYBRIDS)[name]
    sizes = {"vocab_size": 408, "max_position_embeddings": 2048}
    model = tiny(base, "eager", **own | sizes | CHANGES[name] | changes)
    for label, weight in model.named_parameters():
        rng = np.random.RandomState(zlib.crc32(label.encode()))
        levels = rng.choice([-127, -40, 40, 127], weight.shape)
        levels[..., ::32] = 127  # so that each block's scale is a power of two
        levels[..., ::32] *= rng.choice([-1, 1], levels[..., ::32].shape)
        weight.data = torch.from_numpy(levels).float() / 512
        weight.data += ("norm" in label and "weight" in label) - 3 * ("A_log" in label)
    return model


def convert(name, folder):
    import conversion
    import gguf

    model_of(name).save_pretrained(source := folder / name)
    tiny_tokenizer(chat=CHAT).save_pretrained(source)
    config = json.loads((source / "config.json").read_text())
    if name.startswith("granite_4"):  # as published checkpoints name them
        config["layer_types"] = ["mamba", "attention", "mamba"]
    if name == "granite_4_dense":
        config.pop("num_experts_per_tok")
    (source / "config.json").write_text(json.dumps(config))
    kind = conversion.get_model_class(config["architectures"][0])
    # It knows only published tokenizers.
    own = {"set_vocab": kind._set_vocab_gpt2, "get_vocab_base_pre": lambda *_: "gpt-2"}
    own |= {"model_arch": kind.model_arch, "no_mtp": True}
    type(kind.__name__, (kind,), own)(
        source, gguf.LlamaFileType.MOSTLY_Q8_0, file := folder / f"{name}.gguf"
    ).write()
    return file


if __name__ == "__main__":
    source = Path(sys.argv[1], "source")
    sys.path[:0] = map(
        str, [source, source / "vendor/llama.cpp", source / "vendor/llama.cpp/gguf-py"]
    )
    with tempfile.TemporaryDirectory() as scratch, tarfile.open(ARCHIVE, "w:xz") as archive:
        for family in CHANGES:
            archive.add(convert(family, Path(scratch)), f"{family}.gguf")
