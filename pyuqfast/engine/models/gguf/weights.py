"""A GGUF file's tensors under transformers' names, with what llama.cpp's converter did undone."""

import re
from collections import defaultdict
from collections.abc import Collection
from typing import Any

import gguf
import numpy as np
import torch
from torch import Tensor

from pyuqfast.engine.kernels.quantised import FORMATS, Quantised
from pyuqfast.engine.kernels.spec import Stored, Weight
from pyuqfast.engine.models.decoder.families import FAMILIES
from pyuqfast.engine.models.decoder.feed_forward import CHOICE_BIASES, ROUTERS
from pyuqfast.engine.models.decoder.tensors import by_heads
from pyuqfast.engine.models.gguf import levels
from pyuqfast.engine.models.gguf.file import Entry, GgufFile, damaged
from pyuqfast.engine.models.gguf.rotation import PAIRS_NEIGHBOURS
from pyuqfast.errors import ModelFileError

PLAIN_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_NORMAL_TOKEN = 1
_ZEROS = 64  # bytes
_MIXERS = "linear_attn", "mamba"


def _of_experts(*weights: str) -> str:
    return " ".join(f"{block}.{weight}" for block in ROUTERS.values() for weight in weights)


# A tensor goes to the first of its places that the model has. Those that share one are in order.
_PLACES = {
    "token_embd": "model.embed_tokens model.embeddings",
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
    "token_embd_norm": "model.embedding_norm",
    "output_norm": "model.norm model.embedding_norm model.norm_f",
    "output": "lm_head",
    "attn_norm": "input_layernorm operator_norm norm",
    "attn_q": "self_attn.q_proj mixer.q_proj",
    "attn_k": "self_attn.k_proj mixer.k_proj",
    "attn_v": "self_attn.v_proj mixer.v_proj",
    "attn_sinks": "self_attn.sinks",
    "attn_qkv": "self_attn.qkv_proj linear_attn.in_proj_qkv linear_attn.in_proj_qkvz",
    "attn_gate": "linear_attn.in_proj_z linear_attn.in_proj_qkvz",
    "attn_q_norm": "self_attn.q_norm self_attn.q_layernorm",
    "attn_k_norm": "self_attn.k_norm self_attn.k_layernorm",
    "attn_output": "self_attn.o_proj self_attn.out_proj mixer.o_proj",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm ffn_norm post_attention_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    "layer_output_scale": "layer_scalar",
    "ffn_gate": "mlp.gate_proj feed_forward.w1 shared_mlp.input_linear",
    "ffn_up": "mlp.up_proj mlp.gate_up_proj feed_forward.w3 shared_mlp.input_linear mixer.up_proj",
    "ffn_down": "mlp.down_proj feed_forward.w2 shared_mlp.output_linear mixer.down_proj",
    "ffn_gate_inp": " ".join(ROUTERS),
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    "exp_probs_b": " ".join(CHOICE_BIASES),
    "ffn_gate_exps": _of_experts("gate_up_proj"),
    "ffn_up_exps": _of_experts("gate_up_proj", "up_proj"),
    "ffn_gate_up_exps": _of_experts("gate_up_proj"),
    "ffn_down_exps": _of_experts("down_proj"),
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    "ffn_gate_shexp": "mlp.shared_expert.gate_proj shared_mlp.input_linear",
    "ffn_up_shexp": (
        "mlp.shared_expert.up_proj shared_mlp.input_linear mixer.shared_experts.up_proj"
    ),
    "ffn_down_shexp": (
        "mlp.shared_expert.down_proj shared_mlp.output_linear mixer.shared_experts.down_proj"
    ),
    "ssm_in": "mamba.in_proj mixer.in_proj linear_attn.in_proj_qkvz",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_ba": "linear_attn.in_proj_ba",
    "ssm_conv1d": "linear_attn.conv1d mamba.conv1d mixer.conv1d",
    "ssm_a": "linear_attn.A_log mamba.A_log mixer.A_log",
    "ssm_dt": "linear_attn.dt_bias mamba.dt_bias mixer.dt_bias",
    "ssm_d": "mamba.D mixer.D",
    "ssm_norm": "linear_attn.norm mamba.norm mixer.norm",
    "ssm_out": "linear_attn.out_proj mamba.out_proj mixer.out_proj",
    "shortconv.in_proj": "conv.in_proj",
    "shortconv.conv": "conv.conv",
    "shortconv.out_proj": "conv.out_proj",
}
_OF_THE_ROTATION = "rope_freqs", "rope_factors_long", "rope_factors_short"
_OF_KEYS = "attn_k", "attn_v", "attn_k_norm"
_NAME = re.compile(r"(?:blk\.(\d+)\.)?(.+?)(\.weight|\.bias)?")


def raw_bytes(entry: Entry) -> Tensor:
    return torch.frombuffer(entry.data, dtype=torch.uint8)


def check_written(file: GgufFile, name: str) -> None:
    """Refuse a file that a download gave its full length, and then left partly filled with zeros.

    A real weight ends in zeros only where it is a bias, rows that pad the vocabulary, or the output
    of a layer that was added and never trained.
    """
    kinds = file.metadata.get("tokenizer.ggml.token_type", [])
    used_rows = max((i + 1 for i, kind in enumerate(kinds) if kind == _NORMAL_TOKEN), default=0)
    last = next(reversed(file.tensors), None)
    for label, (shape, _, data) in file.tensors.items():
        if label in ("token_embd.weight", "output.weight") and 0 < used_rows <= shape[0]:
            data = data[: len(data) // shape[0] * used_rows]
        may_be_zero = label.endswith((".bias", "attn_output.weight", "ffn_down.weight"))
        is_a_matrix = len(shape) > 1 and label.endswith(".weight")
        is_tested = not may_be_zero or (label == last and is_a_matrix)
        if is_tested and not any(data[-_ZEROS:]):
            raise damaged(name, f"{label} ends in zeros, as where a download did not finish")


def weight_of(entry: Entry) -> Weight:
    """Return a tensor where it lies in the file, or else repacked, or else expanded."""
    if (kind := entry.type.name) in PLAIN_DTYPES:
        return raw_bytes(entry).view(PLAIN_DTYPES[kind]).view(entry.shape)
    rows = raw_bytes(entry).view(int(np.prod(entry.shape[:-1])), -1)
    if kind in FORMATS:
        return Quantised(rows, kind)
    if kind in levels.OF_TYPES:
        return levels.repacked(rows, entry.type)
    try:
        return torch.from_numpy(gguf.dequantize(rows.numpy(), entry.type)).view(entry.shape)
    except NotImplementedError:
        raise ModelFileError(
            f"Neither we nor the gguf package can read weights of type {kind}."
        ) from None


class Weights:
    """`names` are the model's parameters and buffers. Each is read when it is asked for."""

    def __init__(self, file: GgufFile, config: Any, names: Collection[str], name: str) -> None:
        self._file = file
        self._config = config
        self.entries: dict[str, list[Entry]] = defaultdict(list)
        parsed = [(*found.groups(""), x) for x in file.tensors if (found := _NAME.fullmatch(x))]
        rank = {stem: number for number, stem in enumerate(_PLACES)}
        first_sharing = config.num_hidden_layers - file.setting("attention.shared_kv_layers", 0)
        for layer, stem, ending, whole in sorted(parsed, key=lambda x: rank.get(x[1], -1)):
            is_for_drafts = (
                config.num_hidden_layers <= int(layer or 0) < file.setting("block_count")
            )
            # Gemma 4's checkpoints hold keys' weights even for the layers that read another's keys.
            is_idle = stem in _OF_KEYS and int(layer or 0) >= first_sharing
            if stem in _OF_THE_ROTATION or is_for_drafts or is_idle:
                continue
            endings = (".bias", "_bias", "") if ending == ".bias" else (ending, "")
            prefix = f"model.layers.{layer}." if layer else ""
            places = (prefix + x + end for x in _PLACES.get(stem, "").split() for end in endings)
            if (place := next((x for x in places if x in names), None)) is None:
                raise ModelFileError(
                    f"{name} holds {whole}, which its architecture has no place for."
                )
            self.entries[place].append(file.tensors[whole])

    def __call__(self, name: str) -> Stored | None:
        if name not in self.entries:
            return None
        parts = [*map(weight_of, self.entries[name])]
        own = name.split(".", 3)[-1]
        if isinstance(values := parts[0], Tensor):
            is_mixers = own.startswith(_MIXERS)
            if own.endswith("A_log"):
                parts = [values.float().neg().log()]
            elif name.endswith("norm.weight") and not is_mixers:
                parts = [values.float() - FAMILIES[self._config.model_type].norm_offset]
        return Stored(parts, *self._orders(own, len(parts)))

    def _orders(self, name: str, parts: int) -> tuple[Tensor | None, Tensor | None]:
        """Return the orders of a weight's rows and columns, where the converter changed them."""
        config = self._config
        architecture = self._file.architecture
        if architecture in PAIRS_NEIGHBOURS and name.startswith(
            ("self_attn.q_proj", "self_attn.k_proj")
        ):
            heads = config.num_attention_heads if "q_proj" in name else config.num_key_value_heads
            return _regrouped(heads, config.head_dim // 2, 2, 1), None
        if not name.startswith("linear_attn."):
            return None, None
        key_heads = config.linear_num_key_heads
        size = config.linear_value_head_dim
        group = config.linear_num_value_heads // key_heads
        key_size = config.linear_key_head_dim
        if architecture == "qwen3next":  # whose converter takes the parts out of their key heads
            sizes = [key_size, key_size, group * size, group * size]
            return torch.cat(by_heads(key_heads, sizes)).argsort() if parts == 2 else None, None
        if group == 1:
            return None, None
        # Qwen3.5's converter lets the key heads take turns among the value heads.
        heads, values = (_regrouped(1, group, key_heads, each) for each in (1, size))
        keys = torch.arange(2 * key_heads * key_size)
        rows = dict.fromkeys(["in_proj_a", "in_proj_b", "A_log", "dt_bias"], heads)
        rows |= dict.fromkeys(["in_proj_qkv", "conv1d"], torch.cat([keys, len(keys) + values]))
        layer = name.split(".")[1]
        return (rows | {"in_proj_z": values}).get(layer), values if layer == "out_proj" else None


def _regrouped(outer: int, first: int, second: int, inner: int) -> Tensor:
    """The order that reads an array [outer, first, second, inner] with the middle two swapped."""
    return (
        torch.arange(outer * first * second * inner)
        .view(outer, first, second, inner)
        .transpose(1, 2)
        .flatten()
    )
