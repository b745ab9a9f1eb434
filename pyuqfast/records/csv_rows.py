"""Rows from delimited text, as spreadsheets save it."""

import csv
import itertools
import re
from collections import Counter, deque
from collections.abc import Iterator
from typing import NamedTuple

from pyuqfast.records.columns import Columns
from pyuqfast.records.gold_cells import GoldCells
from pyuqfast.records.rows import Row, key
from pyuqfast.records.text_lines import MAX_LINE_CHARACTERS, Line

HEADER_WITHIN = 20  # lines

_DELIMITERS = ",;\t|"
_ONE_COLUMN = "\x1f"  # with one column, a comma is only a comma


class Header(NamedTuple):
    delimiter: str
    names: list[str]


def header_in(line: str, fields: Columns) -> Header | None:
    """The line is the header if one of its cells names a field that records must have."""
    if len(line) > 100_000:
        return None
    splits = [
        Header(d, next(csv.reader([line], delimiter=d, skipinitialspace=True), []))
        for d in _DELIMITERS
    ]
    named = [header for header in splits if any(map(fields.is_essential, header.names))]
    best = max(named, key=lambda header: len(header.names), default=None)
    return best._replace(delimiter=_ONE_COLUMN) if best and len(best.names) == 1 else best


def rows(name: str, lines: Iterator[Line], fields: Columns, decimal: str | None) -> Iterator[Row]:
    lines, numbered = _numbered_columns(lines, fields)
    delimiter, names = numbered or _find_header(name, lines, fields)
    has_header = not numbered
    keys = [key(column) for column in names]
    check_names(name, keys, fields)
    golds = GoldCells(decimal, delimiter)
    for number, cells, fault in _cells(lines, delimiter, len(names)):
        place = f"{name}, line {number}"
        if not fault and (
            not "".join(cells).strip() or (has_header and list(map(key, cells)) == keys)
        ):
            continue  # an empty row, or the header again in joined files
        if "".join(cells[len(names) :]).strip():
            fault = "The row has more cells than the header: quote a cell that holds the delimiter."
        values = {column: cell.strip() or None for column, cell in zip(keys, cells, strict=False)}
        values = dict.fromkeys(keys) | values  # a short row has blank cells at its end
        if fields.reply and values.get(reply := key(fields.reply)):
            values[reply] = cells[keys.index(reply)]  # its spans count white space too
        if gold := values.get(key(fields.gold)):
            golds.check_marks(place, gold)
            try:
                values[key(fields.gold)] = golds.read(gold)
            except ValueError as error:
                fault = str(error)
        yield Row(place, values, fault)


def check_names(name: str, keys: list[str], fields: Columns) -> None:
    for column, count in Counter(filter(fields.is_used, keys)).items():
        if count > 1:
            raise ValueError(f"{name} has two columns named `{column}`: rename or remove one.")


def _numbered_columns(
    lines: Iterator[Line], fields: Columns
) -> tuple[Iterator[Line], Header | None]:
    """A table has no header if the user names the question's column by its number, from 1."""
    if not (fields.question or "").isdecimal():
        return lines, None
    start = list(
        itertools.islice(itertools.dropwhile(lambda line: not line.text.strip(), lines), 1)
    )
    first = start[0].text[:100_000] if start else ""
    cells = {
        d: next(csv.reader([first], delimiter=d, skipinitialspace=True), []) for d in _DELIMITERS
    }
    delimiter = "\t" if len(cells["\t"]) > 1 else max(cells, key=lambda d: len(cells[d]))
    names = [str(number) for number, _ in enumerate(cells[delimiter], 1)]
    # A header may have numbers for names, as pandas writes one, or as a column for a year has.
    has_header = fields.question not in names or "".join(cells[delimiter]).strip().isdecimal()
    return itertools.chain(start, lines), None if has_header else Header(delimiter, names)


def _find_header(name: str, lines: Iterator[Line], fields: Columns) -> Header:
    first = ""
    for line in itertools.islice((line for line in lines if line.text.strip()), HEADER_WITHIN):
        if header := header_in(line.text, fields):
            return header
        first = first or line.text.strip()[:80]
    if not first:
        raise ValueError(f"{name} has no records.")
    if fields.group or not fields.needs_prompt:
        found = f"{name} has no column {fields.essential_names} (it begins {first!r})"
        raise ValueError(f"{found}: {fields.advice}.")
    raise ValueError(
        f"{name} has no column named {fields.essential_names} (it begins {first!r}): name the "
        "right one with --question-column. If it has no header, give numbers, as in "
        "--question-column 1 --gold-column 2, or --format lines if each line is a question."
    )


def _cells(
    lines: Iterator[Line], delimiter: str, columns: int
) -> Iterator[tuple[int, list[str], str | None]]:
    """A stray quote spoils its own line, and not the rows that it would swallow."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
    again: deque[Line] = deque()
    taken: list[Line] = []

    def feed() -> Iterator[str]:
        size = 0
        while size <= MAX_LINE_CHARACTERS and (
            line := again.popleft() if again else next(lines, None)
        ):
            taken.append(line)
            size += len(line.text)
            yield line.text

    def parse(texts: Iterator[str], *, strict: bool) -> list[str] | None:
        return next(
            csv.reader(texts, delimiter=delimiter, skipinitialspace=True, strict=strict), None
        )

    while True:
        taken.clear()
        fault = None
        try:
            if (cells := parse(feed(), strict=True)) is None:
                return
        except csv.Error:
            again.extendleft(reversed(taken[1:]))
            del taken[1:]
            text = taken[0].text.rstrip("\n")
            unpadded = re.sub(rf'" +(?={re.escape(delimiter)}|$)', '"', text)
            try:
                cells = parse(iter([unpadded]), strict=True) or []
            except csv.Error:  # many writers of TSV never quote
                cells = text.split(delimiter)
                if delimiter not in ("\t", _ONE_COLUMN) or len(cells) != columns:
                    fault = 'A quote is out of place: inside a quoted cell, write it as "".'
        yield taken[0].number, cells, next((line.fault for line in taken if line.fault), fault)
