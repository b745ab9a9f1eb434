"""Each family at its released head sizes, with few layers and a real vocabulary and chat template.

    python -m tests.engine.models.real_sized LLAMA_CPP FOLDER NAME...

saves each as a checkpoint in FOLDER, and converts it with llama.cpp's converter. That brings a gguf
package of its own, and so needs a process of its own.
"""

import re
import sys
from pathlib import Path
from typing import NamedTuple

from tests.engine.local.test_decoder import FAMILIES, MIXTURES, ON_A_CPU
from tests.engine.models.converted import CHANGES, convert, use_converter
from tests.hybrids import CPU_HYBRIDS, HYBRIDS, make_states_last
from tests.models import tiny, tiny_tokenizer


class Text(NamedTuple):
    """llama.cpp's names for a vocabulary file, a splitting rule, and a chat template."""

    vocabulary: str
    rule: str | None
    template: str


QWEN_2 = Text("qwen2", None, "Qwen-Qwen2.5-7B-Instruct")
QWEN_3 = Text("qwen2", None, "Qwen-Qwen3-0.6B")
QWEN_3_5 = Text("qwen35", None, "Qwen3.5-4B")
GEMMA = Text("llama-spm", None, "google-gemma-2-2b-it")
GEMMA_4 = Text("gemma-4", None, "google-gemma-4-31B-it")
GRANITE = Text("refact", None, "ibm-granite-granite-4.0")
GRANITE_4 = Text("llama-bpe", "dbrx", "ibm-granite-granite-4.0")
LFM2 = Text("llama-bpe", "lfm2", "LFM2.5-Instruct")
MISTRAL = Text("llama-bpe", "tekken", "mistralai-Ministral-3-14B-Reasoning-2512")
NEMOTRON = Text("llama-bpe", "pixtral", "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16")

DELTA = {"head_dim": 256, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 64, "mamba_d_state": 128}
WIDE_GEMMA = {"head_dim": 256, "query_pre_attn_scalar": 256}
WIDE_GEMMA_4 = {"head_dim": 256, "global_head_dim": 512, "sliding_window": 32}
NEMOTRONS = {"head_dim": 128, "mamba_head_dim": 64, "ssm_state_size": 128}
MINISTRALS = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 16.0, "llama_4_scaling_beta": 0.1}
MINISTRALS |= {"original_max_position_embeddings": 128, "mscale": 1.0, "mscale_all_dim": 1.0}
GPT_OSS = {"head_dim": 64, "sliding_window": 32, "max_position_embeddings": 131072}
SIZED = {
    "llama": (Text("llama-bpe", None, "meta-llama-Llama-3.2-3B-Instruct"), {"head_dim": 128}),
    "qwen2": (QWEN_2, {}),
    "qwen3": (QWEN_3, {"head_dim": 128}),
    "smollm3": (Text("llama-bpe", "smaug-bpe", "Qwen-Qwen2.5-7B-Instruct"), {}),
    "gemma": (GEMMA, {"head_dim": 256}),
    "gemma2": (GEMMA, WIDE_GEMMA),
    "gemma3": (GEMMA, WIDE_GEMMA),
    "gemma4": (GEMMA_4, WIDE_GEMMA_4 | {"hidden_size_per_layer_input": 64}),
    "gemma4_moe": (GEMMA_4, WIDE_GEMMA_4 | {"final_logit_softcapping": 30.0}),
    "gpt_oss": (Text("llama-bpe", "gpt-4o", "openai-gpt-oss-120b"), GPT_OSS),
    "phi3": (Text("phi-3", None, "microsoft-Phi-3.5-mini-instruct"), {"sliding_window": None}),
    "granite": (GRANITE, {}),
    "granitemoe": (GRANITE, {}),
    "granitemoeshared": (GRANITE, {}),
    "granite_4": (GRANITE_4, MAMBA),
    "granite_4_dense": (
        GRANITE_4,
        MAMBA | {"shared_intermediate_size": 256, "mamba_proj_bias": False},
    ),
    "mixtral": (Text("llama-spm", None, "mistralai-Mistral-Nemo-Instruct-2407"), {}),
    "ministral3": (MISTRAL, {"head_dim": 128, "rope_parameters": MINISTRALS}),
    "qwen2_moe": (QWEN_2, {"head_dim": 64}),
    "qwen3_moe": (QWEN_3, {"head_dim": 128}),
    "qwen3_5": (QWEN_3_5, DELTA),
    "qwen3_5_moe": (QWEN_3_5, DELTA),
    "qwen3_next": (QWEN_3, DELTA),
    "lfm2": (LFM2, {}),
    "lfm2_moe": (LFM2, {}),
    "nemotron_h": (NEMOTRON, NEMOTRONS),
    "nemotron_h_moe": (NEMOTRON, NEMOTRONS),
}
MARK = re.compile(r"<\|\w+\|>|</?think>|<\w+_of_turn>|\[/?[A-Z_]{4,}\]")
CONTROL = 3


def tokenizer_fields(text, llama_cpp):
    """A template's marks that the vocabulary lacks are added to it."""
    from pyuqfast.engine.models.gguf.file import GgufFile

    models = Path(llama_cpp, "source/vendor/llama.cpp/models")
    metadata = GgufFile([models / f"ggml-vocab-{text.vocabulary}.gguf"]).metadata
    fields = {key: x for key, x in metadata.items() if key.startswith("tokenizer.ggml.")}
    template = (models / "templates" / f"{text.template}.jinja").read_text()
    tokens, kinds = fields["tokenizer.ggml.tokens"], fields["tokenizer.ggml.token_type"]
    needed = {"<pad>", "<bos>", "<eos>", "<mask>"} if text == GEMMA else set()
    marks = sorted({*MARK.findall(template), *needed} - set(tokens))
    tokens += marks
    kinds += [CONTROL] * len(marks)
    if "tokenizer.ggml.scores" in fields:
        fields["tokenizer.ggml.scores"] += [0.0] * len(marks)
    fields["tokenizer.chat_template"] = template
    if text == GEMMA:  # as its converter writes
        fields["tokenizer.ggml.add_space_prefix"] = False
    return fields | ({"tokenizer.ggml.pre": text.rule} if text.rule else {})


def model_of(name, vocabulary):
    base, own = (FAMILIES | MIXTURES | ON_A_CPU | HYBRIDS | CPU_HYBRIDS)[name]
    sizes = {"hidden_size": 256, "intermediate_size": 256, "initializer_range": 0.05}
    sizes |= {"vocab_size": vocabulary}
    if name.startswith("gemma4"):
        sizes["vocab_size_per_layer_input"] = vocabulary
    changes = own | {"max_position_embeddings": 2048} | CHANGES[name] | sizes | SIZED[name][1]
    model = tiny(base, "eager", **changes)
    for label, weight in model.named_parameters():
        if name.startswith("gemma4") and label.endswith("k_norm.weight"):
            weight.data /= 16  # as in the released models, since nothing else scales the scores
    return make_states_last(model) if name in HYBRIDS | CPU_HYBRIDS else model


def save(name, llama_cpp, folder):
    import gguf

    fields = tokenizer_fields(SIZED[name][0], llama_cpp)
    size = len(fields["tokenizer.ggml.tokens"])

    def set_vocab(converter):
        for key, value in fields.items():
            is_an_id = key.endswith("_id")
            kind = gguf.GGUFValueType.UINT32 if is_an_id else gguf.GGUFValueType.get_type(value)
            converter.gguf_writer.add_key_value(key, value, kind)

    # Gemma's converter drops the rows that the checkpoint's own tokenizer has no token for.
    tokenizer = tiny_tokenizer.__wrapped__()
    if name.startswith("gemma"):
        tokenizer.add_tokens([f"<{number}>" for number in range(len(tokenizer), size)])
    tokenizer.save_pretrained(folder / name)
    convert(model_of(name, size), folder / name, "ALL_F32", set_vocab)


if __name__ == "__main__":
    use_converter(sys.argv[1])
    for family in sys.argv[3:]:
        save(family, sys.argv[1], Path(sys.argv[2]))
