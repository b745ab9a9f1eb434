"""Gives our decoder the config and the tensors of a transformers model, if those say all of it."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from pyuqfast.engine.kernels.spec import Spec, Stored
from pyuqfast.engine.models.decoder.building import Embeddings, build_spec
from pyuqfast.engine.models.decoder.families import FAMILIES
from pyuqfast.engine.models.info import ModelInfo
from pyuqfast.engine.models.linear import is_plain_weight
from pyuqfast.engine.models.view import is_hooked
from pyuqfast.errors import UnsupportedModelError

_STOCK_CODE = ("torch.", "transformers.", "kernels.", "pyuqfast.")
_EMBEDDINGS = "embed_tokens", "embeddings"
_IDLE = "training", "gradient_checkpointing", "vocab_size", "padding_idx"


def trunk_of(model: nn.Module) -> Any:
    """The stack of layers of a known family, or None."""
    stacks = (module for module in model.modules() if hasattr(module, "layers"))
    return next((m for m in stacks if _is_known(m)), None)


def _is_known(trunk: Any) -> bool:
    is_stock = type(trunk).__module__.startswith("transformers.models.")
    return is_stock and getattr(getattr(trunk, "config", None), "model_type", None) in FAMILIES


def is_cpu_only(model: ModelInfo) -> bool:
    trunk = trunk_of(model.module)
    return trunk is not None and FAMILIES[trunk.config.model_type].is_cpu_only


def read_spec(model: ModelInfo) -> Spec:
    """Describe a model for our decoder, or raise UnsupportedModelError with the reason."""
    if (trunk := trunk_of(model.module)) is None:
        raise UnsupportedModelError("our decoder does not cover its family")
    embedding = trunk.get_input_embeddings()
    _check_code(model.module, embedding)
    if not model.watch.is_ours:
        _check_modules(trunk)
    embeddings = Embeddings(embedding, getattr(trunk, "embed_tokens_per_layer", None))
    named = dict(_tensors(trunk, model))
    return build_spec(trunk.config, named, embeddings, caps_attention=model.caps_attention)


def _tensors(trunk: Any, model: ModelInfo) -> Iterator[tuple[str, torch.Tensor | Stored]]:
    where = model.device, model.dtype
    for path, module in _modules(trunk).items():
        fields = vars(module)
        prefix = f"{path}." if path else ""
        for name, weight in fields["_parameters"].items():
            if weight is None:
                continue
            # A router works in float32 on a CPU, and Nemotron-H keeps its weight so.
            is_routers = type(module).__name__.endswith("Router") and weight.is_cpu
            own = weight.device, model.dtype if is_routers else weight.dtype
            if not is_plain_weight(weight) or own != where:
                raise UnsupportedModelError(
                    "its weights are of mixed types or devices, or in a format that we lack"
                )
            yield prefix + name, weight
        yield from (
            (prefix + name, x.to(where[0])) for name, x in module.named_buffers(recurse=False)
        )
        yield from ((prefix + name, x) for name, x in fields.items() if isinstance(x, Stored))


def _modules(trunk: nn.Module) -> dict[str, nn.Module]:
    """Our decoder calls the embeddings, so those may be anything."""
    named = trunk.named_modules(remove_duplicate=False)
    return {name: module for name, module in named if not name.startswith(_EMBEDDINGS)}


def _check_code(model: nn.Module, embedding: nn.Module) -> None:
    """Our decoder would skip whatever was added anywhere but to the embedding."""
    modules = set(model.modules()) - set(embedding.modules())
    if any(map(is_hooked, modules)):
        raise UnsupportedModelError("a hook watches the values inside it")
    for kind in {type(module) for module in modules}:
        if not _is_stock(kind.forward):
            raise UnsupportedModelError(f"{kind.__name__} runs code that is not transformers' own")
    if any("forward" in vars(module) for module in modules):
        raise UnsupportedModelError("the code of one of its layers has been replaced")


def _is_stock(function: Any) -> bool:
    home = getattr(function, "__globals__", {}).get("__name__", "")
    inner = getattr(function, "__wrapped__", None)
    return home.startswith(_STOCK_CODE) and (inner is None or _is_stock(inner))


def _check_modules(trunk: Any) -> None:
    """The spec follows the config, so each module must be as that config builds it."""
    with torch.device("meta"):
        built = _modules(type(trunk)(copy.deepcopy(trunk.config)))
    found = _modules(trunk)
    for name in [*built, *found]:
        expected = built.get(name)
        module = found.get(name)
        if type(module) is not type(expected):
            kinds = (type(x).__name__ if x is not None else "nothing" for x in (module, expected))
            raise UnsupportedModelError(f"its {name} is {', and its config says '.join(kinds)}")
        for field, value in vars(expected).items():
            is_setting = isinstance(value, (int, float, tuple, type(None))) and field not in _IDLE
            if is_setting and not field.startswith("_") and vars(module).get(field, value) != value:
                raise UnsupportedModelError(f"its {name}.{field} is not what its config says")
