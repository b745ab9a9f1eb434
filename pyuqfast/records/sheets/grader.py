"""What a kind says so that its stored results can go into a sheet, and be graded with no model."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

from pyuqfast.errors import InputError
from pyuqfast.estimate import Estimate, parts_of
from pyuqfast.records.results import Result
from pyuqfast.records.rows import decoded, key
from pyuqfast.records.sheets.cells import as_text, unguarded

GOLD = "gold"
# A sheet with such a column holds a model's output, so a column named like a part is no gold.
_OF_A_MODEL = ("confidence", "abstain", "mean")


class PartCells(NamedTuple):
    name: str | None  # None for an estimate that is its own only part
    value: Any
    gold: Any
    is_right: bool | None
    numbers: dict[str, Any]  # such as its confidence


class OptionOutcome(NamedTuple):
    """A question that has options. The gold is None if there is none, and -1 if it is no option."""

    options: tuple[str, ...]
    chosen: int
    gold: int | None


class GoldRow:
    """A row of a sheet. `cells` are by the keys of their columns."""

    def __init__(self, cells: Mapping[str, Any], decimal: str | None = None) -> None:
        self.decimal = decimal
        self._cells = {name: unguarded(x) if isinstance(x, str) else x for name, x in cells.items()}
        self._has_predictions = any(name.rpartition("_")[2] in _OF_A_MODEL for name in cells)

    def get(self, column: str) -> Any:
        """Return a cell, or None if it is blank."""
        cell = self._cells.get(key(column))
        return None if isinstance(cell, str) and not cell.strip() else cell

    @property
    def whole(self) -> Any:
        """The gold of the whole record, which may be JSON."""
        return decoded(self.get(GOLD), "[{")

    @property
    def _marked(self) -> dict[str, str]:
        """The columns that say "gold" and name a part, by the key of that part."""
        found = {}
        for column in self._cells:
            if column.startswith((f"{GOLD}_", f"{GOLD}.")):
                found[column[len(GOLD) + 1 :]] = column
            elif column.endswith(f"_{GOLD}") and not self._has_predictions:
                found[column.removesuffix(f"_{GOLD}")] = column
        return found

    def of_parts(self, names: Collection[str]) -> dict[str, Any]:
        """Return the filled gold cells by their parts' names, which need not be among these."""
        by_key = {key(name): name for name in names}
        if len(by_key) < len(names):
            raise InputError("Two of its parts have names that differ only in case or spaces.")
        columns = self._marked
        if not (self._has_predictions or GOLD in self._cells):
            bare = by_key.keys() - {"id", "input", "question", "prompt"}
            columns = {own: own for own in by_key if own in bare} | columns
        cells = {by_key.get(own, own): self.get(column) for own, column in columns.items()}
        return {name: cell for name, cell in cells.items() if cell is not None}

    def has_gold(self, names: Collection[str]) -> bool:
        """Whether it grades anything, where records have parts of these names."""
        own = (self.get(column) for column in (GOLD, "correct", "unsupported"))
        distinct = {key(name): name for name in names}.values()
        return any(cell is not None for cell in own) or bool(self.of_parts(distinct))


class Grader:
    """The defaults suit a kind whose parts are in `Estimate.fields`, and are right if equal."""

    input_column: ClassVar[str] = "question"

    def cells(self, result: Result) -> list[PartCells]:
        golds = self.golds(result)
        grades = result.grades if isinstance(result.grades, dict) else {}
        return [
            PartCells(
                name, self.value_of(part), golds.get(name), grades.get(name), numbers_of(part)
            )
            for name, part in parts_of(result.estimate).items()
            if name is not None
        ]

    def value_of(self, part: Any) -> Any:
        return part.value

    def golds(self, result: Result) -> dict[Any, Any]:
        """Return the right value of each part that has one, as a sheet shows it."""
        return dict(result.gold) if isinstance(result.gold, Mapping) else {}

    def truth_in(self, row: GoldRow, result: Result) -> Any:
        """Return what a sheet says is right, or None if it does not say."""
        return row.whole or row.of_parts(result.estimate.fields) or None

    def truth_of(self, other: Estimate, result: Result) -> Any:
        """Return what is right, if another model's estimate for the same input is."""
        return {name: part.value for name, part in other.fields.items()}

    def graded(self, result: Result, truth: Any) -> Result:
        values = {name: as_text(part.value) for name, part in result.estimate.fields.items()}
        grades = {name: values.get(name) == as_text(gold) for name, gold in truth.items()}
        return replace(result, gold=truth, grades=grades, correct=all(grades.values()))

    def outcomes(self, result: Result) -> dict[str, OptionOutcome]:
        """Say what was chosen for each question that has options."""
        return {}


def numbers_of(part: Any, *names: str) -> dict[str, Any]:
    return {name: getattr(part, name) for name in (*(names or ["mean"]), "confidence", "abstain")}
