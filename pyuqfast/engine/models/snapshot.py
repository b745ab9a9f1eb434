"""Notices changes to a model between calls, without reading its weights."""

import itertools
import operator
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from pyuqfast.engine.models.view import HOOKS

# torch's other hooks, for gradients and for saving, do not change a forward pass.
_IDLE_FIELDS = vars(nn.Module()).keys() - {"_parameters", "_buffers", "_modules", *HOOKS}
_DEPTH = 3  # of the lists and dicts within a module or a config
_VERSION, _SHAPE, _DTYPE = map(operator.attrgetter, ["_version", "shape", "dtype"])


class Snapshot:
    """A model's modules, code, settings and hooks, and where its tensors lie.

    It keeps a live view of every container, and the objects that those held. So a check is one loop
    that runs in C, and takes about half a millisecond.
    """

    def __init__(self, model: nn.Module) -> None:
        self._modules = [*model.modules()]
        shared = vars(nn.modules.module)
        self._kinds: list[Any] = [*{*map(type, self._modules)}]
        self._containers: list[Collection[Any]] = [shared[f"_global{x}"].values() for x in HOOKS]
        seen: set[int] = set()
        for module in self._modules:
            self._containers.append(vars(module).values())
            for name in vars(module).keys() - _IDLE_FIELDS:
                self._watch(vars(module)[name], _DEPTH, seen)
        self.tensors: list[Tensor] = [
            tensor
            for tensor in (*model.parameters(), *model.buffers())
            if type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
        ]
        self._versioned = [
            x for x in (*model.parameters(), *model.buffers()) if not x.is_inference()
        ]
        self._objects = list(self._current_objects())
        self._layout = self._current_layout()

    def _watch(self, value: Any, depth: int, seen: set[int]) -> None:
        if isinstance(value, PreTrainedConfig):
            value = vars(value)
            depth = _DEPTH
        if depth and isinstance(value, (dict, list, set)) and id(value) not in seen:
            seen.add(id(value))
            items = value.values() if isinstance(value, dict) else value
            self._containers.append(items)
            for item in items:
                self._watch(item, depth - 1, seen)

    def _current_objects(self) -> Iterator[Any]:
        code = [kind.forward for kind in self._kinds]
        return itertools.chain(map(type, self._modules), code, *self._containers)

    def _current_layout(self) -> list[list[Any]]:
        readers = Tensor.data_ptr, Tensor.stride, _SHAPE, _DTYPE
        return [[*map(read, self.tensors)] for read in readers]

    def is_current(self) -> bool:
        objects = [*self._current_objects()]
        same = len(objects) == len(self._objects) and all(map(operator.is_, objects, self._objects))
        return same and self._current_layout() == self._layout

    def writes(self) -> int:
        """Rises with every write to a tensor, except one through ``.data``."""
        return sum(map(_VERSION, self._versioned))
