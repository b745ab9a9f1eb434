"""What a forward pass is given and what it returns, whether it is ours or transformers'."""

from typing import NamedTuple, Protocol

from torch import Tensor

from pyuqfast._C import History
from pyuqfast.engine.kernels.tiles import HostTiling
from pyuqfast.engine.kernels.triton_tiles import DeviceTiling


class PackedTokens(NamedTuple):
    tokens: Tensor
    positions: Tensor
    keep: Tensor | None  # the places whose output is wanted, in rising order; None for all
    tiling: HostTiling | DeviceTiling
    history: History | None = None  # its plan, on a CPU


class Output(NamedTuple):
    rows: Tensor  # hidden rows, or logits if the head cannot run apart
    tapped: list[Tensor]  # [tokens, hidden size] for each layer that a probe reads


class Trunk(Protocol):
    """The model up to its last hidden rows. It writes the batch's keys and values to the pool."""

    parts: dict[str, str]  # what runs each part of the model, and why

    def __call__(self, batch: PackedTokens) -> Output: ...
