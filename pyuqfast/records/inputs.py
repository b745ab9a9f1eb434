"""What a caller gave for one request: the arguments of a call, or the fields of a row."""

import functools
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from pyuqfast.errors import InputError, InputTypeError, checking
from pyuqfast.parsing.yes_or_no import yes_or_no
from pyuqfast.records import completions, image_parts
from pyuqfast.records.columns import API_FIELDS, Columns, one_of
from pyuqfast.records.completions import Completion
from pyuqfast.records.images import Sources
from pyuqfast.records.rows import Row, decoded, is_scalar, is_strict_json, key, strings_in

_CHOICES_ARE_UNUSED = (
    "`choices` does not hold OpenAI-style choices, and is not used. Put options into the question, "
    "or give --paths-column choices if they are paths."
)
_NOWHERE = Sources()


class Inputs:
    """The arguments of a call, by name. `kind` names the kind that the call is for, if it does."""

    def __init__(
        self, values: Mapping[str, Any], kind: str | None = None, sources: Sources = _NOWHERE
    ) -> None:
        self.kind = kind
        self.sources = sources  # of its images
        self.defaults: Mapping[str, Any] = {}  # what a batch gives to items that lack it
        self.model: str | None = values.get("model")  # that wrote the paths, if a log says
        self._values = values
        self._paths: list[Completion] | None = None

    def get(self, name: str, read_cell: Callable[[Any], Any] | None = None) -> Any:
        """Return one of a kind's own inputs, or None. `read_cell` applies only to a row's cell."""
        return self._values.get(name)

    def prompt(self, names: Iterable[str]) -> Any:
        """`names` are the columns that may hold it in a row."""
        return self._values.get("prompt")

    @property
    def images(self) -> list[Any]:
        """Those that are given beside the prompt."""
        return image_parts.listed(*map(self.get, image_parts.COLUMNS))

    @property
    def context(self) -> Any:
        return self._values.get("context")

    @property
    def system(self) -> str | None:
        return self._values.get("system")

    @property
    def given_reply(self) -> Any:
        return self._values.get("reply")

    @property
    def named_answer(self) -> Any:
        """The answer that is to be scored in place of the vote's winner."""
        return self._values.get("answer")

    def paths(self, *, may_be_values: bool = False) -> list[Completion] | None:
        """Return the given paths. If they `may_be_values`, an object stands for its JSON."""
        if self._paths is None and (given := self._given_paths(may_be_values)) is not None:
            with checking("paths"):
                self._paths = completions.checked_paths(given)
        return self._paths

    def _given_paths(self, may_be_values: bool) -> Any:
        return self._values.get("paths")

    def reply(self, *, may_be_an_object: bool = False) -> Completion | None:
        """Return the reply that is to be checked."""
        if (given := self.given_reply) is None:
            return None
        with checking("reply"):
            return completions.one_reply(given, may_be_an_object=may_be_an_object)


class RowInputs(Inputs):
    """The fields of a row. Files, tables and the server's bodies are all read here."""

    def __init__(self, row: Row, columns: Columns) -> None:
        super().__init__(columns.values_of(row), columns.kind, columns.sources)
        self.row = row
        self.columns = columns
        self.defaults = columns.defaults
        self.model = None
        self.already_read: dict[str, Any] = {}  # the cells that a kind has read, by name

    def check(self) -> None:
        """Refuse a row that could not be read, or in which two fields have one name."""
        if self.row.fault:
            raise InputError(self.row.fault)
        given = [key(name) for name, value in self.row.values.items() if value is not None]
        used = [name for name in given if name in self.columns.used]
        if len(set(used)) < len(used):
            message = "The record has two fields whose names differ only in case or spaces."
            raise InputError(message, "body")

    def cell(self, name: str) -> Any:
        """Return a field as the row has it, whatever its role."""
        return self._values.get(key(name))

    def get(self, name: str, read_cell: Callable[[Any], Any] | None = None) -> Any:
        if name in self.columns.named:
            return None
        if read_cell is None:
            return self.already_read.get(name, self._values.get(name))
        if name not in self.already_read:
            self.already_read[name] = read_cell(self._values.get(name))
        return self.already_read[name]

    def prompt(self, names: Iterable[str]) -> Any:
        names = [self.columns.question] if self.columns.question else list(names)
        keys = [key(name) for name in names]
        given = [name for name in self._values if name in keys]
        if len(given) > 1:
            advice = "pick one with --question-column"
            raise InputError(f"The record has `{given[0]}` and `{given[1]}`: {advice}.", given[1])
        if not given:
            is_only_images = self.images and names == ["input"]  # as a decision's input may be
            if self.columns.needs_prompt and not is_only_images:
                raise InputError(f"The record has no {one_of(names)}.", "question")
            return None

        prompt = self._values[given[0]]
        if given == ["messages"]:
            prompt = decoded(prompt)
            if not isinstance(prompt, (list, tuple)):
                raise InputError("`messages` must be a list.", "messages")
        return prompt

    @property
    def context(self) -> Any:
        cell = self.get("context")
        context = strings_in(list(cell) if isinstance(cell, tuple) else cell)
        passages = context if isinstance(context, list) else [context or ""]
        if not all(isinstance(passage, str) for passage in passages):
            raise InputError("`context` must be text or a list of texts.", "context")
        return context or self.defaults.get("context")

    @property
    def system(self) -> str | None:
        system = self.get("system") or None
        if not (system is None or isinstance(system, str)):
            raise InputError("`system` must be text.", "system")
        return system

    @property
    def given_reply(self) -> Any:
        name = self.columns.reply
        paths = self.columns.paths
        if name is None:
            return None
        if self.cell(name) is None:
            raise InputError(f"The record has no `{name}`.", "reply")
        if self.cell(paths) is not None and not key(name).startswith(key(paths)):
            message = f"The record has `{paths}`, and a check samples its own: remove them."
            raise InputError(message, "paths")
        return self.cell(name)

    @property
    def named_answer(self) -> Any:
        """A row has none. A column `answer` is usually its gold."""
        return None

    @functools.cached_property
    def _replies(self) -> Any:
        """The row's paths: as strings, as OpenAI-style choices, or inside a response."""
        if self.columns.reply:
            return None
        if (paths := decoded(self.cell(self.columns.paths), "[{")) is not None:
            return paths

        choices = decoded(self.cell("choices"))
        if isinstance(choices, list) and choices:
            if all(map(completions.is_choice, choices)):
                return {"choices": choices, "model": self.cell("model")}
            has_a_role = "choices" in (*self.columns.named, *map(key, self.columns.keep))
            if self.columns.needs_prompt and not has_a_role:
                warnings.warn(_CHOICES_ARE_UNUSED, stacklevel=1)

        response = decoded(self.cell("response") or self.cell("result"), "{")
        if completions.holds_replies(response):
            return response
        if self.cell("error") and not self.columns.needs_prompt:
            return {"error": self.cell("error")}
        return None

    @property
    def has_paths(self) -> bool:
        return self._replies is not None

    @property
    def has_an_apis_replies(self) -> bool:
        replies = self._replies
        has_objects = isinstance(replies, list) and any(isinstance(one, dict) for one in replies)
        return has_objects or isinstance(replies, dict)

    def _given_paths(self, may_be_values: bool) -> Any:
        if self._replies is None and not (self.columns.needs_prompt or self.columns.reply):
            lack = f"The record has no {self.columns.essential_names} of OpenAI's kind"
            advice = "if they are under another name, give --paths-column"
            raise InputError(f"{lack}: {advice}.", "paths")
        if not self.has_an_apis_replies:
            return self._replies
        with checking("choices" if self.cell("choices") else "paths"):
            paths, self.model = completions.parse(self._replies, may_be_values=may_be_values)
        return paths

    def id(self) -> str | float | None:
        # The `id` of a line of OpenAI's batch output is random, and `custom_id` is the user's.
        custom_id = self.cell("custom_id")
        if self.columns.id == "id" and is_scalar(custom_id) and self.has_an_apis_replies:
            return custom_id
        label = self.cell(self.columns.id)
        if not (label is None or is_scalar(label)):
            raise InputError(f"`{self.columns.id}` must be text or a number.", "id")
        return label

    def gold(self) -> Any:
        """Return the `gold` cell, or None if it is blank."""
        gold = self.cell(self.columns.gold)
        return None if isinstance(gold, str) and not gold.strip() else gold

    def gold_as_json(self) -> Any:
        gold = decoded(self.gold(), "[{")
        if not is_strict_json(gold):
            raise InputError(f"`{self.columns.gold}` holds an infinite number.", "gold")
        return gold

    def own_grade(self) -> bool | None:
        """Return the user's own grade, which stands whatever the answer is."""
        cell = self.get("correct")
        grade = None if cell is None else yes_or_no(cell)
        if cell is not None and grade is None and self.gold() is None:
            advice = "If it holds the answer, give --gold-column."
            raise InputError(f"`correct` must be true or false. {advice}", "correct")
        return grade

    def kept(self) -> dict[str, Any] | None:
        """Return the fields that the user wants in the result."""
        kept = {name: self.cell(name) for name in self.columns.keep}
        if kept and not is_strict_json(kept):
            raise InputError("A kept column holds an infinite number.", "body")
        return kept or None


def inputs_of_item(item: Any, columns: Columns, second: str | None = None) -> RowInputs:
    """Read an item of a `_many` call, which needs the field `second` beside its prompt.

    An item is a record, a prompt, or a tuple of a prompt, that field and perhaps a context.
    """
    if not isinstance(item, Mapping):
        item = _as_a_mapping(item, second)
    values = {
        str(name): value.tolist() if hasattr(value, "tolist") else value
        for name, value in item.items()
        if second == "paths" or key(str(name)) not in API_FIELDS
    }
    inputs = RowInputs(Row("", values), columns)
    inputs.check()

    if second == "paths" and not inputs.has_paths:
        raise InputError("The record has no `paths`.", "paths")
    if second != "paths" and inputs.has_paths:
        raise InputError("The record has paths: give it to score_many.", "paths")
    return inputs


def _as_a_mapping(item: Any, second: str | None) -> dict[str, Any]:
    if second is None:
        return {"prompt": item}
    if not (isinstance(item, (tuple, list)) and len(item) in (2, 3)):
        raise InputTypeError(f"Each item must be a pair of a prompt and its {second}.")
    return dict(zip(("prompt", second, "context"), item, strict=False))
