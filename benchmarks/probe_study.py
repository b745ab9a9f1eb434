"""The study of the probe.

    python -m benchmarks.probe_study sample QUESTIONS.jsonl --model NAME --n-paths 16
    python -m benchmarks.probe_study report

`sample` stores each question's paths with their hidden rows, and can be stopped and run again.
"comparisons" in place of a file is a generated task that has no arithmetic.
"""

import argparse
import itertools
import os
import pickle
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pyuqfast import Scorer
from pyuqfast.calibration.probing.examples import candidate_layers
from pyuqfast.engine.requests import Job
from pyuqfast.kinds.answer.estimation import estimate_answer
from pyuqfast.kinds.answer.grading import Gold
from pyuqfast.kinds.answer.record import example_of
from pyuqfast.pipeline.pipeline import Pipeline
from pyuqfast.records.columns import Columns
from pyuqfast.records.entries import Entry, entry_of
from pyuqfast.records.rows import Row
from pyuqfast.records.source import Source
from pyuqfast.scorer import pipeline_of


def comparisons() -> Iterator[Entry]:
    """Three things are ordered by two statements, and one end of the order is asked for."""
    rng = random.Random(0)
    things = [
        "box",
        "bag",
        "jar",
        "crate",
        "basket",
        "barrel",
        "bucket",
        "chest",
        "drum",
        "kettle",
        "sack",
        "vase",
    ]
    scales = ["heavier lighter heaviest lightest", "older newer oldest newest"]
    scales += ["taller shorter tallest shortest", "warmer colder warmest coldest"]
    for number in itertools.count():
        (more, less, *ends), order = rng.choice(scales).split(), rng.sample(things, 3)
        facts = [
            rng.choice([f"The {a} is {more} than the {b}.", f"The {b} is {less} than the {a}."])
            for a, b in rng.sample(list(itertools.pairwise(order)), 2)
        ]
        end = rng.randrange(2)
        question = f"{' '.join(facts)} Which of the three is the {ends[end]}?"
        yield entry_of(Row("", {"question": question, "gold": order[-end]}), Columns(), number)


def study(pipeline: Pipeline, entry: Entry, n_paths: int) -> Job[dict[str, Any]]:
    call = pipeline.for_call({"n_paths": n_paths, "max_new_tokens": 256, "seed": 0})
    (group,) = yield from entry.checked_record().model_paths(call)
    estimates = {}
    for size in sorted({4, len(group.paths)}):
        first = group.reader.group(group.paths[:size])
        estimates[size] = yield from estimate_answer(call.method, [first], call.sampling)
    example = yield from example_of(group, estimates[size], Gold(entry.truth, group.extractor))
    return {"example": example, "estimates": estimates, "tokens": [p.sampled for p in group.paths]}


def sample(options: argparse.Namespace) -> None:
    folder = options.store / options.questions.stem
    folder.mkdir(parents=True, exist_ok=True)
    fields, done = Columns(gold=options.gold_column), len(list(folder.glob("*.pickle")))
    is_file = options.questions.name != "comparisons"
    records = Source(options.questions, fields).entries() if is_file else comparisons()
    pipeline = pipeline_of(Scorer.from_pretrained(options.model, answer_type=options.answer_type))
    executor = pipeline.executor.tapping(candidate_layers(pipeline.executor.depth))
    left = itertools.islice(records, done, options.limit)
    for number, found in enumerate(
        executor.run(study(pipeline, r, options.n_paths) for r in left), done
    ):
        (draft := folder / "draft").write_bytes(pickle.dumps(found))
        draft.replace(folder / f"{number:06}.pickle")


def report(options: argparse.Namespace) -> None:
    from benchmarks.study.probe_report import report

    report(options.store)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    parser.add_argument("--store", type=Path, default=cache / "pyuqfast" / "probe")
    commands = parser.add_subparsers(required=True)
    commands.add_parser("report").set_defaults(command=report)
    sampling = commands.add_parser("sample")
    sampling.add_argument("questions", type=Path)
    sampling.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    sampling.add_argument("--answer-type", default="number")
    sampling.add_argument("--gold-column", default="gold")
    sampling.add_argument("--n-paths", type=int, default=4)
    sampling.add_argument("--limit", type=int, default=1000, help="the first so many questions")
    sampling.set_defaults(command=sample)
    options = parser.parse_args()
    options.command(options)


if __name__ == "__main__":
    main()
