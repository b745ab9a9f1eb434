"""Reads a decoder's spec from a transformers model of a known family.

A family is a folder of ``transformers.models``. The load-time trial then proves the spec against
the model's own forward pass.
"""

from typing import Any, NamedTuple

import torch
from torch import nn
from transformers.activations import ACT2CLS

from pyuqfast.errors import UnsupportedModelError
from pyuqfast.kernels.spec import Dense, Experts, Layer, Linear, Norm, Norms, Rotation, Spec
from pyuqfast.kernels.tiles import AttentionShape
from pyuqfast.models.info import ModelInfo
from pyuqfast.models.linear import is_plain_weight
from pyuqfast.models.view import is_hooked


class _Family(NamedTuple):
    norms: tuple[str | None, ...]  # the names of a layer's, in the order of `Norms`
    norm_offset: float = 0.0
    heeds_window: bool = False  # that of its config, in layers that name none of their own


_LLAMA = "input_layernorm", None, None, None, "post_attention_layernorm", None
_PER_HEAD = "input_layernorm", "self_attn.q_norm", "self_attn.k_norm"
_SANDWICH = "post_attention_layernorm", "pre_feedforward_layernorm", "post_feedforward_layernorm"
_LIKE_LLAMA = "granite", "llama", "ministral", "qwen2", "smollm3"
_FAMILIES = {
    **dict.fromkeys(_LIKE_LLAMA, _Family(_LLAMA)),
    **dict.fromkeys(["qwen3", "qwen3_moe"], _Family(_PER_HEAD + _LLAMA[3:])),
    **dict.fromkeys(["mistral", "mixtral", "phi3"], _Family(_LLAMA, heeds_window=True)),
    "gemma": _Family(_LLAMA, 1.0),
    "gemma2": _Family(_LLAMA[:3] + _SANDWICH, 1.0),
    "gemma3": _Family(_PER_HEAD + _SANDWICH, 1.0),
}
_BY_MODULE = {f"transformers.models.{n}.modeling_{n}": family for n, family in _FAMILIES.items()}
_ACTIVATIONS = {
    **dict.fromkeys([nn.SiLU, ACT2CLS["silu"]], "silu"),
    **dict.fromkeys([ACT2CLS["gelu_new"], ACT2CLS["gelu_pytorch_tanh"]], "gelu_tanh"),
}
_STOCK_CODE = ("torch.", "transformers.", "kernels.")


def trunk_of(model: nn.Module) -> Any:
    """The stack of layers of a known family, or None."""
    found = [m for m in model.modules() if type(m).__module__ in _BY_MODULE]
    return next((m for m in found if hasattr(m, "layers") and hasattr(m, "rotary_emb")), None)


def projections_of(block: Any, names: str) -> list[Any]:
    """For names such as "q k v": those projections, or the one that holds them all."""
    for packed in names.replace(" ", ""), names.replace(" ", "_"):
        if hasattr(block, f"{packed}_proj"):
            return [getattr(block, f"{packed}_proj")]
    return [getattr(block, f"{name}_proj", None) for name in names.split()]


def read_spec(model: ModelInfo) -> Spec:
    """Raises UnsupportedModelError, with the reason."""
    if (trunk := trunk_of(model.module)) is None:
        raise UnsupportedModelError("our decoder does not cover its family")
    _check_unaltered(model.module, trunk.embed_tokens)
    reader = _Reader(model, trunk)
    layers = [reader.layer(layer) for layer in trunk.layers[: trunk.config.num_hidden_layers]]
    kinds = {layer.rotation for layer in layers if layer.rotation is not None}
    return Spec(
        trunk.embed_tokens,
        getattr(trunk, "embedding_multiplier", 1.0),
        {kind: reader.rotation(kind) for kind in kinds},
        layers,
        reader.norm(trunk.norm),
    )


def _check_unaltered(model: nn.Module, embedding: nn.Module) -> None:
    """Our decoder calls the embedding, and would skip whatever was added anywhere else."""
    modules = set(model.modules()) - set(embedding.modules())
    if any(map(is_hooked, modules)):
        raise UnsupportedModelError("a hook watches the values inside it")
    for kind in {type(module) for module in modules}:
        if not _is_stock(kind.forward):
            raise UnsupportedModelError(f"{kind.__name__} runs code that is not transformers' own")
    if any("forward" in vars(module) for module in modules):
        raise UnsupportedModelError("the code of one of its layers has been replaced")


def _is_stock(function: Any) -> bool:
    home = getattr(function, "__globals__", {}).get("__name__", "")
    inner = getattr(function, "__wrapped__", None)
    return home.startswith(_STOCK_CODE) and (inner is None or _is_stock(inner))


class _Reader:
    def __init__(self, model: ModelInfo, trunk: Any) -> None:
        self._model, self._trunk, self._home = model, trunk, type(trunk).__module__
        self._family, self._where = _BY_MODULE[self._home], (model.device, model.dtype)

    def layer(self, layer: Any) -> Layer:
        attention, block = self._own(self._own(layer).self_attn), self._own(layer.mlp)
        config, size = self._trunk.config, attention.head_dim
        in_config = self._family.heeds_window and config.sliding_window
        window = getattr(attention, "sliding_window", in_config)
        cap = self._model.caps_attention and getattr(attention, "attn_logit_softcapping", None)
        heads = config.num_attention_heads, config.num_key_value_heads
        by_type = not hasattr(self._trunk.rotary_emb, "inv_freq")
        rotation = f"{attention.layer_type}_" if by_type else ""
        norms: list[Any] = [n and self.norm(layer.get_submodule(n)) for n in self._family.norms]
        owner = getattr(block, "experts", block)
        activation = type(getattr(owner, "act_fn", None) or owner.activation_fn)
        if activation not in _ACTIVATIONS:
            raise UnsupportedModelError(f"our decoder has no kernel for {activation.__name__}")
        return Layer(
            Norms(*norms),
            [*map(self._linear, projections_of(attention, "q k v"))],
            rotation if getattr(attention, "use_rope", True) else None,
            AttentionShape(*heads, size, size, window or 0, cap or 0.0, False),
            attention.scaling,
            self._linear(attention.o_proj),
            self._dense(block) if owner is block else self._experts(block),
            _ACTIVATIONS[activation],
            getattr(layer, "residual_multiplier", 1.0),
        )

    def rotation(self, kind: str) -> Rotation:
        rotary = self._own(self._trunk.rotary_emb)
        frequencies = getattr(rotary, f"{kind}inv_freq").to(self._model.device)
        return Rotation(frequencies, getattr(rotary, f"{kind}attention_scaling"))

    def norm(self, norm: Any) -> Norm:
        epsilon = getattr(self._own(norm), "variance_epsilon", None)
        weight = self._weight(norm.weight)
        return Norm(weight, norm.eps if epsilon is None else epsilon, self._family.norm_offset)

    def _dense(self, block: Any) -> Dense:
        gate_up = [*map(self._linear, projections_of(block, "gate up"))]
        return Dense(gate_up, self._linear(block.down_proj))

    def _experts(self, block: Any) -> Experts:
        router, experts = self._own(block.gate), self._own(block.experts)
        return Experts(
            self._weight(router.weight),
            router.top_k,
            getattr(router, "norm_topk_prob", True),
            self._weight(experts.gate_up_proj),
            self._weight(experts.down_proj),
        )

    def _linear(self, layer: Any) -> Linear:
        if type(layer) is not nn.Linear:
            raise UnsupportedModelError(f"it has a {type(layer).__name__} in place of a Linear")
        bias = None if layer.bias is None else self._weight(layer.bias)
        return Linear(self._weight(layer.weight), bias)

    def _weight(self, weight: torch.Tensor) -> torch.Tensor:
        if not is_plain_weight(weight) or (weight.device, weight.dtype) != self._where:
            raise UnsupportedModelError("its weights are quantised, or of mixed types or devices")
        return weight

    def _own(self, part: Any) -> Any:
        if type(part).__module__ != self._home:
            raise UnsupportedModelError(f"its {type(part).__name__} is not its family's own")
        return part
