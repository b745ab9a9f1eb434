"""From graded requests to a probe."""

import contextlib
import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from pyuqfast import _checks, registry
from pyuqfast._progress import progress_bar
from pyuqfast.calibration.probing import training
from pyuqfast.calibration.probing.examples import Example, Journal, candidate_layers
from pyuqfast.calibration.probing.fitted import SETTINGS, Fitted, question_digest
from pyuqfast.engine.local.executor import LocalExecutor
from pyuqfast.engine.requests import Job
from pyuqfast.errors import cause_of, fails_every_record
from pyuqfast.pipeline.pipeline import Pipeline

if TYPE_CHECKING:
    from rich.progress import Progress

    from pyuqfast.kinds.base import Record


class GradedRecord(NamedTuple):
    place: str  # for messages
    record: "Record"
    truth: Any


def fit(
    pipeline: Pipeline,
    graded: Sequence[GradedRecord],
    options: Mapping[str, Any],
    journal_path: str | os.PathLike[str] | None,
) -> Fitted:
    _checks.installed("eval", "sklearn")
    if not isinstance(pipeline.executor, LocalExecutor):
        raise ValueError(
            "A probe reads hidden states, which a server does not give: load the model."
        )
    if pipeline.probe:
        raise ValueError("The scorer has a probe already: fit with one that has none.")
    training.check_count(len(graded))

    layers = candidate_layers(pipeline.executor.depth)
    executor = pipeline.executor.tapping(layers)
    executor.describe(is_relied_on=True)
    pipeline = replace(pipeline, executor=executor, policy=None).for_call(options)
    kind_name = _checked_kind(pipeline, graded)
    settings = {**pipeline.settings, "parts": kind_name, **dict(pipeline.sampling)}

    with contextlib.closing(Journal(journal_path, settings)) as journal, progress_bar() as progress:
        examples = _examples(pipeline, graded, journal, progress)
        found = training.fit(
            examples, layers, lambda steps: progress.track(steps, description="Fitting")
        )

    report = dict(found.report)
    if kind_name != registry.default().name:
        report["parts"] = kind_name
    questions = np.unique([question_digest(text) for text in {one.question for one in examples}])
    stored_names = "version", "max_new_tokens", *SETTINGS
    stored = {name: settings[name] for name in stored_names if name in settings}
    return Fitted(found.layers, found.weights, found.bias, questions, stored, report)


def _checked_kind(pipeline: Pipeline, graded: Sequence[GradedRecord]) -> str:
    """Check all the records before the slow part, and return the name of their kind."""
    kind_name = graded[0].record.kind_name
    for place, record, truth in graded:
        try:
            if truth is None:
                raise ValueError("It has no gold answer.")
            if record.kind_name != kind_name:
                raise ValueError("A probe is for one kind: all records need a schema, or none.")
            record.check_truth(pipeline, truth)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{place}: {error}") from None
    return kind_name


def _examples(
    pipeline: Pipeline, graded: Sequence[GradedRecord], journal: Journal, progress: "Progress"
) -> list[Example]:
    """Take each record's examples from the journal, or else make them and put them there."""
    by_key = {journal.key(one.record, one.truth): one for one in graded}
    examples = {key: kept for key in by_key if (kept := journal.get(key)) is not None}
    left = [key for key in by_key if key not in examples]
    bar = progress.add_task("Reading paths", total=len(by_key), completed=len(examples))

    faults = []
    jobs = (_examples_or_fault(pipeline, by_key[key]) for key in left)
    for key, outcome in zip(left, pipeline.executor.run(jobs), strict=True):
        if isinstance(outcome, str):
            faults.append(outcome)
        else:
            journal.put(key, outcome)
            examples[key] = outcome
        progress.advance(bar)
    if faults:
        message = f"{len(faults):,} questions failed, and are left out. {faults[0]}"
        warnings.warn(message, stacklevel=1)
    return [example for key in sorted(examples) for example in examples[key]]


def _examples_or_fault(pipeline: Pipeline, graded: GradedRecord) -> Job[list[Example] | str]:
    try:
        graded.record.check(pipeline)
        return (yield from graded.record.examples(pipeline, graded.truth))
    except Exception as error:
        if fails_every_record(error):
            raise
        return f"{graded.place}: {cause_of(error)}"
