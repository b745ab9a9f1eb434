"""Puts a model and its tokenizer together from a GGUF file."""

import re
from collections import Counter
from typing import Any

import torch

from pyuqfast.engine.device import device_of
from pyuqfast.engine.kernels.quantised import FORMATS
from pyuqfast.engine.models import stored
from pyuqfast.engine.models.gguf import finding, levels, ollama, rotation, weights
from pyuqfast.engine.models.gguf.config import config_of
from pyuqfast.engine.models.gguf.file import GgufFile, header_faults
from pyuqfast.engine.models.gguf.tokenizer import end_ids, tokenizer_of
from pyuqfast.errors import ModelFileError

_FOR_CHAT = re.compile(r"\b(?:instruct|chat|it)\b", re.I)


def load(
    name: str, device: torch.device, dtype: torch.dtype | None, hub: dict[str, Any]
) -> tuple[Any, Any]:
    file = GgufFile(finding.files_of(name, hub))
    dtype = dtype or _default_dtype(file, device)
    with header_faults(name):
        if is_ollamas := ollama.is_a_blob(file):
            ollama.translate(file, name)
        config = config_of(file, name)
        tokenizer = tokenizer_of(file, name)
        _check_tokenizer(file, tokenizer, config, name, is_ollamas=is_ollamas)
        weights.check_written(file, name)
        model = stored.empty_model(config, dtype)
        names = {*dict(model.named_parameters()), *stored.saved_buffers(model)}
        read = weights.Weights(file, config, names, name)
        stored.fill(model, read, name, device, keeps_formats=device_of(device).reads_quantised())
        rotation.set_frequencies(model, file, name)
    model.generation_config.eos_token_id = end_ids(file)
    tensors = [weights.raw_bytes(file.tensors[x]) for x in sorted(file.tensors)]
    stored.note_origin(model, name, tensors, _in_words(file, device, dtype))
    return model, tokenizer


def _default_dtype(file: GgufFile, device: torch.device) -> torch.dtype:
    hardware = device_of(device)
    kinds = {entry.type.name for entry in file.tensors.values()}
    is_quantised = bool(kinds & {*FORMATS, *levels.OF_TYPES})
    return hardware.fastest_quantised_dtype() if is_quantised else hardware.fastest_dtype()


def _check_tokenizer(
    file: GgufFile, tokenizer: Any, config: Any, name: str, *, is_ollamas: bool
) -> None:
    if len(tokenizer) > config.vocab_size:
        raise ModelFileError(
            f"{name} has {len(tokenizer):,} tokens, and embeddings for {config.vocab_size:,}."
        )
    # Ollama keeps a model's template in a file of its own, and in another language.
    described = " ".join(str(file.metadata.get(f"general.{x}", "")) for x in ("name", "finetune"))
    if not tokenizer.chat_template and (is_ollamas or _FOR_CHAT.search(described)):
        raise ModelFileError(
            f"{name} seems to be a chat model, and holds no chat template. As a base model it "
            "would get a prompt that it was not trained on: use a file that has the template."
        )


def _in_words(file: GgufFile, device: torch.device, dtype: torch.dtype) -> str:
    """Say what became of each type of matrix."""
    counts = Counter(
        x.type.name for name, x in file.tensors.items() if len(x.shape) > 1 and x.type.name != "F32"
    )
    fates = (
        f"{count} in {kind}, {_fate(kind, device, dtype)}" for kind, count in counts.most_common()
    )
    return f"GGUF, with {'; '.join(fates) or 'all in F32'}"


def _fate(kind: str, device: torch.device, dtype: torch.dtype) -> str:
    if device_of(device).reads_quantised():
        own = weights.PLAIN_DTYPES.get(kind)
        if kind in FORMATS or (own and (own == dtype or stored.is_widened(own, dtype, device))):
            return "mapped" if device.type == "cpu" else "kept as they are"
        if kind in levels.OF_TYPES:
            size, size_in_bytes = FORMATS["LEVELS"]
            return f"repacked with no loss, to {size_in_bytes / size:g} bytes for each weight"
    return f"expanded to {str(dtype).removeprefix('torch.')}"
