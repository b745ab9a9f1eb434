"""Extraction stays linear on text that is built to slow a parser down."""

import functools
import itertools
import timeit

import pytest

from benchmarks.report import Row
from pyuqfast import extract_answer

pytestmark = pytest.mark.long

PIECES = [
    "The answer is ",
    "\\boxed{",
    "\\frac{",
    "1,",
    "9",
    "(",
    "*",
    " ",
    "\n",
    "A:",
    "####",
    "$-",
]
PIECES += ["<think>", "</think>", "<answer>", "\nQ:", "one hundred ", "1 + ", ". ", "answer ", "= "]
PIECES += ['"answer":', '"a": "', "\\boxed{1}, ", "[THINK]", "<|end", "x^", "答案１，", '"\\']
KINDS = ["auto", "number"]


@pytest.mark.parametrize("size", [100_000, 1_000_000])
def test_hostile_text(benchmark, rows, size):
    times = []

    def run():
        for piece, before, kind in itertools.product(PIECES, ["", "The answer is "], KINDS):
            text = before + piece * (size // len(piece))
            extract = functools.partial(extract_answer, text, answer_type=kind)
            times.append(min(timeit.repeat(extract, number=1, repeat=2)))

    assert extract_answer("(" * size + "\nThe answer is 7.") == "7"
    benchmark.pedantic(run)
    rows.append(Row("extract_answer, the slowest hostile text", f"{size:,} characters", max(times)))
