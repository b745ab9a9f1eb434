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


class PassInputs(NamedTuple):
    columns: NDArray[np.int64]  # tokens, positions and slots
    words: NDArray[np.int32]  # attention's plans, on the Triton route
    has_chains: bool
    drawn: Drawn | None  # in place of the first tokens

    def arrays(self, extras: Arrays) -> Arrays:
        return [self.columns, self.words, *extras, *([self.drawn.places] if self.drawn else [])]

    def upload(
        self, extras: Arrays, device: torch.device, buffer: Tensor | None = None
    ) -> tuple[Tensor, Tensor, list[Tensor]]:
        """Return the columns, the words and `extras` on the device."""
        columns, words, *rest = transfer.upload(self.arrays(extras), device, buffer)
        if self.drawn:
            tokens = self.drawn.values.index_select(0, rest.pop()).clamp_(min=0)
            columns[0, : len(tokens)].copy_(tokens)
        return columns, words, rest
