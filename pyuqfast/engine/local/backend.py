"""What a step asks of a backend."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray
from torch import Tensor

from pyuqfast.engine.models.head import Head

Arrays = list[NDArray[Any]]


class Chunk(NamedTuple):
    """Some rows of logits, named before they are computed."""

    keys: Sequence[Hashable]
    # Returns the logits [rows, V], and the given arrays on the device. Those travel with the
    # model's inputs, so that a step has one transfer to the device.
    compute: Callable[[Arrays], tuple[Any, list[Tensor]]]
    head: Head | None = None  # with one, `compute` returns the hidden rows in place of the logits


class Backend(Protocol):
    """Runs the model for the length of one call."""

    pass_tokens: int  # the most in one forward pass, which bounds the activations
    incremental: bool  # whether a token is forwarded once, and stays as it was computed

    @property
    def most_paths(self) -> int | None:
        """In a batch, if each path has a large state of its own."""

    def row_keys(self, nodes: list[int], ends: list[int]) -> Sequence[Hashable]:
        """Name the logits after each node, in the sequence that stops at its end."""

    def chunks(self, keys: list[Any]) -> Iterator[Chunk]:
        """Split distinct keys into chunks. Compute each chunk before you take the next."""
