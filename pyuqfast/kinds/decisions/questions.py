"""Typed questions about one input: a choice, yes or no, or a score."""

import json
import re
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from typing import Any

from pyuqfast import _checks
from pyuqfast._digests import text_digest
from pyuqfast.errors import InputError, InputTypeError, checking
from pyuqfast.parsing.yes_or_no import yes_or_no
from pyuqfast.records.rows import key

MAX_QUESTIONS = 400
MAX_OPTIONS = 255
MAX_NAME = 200  # characters
_LONGEST_LEVEL = 40  # characters. Longer levels are described, and answered by number.

_NUMBER = re.compile(r"(?<![\w.])[-+]?\d{1,20}(?:\.\d{1,20})?")
_YES_OR_NO = ("bool", "boolean", "yes_no", "predicate")  # other names of the type "noul"
Value = str | bool | int


@dataclass(frozen=True)
class Option:
    value: Value
    name: str  # as the model writes it
    description: str = ""


@dataclass(frozen=True)
class TypedQuestion:
    type: str  # "choice", "noul" (yes or no) or "score"
    instructions: str
    options: tuple[Option, ...]

    @cached_property
    def digest(self) -> str:
        options = [[one.value, one.name, one.description] for one in self.options]
        return text_digest(json.dumps([self.type, self.instructions, options]))

    @cached_property
    def names(self) -> list[str]:
        """What the user calls each option. The model knows a long level only by a number."""
        is_numbered_by_us = self.type == "score" and all(
            one.name == str(one.value) and one.description for one in self.options
        )
        return [one.description if is_numbered_by_us else one.name for one in self.options]

    @cached_property
    def level_names(self) -> list[str]:
        """Name each level of a score briefly, for a display."""
        if self.type != "score":
            return []
        return [*map(shortened_level, self.names)]

    def value_of(self, gold: Any, name: str) -> Value:
        """Read a gold answer as people type it. One that is no option stays text, and is wrong."""
        gold = gold.item() if hasattr(gold, "item") else gold
        if not isinstance(gold, (str, int, float)):
            raise InputTypeError(f"The gold answer of `{name}` must be one value.", "gold")

        found = self._values_called(gold)
        if len(found) == 1:
            return found[0]
        options = f"`{name}`, which has {', '.join(self.names):.200}"
        if found:
            raise InputError(
                f"The gold answer {gold!r:.80} fits several options of {options}.", "gold"
            )
        if self.type == "score" and _number_in(gold) is not None and not self._level_numbers:
            raise InputError(
                f"The gold answer {gold!r:.80} is no level of {options}: give a level's name, or "
                "its index from 0.",
                "gold",
            )
        warnings.warn(
            f"The gold answer {gold!r:.80} is no option of {options}. Any decision is graded as "
            "wrong there.",
            stacklevel=1,
        )
        return str(gold)

    def _values_called(self, gold: str | float) -> list[Value]:
        if self.type == "noul":
            value = yes_or_no(gold)
            return [] if value is None else [value]

        named = list(zip(self.options, self.names, strict=True))
        exactly = [option.value for option, own in named if own == gold]
        loosely = [option.value for option, own in named if _loosely(own) == _loosely(gold)]
        number = _number_in(gold)
        if exactly or loosely or number is None:
            return exactly or loosely

        numbers: list[Decimal | None] = [_number_in(own) for own in self.names]
        if self.type == "score":
            numbers = [*(self._level_numbers or map(Decimal, range(len(self.options))))]
        return [x.value for x, own in zip(self.options, numbers, strict=True) if own == number]

    @cached_property
    def _level_numbers(self) -> list[Decimal]:
        """The user's own number for each level, as in "3" or "3 stars". Empty if they have none."""
        matches = [_NUMBER.search(name) for name in self.names]
        numbers = [Decimal(match[0]) for match in matches if match]
        if len(set(numbers)) < len(self.names):
            return []
        are_plain = all(_number_in(name) is not None for name in self.names)
        are_consecutive = max(numbers) - min(numbers) == len(numbers) - 1
        return numbers if are_plain or are_consecutive else []


def shortened_level(name: str) -> str:
    name = " ".join(name.split())
    return name if len(name) <= _LONGEST_LEVEL else f"{name[: _LONGEST_LEVEL - 3]}..."


def gold_values(questions: Mapping[str, TypedQuestion], truth: Any) -> dict[str, Value]:
    """Return the right value of each question that has one."""
    if not isinstance(truth, Mapping):
        if len(questions) > 1:
            message = "`gold` must be an object with an answer for each question."
            raise InputTypeError(message, "gold")
        truth = dict.fromkeys(questions, truth)

    by_key = {key(name): name for name in questions}
    golds = {}
    for given, gold in truth.items():
        if gold is None or not str(gold).strip():
            continue
        name = given if given in questions else by_key.get(key(str(given)))
        if name is None:
            raise InputError(f"`gold` has `{given!s:.80}`, which is no question.", "gold")
        golds[name] = questions[name].value_of(gold, name)
    return golds


def digest_of_set(digests: Iterable[str]) -> str:
    """Digest the questions that are asked together, in whatever order."""
    return text_digest(" ".join(sorted(digests)))


def _number_in(value: object) -> Decimal | None:
    """Return the value as a number, if it is one and nothing more."""
    match = _NUMBER.fullmatch(str(value).strip())
    return Decimal(match[0]) if match else None


def _loosely(text: Any) -> str:
    words = str(text).strip().casefold()
    return " ".join((words[:1] + words[1:].replace("_", " ").replace("-", " ")).split())


def as_text(value: Any, what: str) -> str:
    """Text stays as it is, and other values become JSON."""
    value = value.model_dump(mode="json") if hasattr(value, "model_dump") else value
    if value is None or isinstance(value, str):
        return _checks.text(what, value or "")
    try:
        return _checks.text(what, json.dumps(value, ensure_ascii=False, allow_nan=False))
    except (RecursionError, TypeError, ValueError) as error:
        raise InputTypeError(f"{what} must be text or JSON values: {error!s:.100}.") from None


@checking("questions")
def parse_questions(given: Any) -> dict[str, TypedQuestion]:
    if not isinstance(given, Mapping):
        raise InputTypeError(
            f"questions must be an object of questions by name, not {type(given).__name__}."
        )
    given = {name: one for name, one in given.items() if one is not None}  # as a table pads them
    _checks.whole_number("The number of questions", len(given), 1, MAX_QUESTIONS)
    for name in given:
        if not (isinstance(name, str) and name):
            raise InputTypeError(f"A question's name must be text, and one is {name!r:.40}.")
    return {name: _question(f"`{name:.80}`", one) for name, one in given.items()}


def _question(name: str, given: Any) -> TypedQuestion:
    if isinstance(given, TypedQuestion):
        return given
    given = given.model_dump(mode="json") if hasattr(given, "model_dump") else given
    if not isinstance(given, Mapping):
        raise InputTypeError(f"The question {name} must be an object with a `type`.")
    for field, value in given.items():
        if value is not None and field not in ("type", "instructions", "criteria"):
            advice = "use `type`, `instructions` and `criteria`"
            raise InputError(f"The question {name} has `{field!s:.40}`: {advice}.")
    kind = given.get("type")
    kind = "noul" if kind in _YES_OR_NO else kind
    criteria = given.get("criteria")
    if kind == "box":
        raise InputError(f"The question {name} asks for a box, and only options can be scored.")
    _checks.one_of(f"The type of {name}", kind, ("choice", "noul", "score"))
    if isinstance(criteria, (Mapping, list, tuple)) and kind != "noul":
        _checks.whole_number(f"The number of options of {name}", len(criteria), 2, MAX_OPTIONS)
    options = {"choice": _choices, "noul": _yes_and_no, "score": _levels}[str(kind)](name, criteria)
    instructions = as_text(given.get("instructions"), f"The `instructions` of {name}").strip()
    if kind == "noul" and not (instructions or any(one.description for one in options)):
        raise InputError(f"The question {name} asks nothing: give it `instructions`.")
    return typed_question(name, str(kind), instructions, options)


def typed_question(name: str, kind: str, instructions: str, options: list[Option]) -> TypedQuestion:
    _checks.whole_number(f"The number of options of {name}", len(options), 2, MAX_OPTIONS)
    for option in options:
        if not 0 < len(_checks.text("An option", option.name)) <= MAX_NAME:
            raise InputError(
                f"The name of an option of {name} must have 1 to {MAX_NAME} characters."
            )
    if len({option.name for option in options}) < len(options):
        raise InputError(f"Two options of {name} have the same name.")
    return TypedQuestion(kind, instructions, tuple(options))


def _choices(name: str, criteria: Any) -> list[Option]:
    is_list = isinstance(criteria, (list, tuple))
    is_a_collection = is_list or isinstance(criteria, Mapping)
    if not (is_a_collection and all(isinstance(option, str) for option in criteria)):
        raise InputTypeError(
            f"The `criteria` of {name} must map each option's name to its description, or to null."
        )
    pairs = [(option, None) for option in criteria] if is_list else criteria.items()
    return [Option(x, " ".join(x.split()), as_text(about, "A description")) for x, about in pairs]


def _yes_and_no(name: str, criteria: Any) -> list[Option]:
    criteria = {} if criteria is None else criteria
    if not isinstance(criteria, Mapping) or None in map(yes_or_no, criteria):
        raise InputTypeError(
            f"The `criteria` of {name} may describe `true` and `false`, and nothing else."
        )
    about = {yes_or_no(value): as_text(text, "A description") for value, text in criteria.items()}
    return [Option(True, "Yes", about.get(True, "")), Option(False, "No", about.get(False, ""))]


def _levels(name: str, criteria: Any) -> list[Option]:
    if not isinstance(criteria, (list, tuple)):
        raise InputTypeError(f"The `criteria` of {name} must list its levels, lowest first.")
    return levels([(as_text(level, "A level"), "") for level in criteria])


def levels(labelled: list[tuple[str, str]]) -> list[Option]:
    """Make a score's options from each level's label and description."""
    labels = [" ".join(label.split()) for label, _ in labelled]
    are_short = all(0 < len(label) <= _LONGEST_LEVEL and label[0] not in "{[" for label in labels)
    if are_short and len(set(labels)) == len(labels):
        return [Option(i, labels[i], about) for i, (_, about) in enumerate(labelled)]
    return [Option(i, str(i), ": ".join(filter(None, pair))) for i, pair in enumerate(labelled)]
