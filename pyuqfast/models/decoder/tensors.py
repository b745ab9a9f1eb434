"""A model's tensors by name, as the parts of a spec."""

from collections.abc import Mapping

import torch
from torch import Tensor

from pyuqfast.errors import UnsupportedModelError
from pyuqfast.kernels.quantised import Quantised
from pyuqfast.kernels.spec import Linear, Projection, Weight


class Tensors:
    """Those whose names begin with `prefix`. It notes which are never asked for."""

    def __init__(
        self, named: Mapping[str, Weight], prefix: str = "", unused: set[str] | None = None
    ) -> None:
        self._named, self._prefix = named, prefix
        self.unused = set(named) if unused is None else unused

    def under(self, name: str) -> "Tensors":
        return Tensors(self._named, f"{self._prefix}{name}.", self.unused)

    def find(self, *names: str) -> str | None:
        """The first of these layers that has a weight."""
        return next((x for x in names if self.has(f"{x}.weight")), None)

    def has(self, name: str) -> bool:
        return self._prefix + name in self._named

    def weight(self, name: str) -> Weight:
        if not self.has(name):
            raise UnsupportedModelError(f"it has no tensor {self._prefix}{name}")
        self.unused.discard(self._prefix + name)
        return self._named[self._prefix + name]

    def plain(self, name: str) -> Tensor:
        if isinstance(weight := self.weight(name), Quantised):
            raise UnsupportedModelError(f"{self._prefix}{name} is quantised")
        return weight

    def optional(self, name: str) -> Tensor | None:
        return self.plain(name) if self.has(name) else None

    def linear(self, name: str) -> Linear:
        return Linear(self.weight(f"{name}.weight"), self.optional(f"{name}.bias"))

    def projection(self, *names: str, order: Tensor | None = None) -> Projection:
        """`order` is that of the outputs. A file's own orders are folded in."""
        parts = [*map(self.linear, names)]
        weights = [part.weight for part in parts]
        stored = [getattr(weight, "row_order", None) for weight in weights]
        if any(rows is not None for rows in stored):
            each = torch.arange(sum(map(len, weights)), device="cpu").split([*map(len, weights)])
            own = torch.cat(
                [x if rows is None else x[rows] for x, rows in zip(each, stored, strict=True)]
            )
            order = own if order is None else own[order]
            parts = [*map(_with_bias_as_stored, parts, stored)]
        columns = getattr(weights[0], "column_order", None)
        return Projection(parts, None if columns is None else columns.argsort(), order)


def _with_bias_as_stored(part: Linear, rows: Tensor | None) -> Linear:
    if part.bias is None or rows is None:
        return part
    return part._replace(bias=part.bias[rows.argsort()])
