"""Puts a model and its tokenizer together from a GGUF file."""

from collections import Counter
from typing import Any

import torch

from pyuqfast.kernels.quantised import FORMATS
from pyuqfast.models import stored
from pyuqfast.models.gguf import finding, weights
from pyuqfast.models.gguf.config import config_of
from pyuqfast.models.gguf.file import GgufFile
from pyuqfast.models.gguf.tokenizer import end_ids, tokenizer_of


def load(
    name: str, device: torch.device, dtype: torch.dtype, hub: dict[str, Any]
) -> tuple[Any, Any]:
    file = GgufFile(finding.files_of(name, hub))
    config, tokenizer = config_of(file, name), tokenizer_of(file, name)
    model = stored.empty_model(config, dtype)
    read = weights.Weights(file, config, dict(model.named_parameters()), name)
    stored.fill(model, read, name, device, keeps_formats=device.type == "cpu")
    if factors := file.tensors.get("rope_freqs.weight"):  # Llama 3's, for long contexts
        model.model.rotary_emb.inv_freq /= torch.frombuffer(factors.data, dtype=torch.float32).to(
            device
        )
    model.generation_config.eos_token_id = end_ids(file)
    tensors = [weights.raw_bytes(file.tensors[x]) for x in sorted(file.tensors)]
    stored.note_origin(model, name, tensors, _in_words(file, device, dtype))
    return model, tokenizer


def _in_words(file: GgufFile, device: torch.device, dtype: torch.dtype) -> str:
    """What became of the matrices."""
    counts = Counter(
        x.type.name for name, x in file.tensors.items() if len(x.shape) > 1 and x.type.name != "F32"
    )
    kept = (
        {*FORMATS, {torch.bfloat16: "BF16", torch.float16: "F16"}.get(dtype)}
        if device.type == "cpu"
        else set()
    )
    wide = str(dtype).removeprefix("torch.")
    fates = (
        f"{n} in {kind}, {'mapped' if kind in kept else f'expanded to {wide}'}"
        for kind, n in counts.most_common()
    )
    return f"GGUF, with {'; '.join(fates) or 'all in F32'}"
