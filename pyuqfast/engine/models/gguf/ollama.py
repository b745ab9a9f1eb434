"""Reads Ollama's blobs, which its own converter wrote, as llama.cpp's would have written them.

What they leave out is filled in as Ollama itself fills it in when it runs them.
"""

import re

from pyuqfast.engine.models.gguf.file import GgufFile
from pyuqfast.errors import ModelFileError

# The towers for images and sound, their projectors, and the layers that only draft.
_EXTRAS = "v.", "a.", "mm.", "mtp.", "model.vision_tower."
_OWN_KEYS = ".rope.global.freq_base", ".eos_token_ids", ".add_padding_token", ".mm.tokens_per_image"
_SETTINGS = {
    "rope.global.freq_base": "rope.freq_base",
    "rope.local.freq_base": "rope.freq_base_swa",
    "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
    "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "rope.scaling_beta": "attention.temperature_scale",
}
_TENSORS = {"ffn_gate_inp.per_expert_scale": "ffn_down_exps.scale"}
_LONG_CONTEXT = 1 << 17  # of Gemma 3's models from 4B on, which scale their rotation by 8
_BASE_MODEL = re.compile(r"\b(?:pt|base)\b", re.IGNORECASE)
# A system message opens the first turn of the user's.
_GEMMA_3_CHAT = (
    "{{ bos_token }}{% for turn in messages if turn.role != 'system' %}"
    "<start_of_turn>{{ 'model' if turn.role == 'assistant' else turn.role }}{{ '\\n' }}"
    "{% if loop.first %}{% for note in messages if note.role == 'system' %}"
    "{{ note.content + '\\n\\n' }}{% endfor %}{% endif %}"
    "{{ turn.content | trim }}<end_of_turn>{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<start_of_turn>model{{ '\\n' }}{% endif %}"
)


def is_a_blob(file: GgufFile) -> bool:
    has_extras = any(name.startswith(_EXTRAS) for name in file.tensors)
    return has_extras or any(key.endswith(_OWN_KEYS) for key in file.metadata)


def translate(file: GgufFile, name: str) -> None:
    """Rewrite a blob's settings and its list of tensors. The file itself stays as it is."""
    file.tensors = {
        _renamed(label): entry
        for label, entry in file.tensors.items()
        if not label.startswith(_EXTRAS)
    }
    metadata = file.metadata
    prefix = f"{file.architecture}."
    for theirs, usual in _SETTINGS.items():
        if prefix + theirs in metadata:
            metadata.setdefault(prefix + usual, metadata.pop(prefix + theirs))
    if file.setting("rope.scaling.mscale") == 1:  # as llama.cpp takes it to be
        del metadata[f"{prefix}rope.scaling.mscale"]
    if file.setting("ssm.v_head_reordered") is False:
        raise ModelFileError(f"{name} has its value heads in an order that we do not read.")

    if file.architecture == "gemma3":
        _complete_gemma_3(file)
    elif file.architecture == "gemma4":
        metadata["tokenizer.ggml.model"] = "gemma4"
    elif file.architecture == "mistral3" and metadata.get("tokenizer.ggml.pre") in (
        None,
        "default",
    ):
        metadata["tokenizer.ggml.pre"] = "tekken"


def _renamed(label: str) -> str:
    for theirs, usual in _TENSORS.items():
        label = label.replace(theirs, usual)
    return label


def _complete_gemma_3(file: GgufFile) -> None:
    """Every Gemma 3 has these settings, and Ollama's first blobs lack them."""
    metadata = file.metadata
    metadata.setdefault("gemma3.attention.layer_norm_rms_epsilon", 1e-6)
    metadata.setdefault("gemma3.rope.freq_base", 1e6)
    if file.setting("context_length", 0) >= _LONG_CONTEXT:
        metadata.setdefault("gemma3.rope.scaling.factor", 8.0)
    described = " ".join(str(metadata.get(f"general.{x}", "")) for x in ("name", "finetune"))
    has_turns = "<start_of_turn>" in metadata.get("tokenizer.ggml.tokens", ())
    if has_turns and not _BASE_MODEL.search(described):
        metadata.setdefault("tokenizer.chat_template", _GEMMA_3_CHAT)
    # Its list of tokens ends in one for images, which has no row.
    if embedding := file.tensors.get("token_embd.weight"):
        for key in "tokens", "scores", "token_type":
            del metadata.get(f"tokenizer.ggml.{key}", [])[embedding.shape[0] :]
