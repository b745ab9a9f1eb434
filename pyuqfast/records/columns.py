"""Finds a record's fields in a row. Files, tables and the server all read their records here."""

import functools
import json
import math
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from pyuqfast.errors import InputError, InputTypeError, cause_of
from pyuqfast.kinds.fields.schema import without_nulls
from pyuqfast.records import completions
from pyuqfast.records.rows import Record, Row, decoded, key, strings_in

PROMPT_FIELDS = ("question", "prompt", "messages")
_OPTIONAL_FIELDS = ("context", "system", "correct", "schema", "tools")
_REPLY_FIELDS = ("choices", "response", "result", "model", "error", "custom_id")  # of APIs' formats
_GRADES = {"true": True, "yes": True, "1": True, "1.0": True}
_GRADES |= {"false": False, "no": False, "0": False, "0.0": False}
_OPTIONS_IGNORED = (
    "`choices` does not hold OpenAI-style choices, and is not used. Put options into the question, "
    "or give --paths-column choices if they are paths."
)

_Values = dict[str, Any]


def _is_scalar(value: object) -> bool:
    return isinstance(value, (str, int)) or (isinstance(value, float) and math.isfinite(value))


def _is_strict_json(value: object) -> bool:
    try:
        return bool(json.dumps(value, allow_nan=False))
    except ValueError:
        return False


def _with_outermost(names: list[str]) -> set[str]:
    return {key(part) for name in names for part in (name, name.partition(".")[0])}


def _inside(value: Any, dotted: str) -> Any:
    for name in dotted.split("."):
        value = decoded(value, "[{")
        if isinstance(value, list) and name.isdecimal() and int(name) < len(value):
            value = value[int(name)]
        elif isinstance(value, dict):
            value = next((inner for n, inner in value.items() if key(str(n)) == key(name)), None)
        else:
            return None
    return value


def _failed(record: Record, fault: str, name: str, *, overrules: bool = False) -> Record:
    return (
        record
        if record.fault and not overrules
        else replace(record, fault=fault, faulty_field=name)
    )


@dataclass(frozen=True)
class Columns:
    """The names of a record's fields. They match in any case, and with any spaces or hyphens.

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
    sentences: bool = False
    schema: Any = field(default=None, hash=False)  # for records that have none
    decides: bool = False  # whether each record is an input for typed questions
    questions: Any = field(default=None, hash=False)  # for records that have none
    in_the_file: frozenset[str] = frozenset()  # the keys of the fields that any of its rows has

    @property
    def prompt_names(self) -> list[str]:
        return [self.question] if self.question else ["input"] if self.decides else [*PROMPT_FIELDS]

    @property
    def essential_names(self) -> str:
        if self.group or not (self.needs_prompt or self.reply):
            return f"`{self.group}`" if self.group else f"`choices` or `{self.paths}`"
        *others, last = (
            f"`{name}`" for name in (self.prompt_names if self.needs_prompt else [self.reply])
        )
        return f"{', '.join(others)} or {last}" if others else last

    @property
    def advice(self) -> str:
        """For a file that lacks the `essential_names`, where those are not the prompt's."""
        if self.group or self.reply:
            return "check --group-by" if self.group else "check --reply-column"
        return "give --paths-column, and --group-by if each row is one sample"

    def is_prompt(self, name: str) -> bool:
        return key(name) in map(key, self.prompt_names)

    def is_essential(self, name: str) -> bool:
        """Whether every record needs this field, so that it shows where the records are."""
        logs = [self.reply] if self.reply else [self.paths, "choices", "response", "result"]
        names = [self.group] if self.group else self.prompt_names if self.needs_prompt else logs
        return key(name) in _with_outermost(names)

    def is_used(self, name: str) -> bool:
        return key(name) in self.used

    @functools.cached_property
    def _named(self) -> set[str]:
        others = filter(None, [self.group, self.reply, self.sentences and "unsupported"])
        return set(
            map(
                key,
                [*self.prompt_names, self.id, self.paths, self.gold, *others, *self._gold_columns],
            )
        )

    @functools.cached_property
    def _gold_columns(self) -> dict[str, str]:
        """The question that each holds the gold of: ``team``, ``gold_team`` or ``team_gold``."""
        forms = "{0}", "{1} {0}", "{1}.{0}", "{0} {1}"
        found = {
            key(form.format(name, self.gold)): name
            for name in self.questions or ()
            for form in forms
        }
        taken = {*map(key, [*self.prompt_names, self.id, self.gold])}
        return {column: name for column, name in found.items() if column not in taken}

    @functools.cached_property
    def used(self) -> set[str]:
        return _with_outermost(
            [
                *self._named,
                *_OPTIONAL_FIELDS,
                *_REPLY_FIELDS,
                *self.keep,
                *["questions"] * self.decides,
            ]
        )

    def values_of(self, row: Row) -> _Values:
        """Those that are used, by their names' keys."""
        values = {key(n): v for n, v in row.values.items() if v is not None and self.is_used(n)}
        dotted = {name: _inside(values, name) for name in self.used - values.keys() if "." in name}
        return values | {name: value for name, value in dotted.items() if value is not None}

    def records(self, rows: Iterable[Row]) -> Iterator[Record]:
        """A record with no id gets its number, from 0."""
        return (self.record(row, number) for number, row in enumerate(rows))

    def record(self, row: Row, default_id: int | None = None) -> Record:
        """A bad one has a `fault`. Stored runs have a digest of that, so its words must last."""
        try:
            return self._record(row, default_id)
        except Exception as error:
            return Record(place=row.place, id=default_id, fault=cause_of(error))

    def _record(self, row: Row, default_id: int | None) -> Record:
        values, record = (
            self.values_of(row),
            Record(place=row.place, id=default_id, fault=row.fault),
        )
        if not self.decides and has_questions(row.values):
            return replace(self, decides=True).record(row, default_id)
        if self.decides:
            record = self._with_questions(record, values, row)
        else:
            record = self._with_form(record, values)
        used = [key(n) for n, v in row.values.items() if v is not None and self.is_used(n)]
        if len(set(used)) < len(used):
            fault = "The record has two fields whose names differ only in case or spaces."
            record = _failed(record, fault, "body", overrules=True)
        with_paths = self._with_reply if self.reply else self._with_choices
        for step in self._with_grading, self._with_prompt, with_paths, self._with_optional_fields:
            record = step(record, values)
        return record

    def of_item(self, item: Any, second: str | None) -> Record:
        """For the `_many` calls, which grade nothing. An item is a record, a prompt, or a tuple of
        a prompt, the `second` field that the call needs, and perhaps a context."""
        if not isinstance(item, Mapping):
            if second and not (isinstance(item, (tuple, list)) and len(item) in (2, 3)):
                raise InputTypeError(f"Each item must be a pair of a prompt and its {second}.")
            names = "prompt", second, "context"
            item = dict(zip(names, item, strict=False)) if second else {"prompt": item}
        unused = {
            "id",
            "gold",
            "correct",
            "unsupported",
            *(() if second == "paths" else _REPLY_FIELDS),
        }
        values = {str(n): x.tolist() if hasattr(x, "tolist") else x for n, x in item.items()}
        record = self.record(Row("", {n: x for n, x in values.items() if key(n) not in unused}))
        if second == "paths" and record.paths is None:
            return _failed(record, "The record has no `paths`.", "paths")
        if second != "paths" and record.paths is not None:
            return _failed(record, "The record has paths: give it to score_many.", "paths")
        return record

    def of_input(self, item: Any) -> Record:
        """For `decide_many`. An object with no `input` is itself the input."""
        is_record = isinstance(item, Mapping) and any(key(str(name)) == "input" for name in item)
        if is_record:
            values = {n: x for n, x in item.items() if key(str(n)) not in self._gold_columns}
            return self.of_item(values, None)

        for name in item if isinstance(item, Mapping) else ():
            if key(str(name)) in (*self._gold_columns, key(self.gold)):
                raise InputError(
                    f"The item has no `input`, so the model would be shown all of it, and `{name}` "
                    "may hold the right answer: put what is to be judged under `input`.",
                    "input",
                )
        return self.of_item({"input": item}, None)

    def _gold_columns_among(self, present: set[str]) -> dict[str, str]:
        """Choose the columns that grade a row. One that says "gold" does so even where it is blank.

        Beside it, a column that is only named like the question may be an old prediction.
        """
        columns = {x: name for x, name in self._gold_columns.items() if x in present}
        marked = {x: name for x, name in columns.items() if x != key(name)}
        if key(self.gold) in present:
            return marked
        return marked | {x: name for x, name in columns.items() if name not in marked.values()}

    def _with_questions(self, record: Record, values: _Values, row: Row) -> Record:
        questions = decoded(self._optional(values, "questions"), "{") or self.questions
        present = {*map(key, row.values), *values, *self.in_the_file}
        golds = decoded(values.get(key(self.gold)), "{")
        for column, name in self._gold_columns_among(present).items():
            if not str(values.get(column, "")).strip():
                continue
            if golds is None or golds == "":
                golds = {}
            if not isinstance(golds, dict) or golds.get(name, values[column]) != values[column]:
                record = _failed(record, f"The record has two gold answers for `{name}`.", "gold")
                break
            golds = values[key(self.gold)] = golds | {name: values[column]}

        record = replace(record, questions=questions)
        return (
            record if questions else _failed(record, "The record has no `questions`.", "questions")
        )

    def _optional(self, values: _Values, name: str) -> Any:
        return None if name in self._named else values.get(name)

    def _with_form(self, record: Record, values: _Values) -> Record:
        if self.sentences:
            return record
        tools = _tools_in(decoded(self._optional(values, "tools")))
        try:
            schema = _schema_in(decoded(self._optional(values, "schema"), "{"))
        except InputError as error:
            return _failed(record, str(error), "schema")
        return replace(
            record, tools=tools, schema=self.schema if schema is None and not tools else schema
        )

    def _with_grading(self, record: Record, values: _Values) -> Record:
        label, gold = values.get(key(self.id)), values.get(key(self.gold))
        if label is not None and not _is_scalar(label):
            record = _failed(record, f"`{self.id}` must be text or a number.", "id", overrules=True)
        elif label is not None:
            record = replace(record, id=label)
        if gold is None or (isinstance(gold, str) and not gold.strip()):
            return record
        if self.decides and isinstance(gold, dict) and all(x in (None, "") for x in gold.values()):
            return record
        is_of_a_logged_call = isinstance(gold, dict) and not self.needs_prompt
        if record.schema is not None or record.tools or is_of_a_logged_call or self.decides:
            gold, fault = decoded(gold, "[{"), "holds an infinite number."
            is_valid = _is_strict_json(gold)
        else:
            gold, fault = (
                strings_in(gold),
                "must be text, a number, or a list of those. Or give a schema.",
            )
            is_valid = all(map(_is_scalar, (isinstance(gold, list) and gold) or [gold]))
        if is_valid:
            return replace(record, gold=gold)
        return _failed(record, f"`{self.gold}` {fault}", "gold", overrules=True)

    def _with_prompt(self, record: Record, values: _Values) -> Record:
        given = [name for name in values if self.is_prompt(name)]
        prompt = values[given[0]] if given else None
        if not given and self.needs_prompt:
            names = replace(self, group=None).essential_names
            record = _failed(record, f"The record has no {names}.", "question")
        elif len(given) > 1:
            fault = (
                f"The record has `{given[0]}` and `{given[1]}`: pick one with --question-column."
            )
            record = _failed(record, fault, given[1], overrules=True)
        if given == ["messages"] and not isinstance(prompt := decoded(prompt), (list, tuple)):
            record = _failed(record, "`messages` must be a list.", "messages", overrules=True)
        return replace(record, prompt=prompt, paths=decoded(values.get(key(self.paths)), "[{"))

    def _with_reply(self, record: Record, values: _Values) -> Record:
        """The record's own paths are not used: a check samples the model's."""
        if (reply := values.get(name := key(str(self.reply)))) is None:
            record = _failed(record, f"The record has no `{self.reply}`.", "reply")
        elif record.paths is not None and not name.startswith(key(self.paths)):
            fault = f"The record has `{self.paths}`, and a check samples its own: remove them."
            record = _failed(record, fault, "paths")
        if self.sentences:
            spans = decoded(values.get("unsupported"))
            record = replace(record, sentences=True, unsupported=spans, gold=None)
        return replace(record, reply=reply, paths=None)

    def _with_choices(self, record: Record, values: _Values) -> Record:
        """Paths may come as OpenAI-style choices, alone or inside a response."""
        reply, choices = record.paths, decoded(values.get("choices"))
        if reply is None and isinstance(choices, list) and choices:
            if all(map(completions.is_choice, choices)):
                reply = {"choices": choices, "model": values.get("model")}
            elif self.needs_prompt and "choices" not in {*self._named, *map(key, self.keep)}:
                warnings.warn(_OPTIONS_IGNORED, stacklevel=1)
        response = decoded(values.get("response") or values.get("result"), "{")
        if reply is None and completions.holds_replies(response):
            reply = response
        if reply is None and not self.needs_prompt:
            if not values.get("error"):
                advice = "if they are under another name, give --paths-column"
                fault = f"The record has no {self.essential_names} of OpenAI's kind: {advice}."
                return _failed(record, fault, "paths")
            reply = {"error": values["error"]}
        is_typed = record.schema is not None
        has_objects = isinstance(reply, list) and any(isinstance(path, dict) for path in reply)
        if not (has_objects or isinstance(reply, dict)):
            return record
        if self.id == "id" and _is_scalar(values.get("custom_id")):  # batch output's own is random
            record = replace(record, id=values["custom_id"])
        try:
            paths, model = completions.parse(reply, may_be_values=is_typed)
        except InputError as error:
            return _failed(
                replace(record, paths=None), str(error), "choices" if choices else "paths"
            )
        return replace(record, paths=paths, model=model)

    def _with_optional_fields(self, record: Record, values: _Values) -> Record:
        context, system, grade = (
            self._optional(values, n) for n in ("context", "system", "correct")
        )
        context, fault = strings_in([*context] if isinstance(context, tuple) else context), None
        passages = context if isinstance(context, list) else [context or ""]
        if not all(isinstance(text, str) for text in (*passages, system or "")):
            name = "context" if isinstance(system or "", str) else "system"
            context = system = None
            fault = "`system` must be text, and `context` text or a list of texts.", name
        correct = None if grade is None else _GRADES.get(str(grade).strip().casefold())
        if correct is None and grade is not None and record.gold is None:
            fault = (
                "`correct` must be true or false. If it holds the answer, give --gold-column.",
                "correct",
            )
        kept = {name: values.get(key(name)) for name in self.keep} or None
        if kept and not _is_strict_json(kept):
            kept, fault = None, ("A kept column holds an infinite number.", "body")
        record = replace(
            record, context=context or None, system=system or None, correct=correct, kept=kept
        )
        return _failed(record, *fault) if fault else record


def has_questions(values: Mapping[str, Any]) -> bool:
    """Whether a row asks typed questions of its own."""
    found = {key(name): x for name, x in values.items() if key(name) in ("input", "questions")}
    return len(found) == 2 and isinstance(decoded(found["questions"], "{"), Mapping)


def _schema_in(cell: Any) -> Any:
    """A table holds it as JSON text. Other text is about something else."""
    if isinstance(cell, str) and cell.lstrip().startswith("{"):
        try:
            return json.loads(cell)
        except (RecursionError, ValueError) as error:
            raise InputError(f"`schema` is not JSON: {error!s:.100}.", "schema") from None
    if isinstance(cell, (str, int, float, list)):
        warnings.warn("A record's `schema` is not a JSON object, and is not used.", stacklevel=1)
        return None
    return without_nulls(cell)


def _tools_in(cell: Any) -> Any:
    """A column of that name may also be about something else."""
    if isinstance(cell, (list, tuple)) and all(isinstance(tool, Mapping) for tool in cell):
        return without_nulls([*cell]) or None
    if cell is not None:
        message = "A record's `tools` are not in OpenAI's format, and are not used."
        warnings.warn(message, stacklevel=1)
    return None
