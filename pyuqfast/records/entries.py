"""A row as a run sees it: its request, and what its result must say beside the estimate."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from pyuqfast import registry
from pyuqfast.records.columns import Columns
from pyuqfast.records.inputs import RowInputs
from pyuqfast.records.rows import Row

if TYPE_CHECKING:
    from pyuqfast.kinds.base import Record

_T = TypeVar("_T")


@dataclass(frozen=True, kw_only=True)
class Entry:
    """A bad row has an `error`, and whatever else could be read of it."""

    inputs: RowInputs
    record: "Record | None"
    error: Exception | None
    id: str | float | None
    prompt: Any
    truth: Any  # what its estimate is graded by
    gold: Any  # that, as a result shows it
    own_grade: bool | None
    kept: dict[str, Any] | None

    @property
    def place(self) -> str:
        return self.inputs.row.place

    def checked_record(self) -> "Record":
        if self.error:
            raise self.error
        assert self.record
        return self.record


def entry_of(row: Row, columns: Columns, default_id: int | None = None) -> Entry:
    inputs = RowInputs(row, columns)
    errors: list[Exception] = []

    def attempt(read: Callable[[], _T]) -> _T | None:
        try:
            return read()
        except Exception as error:
            errors.append(error)
            return None

    attempt(inputs.check)
    label = attempt(inputs.id)
    record_type = (attempt(lambda: registry.kind_for(inputs)) or registry.default()).record
    truth = attempt(lambda: record_type.truth_in(inputs))
    prompt = attempt(lambda: inputs.prompt(record_type.prompt_names))
    record = None if errors else attempt(lambda: record_type.of(inputs))
    own_grade = attempt(inputs.own_grade)
    kept = attempt(inputs.kept)
    return Entry(
        inputs=inputs,
        record=record,
        error=errors[0] if errors else None,
        id=default_id if label is None else label,
        prompt=prompt,
        truth=truth,
        gold=truth if record_type.shows_its_truth else None,
        own_grade=own_grade,
        kept=kept,
    )
