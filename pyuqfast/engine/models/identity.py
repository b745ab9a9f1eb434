"""Digests that identify a model, and are the same on every machine and device."""

import contextlib
import functools
import hashlib
import json
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import xxhash
from torch import Tensor, nn

from pyuqfast.engine.models import bnb
from pyuqfast.engine.models.stored import ORIGIN

_CHUNK = 1 << 20  # numbers that are converted and hashed at a time
_SAMPLES = 64
# Settings of a config that do not change the model's numbers.
_IDLE_SETTINGS = {"architectures", "auto_map", "dtype", "transformers_version", "use_cache"}
_IDLE_SETTINGS |= {"id2label", "label2id", "pad_token_id", "quantization_config", "return_dict"}
_IDLE_SETTINGS |= {"output_attentions", "output_hidden_states"}
_OF_ADAPTERS = "_active_adapter", "_disable_adapters", "scaling", "merged_adapters"


def digests(model: nn.Module, config: Any) -> list[str]:
    """Digest every weight, the adapters and their scales, any dropout mask, and the config.

    The first is the model's digest. Any others are those that version 0.3 gave it.
    """
    hashed = functools.cache(hash_of)  # a tensor is its own key
    with ThreadPoolExecutor(torch.get_num_threads()) as threads:
        weights, as_saved = (
            [*threads.map(hashed, _tensors(model, parts))]
            for parts in (bnb.lasting_parts, bnb.saved_parts)
        )
    tuned = (vars(module) for module in model.modules() if "_active_adapter" in vars(module))
    adapters = [[fields.get(name) for name in _OF_ADAPTERS] for fields in tuned]

    def of(tensors: list[str], settings: dict[str, Any]) -> str:
        parts = tensors, adapters, vars(model).get("dropout_seed"), settings
        return xxhash.xxh3_128_hexdigest(json.dumps(parts, sort_keys=True, default=str).encode())

    settings = _changed_settings(config)
    rope = settings.get("rope_parameters") or {}
    repeated = {name: rope[name] for name in rope.keys() & {"partial_rotary_factor"}}  # until 5.27
    former = (of(as_saved, x) for x in (settings, settings | repeated))
    return [*dict.fromkeys([of(weights, _independent(settings, config)), *former])]


def tensors_of(model: nn.Module) -> list[Tensor]:
    """Return the tensors that the model's digest covers, in its order."""
    return list(_tensors(model, bnb.lasting_parts))


def _tensors(model: nn.Module, parts_of: Callable[[Any], list[Tensor] | None]) -> Iterator[Tensor]:
    """Yield the tensors of the model's state dict, with tied weights once.

    `state_dict` itself is never called: a layer's code for saving may change the layer.
    """
    if origin := vars(model).get(ORIGIN):
        yield from origin.tensors
        return
    seen: set[int] = set()
    for module in model.modules():
        fields = vars(module)
        own = fields["_parameters"] | fields["_buffers"]
        if (parts := parts_of(module)) is not None:
            yield from parts
            continue
        for name, value in own.items():
            if value is None or id(value) in seen or name in fields["_non_persistent_buffers_set"]:
                continue
            seen.add(id(value))
            if value.is_meta:  # accelerate keeps an offloaded weight with its module's hook
                weights = getattr(fields.get("_hf_hook"), "weights_map", None)
                value = weights[name] if weights else value
            if hasattr(value, "__tensor_flatten__"):  # a quantised tensor that wraps several
                yield from (getattr(value, part) for part in value.__tensor_flatten__()[0])
            elif not value.is_meta:
                yield value


def hash_of(tensor: Tensor) -> str:
    """16-bit numbers count as float32, so a checkpoint is the same in any dtype that holds it."""
    state = xxhash.xxh3_128()
    flat = tensor.detach().as_subclass(Tensor).reshape(-1)
    for chunk in flat.split(_CHUNK):
        chunk = chunk.cpu()
        chunk = chunk.float() if chunk.is_floating_point() and chunk.itemsize == 2 else chunk
        state.update(chunk.contiguous().view(torch.uint8).numpy().data)
    return state.hexdigest()


def _changed_settings(config: Any) -> dict[str, Any]:
    """Defaults are left out, so a setting that a later transformers adds changes no digest."""
    settings = {n: x for n, x in config.to_dict().items() if x != getattr(type(config), n, None)}
    return {n: settings[n] for n in settings.keys() - _IDLE_SETTINGS if not n.startswith("_")}


def _independent(settings: dict[str, Any], config: Any) -> dict[str, Any]:
    """Leave out what follows from the rest, since each release of transformers spells out others.

    That is a setting which the rotation's parameters repeat, or which the config's class does not
    declare and works out for itself.
    """
    kind = type(config)
    rope = settings.get("rope_parameters") or {}
    declared = {name: x for name, x in config.to_dict().items() if hasattr(kind, name)}
    derived: dict[str, Any] = {}
    if settings.keys() - declared.keys():
        with contextlib.suppress(Exception):  # a checkpoint's own class may need more
            derived = kind.from_dict(declared).to_dict()
    known = {name: derived[name] for name in derived.keys() - declared.keys()}
    known |= {name: rope[name] for name in rope.keys() - declared.keys()}
    return {name: x for name, x in settings.items() if name not in known or known[name] != x}


def sample_digest(model: nn.Module) -> str:
    """Digest 64 numbers of each plain weight. Versions 0.1 and 0.2 knew a model by this."""
    weights = [w for w in model.parameters() if type(w) is nn.Parameter and not w.is_meta]
    if origin := vars(model).get(ORIGIN):
        # A checkpoint's own tensors include buffers, and a quantised file has no parameters.
        weights = [w for w in origin.tensors if type(w) is nn.Parameter] or origin.tensors
    tuned = (vars(m) for m in model.modules() if "_active_adapter" in vars(m))
    adapters = next(((m["_active_adapter"], m.get("_disable_adapters")) for m in tuned), None)
    variant = str((adapters, vars(model).get("dropout_seed")))
    flat = (weight.detach().reshape(-1) for weight in weights)
    parts = [w[:: w.numel() // _SAMPLES + 1].to(weights[0].device, torch.float32) for w in flat]
    sample = torch.cat(parts).cpu().numpy().tobytes() if parts else b""
    return hashlib.sha256(sample + variant.encode()).hexdigest()[:16]
