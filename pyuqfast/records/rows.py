"""One input, as every door gives it: a call, a row of a file or a table, or a request's body."""

import ast
import functools
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from pyuqfast import _checks

_MAX_LITERAL_CHARACTERS = 1_000_000


@dataclass(frozen=True)
class Row:
    """A record before its fields are read."""

    place: str  # for messages
    values: dict[str, Any] = field(default_factory=dict)
    fault: str | None = None


@dataclass(frozen=True, kw_only=True)
class Record:
    """What the user gave. `requests.request_for` says what it asks for."""

    prompt: Any = None  # for a decision, its input
    context: Any = None  # a passage, or a list of them
    system: str | None = None
    paths: Any = None
    answer: Any = None  # to be scored in place of the vote's winner
    model: str | None = None  # that wrote the paths, if a log says
    reply: Any = None  # to be checked
    sentences: bool = False  # whether that is checked sentence by sentence
    schema: Any = None
    tools: Any = None  # in OpenAI's format
    questions: Any = None  # to be decided

    place: str = ""  # for messages
    id: str | float | None = None
    gold: Any = None  # text, a number, a list of accepted ones, or an object
    unsupported: Any = None  # spans of the reply, by which its sentences are graded
    correct: bool | None = None  # the user's own grade, which stands whatever the answer is
    kept: dict[str, Any] | None = None  # input columns for the result
    fault: str | None = None
    faulty_field: str = "prompt"

    @property
    def truth(self) -> Any:
        """What its estimate is graded by."""
        return self.unsupported if self.sentences else self.gold


@functools.lru_cache(4096)
def key(name: str) -> str:
    """``Question Id`` and ``question_id`` name the same field."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def decoded(value: Any, openers: str = "[") -> Any:
    """A cell holds a list or an object as JSON or, from pandas, as Python writes it."""
    if not (isinstance(value, str) and value.lstrip().startswith(tuple(openers))):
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


def strings_in(cell: Any) -> Any:
    """The strings that a cell lists, or else the cell. "[1, 2]" is one answer, an interval."""
    some = decoded(cell)
    return some if isinstance(some, list) and all(isinstance(x, str) for x in some) else cell


def indexed(items: Iterable[Any]) -> Iterator[tuple[Any, Any]]:
    """Pair each item with its label in a pandas index, or else its place. A table gives rows."""
    table: Any = items
    if hasattr(table, "itertuples"):  # pandas, whose missing cells become None
        rows = table.astype(object).where(table.notna(), None).to_dict("records")
        return zip(table.index.tolist(), rows, strict=True)
    if hasattr(table, "iloc"):  # one of its columns
        return zip(table.index.tolist(), table.tolist(), strict=True)
    if hasattr(table, "iter_rows"):  # polars
        items = table.iter_rows(named=True)
    elif hasattr(table, "to_pylist"):  # Arrow
        items = table.to_pylist()
    elif isinstance(items, Mapping):
        raise TypeError("Give a list of records, and not one record or a mapping of columns.")
    return enumerate(_checks.items(items))
