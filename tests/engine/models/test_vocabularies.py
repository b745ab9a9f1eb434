"""Our GGUF tokenizers against llama.cpp's own vocabulary files and their expected tokens.

`make test-vocabularies` builds llama.cpp, and sets $PYUQFAST_LLAMA_CPP to its source's folder.
"""

import json
import os
import subprocess
import unicodedata
from pathlib import Path

import gguf
import pytest
from transformers import Qwen3_5Tokenizer

from pyuqfast.engine.models import tokenizer as tokenizers
from pyuqfast.engine.models.gguf.file import GgufFile

pytestmark = pytest.mark.skipif("PYUQFAST_LLAMA_CPP" not in os.environ, reason="needs llama.cpp")
SEPARATOR = "\n__ggml_vocab_test__\n"
READ = "command-r gemma-4 gpt-2 llama-bpe llama-spm mpt phi-3 qwen2 refact starcoder"
READ += " deepseek-coder deepseek-llm falcon"
REFUSED = {
    "aquila": "does not say how",
    "gpt-neox": "does not say how",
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


@pytest.mark.parametrize("rule", ["deepseek-v3", "glm4", "kimi-k2"])
def test_a_rule_with_no_vocabulary_file_splits_as_llama_cpp_does(rule, tmp_path):
    """Llama 3's vocabulary is given that rule, and both read it."""
    program = Path(os.environ["PYUQFAST_LLAMA_CPP"]).parents[2] / "bin" / "llama-tokenize"
    reader, file = gguf.GGUFReader(file_of("llama-bpe")), tmp_path / "vocabulary.gguf"
    writer = gguf.GGUFWriter(file, "llama")
    for key, field in reader.fields.items():
        if not key.startswith(("GGUF.", "general.architecture")):
            value = rule if key == "tokenizer.ggml.pre" else field.contents()
            writer.add_key_value(key, value, *field.types)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    text = "|".join(cases_of("llama-bpe"))
    command = [program, "-m", file, "--stdin", "--ids", "--no-bos", "--no-escape"]
    expected = json.loads(
        subprocess.run(command, input=text.encode(), capture_output=True, check=True).stdout
    )
    assert tokenizers.load_for_a_server(file).encode(text, add_special_tokens=False) == expected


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
