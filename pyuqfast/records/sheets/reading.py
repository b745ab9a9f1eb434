"""Reads a sheet's rows back, in whatever form a spreadsheet has saved it."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from pyuqfast.records import files
from pyuqfast.records.columns import Columns
from pyuqfast.records.rows import Row, key
from pyuqfast.records.sheets import cells
from pyuqfast.records.sheets.table import Table

INPUT_COLUMNS = ("input", "question", "prompt")


@dataclass(frozen=True)
class _SheetColumns(Columns):
    """Every column is read, and the header is the row that names the records."""

    needs_prompt: bool = False

    @property
    def essential_names(self) -> str:
        return "`id`, `input` or `question`"

    @property
    def advice(self) -> str:
        return "keep the first columns of the exported sheet"

    def is_essential(self, name: str) -> bool:
        return key(name) in ("id", *INPUT_COLUMNS)

    def is_used(self, name: str) -> bool:
        return bool(name.strip())


def rows_of(path: Path, decimal: str | None = None) -> Iterator[Row]:
    """Yield the rows, with their cells by the keys of their columns."""
    for row in files.read(path, _SheetColumns(), files.Layout(decimal=decimal)):
        if row.fault:
            raise ValueError(f"{row.place}: {row.fault}")
        yield Row(row.place, {key(name): cell for name, cell in row.values.items()})


def check_nothing_is_lost(path: Path, table: Table) -> None:
    """Refuse to replace a file, unless it is an export to which nobody has added anything."""
    if not (path.is_file() and path.stat().st_size):
        return
    refusal = f"{path} exists, and may hold work that would be lost: choose another name."
    try:
        rows = [row.values for row in rows_of(path)]
    except ValueError:
        raise ValueError(refusal) from None

    headings = [key(cells.guarded(heading)) for heading in table.headings]
    headings_in_any_format = {*headings, *map(key, table.headings)}
    new_rows = {_plain(row[0]): row for row in table.rows}
    for row in rows:
        filled = {name for name, cell in row.items() if cell is not None}
        if "abstain" not in row or not filled <= headings_in_any_format:
            raise ValueError(refusal)
        new = new_rows.get(_plain(row.get("id")))
        for i in table.gold_columns:
            if headings[i] in filled and not (new and _plain(new[i]) == _plain(row[headings[i]])):
                raise ValueError(refusal)


def _plain(cell: object) -> str:
    if isinstance(cell, bool):
        return "yes" if cell else "no"
    return cells.unguarded(cells.as_text(cell)).strip()
