"""The lines that a run writes, and reading them back."""

import functools
import math
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, TypeAdapter, ValidationError

from pyuqfast import _checks, registry
from pyuqfast.estimate import Estimate, Origin
from pyuqfast.records import json_rows, migration, text_lines

SCHEMA = 1
SHARDS = "part-*.jsonl"


@dataclass(frozen=True)
class Result:
    id: Any
    gold: Any
    correct: bool | None
    estimate: Estimate
    question: str | None = None
    kept: dict[str, Any] | None = None
    grades: dict[str, bool] | list[bool] | None = None  # of each field, or of each sentence
    group: str | None = None  # results that share one are not independent
    context: str | None = None
    grading: dict[str, Any] | None = None  # what its kind needs to grade it later, such as labels
    images: list[dict[str, str | None]] | None = None

    @classmethod
    def of(cls, estimate: Estimate, label: Any) -> Self:
        return cls(id=label, estimate=estimate, **vars(estimate.origin or Origin()))

    @property
    def origin(self) -> Origin:
        return Origin(**{name: getattr(self, name) for name in vars(Origin())})

    def without_gold(self) -> Self:
        return replace(self, gold=None, correct=None, grades=None)

    @property
    def truth(self) -> Any:
        """What `Policy.fit` takes for it, or None if it is not graded."""
        return registry.kind_of(self.estimate).parts.truth_of(self)

    def line(self) -> dict[str, Any]:
        about = {
            "gold": self.gold,
            "correct": self.correct,
            "grades": self.grades,
            "question": self.question,
            "context": self.context,
            "images": self.images,
            "input": self.kept,
            "grading": self.grading,
        }
        about = {name: value for name, value in about.items() if value is not None}
        fields = {name: x for name, x in self.estimate.to_dict().items() if name != "index"}
        return {"schema": SCHEMA, "id": self.id, **about, **fields}


def read(path: Path) -> Iterator[Result]:
    """Yield the results of a run, from its file or its folder of shards."""
    if path.suffix.lower() == ".xlsx" and path.is_file() and zipfile.is_zipfile(path):
        raise ValueError(f"{path} is a sheet: give the results of `run`, and the sheet as --gold.")
    empty = True
    parts = sorted(path.glob(SHARDS)) if path.is_dir() else [path]
    for part in parts:
        with text_lines.opened(part) as file:
            # A result holds all its paths, so it may be longer than any record.
            for row in json_rows.lines(part.name, text_lines.lines(part.name, file, limit=1 << 30)):
                try:
                    if row.fault:
                        raise ValueError(f"{row.fault} If a run was cut off, run it again first.")
                    yield from_line(row.values)
                except (OverflowError, TypeError, ValueError) as error:
                    raise ValueError(f"{row.place}: {error}") from None
                empty = False
    if empty:
        raise ValueError(f"{path} has no results.")


def from_line(line: dict[str, Any]) -> Result:
    if line.get("schema", SCHEMA) != SCHEMA:
        raise ValueError(f"It has schema {line['schema']!r}, and this release reads {SCHEMA}.")
    if "status" not in line and not line.keys() >= {"answer", "mean"}:
        raise ValueError("This is not a result: give the output of `pyuqfast run`.")
    line = {"status": "no_answer" if line.get("answer") is None else "ok"} | line
    try:
        line = migration.result(line)
        stored = _Line.model_validate(line)
        found = _estimates().validate_python({n: x for n, x in line.items() if x is not None})
    except (AttributeError, KeyError):
        raise ValueError("Its settings or its parts are damaged.") from None
    except ValidationError as error:
        raise _checks.input_error(error) from None
    # What was not finite is stored as null.
    if "nll" in line and found.nll is None and found.mean == 0:
        found = replace(found, nll=math.inf)
    return Result(
        id=stored.id,
        gold=stored.gold,
        correct=stored.correct,
        estimate=found,
        question=stored.question,
        kept=stored.input,
        grades=stored.grades,
        group=found.context_digest,
        context=stored.context,
        grading=stored.grading,
        images=stored.images,
    )


class _Line(BaseModel, defer_build=True):
    """What a line has beside its estimate."""

    id: Any = None
    gold: Any = None
    correct: bool | None = None
    grades: dict[str, bool] | list[bool] | None = None
    question: str | None = None
    context: str | None = None
    images: list[dict[str, str | None]] | None = None
    input: dict[str, Any] | None = None
    grading: dict[str, Any] | None = None


@functools.cache
def _estimates() -> TypeAdapter[Estimate]:
    return TypeAdapter(Estimate)
