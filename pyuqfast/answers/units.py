"""Units, as far as they tell two answers with one number apart."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar

_T = TypeVar("_T")

_SPELLINGS = {
    "km/h": "km/h|km/hr|kmph|kph|kilomet(?:er|re)s? per hour",
    "mph": "mph|miles? per hour",
    "m/s": "m/s|met(?:er|re)s? per second",
    **{
        short + symbol: f"{short}{symbol}|{prefix}{name}s?"
        for short, prefix in [("k", "kilo"), ("c", "centi"), ("m", "milli"), ("", "")]
        for symbol, name in [("m", "met(?:er|re)"), ("g", "gram"), ("l", "lit(?:er|re)")]
    },
    "miles": "mi|miles?",
    "yards": "yds?|yards?",
    "feet": "ft|foot|feet",
    "inches": "inch(?:es)?",
    "pounds": "lbs?|pounds?",
    "ounces": "oz|ounces?",
    "tons": "tons?|tonnes?",
    "gallons": "gal|gallons?",
    "seconds": "s|secs?|seconds?",
    "minutes": "mins?|minutes?",
    "hours": "h|hrs?|hours?",
    **{f"{name}s": f"{name}s?" for name in ("day", "week", "month", "year", "cent")},
    "dollars": r"dollars?|USD|\$(?=\d)",
    "euros": "euros?|EUR|€",
    "yen": "yen|¥",
    "rupees": "rupees?|INR|₹",
    "°C": "° ?C|(?:degrees )?Celsius",
    "°F": "° ?F|(?:degrees )?Fahrenheit",
    **{name.upper(): rf"{name[0]}\.?{name[1]}" for name in ("am", "pm")},
    "BC": r"BCE?|B\.C(?:\.E)?",
    "AD": r"AD|A\.D|CE|C\.E",
}
_NAMES = list(_SPELLINGS)
_ANY = "|".join(f"({spellings})" for spellings in _SPELLINGS.values())
_AFTER = re.compile(rf" ?(?:\\[,; ])?(?:\\(?:text|mathrm)\{{ ?)?(?:{_ANY})(?![\w/])", re.I)
_BEFORE = re.compile(r"(?P<dollars>\$(?=\d))|(?P<euros>€)|(?P<yen>¥)|(?P<rupees>₹)")


def unit_of(text: str, start: int, end: int) -> tuple[str, int]:
    """The unit of the number ``text[start:end]``, and how many characters after it spell that."""
    if (after := _AFTER.match(text, end)) and after.lastindex:
        return _NAMES[after.lastindex - 1], after.end() - end
    before = None if text.startswith("$", end) else _BEFORE.search(text, start, end)
    return (before.lastgroup or "" if before else ""), 0


def split_by_unit(answers: Sequence[_T | None]) -> list[_T | None]:
    """Where one number comes with different units, each keeps its unit and is another answer.

    The answers are each a `Reading` or a `Found`.
    """
    given: list[Any] = list(answers)
    units = defaultdict(set)
    for one in given:
        if one and one.unit:
            units[one.answer].add(one.unit)
    return [
        replace(one, answer=f"{one.answer} {one.unit}", end=one.end + one.unit_length)
        if one and one.unit and len(units[one.answer]) > 1
        else one
        for one in given
    ]
