"""A decoder as data: a model's tensors, and the numbers that say how they are used.

A layer has a mixer, through which tokens see each other, or a feed-forward part, or both.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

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


class QueryGrowth(NamedTuple):
    """Ministral 3 multiplies a query by ``1 + rate * log(1 + position // length)``."""

    rate: float
    length: int


class Rotation(NamedTuple):
    """Rotary position embedding. Element i of a head is paired with element i + pairs."""

    frequencies: Tensor  # [pairs]
    scale: float
    query_growth: QueryGrowth | None = None
    axes: Tensor | None = None  # [pairs]: which of an image's three positions turns each pair

    def at(self, positions: Tensor) -> Tensor:
        """Return the cosines and the sines, as float32 [2, tokens, pairs].

        If the queries grow, their own cosines and sines follow, which makes 4. `positions`
        are [tokens], or [axes, tokens] in a pass with Qwen's images.
        """
        assert positions.dim() == 1 or self.axes is not None
        by_pair = positions[:, None] if positions.dim() == 1 else positions[self.axes].T
        angles = by_pair * self.frequencies.float()
        both = angles.new_empty((2, *angles.shape))
        torch.cos(angles, out=both[0])
        torch.sin(angles, out=both[1])
        if self.scale != 1:
            both *= self.scale
        if self.query_growth is None:
            return both
        rate, length = self.query_growth
        growth = 1 + rate * torch.log1p((positions // length).float())
        return torch.cat((both, both * growth[:, None]))


class Attention(NamedTuple):
    """Its input is the queries, the keys, the values and any gates."""

    shape: AttentionShape
    scale: float  # of the scores
    rotation: str | None  # a key of `Spec.rotations`
    query_norm: Norm | None  # of each head
    key_norm: Norm | None
    is_gated: bool  # the output is multiplied by the gates' sigmoid
    value_norm: Norm | None = None
    sinks: Tensor | None = None  # a further score of each head, whose value is 0
    # The earlier layer whose keys and values it reads. Its input is then the queries alone.
    keys_from: int | None = None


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


Mixer = Attention | ShortConvolution | Recurrent


class Mixing(NamedTuple):
    before: Norm
    input: Projection
    mixer: Mixer
    output: Projection
    after: Norm | None = None  # before the residual is added, in Gemma 2 and later


class Mlp(NamedTuple):
    """A gated one's first layers are the gate and its partner, or one that holds each in turn.

    In an interleaved one, each of the gate's outputs is followed by its partner's.
    """

    gate_up: list[Linear]
    down: Linear
    form: Literal["gated", "interleaved", "ungated"] = "gated"


class Router(NamedTuple):
    """A token's scores are the softmax or the sigmoid of ``linear(logit_scale * norm(x))``.

    It takes the `top_k` experts by ``scores + choice_bias``. Their weights are their scores, times
    `scale` and `expert_scales`.
    """

    norm: Norm
    linear: Linear
    top_k: int
    renormalises: bool  # so that the chosen scores, with `epsilon`, add up to 1
    uses_sigmoid: bool = False
    logit_scale: float = 1.0
    choice_bias: Tensor | None = None
    epsilon: float = 0.0
    scale: float = 1.0
    expert_scales: Tensor | None = None


class Experts(NamedTuple):
    router: Router
    stacked: Mlp  # each weight holds every expert's in turn
    shared_gate: Linear | None  # its sigmoid is the shared expert's weight, which is otherwise 1
    # Gemma 4 has a norm of the experts' input, one of their sum, and one of the dense output.
    before: Norm | None = None
    after: Norm | None = None
    after_dense: Norm | None = None


class FeedForward(NamedTuple):
    before: Norm
    dense: Mlp | None  # beside experts, it is the shared one
    experts: Experts | None = None
    after: Norm | None = None


class LayerEmbedding(NamedTuple):
    """Adds ``norm(projection(activation(gate(x)) * embedded))`` to the residual stream x."""

    gate: Linear
    projection: Linear
    norm: Norm


class LayerEmbeddings(NamedTuple):
    """Gemma 4 embeds a token once more for each layer, from a table and from its first rows."""

    table: Callable[[Tensor], Tensor]
    projection: Weight
    norm: Norm


@dataclass(frozen=True)
class Layer:
    mixing: Mixing | None
    feed_forward: FeedForward | None
    activation: str  # "silu", "gelu_tanh", "squared_relu" or "clamped_silu"
    residual_scale: float = 1.0  # of what each part adds to the residual stream
    embedding: LayerEmbedding | None = None
    output_scale: Tensor | None = None  # one number, which multiplies the whole stream

    @property
    def first_norm(self) -> Norm:
        first = self.mixing or self.feed_forward
        assert first is not None
        return first.before

    @property
    def mixer(self) -> Mixer | None:
        return self.mixing.mixer if self.mixing else None

    @property
    def has_memory(self) -> bool:
        """Whether it keeps something of a token for the tokens that follow."""
        if isinstance(self.mixer, Attention):
            return self.mixer.keys_from is None
        return self.mixer is not None

    @property
    def has_quantised_weights(self) -> bool:
        linears = list(self.mixing.input.parts) if self.mixing else []
        if part := self.feed_forward:
            linears += part.dense.gate_up if part.dense else []
            linears += part.experts.stacked.gate_up if part.experts else []
        return any(isinstance(linear.weight, Quantised) for linear in linears)


@dataclass(frozen=True)
class Spec:
    embedding: Callable[[Tensor], Tensor]
    embedding_scale: float
    rotations: dict[str, Rotation]  # by the type of layer
    layers: list[Layer]
    norm: Norm
    layer_embeddings: LayerEmbeddings | None = None

    @property
    def attention_shapes(self) -> list[AttentionShape]:
        """Those of the layers that have keys and values of their own."""
        mixers = [layer.mixer for layer in self.layers if layer.has_memory]
        return [mixer.shape for mixer in mixers if isinstance(mixer, Attention)]

    def embed(self, tokens: Tensor, images: tuple[Tensor, Tensor] | None = None) -> Tensor:
        """`images` are some places among the tokens, and the rows that stand there."""
        rows = self.embedding(tokens[None])[0]
        if images:
            rows = rows.index_copy(0, *images)
        return rows if self.embedding_scale == 1 else rows * self.embedding_scale

    def angles(self, positions: Tensor) -> dict[str | None, Tensor]:
        return {kind: rotation.at(positions) for kind, rotation in self.rotations.items()}
