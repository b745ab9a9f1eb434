"""The families that our decoder runs, and what their tensors' names do not say about them."""

from typing import Literal, NamedTuple


class Family(NamedTuple):
    norm_offset: float = 0.0
    # The layers that heed the config's `sliding_window`.
    windows: Literal["none", "all", "by type"] = "none"
    has_multipliers: bool = False  # Granite's, for the embedding, attention and the residual
    has_query_scalar: bool = False  # Gemma's `query_pre_attn_scalar`
    caps_attention: bool = False
    may_skip_rotation: bool = False  # in the layers that `no_rope_layers` names
    may_not_renormalise: bool = False  # its experts' weights, if `norm_topk_prob` is off


_GRANITES = "granite", "granitemoe", "granitemoehybrid", "granitemoeshared"

# By the `model_type` of the text model's config.
FAMILIES = {
    **dict.fromkeys(["llama", "lfm2", "qwen3_vl_text"], Family()),
    **dict.fromkeys(["mistral", "mixtral", "phi3"], Family(windows="all")),
    **dict.fromkeys(["ministral", "qwen2", "qwen3"], Family(windows="by type")),
    **dict.fromkeys(_GRANITES, Family(has_multipliers=True)),
    **dict.fromkeys(["gemma", "qwen3_5_text", "qwen3_5_moe_text"], Family(norm_offset=1.0)),
    "gemma2": Family(1.0, "by type", has_query_scalar=True, caps_attention=True),
    "gemma3_text": Family(1.0, "by type", has_query_scalar=True),
    "qwen2_moe": Family(windows="by type", may_not_renormalise=True),
    "qwen3_moe": Family(windows="all", may_not_renormalise=True),
    "qwen3_next": Family(norm_offset=1.0, may_not_renormalise=True),
    "smollm3": Family(windows="by type", may_skip_rotation=True),
}
