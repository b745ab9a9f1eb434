"""Finds a decision's questions and gold answers in a row."""

import functools
import os
from collections.abc import Mapping
from typing import Any

from pyuqfast.errors import InputError
from pyuqfast.records import image_parts
from pyuqfast.records.columns import Columns
from pyuqfast.records.inputs import Inputs, RowInputs, inputs_of_item
from pyuqfast.records.rows import decoded, is_strict_json, key


def own_questions(inputs: Inputs) -> Any:
    return inputs.get("questions", lambda cell: decoded(cell, "{"))


def gold_columns(columns: Columns) -> dict[str, str]:
    """Map each column such as ``team``, ``gold_team`` or ``team_gold`` to its question."""
    questions = tuple(columns.defaults.get("questions") or ())
    return _gold_columns(questions, columns.gold, (*columns.prompt_names, columns.id))


@functools.lru_cache(16)
def _gold_columns(questions: tuple[str, ...], gold: str, others: tuple[str, ...]) -> dict[str, str]:
    taken = {key(name) for name in (gold, *others)}
    found = {}
    for name in questions:
        for column in name, f"{gold} {name}", f"{gold}.{name}", f"{name} {gold}":
            if key(column) not in taken:
                found[key(column)] = name
    return found


def golds_in(row: RowInputs) -> Any:
    """Join a row's `gold` and its column for each question. None if all are blank."""
    golds = row.gold_as_json()
    for column, name in _grading_columns(row).items():
        gold = row.cell(column)
        if gold is None or not str(gold).strip():
            continue
        golds = {} if golds is None else golds
        if not isinstance(golds, dict) or golds.get(name, gold) != gold:
            raise InputError(f"The record has two gold answers for `{name}`.", "gold")
        golds = golds | {name: gold}

    if not is_strict_json(golds):
        raise InputError("A gold answer is an infinite number.", "gold")
    are_blank = isinstance(golds, dict) and all(gold in (None, "") for gold in golds.values())
    return None if are_blank else golds


def _grading_columns(row: RowInputs) -> dict[str, str]:
    """Choose the columns that grade a row. One that says "gold" does so even where it is blank.

    Beside it, a column that is only named like the question may be an old prediction.
    """
    in_the_row_or_file = {*map(key, row.row.values), *row.columns.in_the_file}
    present = {
        column: name
        for column, name in gold_columns(row.columns).items()
        if column in in_the_row_or_file or row.cell(column) is not None
    }
    marked = {column: name for column, name in present.items() if column != key(name)}
    if key(row.columns.gold) in in_the_row_or_file or row.gold() is not None:
        return marked
    return marked | {x: name for x, name in present.items() if name not in marked.values()}


def inputs_of_input(item: Any, columns: Columns) -> Inputs:
    """Read an item of `decide_many`. An object with no `input` is itself the input."""
    names = {key(str(name)): name for name in item} if isinstance(item, Mapping) else {}
    if "input" in names or not names.keys().isdisjoint(image_parts.COLUMNS):
        if "input" not in names and (others := names.keys() - columns.used - {"questions"}):
            raise InputError(
                f"The item has an image and `{names[min(others)]}`, and no `input`: put what is "
                "to be judged under `input`, which may be empty.",
                "input",
            )
        return inputs_of_item(item, columns)
    for own_key, name in names.items():
        if own_key == key(columns.gold) or own_key in gold_columns(columns):
            raise InputError(
                f"The item has no `input`, so the model would be shown all of it, and `{name}` "
                "may hold the right answer: put what is to be judged under `input`.",
                "input",
            )
    is_an_image = isinstance(item, (bytes, os.PathLike)) or hasattr(item, "getexif")
    return inputs_of_item({"image" if is_an_image else "input": item}, columns)
