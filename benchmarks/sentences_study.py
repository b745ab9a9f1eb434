"""How well `support` finds sentences that their context does not bear out. See docs/quality.md.

python -m benchmarks.sentences_study PLANTED.jsonl RAGTRUTH.jsonl [--skip N] [--limit N]

Both count the replies of each task.
"""

import json
import time
from pathlib import Path

import numpy as np
import typer
from sklearn.metrics import balanced_accuracy_score, roc_auc_score

from pyuqfast import Scorer
from pyuqfast.estimate import LOW_SUPPORT
from pyuqfast.kinds.sentences.grading import grade_sentences


def read(source):
    return [json.loads(line) for line in source.read_text().splitlines()]


def checked(scorer, records):
    inputs = [{name: x[name] for name in ("question", "context", "reply")} for x in records]
    return [*scorer.check_sentences_many(inputs)]


def main(
    planted: Path,
    ragtruth: Path,
    model: str = "HuggingFaceTB/SmolLM2-360M-Instruct",
    skip: int = 120,  # the constants of `support` were chosen on those
    limit: int = 180,
) -> None:
    scorer, changes = Scorer.from_pretrained(model), read(planted)
    for name, label in ("false", "changed sentences"), ("true", "their originals"):
        found = checked(scorer, [x | {"reply": x[name]} for x in changes])
        doubted = np.mean([x.measures["support"] < LOW_SUPPORT for x in found])
        print(f"{label}: {doubted:.3f} of {len(found)} are doubted", flush=True)
    records = read(ragtruth)
    for task in sorted({x["task"] for x in records}):
        some, began = [x for x in records if x["task"] == task][skip:][:limit], time.perf_counter()
        estimates = checked(scorer, some)
        sound = [e for x, e in zip(some, estimates, strict=True) if not x["unsupported"]]
        marked = np.mean([e.measures["support"] < LOW_SUPPORT for e in sound])
        rows = [
            (sentence.support, grade)
            for x, estimate in zip(some, estimates, strict=True)
            for sentence, grade in zip(
                estimate.sentences, grade_sentences(estimate, x["unsupported"]), strict=True
            )
            if sentence.support is not None
        ]
        support, right = map(np.array, zip(*rows, strict=True))
        passed = support >= LOW_SUPPORT
        print(
            f"{task}: {len(some)} replies, {len(rows)} sentences, "
            f"AUROC {roc_auc_score(right, support):.3f}, "
            f"balanced accuracy {balanced_accuracy_score(right, passed):.3f}, marked: "
            f"{1 - passed[right].mean():.2f} of the sound, {1 - passed[~right].mean():.2f} of the "
            f"unsupported, {marked:.2f} of the sound replies; {time.perf_counter() - began:.0f} s",
            flush=True,
        )


if __name__ == "__main__":
    typer.run(main)
