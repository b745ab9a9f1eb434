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
    """A group's rows may lie anywhere, so the table is held in memory."""
    assert fields.group
    table, names = list[tuple[Row, dict[str, Any]]](), set[str]()
    for row in rows:
        if row.fault:  # its question would be judged on too few samples, and we do not know which
            raise ValueError(f"{row.place}: {row.fault}")
        values = fields.values_of(row) | {key(name): x for name, x in row.values.items()}
        names |= {name for name, x in values.items() if isinstance(x, (str, dict))}
        names |= values.keys() & {key(fields.paths)}
        if fields.paths == "paths" and "paths" not in values and _is_response(row.values):
            values, names = values | {"paths": row.values}, names | {"paths"}
        table.append((row, values))
    if table and not any(key(fields.group) in values for _, values in table):
        has = ", ".join(table[0][0].values)[:200]
        raise ValueError(f"No row has `{fields.group}` (the first has {has}): check --group-by.")
    column, groups = _sample_column(names, fields) if table else "", defaultdict(list)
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
    fault, has_gold = None, any(values.get(key(fields.gold)) is not None for _, values in rows)
    for name in dict.fromkeys(name for _, values in rows for name in values):
        given = [values[name] for _, values in rows if values.get(name) not in (None, "")]
        if (
            name in (column, "choices", "response", "error")
            or not given
            or not fields.is_used(name)
        ):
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
    """A choice as in OpenAI's API, or only its text."""
    if isinstance(sample := values.get(column), dict):
        return sample
    is_parts = isinstance(sample, list) or str(sample).startswith(('[{"', "[{'"))
    sample = decoded(sample) if is_parts else sample
    if isinstance(sample, list) and sample and all(map(completions.is_choice, sample)):
        return {"choices": sample}
    # A bare number may have been saved as a number.
    content = sample if isinstance(sample, list) else "" if sample is None else str(sample)
    is_items = isinstance(content, list) and column == "output"  # of the Responses API
    names = [*completions.REASON_FIELDS[:-1], *["status"] * is_items]
    reason = next((values[key(name)] for name in names if values.get(key(name))), None)
    logprobs = values["logprobs"] if isinstance(values.get("logprobs"), dict) else None
    choice = {
        "output" if is_items else "text": content,
        "finish_reason": reason,
        "logprobs": logprobs,
    }
    return choice if reason or logprobs or isinstance(content, list) else content
