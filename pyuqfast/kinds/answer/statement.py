"""Reads the answer out of a statement: the rest of the line after a cue."""

import re
from dataclasses import dataclass
from decimal import Decimal
from numbers import Real

from pyuqfast import _checks
from pyuqfast.errors import InputError, InputTypeError
from pyuqfast.kinds.answer.choices import Labels, read_choice
from pyuqfast.kinds.answer.formulas import read_formula
from pyuqfast.parsing import qualifiers
from pyuqfast.parsing.quantities import read_quantity
from pyuqfast.parsing.reading import (
    MAX_LENGTH,
    Qualifier,
    Reading,
    first_clause,
    folded,
    normal_text,
)

ANSWER_TYPES = ("auto", "number", "choice", "text", "math")

_WRAPPERS = [
    *((mark, mark) for mark in ("***", "**", "*", "__", "_", "`", '"', "'", "$$", "$")),
    *(("“", "”"), ("‘", "’"), ("«", "»"), ("「", "」"), ("\\(", "\\)"), ("\\[", "\\]")),
    *((f"\\{command}{{", "}") for command in ("text", "textbf", "mathrm", "mathbf", "boldsymbol")),
]
_EMPHASIS = re.compile(r"(?<![\w*])\*(\w[^*]*)\*(?!\w)")
_DOTTED = re.compile(r"(?<![\w.])(?:[a-z]\.)+[a-z](?!\w)\.?")  # "u.s.a." is "usa"
_TITLE = re.compile(r"\b(mrs?|ms|dr|st|mt|prof|lt|sgt|capt|gen|rev)(?= \w)")  # "mr" is "mr."
_RATIO = re.compile(r"(?<=\d) ?: ?(?=\d)")
_VERDICT = re.compile(r"(?:yes|no|true|false)(?=,| [-–—(])", re.I)


def _inside_markup(statement: str) -> tuple[int, int]:
    """Return the span inside the quotes and markup that open the statement."""
    start = 0
    end = len(statement)
    is_wrapped = True
    while is_wrapped:
        is_wrapped = False
        for opener, closer in _WRAPPERS:
            if not statement.startswith(opener, start):
                continue
            inner = start + len(opener)
            closing = re.compile(rf"(?<=.){re.escape(closer)}(?!\w)").search(
                statement, inner + 1, end
            )
            if not closing:
                continue
            # Markup around only the first words stays in the answer.
            if not re.match(r" (?!because|since|as\b)\w", statement[closing.end() : end]):
                start = inner
                end = closing.start()
                is_wrapped = True
            break
    return start, end


def _read_text(statement: str) -> Reading | None:
    start, end = _inside_markup(statement)
    text = statement[start:end]
    qualifier = Qualifier()
    if start:
        qualifier = qualifiers.of_text(end, first_clause(statement[end:]).lstrip("\"'’"))
    else:
        verdict = _VERDICT.match(text)
        text = verdict[0] if verdict else first_clause(text)
    if text.rstrip("*_ ").endswith(":"):  # "as follows:"
        return None
    if not start and not text.startswith("*"):  # the markup that closes "**The answer is Paris**"
        text = text.removesuffix("**") if text.count("**") % 2 else text
    text = text.rstrip(" \t.,;!?。")
    answer = " ".join(normal_text(_EMPHASIS.sub(r"\1", text.replace("**", ""))).split())
    answer = _RATIO.sub(":", _TITLE.sub(r"\1.", answer))
    answer = _DOTTED.sub(lambda acronym: acronym[0].replace(".", ""), answer)
    if not answer.strip("*_`\"'$"):
        return None
    return Reading(answer, "text", 0, start + len(text), qualifier)


@dataclass(frozen=True)
class StatementReader:
    answer_type: str = "auto"
    labels: Labels | None = None
    among_options: bool = False  # the question lists options, so "E. coli" is option E

    def __post_init__(self) -> None:
        _checks.one_of("answer_type", self.answer_type, ANSWER_TYPES)
        if self.labels and self.answer_type != "auto":
            raise InputError(f"Give labels or answer_type={self.answer_type!r}, and not both.")
        if self.answer_type == "math":
            _checks.installed("math", "math_verify")

    def read(self, statement: str, *, alone: bool = False) -> Reading | None:
        """Read a statement. `alone` says that all of it is the answer, as inside a box."""
        statement = folded(statement)
        kind = self.answer_type
        if self.labels:
            return self.labels.read(statement)
        if kind == "number":
            return read_quantity(statement, sure=True, alone=alone)
        if kind == "text":
            return _read_text(statement)
        choice = read_choice(statement, sure=kind == "choice", among_options=self.among_options)
        if kind == "choice" or (choice and not (kind == "math" and statement.islower())):
            return choice
        return (
            read_quantity(statement, sure=False, alone=alone)
            or read_formula(statement, sure=kind == "math", alone=alone)
            or _read_text(statement)
        )


def as_statement(value: object) -> str:
    """Put an answer that stands alone, such as a gold label, on one line."""
    if isinstance(value, bool) or not isinstance(value, (str, Real, Decimal)):
        raise InputTypeError(f"An answer must be text or a number, not {type(value).__name__}.")
    statement = " ".join(str(value).split())
    if len(statement) > MAX_LENGTH:
        raise InputError(f"An answer has {len(statement):,} characters; the limit is {MAX_LENGTH}.")
    return statement
