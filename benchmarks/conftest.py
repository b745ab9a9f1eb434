"""Options, the fixture that times a contender, and the closing table."""

import json
import os
from collections import defaultdict
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from benchmarks import measure, report, shapes
from benchmarks.workloads import FULL
from pyuqfast.engine.device import device_of
from pyuqfast.engine.models import loading
from pyuqfast.engine.models.loading import adopt
from pyuqfast.engine.models.stored import ORIGIN

ROWS = pytest.StashKey[list[report.Row]]()


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("pyuqfast").addoption
    add(
        "--model",
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        help=f"a name, a folder, or one of {list(shapes.SHAPES)}",
    )
    add("--device", default="cpu")
    add("--dtype", help="of the model, for every contender; default: the device's fastest")
    add("--shrink", type=int, default=1, help="divide the lengths in SCORE and SAMPLE by this")
    add("--long", action="store_true", help="also the long suites, the ablations and more sizes")
    add("--llama-cpp", type=Path, help="the folder that `.ci/llama_cpp build` has filled")
    add(
        "--rival",
        action="append",
        help="NAME=PROGRAM: a llama-batched-bench to time in its place, such as ik_llama.cpp's",
    )
    add("--vllm-python", help="the Python of an environment that has vLLM")
    add("--release-python", help="the Python of an environment that has an earlier pyuqfast")
    add("--server", help="the URL of a vLLM, without /v1")
    add("--questions", type=Path, help="JSON Lines of `question`, such as SVAMP")
    add("--hard-questions", type=Path, help="the same, such as GSM8K, for a GGUF file's drafts")
    add("--count", type=int, help="of the questions to take, for drafts, or of the images")
    add("--images", type=Path, help="JSON Lines of `image`, `question` and a number as `gold`")
    add("--processor-kwargs", type=json.loads, help="for the images, on every side")
    add("--typed", type=Path, help="JSON Lines of `messages` and `schema`, such as SNIPS")
    add("--replies", type=Path, help="JSON Lines of `question`, `context` and `reply`")
    add("--intents", type=Path, help="JSON Lines of `input` and `questions`, such as NLU++")
    add("--aqua", help="AQuA-RAT as JSON Lines of `question` and `gold`, for lm-eval")
    add("--report", type=Path, help="also write the table to this Markdown file")
    add("--chart", type=Path, help="draw the times into this image")


def pytest_configure(config: pytest.Config) -> None:
    config.stash[ROWS] = []
    config.option.benchmark_quiet = True
    config.addinivalue_line("markers", "long: runs only with --long")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    if not config.option.long:
        items[:] = [item for item in items if not item.get_closest_marker("long")]


@pytest.fixture(scope="session")
def device(pytestconfig):
    return torch.device(pytestconfig.option.device)


@pytest.fixture(scope="session")
def loaded(pytestconfig, device):
    """The model and its tokenizer, as `Scorer.from_pretrained` has them."""
    name, dtype = pytestconfig.option.model, pytestconfig.option.dtype
    if name in shapes.SHAPES:
        return adopt(shapes.random_model(name, device, getattr(torch, dtype or "bfloat16"))), None
    model, tokenizer = loading.load(name, device, dtype, None)
    return adopt(model), tokenizer


@pytest.fixture(scope="session")
def plain(pytestconfig, device, loaded):
    """The model for transformers to run. Ours may hold layers that run our kernels."""
    if ORIGIN not in vars(loaded[0]):
        return loaded[0]
    name, dtype = pytestconfig.option.model, pytestconfig.option.dtype
    return loading.load(name, device, dtype, None, keeps_16_bits=False)[0]


@pytest.fixture(scope="session")
def gguf_rivals(pytestconfig):
    """The programs that are timed on GGUF files, by name."""
    options = pytestconfig.option
    if options.rival:
        return {name: Path(path) for name, path in (pair.split("=") for pair in options.rival)}
    return {"llama.cpp": options.llama_cpp / "bin/llama-batched-bench"} if options.llama_cpp else {}


@pytest.fixture(scope="session")
def dtype(pytestconfig, device):
    return pytestconfig.option.dtype or str(device_of(device).fastest_dtype()).removeprefix(
        "torch."
    )


@pytest.fixture(scope="session")
def size(pytestconfig):
    shrink = pytestconfig.option.shrink
    return replace(FULL, prompt=FULL.prompt // shrink, path_tokens=FULL.path_tokens // shrink)


@pytest.fixture
def rows(pytestconfig):
    return pytestconfig.stash[ROWS]


@pytest.fixture
def timed(benchmark, rows, device):
    """Times `run`, whose result the caller has checked, and enters its best round in the table.

    Noise from other work on a machine only ever adds time, so the best round is the steadiest.
    """

    def enter(work, contender, run, *, rounds, floor=None, calls=1, in_process=True):
        seconds, peaks, benchmark.group = [], [], work

        def one_round():
            # Memory is of the first alone: later ones would add what the allocator has kept.
            with nullcontext() if seconds else measure.peak_memory(device) as peak:
                seconds.append(measure.seconds(run, device, calls))
            peaks.append(peak)

        benchmark.pedantic(one_round, rounds=rounds)
        added = peaks[0].bytes if in_process else None
        rows.append(report.Row(work, contender, min(seconds), floor, added))

    return enter


@pytest.fixture
def in_turns(benchmark, rows, device):
    """Enters each contender's total time over the items. The first item warms them up."""

    def run(work, contenders, items):
        totals, peaks = defaultdict(float), defaultdict(int)

        def take_turns():
            for number, item in enumerate(items):
                for name, contender in contenders.items():
                    with measure.peak_memory(device) as peak:
                        seconds = measure.seconds(lambda: contender(item), device)  # noqa: B023
                    totals[name] += seconds / (len(items) - 1) if number else 0
                    peaks[name] = max(peaks[name], peak.bytes or 0) if number else 0

        benchmark.pedantic(take_turns)
        rows.extend(report.Row(work, name, totals[name], None, peaks[name]) for name in contenders)

    return run


def pytest_runtest_teardown(item: pytest.Item) -> None:
    """After every benchmark, so that a run which is cut off keeps its figures."""
    if (rows := item.config.stash[ROWS]) and item.config.option.report:
        item.config.option.report.write_text(report.markdown(rows, item.config.option))


def pytest_terminal_summary(terminalreporter, config: pytest.Config) -> None:
    if rows := config.stash[ROWS]:
        terminalreporter.write(f"\n{report.markdown(rows, config.option)}")
        if config.option.chart:
            report.chart(rows, config.option.chart)
