"""How often `decide` is right, with nothing fitted. See docs/quality.md.

    python -m benchmarks.decisions_study INTENTS.jsonl [--model NAME] [--only SET] [--every N]

A record has `set`, `input`, `questions` and `gold`. `--letters` compares with transformers'
pipeline, which reads one letter.
"""

import json
import time
from pathlib import Path

import numpy as np
import typer
from sklearn.metrics import roc_auc_score
from transformers import pipeline

from pyuqfast import Scorer


def graded(estimates, records):
    pairs = zip(estimates, records, strict=True)
    return [
        (one, one.value == x["gold"][name]) for e, x in pairs for name, one in e.decisions.items()
    ]


def mean_auroc(estimates, records):
    """Over the questions of yes or no that have both answers."""
    found = []
    for name, first in estimates[0].decisions.items():
        if first.type == "noul" and len(set(gold := [x["gold"][name] for x in records])) == 2:
            found.append(
                roc_auc_score(gold, [e.decisions[name].probabilities[True] for e in estimates])
            )
    return f", mean AUROC {np.mean(found):.3f}" if found else ""


def by_letter(model, records):
    """Of choices."""
    decide = pipeline("decision", model=model, dtype="bfloat16")
    answers = ((decide({"state": x["input"], "questions": x["questions"]}), x) for x in records)
    return np.mean(
        [one["choice"] == x["gold"][n] for some, x in answers for n, one in some.items()]
    )


def main(
    source: Path,
    model: str = "ibm-granite/granite-4.0-350m",
    only: str = "",
    every: int = 1,
    letters: bool = False,
):
    records = [json.loads(line) for line in source.read_text().splitlines()]
    scorer = Scorer.from_pretrained(model)
    for name in sorted({x["set"] for x in records if only in x["set"]}):
        some, began = [x for x in records if x["set"] == name][::every], time.perf_counter()
        estimates = [*scorer.decide_many(some)]
        right = np.mean([grade for _, grade in graded(estimates, some)])
        print(
            f"{name}: {len(some)} records in {time.perf_counter() - began:.0f} s, "
            f"accuracy {right:.3f}{mean_auroc(estimates, some)}",
            flush=True,
        )
        if letters:
            print(f"  by letter: accuracy {by_letter(model, some):.3f}", flush=True)


if __name__ == "__main__":
    typer.run(main)
