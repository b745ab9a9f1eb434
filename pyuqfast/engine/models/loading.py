"""Loads a model and its tokenizer by name, with one-sentence errors."""

import contextlib
import os
from collections.abc import Mapping
from typing import Any

import torch

from pyuqfast import _checks
from pyuqfast.engine.device import device_of
from pyuqfast.engine.models import checkpoint
from pyuqfast.engine.models.decoder.adapter import read_spec
from pyuqfast.engine.models.decoder.merging import merge_in_place
from pyuqfast.engine.models.gguf import finding
from pyuqfast.engine.models.info import ModelInfo
from pyuqfast.engine.models.view import OURS
from pyuqfast.errors import UnsupportedModelError, first_sentence

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def load(
    name: str | os.PathLike[str],
    device: str | torch.device | None,
    dtype: str | torch.dtype | None,
    revision: str | None,
    model_kwargs: Mapping[str, Any] | None = None,
    quantize: str | None = None,
    *,
    keeps_16_bits: bool = True,
) -> tuple[Any, Any]:
    """Without `keeps_16_bits`, a checkpoint in float32 is a plain transformers model."""
    _checks.optional("model_kwargs", model_kwargs, Mapping)
    if quantize is not None:
        _checks.one_of("quantize", quantize, ["q8_0"])
    name = os.path.expanduser(name)  # noqa: PTH111 (a Path would rewrite a URL)
    options = {"trust_remote_code": False, **(model_kwargs or {})}
    for ours, value, theirs in [
        ("device", device, "device_map"),
        ("dtype", dtype, "dtype"),
        ("dtype", dtype, "torch_dtype"),
        ("revision", revision, "revision"),
    ]:
        if value is not None and theirs in options:
            raise ValueError(f"`{ours}` and `{theirs}` in model_kwargs set the same: give one.")
    device = checked_device(device)
    if dtype is not None and dtype not in _DTYPES.values():
        _checks.one_of("dtype", dtype, _DTYPES)
    asked_dtype = options.setdefault("dtype", options.pop("torch_dtype", dtype))
    options["dtype"] = asked_dtype or device_of(device).fastest_dtype()
    options.setdefault("revision", revision)
    hub = checkpoint.of_the_hub(options)
    if not finding.is_gguf(name):
        try:
            return checkpoint.load(
                name, device, options, quantize, _as_dtype(asked_dtype), keeps_16_bits=keeps_16_bits
            )
        except ValueError:
            if not finding.is_a_repository_of_gguf(name, hub):
                raise
    if others := checkpoint.other_options(options):
        raise ValueError(
            f"`{min(others)}` in model_kwargs has no effect on a GGUF file: leave it out."
        )
    if quantize:
        raise ValueError(f"`quantize` is for checkpoints, and {name} is a GGUF file.")
    from pyuqfast.engine.models.gguf import loading

    return loading.load(name, device, _as_dtype(asked_dtype), hub)


def adopt(model: torch.nn.Module) -> torch.nn.Module:
    """Mark a model that nobody else can reach. Its weights are never checked, and may be moved."""
    vars(model)[OURS] = True
    if not device_of(next(model.parameters()).device).multiplies_weights_apart:
        with contextlib.suppress(UnsupportedModelError):
            merge_in_place(read_spec(ModelInfo(model)))
    return model


def checked_device(device: str | torch.device | None) -> torch.device:
    if device is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        torch.empty(0, device=device)
    except (AssertionError, ImportError, RuntimeError) as error:
        reason = first_sentence(error)
        raise ValueError(f"The device {str(device)!r} is not available: {reason}.") from error
    return torch.device(device)


def _as_dtype(dtype: Any) -> torch.dtype | None:
    """Return None for the default. A quantised file has no dtype of its own to compute in."""
    if dtype in (None, "auto"):
        return None
    if dtype not in _DTYPES.values():
        _checks.one_of("dtype", dtype, _DTYPES)
    return _DTYPES.get(dtype, dtype)
