"""From graded questions to a probe."""

import contextlib
import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from pyuqfast import _checks
from pyuqfast._progress import progress_bar
from pyuqfast.calibration.probing import regression
from pyuqfast.calibration.probing.examples import Example, Journal, candidate_layers
from pyuqfast.calibration.probing.fitted import SETTINGS, Fitted, question_digest
from pyuqfast.engine.local.executor import LocalExecutor
from pyuqfast.engine.requests import Job
from pyuqfast.errors import cause_of, fails_every_record
from pyuqfast.kinds.base import Request
from pyuqfast.pipeline.call import Call
from pyuqfast.pipeline.pipeline import Pipeline
from pyuqfast.records.rows import Record
from pyuqfast.registry import request_for


def fit(
    pipeline: Pipeline,
    records: Sequence[Record],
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
    regression.check_count(len(records))
    layers = candidate_layers(pipeline.executor.depth)
    executor = pipeline.executor.tapping(layers)
    executor.describe(is_relied_on=True)
    call, requests = (
        Call(replace(pipeline, executor=executor, policy=None), options),
        list[Request](),
    )
    for record in records:  # before the slow part
        try:
            requests.append(request := request_for(record))
            parts = request.kind.get("parts", "fields")
            if record.truth is None:
                raise ValueError("It has no gold answer.")
            if parts != requests[0].kind.get("parts", "fields"):
                raise ValueError("A probe is for one kind: all records need a schema, or none.")
            request.check_truth(call.setup, record.truth)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{record.place}: {error}") from None
    settings = dict(call.settings | {"parts": parts} | dict(call.sampling))
    with (
        contextlib.closing(Journal(journal_path, settings)) as journal,
        progress_bar() as progress,
    ):
        keys = {
            journal.key(*_inputs(x)): (x, request)
            for x, request in zip(records, requests, strict=True)
        }
        examples = {key: kept for key in keys if (kept := journal.get(key)) is not None}
        left, faults = [key for key in keys if key not in examples], []
        bar = progress.add_task("Reading paths", total=len(keys), completed=len(examples))
        jobs = (_examples(call, *keys[key]) for key in left)
        for key, outcome in zip(left, executor.run(jobs), strict=True):
            if isinstance(outcome, str):
                faults.append(outcome)
            else:
                journal.put(key, outcome)
                examples[key] = outcome
            progress.advance(bar)
        if faults:
            warnings.warn(
                f"{len(faults):,} questions failed, and are left out. {faults[0]}", stacklevel=1
            )
        ordered = [example for key in sorted(examples) for example in examples[key]]
        found = regression.fit(
            ordered, layers, lambda steps: progress.track(steps, description="Fitting")
        )
    digests = np.unique([*map(question_digest, {example.question for example in ordered})])
    report = found.report | ({} if parts == "answer" else {"parts": parts})
    names = "version", "model", "max_new_tokens", *SETTINGS
    stored = {name: settings[name] for name in names if name in settings}
    return Fitted(found.layers, found.weights, found.bias, digests, stored, report)


def _inputs(one: Record) -> list[Any]:
    return [
        one.prompt,
        one.context,
        one.system,
        one.paths,
        one.reply,
        one.schema,
        one.tools,
        one.truth,
    ]


def _examples(call: Call, record: Record, request: Request) -> Job[list[Example] | str]:
    """Returns the question's examples, or a sentence that says why it has none."""
    try:
        request.input_settings(call.setup)
        return (yield from request.examples(call.setup, record.truth))
    except Exception as error:
        if fails_every_record(error):
            raise
        return f"{record.place}: {cause_of(error)}"
