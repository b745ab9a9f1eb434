"""The families that our decoder runs, and what their tensors' names do not say about them."""

from typing import Literal, NamedTuple


class Family(NamedTuple):
    # These name settings of its config.
    epsilon: str = "rms_norm_eps"
    activation: str = "hidden_act"
    top_k: str = "num_experts_per_tok"

    norm_offset: float = 0.0
    has_multipliers: bool = False  # Granite's, for the embedding, attention and the residual

    # The layers that heed the config's `sliding_window`.
    windows: Literal["none", "all", "by type"] = "none"
    # What the scores are divided by, under a root. Gemma 2's is `query_pre_attn_scalar`.
    score_divisor: Literal["head size", "query scalar", "one"] = "head size"
    caps_attention: bool = False
    may_skip_rotation: bool = False  # in the layers that `no_rope_layers` names
    norms_values: bool = False  # of each head, with no weight
    has_growing_queries: bool = False
    # How many pairs turn with an image's time, row and column, unless `mrope_section` says.
    image_sections: tuple[int, int, int] | None = None

    may_not_renormalise: bool = False  # its experts' weights, if `norm_topk_prob` is off
    # With this, the router's scores are sigmoids, and this is added to their sum.
    sigmoid_epsilon: float | None = None
    has_clamped_experts: bool = False  # which also hold their weights transposed and interleaved

    is_cpu_only: bool = False  # Its layers need something that our GPU kernels lack.


_GRANITES = "granite", "granitemoe", "granitemoehybrid", "granitemoeshared"
_QWEN_3_5 = Family(norm_offset=1.0, image_sections=(11, 11, 10))
_GEMMA_3 = Family(
    activation="hidden_activation", norm_offset=1.0, windows="by type", score_divisor="query scalar"
)
_GEMMA_4 = Family(
    activation="hidden_activation",
    top_k="top_k_experts",
    windows="by type",
    score_divisor="one",
    norms_values=True,
    is_cpu_only=True,
)

# By the `model_type` of the text model's config.
FAMILIES = {
    "llama": Family(),
    **dict.fromkeys(["qwen3_vl_text", "qwen3_vl_moe_text"], Family(image_sections=(24, 20, 20))),
    **dict.fromkeys(["mistral", "mixtral", "phi3"], Family(windows="all")),
    **dict.fromkeys(["ministral", "qwen2", "qwen3"], Family(windows="by type")),
    **dict.fromkeys(_GRANITES, Family(has_multipliers=True)),
    **dict.fromkeys(["qwen3_5_text", "qwen3_5_moe_text"], _QWEN_3_5),
    "gemma": Family(norm_offset=1.0),
    "gemma2": _GEMMA_3._replace(caps_attention=True),
    "gemma3_text": _GEMMA_3,
    "gemma4_text": _GEMMA_4,
    "gemma4_unified_text": _GEMMA_4,
    "gpt_oss": Family(windows="by type", has_clamped_experts=True, is_cpu_only=True),
    "lfm2": Family(epsilon="norm_eps"),
    "lfm2_moe": Family(
        epsilon="norm_eps", may_not_renormalise=True, sigmoid_epsilon=1e-6, is_cpu_only=True
    ),
    "ministral3": Family(windows="all", has_growing_queries=True, is_cpu_only=True),
    "nemotron_h": Family(
        epsilon="layer_norm_epsilon",
        activation="mlp_hidden_act",
        may_not_renormalise=True,
        sigmoid_epsilon=1e-20,
        is_cpu_only=True,
    ),
    "qwen2_moe": Family(windows="by type", may_not_renormalise=True),
    "qwen3_moe": Family(windows="all", may_not_renormalise=True),
    "qwen3_next": Family(norm_offset=1.0, may_not_renormalise=True),
    "smollm3": Family(windows="by type", may_skip_rotation=True),
}
