"""Tells models apart: exactly within a process, and by a short digest across processes."""

import hashlib
import zlib
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

_SCALARS = frozenset({bool, int, float, str, type(None)})
_MODULE_FIELDS = frozenset(vars(nn.Module())) - {"_forward_hooks", "_forward_pre_hooks"}
_WORDS = (torch.int64, torch.int32, torch.int16, torch.int8)
_SAMPLES = 64  # of each tensor. Training moves them all, and hashing all would take seconds.


@dataclass(frozen=True)
class Fingerprint:
    """Covers the weights' contents, and settings such as the active adapter and the hooks.

    Version counters are not enough: writes through ``.data``, as PEFT's merge makes, bypass them.
    So every weight is read, which takes about as long as decoding one token.
    """

    settings: list[Any]
    checksum: int

    @classmethod
    def of(cls, model: nn.Module) -> "Fingerprint":
        settings, tensors = _survey(model)
        plain = [t for t in tensors if type(t) in (Tensor, nn.Parameter) and t.numel()]
        sums = [_bit_sums(tensor).to(plain[0].device) for tensor in plain if not tensor.is_meta]
        return cls(settings, zlib.crc32(torch.cat(sums).cpu().numpy().data) if sums else 0)


def settings_of(model: nn.Module) -> list[Any]:
    """All of a fingerprint but the weights' contents: what a CUDA graph depends on."""
    return _survey(model)[0]


def _survey(model: nn.Module) -> tuple[list[Any], list[Tensor]]:
    settings: list[Any] = []
    tensors: dict[int, Tensor] = {}
    configs: dict[int, PreTrainedConfig] = {}
    for module in model.modules():
        settings.append(type(module))
        for name in vars(module).keys() - _MODULE_FIELDS:
            value = vars(module)[name]
            if isinstance(value, PreTrainedConfig):
                configs[id(value)] = value
            settings.append(_snapshot(value))
        for tensor in (*module._parameters.values(), *module._buffers.values()):  # noqa: SLF001
            if tensor is not None:
                tensors[id(tensor)] = tensor
    settings += [_snapshot(vars(config)) for config in configs.values()]
    for tensor in tensors.values():
        version = 0 if tensor.is_inference() else tensor._version  # noqa: SLF001
        settings.append((id(tensor), version, tensor.dtype, tensor.device, _address(tensor)))
    return settings, list(tensors.values())


def _address(tensor: Tensor) -> object:
    plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return plain and (tensor.data_ptr(), tensor.shape, tensor.stride())


def _snapshot(value: Any, depth: int = 3) -> Any:
    if type(value) in _SCALARS:
        return value
    if depth and isinstance(value, dict):
        return [(key, _snapshot(item, depth - 1)) for key, item in value.items()]
    if depth and isinstance(value, (list, tuple, set)):
        return [_snapshot(item, depth - 1) for item in value]
    return id(value)


def _bit_sums(tensor: Tensor) -> Tensor:
    """Exact, so the smallest change shows. By rows and by columns, so a new order does too."""
    rows = tensor.detach().reshape(-1, tensor.shape[-1] if tensor.dim() else 1).contiguous()
    size = tensor.element_size()
    start_and_length = rows.storage_offset() * size | rows.shape[1] * size
    word = next(word for word in _WORDS if start_and_length % word.itemsize == 0)
    words = rows.view(word)
    return torch.cat((words.sum(1), words.sum(0)))


def digest(model: nn.Module) -> str:
    """Of a sample of the weights, and of the adapters or dropout mask in use. Policies store it."""
    weights = [w for w in model.parameters() if type(w) is nn.Parameter and not w.is_meta]
    tuned = (vars(m) for m in model.modules() if "_active_adapter" in vars(m))
    adapters = next(((m["_active_adapter"], m.get("_disable_adapters")) for m in tuned), None)
    variant = str((adapters, vars(model).get("dropout_seed")))
    flat = (weight.detach().reshape(-1) for weight in weights)
    parts = [w[:: w.numel() // _SAMPLES + 1].to(weights[0].device, torch.float32) for w in flat]
    sample = torch.cat(parts).cpu().numpy().tobytes() if parts else b""
    return hashlib.sha256(sample + variant.encode()).hexdigest()[:16]
