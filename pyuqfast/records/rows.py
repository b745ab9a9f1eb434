"""A row of a file or a table, and the cells in it."""

import ast
import functools
import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from pyuqfast import _checks

_MAX_LITERAL_CHARACTERS = 1_000_000
# NumPy leaves out the commas between strings, and Python would then join the strings into one.
_STRINGS_WITH_NO_COMMA = re.compile(r"""['"]\n? ['"]""")


@dataclass(frozen=True)
class Row:
    place: str  # for messages
    values: dict[str, Any] = field(default_factory=dict)
    fault: str | None = None  # why it could not be read


@functools.lru_cache(4096)
def key(name: str) -> str:
    """Return the form in which ``Question Id`` and ``question_id`` name the same field."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def decoded(cell: Any, openers: str = "[") -> Any:
    """Read a cell that holds a list or an object, as JSON or as pandas writes it."""
    if not (isinstance(cell, str) and cell.lstrip().startswith(tuple(openers))):
        return cell
    try:
        return json.loads(cell)
    except (RecursionError, ValueError):
        return _python_literal(cell)


def _python_literal(cell: str) -> Any:
    if len(cell) > _MAX_LITERAL_CHARACTERS or _STRINGS_WITH_NO_COMMA.search(cell):
        return cell
    try:
        return json.loads(json.dumps(ast.literal_eval(cell.strip())))
    except (MemoryError, RecursionError, SyntaxError, TypeError, ValueError):
        return cell


def strings_in(cell: Any) -> Any:
    """Return the strings that a cell lists, or else the cell. "[1, 2]" stays one, an interval."""
    items = decoded(cell)
    are_strings = isinstance(items, list) and all(isinstance(item, str) for item in items)
    return items if are_strings else cell


def is_scalar(value: object) -> bool:
    return isinstance(value, (str, int)) or (isinstance(value, float) and math.isfinite(value))


def is_strict_json(value: object) -> bool:
    try:
        json.dumps(value, allow_nan=False)
    except ValueError:
        return False
    return True


def indexed(items: Iterable[Any]) -> Iterator[tuple[Any, Any]]:
    """Pair each item with its label in a pandas index, or else its place. A table gives rows."""
    table: Any = items
    if hasattr(table, "itertuples"):  # pandas, whose missing cells become None
        rows = table.astype(object).where(table.notna(), None).to_dict("records")
        return zip(table.index.tolist(), rows, strict=True)
    if hasattr(table, "iloc"):  # one of its columns
        return zip(table.index.tolist(), table.tolist(), strict=True)
    if hasattr(table, "iter_rows"):  # polars
        items = table.iter_rows(named=True)
    elif hasattr(table, "to_pylist"):  # Arrow
        items = table.to_pylist()
    elif isinstance(items, Mapping):
        raise TypeError("Give a list of records, and not one record or a mapping of columns.")
    return enumerate(_checks.items(items))
