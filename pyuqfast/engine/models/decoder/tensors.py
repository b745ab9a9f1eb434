"""A model's tensors by name, as the parts of a spec."""

from collections.abc import Mapping

import torch
from torch import Tensor

from pyuqfast.engine.kernels.spec import Linear, Projection, Stored
from pyuqfast.errors import UnsupportedModelError


class Tensors:
    """The tensors whose names begin with `prefix`. It notes which are never asked for."""

    def __init__(
        self, named: Mapping[str, Tensor | Stored], prefix: str = "", unused: set[str] | None = None
    ) -> None:
        self._named = named
        self._prefix = prefix
        self.unused = set(named) if unused is None else unused

    def under(self, name: str) -> "Tensors":
        return Tensors(self._named, f"{self._prefix}{name}.", self.unused)

    def find(self, *names: str) -> str | None:
        """The first of these layers that has a weight."""
        return next((x for x in names if self.has(f"{x}.weight")), None)

    def has(self, name: str) -> bool:
        return self._prefix + name in self._named

    def is_a_parameter(self, name: str) -> bool:
        return isinstance(self._named.get(self._prefix + name), Tensor)

    def stored(self, name: str) -> Stored:
        if not self.has(name):
            raise UnsupportedModelError(f"it has no tensor {self._prefix}{name}")
        self.unused.discard(self._prefix + name)
        weight = self._named[self._prefix + name]
        return weight if isinstance(weight, Stored) else Stored([weight])

    def plain(self, name: str) -> Tensor:
        (values,) = self.stored(name).parts
        assert isinstance(values, Tensor)  # only linear layers and experts stay quantised
        return values

    def optional(self, name: str) -> Tensor | None:
        return self.plain(name) if self.has(name) else None

    def outputs(self, name: str) -> int:
        return sum(map(len, self.stored(f"{name}.weight").parts))

    def linears(self, name: str) -> list[Linear]:
        """The layer's parts, in the order of their file."""
        parts, rows, _ = self.stored(f"{name}.weight")
        bias = self.optional(f"{name}.bias")
        if bias is None or (len(parts) == 1 and rows is None):
            return [Linear(part, bias) for part in parts]
        bias = bias if rows is None else bias[rows.argsort()]
        return [*map(Linear, parts, bias.split([*map(len, parts)]))]

    def projection(self, *names: str, order: Tensor | None = None) -> Projection:
        """`order` is that of the outputs. The file's own orders are folded in."""
        weights = [self.stored(f"{name}.weight") for name in names]
        sizes = [*map(self.outputs, names)]
        plain = torch.arange(sum(sizes), device="cpu")
        each = zip(plain.split(sizes), (weight.row_order for weight in weights), strict=True)
        own = torch.cat([x if rows is None else x[rows] for x, rows in each])
        order = own if order is None else own[order]
        columns = weights[0].column_order
        return Projection(
            [part for name in names for part in self.linears(name)],
            None if columns is None else columns.argsort(),
            None if order.equal(plain) else order,
        )


def by_heads(heads: int, sizes: list[int]) -> list[Tensor]:
    """The columns of each part, where each head lists its parts in turn."""
    columns = torch.arange(heads * sum(sizes), device="cpu").view(heads, -1)
    return [part.flatten() for part in columns.split(sizes, 1)]
