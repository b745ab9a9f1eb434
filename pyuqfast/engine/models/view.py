"""A private view of the user's model: the same weights and hooks, in modules that we may alter."""

from typing import Any, TypeVar

import torch
from torch import nn
from transformers import PreTrainedConfig

from pyuqfast.engine.models import bnb

_T = TypeVar("_T")

OURS = "pyuqfast_loaded_it"  # a model's attribute
SOURCE = "pyuqfast_source"  # Another: the name and the options of a checkpoint that sees.
HOOKS = "_forward_hooks", "_forward_pre_hooks"
# A model keeps these after one call with `output_hidden_states`. They act only in such a call.
_IDLE_HOOKS = "transformers.utils.output_capturing"


def _clone(original: _T) -> _T:
    # `copy.copy` would run pickling hooks, which some modules refuse.
    clone = object.__new__(type(original))
    vars(clone).update(vars(original))
    return clone


def view_of(model: nn.Module, **config_fields: Any) -> Any:
    """Return a view in evaluation mode, whose configs have `config_fields` set."""
    config_fields |= {"output_hidden_states": False, "_output_attentions": False}
    clones: dict[int, Any] = {}
    # A user's weights stay as they are, and so does the precision of float32.
    may_repack = vars(model).get(OURS, False) and model.dtype == torch.bfloat16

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
            if bnb.REPACKS in fields and not may_repack:
                fields[bnb.REPACKS] = False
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
    own = vars(module)
    shared = vars(nn.modules.module)
    tables = [own[name] for name in HOOKS] + [shared[f"_global{name}"] for name in HOOKS]
    homes = {getattr(hook, "__module__", None) for table in tables for hook in table.values()}
    return bool(homes - {_IDLE_HOOKS})
