"""The kinds of request. Everything outside `kinds` finds a kind here, and asks it what to do."""

import functools
from typing import TYPE_CHECKING

from pyuqfast.estimate import Estimate, kind_by_shape

if TYPE_CHECKING:
    from pyuqfast.kinds.base import Kind, Record
    from pyuqfast.records.inputs import Inputs
    from pyuqfast.records.results import Result

_registered: list["Kind"] = []


@functools.cache
def _built_in() -> tuple["Kind", ...]:
    """The kinds build on the rest of the package, so they are imported at their first use."""
    from pyuqfast.kinds import answer, decisions, fields, sentences

    return decisions.KIND, sentences.KIND, fields.KIND, answer.KIND


def register(kind: "Kind") -> None:
    """Add a kind. It is offered each request before the kinds that are there already."""
    if find(kind.name):
        raise ValueError(f"There is a kind named {kind.name!r} already.")
    _registered.insert(0, kind)


def kinds() -> list["Kind"]:
    return [*_registered, *_built_in()]


def default() -> "Kind":
    """Return the kind that takes any request which no other accepts."""
    return _built_in()[-1]


def find(name: object) -> "Kind | None":
    return next((kind for kind in kinds() if kind.name == name), None)


def named(name: str) -> "Kind":
    kind = find(name)
    if kind is None:
        raise ValueError(f"There is no kind of request named {name!r}: upgrade pyuqfast.")
    return kind


def kind_for(inputs: "Inputs") -> "Kind":
    """Choose the kind of a request. Nothing else does."""
    if inputs.kind:
        return named(inputs.kind)
    return next((kind for kind in kinds() if kind.record.accepts(inputs)), default())


def record_for(inputs: "Inputs") -> "Record":
    """Make the record of a request, or raise InputError if its inputs do not suit its kind."""
    return kind_for(inputs).record.of(inputs)


def kind_of(estimate: Estimate) -> "Kind":
    """Return the kind that made an estimate. One that a user has built may have no settings."""
    return find(estimate.settings.get("parts")) or named(kind_by_shape(estimate))


def kind_of_result(result: "Result") -> "Kind":
    """A reply that should have had fields counts among those, even if it came as plain text."""
    kind = kind_of(result.estimate)
    if kind is default() and isinstance(result.grades, dict):
        return named("fields")
    return kind
