"""This checkout against an installed release, in turns. Memory is the whole process's peak."""

import json
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from benchmarks.report import OURS, Row


@pytest.mark.parametrize(("work", "rounds"), [("SCORE", 5), ("SAMPLE", 5), ("ask_many", 2)])
def test_against_a_release(benchmark, rows, pytestconfig, work, rounds):
    options = pytestconfig.option
    if not options.release_python:
        pytest.skip("give --release-python")
    dtype, results = options.dtype or "float32", {OURS: [], "the release": []}
    script = ["-P", Path(__file__).with_name("release_worker.py"), options.model, dtype]
    script += [options.questions] if options.questions else []
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with ExitStack() as stack:
        pythons = sys.executable, options.release_python
        workers = [stack.enter_context(subprocess.Popen([p, *script], **pipes)) for p in pythons]

        def take_turns():
            for worker, figures in zip(workers, results.values(), strict=True):
                print(work, file=worker.stdin, flush=True)
                figures.append(json.loads(worker.stdout.readline()))

        benchmark.pedantic(take_turns, rounds=rounds)
    for name, figures in results.items():
        seconds, peaks = zip(*figures, strict=True)
        rows.append(Row(f"In turns: {work}, {dtype}", name, min(seconds), peak_bytes=max(peaks)))
