"""How well the numbers of fields find the wrong ones. See docs/quality.md.

    python -m benchmarks.parts_study FILE.jsonl [--model NAME] [--limit N]

A record has `messages`, `schema` and `gold`. `pyuqfast probe` gives the figures of a probe.
"""

import json
import time
from pathlib import Path

import numpy as np
import typer
from sklearn.metrics import roc_auc_score

from pyuqfast import Scorer
from pyuqfast.calibration.confidence import Regression, common_names
from pyuqfast.calibration.probing import training
from pyuqfast.kinds.fields.calibration import FieldParts
from pyuqfast.kinds.fields.grading import grade_fields

FOLDS = 5


def with_interval(scores, right, groups):
    """The AUROC, and a 95% bootstrap interval over the records."""
    size, rng = groups.max() + 1, np.random.default_rng(0)
    counts = rng.multinomial(size, np.full(size, 1 / size), 500)[:, groups]
    low, high = np.nanquantile(training.aurocs(np.array(scores), right, counts), [0.025, 0.975])
    return f"{roc_auc_score(right, scores):.3f} ({low:.2f} to {high:.2f})"


def held_out_confidence(rows, right, folds):
    found, forms = np.empty(len(rows)), FieldParts().forms(common_names([*rows]))
    for own in (folds == fold for fold in range(FOLDS)):
        fitted = Regression.fit([*rows[~own]], right[~own].tolist(), forms)
        found[own] = [*map(fitted.confidence, rows[own])]
    return found


def main(
    source: Path, model: str = "HuggingFaceTB/SmolLM2-360M-Instruct", limit: int | None = None
) -> None:
    records = [json.loads(line) for line in source.read_text().splitlines()][:limit]
    scorer = Scorer.from_pretrained(model)
    for name, how in ("voted", {"n_paths": 8}), ("greedy", {"n_paths": 1, "temperature": 0}):
        began, table = time.perf_counter(), []
        estimates = scorer.ask_many(records, max_new_tokens=200, seed=0, **how)
        for i, (estimate, record) in enumerate(zip(estimates, records, strict=True)):
            grades = grade_fields(estimate, record["gold"])
            for part, field in estimate.fields.items():
                table.append((FieldParts().features(field, part), grades[part], i))
        seconds = time.perf_counter() - began
        rows, right, groups = map(np.array, zip(*table, strict=True))
        print(f"{name}: {len(rows)} fields, {right.mean():.3f} right, {seconds:.0f} s")
        scores = {n: [row[n] for row in rows] for n in ("vote_share", "mean")}
        scores["confidence"] = held_out_confidence(rows, right, groups % FOLDS)
        for column, values in scores.items():
            print(f"  {column}: {with_interval(values, right, groups)}")


if __name__ == "__main__":
    typer.run(main)
