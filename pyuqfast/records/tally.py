"""Counts and digests rows, so that a run resumes only on the input that it began with."""

import contextlib
import copy
import json
from dataclasses import asdict
from typing import Any, Self

import xxhash

from pyuqfast.errors import InputError
from pyuqfast.records import former_tally, image_parts
from pyuqfast.records.columns import Columns
from pyuqfast.records.former_tally import FormerTally
from pyuqfast.records.images import Image
from pyuqfast.records.rows import Row, decoded


class Tally:
    """The digest covers the fields that are read, whatever format they were saved in.

    `stored` is a state that it will be compared with, which an earlier release may have written.
    """

    def __init__(self, columns: Columns, stored: Any = None, *, is_a_stream: bool = False) -> None:
        self.count = 0
        self._columns = columns
        self._former = FormerTally(columns, is_a_stream) if former_tally.wrote(stored) else None
        roles = asdict(columns) | {"in_the_file": None}
        del roles["sources"]
        self._digest = xxhash.xxh3_128(json.dumps(roles).encode())

    def add(self, row: Row) -> None:
        values = self._columns.values_of(row)
        names = sorted(values.keys() & self._columns.used_by_any_kind)
        cells = [(name, decoded(values[name], "[{")) for name in names]
        self._digest.update(json.dumps([cells, bool(row.fault)], default=str).encode())
        for image in self._images_in(dict(cells)):
            if image.is_a_file:
                self._digest.update(image.digest.encode())
        if self._former:
            self._former.add(row, self.count)
        self.count += 1

    def _images_in(self, cells: dict[str, Any]) -> list[Image]:
        given = image_parts.listed(*map(cells.get, image_parts.COLUMNS))
        sources = self._columns.sources
        images = [Image(one, sources) for one in given]
        for cell in cells.values():
            with contextlib.suppress(InputError):  # Such a record fails when it runs.
                images += image_parts.taken_from(cell, [], sources)[1]
        return images

    def copy(self) -> Self:
        """Return a tally that goes on from here, in today's form alone."""
        other = copy.copy(self)
        vars(other).update(_digest=self._digest.copy(), _former=None)
        return other

    def state(self) -> dict[str, Any]:
        return {"records": self.count, "rows": self._digest.hexdigest()}

    def matches(self, stored: Any) -> bool:
        if self._former and former_tally.wrote(stored):
            return stored.get("records") == self.count and self._former.matches(stored)
        return stored == self.state()
