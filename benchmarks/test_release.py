"""This checkout against an installed release, in turns. Memory is the whole process's peak."""

import subprocess
import sys
from contextlib import ExitStack

import pytest

from benchmarks import processes
from benchmarks.report import OURS, Row
from benchmarks.workloads import FULL, problems

WORKS = {
    "SCORE": ["score"],
    "SAMPLE": ["sample", FULL.prompt, FULL.paths, FULL.path_tokens],
    "ask_many": ["ask", [question for question, _ in problems(64)], 4, 64],
}


@pytest.mark.parametrize(("work", "rounds"), [("SCORE", 5), ("SAMPLE", 5), ("ask_many", 2)])
def test_against_a_release(benchmark, rows, pytestconfig, dtype, work, rounds):
    options, results = pytestconfig.option, {OURS: [], "the release": []}
    if not options.release_python:
        pytest.skip("give --release-python")
    with ExitStack() as stack:
        pythons = sys.executable, options.release_python
        workers = [
            stack.enter_context(processes.pyuqfast(x, options.model, dtype)) for x in pythons
        ]

        def take_turns():
            for worker, timings in zip(workers, results.values(), strict=True):
                timings.append(worker(*WORKS[work]))

        benchmark.pedantic(take_turns, rounds=rounds)
    for name, timings in results.items():
        seconds, peak = min(timings).seconds, timings[-1].peak_bytes
        rows.append(Row(f"In turns: {work}, {dtype}", name, seconds, peak_bytes=peak))


def test_from_the_start_of_a_command_to_its_answer(in_turns, pytestconfig):
    if not (release := pytestconfig.option.release_python):
        pytest.skip("give --release-python")

    def ask(python):
        command = [python, "-P", "-m", "pyuqfast", "ask", "--model", pytestconfig.option.model]
        return lambda text: subprocess.run([*command, text], check=True, capture_output=True)

    contenders = {OURS: ask(sys.executable), "the release": ask(release)}
    in_turns("`pyuqfast ask`", contenders, ["What is 12 times 7?"] * 4)
