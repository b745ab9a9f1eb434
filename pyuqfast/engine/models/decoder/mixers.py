"""Builds the layers' mixers from their tensors."""

import math
from typing import NamedTuple

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from pyuqfast.engine.kernels import spec
from pyuqfast.engine.kernels.spec import Norm, Projection
from pyuqfast.engine.kernels.tiles import AttentionShape
from pyuqfast.engine.models.decoder.settings import Settings
from pyuqfast.engine.models.decoder.tensors import Tensors, by_heads
from pyuqfast.errors import UnsupportedModelError

_MOST_FILTER_WIDTH = 8
# The settings that give Mamba-2's heads, its groups, its state's size and a head's, by its block.
_MAMBA_SIZES = {
    "mamba": ("mamba_n_heads", "mamba_n_groups", "mamba_d_state", "mamba_d_head"),
    "mixer": ("mamba_num_heads", "n_groups", "ssm_state_size", "mamba_head_dim"),
}


class Parts(NamedTuple):
    input: Projection
    mixer: spec.Mixer
    output: Projection


class _Keys(NamedTuple):
    """A layer that has keys and values of its own."""

    number: int
    heads: int


class Mixers:
    """Its layers must be asked for in order, since one may read the keys of an earlier one."""

    def __init__(self, settings: Settings, tensors: Tensors, *, caps_attention: bool) -> None:
        # With "vision", only the tokens of an image see each other both ways.
        if getattr(settings.config, "use_bidirectional_attention", None) in (True, "all"):
            raise UnsupportedModelError("its attention is not causal")
        self._settings = settings
        self._config = settings.config
        self._family = settings.family
        self._tensors = tensors
        self._caps_attention = caps_attention and settings.family.caps_attention
        self._last_keys: dict[str, _Keys] = {}  # by the type of layer
        self.rotations: dict[str, spec.Rotation] = {}

    def parts_of(self, own: Tensors, number: int) -> Parts | None:
        if own.has("linear_attn.A_log"):
            return self._delta_rule(own.under("linear_attn"))
        for block, sizes in _MAMBA_SIZES.items():
            if own.has(f"{block}.A_log"):
                return self._mamba(own.under(block), sizes)
        if own.find("conv.conv"):
            return self._short_convolution(own.under("conv"))
        for block in "self_attn", "mixer":
            if own.under(block).find("q_proj", "qkv_proj"):
                return self._attention(own.under(block), number)
        return None

    def _attention(self, own: Tensors, number: int) -> Parts:
        config = self._config
        family = self._family
        output = own.projection(own.find("out_proj") or "o_proj")
        heads = config.num_attention_heads
        size = output.parts[0].weight.shape[1] // heads
        kind = config.layer_types[number] if family.windows == "by type" else ""
        slides = family.windows == "all" or kind == "sliding_attention"
        window = config.sliding_window if slides else None
        cap = config.attn_logit_softcapping if self._caps_attention else None

        names = self._names_of_inputs(own, number, kind, size)
        keys = self._last_keys[kind]
        is_gated = len(names) == 3 and own.outputs("q_proj") == 2 * heads * size
        order = None
        if is_gated:  # each head's gates follow its query
            queries, gates = by_heads(heads, [size, size])
            others = 2 * heads * size + torch.arange(2 * keys.heads * size, device="cpu")
            order = torch.cat([queries, others, gates])
        key_norm = self._settings.optional_norm(own, "k_norm", "k_layernorm")
        value_norm = None
        if family.norms_values and key_norm:
            value_norm = Norm(torch.ones_like(key_norm.weight), key_norm.epsilon, 0.0)
        sinks = own.optional("sinks")
        skips_rotation = family.may_skip_rotation and not config.no_rope_layers[number]
        shape = AttentionShape(
            heads, keys.heads, size, size, window or 0, cap or 0.0, sinks is not None
        )
        mixer = spec.Attention(
            shape,
            self._score_scale(size),
            None if skips_rotation else self._rotation(kind),
            self._settings.optional_norm(own, "q_norm", "q_layernorm"),
            key_norm,
            is_gated,
            value_norm,
            sinks,
            None if keys.number == number else keys.number,
        )
        return Parts(own.projection(*names, order=order), mixer, output)

    def _names_of_inputs(self, own: Tensors, number: int, kind: str, size: int) -> list[str]:
        """Name the layer's projections, and note whether it has keys."""
        if own.find("qkv_proj"):
            self._last_keys[kind] = _Keys(number, self._config.num_key_value_heads)
            return ["qkv_proj"]
        if own.find("k_proj"):
            self._last_keys[kind] = _Keys(number, own.outputs("k_proj") // size)
            # In the larger Gemma 4 models, some layers take their values from their keys' weight.
            return ["q_proj", "k_proj", own.find("v_proj") or "k_proj"]
        if kind not in self._last_keys:
            raise UnsupportedModelError("it reads the keys of another model")
        return ["q_proj"]

    def _score_scale(self, head_size: int) -> float:
        if self._family.has_multipliers:
            return self._config.attention_multiplier
        if self._family.score_divisor == "query scalar":
            return self._config.query_pre_attn_scalar**-0.5
        return head_size**-0.5 if self._family.score_divisor == "head size" else 1.0

    def _rotation(self, layer_type: str) -> str | None:
        """Gemma has one for each type of layer, and Nemotron-H and some Granites have none."""
        kind = layer_type if self._tensors.has(f"rotary_emb.{layer_type}_inv_freq") else ""
        name = f"rotary_emb.{kind}_inv_freq" if kind else "rotary_emb.inv_freq"
        if not self._tensors.has(name):
            return None
        if kind in self.rotations:
            return kind
        parameters = self._config.rope_parameters[kind] if kind else self._config.rope_parameters
        scale = 1.0
        if parameters["rope_type"] != "default":
            method = ROPE_INIT_FUNCTIONS[parameters["rope_type"]]
            _, scale = method(self._config, layer_type=kind or None)
        growth = None
        if self._family.has_growing_queries:
            length = parameters["original_max_position_embeddings"]
            growth = spec.QueryGrowth(parameters["llama_4_scaling_beta"], length)
        frequencies = self._tensors.plain(name)
        axes = None
        if usual := self._family.image_sections:  # The three axes take turns at the first pairs.
            sections = parameters.get("mrope_section", usual)
            turns = [i % 3 if i < 3 * sections[i % 3] else 0 for i in range(len(frequencies))]
            axes = torch.tensor(turns, device=frequencies.device)
        self.rotations[kind] = spec.Rotation(frequencies, scale, growth, axes)
        return kind

    def _filter(self, own: Tensors, name: str) -> spec.Filter:
        weight = own.plain(f"{name}.weight")
        activation = getattr(self._config, "mamba_hidden_act", self._settings.activation)
        if not 2 <= weight.shape[-1] <= _MOST_FILTER_WIDTH or activation != "silu":
            raise UnsupportedModelError("our decoder has no kernel for its convolution")
        return spec.Filter(weight, own.optional(f"{name}.bias"))

    def _short_convolution(self, own: Tensors) -> Parts:
        mixer = spec.ShortConvolution(self._filter(own, "conv"))
        return Parts(own.projection("in_proj"), mixer, own.projection("out_proj"))

    def _recurrent(
        self, own: Tensors, shape: spec.RecurrentShape, *limits: float
    ) -> spec.Recurrent:
        vectors = own.plain("A_log"), own.plain("dt_bias"), own.optional("D")
        norm = self._settings.norm(own, "norm")._replace(offset=0.0)
        least, most = map(float, limits)
        return spec.Recurrent(shape, self._filter(own, "conv1d"), *vectors, least, most, norm)

    def _delta_rule(self, own: Tensors) -> Parts:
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
        return Parts(given, self._recurrent(own, shape, 0, math.inf), own.projection("out_proj"))

    def _mamba(self, own: Tensors, size_names: tuple[str, ...]) -> Parts:
        sizes = [getattr(self._config, name) for name in size_names]
        limits = getattr(self._config, "time_step_limit", None) or (0, math.inf)
        mixer = self._recurrent(own, spec.RecurrentShape(False, *sizes), *limits)
        return Parts(own.projection("in_proj"), mixer, own.projection("out_proj"))
