"""A weight that stays in the format of its file."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from pyuqfast import _C

FORMATS: dict[str, tuple[int, int]] = _C.FORMATS  # a block's numbers and its bytes


@dataclass(frozen=True, eq=False)
class Quantised:
    """A matrix [outputs, inputs]. Experts' matrices are stacked along the outputs.

    Where a file orders the rows or the columns otherwise than the model does, the matrix is
    ``stored[row_order][:, column_order]``.
    """

    data: Tensor  # uint8 [outputs, bytes]
    format: str
    scales: Tensor | None = None  # FP8's, in float32: for each row and each `scale_width` columns
    scale_width: int = 0
    row_order: Tensor | None = None
    column_order: Tensor | None = None

    def __len__(self) -> int:
        return len(self.data)

    @property
    def shape(self) -> tuple[int, int]:
        size, size_in_bytes = FORMATS[self.format]
        return len(self.data), self.data.shape[1] // size_in_bytes * size

    def rows(self, part: slice) -> Self:
        """Of the stored matrix."""
        scales = None if self.scales is None else self.scales[part]
        return replace(self, data=self.data[part], scales=scales, row_order=None)

    def to(self, device: torch.device) -> Self:
        moved = {n: x.to(device) for n, x in vars(self).items() if isinstance(x, Tensor)}
        return replace(self, **moved)  # type: ignore[arg-type]

    def expanded(self, dtype: torch.dtype, rows: Tensor | None = None) -> Tensor:
        """The matrix, or some of its rows."""
        rows = torch.arange(len(self), device=self.data.device) if rows is None else rows
        rows = rows if self.row_order is None else self.row_order[rows]
        if self.scales is not None and not self.data.is_cpu:
            scales = self.scales[rows].repeat_interleave(self.scale_width, -1)[..., : self.shape[1]]
            values = (self.data[rows].view(torch.float8_e4m3fn).float() * scales).to(dtype)
        else:
            values = torch.empty((*rows.shape, self.shape[1]), dtype=dtype, device="cpu")
            _C.expand(self, rows.contiguous(), values)
        return values if self.column_order is None else values[..., self.column_order]
