"""Rows from an Excel workbook."""

import datetime
import io
import itertools
import warnings
from collections.abc import Iterator
from typing import Any

from pyuqfast.records.columns import Columns
from pyuqfast.records.csv_rows import HEADER_WITHIN, check_names
from pyuqfast.records.rows import Row, key

_Cells = Iterator[tuple[int, list[Any]]]


def rows(name: str, file: io.BufferedReader, fields: Columns) -> Iterator[Row]:
    """Read the one worksheet that has the records. A formula gives the value that Excel saved."""
    import openpyxl

    try:
        with warnings.catch_warnings(action="ignore"):  # of styles that it does not know
            workbook = openpyxl.load_workbook(file, read_only=True, data_only=True)
        tables = {x.title: found for x in workbook.worksheets if (found := _table(x, fields))}
    except Exception as error:  # a zip, its XML and openpyxl each have errors of their own
        raise ValueError(f"{name} is not a whole Excel workbook: {error!s:.100}.") from None
    if not tables:
        advice = "give --question-column" if fields.needs_prompt else fields.advice
        raise ValueError(f"{name} has no column named {fields.essential_names}: {advice}.")
    if len(tables) > 1:
        titles = ", ".join(tables)
        raise ValueError(f"{name} has records in several worksheets ({titles:.200}): keep one.")

    ((keys, numbered),) = tables.values()
    check_names(name, keys, fields)
    for number, cells in numbered:
        values = [_value(cell) for cell in cells]
        is_the_header = [key(str(x or "")) for x in values] == keys
        if any(value is not None for value in values) and not is_the_header:
            pairs = list(zip(keys, cells, strict=False))
            failed = [own for own, cell in pairs if cell.data_type == "e" and fields.is_used(own)]
            fault = f"`{failed[0]}` holds a spreadsheet's error." if failed else None
            by_key = dict.fromkeys(keys) | dict(zip(keys, values, strict=False))
            for own in filter(fields.is_prompt, keys):  # A ticket may be only a number.
                by_key[own] = None if by_key[own] is None else str(by_key[own])
            yield Row(f"{name}, row {number}", by_key, fault)


def _table(sheet: Any, fields: Columns) -> tuple[list[str], _Cells] | None:
    """Return the keys of the header, and the rows below it."""
    sheet.reset_dimensions()  # Some programs save wrong ones.
    numbered = ((number, list(cells)) for number, cells in enumerate(sheet.iter_rows(), 1))
    filled = (row for row in numbered if any(cell.value is not None for cell in row[1]))
    for _, cells in itertools.islice(filled, HEADER_WITHIN):
        keys = [key(str(_value(cell) or "")) for cell in cells]
        if any(map(fields.is_essential, keys)):
            return keys, filled
    return None


def _value(cell: Any) -> Any:
    value = cell.value
    if isinstance(value, str):
        return value.replace("_x000D_", "") if value.strip() else None  # Excel's carriage return
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        value = value.date()
    return (
        str(value)
        if isinstance(value, (datetime.date, datetime.time, datetime.timedelta))
        else value
    )
