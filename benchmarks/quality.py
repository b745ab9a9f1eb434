"""The study: how well each measure finds wrong answers, at 2, 4, 8 and 16 paths.

    python -m benchmarks.quality sample QUESTIONS.jsonl --model NAME --answer-type number
    python -m benchmarks.quality report --plot docs/quality.png

`sample` draws 16 paths for each question once, and can be stopped and run again. A smaller ensemble
is the first of those paths, which is what `ask` would have drawn. `report` prints Markdown.
"""

import argparse
import itertools
import json
import os
from pathlib import Path
from typing import Any

from benchmarks.study.questions import SCHEMA, SIZES
from pyuqfast import Scorer
from pyuqfast.engine.requests import Job
from pyuqfast.kinds.answer.estimation import estimate_answer
from pyuqfast.kinds.answer.grading import Gold
from pyuqfast.measures.catalog import OPTIONAL_MEASURES
from pyuqfast.options import Sampling
from pyuqfast.pipeline.pipeline import Pipeline
from pyuqfast.records.columns import Columns
from pyuqfast.records.entries import Entry
from pyuqfast.records.results import Result
from pyuqfast.records.source import Source
from pyuqfast.scorer import pipeline_of

SAMPLING = Sampling(
    n_paths=max(SIZES), max_new_tokens=256, temperature=0.7, seed=0, measures=OPTIONAL_MEASURES
)


def study(pipeline: Pipeline, entry: Entry) -> Job[dict[str, Any]]:
    """Every size is scored while the paths' keys and values are still at hand."""
    reader = entry.checked_record().reader(pipeline.method.members[0])
    (group,) = yield from pipeline.method.sample([reader], SAMPLING)
    gold = Gold(entry.truth, group.extractor)
    lines = {}
    for size in SIZES:
        first = reader.group(group.paths[:size])
        estimate = yield from estimate_answer(pipeline.method, [first], SAMPLING)
        lines[size] = Result(entry.id, entry.truth, gold.accepts(estimate), estimate).line()
    tokens = [len(path) for path in (yield from group.token_readings())]
    return {"schema": SCHEMA, "tokens": tokens, "results": lines}


def sample(options: argparse.Namespace) -> None:
    name = f"{options.questions.stem}, {Path(options.model).name}.jsonl"
    options.store.mkdir(parents=True, exist_ok=True)
    with (options.store / name).open("a+b") as store:
        store.seek(0)
        done = [len(line) for line in store if line.endswith(b"\n")]
        store.truncate(sum(done))
        fields = Columns(gold=options.gold_column)
        records = Source(options.questions, fields).entries()
        scorer = Scorer.from_pretrained(
            options.model,
            dtype="float32",
            answer_type=options.answer_type,
            max_batch_tokens=options.max_batch_tokens,
        )
        pipeline = pipeline_of(scorer)
        jobs = (study(pipeline, r) for r in itertools.islice(records, len(done), options.limit))
        for count, line in enumerate(pipeline.executor.run(jobs), len(done) + 1):
            store.write(json.dumps(line).encode() + b"\n")
            store.flush()
            print(f"{name}: {count}", flush=True)


def report(options: argparse.Namespace) -> None:
    from benchmarks.study.report import report  # `sample` needs no `eval` extra

    stored = sorted(options.store.glob(f"{options.only}*.jsonl"), reverse=True)
    if not stored:
        raise SystemExit(f"{options.store} has no such paths: run `sample` first.")
    report(stored, options.plot, options.skip)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    parser.add_argument("--store", type=Path, default=cache / "pyuqfast" / "quality")
    commands = parser.add_subparsers(required=True)
    sampling, reporting = commands.add_parser("sample"), commands.add_parser("report")
    sampling.add_argument("questions", type=Path)
    sampling.add_argument("--model", required=True)
    sampling.add_argument("--answer-type", required=True)
    sampling.add_argument("--gold-column", default="gold")
    sampling.add_argument("--limit", type=int, help="only the first so many questions")
    sampling.add_argument("--max-batch-tokens", type=int, help="more is faster, if it fits")
    sampling.set_defaults(command=sample)
    reporting.add_argument("--plot", type=Path)
    reporting.add_argument("--only", default="", help="the start of one stored file's name")
    reporting.add_argument("--skip", type=int, default=0, help="leave out the first so many")
    reporting.set_defaults(command=report)
    options = parser.parse_args()
    options.command(options)


if __name__ == "__main__":
    main()
