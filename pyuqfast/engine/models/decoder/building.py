"""Builds a decoder's spec from a config and named tensors.

The names are those of transformers' modules, from the text model down. What a layer is follows from
the tensors that it has. The load-time trial then proves the spec against plain forward passes.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from pyuqfast.engine.kernels import spec
from pyuqfast.engine.kernels.spec import Stored
from pyuqfast.engine.models.decoder.feed_forward import feed_forward_of
from pyuqfast.engine.models.decoder.mixers import Mixers
from pyuqfast.engine.models.decoder.settings import Settings
from pyuqfast.engine.models.decoder.tensors import Tensors
from pyuqfast.errors import UnsupportedModelError


class Embeddings(NamedTuple):
    of_tokens: Callable[[Tensor], Tensor]
    for_each_layer: Callable[[Tensor], Tensor] | None


def build_spec(
    config: Any,
    named: Mapping[str, Tensor | Stored],
    embeddings: Embeddings,
    *,
    caps_attention: bool,
) -> spec.Spec:
    """`named` lacks the embeddings' tensors. Raises UnsupportedModelError, with the reason."""
    tensors = Tensors(named)
    settings = Settings(config)
    mixers = Mixers(settings, tensors, caps_attention=caps_attention)
    layers = [
        _layer(settings, mixers, tensors.under(f"layers.{number}"), number)
        for number in range(config.num_hidden_layers)
    ]
    norm = settings.norm(tensors, "embedding_norm", "norm_f", "norm")
    layer_embeddings = None
    if embeddings.for_each_layer is not None:
        (projection,) = tensors.linears("per_layer_model_projection")
        own_norm = settings.norm(tensors, "per_layer_projection_norm")
        layer_embeddings = spec.LayerEmbeddings(
            embeddings.for_each_layer, projection.weight, own_norm
        )
    unused = [name for name in tensors.unused if not name.startswith("rotary_emb.")]
    if unused:
        raise UnsupportedModelError(f"our decoder has no use for its tensor {min(unused)}")
    scale = settings.multiplier("embedding")
    return spec.Spec(embeddings.of_tokens, scale, mixers.rotations, layers, norm, layer_embeddings)


def _layer(settings: Settings, mixers: Mixers, own: Tensors, number: int) -> spec.Layer:
    # Where the feed-forward part has a norm of another name, this one follows the mixer.
    before_mlp = own.find("pre_feedforward_layernorm", "ffn_norm", "norm")
    mixing = None
    if parts := mixers.parts_of(own, number):
        before = settings.norm(own, "operator_norm", "norm", "input_layernorm")
        after = settings.optional_norm(own, "post_attention_layernorm") if before_mlp else None
        mixing = spec.Mixing(before, *parts, after)
    feed_forward = feed_forward_of(settings, own, before_mlp or "post_attention_layernorm")
    if mixing is None and feed_forward is None:
        raise UnsupportedModelError(f"our decoder does not know its layer {number}")
    embedding = None
    if own.find("per_layer_input_gate"):
        (gate,) = own.linears("per_layer_input_gate")
        (projection,) = own.linears("per_layer_projection")
        norm = settings.norm(own, "post_per_layer_input_norm")
        embedding = spec.LayerEmbedding(gate, projection, norm)
    return spec.Layer(
        mixing,
        feed_forward,
        settings.activation,
        settings.multiplier("residual"),
        embedding,
        own.optional("layer_scalar"),
    )
