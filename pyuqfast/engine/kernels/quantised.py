"""A weight that stays in the format of its file."""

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
    scales: Tensor | None = None  # FP8's, in float32: for each row and each `scale_width` columns
    scale_width: int = 0

    def __len__(self) -> int:
        return len(self.data)

    @property
    def shape(self) -> tuple[int, int]:
        size, size_in_bytes = FORMATS[self.format]
        return len(self.data), self.data.shape[1] // size_in_bytes * size

    def chunk(self, count: int, index: int) -> Self:
        """Return one of `count` equal runs of rows."""
        rows = slice(index * len(self) // count, (index + 1) * len(self) // count)
        return replace(
            self, data=self.data[rows], scales=None if self.scales is None else self.scales[rows]
        )

    def to(self, device: torch.device) -> Self:
        moved = {n: x.to(device) for n, x in vars(self).items() if isinstance(x, Tensor)}
        return replace(self, **moved)  # type: ignore[arg-type]

    def expanded(self, dtype: torch.dtype, rows: Tensor | None = None) -> Tensor:
        """The matrix, or some of its rows."""
        if self.scales is not None and not self.data.is_cpu:
            scales = self.scales.repeat_interleave(self.scale_width, -1)[:, : self.shape[1]]
            values = (self.data.view(torch.float8_e4m3fn).float() * scales).to(dtype)
            return values if rows is None else values[rows]
        rows = torch.arange(len(self), device="cpu") if rows is None else rows.contiguous()
        values = self.data.new_empty((*rows.shape, self.shape[1]), dtype=dtype)
        _C.expand(self, rows, values)
        return values
