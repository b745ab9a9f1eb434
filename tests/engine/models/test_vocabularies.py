"""Our GGUF tokenizers against llama.cpp's own vocabulary files and their expected tokens.

`make test-vocabularies` fetches llama.cpp's source, and sets $PYUQFAST_LLAMA_CPP to its folder.
"""

import os
import unicodedata
from pathlib import Path

import pytest
from transformers import Qwen3_5Tokenizer

from pyuqfast.engine.models import tokenizer as tokenizers
from pyuqfast.engine.models.gguf.file import GgufFile

pytestmark = pytest.mark.skipif("PYUQFAST_LLAMA_CPP" not in os.environ, reason="needs llama.cpp")
SEPARATOR = "\n__ggml_vocab_test__\n"
READ = "command-r gemma-4 gpt-2 llama-bpe llama-spm mpt phi-3 qwen2 refact starcoder"
REFUSED = {
    "aquila": "does not say how",
    "gpt-neox": "does not say how",
    "deepseek-coder": "which we do not know",
    "deepseek-llm": "which we do not know",
    "falcon": "which we do not know",
}


def file_of(name):
    return Path(os.environ["PYUQFAST_LLAMA_CPP"], "models", f"ggml-vocab-{name}.gguf")


def cases_of(name):
    file = file_of(name)
    texts = Path(f"{file}.inp").read_bytes().decode().removesuffix(SEPARATOR).split(SEPARATOR)
    lines = Path(f"{file}.out").read_text().splitlines()
    assert len(texts) > 40
    return {text: [*map(int, line.split())] for text, line in zip(texts, lines, strict=True)}


def tokens_of(tokenizer, texts):
    return {text: tokenizer.encode(text, add_special_tokens=False) for text in texts}


@pytest.mark.parametrize("name", READ.split())
def test_every_text_gets_the_expected_tokens(name):
    cases = cases_of(name)
    assert tokens_of(tokenizers.load_for_a_server(file_of(name)), cases) == cases


def test_qwen35_joins_accents_to_their_letters_as_the_models_own_tokenizer_does():
    """llama.cpp leaves that step out. In all else the three agree."""
    cases, metadata = cases_of("qwen35"), GgufFile([file_of("qwen35")]).metadata
    vocabulary = {token: i for i, token in enumerate(metadata["tokenizer.ggml.tokens"])}
    merges = [tuple(merge.split(" ")) for merge in metadata["tokenizer.ggml.merges"]]
    found = tokens_of(tokenizers.load_for_a_server(file_of("qwen35")), cases)

    assert found == tokens_of(Qwen3_5Tokenizer(vocab=vocabulary, merges=merges), cases)
    joined = [text for text in cases if unicodedata.is_normalized("NFC", text)]
    assert [found[text] for text in joined] == [cases[text] for text in joined]


@pytest.mark.parametrize("name", REFUSED)
def test_a_vocabulary_whose_splitting_is_unknown_is_refused(name):
    with pytest.raises(ValueError, match=REFUSED[name]):
        tokenizers.load_for_a_server(file_of(name))


def test_phi_3_drops_the_white_space_after_its_marks_and_ends_its_turn():
    tokenizer = tokenizers.load_for_a_server(file_of("phi-3"))
    # As `llama-tokenize` gives them.
    assert tokenizer.encode("<|user|>\nHi<|end|>\n<|assistant|>\n") == [
        1,
        32010,
        6324,
        32007,
        32001,
    ]
    assert {32000, 32007} <= tokenizers.eos_ids_beside(tokenizer)


def test_gemma_4_ends_its_turn():
    tokenizer = tokenizers.load_for_a_server(file_of("gemma-4"))
    assert tokenizer.convert_tokens_to_ids("<turn|>") in tokenizers.eos_ids_beside(tokenizer)
