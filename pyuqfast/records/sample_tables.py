"""Joins a table that has one row for each sample into one row for each question."""

import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from pyuqfast.records import completions
from pyuqfast.records.columns import Columns
from pyuqfast.records.rows import Row, decoded, key

_USUAL_NAMES = ("path", "completion", "response", "reply", "output", "sample", "text")


def grouped(rows: Iterable[Row], fields: Columns) -> Iterator[Row]:
    """Join each group's rows. They may lie anywhere, so the table is held in memory."""
    assert fields.group
    table: list[tuple[Row, dict[str, Any]]] = []
    names: set[str] = set()  # These columns may hold the samples.
    for row in rows:
        if row.fault:  # its question would be judged on too few samples, and we do not know which
            raise ValueError(f"{row.place}: {row.fault}")
        values = fields.values_of(row) | {key(name): x for name, x in row.values.items()}
        names |= {name for name, x in values.items() if isinstance(x, (str, dict))}
        names |= values.keys() & {key(fields.paths)}
        if fields.paths == "paths" and "paths" not in values and _is_response(row.values):
            values["paths"] = row.values
            names.add("paths")
        table.append((row, values))
    if table and not any(key(fields.group) in values for _, values in table):
        has = ", ".join(table[0][0].values)[:200]
        raise ValueError(f"No row has `{fields.group}` (the first has {has}): check --group-by.")
    column = _sample_column(names, fields) if table else ""
    groups = defaultdict(list)
    for row, values in table:
        if _sample(values, column) == "":  # such as a total or a note below the table
            warnings.warn(f"Rows with no `{column}` are left out.", stacklevel=1)
        elif values.get(key(fields.group)) in (None, ""):
            raise ValueError(f"{row.place}: The row has no `{fields.group}`.")
        else:
            groups[str(values[key(fields.group)]).strip()].append((row, values))
    return (_joined(some, column, fields) for some in groups.values())


def _is_response(row: dict[str, Any]) -> bool:
    choices = row.get("choices") or row.get("candidates")
    has_choices = isinstance(choices, list) and all(isinstance(one, dict) for one in choices)
    return has_choices or completions.is_response(row)


def _sample_column(names: set[str], fields: Columns) -> str:
    taken = {key(name or "") for name in (fields.question, fields.gold, fields.id, fields.group)}
    usual = [name for name in _USUAL_NAMES if name in names - taken]
    if key(fields.paths) in names:
        return key(fields.paths)
    if fields.paths == "paths" and len(usual) == 1:
        return usual[0]
    if fields.paths == "paths" and len(usual) == 2 and "sample" in usual:  # that is its number
        return next(name for name in usual if name != "sample")
    has = ", ".join(sorted(names))[:200]
    raise ValueError(f"Name the column that holds the samples with --paths-column (of {has}).")


def _joined(rows: list[tuple[Row, dict[str, Any]]], column: str, fields: Columns) -> Row:
    assert fields.group
    joined: dict[str, Any] = {key(fields.paths): [_sample(values, column) for _, values in rows]}
    fault = None
    has_gold = any(values.get(key(fields.gold)) is not None for _, values in rows)
    for name in dict.fromkeys(name for _, values in rows for name in values):
        given = [values[name] for _, values in rows if values.get(name) not in (None, "")]
        is_of_a_sample = name in (column, "choices", "response", "error")
        if is_of_a_sample or not given or not fields.is_used(name):
            continue
        if name == "correct" and has_gold:  # it grades each sample, and not the vote
            continue
        if all(value == given[0] for value in given):
            joined[name] = given[0]
        elif name in map(key, fields.keep):
            joined[name] = given
        elif name not in (key(fields.id), key(fields.group), "custom_id"):
            fault = f"The rows of one `{fields.group}` differ in `{name}`."
    joined.setdefault(key(fields.group), rows[0][1][key(fields.group)])
    joined.setdefault(key(fields.id), joined[key(fields.group)])
    return Row(rows[0][0].place, joined, fault)


def _sample(values: dict[str, Any], column: str) -> Any:
    """Return a row's sample as a choice in OpenAI's format, or as text if it is no more."""
    sample = values.get(column)
    if isinstance(sample, dict):
        return sample
    if isinstance(sample, list) or str(sample).startswith(('[{"', "[{'")):
        sample = decoded(sample)
    is_a_list = isinstance(sample, list)
    if is_a_list and sample and all(map(completions.is_choice, sample)):
        return {"choices": sample}
    if not is_a_list:  # A bare number may have been saved as a number.
        sample = "" if sample is None else str(sample)

    # Only in the Responses API does `status` say why a reply ended.
    is_responses_api = is_a_list and column == "output"
    names = [name for name in completions.REASON_FIELDS if is_responses_api or name != "status"]
    reason = next((values[key(name)] for name in names if values.get(key(name))), None)
    logprobs = values["logprobs"] if isinstance(values.get("logprobs"), dict) else None
    if not (reason or logprobs or is_a_list):
        return sample
    content_name = "output" if is_responses_api else "text"
    return {content_name: sample, "finish_reason": reason, "logprobs": logprobs}
