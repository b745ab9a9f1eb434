"""Tiny models, a tiny tokenizer, and the oracle: one unpadded forward pass for each sequence."""

import functools
import json
import random
from pathlib import Path

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

# Their scores move by a nat or more under a wrong mask or position.
CONFIGS = json.loads((Path(__file__).parent / "data" / "tiny_models.json").read_text())
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"


def long_but(quick, cases):
    """Parameters for a slow test. Only the `quick` ones run under `make test`."""
    return [pytest.param(x, marks=() if x in quick else pytest.mark.long) for x in cases]


def tiny(name="llama", attention=None, seed=0, **changes):
    fields = CONFIGS[name] | changes
    config = AutoConfig.for_model(fields.pop("model_type"), **fields)
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(config, attn_implementation=attention).eval()
    with torch.no_grad():  # norms and biases start at 1 and 0, where forgetting them would not show
        for parameter in model.parameters():
            if parameter.dim() == 1:
                parameter.add_(0.1 * torch.randn_like(parameter))
        for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
            if name.endswith(("proj_bias", "layer_scalar", "expert_bias", "correction_bias")):
                tensor.add_(0.2 * torch.randn_like(tensor))
    return model


def ids(*lengths, seed=0):
    rng = random.Random(seed)
    return [[rng.randrange(3, 257) for _ in range(length)] for length in lengths]


@torch.no_grad()
def plain_logprobs(model, tokens):
    """Row i is the distribution after ``tokens[i]``, in float64."""
    logits = model(input_ids=torch.tensor([tokens], device=model.device), use_cache=False).logits
    return logits[0].cpu().double().log_softmax(-1)


def plain_score(model, context, answer):
    rows = plain_logprobs(model, context + answer)[len(context) - 1 : -1]
    return rows[range(len(answer)), answer].sum().item()


def plain_table(model, prefix, paths, answers):
    return torch.tensor([[plain_score(model, prefix + p, a) for a in answers] for p in paths])


def count_tokens(model):
    """Returns a list that gets the number of tokens in each forward pass."""
    passes = []
    embedding = model.get_input_embeddings()
    embedding.register_forward_pre_hook(lambda _, inputs: passes.append(inputs[0].numel()))
    return passes


CORPUS = (
    "The result is football. The result is foot. The answer is (B). So the answer is 18.5, or 3 "
    '1/2, or $1,000. He said "Paris". Q: A: \\boxed{-5} {-4} {{1}}\n\n' + "18 .5 " * 3
)
CHAT = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}\n"
    "{% endfor %}{% if add_generation_prompt %}assistant:\n{% endif %}"
)


@functools.cache
def tiny_tokenizer(kind="bytes", chat=None):
    """It adds BOS. "bytes" is like GPT-2's; "pieces" marks words as SentencePiece does."""
    core = Tokenizer(models.BPE())
    if kind == "bytes":
        core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        core.decoder, alphabet = decoders.ByteLevel(), pre_tokenizers.ByteLevel.alphabet()
    else:
        words = pre_tokenizers.Metaspace(prepend_scheme="first")
        core.pre_tokenizer = pre_tokenizers.Sequence([words, pre_tokenizers.Digits(True)])
        core.decoder = decoders.Metaspace(prepend_scheme="first")
        alphabet = [*map(chr, range(33, 127)), "\n"]
    specials = ["<pad>", "<s>", "</s>"]
    trainer = trainers.BpeTrainer(
        vocab_size=400, special_tokens=specials, initial_alphabet=alphabet, show_progress=False
    )
    core.train_from_iterator([CORPUS], trainer)
    core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=chat
    )


def tiny_writer(tokenizer, name="llama", **changes):
    """A random model for the tokenizer, with a few rows of padding in its vocabulary."""
    changes = {"max_position_embeddings": 2048} | changes
    return tiny(name, vocab_size=len(tokenizer) + 3, **changes)


def brief_writer(tokenizer, name="llama", **changes):
    """It ends most paths within a few tokens. A path that is cut off would cast no vote."""
    model = tiny_writer(tokenizer, name, **changes)
    model.get_output_embeddings().weight.data[tokenizer.eos_token_id] *= -12
    return model


def recite(model, script):
    """Make the model all but certain of token ``script[i]`` at position i."""

    def hook(_, arguments, keywords, output):
        positions = keywords["position_ids"][0, keywords["logits_to_keep"]].tolist()
        for row, position in enumerate(positions):
            if position + 1 < len(script):
                output.logits[0, row, script[position + 1]] += 60

    model.register_forward_hook(hook, with_kwargs=True)
