"""The host's work for each input, with a model that costs nothing: python -m benchmarks.host_work

The model is on torch's meta device, and runs with a GPU's widths. Each time stands beside that of
rendering and tokenising the same prompts with transformers. With --profile it prints a profile.
"""

import cProfile
import pstats
import sys
import time
from dataclasses import replace
from unittest.mock import patch

import numpy as np
from transformers import AutoTokenizer

from benchmarks.decode_step import Device
from benchmarks.workloads import problems
from pyuqfast import Scorer
from pyuqfast.engine.local import readout

COUNT, ROUNDS = 600, 2
YES_OR_NO = {"crates": {"type": "noul", "instructions": "Is it about crates?"}}
SHELVES = [f"shelf {letter}" for letter in "abcdefgh"]
CHOICE = {"place": {"type": "choice", "instructions": "Where is it?", "criteria": SHELVES}}
PATHS = [f"There are {n} of them in all, so the answer is {n}." for n in (42, 42, 42, 17)]


def works(scorer):
    """For each work: its call, and the texts that a plain program would render for one input."""
    listed = "\n".join(f"- {name}" for name in SHELVES)
    return {
        "decide_many, yes or no": (
            lambda texts: scorer.decide_many(texts, YES_OR_NO),
            lambda text: [
                f"Input: {text}\n\nQuestion: Is it about crates?{x}" for x in ("", " (No/Yes)")
            ],
        ),
        "decide_many, 8 options": (
            lambda texts: scorer.decide_many(texts, CHOICE),
            lambda text: [f"Where is it?\n{x}\n\nInput: {text}" for x in (listed, listed[::-1])],
        ),
        "score_many, 4 paths": (
            lambda texts: scorer.score_many([(text, PATHS) for text in texts]),
            lambda text: [f"{text}\n{path}" for path in PATHS],
        ),
        "check_many, 4 paths of 8 tokens": (
            lambda texts: scorer.check_many(
                [(text, PATHS[0]) for text in texts], n_paths=4, max_new_tokens=8
            ),
            lambda text: [f"{text}\n{PATHS[0]}"],
        ),
    }


def seconds_for_each(call, seed):
    times = []
    for turn in range(ROUNDS):
        texts = [question for question, _ in problems(COUNT, seed + turn)]
        start = time.perf_counter()
        results = list(call(texts))
        times.append((time.perf_counter() - start) / COUNT)
        assert not any(getattr(one, "error", None) for one in results), results[0].error
    return min(times)


def main():
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    device = Device("random-135M")
    scorer = Scorer(device.model, tokenizer, backend="plain", template="instruction")
    scorer._pipeline = replace(scorer._pipeline, executor=device.executor)
    seven = tokenizer.encode("7")[-1]

    def wait(results):  # as if every token were unlikely, and every draw a digit
        return np.tile([-9.0, 1.0, seven, seven], (results._count, 1))

    def plainly(text):
        chat = [{"role": "user", "content": text}]
        return tokenizer.apply_chat_template(chat, add_generation_prompt=True)

    with device.running(), patch.object(readout.Results, "wait", wait):
        for number, (name, (call, prompts)) in enumerate(works(scorer).items()):
            plain = seconds_for_each(lambda texts: [[*map(plainly, prompts(x))] for x in texts], 0)  # noqa: B023
            ours = seconds_for_each(call, 10 * number)
            print(
                f"{name:<34}{ours * 1e3:6.2f} ms for each, "
                f"{ours / plain:4.1f}x rendering and tokenising"
            )
            if "--profile" in sys.argv:
                with cProfile.Profile() as profile:
                    seconds_for_each(call, 100 + 10 * number)
                pstats.Stats(profile).sort_stats("cumtime").print_stats("pyuqfast/", 60)


if __name__ == "__main__":
    main()
