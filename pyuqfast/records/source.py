"""The input of a run. A file is read once before any work, and a stream only as the work goes."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from pyuqfast import registry
from pyuqfast.errors import InputError
from pyuqfast.records import files, former_tally
from pyuqfast.records.columns import Columns, one_of
from pyuqfast.records.entries import Entry, entry_of
from pyuqfast.records.inputs import RowInputs
from pyuqfast.records.rows import Row, key
from pyuqfast.records.tally import Tally
from pyuqfast.records.text_lines import STANDARD_INPUT

_MOST_NAMES_SHOWN = 12


class Source:
    """Raises ValueError for a file that cannot be what the user meant."""

    def __init__(self, path: Path, columns: Columns, layout: files.Layout | None = None) -> None:
        self.columns = columns
        self.tally: Tally | None = None  # of a whole file
        self._path = path
        self._layout = layout
        if path == STANDARD_INPUT:
            return
        if path.is_file():
            self._first_state = path.stat()
            self._survey()
        elif path.is_dir() or not path.exists():  # anything else is a pipe or a device
            raise ValueError(f"{path} is not a file.")

    def _read(self) -> Iterator[Row]:
        return files.read(self._path, self.columns, self._layout)

    def rows(self) -> Iterator[Row]:
        if self.tally is None:
            return self._read()
        return files.while_unchanged(self._path, self._first_state, self._read())

    def entries(self) -> Iterator[Entry]:
        """A row with no id gets its number, from 0."""
        return (entry_of(row, self.columns, number) for number, row in enumerate(self.rows()))

    def state(self) -> Any:
        """Return what a run's sidecar says of its input."""
        return self.tally.state() if self.tally else "a stream"

    def matches(self, stored: Any) -> bool:
        if not (self.tally and former_tally.wrote(stored)):
            return stored == self.state()
        tally = Tally(self.columns, stored)
        for row in self.rows():
            tally.add(row)
        return tally.matches(stored)

    def _survey(self) -> None:
        columns = self.columns
        tally = Tally(columns)
        seen: dict[str, None] = {}  # the keys of all the used fields, and of the first few others
        asks_its_own_way = False
        for row in self._read():
            tally.add(row)
            for name in (*map(key, row.values), *columns.values_of(row)):
                if len(seen) < _MOST_NAMES_SHOWN or name in columns.used:
                    seen[name] = None
            if not (asks_its_own_way or any(map(columns.is_essential, seen))):
                asks_its_own_way = _has_another_kinds_prompt(row, columns)
        if not tally.count:
            raise ValueError(f"{self._path.name} has no records.")

        if fault := _what_is_lacking(seen, columns, asks_its_own_way):
            lacks, advice = fault
            has = ", ".join(seen)[:200]
            raise ValueError(f"{self._path.name} has no {lacks} (it has {has}): {advice}.")
        self.tally = tally
        self.columns = replace(columns, in_the_file=frozenset(seen.keys() & columns.used))


def _has_another_kinds_prompt(row: Row, columns: Columns) -> bool:
    inputs = RowInputs(row, columns)
    with contextlib.suppress(InputError):
        return inputs.prompt(registry.kind_for(inputs).record.prompt_names) is not None
    return False


def _what_is_lacking(
    seen: dict[str, None], columns: Columns, asks_its_own_way: bool
) -> tuple[str, str] | None:
    """Return a field that the file needs and no row has, and what to do about that."""
    if seen and not asks_its_own_way:
        needs_prompt = columns.needs_prompt or columns.question
        has_images = not seen.keys().isdisjoint(columns.instead_of_a_prompt)
        if needs_prompt and not (has_images or any(map(columns.is_prompt, seen))):
            return one_of(columns.prompt_names), "give --question-column"
        if not any(map(columns.is_essential, seen)):
            return columns.essential_names, columns.advice

    named = [(name, "check --keep") for name in columns.keep]
    for role in "id", "paths", "gold", "reply":
        name = getattr(columns, role)
        if name != getattr(Columns, role):
            named.append((name, f"check --{role}-column"))
    if columns.kind:
        named += registry.named(columns.kind).record.needed_columns.items()
    for name, advice in named:
        if key(name) not in seen:
            return f"`{name}`", advice
    return None
