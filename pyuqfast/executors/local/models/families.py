"""Which norm, MLP and rotary embedding each family of models has.

A family is a folder of ``transformers.models``. A layer that the table names is replaced by a
native kernel only once the two have given the same numbers.
"""

from typing import NamedTuple


class MLP(NamedTuple):
    """The names of a block's children, in the order in which they run."""

    projections: tuple[str, ...]  # the gate first, if there is one
    activation: str
    rest: tuple[str, ...]
    packed: bool = False  # one projection holds both the gate and its partner


class Family(NamedTuple):
    norm_offset: float | None = None  # RMS norm, which multiplies by this plus its weight
    mlp: MLP | None = None
    rotary: bool = False  # it pairs the halves of a head, or of a head's first part


_GATED = MLP(("gate_proj", "up_proj"), "act_fn", ("down_proj",))
_PACKED = MLP(("gate_up_proj",), "activation_fn", ("down_proj",), packed=True)

_TABLE = {
    Family(0, _GATED, rotary=True): """
        llama mistral ministral ministral3 qwen2 qwen2_moe qwen3 qwen3_moe smollm3 granite olmoe
        granite_swa deepseek_v3 deepseek_v32 exaone4 exaone_moe glm4_moe_lite hunyuan_v1_dense
        hunyuan_v1_moe hy_v3 hyperclovax aria axk1 axk2 cwm diffllama dots1 emu3 kolibri1
        kolibri1_1 mellum minicpm3 minicpm5_moe mllama solar_open youtu""",
    Family(0, rotary=True): """
        mixtral granitemoe granitemoe_swa granitemoeshared apertus apertus1p5 arcee bitnet jetmoe
        seed_oss""",
    Family(0, _GATED): """
        cohere2_moe deepseek_v2 dots3_note ernie4_5 ernie4_5_moe glm4_moe glm_moe_dsa hy_v4 laguna
        longcat_flash mimo_v2_flash""",
    Family(0): "gpt_oss minimax_m2",
    Family(1, _GATED, rotary=True): "gemma gemma2 gemma3 vaultgemma",
    Family(0, _PACKED, rotary=True): "phi3 phi4_multimodal",
    Family(0, _PACKED): "glm glm4",
    Family(None, _GATED, rotary=True): "afmoe cohere_compass flint hrm_text lara_mini stablelm",
    Family(None, _GATED): "cohere cohere2 flex_olmo gemma4 helium olmo olmo2 olmo3",
    Family(rotary=True): "dbrx dory gpt_neox jais2 persimmon phi phimoe starcoder2",
    Family(None, MLP(("c_fc",), "act", ("c_proj", "dropout"))): "gpt2",
}
_BY_MODULE = {
    f"transformers.models.{name}.modeling_{name}": family
    for family, names in _TABLE.items()
    for name in names.split()
}


# The families whose whole layer is one native call, and their norms in the order of decoder.h.
_LLAMA = "input_layernorm", None, None, None, "post_attention_layernorm", None
_PER_HEAD = "self_attn.q_norm", "self_attn.k_norm"
_SANDWICH = "post_attention_layernorm", "pre_feedforward_layernorm", "post_feedforward_layernorm"
_LAYER_NORMS: dict[str, tuple[str | None, ...]] = {
    **dict.fromkeys(["llama", "mistral", "ministral", "qwen2", "smollm3", "gemma"], _LLAMA),
    "qwen3": (_LLAMA[0], *_PER_HEAD, *_LLAMA[3:]),
    "gemma2": (*_LLAMA[:3], *_SANDWICH),
    "gemma3": (_LLAMA[0], *_PER_HEAD, *_SANDWICH),
}


def norms_of_layer(layer_class: type) -> tuple[str | None, ...] | None:
    package, _, name = layer_class.__module__.rpartition(".modeling_")
    return _LAYER_NORMS.get(name) if package == f"transformers.models.{name}" else None


def family_of(layer_class: type) -> Family:
    return _BY_MODULE.get(layer_class.__module__, Family())
