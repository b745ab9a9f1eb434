"""Reads a request's schema and tools, which a table may hold as text or padded with nulls."""

import json
import warnings
from collections.abc import Mapping
from typing import Any

from pyuqfast.errors import InputError
from pyuqfast.records.inputs import Inputs
from pyuqfast.records.rows import decoded


def schema_in(inputs: Inputs) -> Any:
    """Return the request's own schema, or else that of its batch, unless it has tools."""
    own = inputs.get("schema", _schema_of_cell)
    if own is None and not tools_in(inputs):
        return inputs.defaults.get("schema")
    return own


def tools_in(inputs: Inputs) -> Any:
    return inputs.get("tools", _tools_of_cell)


def _schema_of_cell(cell: Any) -> Any:
    """A column of that name may also be about something else."""
    cell = decoded(cell, "{")
    if isinstance(cell, str) and cell.lstrip().startswith("{"):
        try:
            return json.loads(cell)
        except (RecursionError, ValueError) as error:
            raise InputError(f"`schema` is not JSON: {error!s:.100}.", "schema") from None
    if isinstance(cell, (str, int, float, list)):
        warnings.warn("A record's `schema` is not a JSON object, and is not used.", stacklevel=1)
        return None
    return _without_nulls(cell)


def _tools_of_cell(cell: Any) -> Any:
    cell = decoded(cell)
    if isinstance(cell, (list, tuple)) and all(isinstance(tool, Mapping) for tool in cell):
        return _without_nulls(list(cell)) or None
    if cell is not None:
        message = "A record's `tools` are not in OpenAI's format, and are not used."
        warnings.warn(message, stacklevel=1)
    return None


def _without_nulls(schema: Any) -> Any:
    """Drop the null keywords and fields that a table adds to a schema from its other rows."""
    if isinstance(schema, list) or getattr(schema, "ndim", 0) > 0:
        return [_without_nulls(item) for item in schema]
    if not isinstance(schema, dict):
        return schema

    may_be_null = "null" in str(schema.get("type") or "null")
    kept = {}
    for keyword, value in schema.items():
        if value is not None or (keyword == "const" and may_be_null):
            kept[keyword] = value if keyword in ("const", "enum") else _without_nulls(value)
    return kept
