"""The shapes of real models, for benchmarks that can download nothing."""

import copy
import itertools
import string

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from pyuqfast.engine.kernels.quantised import Quantised
from pyuqfast.engine.models import compact
from pyuqfast.engine.models.loading import adopt

_FIELDS = ["model_type", "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"]
_FIELDS += ["num_attention_heads", "num_key_value_heads"]
SHAPES = {
    "random-135M": ("llama", 49152, 576, 1536, 30, 9, 3),  # SmolLM2
    "random-1.7B": ("llama", 49152, 2048, 8192, 24, 32, 32),  # SmolLM2
    "random-8B": ("llama", 128256, 4096, 14336, 32, 32, 8),  # Llama 3
    "random-experts": ("qwen3_moe", 151936, 2048, 6144, 12, 32, 4),  # Qwen3-30B-A3B, a quarter deep
    "random-small-experts": ("qwen3_moe", 49152, 1024, 6144, 24, 16, 8),  # Granite 3's 1B-A400M
    "random-hybrid": ("qwen3_5_text", 248320, 1024, 3584, 24, 8, 2),  # Qwen3.5-0.8B
    "random-9B-hybrid": ("qwen3_5_text", 248320, 4096, 12288, 32, 16, 4),  # Qwen3.5-9B
    "random-gemma-4": ("gemma4_text", 262144, 1536, 6144, 35, 8, 1),  # Gemma 4 E2B
    "random-gpt-oss": ("gpt_oss", 201088, 2880, 2880, 4, 64, 8),  # gpt-oss-20b, a sixth deep
}
_MORE = {
    "random-experts": {"head_dim": 128, "num_experts": 128, "moe_intermediate_size": 768},
    "random-small-experts": {
        "head_dim": 64,
        "num_experts": 32,
        "moe_intermediate_size": 512,
        "norm_topk_prob": True,
        "tie_word_embeddings": True,
    },
    "random-hybrid": {"linear_num_value_heads": 16, "tie_word_embeddings": True},
    "random-gemma-4": {
        "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7,
        "num_kv_shared_layers": 20,
        "use_double_wide_mlp": True,
        "final_logit_softcapping": 30.0,
    },
    "random-gpt-oss": {"num_local_experts": 32, "max_position_embeddings": 131072},
}
# What `make gpu-check` tries first: a shape, and the format of its weights.
ON_A_GPU = {
    "8B": ("random-8B", None),
    "8B-FP8": ("random-8B", "FP8"),
    "8B-Q8_0": ("random-8B", "Q8_0"),
    "9B-hybrid": ("random-9B-hybrid", None),
    "30B-A3B": ("random-experts", None),
}


def random_model(name: str, device: torch.device, dtype: torch.dtype, **changes):
    fields = dict(zip(_FIELDS, SHAPES[name], strict=True)) | _MORE.get(name, {}) | changes
    torch.manual_seed(0)
    with device:
        config = AutoConfig.for_model(**{"max_position_embeddings": 8192} | fields)
        return AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def with_quantised_layers(model, kind: str):
    """Return a model whose layers are in FP8 or Q8_0. Those of `model` are rounded alike."""

    def convert(name, weight):
        if weight.dim() != 2 or ".layers." not in name or weight.shape[1] % 128:
            return weight
        if kind == "FP8":
            blocks = weight.float().unflatten(1, (-1, 128))
            scales = blocks.abs().amax(-1) / 448
            codes = (blocks / scales[..., None]).flatten(1).to(torch.float8_e4m3fn)
            packed = Quantised(codes.view(torch.uint8), "FP8", scales, 128)
            weight.data = (codes.float() * scales.repeat_interleave(128, 1)).to(weight.dtype)
        else:
            packed = compact.to_q8_0(weight.detach().cpu())
            weight.data = packed.expanded(weight.dtype).to(weight.device)
        return packed

    return compact._rebuilt(model, AutoModelForCausalLM, model.dtype, model.device, convert)


def four_layers(name: str, device: torch.device, **changes):
    """Return one of `ON_A_GPU`, and a plain model that has the same numbers."""
    shape, kind = ON_A_GPU[name]
    plain = random_model(shape, device, torch.bfloat16, **{"num_hidden_layers": 4} | changes)
    return adopt(with_quantised_layers(plain, kind) if kind else plain), plain


def add_idle_keys(gemma):
    """Its released checkpoints have keys' weights in every layer, and ik_llama.cpp needs them."""
    owners = {}
    for layer in gemma.model.layers:
        attention = layer.self_attn
        owner = owners.setdefault(attention.layer_type, attention)
        for name in "k_proj", "v_proj", "k_norm":
            if not hasattr(attention, name):
                setattr(attention, name, copy.deepcopy(getattr(owner, name)))


def random_tokenizer(size: int):
    """Bytes, and then every word of two letters, of three and so on, up to `size` tokens."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    spelt = (itertools.product(string.ascii_lowercase, repeat=n) for n in itertools.count(2))
    words = [*map("".join, itertools.islice(itertools.chain.from_iterable(spelt), size - 256))]
    vocabulary = dict(zip(alphabet + words, itertools.count()))
    core = Tokenizer(models.BPE(vocabulary, [(word[:-1], word[-1]) for word in words]))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=core)
