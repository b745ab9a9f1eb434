"""A decoder as data: a model's tensors, and the numbers that say how they are used.

A layer is a mixer, through which tokens see each other, and a feed-forward part.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from pyuqfast.engine.kernels.quantised import Quantised
from pyuqfast.engine.kernels.tiles import AttentionShape

Weight = Tensor | Quantised


class Stored(NamedTuple):
    """A weight as its file has it. It is ``cat(parts)[row_order][:, column_order]``."""

    parts: list[Weight]
    row_order: Tensor | None = None
    column_order: Tensor | None = None

    @property
    def is_plain(self) -> bool:
        is_in_order = self.row_order is None and self.column_order is None
        return is_in_order and len(self.parts) == 1 and isinstance(self.parts[0], Tensor)


class Linear(NamedTuple):
    weight: Weight  # [outputs, inputs]
    bias: Tensor | None


class Projection(NamedTuple):
    """``cat([part(x[:, input_order]) for part in parts], -1)[:, output_order]``"""

    parts: list[Linear]
    input_order: Tensor | None = None
    output_order: Tensor | None = None


class Norm(NamedTuple):
    """RMS norm, which multiplies by ``offset + weight``."""

    weight: Tensor
    epsilon: float
    offset: float


class Rotation(NamedTuple):
    """Rotary position embedding. Element i of a head is paired with element i + pairs."""

    frequencies: Tensor  # [pairs]
    scale: float

    def at(self, positions: Tensor) -> Tensor:
        """The cosines and the sines: float32 [2, tokens, pairs]."""
        angles = positions[:, None] * self.frequencies.float()
        both = angles.new_empty((2, *angles.shape))
        torch.cos(angles, out=both[0])
        torch.sin(angles, out=both[1])
        return both if self.scale == 1 else both.mul_(self.scale)


class Attention(NamedTuple):
    """Its input is the queries, the keys, the values and any gates."""

    shape: AttentionShape
    scale: float  # of the scores
    rotation: str | None  # a key of `Spec.rotations`
    query_norm: Norm | None  # of each head
    key_norm: Norm | None
    is_gated: bool  # the output is multiplied by the gates' sigmoid


class Filter(NamedTuple):
    """The weight and the bias of a causal convolution of each channel."""

    weight: Tensor  # [channels, 1, width], with the current token's last
    bias: Tensor | None


class ShortConvolution(NamedTuple):
    """LFM2's. Its input is b, c and x, and its output is ``c * filter(b * x)``."""

    filter: Filter


class Layout(NamedTuple):
    """Where each part begins in a recurrent mixer's input, and the last three among `channels`."""

    channels: int
    gate: int
    step: int
    strength: int
    query: int
    key: int
    value: int


class RecurrentShape(NamedTuple):
    is_delta_rule: bool  # or else Mamba-2, whose C, B and x are the query, the key and the value
    heads: int
    key_heads: int
    key_size: int
    value_size: int

    @property
    def keys(self) -> int:
        return self.key_heads * self.key_size

    @property
    def values(self) -> int:
        return self.heads * self.value_size

    @property
    def layout(self) -> Layout:
        keys = self.keys
        values = self.values
        end = 2 * keys + 2 * values  # of the channels and the gates
        if self.is_delta_rule:
            return Layout(0, end - values, end + self.heads, end, 0, keys, 2 * keys)
        return Layout(values, 0, end, end, values + keys, values, 0)


class Recurrent(NamedTuple):
    """Each head has a state S, and its query, key and value are ``silu(filter(channels))``.

        step = clamp(softplus(step + step_bias), least_step, most_step)
        S = S * exp(-exp(log_rate) * step)
        S = S + outer(key, update)
        output = query @ S + skip * value

    In Mamba-2, the update is ``step * value``. The output is gated by SiLU, and then normed in one
    group for each key head. Under the gated delta rule, the key has a length of 1 and the query of
    ``key_size ** -0.5``, and the update is ``sigmoid(strength) * (value - key @ S)``. Each head's
    output is normed, and then gated.
    """

    shape: RecurrentShape
    filter: Filter
    log_rates: Tensor  # [heads], as are the next two
    step_biases: Tensor
    skips: Tensor | None
    least_step: float
    most_step: float
    norm: Norm


class Mlp(NamedTuple):
    gate_up: list[Linear]  # two, or one that holds both
    down: Linear


class Experts(NamedTuple):
    router: Linear
    top_k: int
    renormalises: bool  # so that the chosen experts' weights add up to 1
    stacked: Mlp  # each weight holds every expert's in turn
    shared_gate: Linear | None  # its sigmoid is the shared expert's weight, which is otherwise 1


@dataclass(frozen=True)
class Layer:
    before_mixer: Norm
    input: Projection
    mixer: Attention | ShortConvolution | Recurrent
    output: Projection
    after_mixer: Norm | None  # before the residual is added, in Gemma 2 and 3
    before_mlp: Norm
    dense: Mlp | None  # beside experts, it is the shared one
    experts: Experts | None
    after_mlp: Norm | None
    activation: str  # "silu" or "gelu_tanh"
    residual_scale: float  # of what each part adds to the residual stream


@dataclass(frozen=True)
class Spec:
    embedding: Callable[[Tensor], Tensor]
    embedding_scale: float
    rotations: dict[str, Rotation]  # by the type of layer
    layers: list[Layer]
    norm: Norm

    @property
    def attention_shapes(self) -> list[AttentionShape]:
        return [x.mixer.shape for x in self.layers if isinstance(x.mixer, Attention)]

    def embed(self, tokens: Tensor) -> Tensor:
        rows = self.embedding(tokens[None])[0]
        return rows if self.embedding_scale == 1 else rows * self.embedding_scale

    def angles(self, positions: Tensor) -> dict[str | None, Tensor]:
        return {kind: rotation.at(positions) for kind, rotation in self.rotations.items()}
