"""Checkpoints in FP8, scaled by block, by channel or by tensor. The weights stay in 8 bits.

Activations are not quantised, so their scales are not read.
"""

import copy
import re
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

from pyuqfast.engine.device import device_of
from pyuqfast.engine.kernels.quantised import FORMATS, Quantised
from pyuqfast.engine.kernels.spec import Stored, Weight
from pyuqfast.engine.models import stored, unused_weights
from pyuqfast.engine.models.decoder.families import FAMILIES
from pyuqfast.engine.models.identity import hash_of

# How checkpoints name what transformers' modules name otherwise.
_OLDER_NAMES = {
    "experts.gate_up_proj": "input_linear.weight",
    "experts.down_proj": "output_linear.weight",
    "router.weight": "router.layer.weight",
}
_OF_ONE_EXPERT = {
    "gate_up_proj": ["gate_proj w1", "up_proj w3"],
    "up_proj": ["up_proj"],
    "down_proj": ["down_proj w2"],
}
_OF_MODELOPT = "FP8", "FP8_PER_CHANNEL_PER_TOKEN"
_EMBEDDINGS = "embed_tokens.weight", "backbone.embeddings.weight"


def _schemes(config: Any) -> list[dict[str, Any]]:
    """How its weights are quantised, if all are in FP8. transformers loads any other kind."""
    how = getattr(config, "quantization_config", None) or {}
    if how.get("quant_method") in ("fp8", "fbgemm_fp8"):
        return [{"block_structure": how.get("weight_block_size")}]
    if how.get("quant_method") == "modelopt":
        return [{}] if how.get("quant_algo") in _OF_MODELOPT else []

    schemes = [group.get("weights") or {} for group in how.get("config_groups", {}).values()]
    is_fp8 = all(
        (x.get("type"), x.get("num_bits")) == ("float", 8) and not x.get("group_size")
        for x in schemes
    )
    is_plain = how.get("format") in ("float-quantized", "naive-quantized")
    return schemes if is_fp8 and is_plain and not how.get("transform_config") else []


def is_ours(config: Any, tensors: dict[str, Any]) -> bool:
    """ModelOpt may leave the config as it was, so that only the tensors show their type."""
    text = config.get_text_config()
    if text.model_type not in FAMILIES or type(text) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        return False
    if FAMILIES[text.model_type].has_clamped_experts:  # which are laid out in another way
        return False
    if getattr(config, "quantization_config", None):
        return bool(tensors and _schemes(config))
    return any(tensor.get_dtype().startswith("F8") for tensor in tensors.values())


def load(
    name: str, config: Any, tensors: dict[str, Any], device: torch.device, dtype: torch.dtype
) -> Any:
    """`tensors` are slices of the checkpoint's files."""
    block = next((x["block_structure"] for x in _schemes(config) if x.get("block_structure")), None)
    text = copy.deepcopy(config.get_text_config())
    vars(text).pop("quantization_config", None)
    is_tied = getattr(config, "tie_word_embeddings", getattr(text, "tie_word_embeddings", False))
    text.tie_word_embeddings = is_tied and not any(x.endswith("lm_head.weight") for x in tensors)
    model = stored.empty_model(text, dtype)
    reader = _Reader(tensors, block, name, device)
    stored.fill(model, reader, name, device, keeps_formats=device_of(device).reads_quantised())
    idle = getattr(model.model, "_keys_to_ignore_on_load_unexpected", None) or ()
    unread = [key for key in reader.unread if not any(re.search(x, key) for x in idle)]
    unused_weights.refuse(name, unread, config)
    stored.note_origin(
        model,
        name,
        reader.hashes,
        "FP8, kept in 8 bits" if reader.is_kept else "FP8, some of it expanded",
    )
    return model


class _Reader:
    def __init__(
        self, tensors: dict[str, Any], block: list[int] | None, name: str, device: torch.device
    ) -> None:
        self._tensors = tensors
        self._block = block
        self._name = name
        # A checkpoint that also has vision keeps its text model under a longer name.
        embeddings = (key for key in tensors if key.endswith(_EMBEDDINGS) and "mtp" not in key)
        embedding = next(embeddings, f"model.{_EMBEDDINGS[0]}")
        self._prefix = re.sub(r"\w+\.weight$", "", embedding)
        self.is_kept = device_of(device).reads_quantised()
        self.unread = set(tensors)
        self.hashes: list[Tensor] = []  # of what has been read, which may then leave the host

    def __call__(self, name: str) -> Stored | None:
        if not name.startswith("model."):
            key = next((x for x in self._tensors if x.endswith(name)), None)
            return Stored([self._weight(key)]) if key else None
        own = self._prefix + name.removeprefix("model.")
        keys = [own, own.replace(".mlp.", ".block_sparse_moe.")]
        keys += [own.replace(new, old) for new, old in _OLDER_NAMES.items()]
        if key := next((x for x in keys if x in self._tensors), None):
            return Stored([self._weight(key)])
        stems = [x.rpartition(".")[0] for x in keys[:2]]
        ending = own.rpartition(".")[2]
        parts = [self._experts(stems, names.split()) for names in _OF_ONE_EXPERT.get(ending, ())]
        return (
            Stored([x for x in parts if x is not None]) if parts and parts[0] is not None else None
        )

    def _experts(self, stems: list[str], names: list[str]) -> Weight | None:
        pattern = re.compile(
            rf"(?:{'|'.join(map(re.escape, stems))})\.(\d+)\.(?:{'|'.join(names)})\.weight"
        )
        numbered = sorted(
            (int(found[1]), x) for x in self._tensors if (found := pattern.fullmatch(x))
        )
        each: list[Any] = [self._weight(key) for _, key in numbered]
        if not all(isinstance(one, Quantised) for one in each):
            return torch.stack(
                [x.expanded(torch.float32) if isinstance(x, Quantised) else x for x in each]
            )
        data, scales = ([getattr(one, part) for one in each] for part in ("data", "scales"))
        return replace(each[0], data=torch.cat(data), scales=torch.cat(scales)) if each else None

    def _read(self, key: str) -> Tensor:
        values = self._tensors[key][...]
        self.unread.discard(key)
        self.hashes.append(torch.tensor([*bytes.fromhex(hash_of(values))], dtype=torch.uint8))
        return values

    def _weight(self, key: str) -> Weight:
        values = self._read(key)
        if values.itemsize > 1:
            return values
        of_scales = next(
            (x for x in (f"{key}_scale_inv", f"{key}_scale") if x in self._tensors), None
        )
        if values.dtype != torch.float8_e4m3fn or of_scales is None:
            raise ValueError(f"{key} in {self._name} is not FP8 of the kind E4M3 with a scale")
        *stack, rows, columns = values.shape
        scales = self._read(of_scales).float()
        scales = scales.reshape(*stack, -1, scales.shape[-1] if scales.dim() == values.dim() else 1)
        is_by_block = self._block and scales.shape[-2:] != (rows, 1) and scales.shape[-2:] != (1, 1)
        height, width = (
            self._block if self._block and is_by_block else (rows // scales.shape[-2], columns)
        )
        if scales.shape[-2:] != (-(-rows // max(height, 1)), -(-columns // width)):
            raise ValueError(f"{of_scales} in {self._name} does not fit its weight")
        scales = scales.repeat_interleave(height, -2)[..., :rows, :]
        if columns % FORMATS["FP8"][0] == width % FORMATS["FP8"][0] == 0:
            return Quantised(
                values.view(torch.uint8).flatten(0, -2),
                "FP8",
                scales.flatten(0, -2).contiguous(),
                width,
            )
        self.is_kept = False
        return values.float() * scales.repeat_interleave(width, -1)[..., :columns]
