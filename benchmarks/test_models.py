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

SMOL = "HuggingFaceTB/SmolLM2-{}-Instruct"
SAMPLE = FULL.prompt, FULL.paths, FULL.path_tokens
ROUNDS, TOKENS = 2, 48


def saved(name):
    """Random weights of a real shape, in a folder that every contender loads."""
    if not (folder := processes.ROOT / "build" / "models" / name).exists():
        shapes.random_model(name, torch.device("cpu"), torch.bfloat16).save_pretrained(folder)
        AutoTokenizer.from_pretrained(SMOL.format("135M")).save_pretrained(folder)
    return folder


def best(worker, *work):
    timings = [worker(*work) for _ in range(ROUNDS)]
    return timings[0]._replace(seconds=min(timings).seconds)


def seconds_of_a_token(worker):
    whole, prompt = (best(worker, "sample", FULL.prompt, 1, n).seconds for n in (TOKENS + 1, 1))
    return (whole - prompt) / TOKENS


def enter_ours(rows, title, name, python, model, dtype):
    """The memory of one path is the whole process's peak, and of the others what they add."""
    with processes.pyuqfast(python, model, dtype) as worker:
        seconds = seconds_of_a_token(worker)
        peak = worker("sample", 8, 1, 1).peak_bytes
        rows.append(Row(f"{title}: a token of one path", name, seconds, peak_bytes=peak))
        for work, arguments in ("sample", SAMPLE), ("score", ()):
            seconds, added, *_ = best(worker, work, *arguments)
            rows.append(Row(f"{title}: {work.upper()}", name, seconds, peak_bytes=added))


def enter_llama_cpp(rows, title, folder, file):
    seconds = processes.llama_cpp(folder, file, FULL.prompt, 1, TOKENS)["t_tg"] / TOKENS
    rows.append(Row(f"{title}: a token of one path", "llama.cpp, model passes only", seconds))
    seconds = processes.llama_cpp(folder, file, *SAMPLE)["t"]
    rows.append(Row(f"{title}: SAMPLE", "llama.cpp, model passes only", seconds))


def seconds_in_vllm(call, *work):
    start = time.perf_counter()
    call(*work)
    return time.perf_counter() - start


@pytest.mark.parametrize("name", ["random-hybrid", "random-small-experts"])
def test_a_shape(rows, pytestconfig, dtype, name):
    options, folder = pytestconfig.option, saved(name)
    enter_ours(rows, name, OURS, sys.executable, folder, dtype)
    if options.llama_cpp:
        kind = {"bfloat16": "bf16", "float16": "f16", "float32": "f32"}[dtype]
        file = processes.gguf(options.llama_cpp, sys.executable, folder, kind)
        enter_llama_cpp(rows, name, options.llama_cpp, file)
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
@pytest.mark.parametrize("kind", ["Q4_K_M", "Q8_0"])
def test_a_gguf_file(rows, pytestconfig, dtype, kind):
    if not (folder := pytestconfig.option.llama_cpp):
        pytest.skip("give --llama-cpp")
    model, title = SMOL.format("1.7B"), f"SmolLM2-1.7B at {kind}"
    file = processes.gguf(folder, sys.executable, model, kind)
    enter_ours(rows, title, OURS, sys.executable, file, dtype)
    with processes.pyuqfast(sys.executable, model, dtype) as worker:
        rows.append(
            Row(f"{title}: SCORE", "pyuqfast, not quantised", best(worker, "score").seconds)
        )
    enter_llama_cpp(rows, title, folder, file)

    with processes.pyuqfast(sys.executable, file, dtype) as worker:
        timings = [
            worker("ask", [question], 1, 256)
            for question in questions(pytestconfig, "--hard-questions", 9)
        ][1:]
    tokens, work = sum(x.result for x in timings), f"{title}: one path of a question, with drafts"
    seconds = sum(x.seconds for x in timings) / len(timings)
    rows.append(Row(work, OURS, seconds, peak_bytes=timings[-1].peak_bytes))
    # Each has the examples in its cache, and gets a question of about 64 tokens.
    seconds = processes.llama_cpp(folder, file, 64, 1, tokens // len(timings))["t"]
    rows.append(Row(work, "llama.cpp, model passes only", seconds))


def questions(config, option, count):
    if not (file := config.getoption(option)):
        return [question for question, _ in problems(count)]
    return [json.loads(line)["question"] for line in file.read_text().splitlines()[:count]]


def test_a_real_batch(rows, pytestconfig, dtype):
    """Our whole method, against vLLM's sampling alone."""
    model, every = SMOL.format("360M"), questions(pytestconfig, "--questions", 68)
    enter = functools.partial(Row, "SmolLM2-360M: 64 questions of 4 paths")
    with processes.pyuqfast(sys.executable, model, dtype) as worker:
        worker("ask", every[64:], 4, 128)
        seconds, added, *_ = worker("ask", every[:64], 4, 128)
    rows.append(enter(OURS, seconds, peak_bytes=added))
    if python := pytestconfig.option.vllm_python:
        with processes.vllm(python, model, dtype, "batch") as call:
            works = (
                ("chat", [*map(with_examples, x)], 4, 128, TEMPERATURE)
                for x in (every[64:], every[:64])
            )
            rows.append(enter("vLLM, sampling only", [seconds_in_vllm(call, *x) for x in works][1]))
