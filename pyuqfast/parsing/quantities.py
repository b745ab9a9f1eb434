"""Reads a statement as one number, unless more mathematics belongs to that number."""

import re
from collections.abc import Iterator

from pyuqfast.parsing import qualifiers
from pyuqfast.parsing.numbers import Number, format_number, read_number
from pyuqfast.parsing.reading import CLOSERS, OPENER, Reading, after_openers, first_clause

_NUMBER_START = re.compile(rf"(?:(?<![\w.,/^)])|(?<=\d\.\.\.)){OPENER}{{0,4}}(?=[^\s])")
_DEGREES = re.compile(r" ?\^ ?(?:\\circ|\{\\circ\})")
_UNITS = "[kcm]?m|[km]?g|m?l|s|h|hrs?|mins?|ft|in|lbs?|oz|mph|kmph"
_LETTER = rf"(?!(?:{_UNITS})\b)[a-z]\b"  # a variable

# Arithmetic that is still to be worked out, perhaps after a unit.
_OPERATOR = re.compile(
    rf"{CLOSERS}%?(?: [a-z]+){{0,3}}? ?(?:[-+*×÷/^=−–√]|x |\\(?:times|div|cdot|sqrt|pi)|π)"
    r" ?(?:[-$(\d\\{√]|$)"
)
_MORE_MATHEMATICS = re.compile(
    rf"""_[{{\d\\] | \.\\[a-z] | \( | \ ?:\ ?\d(?!\d*\ ?[-+*/x×]) | [⁻⁺⁰¹²³⁴-⁹₀-₉] | {_LETTER}
      | \ ?(?:sqrt|ln|log\w{{0,2}}|exp|sin|cos|tan)\b\ ?[\d(] | \ pi\b | \\[,;!\ ]\ ?{_LETTER}
      | \ {_LETTER}{CLOSERS}$ | \ ?[-−/]\ ?{_LETTER}(?!\ [a-z]{{2}}|-)
      | \ ?[+×÷^±∓<>≤≥]\ ?[\w\\(] | \*[\w\\] | \ \*\ \w | \ ?[√π]
      | (?:\ |\\[,;!\ ])*\\(?:(?:text|mathrm)\{{\ ?i\}}
        | (?!text|math[rbi]|mbox|color|degree|right|q?quad|checkmark|blacksquare|boxed|end)
          [A-Za-z]{{2}})""",
    re.X,
)
_MATHEMATICS_BEFORE = re.compile(
    r"(?:\\(?!approx|text|math|boxed|color)[a-z]+ ?|[±∓√^<>≤≥}]|\w[_+/]|\w [-+*/] |sqrt)[{(]?$"
)
# What joins two numbers into a range or a list.
_JOINED = re.compile(
    rf"{CLOSERS}(?:(?P<comma>[,;]) ?|(?P<unit> [a-z]+)?,? (?:to|through|and|&) "
    rf"|,? ?\\text\{{ ?(?:and|or|to) ?\}} ?)(?:\\[,; ] ?)?{OPENER}*"
)
_LIST_GOES_ON = re.compile(r" ?(?:[,;)\]}$\\]|and\b|$)")
_ALTERNATIVE = re.compile(rf"{CLOSERS}%?(?: [a-z]+)?,? or (?:maybe |perhaps )?{OPENER}*")
_MONTHS = "jan|feb|march|apr|may|june|july|aug|sept|oct|nov|dec"
# After these, "auto" reads a date, a list, an ordinal or a name as text.
_NOT_A_QUANTITY = re.compile(
    rf"[,;]? \d| (?:{_MONTHS})(?:uary|ruary|il|ust|ember|ober)?\b"
    rf"|(?!(?:{_UNITS})\b)[a-z]|(?<=\d{{3}}0)s| of the\b|-[a-z]{{2}}|,\d-|(?-i: [A-Z][a-z]{{2}})",
    re.I,
)
_ASSIGNMENTS = re.compile(r"=[^=]*(?:[,;]|\band\b|\bor\b)[^=\w]*[A-Za-z]\w{0,2} ?=")
_VARIABLE = re.compile(r"(?<![A-Za-z\\'’])(?<!\d )[A-Za-z](?![A-Za-z'’]| [a-z]{2}|\d)")
_NAMED_VALUE = re.compile(r"\W*[^\W\d]\w{0,20} ?= ?")  # unlike working, a name tells answers apart
_EXPRESSION = re.compile(r"[-+*/^<>!]|\d[A-Za-z]|\\frac")


def numbers_in(text: str) -> Iterator[tuple[int, Number]]:
    """Yield each number that stands on its own, and where its spelling starts."""
    end = 0
    for place in _NUMBER_START.finditer(text):
        if place.start() >= end and (number := read_number(text, place.end())):
            start = place.start()
            end = number.end
            # In "9 - 4" the dash is no sign.
            if text[start] in "-−–" and text[:start].rstrip()[-1:].isdigit():
                start += 1 + text.startswith(" ", start + 1)
                number = number._replace(value=-number.value)
            yield start, number


def _goes_on(clause: str, number: Number, *, sure: bool) -> bool:
    """Whether the number only begins an expression, a range or a list."""
    degrees = _DEGREES.match(clause, number.end)
    end = degrees.end() if degrees else number.end
    if end == len(clause):
        return False
    if _OPERATOR.match(clause, end) or _MORE_MATHEMATICS.match(clause, end):
        return True
    if (joint := _JOINED.match(clause, end)) is None or (sure and joint["unit"]):
        return False
    if (other := read_number(clause, joint.end())) is None:
        next_item = re.match(r"[-+]?(?:\d|\\[a-z])|[a-z][)\]]", clause[joint.end() :])
        return bool(joint["comma"] and next_item)
    return not joint["comma"] or bool(_LIST_GOES_ON.match(clause, other.end))


def _is_equation(clause: str, *, sure: bool) -> bool:
    """Whether the whole equation is the answer. In "x = 5" and "3 + 4 = 7", only its end is."""
    left, *rest = clause.split("=")
    relates = len(rest) == 1 and _VARIABLE.search(left) and _EXPRESSION.search(left.strip("*"))
    return bool(_ASSIGNMENTS.search(clause) or (relates and not sure))


def read_quantity(statement: str, *, sure: bool, alone: bool) -> Reading | None:
    """Unless `sure` that the answer is a number, leave doubtful cases to other readers."""
    clause = first_clause(statement)
    first = 0  # The words that qualify the number begin here.
    start = 0
    number = read_number(clause, after_openers(clause))
    unfinished = number is None or _goes_on(clause, number, sure=sure)
    if unfinished and (equals := max(clause.rfind("="), clause.rfind("≈"))) >= 0:
        if _is_equation(clause, sure=sure):
            return None
        start = len(clause) - len(clause[equals + 1 :].lstrip())
        number = read_number(clause, after_openers(clause, start))
        first = 0 if _NAMED_VALUE.fullmatch(clause, 0, start) else start
    elif number is None:
        found = [(at, n) for at, n in numbers_in(clause) if not n.in_words]
        if len(found) != 1:
            return None
        start, number = found[0]
        lead = clause[:start]
        if not (sure or qualifiers.is_idle(lead) or qualifiers.is_statement(lead)):
            return None
        if _MATHEMATICS_BEFORE.search(clause[:start]):
            return None
    if number is None or (unfinished and _goes_on(clause, number, sure=sure)):
        return None
    if statement.startswith("!" if alone else ("!$", "!\\"), number.end):  # a factorial
        return None
    name = number.in_words and re.match(r" [A-Z]", clause[number.end :])  # One Direction
    has_unit = qualifiers.UNIT.match(clause[number.end :].lstrip())
    is_name = name or (_NOT_A_QUANTITY.match(clause, number.end) and not has_unit)
    if is_name and not sure:
        return None
    alternative = _ALTERNATIVE.match(clause, number.end)
    other = read_number(clause, alternative.end()) if alternative else None
    if other and other.value not in (number.value, number.value * 100, number.value / 100):
        return Reading(None, "number", start, number.end)
    # "0.5 or 1/2" is one value, said twice.
    qualifier = qualifiers.of_number(
        clause[: number.end] if other else clause, first, start, number.end
    )
    if qualifier.is_strict and not sure:
        return None
    qualifier = qualifier._replace(is_strict=qualifier.is_strict or bool(is_name))
    return Reading(format_number(number.value), "number", start, number.end, qualifier)
