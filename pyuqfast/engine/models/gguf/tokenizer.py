"""The tokenizer and the chat template that a GGUF file holds, read as llama.cpp reads them."""

import re
from typing import Any

from tokenizers import (
    AddedToken,
    Tokenizer,
    decoders,
    models,
    normalizers,
    processors,
)
from transformers import TokenizersBackend

from pyuqfast.engine.models.gguf import splitting
from pyuqfast.engine.models.gguf.file import GgufFile
from pyuqfast.errors import ModelFileError

# These are GGUF's numbers for the types of token.
_UNKNOWN = 2
_CONTROL = 3
_USER_DEFINED = 4
_SPACE = "▁"
# These begin a text with BOS unless the file says otherwise, and take a word whole if they can.
_LIKE_LLAMA_3 = "llama3 llama-v3 llama-bpe falcon3 falcon-h1 pixtral midm-2.0 lfm2 tekken".split()  # noqa: SIM905
# A file names one end of a reply, and most models have several.
_ENDS = {"<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<end_of_turn>", "<turn|>", "<|end|>", "<eos>"}
_ENDS |= {"<|endoftext|>", "<|end_of_text|>", "<|return|>", "<|call|>", "<|calls|>", "<|flush|>"}
_ENDS |= {"<|tool_response>", "<EOT>", "[EOT]", "[EOS]", "<end_of_utterance>", "[e~["}
_ENDS |= {"<｜end▁of▁sentence｜>"}
_ROLES = {"bos": "bos", "eos": "eos", "unknown": "unk", "padding": "pad"}
_SENTENCEPIECE_IDS = {"unknown_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_TEMPLATE = "tokenizer.chat_template"


def tokenizer_of(file: GgufFile, name: str) -> Any:
    own = _fields(file)
    if "tokens" not in own:
        raise ModelFileError(f"{name} holds no tokenizer.")
    try:
        from transformers.integrations.gguf import gguf_tokenizer_mapping as known

        splits = known.GGUF_PRE_TOKENIZER_SPLITS
        convert = known.convert_gguf_tokenizer
    except (AttributeError, ImportError):
        raise ModelFileError("A GGUF file needs transformers 5.27 or newer: upgrade it.") from None

    if own.get("model") == "gpt2":
        core = _byte_level(own, splits, name)
    else:
        core = convert(file.architecture, own | {"tokenizer_type": own.get("model")})[0]
    if own.get("model") == "llama":
        _mark_spaces(core, own.get("add_space_prefix", not file.architecture.startswith("gemma")))
    if re.search("phi-?3", str(file.metadata.get("general.name")), re.I):
        _drop_space_after_marks(core, own)

    marks = {}
    for theirs, role in _ROLES.items():
        if own.get(f"{theirs}_token_id") in range(len(own["tokens"])):
            marks[f"{role}_token"] = own["tokens"][own[f"{theirs}_token_id"]]
    adds_bos = own.get(
        "add_bos_token", own.get("model") == "llama" or own.get("pre") in _LIKE_LLAMA_3
    )
    bos = marks.get("bos_token") if adds_bos else None
    core.post_processor = processors.ByteLevel(trim_offsets=False)
    if bos:
        start = {"id": "bos", "ids": [own["bos_token_id"]], "tokens": [bos]}
        core.post_processor = processors.TemplateProcessing("bos $A", special_tokens=[start])

    # Given as an argument, the core would be copied, which for Gemma takes a second and 200 MiB.
    tokenizer: Any = TokenizersBackend.__new__(TokenizersBackend)
    tokenizer._tokenizer = core  # noqa: SLF001 (as transformers' own subclasses do)
    tokenizer.__init__(
        chat_template=_chat_templates(file, bos),
        name_or_path=name,
        end_ids=end_ids(file),
        **marks,
    )
    return tokenizer


def end_ids(file: GgufFile) -> list[int]:
    """Return the tokens that end a reply."""
    own = _fields(file)
    ends = {token: number for number, token in enumerate(own["tokens"]) if token in _ENDS}
    if ends.keys() & {"<|call|>", "<|calls|>"}:  # there it ends only a thought
        ends.pop("<|end|>", None)
    named = [own.get(f"{role}_token_id") for role in ("eos", "eot", "eom")]
    every: set[Any] = {*ends.values(), *named, *own.get("eos_token_ids", ())}
    return sorted(number for number in every if number in range(len(own["tokens"])))


def _fields(file: GgufFile) -> dict[str, Any]:
    prefix = "tokenizer.ggml."
    own = {
        key.removeprefix(prefix): x for key, x in file.metadata.items() if key.startswith(prefix)
    }
    return _SENTENCEPIECE_IDS | own if own.get("model") == "llama" else own


def _chat_templates(file: GgufFile, bos: str | None) -> str | dict[str, str] | None:
    """A file may have several templates, by name. `bos` is the token that must open a prompt."""
    templates = {}
    for key, source in file.metadata.items():
        if key == _TEMPLATE or key.startswith(f"{_TEMPLATE}."):
            # llama.cpp adds BOS itself, so some tools take it out of the template as they export.
            lacks_bos = bos and "bos_token" not in source and bos not in source
            name = key.removeprefix(_TEMPLATE).lstrip(".") or "default"
            templates[name] = "{{ bos_token }}" + source if lacks_bos else source
    return templates if templates.keys() - {"default"} else templates.get("default")


def _mark_spaces(core: Tokenizer, adds_space: bool) -> None:
    """Mark spaces. With `adds_space`, one goes before the text and after each control token."""
    marking = [normalizers.Prepend(_SPACE)] if adds_space else []
    core.normalizer = normalizers.Sequence([*marking, normalizers.Replace(" ", _SPACE)])
    core.pre_tokenizer = None
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    core.decoder = decoders.Sequence(steps + [decoders.Strip(" ", left=1)] * adds_space)


def _drop_space_after_marks(core: Tokenizer, own: dict[str, Any]) -> None:
    """Phi-3's tokenizer does so. A file has no place for that, so llama.cpp goes by its name."""
    marks = []
    for token, kind in zip(own["tokens"], own.get("token_type", ()), strict=False):
        is_a_mark = kind in (_UNKNOWN, _CONTROL, _USER_DEFINED) or token == "</s>"
        if is_a_mark and token not in ("<unk>", "<s>", "<|endoftext|>"):
            marks.append(AddedToken(token, rstrip=True, special=kind == _CONTROL, normalized=False))
    core.add_tokens(marks)


def _byte_level(own: dict[str, Any], splits: dict[str, str], name: str) -> Tokenizer:
    """transformers' own would not split SmolLM's digits, and would break up DeepSeek's marks."""
    kind = own.get("pre", "")
    pre_tokenizer = splitting.pre_tokenizer(kind, splits, name)

    vocabulary = {token: number for number, token in enumerate(own["tokens"])}
    merges = [merge.partition(" ")[::2] for merge in own.get("merges", ())]
    core = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=kind in (*_LIKE_LLAMA_3, "glm4")))
    core.pre_tokenizer = pre_tokenizer
    core.decoder = decoders.ByteLevel()
    if "qwen" in kind:
        core.normalizer = normalizers.NFC()

    typed = zip(own["tokens"], own.get("token_type", ()), strict=False)
    added = [(token, kind) for token, kind in typed if kind in (_CONTROL, _USER_DEFINED)]
    core.add_tokens([AddedToken(x, special=n == _CONTROL, normalized=False) for x, n in added])
    return core
