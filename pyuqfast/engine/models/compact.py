"""Models whose weights take fewer bits in memory than the numbers that they compute in.

A checkpoint is loaded in its own dtype, which maps its file and copies nothing. A second model is
then built in the dtype to compute in, and takes those weights as they are, or quantised.
"""

import copy
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
)
from transformers.pytorch_utils import Conv1D

from pyuqfast.engine.device import device_of
from pyuqfast.engine.kernels.quantised import FORMATS, Quantised
from pyuqfast.engine.kernels.spec import Stored, Weight
from pyuqfast.engine.models import identity, stored, stored_experts
from pyuqfast.errors import UnsupportedModelError, first_sentence

_FILE_DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
# These choose among experts, where a small error would make a large one.
_ROUTER = re.compile(r"\.(?:gate|router|shared_expert_gate)\.")
_BLOCKS_AT_ONCE = 1 << 13  # Their temporaries stay in the cache.


def own_dtype(tensors: Mapping[str, Any]) -> torch.dtype:
    """Return the dtype of a checkpoint's largest tensor. `tensors` are slices of its files."""
    if not tensors:
        return torch.float32
    largest = max(tensors.values(), key=lambda tensor: torch.Size(tensor.get_shape()).numel())
    return _FILE_DTYPES.get(largest.get_dtype(), torch.float32)


def restore_other_dtypes(model: nn.Module, tensors: Mapping[str, Any], unused: set[str]) -> None:
    """Read again the few tensors that the file has in another dtype, since loading rounded them."""
    usual = own_dtype(tensors)
    named = dict(model.named_parameters()) | dict(model.named_buffers())
    by_ending = {_without_wrappers(name): tensor for name, tensor in named.items()}
    for key, piece in tensors.items():
        if _FILE_DTYPES.get(piece.get_dtype(), usual) == usual or key in unused:
            continue
        tensor = by_ending.get(_without_wrappers(key))
        if tensor is None or list(tensor.shape) != piece.get_shape():
            raise UnsupportedModelError(f"{key} is of another dtype than the rest")
        tensor.data = piece[...]


def _without_wrappers(name: str) -> str:
    return re.sub(r"^(?:(?:language_)?model\.)+", "", name)


def widened(loaded: Any, auto: Any) -> Any:
    """Return a model that computes in float32, on the 16-bit weights of `loaded`."""
    model = _rebuilt(loaded, auto, torch.float32, loaded.device, lambda _, weight: weight)
    dtype = str(loaded.dtype).removeprefix("torch.")
    formats = f"{dtype}, widened to float32 as it is read"
    stored.note_origin(model, loaded.name_or_path, identity.tensors_of(loaded), formats)
    return model


def float32_twin(model: Any) -> Any:
    """Return a model that computes in float32 on the weights of `model`, in whatever format."""
    causal: Any = MODEL_FOR_CAUSAL_LM_MAPPING.get(type(model.config), None)
    auto = AutoModelForCausalLM if type(model) is causal else AutoModelForImageTextToText
    return _rebuilt(model, auto, torch.float32, model.device, lambda _, weight: weight)


def quantised(loaded: Any, auto: Any, dtype: torch.dtype, device: torch.device) -> Any:
    """Return a model that computes in `dtype`, on the weights of `loaded` in Q8_0."""
    tensors: list[Tensor] = []

    def convert(name: str, weight: Tensor) -> Weight:
        module = loaded.get_submodule(name.rpartition(".")[0])
        matrix = weight.t() if isinstance(module, Conv1D) else weight
        if not _gains_from_quantising(loaded, module, name, matrix):
            tensors.append(weight.detach().clone())  # so that nothing holds on to the mapped file
            return tensors[-1]
        result = to_q8_0(matrix.detach().flatten(0, -2))
        tensors.append(result.data)
        return result

    model = _rebuilt(loaded, auto, dtype, device, convert)
    is_kept = device_of(device).reads_quantised()
    formats = f"Q8_0, quantised as it was loaded{'' if is_kept else ', and then expanded'}"
    tensors += [buffer.clone() for buffer in stored.saved_buffers(loaded).values()]
    stored.note_origin(model, loaded.name_or_path, tensors, formats, quantize="q8_0")
    return model


def _gains_from_quantising(model: Any, module: nn.Module, name: str, matrix: Tensor) -> bool:
    block_size, _ = FORMATS["Q8_0"]
    if matrix.dim() < 2 or matrix.shape[-1] % block_size or _ROUTER.search(name):
        return False
    if name.endswith("bias"):  # which is a matrix for experts
        return False
    is_of_tokens = module is model.get_input_embeddings() or "embed_tokens" in name
    if isinstance(module, nn.Embedding) and not is_of_tokens:
        return False  # It is a small table of positions, which no product reads.
    return isinstance(module, Conv1D) or stored.has_stored_form(module, model.config)


def to_q8_0(matrix: Tensor) -> Quantised:
    """Quantise a matrix to the bytes that llama.cpp gives it."""
    block_size, block_bytes = FORMATS["Q8_0"]
    blocks = matrix.reshape(-1, block_size)
    data = torch.empty((len(blocks), block_bytes), dtype=torch.uint8)
    for some, packed in zip(
        blocks.split(_BLOCKS_AT_ONCE), data.split(_BLOCKS_AT_ONCE), strict=True
    ):
        values = some.float()
        scales = values.abs().amax(1, keepdim=True) / 127
        steps = values * torch.where(scales == 0, 0, 1 / scales)
        rounded = (2 * steps).trunc_().sub_(steps.trunc_())  # Halves go away from zero.
        packed[:, :2] = scales.half().view(torch.uint8)
        packed[:, 2:] = rounded.to(torch.int8).view(torch.uint8)
    return Quantised(data.view(len(matrix), -1), "Q8_0")


def _rebuilt(
    loaded: Any,
    auto: Any,
    dtype: torch.dtype,
    device: torch.device,
    convert: Callable[[str, Tensor], Weight],
) -> Any:
    attention = loaded.config._attn_implementation  # noqa: SLF001
    model = stored.empty_model(copy.deepcopy(loaded.config), dtype, auto, attention)
    for path, module in loaded.named_modules():
        dropped = [name for name, child in vars(module)["_modules"].items() if child is None]
        for name in dropped:
            setattr(model.get_submodule(path), name, None)
    buffers = stored.saved_buffers(loaded)
    model.generation_config = loaded.generation_config

    def read(name: str) -> Stored:
        if name in buffers:
            return Stored([buffers[name]])
        path, _, own = name.rpartition(".")
        module = loaded.get_submodule(path)
        weight = getattr(module, own)
        if not isinstance(weight, Tensor):  # It is stored already.
            return weight if isinstance(weight, Stored) else Stored([weight])
        is_transposed = stored_experts.is_transposed(module, own)
        return Stored([convert(name, weight.mT if is_transposed else weight)])

    keeps_formats = device_of(device).reads_quantised()
    stored.fill(model, read, loaded.name_or_path, device, keeps_formats=keeps_formats)
    if not stored.is_of_a_known_family(model.config):
        _check_that_it_runs(model, device)
    return model


def _check_that_it_runs(model: Any, device: torch.device) -> None:
    """Some families read a layer's weight themselves, and expect a tensor of their own dtype."""
    token = torch.zeros((1, 1), dtype=torch.int64, device=device)
    try:
        with torch.inference_mode():
            model(input_ids=token.repeat(1, 2), use_cache=False)
            model(input_ids=token, use_cache=True)
    except Exception as cause:  # models raise every kind
        reason = f"its code reads its layers' weights itself ({first_sentence(cause)})"
        raise UnsupportedModelError(reason) from cause
