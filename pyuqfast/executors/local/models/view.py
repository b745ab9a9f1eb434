"""A private view of the user's model: the same weights and hooks, in modules that we may alter."""

from typing import Any, TypeVar

from torch import nn
from transformers import PreTrainedConfig

_T = TypeVar("_T")


def _clone(original: _T) -> _T:
    # `copy.copy` would run pickling hooks, which some modules refuse.
    clone = object.__new__(type(original))
    vars(clone).update(vars(original))
    return clone


class _Layers(nn.ModuleList):
    """Models slice all their layers in every pass, which would build a new list each time."""

    def __getitem__(self, index: Any) -> Any:
        is_all = isinstance(index, slice) and index.indices(len(self)) == (0, len(self), 1)
        return self if is_all else super().__getitem__(index)


def view_of(model: nn.Module, **config_fields: Any) -> Any:
    """Return a view in evaluation mode, whose configs have `config_fields` set.

    A view takes a millisecond or two to make. Each call makes its own, so it sees the model as it
    is then, and shares no state with other threads.
    """
    config_fields |= {"output_hidden_states": False, "_output_attentions": False}
    clones: dict[int, Any] = {}

    def clone_config(config: PreTrainedConfig) -> PreTrainedConfig:
        if id(config) not in clones:
            fields = vars(clones.setdefault(id(config), _clone(config)))
            for name in config.sub_configs:
                if isinstance(fields.get(name), PreTrainedConfig):
                    fields[name] = clone_config(fields[name])
            fields.update(config_fields)
        return clones[id(config)]

    def clone_module(module: nn.Module) -> nn.Module:
        if id(module) not in clones:
            fields = vars(clones.setdefault(id(module), _clone(module)))
            fields["training"] = False
            if type(module) is nn.ModuleList:
                clones[id(module)].__class__ = _Layers
            fields.pop("_compiled_call_impl", None)  # bound to the original
            # Length-dependent RoPE replaces its buffers as it runs.
            fields["_buffers"] = dict(fields["_buffers"])
            fields["_modules"] = {
                name: None if child is None else clone_module(child)
                for name, child in fields["_modules"].items()
            }
            fields.update(fields["_modules"])  # found without nn.Module's slow __getattr__
            if isinstance(fields.get("config"), PreTrainedConfig):
                fields["config"] = clone_config(fields["config"])
        return clones[id(module)]

    return clone_module(model)


def is_hooked(module: nn.Module) -> bool:
    """torch has no public way to ask."""
    own = module._forward_hooks or module._forward_pre_hooks  # noqa: SLF001
    shared = nn.modules.module
    return bool(own or shared._global_forward_hooks or shared._global_forward_pre_hooks)  # noqa: SLF001
