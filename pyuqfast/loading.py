"""Loads a model and its tokenizer by name, with one-sentence errors."""

import os
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from pyuqfast import _checks
from pyuqfast._build_info import build_info

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def load(
    name: str | os.PathLike[str],
    device: str | torch.device | None,
    dtype: str | torch.dtype | None,
    revision: str | None,
) -> tuple[Any, Any]:
    name = os.fspath(name)
    device = _device(device)
    if dtype is None:
        dtype = _fastest_dtype(device)
    elif dtype not in _DTYPES.values():
        _checks.one_of("dtype", dtype, _DTYPES)
    options: dict[str, Any] = {"revision": revision, "trust_remote_code": False}
    try:
        config = AutoConfig.from_pretrained(name, **options)
    except (OSError, ValueError) as error:
        raise ValueError(
            f"Could not find the model {name!r}: give a folder that holds one, or its name on the "
            f"Hugging Face Hub ({_first_sentence(error)})."
        ) from error
    if config.is_encoder_decoder:
        raise ValueError(
            f"{name} is an encoder-decoder model, and pyuqfast needs a decoder-only one."
        )
    if any(kind.endswith("ForMaskedLM") for kind in config.architectures or ()):
        raise ValueError(f"{name} is an encoder model, and pyuqfast needs a decoder-only one.")
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, **options)
        model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=dtype, **options)
    except (OSError, ValueError) as error:
        raise ValueError(f"Could not load the model {name!r}: {_first_sentence(error)}.") from error
    return model.to(device), tokenizer


def load_tokenizer(name: str | os.PathLike[str]) -> Any:
    try:
        return AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise ValueError(
            f"Could not load the tokenizer {os.fspath(name)!r}: give the name or the folder of the "
            f"model's own as `tokenizer` ({_first_sentence(error)})."
        ) from error


def eos_ids_beside(tokenizer: Any) -> frozenset[int]:
    """Those in the generation config that came with it, if one did."""
    try:
        ids = GenerationConfig.from_pretrained(tokenizer.name_or_path).eos_token_id
    except (OSError, ValueError):
        return frozenset()
    return frozenset([ids] if isinstance(ids, int) else ids or ())


def _first_sentence(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".")


def _device(device: str | torch.device | None) -> torch.device:
    if device is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        torch.empty(0, device=device)
    except (AssertionError, ImportError, RuntimeError) as error:
        reason = _first_sentence(error)
        raise ValueError(f"The device {str(device)!r} is not available: {reason}.") from error
    return torch.device(device)


def _fastest_dtype(device: torch.device) -> torch.dtype:
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.get_device_capability(device)[0] >= 8 else torch.float16
    fast = device.type == "cpu" and build_info()["cpu_bf16_dot"]
    return torch.bfloat16 if fast else torch.float32
