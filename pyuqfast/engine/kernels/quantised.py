"""A weight that stays in the format of its file."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from pyuqfast import _C

FORMATS: dict[str, tuple[int, int]] = _C.FORMATS  # a block's numbers and its bytes


@dataclass(frozen=True, eq=False)
class Quantised:
    """A matrix [outputs, inputs]. Experts' matrices are stacked along the outputs."""

    data: Tensor  # uint8 [outputs, bytes]
    format: str
    # FP8's are in float32, for each `scale_width` columns of a row. MXFP4_APART's are exponents.
    scales: Tensor | None = None
    scale_width: int = 0
    levels: Tensor | None = None  # the 16 signed bytes of the format LEVELS, as uint8 on the CPU

    def __len__(self) -> int:
        return len(self.data)

    @property
    def shape(self) -> tuple[int, int]:
        size, size_in_bytes = FORMATS[self.format]
        return len(self.data), self.data.shape[1] // size_in_bytes * size

    def chunk(self, count: int, index: int) -> Self:
        """Return one of `count` equal runs of rows."""
        return self.rows(slice(index * len(self) // count, (index + 1) * len(self) // count))

    def rows(self, some: slice) -> Self:
        return self._taken(lambda tensor: tensor[some])

    def to(self, device: torch.device) -> Self:
        return self._taken(lambda tensor: tensor.to(device))

    def expanded(self, dtype: torch.dtype, rows: Tensor | None = None) -> Tensor:
        """The matrix, or some of its rows."""
        if rows is not None:
            some = self._taken(lambda tensor: tensor.index_select(0, rows.flatten()))
            return some.expanded(dtype).view(*rows.shape, -1)
        values = self.data.new_empty(self.shape, dtype=dtype)
        if self.data.is_cpu:
            _C.expand(self, values)
        else:
            from pyuqfast.engine.kernels import expand_kernel  # which needs Triton

            expand_kernel.expand(self, values)
        return values

    def _taken(self, take: Callable[[Tensor], Tensor]) -> Self:
        scales = None if self.scales is None else take(self.scales)
        return replace(self, data=take(self.data), scales=scales)
