"""Contenders that run in processes of their own."""

import json
import subprocess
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


@contextmanager
def _worker(*command: object) -> Iterator[Callable[..., Any]]:
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([*map(str, command)], cwd=ROOT, **pipes) as worker:

        def call(method: str, *arguments: object) -> Any:
            print(json.dumps([method, arguments]), file=worker.stdin, flush=True)
            return json.loads(worker.stdout.readline())

        yield call


@contextmanager
def pyuqfast(python: str, model: object, dtype: str) -> Iterator[Callable[..., Timing]]:
    """Gives a function that times a method of `benchmarks.worker.Work`."""
    with _worker(python, "-P", ROOT / "benchmarks" / "worker.py", model, dtype) as call:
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


def llama_cpp(folder: Path, file: Path, prompt: int, paths: int, tokens: int) -> dict[str, float]:
    """Its own benchmark, with flash attention on and off. It times the passes, and not the draws.

    Returns the best seconds of the whole, `t`, and of the paths alone, `t_tg`.
    """
    command = [folder / "bin" / "llama-batched-bench", "--output-format", "jsonl", "-kvu", "-pps"]
    command += ["-m", file, "-t", torch.get_num_threads(), "-c", 4096]
    command += ["-npp", prompt, "-ntg", tokens, "-npl", paths]
    runs = []
    for flash in "on", "off":
        lines = subprocess.check_output([*map(str, command), "-fa", flash], text=True)
        runs += [json.loads(line) for line in lines.splitlines() if line[:1] == "{"]
    return {name: min(run[name] for run in runs) for name in ("t", "t_tg")}
