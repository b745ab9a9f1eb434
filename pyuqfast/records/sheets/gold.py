"""Grades stored results by a sheet, or by another run's results."""

import contextlib
import itertools
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from pyuqfast import registry
from pyuqfast.errors import InputError
from pyuqfast.estimate import Estimate, parts_of
from pyuqfast.parsing.yes_or_no import yes_or_no
from pyuqfast.records import results as result_files
from pyuqfast.records.results import Result
from pyuqfast.records.sheets import cells, reading
from pyuqfast.records.sheets.grader import GoldRow

_MOST_NAMED = 10
Read = Callable[[], Iterable[Result]]


class _Gold(NamedTuple):
    """What grades one record."""

    place: str
    id: str | None
    input: str | None
    source: GoldRow | Estimate
    images: list[str | None] | None = None  # their digests, if it is another run's


def id_as_text(label: Any) -> str | None:
    """A spreadsheet cannot tell the id 7 from "7", and pandas may save it as 7.0."""
    text = cells.as_text(label).strip()
    whole = text.removesuffix(".0")
    return (whole if whole.isdecimal() else text) or None


def joined(read: Read, path: Path, decimal: str | None = None) -> Read:
    """Return a reader of the same results, with the gold that `path` has for them.

    A result that it has none for keeps its own. Raises ValueError for gold that fits no result.
    """
    index = _Index(read())
    is_a_run = _holds_results(path)
    golds = list(_golds_of_a_run(path) if is_a_run else _golds_of_a_sheet(path, decimal, index))
    if not golds:
        raise ValueError(f"{path} has no gold answers: fill in its columns that say `gold`.")
    by_number = index.matched(golds, path)

    changes: dict[int, dict[str, Any]] = {}
    faults = []
    for number, result in enumerate(read()):
        for gold in by_number.get(number, ()):
            try:
                graded = _graded(result, gold.source)
                change = {name: getattr(graded, name) for name in ("gold", "correct", "grades")}
                if changes.setdefault(number, change) != change:
                    raise InputError("An earlier row has other gold for the same record.")
            except InputError as error:
                faults.append(f"{gold.place}: {error}")
    if faults:
        raise ValueError(_listed(f"Some gold in {path.name} cannot be used.", faults))
    if is_a_run and (failed := sum(x.source.status != "ok" for x in golds)):  # type: ignore[union-attr]
        message = f"{path.name} has no answer for {failed:,} records, so those count as wrong."
        warnings.warn(message, stacklevel=1)

    def with_gold() -> Iterator[Result]:
        return (replace(result, **changes.get(i, {})) for i, result in enumerate(read()))

    return with_gold


def of_the_first_model(result: Result) -> Result:
    """Return the result as it would be with no fallback."""
    if not result.estimate.escalated:
        return result
    first = replace(result, estimate=result.estimate.escalated)
    if result.correct is None:
        return first
    if first.estimate.status == "error":
        return replace(first, correct=False, grades=None)
    if result.gold is not None:
        return registry.kind_of(first.estimate).grader.graded(first, result.gold)
    # The grade is of a reply that both models checked, or else of the fallback's answer alone.
    is_the_same = first.estimate.reply or first.estimate.answer == result.estimate.answer
    return first if is_the_same else replace(first, correct=False, grades=None)


def _graded(result: Result, source: GoldRow | Estimate) -> Result:
    grader = registry.kind_of(result.estimate).grader
    if result.estimate.status == "error":
        return replace(result, correct=False)
    if isinstance(source, Estimate):
        return grader.graded(result, grader.truth_of(source, result))

    truth = grader.truth_in(source, result)
    graded = result if truth is None else grader.graded(result, truth)
    if (cell := source.get("correct")) is not None:
        if (own_grade := yes_or_no(cell)) is None:
            raise InputError(f"`correct` must be yes or no, and it is {cell!r:.40}.")
        return replace(graded, correct=own_grade)
    if truth is None:
        raise InputError("Its gold is in a column that grades no part of this record.")
    return graded


def _images_of(result: Result) -> list[str | None]:
    return [image.get("digest") for image in result.images or ()]


def _holds_results(path: Path) -> bool:
    if path.is_dir():
        return True
    with contextlib.suppress(ValueError):
        return any(itertools.islice(result_files.read(path), 1))
    return False


def _golds_of_a_run(path: Path) -> Iterator[_Gold]:
    for number, result in enumerate(result_files.read(path), 1):
        estimate = replace(result.estimate, paths=(), escalated=None, embedding=None)
        place = f"result {number}, id {result.id!r:.40}"
        yield _Gold(place, id_as_text(result.id), result.question, estimate, _images_of(result))


def _golds_of_a_sheet(path: Path, decimal: str | None, index: "_Index") -> Iterator[_Gold]:
    for row in reading.rows_of(path, decimal):
        gold = GoldRow(row.values, decimal)
        if gold.has_gold(index.part_names):
            label = id_as_text(gold.get("id"))
            inputs = (gold.get(name) for name in reading.INPUT_COLUMNS)
            given = next((cell for cell in inputs if cell is not None), None)
            is_text = isinstance(given, (str, int, float))  # and no list of messages
            place = f"{row.place}, id {label!r:.40}" if label else row.place
            yield _Gold(place, label, cells.as_text(given) if is_text else None, gold)


class _Index:
    """Finds results by their id or their input. It knows a result by its number in the file."""

    def __init__(self, results: Iterable[Result]) -> None:
        self.part_names = set[str]()
        self._inputs: list[str | None] = []
        self._images: list[list[str | None]] = []
        self._digests: list[str | None] = []
        self._by_id = defaultdict[str | None, list[int]](list)
        self._by_input = defaultdict[str, list[int]](list)
        for number, result in enumerate(results):
            self.part_names.update(x for x in parts_of(result.estimate) if isinstance(x, str))
            self._inputs.append(result.question)
            self._images.append(_images_of(result))
            self._digests.append(result.estimate.input_digest)
            self._by_id[id_as_text(result.id)].append(number)
            if result.question:
                self._by_input[cells.comparable(result.question)].append(number)

    def matched(self, golds: list[_Gold], path: Path) -> dict[int, list[_Gold]]:
        found = defaultdict(list)
        faults = []
        for gold in golds:
            try:
                for number in self._numbers_of(gold):
                    found[number].append(gold)
            except InputError as error:
                faults.append(f"{gold.place}: {error}")
        if faults:
            count = f"{len(faults):,} of the {len(golds):,} graded rows of {path.name}"
            raise ValueError(_listed(f"{count} do not match the results.", faults))
        return found

    def _numbers_of(self, gold: _Gold) -> list[int]:
        if gold.id is None:
            if not (numbers := self._by_input.get(cells.comparable(gold.input or ""))):
                raise InputError("It has no id, and no result has its input.")
            if len({tuple(self._images[number]) for number in numbers}) > 1:
                raise InputError("It has no id, and results for several images have its input.")
            # Repeats of an input that were not drawn are no part of the sample.
            return [numbers.pop(0)] if len(numbers) > 1 else numbers
        if not (numbers := self._by_id.get(gold.id)):
            raise InputError("No result has this id.")
        if not (numbers := [number for number in numbers if self._has_input(number, gold)]):
            raise InputError("The result with this id has another input.")
        if len({self._digests[number] for number in numbers} - {None}) > 1:
            raise InputError("Results for several inputs have this id.")
        return numbers

    def _has_input(self, number: int, gold: _Gold) -> bool:
        if gold.images and self._images[number] and gold.images != self._images[number]:
            return False
        if gold.input and (own := self._inputs[number]):
            return cells.are_the_same_text(gold.input, own)
        digest = gold.source.input_digest if isinstance(gold.source, Estimate) else None
        return not (digest and self._digests[number]) or digest == self._digests[number]


def _listed(opening: str, faults: list[str]) -> str:
    rest = [f"And {len(faults) - _MOST_NAMED:,} more."] if len(faults) > _MOST_NAMED else []
    return "\n  - ".join([opening, *faults[:_MOST_NAMED], *rest])
