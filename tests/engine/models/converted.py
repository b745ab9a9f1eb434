"""Tiny models of every family, and the GGUF files that llama.cpp's own converter made of them.

    python -m tests.engine.models.converted FOLDER

renews the files. FOLDER is one that `.ci/llama_cpp build` has filled. Q8_0 holds these weights
exactly, so a file must give the numbers of its model.
"""

import json
import re
import sys
import tarfile
import tempfile
import zlib
from pathlib import Path

import numpy as np
import torch

from tests.engine.local.test_decoder import FAMILIES, MIXTURES, ON_A_CPU, YARN
from tests.hybrids import CPU_HYBRIDS, HYBRIDS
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
    "lfm2_moe": {"routed_scaling_factor": 1.0},
    "gemma4": {"vocab_size": 326, "vocab_size_per_layer_input": 326}
    | {"hidden_size_per_layer_input": 32},
    "gemma4_moe": {"vocab_size": 326},
    "gpt_oss": {"intermediate_size": 32},
    "ministral3": {},
    "nemotron_h": {},
    "nemotron_h_moe": {},
}


def model_of(name, **changes):
    """Its weights depend on their names alone."""
    base, own = (FAMILIES | MIXTURES | ON_A_CPU | HYBRIDS | CPU_HYBRIDS)[name]
    sizes = {"vocab_size": 408, "max_position_embeddings": 2048}
    model = tiny(base, "eager", **own | sizes | CHANGES[name] | changes)
    for label, weight in model.named_parameters():
        rng = np.random.RandomState(zlib.crc32(label.encode()))
        levels = rng.choice([-127, -40, 40, 127], weight.shape)
        is_transposed = name == "gpt_oss" and label.endswith(("up_proj", "down_proj"))
        firsts = (levels.swapaxes(-1, -2) if is_transposed else levels)[..., ::32]
        firsts[:] = 127 * rng.choice([-1, 1], firsts.shape)  # so each block's scale is a power of 2
        weight.data = torch.from_numpy(levels).float() / 512
        weight.data += ("norm" in label and "weight" in label) - 3 * ("A_log" in label)
    for label, buffer in model.named_buffers():
        if label.endswith(("layer_scalar", "expert_bias", "correction_bias")):
            steps = np.random.RandomState(zlib.crc32(label.encode())).randint(-8, 8, buffer.shape)
            buffer.copy_(torch.from_numpy(steps) / 32 + label.endswith("scalar"))
    return model


def as_published(config):
    """The converter reads a config as its makers wrote it, and transformers saves it otherwise."""
    if config["model_type"] == "granitemoehybrid":
        kinds = {"linear_attention": "mamba", "full_attention": "attention"}
        config["layer_types"] = [kinds.get(kind, kind) for kind in config["layer_types"]]
        if not config["num_local_experts"]:
            config.pop("num_experts_per_tok")
    if config["model_type"] == "nemotron_h":
        marks = {"linear_attention": "M", "moe": "E", "full_attention": "*", "mlp": "-"}
        pattern = "".join(marks[kind] for kind in config.pop("layers_block_type"))
        config |= {"hybrid_override_pattern": pattern, "num_hidden_layers": len(pattern)}
        if "E" not in pattern:
            config = {
                key: x
                for key, x in config.items()
                if not re.search("expert|moe_|(n|topk)_group$", key)
            }
    return config


def convert(model, source, file_type, set_vocab=None):
    """Save the model in the folder `source`, and return its GGUF file. It needs `use_converter`."""
    import conversion
    import gguf

    model.save_pretrained(source)
    config = as_published(json.loads((source / "config.json").read_text()))
    (source / "config.json").write_text(json.dumps(config))
    kind = conversion.get_model_class(config["architectures"][0])
    kind = getattr(kind, "Ministral3Model", kind)
    # It knows only published tokenizers.
    own = {"set_vocab": set_vocab or kind._set_vocab_gpt2, "get_vocab_base_pre": lambda *_: "gpt-2"}
    own |= {"model_arch": kind.model_arch, "no_mtp": True}
    # It would read Nemotron-H's config through transformers, which gives every one experts.
    given = config if config["model_type"] == "nemotron_h" else None
    file = source.with_name(f"{source.name}.gguf")
    type(kind.__name__, (kind,), own)(
        source, gguf.LlamaFileType[file_type], file, hparams=given
    ).write()
    return file


def use_converter(folder):
    source = Path(folder, "source")
    own = source, source / "vendor/llama.cpp", source / "vendor/llama.cpp/gguf-py"
    sys.path[:0] = map(str, own)


if __name__ == "__main__":
    use_converter(sys.argv[1])
    with tempfile.TemporaryDirectory() as scratch, tarfile.open(ARCHIVE, "w:xz") as archive:
        for family in CHANGES:
            tiny_tokenizer(chat=CHAT).save_pretrained(folder := Path(scratch, family))
            archive.add(convert(model_of(family), folder, "MOSTLY_Q8_0"), f"{family}.gguf")
