"""Loads and identifies a tokenizer. It imports no torch."""

import json
import os
from pathlib import Path
from typing import Any

import xxhash

from pyuqfast.engine.models.gguf import finding
from pyuqfast.errors import first_sentence

_MOST_HEADER_BYTES = 32 << 20  # twice what Gemma's vocabulary takes
# It shows how a text is normalised and split, and which special tokens are added.
_TRIAL = " The answer is 1,250.75 or (B),\n\n\tsaid  Zoe\u0308 in 東京. IT'S ﬁne!"


def load_for_a_server(name: str | os.PathLike[str]) -> Any:
    """Load a tokenizer from a checkpoint's files. `AutoTokenizer` would import torch."""
    from transformers import TokenizersBackend

    name = os.path.expanduser(name)  # noqa: PTH111 (a Path would rewrite a URL)
    if finding.is_gguf(name):
        return _of_a_gguf_file(name)
    try:
        return TokenizersBackend.from_pretrained(name)
    except (OSError, ValueError) as error:
        if finding.is_a_repository_of_gguf(name, {}):
            return _of_a_gguf_file(name)
        raise ValueError(
            f"Could not load the tokenizer {os.fspath(name)!r}: give the name or the folder of the "
            f"model's own as `tokenizer` ({first_sentence(error)})."
        ) from error


def _of_a_gguf_file(name: str) -> Any:
    """The tokenizer is in the file's header, so its weights are not downloaded."""
    from pyuqfast.engine.models.gguf import ollama
    from pyuqfast.engine.models.gguf.file import GgufFile, header_faults
    from pyuqfast.engine.models.gguf.tokenizer import tokenizer_of

    start = finding.start_on_the_hub(name, _MOST_HEADER_BYTES)
    file = GgufFile.from_start(start, name) if start else GgufFile(finding.files_of(name, {}))
    with header_faults(name):
        if ollama.is_a_blob(file):
            ollama.translate(file, name)
        return tokenizer_of(file, name)


def with_chat_template(tokenizer: Any) -> Any:
    """Where mistral-common is installed, transformers loads Mistral's tokenizers without one."""
    if not hasattr(tokenizer, "apply_chat_template"):
        kind = type(tokenizer).__name__
        raise TypeError(f"tokenizer must be a transformers tokenizer, not {kind}.")
    if type(tokenizer).__name__ != "MistralCommonBackend":
        return tokenizer
    from transformers import AutoTokenizer

    try:
        folder = Path(tokenizer._tokenizer_path).parent  # noqa: SLF001
        return AutoTokenizer.from_pretrained(folder, mistral_format=False)
    except (ImportError, OSError, ValueError) as error:
        raise ValueError(
            "This tokenizer is mistral-common's, which has no chat template: load it with "
            f"mistral_format=False ({first_sentence(error)})."
        ) from error


def eos_ids_beside(tokenizer: Any) -> frozenset[int]:
    """Return the end tokens of the tokenizer's GGUF file, or of its generation config."""
    from transformers.utils.hub import cached_file

    if ids := getattr(tokenizer, "init_kwargs", {}).get("end_ids"):
        return frozenset(ids)
    try:
        file = cached_file(tokenizer.name_or_path, "generation_config.json")
        ids = json.loads(Path(file or "").read_bytes()).get("eos_token_id")
    except (OSError, ValueError):
        return frozenset()
    return frozenset([ids] if isinstance(ids, int) else ids or ())


def vocabulary_digest(tokenizer: Any) -> str:
    """Digest a tokenizer's tokens, its merges, and how it encodes a trial text."""
    fast = getattr(tokenizer, "backend_tokenizer", None)
    merges = json.loads(fast.model.__getstate__()).get("merges") if fast else None
    tokens = tokenizer.get_vocab()
    in_order = [(token, tokens[token]) for token in sorted(tokens)]
    parts = in_order, merges, tokenizer.encode(_TRIAL, verbose=False)
    return xxhash.xxh3_64_hexdigest(json.dumps([parts, tokenizer.eos_token_id]).encode())
