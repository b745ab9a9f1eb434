"""What a forward pass is given and what it returns, whether it is ours or transformers'."""

from typing import NamedTuple, Protocol

from torch import Tensor

from pyuqfast._C import History
from pyuqfast.engine.kernels.tiles import HostTiling
from pyuqfast.engine.kernels.triton_tiles import DeviceTiling
from pyuqfast.engine.models.image_rows import ImageRows


class PackedTokens(NamedTuple):
    tokens: Tensor
    positions: Tensor
    keep: Tensor | None  # the places whose output is wanted, in rising order; None for all
    tiling: HostTiling | DeviceTiling
    history: History | None = None  # its plan, on a CPU
    images: ImageRows | None = None

    @property
    def image_rows(self) -> tuple[Tensor, Tensor] | None:
        return (self.images.places, self.images.rows) if self.images else None

    @property
    def rotary_positions(self) -> Tensor:
        by_axis = self.images.positions if self.images else None
        return self.positions if by_axis is None else by_axis.squeeze(0)


class Output(NamedTuple):
    rows: Tensor  # hidden rows, or logits if the head cannot run apart
    tapped: list[Tensor]  # [tokens, hidden size] for each layer that a probe reads


class Trunk(Protocol):
    """The model up to its last hidden rows. It writes the batch's keys and values to the pool."""

    parts: dict[str, str]  # what runs each part of the model, and why

    def __call__(self, batch: PackedTokens) -> Output: ...
