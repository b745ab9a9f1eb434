"""The digest by which releases up to 0.4 knew a run's input, so that their runs still resume.

They digested what they had read out of each row, and not the row.
"""

import hashlib
import json
import warnings
from typing import Any

import xxhash

from pyuqfast.records.columns import Columns
from pyuqfast.records.entries import Entry, entry_of
from pyuqfast.records.rows import Row


def wrote(state: Any) -> bool:
    return isinstance(state, dict) and "sha256" in state


class FormerTally:
    def __init__(self, columns: Columns, is_a_stream: bool) -> None:
        self._columns = columns
        self._counts_default_ids = is_a_stream
        self._texts = hashlib.sha256()
        self._logs = xxhash.xxh3_64()
        self._has_a_bad_row = False

    def add(self, row: Row, number: int) -> None:
        entry = entry_of(row, self._columns, number if self._counts_default_ids else None)
        if entry.error:
            self._has_a_bad_row = True
            return
        texts, logs = _as_they_read_it(entry)
        self._texts.update(json.dumps(texts).encode())
        self._logs.update(json.dumps(logs, default=str).encode())

    def matches(self, state: dict[str, Any]) -> bool:
        if self._has_a_bad_row:  # for which they digested the words of their own error
            warnings.warn(
                "An earlier release began this run, and some of its records are bad. So only the "
                "number of records and their ids are compared with those that it began with.",
                stacklevel=1,
            )
            return True
        logs = self._logs.hexdigest()
        return state["sha256"] == self._texts.hexdigest() and state.get("logs", logs) == logs


def _as_they_read_it(entry: Entry) -> tuple[list[Any], list[Any]]:
    inputs = entry.inputs
    paths: Any = inputs.paths()
    logs: list[Any] = [inputs.model]
    calls = [path.calls for path in paths or () if path.calls]
    if inputs.has_an_apis_replies:
        logs += [path.logprobs for path in paths]
        paths = [(path.text, path.finish_reason, bool(path.logprobs)) for path in paths]
    elif paths:
        paths = [path.text for path in paths]
    texts = [entry.id, entry.prompt, paths, entry.gold, None]

    # Each release added a group of fields, which counted only where a record had one of them.
    context = inputs.context
    if isinstance(context, list):
        context = "\n\n".join(context) or None
    optional = [context, inputs.system, entry.own_grade, entry.kept]
    if any(value is not None for value in optional):
        texts += optional

    spans = entry.truth if entry.gold is None else None
    tools = inputs.already_read.get("tools")
    schema = inputs.already_read.get("schema")
    if schema is None and not tools:
        schema = inputs.defaults.get("schema")
    typed = [inputs.given_reply, spans, schema, tools, calls or None]
    if any(value is not None for value in typed):
        texts += [*typed, "unsupported" in inputs.columns.gold_names]

    if questions := inputs.already_read.get("questions") or inputs.defaults.get("questions"):
        texts.append(questions)
    return texts, logs
