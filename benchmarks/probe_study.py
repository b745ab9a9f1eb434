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
from pyuqfast.calibration.probing.examples import candidate_layers, example_of
from pyuqfast.engine.requests import Job
from pyuqfast.kinds.answer.grading import Gold
from pyuqfast.method.groups import ModelPaths
from pyuqfast.method.steps import Part
from pyuqfast.pipeline.call import Call
from pyuqfast.pipeline.pipeline import Pipeline
from pyuqfast.records import files
from pyuqfast.records.columns import Columns
from pyuqfast.records.rows import Record
from pyuqfast.registry import request_for
from pyuqfast.scorer import pipeline_of


def comparisons() -> Iterator[Record]:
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
        yield Record(place="", id=number, prompt=question, gold=order[-end])


def study(pipeline: Pipeline, record: Record, n_paths: int) -> Job[dict[str, Any]]:
    call = Call(pipeline, {"n_paths": n_paths, "max_new_tokens": 256, "seed": 0})
    (group,), estimates = (yield from request_for(record).model_paths(call.setup)), {}
    for size in sorted({4, len(group.paths)}):
        part = Part([ModelPaths.of(group.reader, group.paths[:size])])
        estimates[size] = yield from pipeline.method.estimate(part, call.sampling)
    example = yield from example_of(group, estimates[size], Gold(record.gold, pipeline.extractor))
    return {"example": example, "estimates": estimates, "tokens": [p.sampled for p in group.paths]}


def sample(options: argparse.Namespace) -> None:
    folder = options.store / options.questions.stem
    folder.mkdir(parents=True, exist_ok=True)
    fields, done = Columns(gold=options.gold_column), len(list(folder.glob("*.pickle")))
    is_file = options.questions.name != "comparisons"
    records = fields.records(files.read(options.questions, fields)) if is_file else comparisons()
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
