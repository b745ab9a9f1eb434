"""The inputs of one forward pass, which go to the device in one copy."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pyuqfast.engine.kernels import transfer
from pyuqfast.engine.local.backend import Arrays


class Drawn(NamedTuple):
    """Tokens that are still on the device: ``values[places]``, or -1 where a draw failed."""

    values: Tensor
    places: NDArray[np.int64]
    rows: NDArray[np.int64]  # of the pass, that get them


class PassInputs(NamedTuple):
    columns: NDArray[np.int64]  # tokens, positions and slots
    words: NDArray[np.int32]  # attention's plans, on the Triton route
    has_chains: bool
    drawn: Drawn | None

    def arrays(self, extras: Arrays) -> Arrays:
        return [self.columns, self.words, *extras, *(self.drawn[1:] if self.drawn else ())]

    def upload(
        self, extras: Arrays, device: torch.device, buffer: Tensor | None = None
    ) -> tuple[Tensor, Tensor, list[Tensor]]:
        """Return the columns, the words and `extras` on the device."""
        columns, words, *rest = transfer.upload(self.arrays(extras), device, buffer)
        if self.drawn:
            *rest, places, rows = rest
            tokens = self.drawn.values.index_select(0, places).clamp_(min=0)
            columns[0].index_copy_(0, rows, tokens.long())
        return columns, words, rest
