"""Reads rows from a file of any format, or from standard input."""

import codecs
import io
import itertools
import math
import os
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any, TypeVar

from pyuqfast import _checks
from pyuqfast.records import csv_rows, json_rows, sample_tables, text_lines, xlsx_rows
from pyuqfast.records.columns import Columns
from pyuqfast.records.rows import Row
from pyuqfast.records.text_lines import STANDARD_INPUT

_T = TypeVar("_T")

_BY_SUFFIX = {".csv": "csv", ".tsv": "csv", ".parquet": "parquet"}
_NOT_TEXT = {
    b"PK\x03\x04": "a zip file, or an Excel file by another name",
    b"\xd0\xcf\x11\xe0": "an Excel file of the old kind",
}


@dataclass(frozen=True)
class Layout:
    """What the user says of a file. None is for us to find out."""

    format: str | None = None
    encoding: str | None = None
    decimal: str | None = None


def read(path: Path, fields: Columns, layout: Layout | None = None) -> Iterator[Row]:
    rows = _rows(path, fields, layout)
    yield from sample_tables.grouped(rows, fields) if fields.group else rows


def while_unchanged(path: Path, first: os.stat_result, items: Iterator[_T]) -> Iterator[_T]:
    """Yield the items, and fail if the file changes, since they are then not those counted."""
    for item in itertools.chain(items, [None]):
        if ((now := path.stat()).st_size, now.st_mtime_ns) != (first.st_size, first.st_mtime_ns):
            raise ValueError(f"{path} changed while it was read: put it back, and run again.")
        yield from [item] if item else []


def _rows(path: Path, fields: Columns, layout: Layout | None) -> Iterator[Row]:
    unpacked = (
        path.with_suffix("") if path.suffix.lower() in text_lines.COMPRESSED_SUFFIXES else path
    )
    layout = layout or Layout()
    suffix = unpacked.suffix.lower()
    name = "standard input" if path == STANDARD_INPUT else path.name
    kind = "csv" if layout.format == "tsv" else layout.format or _BY_SUFFIX.get(suffix)
    encoding = _encoding(layout.encoding)
    with text_lines.opened(path) as file:
        start = file.peek(4)
        if kind == "parquet" or (not layout.format and start.startswith(b"PAR1")):
            yield from _parquet(name, file, fields)
            return
        if suffix == ".xlsx" and start.startswith(b"PK"):
            yield from xlsx_rows.rows(name, file, fields)
            return
        for mark, what in _NOT_TEXT.items():
            if start.startswith(mark):
                raise ValueError(f"{name} is {what}: unpack it, or save it as .xlsx or CSV.")
        whole = kind == "json" or (not kind and suffix == ".json")
        limit = json_rows.MAX_DOCUMENT_CHARACTERS if whole else text_lines.MAX_LINE_CHARACTERS
        lines = text_lines.lines(name, file, encoding, limit)
        if kind is None:
            lines, ahead = itertools.tee(lines)
            kind = _guess(name, suffix, (line.text.strip() for line in ahead), fields)
            del ahead  # or the tee would keep every line for it
        if kind == "jsonl":
            yield from json_rows.lines(name, lines)
        elif kind == "json":
            yield from json_rows.document(name, lines, fields)
        elif kind == "csv":
            yield from csv_rows.rows(name, lines, fields, layout.decimal)
        else:
            yield from _questions(name, lines, fields)


def _encoding(name: str | None) -> str | None:
    try:
        "".encode(name or "utf-8")
        return name and codecs.lookup(name).name
    except LookupError:
        raise ValueError(
            f"--encoding {name} is unknown: try cp1252, cp1251 or shift_jis."
        ) from None


def _guess(name: str, suffix: str, lines: Iterator[str], fields: Columns) -> str:
    lines = filter(None, lines)
    first = next(lines, "")
    if re.match(r"\{$|\[\s*(\{|$)", first):
        return "json"
    if suffix == ".json":
        return "jsonl" if first.endswith("}") and next(lines, "").startswith("{") else "json"
    if suffix in (".jsonl", ".ndjson"):
        return "jsonl"
    if re.match(r'\[\s*"', first):
        return "json"
    for line in itertools.islice(itertools.chain([first], lines), csv_rows.HEADER_WITHIN):
        if re.match(r'\{\s*"', line):
            return "jsonl"
        if (header := csv_rows.header_in(line, fields)) and len(header.names) > 1:
            return "csv"
    if fields.question or fields.group or not fields.needs_prompt:
        return "csv"
    if suffix != ".txt" and first:
        message = f"Each line of {name} is read as a question. If that is wrong, give --format."
        warnings.warn(message, stacklevel=1)
    return "lines"


def _questions(name: str, lines: Iterator[text_lines.Line], fields: Columns) -> Iterator[Row]:
    """A column that was saved with its header loses that, and the title above it."""
    lines = (line for line in lines if line.text.strip())
    start = list(itertools.islice(lines, 3))
    skipped = next((i for i, line in enumerate(start, 1) if fields.is_prompt(line.text)), 0)
    for number, line, fault in itertools.chain(start[skipped:], lines):
        yield Row(f"{name}, line {number}", {fields.question or "question": line.strip()}, fault)


def _parquet(name: str, file: io.BufferedReader, fields: Columns) -> Iterator[Row]:
    _checks.installed("parquet", "pyarrow")
    import pyarrow
    from pyarrow import parquet

    if not file.seekable():
        raise ValueError("Parquet cannot be read from a pipe: give the file's name.")
    try:
        table = parquet.ParquetFile(file, pre_buffer=False)
        names = table.schema_arrow.names
        used = [*filter(fields.is_used, names)] if any(map(fields.is_essential, names)) else None
        used = None if fields.group else used  # the samples' column is not known yet
        batches = table.iter_batches(256, columns=used)
        for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
            values = {column: plain(value) for column, value in row.items()}
            if any(value not in (None, "") for value in values.values()):
                yield Row(f"{name}, row {number}", values)
    except (OSError, pyarrow.ArrowException) as error:
        raise ValueError(f"{name} is not a whole Parquet file: {error}") from None


def plain(value: Any) -> Any:
    """A value from Arrow or NumPy, as JSON would hold it."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, dict):  # a struct gives every message every field
        return {key: plain(item) for key, item in value.items() if item is not None}
    if isinstance(value, (list, tuple)):
        return [plain(item) for item in value]
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    if isinstance(value, float) and math.isnan(value):
        return None
    if isinstance(value, Decimal):
        return f"{value:f}"
    return value if value is None or isinstance(value, (str, int, float)) else str(value)
