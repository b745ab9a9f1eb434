"""`decide`, in turns with transformers' pipeline and with vLLM."""

import json

import pytest
from transformers import pipeline

from benchmarks import processes
from benchmarks.report import OURS
from benchmarks.workloads import problems
from pyuqfast import Scorer

pytestmark = pytest.mark.long

MODEL = "ibm-granite/granite-4.0-350m"


@pytest.fixture(scope="module")
def scorer(dtype):
    return Scorer.from_pretrained(MODEL, dtype=dtype)


def passage(seed, count):
    return " ".join(question for question, _ in problems(count, seed))


def yes_or_no(count):
    asked = (f"Does any place in the text have {30 + i} things?" for i in range(count))
    return {str(i): {"type": "noul", "instructions": text} for i, text in enumerate(asked)}


def test_against_the_pipeline(in_turns, scorer, pytestconfig, dtype):
    records = [{"input": passage(seed, 1), "questions": yes_or_no(12)} for seed in range(17)]
    if file := pytestconfig.option.intents:
        records = [*map(json.loads, file.read_text().splitlines())][-17:]
    rival = pipeline("decision", model=MODEL, dtype=dtype)
    contenders = {
        OURS: lambda x: scorer.decide(x["input"], x["questions"]),
        "transformers' pipeline": lambda x: rival(
            {"state": x["input"], "questions": x["questions"]}
        ),
    }
    in_turns("12 questions about a short input", contenders, records)


def test_a_long_passage_against_vllm(in_turns, scorer, pytestconfig, dtype):
    if not (python := pytestconfig.option.vllm_python):
        pytest.skip("give --vllm-python")
    questions = yes_or_no(20)

    def chats(text):
        asked = (f"{text}\n\n{x['instructions']}\nAnswer Yes or No." for x in questions.values())
        return [[{"role": "user", "content": one}] for one in asked]

    with processes.vllm(python, MODEL, dtype, "batch") as call:
        contenders = {
            OURS: lambda text: scorer.decide(text, questions),
            "vLLM, one token for each": lambda text: call("first_tokens", chats(text)),
        }
        in_turns("20 questions about 1,000 tokens", contenders, [passage(i, 46) for i in range(5)])


@pytest.mark.parametrize("more", ["questions", "options"])
def test_ten_times_as_many(in_turns, dtype, more):
    scorer = Scorer.from_pretrained(MODEL, dtype=dtype, prefix_cache_tokens=0)

    def run(count):
        names = [f"shelf {i}" for i in range(count)]
        choice = {"place": {"type": "choice", "instructions": "Where is it?", "criteria": names}}
        return lambda text: scorer.decide(text, choice if more == "options" else yes_or_no(count))

    contenders = {f"{count} {more}": run(count) for count in (20, 200)}
    in_turns(f"More {more}", contenders, [passage(seed, 1) for seed in range(3)])
