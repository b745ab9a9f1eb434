"""Writes a table as CSV, as an Excel workbook or as Parquet."""

import csv
import io
from pathlib import Path
from typing import Any

from pyuqfast import _checks, _files
from pyuqfast.records.sheets import cells
from pyuqfast.records.sheets.table import Table

SUFFIXES = (".csv", ".tsv", ".xlsx", ".parquet")
_MOST_ROWS = 1_048_575  # below the heading, in Excel
_MOST_COLUMNS = 16_384
_WIDEST = 60  # characters


def check_name(path: Path) -> None:
    if path.suffix.lower() not in SUFFIXES:
        raise ValueError(f"The name of a sheet must end in .csv, .xlsx or .parquet, unlike {path}.")
    if path.suffix.lower() == ".parquet":
        _checks.installed("parquet", "pyarrow")


def write(table: Table, path: Path) -> None:
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        data = _parquet(table)
    elif suffix == ".xlsx":
        data = _workbook(table)
    else:
        data = _delimited(table, "\t" if suffix == ".tsv" else ",")
    _files.write_whole(path, data)


def _spreadsheet_rows(table: Table) -> list[list[Any]]:
    """Make text of all that a spreadsheet would not give back as it is."""

    def cell(value: Any, is_gold: bool) -> Any:
        if isinstance(value, bool):  # Excel saves TRUE in the language of its user.
            return ("yes" if value else "no") if is_gold else value
        if value is None or (isinstance(value, float) and not is_gold):
            return value
        text = cells.as_text(value)
        is_a_number = isinstance(value, (int, float)) and cells.is_kept_as_a_number(text)
        return value if is_a_number else cells.shortened(_encodable(text))

    golds = set(table.gold_columns)
    rows = [[cell(value, i in golds) for i, value in enumerate(row)] for row in table.rows]
    return [[*map(_encodable, table.headings)], *rows]


def _encodable(text: str) -> str:
    return text.encode(errors="replace").decode()


def _delimited(table: Table, delimiter: str) -> bytes:
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter)
    for row in _spreadsheet_rows(table):
        writer.writerow(cells.guarded(x) if isinstance(x, str) else cells.as_text(x) for x in row)
    return text.getvalue().encode(
        "utf-8-sig"
    )  # Without the mark, Excel takes it for another encoding.


def _workbook(table: Table) -> bytes:
    from openpyxl import Workbook
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE, WriteOnlyCell
    from openpyxl.utils import get_column_letter

    if len(table.rows) > _MOST_ROWS or len(table.headings) > _MOST_COLUMNS:
        raise ValueError(
            f"There are {len(table.rows):,} rows of {len(table.headings):,} columns, and Excel "
            f"holds {_MOST_ROWS:,} of {_MOST_COLUMNS:,}: write .parquet or .csv."
        )
    rows = _spreadsheet_rows(table)
    workbook = Workbook(write_only=True)
    sheet = workbook.create_sheet("results")
    sheet.freeze_panes = "B2"
    sheet.auto_filter.ref = f"A1:{get_column_letter(len(table.headings) or 1)}{len(rows)}"
    for number, column in enumerate(zip(*rows[:100], strict=True), 1):
        longest = max(len(value) for value in column if isinstance(value, str))
        sheet.column_dimensions[get_column_letter(number)].width = min(longest + 4, _WIDEST)

    def cell(value: Any, is_gold: bool) -> Any:
        if isinstance(value, str):
            made = WriteOnlyCell(sheet, ILLEGAL_CHARACTERS_RE.sub("\ufffd", value))
            made.data_type = "s"  # and no formula, whatever it begins with
        elif value is None and is_gold:
            made = WriteOnlyCell(sheet)
        else:
            return value
        made.number_format = "@"  # so that what is typed there stays text too
        return made

    golds = set(table.gold_columns)
    for row in rows:
        sheet.append([cell(value, i in golds) for i, value in enumerate(row)])
    data = io.BytesIO()
    workbook.save(data)
    return data.getvalue()


def _parquet(table: Table) -> bytes:
    import pyarrow
    from pyarrow import parquet

    def column(values: list[Any]) -> Any:
        """A column has one type, so one with several becomes text."""
        types = {type(value) for value in values if value is not None}
        fits = all(abs(value) < 2**53 for value in values if type(value) is int)
        if types and fits and (types <= {int, float} or types == {bool}):
            return pyarrow.array(values)
        texts = [None if x is None else _encodable(cells.as_text(x)) for x in values]
        return pyarrow.array(texts, pyarrow.string())

    columns = [column([row[i] for row in table.rows]) for i in range(len(table.headings))]
    data = io.BytesIO()
    parquet.write_table(pyarrow.table(columns, names=table.headings), data)
    return data.getvalue()
