"""What a probe reads: the hidden rows between layers, taken during the passes that run anyway.

A token's values go to the KV pool like one more layer, so a path's are there once it is forwarded.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from pyuqfast.engine.kernels.transfer import to_device
from pyuqfast.engine.models.pool import TAPPED, KVPool


def layers_of(model: Any) -> nn.ModuleList:
    depth = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    trunk = model.get_decoder() if hasattr(model, "get_decoder") else model
    for module in *trunk.modules(), *model.modules():
        if isinstance(module, nn.ModuleList) and len(module) == depth and depth > 1:
            return module
    raise ValueError(
        f"A probe needs a stack of two layers or more, and {type(model).__name__} shows none."
    )


class Taps:
    """A token's values are its rows after so many `layers`, side by side, times `weights`."""

    def __init__(self, layers: Sequence[int], weights: NDArray[np.float32] | None = None) -> None:
        self.layers = layers
        self._weights = weights
        self._on_devices: dict[torch.device, Tensor] = {}  # a CUDA graph holds their addresses

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_on_devices": {}}

    def weights_on(self, device: torch.device) -> Tensor | None:
        if self._weights is not None and device not in self._on_devices:
            self._on_devices[device] = to_device(self._weights, device, np.float32)
        return self._on_devices.get(device)

    def values(self, rows: list[Tensor], device: torch.device) -> Tensor:
        """Join the tapped layers' `rows`, each [tokens, hidden size], and apply any weights."""
        values = torch.cat([some.to(device) for some in rows], -1)
        weights = self.weights_on(device)
        return values if weights is None else values.float() @ weights

    def store(self, rows: list[Tensor], pool: KVPool, slots: Tensor) -> None:
        values = self.values(rows, slots.device)
        pool.layer(TAPPED, 1, values.shape[1], values)[0, 0].index_copy_(0, slots.flatten(), values)


class Recorder:
    """Keeps what enters the `tapped` layers of one view of the model."""

    def __init__(self, tapped: Sequence[int], view: Any) -> None:
        self._tapped = tapped
        self._rows: dict[int, Tensor] = {}
        for number in tapped:
            layer = layers_of(view)[number]
            vars(layer)["forward"] = functools.partial(self._watch, number, layer.forward)

    def _watch(
        self, number: int, forward: Callable[..., Any], *arguments: Any, **options: Any
    ) -> Any:
        rows = arguments[0] if arguments else options["hidden_states"]
        if rows.dim() != 3:
            raise ValueError(
                "A probe needs one hidden row for each token, and this model has several."
            )
        self._rows[number] = rows.flatten(0, 1).clone()  # some layers add to their input in place
        return forward(*arguments, **options)

    def take(self) -> list[Tensor]:
        """Hand over the tapped rows of the last pass."""
        return [self._rows.pop(number) for number in self._tapped]
