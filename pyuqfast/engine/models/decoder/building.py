"""Builds a decoder's spec from a config and named tensors.

The names are those of transformers' modules, from the text model down. What a layer is follows from
the tensors that it has. The load-time trial then proves the spec against plain forward passes.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from pyuqfast.engine.kernels import spec
from pyuqfast.engine.kernels.spec import Linear, Mlp, Norm, Projection, Stored
from pyuqfast.engine.kernels.tiles import AttentionShape
from pyuqfast.engine.models.decoder.families import FAMILIES
from pyuqfast.engine.models.decoder.tensors import Tensors, by_heads
from pyuqfast.errors import UnsupportedModelError

_ACTIVATIONS = {"silu": "silu", "swish": "silu"}
_ACTIVATIONS |= {"gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh"}
_MOST_FILTER_WIDTH = 8
# The block, the gate with its partner, and the way down.
_MLPS = [
    ("mlp", ["gate_proj", "up_proj"], "down_proj"),
    ("mlp", ["gate_up_proj"], "down_proj"),
    ("mlp.shared_expert", ["gate_proj", "up_proj"], "down_proj"),
    ("shared_mlp", ["input_linear"], "output_linear"),
    ("feed_forward", ["w1", "w3"], "w2"),
]

_Mixer = tuple[Projection, spec.Attention | spec.ShortConvolution | spec.Recurrent, Projection]


def build_spec(
    config: Any,
    named: Mapping[str, Tensor | Stored],
    embedding: Callable[[Tensor], Tensor],
    *,
    caps_attention: bool,
) -> spec.Spec:
    """`named` lacks the embedding's. Raises UnsupportedModelError, with the reason."""
    tensors = Tensors(named)
    builder = _Builder(config, tensors, caps_attention)
    layers = [*map(builder.layer, range(config.num_hidden_layers))]
    norm = builder.norm(tensors, tensors.find("embedding_norm") or "norm")
    unused = [name for name in tensors.unused if not name.startswith("rotary_emb.")]
    if unused:
        raise UnsupportedModelError(f"our decoder has no use for its tensor {min(unused)}")
    return spec.Spec(embedding, builder.multiplier("embedding"), builder.rotations, layers, norm)


class _Builder:
    def __init__(self, config: Any, tensors: Tensors, caps_attention: bool) -> None:
        self._config = config
        self._tensors = tensors
        self._family = FAMILIES[config.model_type]
        self._caps_attention = caps_attention and self._family.caps_attention
        self.rotations: dict[str, spec.Rotation] = {}
        name = getattr(config, "hidden_activation", None) if self._family.has_query_scalar else None
        name = name or getattr(config, "hidden_act", "silu")
        if name not in _ACTIVATIONS:
            raise UnsupportedModelError(f"our decoder has no kernel for the activation {name}")
        if getattr(config, "use_bidirectional_attention", False):
            raise UnsupportedModelError("its attention is not causal")
        self._activation = _ACTIVATIONS[name]

    def multiplier(self, kind: str) -> float:
        return getattr(self._config, f"{kind}_multiplier") if self._family.has_multipliers else 1.0

    def norm(self, tensors: Tensors, name: str) -> Norm:
        is_lfm2 = self._config.model_type == "lfm2"
        epsilon = self._config.norm_eps if is_lfm2 else self._config.rms_norm_eps
        return Norm(tensors.plain(f"{name}.weight"), epsilon, self._family.norm_offset)

    def _any_norm(self, tensors: Tensors, *names: str) -> Norm | None:
        name = tensors.find(*names)
        return self.norm(tensors, name) if name else None

    def layer(self, number: int) -> spec.Layer:
        own = self._tensors.under(f"layers.{number}")
        if own.has("linear_attn.A_log"):
            mixer = self._delta_rule(own.under("linear_attn"))
        elif own.has("mamba.A_log"):
            mixer = self._mamba(own.under("mamba"))
        elif own.find("conv.conv"):
            mixer = self._short_convolution(own.under("conv"))
        else:
            mixer = self._attention(own.under("self_attn"), number)
        before_mlp = own.find("pre_feedforward_layernorm", "ffn_norm")
        return spec.Layer(
            self.norm(own, own.find("operator_norm") or "input_layernorm"),
            *mixer,
            after_mixer=self._any_norm(own, "post_attention_layernorm") if before_mlp else None,
            before_mlp=self.norm(own, before_mlp or "post_attention_layernorm"),
            dense=self._dense(own),
            experts=self._experts(own),
            after_mlp=self._any_norm(own, "post_feedforward_layernorm"),
            activation=self._activation,
            residual_scale=self.multiplier("residual"),
        )

    # Mixers

    def _attention(self, own: Tensors, number: int) -> _Mixer:
        config = self._config
        family = self._family
        output = own.projection(own.find("out_proj") or "o_proj")
        heads = config.num_attention_heads
        key_heads = config.num_key_value_heads
        size = output.parts[0].weight.shape[1] // heads
        kind = config.layer_types[number] if family.windows == "by type" else ""
        slides = family.windows == "all" or kind == "sliding_attention"
        window = config.sliding_window if slides else None
        cap = config.attn_logit_softcapping if self._caps_attention else None
        scale = (config.query_pre_attn_scalar if family.has_query_scalar else size) ** -0.5

        names = ["qkv_proj"] if own.find("qkv_proj") else ["q_proj", "k_proj", "v_proj"]
        is_gated = len(names) == 3 and own.outputs("q_proj") == 2 * heads * size
        order = None
        if is_gated:  # each head's gates follow its query
            queries, gates = by_heads(heads, [size, size])
            others = 2 * heads * size + torch.arange(2 * key_heads * size, device="cpu")
            order = torch.cat([queries, others, gates])
        skips_rotation = family.may_skip_rotation and not config.no_rope_layers[number]
        mixer = spec.Attention(
            AttentionShape(heads, key_heads, size, size, window or 0, cap or 0.0, False),
            config.attention_multiplier if family.has_multipliers else scale,
            None if skips_rotation else self._rotation(kind),
            self._any_norm(own, "q_norm", "q_layernorm"),
            self._any_norm(own, "k_norm", "k_layernorm"),
            is_gated,
        )
        return own.projection(*names, order=order), mixer, output

    def _rotation(self, layer_type: str) -> str | None:
        """Gemma 3 has one for each type of layer, and some Granites have none."""
        kind = layer_type if self._tensors.has(f"rotary_emb.{layer_type}_inv_freq") else ""
        name = f"rotary_emb.{kind}_inv_freq" if kind else "rotary_emb.inv_freq"
        if not self._tensors.has(name):
            return None
        if kind not in self.rotations:
            parameters = self._config.rope_parameters
            method = (parameters[kind] if kind else parameters)["rope_type"]
            scale = 1.0
            if method != "default":
                scale = ROPE_INIT_FUNCTIONS[method](self._config, layer_type=kind or None)[1]
            self.rotations[kind] = spec.Rotation(self._tensors.plain(name), scale)
        return kind

    def _filter(self, own: Tensors, name: str) -> spec.Filter:
        weight = own.plain(f"{name}.weight")
        if not 2 <= weight.shape[-1] <= _MOST_FILTER_WIDTH or self._activation != "silu":
            raise UnsupportedModelError("our decoder has no kernel for its convolution")
        return spec.Filter(weight, own.optional(f"{name}.bias"))

    def _short_convolution(self, own: Tensors) -> _Mixer:
        mixer = spec.ShortConvolution(self._filter(own, "conv"))
        return own.projection("in_proj"), mixer, own.projection("out_proj")

    def _recurrent(
        self, own: Tensors, shape: spec.RecurrentShape, *limits: float
    ) -> spec.Recurrent:
        vectors = own.plain("A_log"), own.plain("dt_bias"), own.optional("D")
        norm = self.norm(own, "norm")._replace(offset=0.0)
        least, most = map(float, limits)
        return spec.Recurrent(shape, self._filter(own, "conv1d"), *vectors, least, most, norm)

    def _delta_rule(self, own: Tensors) -> _Mixer:
        config = self._config
        heads = config.linear_num_value_heads
        key_heads = config.linear_num_key_heads
        key_size = config.linear_key_head_dim
        value_size = config.linear_value_head_dim
        shape = spec.RecurrentShape(True, heads, key_heads, key_size, value_size)
        if own.find("in_proj_qkvz"):  # Qwen3-Next lists all the parts of one key head together
            group = heads // key_heads
            wide = by_heads(key_heads, [key_size, key_size, group * value_size, group * value_size])
            narrow = (x + 2 * (shape.keys + shape.values) for x in by_heads(key_heads, [group] * 2))
            given = own.projection("in_proj_qkvz", "in_proj_ba", order=torch.cat([*wide, *narrow]))
        else:
            given = own.projection("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a")
        return given, self._recurrent(own, shape, 0, math.inf), own.projection("out_proj")

    def _mamba(self, own: Tensors) -> _Mixer:
        config = self._config
        sizes = (
            config.mamba_n_heads,
            config.mamba_n_groups,
            config.mamba_d_state,
            config.mamba_d_head,
        )
        limits = getattr(config, "time_step_limit", None) or (0, math.inf)
        mixer = self._recurrent(own, spec.RecurrentShape(False, *sizes), *limits)
        return own.projection("in_proj"), mixer, own.projection("out_proj")

    # Feed-forward parts

    def _dense(self, own: Tensors) -> Mlp | None:
        for name, gate_up, down in _MLPS:
            if (block := own.under(name)).find(gate_up[0]):
                return Mlp(
                    [x for name in gate_up for x in block.linears(name)], *block.linears(down)
                )
        return None

    def _experts(self, own: Tensors) -> spec.Experts | None:
        if not (router := own.find("mlp.gate", "block_sparse_moe.router")):
            return None
        block = own.under(router.partition(".")[0])
        gate_up, (down,) = (
            [Linear(x, None) for x in block.stored(f"experts.{name}_proj").parts]
            for name in ("gate_up", "down")
        )
        return spec.Experts(
            own.linears(router)[0],
            self._config.num_experts_per_tok,
            self._config.norm_topk_prob if self._family.may_not_renormalise else True,
            Mlp(gate_up, down),
            block.linears("shared_expert_gate")[0] if block.find("shared_expert_gate") else None,
        )
