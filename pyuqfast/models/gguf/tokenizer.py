"""The tokenizer and the chat template that a GGUF file holds."""

from typing import Any

from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)
from transformers import TokenizersBackend

from pyuqfast.models.gguf.file import GgufFile

_CONTROL, _USER_DEFINED = 3, 4  # types of token
# By the name of a way to split a text, beside those that transformers has patterns for.
_LIKE_GPT2 = "default", "gpt-2", "granite-docling", "olmo", "phi-2"
_WITH_LONE_DIGITS = "command-r", "refact", "smollm", "starcoder"
# A file names one end of a reply, and most models have two.
_ENDS = {"<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<end_of_turn>", "<|end|>"}
_ENDS |= {"<|endoftext|>", "<|end_of_text|>", "<eos>"}
_ROLES = {"bos": "bos", "eos": "eos", "unknown": "unk", "padding": "pad"}


def tokenizer_of(file: GgufFile, name: str) -> Any:
    own = _fields(file)
    if "tokens" not in own:
        raise ValueError(f"{name} holds no tokenizer.")
    try:
        from transformers.integrations.gguf import gguf_tokenizer_mapping as known

        splits, convert = known.GGUF_PRE_TOKENIZER_SPLITS, known.convert_gguf_tokenizer
    except (AttributeError, ImportError):
        raise ValueError("A GGUF file needs transformers 5.27 or newer: upgrade it.") from None
    if own.get("model") == "gpt2":
        core = _byte_level(own, splits, name)
    else:
        core = convert(file.architecture, own | {"tokenizer_type": own.get("model")})[0]
    ids = {role: own.get(f"{theirs}_token_id") for theirs, role in _ROLES.items()}
    marks = {
        f"{role}_token": own["tokens"][x]
        for role, x in ids.items()
        if x in range(len(own["tokens"]))
    }
    # Where a file does not say, llama.cpp begins a text with BOS in these two cases.
    adds_bos = own.get(
        "add_bos_token", own.get("model") == "llama" or own.get("pre") == "llama-bpe"
    )
    core.post_processor = processors.ByteLevel(trim_offsets=False)
    if adds_bos and (bos := marks.get("bos_token")):
        start = {"id": "bos", "ids": [ids["bos"]], "tokens": [bos]}
        core.post_processor = processors.TemplateProcessing("bos $A", special_tokens=[start])
    template = file.metadata.get("tokenizer.chat_template")
    return TokenizersBackend(
        tokenizer_object=core, chat_template=template, name_or_path=name, **marks
    )


def end_ids(file: GgufFile) -> list[int]:
    own = _fields(file)
    typed = enumerate(zip(own["tokens"], own.get("token_type", ()), strict=False))
    found = {i for i, (token, kind) in typed if kind == _CONTROL and token in _ENDS}
    return sorted(
        found | {own[x] for x in own.keys() & {"eos_token_id", "eot_token_id", "eom_token_id"}}
    )


def _fields(file: GgufFile) -> dict[str, Any]:
    prefix = "tokenizer.ggml."
    return {
        key.removeprefix(prefix): x for key, x in file.metadata.items() if key.startswith(prefix)
    }


def _byte_level(own: dict[str, Any], splits: dict[str, str], name: str) -> Tokenizer:
    """transformers' own would not split SmolLM's digits, and would break up DeepSeek's marks."""
    kind, steps = own.get("pre", "default"), list[Any]()
    if kind in splits:
        steps.append(pre_tokenizers.Split(Regex(splits[kind]), "isolated"))
    elif kind in _WITH_LONE_DIGITS:
        steps.append(pre_tokenizers.Digits(individual_digits=True))
    elif kind not in _LIKE_GPT2:
        raise ValueError(f"{name} splits a text in the way of {kind!r}, which we do not know.")
    steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=kind not in splits))
    vocabulary = {token: number for number, token in enumerate(own["tokens"])}
    merges = [merge.partition(" ")[::2] for merge in own.get("merges", ())]
    takes_whole_words = kind in ("llama-bpe", "llama-v3", "llama3", "tekken")
    core = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=takes_whole_words))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    if "qwen" in kind:
        core.normalizer = normalizers.NFC()
    typed = zip(own["tokens"], own.get("token_type", ()), strict=False)
    core.add_tokens(
        [
            AddedToken(x, special=n == _CONTROL, normalized=False)
            for x, n in typed
            if n in (_CONTROL, _USER_DEFINED)
        ]
    )
    return core
