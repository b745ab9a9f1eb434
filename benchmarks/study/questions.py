"""The stored paths of one set of questions, and what can be replayed from them."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from pyuqfast.calibration.metrics import Array
from pyuqfast.kinds.answer.extract import Extractor
from pyuqfast.kinds.answer.grading import read_gold
from pyuqfast.method.early_stop import ROUND, is_settled
from pyuqfast.method.vote import tally
from pyuqfast.records.results import Result, from_line

SIZES = (2, 4, 8, 16)
SCHEMA = 1


@dataclass(frozen=True)
class Questions:
    title: str
    results: dict[int, list[Result]]  # by the number of paths
    tokens: Array  # [questions, paths]

    @classmethod
    def load(cls, file: Path, skip: int = 0) -> Self:
        """A last line without its end is still being written, or was cut off."""
        lines = [json.loads(line) for line in file.read_bytes().split(b"\n")[skip:-1]]
        if any(line["schema"] != SCHEMA for line in lines):
            raise ValueError(f"{file} is not of schema {SCHEMA}.")
        results = {
            size: [from_line(line["results"][str(size)]) for line in lines] for size in SIZES
        }
        tokens = np.array([line["tokens"] for line in lines], dtype=np.float64)
        return cls(f"{file.stem}, {len(lines)} questions", results, tokens)

    def __len__(self) -> int:
        return len(self.tokens)

    def correct(self, size: int) -> Array:
        return np.array([result.correct for result in self.results[size]], dtype=np.float64)

    def field(self, size: int, name: str) -> Array:
        """0 where there is no answer."""
        return np.array([getattr(result.estimate, name) or 0.0 for result in self.results[size]])

    def stopped_early(self) -> tuple[Array, Array]:
        """With `early_stop`: the tokens sampled for each question, and whether it is right."""
        tokens, correct = [], []
        for result, lengths in zip(self.results[SIZES[-1]], self.tokens, strict=True):
            answers = [path.answer for path in result.estimate.paths]
            looks = range(ROUND, len(answers) + 1, ROUND)
            stop = next(size for size in looks if is_settled(answers[:size], len(answers)))
            # A vote that settles early has no tie, so it needs no scores.
            answer = tally(answers[:stop]).answer if stop < len(answers) else result.estimate.answer
            gold = read_gold(result.gold, Extractor(result.estimate.settings["answer_type"])).answer
            tokens.append(lengths[:stop].sum())
            correct.append(answer == gold)
        return np.array(tokens), np.array(correct, dtype=np.float64)
