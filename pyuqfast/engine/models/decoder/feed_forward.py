"""Builds a layer's feed-forward part from its tensors."""

from torch import Tensor

from pyuqfast.engine.kernels.spec import Experts, FeedForward, Linear, Mlp, Norm, Router
from pyuqfast.engine.models.decoder.settings import Settings
from pyuqfast.engine.models.decoder.tensors import Tensors
from pyuqfast.errors import UnsupportedModelError

# The block, the gate with its partner, and the way down.
_GATED_MLPS = [
    ("mlp", ["gate_proj", "up_proj"], "down_proj"),
    ("mlp", ["gate_up_proj"], "down_proj"),
    ("mlp.shared_expert", ["gate_proj", "up_proj"], "down_proj"),
    ("shared_mlp", ["input_linear"], "output_linear"),
    ("feed_forward", ["w1", "w3"], "w2"),
]
_UNGATED_MLPS = "mixer", "mixer.shared_experts"
# Each router, and the experts that it chooses from.
ROUTERS = {
    "mlp.gate": "mlp.experts",
    "mlp.router": "mlp.experts",
    "block_sparse_moe.router": "block_sparse_moe.experts",
    "feed_forward.gate": "feed_forward.experts",
    "mixer.gate": "mixer.experts",
    "router.proj": "experts",
}
CHOICE_BIASES = "feed_forward.expert_bias", "mixer.gate.e_score_correction_bias"


def feed_forward_of(settings: Settings, own: Tensors, first_norm: str) -> FeedForward | None:
    dense = _dense(own)
    router = own.find(*ROUTERS)
    if dense is None and router is None:
        return None
    before = settings.norm(own, first_norm)
    after = settings.optional_norm(own, "post_feedforward_layernorm")
    if router is None:
        return FeedForward(before, dense, None, after)
    has_shared_gate = own.find("mlp.shared_expert_gate")
    experts = Experts(
        _router(settings, own, router, before),
        _stacked(settings, own.under(ROUTERS[router])),
        own.linears("mlp.shared_expert_gate")[0] if has_shared_gate else None,
        before=settings.optional_norm(own, "pre_feedforward_layernorm_2"),
        after=settings.optional_norm(own, "post_feedforward_layernorm_2"),
        after_dense=settings.optional_norm(own, "post_feedforward_layernorm_1"),
    )
    return FeedForward(before, dense, experts, after)


def _dense(own: Tensors) -> Mlp | None:
    for name, gate_up, down in _GATED_MLPS:
        block = own.under(name)
        if block.find(gate_up[0]):
            first_layers = [part for layer in gate_up for part in block.linears(layer)]
            return Mlp(first_layers, block.linears(down)[0])
    for name in _UNGATED_MLPS:
        block = own.under(name)
        if block.find("up_proj"):
            return Mlp(block.linears("up_proj"), block.linears("down_proj")[0], "ungated")
    return None


def _router(settings: Settings, own: Tensors, name: str, norm: Norm) -> Router:
    config = settings.config
    family = settings.family
    (linear,) = own.linears(name)
    renormalises = config.norm_topk_prob if family.may_not_renormalise else True
    router = Router(norm, linear, getattr(config, family.top_k), renormalises)
    if own.has("router.scale"):
        return router._replace(
            norm=norm._replace(weight=own.plain("router.scale")),
            logit_scale=config.hidden_size**-0.5,
            expert_scales=own.plain("router.per_expert_scale"),
        )
    if family.sigmoid_epsilon is None:
        return router
    if getattr(config, "topk_group", 1) < getattr(config, "n_group", 1):
        raise UnsupportedModelError("our decoder does not choose experts by groups")
    return router._replace(
        uses_sigmoid=True,
        choice_bias=next((own.plain(bias) for bias in CHOICE_BIASES if own.has(bias)), None),
        epsilon=family.sigmoid_epsilon,
        scale=config.routed_scaling_factor,
    )


def _stacked(settings: Settings, own: Tensors) -> Mlp:
    is_clamped = settings.family.has_clamped_experts

    def linears(name: str) -> list[Linear]:
        # A stored weight is [outputs, inputs] in every family, and a parameter is as its module's.
        is_transposed = is_clamped and own.is_a_parameter(name)
        weights = [own.plain(name).mT] if is_transposed else own.stored(name).parts
        bias = own.optional(f"{name}_bias")
        biases = _parted(bias, len(weights)) if bias is not None else [None] * len(weights)
        return [Linear(*pair) for pair in zip(weights, biases, strict=True)]

    (down,) = linears("down_proj")
    if own.has("up_proj"):
        return Mlp(linears("up_proj"), down, "ungated")
    gate_up = linears("gate_up_proj")
    return Mlp(gate_up, down, "interleaved" if is_clamped and len(gate_up) == 1 else "gated")


def _parted(interleaved: Tensor, parts: int) -> list[Tensor | None]:
    """A GGUF file has gpt-oss's gates apart from their partners, so the bias is parted too."""
    return [interleaved[:, first::parts].contiguous() for first in range(parts)]
