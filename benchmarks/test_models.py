"""A hybrid, a mixture of experts, GGUF files and a real batch, each loaded as a user loads it."""

import functools
import json
import random
import sys
import time

import pytest
import torch
from transformers import AutoTokenizer

from benchmarks import processes, shapes
from benchmarks.report import OURS, Row
from benchmarks.workloads import FULL, SMALL, TEMPERATURE, problems, request, with_examples
from pyuqfast.engine.models.tokenizer import load_for_a_server

SMOL = "HuggingFaceTB/SmolLM2-{}-Instruct"
SAMPLE = FULL.prompt, FULL.paths, FULL.path_tokens
ROUNDS, TOKENS = 2, FULL.path_tokens


def saved(name, tokenizer=None):
    """Random weights of a real shape, in a folder that every contender loads."""
    if not (folder := processes.ROOT / "build" / "models" / name).exists():
        model = shapes.random_model(name, torch.device("cpu"), torch.bfloat16)
        if "gemma-4" in name:
            shapes.add_idle_keys(model)
        model.save_pretrained(folder)
        (tokenizer or AutoTokenizer.from_pretrained(SMOL.format("135M"))).save_pretrained(folder)
    return folder


def best(worker, *work):
    timings = [worker(*work) for _ in range(ROUNDS)]
    return timings[0]._replace(seconds=min(timings).seconds)


def enter_ours(rows, title, model, dtype):
    """The memory of one path is the whole process's peak, and of the others what they add."""
    with processes.pyuqfast(sys.executable, model, dtype) as worker:
        whole, prompt = (best(worker, "sample", FULL.prompt, 1, n) for n in (TOKENS + 1, 1))
        token = (whole.seconds - prompt.seconds) / TOKENS
        peak = worker("sample", 8, 1, 1).peak_bytes
        rows.append(Row(f"{title}: a token of one path", OURS, token, peak_bytes=peak))
        rows.append(Row(f"{title}: the prompt", OURS, prompt.seconds))
        for work, arguments in ("sample", SAMPLE), ("score", ()):
            seconds, added, *_ = best(worker, work, *arguments)
            rows.append(Row(f"{title}: {work.upper()}", OURS, seconds, peak_bytes=added))


def enter_rivals(rows, title, gguf_rivals, file):
    for rival, program in gguf_rivals.items():
        name = f"{rival}, model passes only"
        many, one = processes.batched_bench(program, file, FULL.prompt, [FULL.paths, 1], TOKENS)
        rows.append(Row(f"{title}: a token of one path", name, one.paths / TOKENS))
        rows.append(Row(f"{title}: the prompt", name, min(one.prompt, many.prompt)))
        rows.append(Row(f"{title}: SAMPLE", name, many.whole))


def seconds_in_vllm(call, *work):
    start = time.perf_counter()
    call(*work)
    return time.perf_counter() - start


@pytest.mark.parametrize("name", ["random-hybrid", "random-small-experts"])
def test_a_shape(rows, pytestconfig, gguf_rivals, dtype, name):
    options, folder = pytestconfig.option, saved(name)
    enter_ours(rows, name, folder, dtype)
    if options.llama_cpp:
        kind = {"bfloat16": "bf16", "float16": "f16", "float32": "f32"}[dtype]
        file = processes.gguf(options.llama_cpp, sys.executable, folder, kind)
        enter_rivals(rows, name, gguf_rivals, file)
    if options.vllm_python and "hybrid" in name:
        with processes.vllm(options.vllm_python, folder, dtype, "eager") as call:
            rng = random.Random(0)
            call("sample", request(SMALL, 49152, rng)[0], 2, 2, TEMPERATURE)
            works = (
                ("sample", request(FULL, 49152, rng)[0], *SAMPLE[1:], TEMPERATURE)
                for _ in range(ROUNDS)
            )
            seconds = min(seconds_in_vllm(call, *work) for work in works)
        rows.append(Row(f"{name}: SAMPLE", "vLLM, eager", seconds))
    if options.release_python:
        with processes.pyuqfast(options.release_python, folder, dtype) as worker:
            seconds, added, *_ = best(worker, "score")
        rows.append(Row(f"{name}: SCORE", "the release", seconds, peak_bytes=added))


@pytest.mark.long
def test_long_paths_on_a_hybrid(rows, dtype):
    for tokens in 200, 2000:
        with processes.pyuqfast(sys.executable, saved("random-hybrid"), dtype) as worker:
            seconds, added, *_ = worker("sample", 64, 8, tokens)
        name, share = f"paths of {tokens:,}", 200 / tokens
        rows.append(
            Row(
                "random-hybrid: 200 tokens of 8 paths",
                name,
                seconds * share,
                None,
                int(added * share),
            )
        )


@pytest.mark.long
@pytest.mark.parametrize(
    ("model", "kind"),
    [
        ("1.7B", "Q4_K_M"),
        ("1.7B", "Q8_0"),
        ("random-hybrid", "Q4_K_M"),
        ("random-small-experts", "Q4_K_M"),
        ("random-gemma-4", "Q4_K_M"),
        ("random-gpt-oss", "MXFP4_MOE"),
    ],
)
def test_a_gguf_file(rows, pytestconfig, gguf_rivals, model, kind):
    file = converted(pytestconfig, model, kind)
    enter_ours(rows, file.stem, file, pytestconfig.option.dtype or "default")
    enter_rivals(rows, file.stem, gguf_rivals, file)


@pytest.mark.long
def test_a_question_on_a_gguf_file(rows, pytestconfig, gguf_rivals):
    file = converted(pytestconfig, "1.7B", "Q4_K_M")
    some = questions(pytestconfig, "--hard-questions", 9)
    with processes.pyuqfast(sys.executable, file, pytestconfig.option.dtype or "default") as worker:
        timings = [worker("ask", [question], 1, 256) for question in some][1:]
    tokens = sum(x.result for x in timings) // len(timings)
    seconds = sum(x.seconds for x in timings) / len(timings)
    work = f"{file.stem}: one path of a question, with drafts"
    rows.append(Row(work, OURS, seconds, peak_bytes=timings[-1].peak_bytes))
    for rival, program in gguf_rivals.items():
        # Each has the examples in its cache, and gets a question of about 64 tokens.
        (passes,) = processes.batched_bench(program, file, 64, [1], tokens)
        rows.append(Row(work, f"{rival}, model passes only", passes.whole))


def converted(config, model, kind):
    if not (folder := config.option.llama_cpp):
        pytest.skip("give --llama-cpp")
    tokenizer = None
    if "gemma" in model:  # whose converter takes no other family's tokenizer
        tokenizer = load_for_a_server(
            folder / "source/vendor/llama.cpp/models/ggml-vocab-gemma-4.gguf"
        )
    source = saved(model, tokenizer) if model in shapes.SHAPES else SMOL.format(model)
    return processes.gguf(folder, sys.executable, source, kind)


def questions(config, option, count):
    if not (file := config.getoption(option)):
        return [question for question, _ in problems(count)]
    return [json.loads(line)["question"] for line in file.read_text().splitlines()[:count]]


def test_a_real_batch(rows, pytestconfig, dtype):
    """Our whole method, against vLLM's sampling alone."""
    model, every = SMOL.format("360M"), questions(pytestconfig, "--questions", 68)
    enter = functools.partial(Row, "SmolLM2-360M: 64 questions of 4 paths")
    for name, how in (f"{OURS}, quantised", ["default", "q8_0"]), (OURS, [dtype]):
        with processes.pyuqfast(sys.executable, model, *how) as worker:
            worker("ask", every[64:], 4, 128)
            seconds, added, *_ = worker("ask", every[:64], 4, 128)
        rows.append(enter(name, seconds, peak_bytes=added))
    if python := pytestconfig.option.vllm_python:
        with processes.vllm(python, model, dtype, "batch") as call:
            works = (
                ("chat", [*map(with_examples, x)], 4, 128, TEMPERATURE)
                for x in (every[64:], every[:64])
            )
            rows.append(enter("vLLM, sampling only", [seconds_in_vllm(call, *x) for x in works][1]))
