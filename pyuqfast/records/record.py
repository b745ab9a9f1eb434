"""Finds a record's parts in a row of a file."""

import ast
import hashlib
import json
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

_PROMPT_FIELDS = ("question", "prompt", "messages")
_MAX_LITERAL_CHARACTERS = 1_000_000


@dataclass(frozen=True)
class Row:
    place: str  # for messages
    values: dict[str, Any] = field(default_factory=dict)
    fault: str | None = None


@dataclass(frozen=True)
class Record:
    place: str
    id: str | float | None = None
    prompt: Any = None
    paths: Any = None
    gold: str | float | None = None
    fault: str | None = None


def key(name: str) -> str:
    return name.strip().casefold()


def _is_scalar(value: object) -> bool:
    return isinstance(value, (str, int)) or (isinstance(value, float) and math.isfinite(value))


def _listed(value: Any) -> Any:
    """A cell holds a list as JSON or, from pandas, as Python writes it."""
    if not (isinstance(value, str) and value.lstrip().startswith("[")):
        return value
    try:
        return json.loads(value)
    except (RecursionError, ValueError):
        try:
            # NumPy leaves out the commas, and Python would then join the strings into one.
            if len(value) > _MAX_LITERAL_CHARACTERS or any(
                f"{a}{gap}{b}" in value for a in "'\"" for gap in (" ", "\n ") for b in "'\""
            ):
                return value
            return json.loads(json.dumps(ast.literal_eval(value.strip())))
        except (MemoryError, RecursionError, SyntaxError, TypeError, ValueError):
            return value


@dataclass(frozen=True)
class Fields:
    """The names of a record's fields. They match in any case, and padded with spaces."""

    question: str | None = None
    id: str = "id"
    paths: str = "paths"
    gold: str = "gold"

    @property
    def prompt_names(self) -> str:
        return f"`{self.question}`" if self.question else "`question`, `prompt` or `messages`"

    def is_prompt(self, name: str) -> bool:
        return key(name) in ([key(self.question)] if self.question else _PROMPT_FIELDS)

    def is_used(self, name: str) -> bool:
        return self.is_prompt(name) or key(name) in map(key, (self.id, self.paths, self.gold))

    def records(self, rows: Iterable[Row]) -> Iterator[Record]:
        """A record with no id gets its number, from 0."""
        return (self.record(row, number) for number, row in enumerate(rows))

    def record(self, row: Row, default_id: int | None = None) -> Record:
        used = [(key(n), v) for n, v in row.values.items() if v is not None and self.is_used(n)]
        values, fault = dict(used), row.fault
        label, paths, gold = (values.get(key(name)) for name in (self.id, self.paths, self.gold))
        gold = None if isinstance(gold, str) and not gold.strip() else gold
        given = [name for name in values if self.is_prompt(name)]
        if len(values) < len(used):
            fault = "The record has two fields whose names differ only in case or spaces."
        if label is not None and not _is_scalar(label):
            label, fault = None, f"`{self.id}` must be text or a number."
        if gold is not None and not _is_scalar(gold):
            gold, fault = None, f"`{self.gold}` must be text or a number."
        if not given:
            fault = fault or f"The record has no {self.prompt_names}."
        elif len(given) > 1:
            fault = (
                f"The record has `{given[0]}` and `{given[1]}`: pick one with --question-column."
            )
        prompt = values[given[0]] if given else None
        if given == ["messages"] and not isinstance(prompt := _listed(prompt), list):
            fault = "`messages` must be a list."
        label = default_id if label is None else label
        return Record(row.place, label, prompt, _listed(paths), gold, fault)

    def survey(self, name: str, rows: Iterable[Row]) -> "Tally":
        """Count the records, and refuse a file that cannot be what the user meant."""
        tally, seen = Tally(), dict[str, None]()
        for row in rows:
            tally.add(self.record(row))
            seen |= {key(n): None for n in row.values if len(seen) < 12 or self.is_used(n)}
        if not tally.records:
            raise ValueError(f"{name} has no records.")
        has = f"it has {', '.join(seen)[:200]}"
        if seen and not any(map(self.is_prompt, seen)):
            raise ValueError(f"{name} has no {self.prompt_names} ({has}): give --question-column.")
        for option in "id", "paths", "gold":
            if (column := getattr(self, option)) != option and key(column) not in seen:
                raise ValueError(f"{name} has no `{column}` ({has}): check --{option}-column.")
        return tally


class Tally:
    """The number and the digest of some records, whatever form they were saved in."""

    def __init__(self) -> None:
        self.records, self.hash = 0, hashlib.sha256()

    def add(self, record: Record) -> Record:
        self.records += 1
        parts = record.id, record.prompt, record.paths, record.gold, record.fault
        self.hash.update(json.dumps(parts).encode())
        return record

    def copy(self) -> "Tally":
        other = Tally()
        other.records, other.hash = self.records, self.hash.copy()
        return other

    def state(self) -> dict[str, Any]:
        return {"records": self.records, "sha256": self.hash.hexdigest()}
