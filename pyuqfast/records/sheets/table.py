"""Lays results out as a table, with a row for each and some columns for each part."""

import heapq
from collections.abc import Iterable
from typing import Any, NamedTuple

from pyuqfast import registry
from pyuqfast._digests import text_digest
from pyuqfast.records.results import Result
from pyuqfast.records.rows import key
from pyuqfast.records.sheets.grader import GOLD, PartCells

_GROUPS = ("record", "kept", "part", "verdict")  # from left to right
_ALWAYS_SHOWN = ("id", "input", "value", GOLD, "confidence", "abstain")
# These are read when the sheet comes back, so no other column may be named like them.
_RESERVED = ("id", "input", "question", "prompt", GOLD, "correct", "unsupported")


class _Column(NamedTuple):
    group: str
    role: str
    part: str | None = None


class Table(NamedTuple):
    headings: list[str]
    rows: list[list[Any]]
    gold_columns: list[int]


def sample(results: Iterable[Result], size: int, seed: int) -> list[Result]:
    """Draw results at random. A larger sample with the same seed begins with the smaller one."""
    usable = ((i, result) for i, result in enumerate(results) if result.estimate.status != "error")
    drawn = heapq.nsmallest(size, usable, key=lambda pair: text_digest(f"{seed} {pair[0]}"))
    return [result.without_gold() for _, result in drawn]


def table_of(results: Iterable[Result]) -> Table:
    rows = []
    input_heading = None
    for result in results:
        grader = registry.kind_of(result.estimate).grader
        has_failed = result.estimate.status == "error"
        input_heading = input_heading or (None if has_failed else grader.input_column)
        rows.append(_row(result, [] if has_failed else grader.cells(result)))

    used = {column for row in rows for column, cell in row.items() if cell is not None}
    seen = dict.fromkeys(column for row in rows for column in row)
    columns = [x for x in seen if x in used or x.role in _ALWAYS_SHOWN or x.group == "kept"]
    columns.sort(key=lambda column: _GROUPS.index(column.group))
    return Table(
        headings=_headings(columns, input_heading or "question"),
        rows=[[row.get(column) for column in columns] for row in rows],
        gold_columns=[i for i, column in enumerate(columns) if column.role == GOLD],
    )


def _row(result: Result, parts: list[PartCells]) -> dict[_Column, Any]:
    estimate = result.estimate
    of_the_record = {
        "id": result.id,
        "input": result.question,
        "context": result.context,
        "image": "; ".join(x.get("name") or "(no name)" for x in result.images or ()) or None,
        "reply": estimate.reply,
    }
    row = {_Column("record", role): cell for role, cell in of_the_record.items()}
    row |= {_Column("kept", "kept", name): cell for name, cell in (result.kept or {}).items()}
    for part in parts:
        cells = {"value": part.value, GOLD: part.gold}
        if part.name is not None:
            cells["disagrees"] = _opposite(part.is_right)
        cells |= part.numbers
        row |= {_Column("part", role, part.name): cell for role, cell in cells.items()}

    is_judged = estimate.abstain is not None or estimate.escalated is not None
    verdicts = {
        "confidence": estimate.confidence,
        "abstain": estimate.abstain,
        "unfamiliar": (estimate.escalated or estimate).unfamiliar,
        "escalated": (estimate.escalated is not None) if is_judged else None,
        "disagrees": _opposite(result.correct),
        "error": estimate.error,
    }
    return row | {_Column("verdict", role): cell for role, cell in verdicts.items()}


def _opposite(grade: bool | None) -> bool | None:
    return None if grade is None else not grade


def _headings(columns: list[_Column], input_heading: str) -> list[str]:
    """Our own columns get their names first. A user's name that is taken gets a prefix."""

    def is_ours(column: _Column) -> bool:
        return column.part is None or column.role == GOLD

    headings = {x: _heading(x, input_heading) for x in columns if is_ours(x)}
    taken = {*map(key, headings.values()), *_RESERVED}
    for column in sorted(columns, key=lambda column: column.group == "kept"):
        if column not in headings:
            heading = _heading(column, input_heading)
            while key(heading) in taken or key(heading).startswith((f"{GOLD}_", f"{GOLD}.")):
                heading = f"input_{heading}" if column.group == "kept" else f"model_{heading}"
            headings[column] = heading
            taken.add(key(heading))
    return [headings[column] for column in columns]


def _heading(column: _Column, input_heading: str) -> str:
    if column.part is None:
        return {"input": input_heading, "value": "answer"}.get(column.role, column.role)
    if column.role in ("value", "kept"):
        return column.part
    return f"{GOLD}_{column.part}" if column.role == GOLD else f"{column.part}_{column.role}"
