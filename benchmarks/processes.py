"""Contenders that run in processes of their own."""

import itertools
import json
import re
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch

ROOT = Path(__file__).parents[1]


class Timing(NamedTuple):
    seconds: float
    added_bytes: int
    peak_bytes: int  # of the whole process, since it began
    result: Any


class Passes(NamedTuple):
    """Seconds."""

    prompt: float
    paths: float
    whole: float


@contextmanager
def _worker(*command: object) -> Iterator[Callable[..., Any]]:
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([*map(str, command)], cwd=ROOT, **pipes) as worker:

        def call(method: str, *arguments: object) -> Any:
            print(json.dumps([method, arguments]), file=worker.stdin, flush=True)
            return json.loads(worker.stdout.readline())

        yield call


@contextmanager
def pyuqfast(python: str, model: object, *how: str) -> Iterator[Callable[..., Timing]]:
    """Gives a function that times a method of `benchmarks.worker.Work`, built with `how`."""
    with _worker(python, "-P", ROOT / "benchmarks" / "worker.py", model, *how) as call:
        yield lambda *work: Timing(*call(*work))


def vllm(python: str, model: object, dtype: str, mode: str) -> Any:
    """Gives a function that calls a method of `benchmarks.vllm_worker.Worker`."""
    return _worker(python, "-m", "benchmarks.vllm_worker", model, dtype, mode)


def gguf(llama_cpp: Path, python: str, model: object, kind: str) -> Path:
    """The model in that type, such as bf16 or Q4_K_M. It is converted once."""
    if not (file := llama_cpp / f"{Path(str(model)).name}-{kind}.gguf").exists():
        command = ROOT / ".ci" / "llama_cpp", "convert", llama_cpp, python, model, kind, file
        subprocess.run([*map(str, command)], check=True)
    return file


def batched_bench(
    program: Path, file: Path, prompt: int, paths: list[int], tokens: int
) -> list[Passes]:
    """Run the benchmark of llama.cpp or of ik_llama.cpp, which times passes and not draws.

    For each number of paths, return the best times over flash attention and repacking, on and off.
    """
    with tempfile.TemporaryDirectory() as folder:  # for the log that it leaves
        asking = [program.absolute(), "--help"]
        usage = subprocess.run(asking, capture_output=True, text=True, check=False, cwd=folder)
    is_ik = "--run-time-repack" in usage.stdout + usage.stderr
    command = [program.absolute(), "-m", file.absolute(), "-t", torch.get_num_threads(), "-c", 4096]
    command += ["-pps", "-npp", prompt, "-ntg", tokens, "-npl", ",".join(map(str, paths))]
    command += [] if is_ik else ["-kvu"]
    runs = []
    for flash, repacking in itertools.product(["on", "off"], [[], ["-rtr" if is_ik else "-nr"]]):
        with tempfile.TemporaryDirectory() as folder:  # for the log that it leaves
            arguments = [*map(str, command), "-fa", flash, *repacking]
            table = subprocess.check_output(arguments, stderr=subprocess.STDOUT, cwd=folder)
        rows = [line.split(b"|") for line in table.splitlines() if re.match(rb"\| +\d", line)]
        runs.append([Passes(float(row[5]), float(row[7]), float(row[9])) for row in rows])
    best = []
    for of_one_size in zip(*runs, strict=True):
        best.append(Passes(*map(min, zip(*of_one_size, strict=True))))
    return best
