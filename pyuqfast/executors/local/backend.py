"""What a step asks of a backend."""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any, Protocol

from torch import Tensor


class Backend(Protocol):
    """Runs the model for the length of one call."""

    pass_tokens: int  # the most in one forward pass, which bounds the activations
    incremental: bool  # whether a token is forwarded once, and stays as it was computed

    def row_keys(self, nodes: list[int], ends: list[int]) -> Sequence[Hashable]:
        """Name the logits after each node, in the sequence that stops at its end."""

    def logits(self, keys: list[Any]) -> Iterator[tuple[Sequence[Hashable], Tensor]]:
        """Yield each of these distinct keys once, some at a time, with their logits [rows, V]."""
