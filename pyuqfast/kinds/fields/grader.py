"""Grades the fields of a stored reply: by a gold object, or by a sheet's cell for each."""

import json
import unicodedata
from dataclasses import replace
from typing import Any

from pyuqfast.errors import InputError
from pyuqfast.estimate import Estimate, Field
from pyuqfast.kinds.fields.grading import Typed, gold_fields, grade_fields
from pyuqfast.kinds.fields.leaves import MISSING
from pyuqfast.kinds.fields.schema import Schema
from pyuqfast.parsing.json_tree import tree_of
from pyuqfast.parsing.yes_or_no import yes_or_no
from pyuqfast.records.gold_cells import GoldCells
from pyuqfast.records.results import Result
from pyuqfast.records.sheets.cells import as_text
from pyuqfast.records.sheets.grader import GoldRow, Grader

_LEFT_OUT = "(missing)"


class _CellsByField(dict[str, Any]):
    """Gold from a sheet, by names such as ``items[0].price``."""


class FieldGrader(Grader):
    def golds(self, result: Result) -> dict[Any, Any]:
        estimate = result.estimate
        if isinstance(result.gold, _CellsByField):
            return dict(result.gold)
        if result.gold is None or not (result.grades and estimate.fields and estimate.answer):
            return {}
        typed = _typed(result)
        keys = gold_fields(typed(tree_of(json.loads(estimate.answer))), result.gold, typed)
        keys = dict.fromkeys(estimate.fields, MISSING) | keys
        return {
            name: _LEFT_OUT if x == MISSING else _shown(json.loads(x)) for name, x in keys.items()
        }

    def truth_in(self, row: GoldRow, result: Result) -> Any:
        fields = result.estimate.fields
        cells = row.of_parts(fields)
        if row.whole is not None:
            if cells:
                raise InputError("It has both `gold` and gold for single fields: keep one.")
            if isinstance(row.whole, str) and list(fields) != [""]:
                raise InputError(
                    "`gold` must be a JSON object, or fill in a column for each field."
                )
            return row.whole
        if not cells:
            return None

        for name, field in fields.items():
            if name in cells:
                cells[name] = _as_its_type(cells[name], field, row.decimal)
            elif field.value in (None, ""):
                cells[name] = _cell_of(field)
            else:
                raise InputError(
                    f"It grades only some fields: fill in `gold_{name}`. Write null where the "
                    "field should have no value."
                )
        return _CellsByField(cells)

    def truth_of(self, other: Estimate, result: Result) -> Any:
        if other.reply is not None:
            raise InputError("It checks a given reply, so it holds no answer of that model's own.")
        return json.loads(other.answer) if other.fields and other.answer else _CellsByField()

    def graded(self, result: Result, truth: Any) -> Result:
        estimate = result.estimate
        if isinstance(truth, _CellsByField):
            grades = {name: _agrees(truth.get(name), x) for name, x in estimate.fields.items()}
            lacking = (name for name, cell in truth.items() if cell != _LEFT_OUT)
            grades |= {name: False for name in lacking if name not in grades}
        else:
            grades = grade_fields(
                estimate if estimate.fields else Estimate(), truth, _typed(result)
            )
        is_right = bool(grades) and all(grades.values())
        return replace(result, gold=truth, grades=grades, correct=is_right)


def _typed(result: Result) -> Typed:
    text = (result.grading or {}).get("schema")
    return Schema(text).typed if text else lambda node: node


def _shown(value: Any) -> Any:
    """A blank cell is no gold, so null and the empty string are written out."""
    return json.dumps(value) if value is None or value == "" else value


def _cell_of(field: Field) -> Any:
    return _LEFT_OUT if field.missing else _shown(field.value)


def _as_its_type(cell: Any, field: Field, decimal: str | None) -> Any:
    """Read a cell as the type of the field's own value, where it can be one."""
    if isinstance(field.value, bool):
        return cell if yes_or_no(cell) is None else yes_or_no(cell)
    if not (isinstance(field.value, (int, float)) and isinstance(cell, str)):
        return cell
    try:  # A comma may mark decimals or thousands, so a cell that could be either is refused.
        text = GoldCells(decimal, ";" if "," in cell else ",").read(cell.strip()) or cell
    except ValueError as error:
        raise InputError(str(error)) from None
    try:
        return json.loads(text.replace(",", "") if decimal != "comma" else text)
    except ValueError:
        return cell


def _agrees(cell: Any, field: Field) -> bool:
    """A spreadsheet keeps neither the white space around a text nor the form of its line ends."""

    def text(value: Any) -> str:
        return unicodedata.normalize("NFC", as_text(value)).strip().replace("\r\n", "\n")

    return cell is not None and text(cell) == text(_cell_of(field))
