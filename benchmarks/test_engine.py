"""SCORE and SAMPLE against transformers and vLLM, and with our own parts turned off."""

import random
import sys
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from benchmarks import measure, processes, rivals
from benchmarks.report import OURS, Row
from benchmarks.workloads import SMALL, TEMPERATURE, request
from pyuqfast import Engine

TORCH_ONLY, NO_DECODER = "ablation: shared prefix only", "ablation: transformers' forward pass"
VLLM = ["vLLM, eager", "vLLM, compiled"]
ROUNDS = 5  # on a GPU, the first ones capture the graphs and check them
RNG = random.Random(0)


def ours(model, name):
    engine = Engine(model)
    assert engine.backend != "plain"
    engine._executor.route = "torch" if name == TORCH_ONLY else None
    if name == NO_DECODER:
        engine._executor._findings.decoder_faults = {"native": name, "triton": name}
        engine._executor._runner_is_for = ()

    def sample(prompt, paths, tokens, temperature):
        options = {"temperature": temperature, "stop_token_ids": ()}
        return engine.sample(prompt, n_paths=paths, max_new_tokens=tokens, **options)

    def score(request):
        return engine.score(request[0], request[1], [request[2]])[:, 0].tolist()

    return SimpleNamespace(score=score, sample=sample, rounds=ROUNDS)


def vllm_worker(options, model, mode):
    if not options.vllm_python:
        pytest.skip("give --vllm-python")
    dtype = str(model.dtype).removeprefix("torch.")
    return processes.vllm(options.vllm_python, options.model, dtype, mode)


@pytest.fixture(scope="module")
def contender(request, loaded, plain, pytestconfig):
    name, model, options = request.param, plain, pytestconfig.option
    if name == "transformers":
        score, sample = partial(rivals.full_passes, model), partial(rivals.generate, model)
        yield name, SimpleNamespace(score=score, sample=sample, rounds=1)
    elif name == "transformers, expanded cache":
        yield name, SimpleNamespace(score=partial(rivals.expanded_cache, model), rounds=ROUNDS)
    elif name not in VLLM:
        yield name, ours(loaded[0], name)
    else:
        with vllm_worker(options, model, name.split()[1]) as call:
            score, sample = lambda request: call("score", *request), partial(call, "sample")
            yield name, SimpleNamespace(score=score, sample=sample, rounds=ROUNDS)


NAMES = [OURS, VLLM[0], "transformers, expanded cache", "transformers"]
NAMES += [pytest.param(name, marks=pytest.mark.long) for name in (VLLM[1], NO_DECODER, TORCH_ONLY)]
every_contender = pytest.mark.parametrize("contender", NAMES, indirect=True)


@torch.inference_mode()
def plain_logprobs(model, context, continuation):
    logits = model(torch.tensor([context + continuation], device=model.device)).logits
    return logits[0, len(context) - 1 : -1].double().log_softmax(-1)


def noise(model):
    return 1e-3 if model.dtype == torch.float32 else 0.5


def floor(model, size, *, decoding):
    """The time of the arithmetic at the best matrix rate, or of reading the weights if longer."""
    config, head = model.config, model.get_output_embeddings().weight.numel()
    body = model.num_parameters(exclude_embeddings=True) - (
        0 if config.tie_word_embeddings else head
    )
    for block in model.modules():  # a token goes through only some of the experts
        if hasattr(block, "experts"):
            unused = 1 - config.num_experts_per_tok / len(block.experts.down_proj)
            body -= unused * sum(weight.numel() for weight in block.experts.parameters())
    flops = measure.flops_per_second(model.device, model.dtype)

    reading = (body + head) * model.dtype.itemsize / measure.bytes_per_second(model.device)

    def seconds(tokens, keys, logit_rows):
        attention = 2 * config.num_hidden_layers * config.hidden_size * keys
        arithmetic = 2 * (tokens * (body + attention) + logit_rows * head) / flops
        return max(arithmetic, reading)

    prefill, keys = seconds(size.prompt, size.prompt / 2, 1), size.prompt + size.path_tokens / 2
    if decoding:
        return prefill + (size.path_tokens - 1) * seconds(size.paths, keys, size.paths)
    tokens = size.paths * (size.path_tokens + size.answer_tokens - 1)
    return prefill + seconds(tokens, keys, size.paths * size.answer_tokens)


def title(work, model, size):
    lengths = f"{size.prompt} + {size.paths} x {size.path_tokens} tokens"
    return f"{work}, {lengths}, {str(model.dtype).removeprefix('torch.')}"


def enter(timed, work, model, size, contender, run):
    name, tool = contender
    if name == "transformers":
        name += ", generate" if work == "SAMPLE" else ", full passes"
    least = floor(model, size, decoding=work == "SAMPLE")
    timed(
        title(work, model, size),
        name,
        run,
        rounds=tool.rounds,
        floor=least,
        in_process=name not in VLLM,
    )


@every_contender
def test_score(timed, plain, size, contender):
    model, score = plain, contender[1].score
    fresh = partial(request, vocab=model.config.vocab_size, rng=RNG)
    prompt, paths, answer = small = fresh(SMALL)
    rows = [plain_logprobs(model, prompt + path, answer) for path in paths]
    expected = [row[range(len(answer)), answer].sum().item() for row in rows]
    assert score(small) == pytest.approx(expected, abs=noise(model) * len(answer))
    enter(timed, "SCORE", model, size, contender, lambda: score(fresh(size)))


@every_contender
def test_sample(timed, plain, size, contender):
    model, sample = plain, getattr(contender[1], "sample", None)
    if sample is None:
        pytest.skip("it only scores")
    prompt = request(SMALL, model.config.vocab_size, RNG)[0]
    for path in sample(prompt, SMALL.paths, SMALL.path_tokens, 0):
        rows = plain_logprobs(model, prompt, path)
        assert (rows.amax(-1) - rows[range(SMALL.path_tokens), path]).max() <= noise(model)

    def run():
        prompt = request(size, model.config.vocab_size, RNG)[0]
        paths = sample(prompt, size.paths, size.path_tokens, TEMPERATURE)
        assert [len(path) for path in paths] == [size.path_tokens] * size.paths

    enter(timed, "SAMPLE", model, size, contender, run)


def test_sample_on_llama_cpp(rows, loaded, size, pytestconfig, gguf_rivals):
    model, options = loaded[0], pytestconfig.option
    if not options.llama_cpp:
        pytest.skip("give --llama-cpp")
    kind = {torch.bfloat16: "bf16", torch.float16: "f16", torch.float32: "f32"}[model.dtype]
    file = processes.gguf(options.llama_cpp, sys.executable, options.model, kind)
    for rival, program in gguf_rivals.items():
        sizes = size.prompt, [size.paths], size.path_tokens
        (passes,) = processes.batched_bench(program, file, *sizes)
        rows.append(Row(title("SAMPLE", model, size), f"{rival}, model passes only", passes.whole))
