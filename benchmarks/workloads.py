"""The workloads. This file imports nothing heavy, because vLLM's environment reads it too."""

import random
from collections.abc import Iterator
from dataclasses import dataclass


@dataclass(frozen=True)
class Size:
    prompt: int = 768
    paths: int = 16
    path_tokens: int = 96
    answer_tokens: int = 4


FULL = Size()
SMALL = Size(40, 3, 6, 2)  # for checking results, which also warms a contender up
TEMPERATURE = 0.7

Request = tuple[list[int], list[list[int]], list[int]]


def request(size: Size, vocab: int, rng: random.Random) -> Request:
    """A prompt, paths and an answer of random tokens. Each is fresh, so no cache can help."""

    def tokens(count: int) -> list[int]:
        return [rng.randrange(vocab // 100, vocab) for _ in range(count)]

    paths = [tokens(size.path_tokens) for _ in range(size.paths)]
    return tokens(size.prompt), paths, tokens(size.answer_tokens)


def problems(count: int, seed: float = 0) -> Iterator[tuple[str, list[str]]]:
    """Short word problems, each with four worked paths of which one slips."""
    rng = random.Random(seed)
    for _ in range(count):
        place = rng.choice(["shop", "farm", "school", "museum", "kitchen", "library"])
        thing = rng.choice(["lamps", "pears", "chairs", "maps", "jars", "coins"])
        had, got, lost = rng.randrange(30, 90), rng.randrange(5, 30), rng.randrange(5, 30)
        question = (
            f"A {place} has {had} {thing}. It gets {got} more and loses {lost}. How many now?"
        )
        left = had + got - lost
        steps = [
            (f"{had} + {got} - {lost} = {left}", left),
            (f"It has {had + got}, then {left}", left),
            (f"The change is {got - lost}, so there are {left}", left),
            (f"Adding up gives {had + got}", had + got),
        ]
        yield question, [f"{step}. The answer is {answer}." for step, answer in steps]


def with_examples(question: str) -> list[dict[str, str]]:
    """A chat that every contender can take as it is."""
    turns = [
        "A shelf has 8 books and 5 are added. How many are there?",
        "8 + 5 = 13. The answer is 13.",
        "Four bags hold 7 pears each. How many pears is that?",
        "4 * 7 = 28. The answer is 28.",
        question,
    ]
    return [{"role": ("user", "assistant")[i % 2], "content": x} for i, x in enumerate(turns)]
