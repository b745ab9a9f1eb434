"""Which of a row's fields holds what."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from pyuqfast import registry
from pyuqfast.records import image_parts
from pyuqfast.records.images import Sources
from pyuqfast.records.rows import Row, decoded, key

PROMPT_FIELDS = ("question", "prompt", "messages")
API_FIELDS = ("choices", "response", "result", "model", "error", "custom_id")  # of a logged reply
_OPTIONAL_FIELDS = ("context", "system", "correct", *image_parts.COLUMNS)


@dataclass(frozen=True)
class Columns:
    """The names of a row's fields. They match in any case, and with any spaces or hyphens.

    A dotted name reaches into objects, as ``request.messages`` does.
    """

    question: str | None = None
    id: str = "id"
    paths: str = "paths"
    gold: str = "gold"
    keep: tuple[str, ...] = ()
    group: str | None = None  # the field that joins the samples of one question
    needs_prompt: bool = True  # it does not, where there is no model
    reply: str | None = None  # the field that holds a reply to be checked
    kind: str | None = None  # of every row. If None, each row's own fields say.
    defaults: Mapping[str, Any] = field(default_factory=dict, hash=False)  # such as a schema
    in_the_file: frozenset[str] = frozenset()  # the keys of the used fields that any row has
    sources: Sources = Sources()  # of images  # noqa: RUF009

    @functools.cached_property
    def prompt_names(self) -> Sequence[str]:
        if self.question:
            return [self.question]
        return registry.named(self.kind).record.prompt_names if self.kind else PROMPT_FIELDS

    @property
    def instead_of_a_prompt(self) -> Sequence[str]:
        """The input of a decision may be images alone."""
        return image_parts.COLUMNS if self.prompt_names == ("input",) else ()

    @functools.cached_property
    def gold_names(self) -> list[str]:
        """The columns beside `gold` that grade a row."""
        return list(registry.named(self.kind).record.gold_columns(self)) if self.kind else []

    @functools.cached_property
    def named(self) -> set[str]:
        """The keys of the fields that have a role. None of those is also an optional field."""
        names = [*self.prompt_names, self.id, self.paths, self.gold, self.group, self.reply]
        return {key(name) for name in names + self.gold_names if name}

    @functools.cached_property
    def used(self) -> set[str]:
        """The keys of all the fields that are read."""
        names = [*self.named, *_OPTIONAL_FIELDS, *API_FIELDS, *self.keep]
        for kind in registry.kinds():
            names += kind.record.own_columns
            if kind.name == self.kind:
                names += kind.record.further_columns(self)
        return _with_outermost(names)

    @functools.cached_property
    def used_by_any_kind(self) -> set[str]:
        """The same, if rows may ask for any kind."""
        return self.used.union(*(replace(self, kind=kind.name).used for kind in registry.kinds()))

    @functools.cached_property
    def _dotted(self) -> list[str]:
        return [name for name in self.used if "." in name]

    @functools.cached_property
    def _essential(self) -> set[str]:
        if self.group:
            return _with_outermost([self.group])
        if self.needs_prompt:
            return _with_outermost([*self.prompt_names, *self.instead_of_a_prompt])
        if self.reply:
            return _with_outermost([self.reply])
        return _with_outermost([self.paths, "choices", "response", "result"])

    @property
    def essential_names(self) -> str:
        """The fields of which every row needs one, for a message."""
        if self.group:
            return f"`{self.group}`"
        if self.needs_prompt:
            return one_of(self.prompt_names)
        return one_of([self.reply] if self.reply else ["choices", self.paths])

    @property
    def advice(self) -> str:
        """What to do about a file that lacks the `essential_names`, if those are no prompt's."""
        if self.group:
            return "check --group-by"
        if self.reply:
            return "check --reply-column"
        return "give --paths-column, and --group-by if each row is one sample"

    def is_prompt(self, name: str) -> bool:
        return key(name) in map(key, self.prompt_names)

    def is_essential(self, name: str) -> bool:
        """Whether every row needs this field, so that it shows where a file's rows are."""
        return key(name) in self._essential

    def is_used(self, name: str) -> bool:
        return key(name) in self.used

    def values_of(self, row: Row) -> dict[str, Any]:
        """Return a row's values by their names' keys, with those that dotted names reach."""
        values = {key(name): value for name, value in row.values.items() if value is not None}
        for name in self._dotted:
            if name not in values and (inner := _inside(values, name)) is not None:
                values[name] = inner
        return values


def one_of(names: Sequence[str]) -> str:
    """List names for a message, as in "`question`, `prompt` or `messages`"."""
    *others, last = (f"`{name}`" for name in names)
    return f"{', '.join(others)} or {last}" if others else last


def _with_outermost(names: Iterable[str]) -> set[str]:
    """Return the names' keys, and those of the objects that dotted names reach into."""
    return {key(part) for name in names for part in (name, name.partition(".")[0])}


def _inside(value: Any, dotted: str) -> Any:
    for name in dotted.split("."):
        value = decoded(value, "[{")
        if isinstance(value, list) and name.isdecimal() and int(name) < len(value):
            value = value[int(name)]
        elif isinstance(value, dict):
            matches = (inner for own, inner in value.items() if key(str(own)) == key(name))
            value = next(matches, None)
        else:
            return None
    return value
