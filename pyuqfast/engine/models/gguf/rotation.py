"""The rotary embedding that a GGUF file describes, read as llama.cpp reads it."""

import math
import struct
from typing import Any

import torch

from pyuqfast.engine.models.gguf.file import GgufFile
from pyuqfast.errors import ModelFileError

PAIRS_NEIGHBOURS = "granite", "granitehybrid", "granitemoe", "llama", "mistral3", "smollm3"
_DEFAULT_BASE = 10000.0
# The converter leaves the base out for these, where their checkpoints have the default.
_MAY_LACK_A_BASE = "gemma", "gemma2", "granite", "granitehybrid", "llama", "phi3"


def parameters(file: GgufFile, head_size: int, name: str) -> dict[str, Any] | None:
    """Return transformers' `rope_parameters`."""
    if file.architecture.startswith("nemotron_h"):  # whose attention has no positions
        return None
    base = file.setting("rope.freq_base")
    if base is None and file.architecture not in _MAY_LACK_A_BASE:
        raise ModelFileError(f"{name} lacks the setting {file.architecture}.rope.freq_base.")
    rope: dict[str, Any] = {
        "rope_type": "default",
        "rope_theta": _DEFAULT_BASE if base is None else base,
    }
    turned = file.setting("rope.dimension_count", head_size)
    if not (rope["rope_theta"] > 0 and 0 < turned <= head_size and turned % 2 == 0):
        raise ModelFileError(f"{name} has a base or a width that no rotary embedding can have.")
    if turned != head_size or file.setting("ssm.group_count"):
        rope["partial_rotary_factor"] = turned / head_size

    trained = file.setting("rope.scaling.original_context_length")
    if "rope_factors_long.weight" in file.tensors:
        for length in "long", "short":
            data = file.tensors[f"rope_factors_{length}.weight"].data
            rope[f"{length}_factor"] = [value for (value,) in struct.iter_unpack("<f", data)]
        return rope | {"rope_type": "longrope", "original_max_position_embeddings": trained}

    method = file.setting("rope.scaling.type", "linear")
    factor = file.setting("rope.scaling.factor", file.setting("rope.scale_linear"))
    strength = file.setting("rope.scaling.attn_factor", 1.0)
    if method not in ("none", "linear", "yarn") or (strength != 1 and method != "yarn"):
        raise ModelFileError(f"{name} scales its rotary embedding in a way that we do not know.")
    if rate := file.setting("attention.temperature_scale"):
        length = trained or file.setting("context_length")
        rope |= {"llama_4_scaling_beta": rate, "original_max_position_embeddings": length}
    if method == "none" or not factor:
        return rope
    rope |= {"rope_type": method, "factor": factor}
    if method == "yarn":
        rope["original_max_position_embeddings"] = trained or file.setting("context_length")
        betas = {x: file.setting(f"rope.scaling.yarn_{x}") for x in ("beta_fast", "beta_slow")}
        rope |= {beta: value for beta, value in betas.items() if value}
        damping = file.setting("rope.scaling.yarn_log_multiplier", 0.0)
        if strength != 1 or damping:
            growth = 0.1 * math.log(factor)
            rope["attention_factor"] = strength * (1 + growth) / (1 + damping * growth)
    return rope


def local_parameters(file: GgufFile) -> dict[str, Any]:
    """Return those of Gemma's layers that have a window."""
    base = file.setting("rope.freq_base_swa", _DEFAULT_BASE)
    return {"rope_type": "default", "rope_theta": base}


def set_frequencies(model: Any, file: GgufFile, name: str) -> None:
    """Give the model what its config has no place for."""
    rotary = getattr(model.model, "rotary_emb", None)
    head_size = file.setting("attention.key_length") or model.config.head_dim
    turned = file.setting("rope.dimension_count", head_size)
    if rotary is not None and turned != head_size:
        _turn_only(rotary, turned, model.config, file, name)
    # Llama 3's are for long contexts, and Gemma 4's hold some pairs still.
    factors = file.tensors.get("rope_freqs.weight")
    if factors is None and file.architecture == "gemma4":
        raise ModelFileError(f"{name} lacks the tensor rope_freqs.weight.")
    if factors:
        assert rotary is not None
        own = "full_attention_inv_freq" if file.architecture == "gemma4" else "inv_freq"
        frequencies = getattr(rotary, own)
        divisors = torch.frombuffer(factors.data, dtype=torch.float32)
        frequencies[: len(divisors)] /= divisors.to(frequencies.device)


def _turn_only(rotary: Any, turned: int, config: Any, file: GgufFile, name: str) -> None:
    """Some families always rotate a whole head. A frequency of 0 leaves a pair as it is."""
    if file.architecture.startswith(("phi3", "qwen35", "qwen3next")):
        return
    rope = config.rope_parameters
    if file.architecture not in PAIRS_NEIGHBOURS or rope["rope_type"] not in ("default", "linear"):
        raise ModelFileError(
            f"{name} rotates only part of each head, which its family cannot do here."
        )
    frequencies = rope["rope_theta"] ** -(torch.arange(0, turned, 2) / turned)
    padded = torch.nn.functional.pad(frequencies, (0, (config.head_dim - turned) // 2))
    rotary.inv_freq = (padded / rope.get("factor", 1.0)).to(rotary.inv_freq.device)
