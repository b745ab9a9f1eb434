"""The words around a value. They split a vote only where they conflict.

"3", "3 bolts" and "3 bolts of fiber" are all the answer 3. "5 km" and "5 miles" each keep their
words, and a bare "5" goes to the one with more votes.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar

from pyuqfast.parsing.reading import Qualifier, normal_text

_T = TypeVar("_T")

_MOST_COMPARED = 64  # wordings of one value that others may join

_METRIC = [("k", "[kK]", "kilo"), ("c", "c", "centi"), ("m", "m", "milli"), ("", "", "")]
# Spellings of one unit. Any other word counts as it is written.
_UNITS = {
    "km/h": "km ?/ ?hr?|kmph|kph|kilomet(?:er|re)s? (?:per|an) hour",
    "mph": "mph|miles? (?:per|an) hour",
    "m/s": "m ?/ ?s|met(?:er|re)s? per second",
    **{
        short + symbol: f"(?-i:{written}{letter})|{prefix}{name}s?"
        for short, written, prefix in _METRIC
        for symbol, letter, name in [
            ("m", "m", "met(?:er|re)"),
            ("g", "g", "gram"),
            ("l", "[lL]", "lit(?:er|re)"),
        ]
    },
    "miles": "mi|miles?",
    "yards": "yds?|yards?",
    "feet": "ft|foot|feet",
    "inches": "inch(?:es)?",
    "pounds": "lbs?|pounds?",
    "ounces": "oz|ounces?",
    "gallons": "gal|gallons?",
    "seconds": "(?-i:s)|secs?|seconds?",
    "minutes": "mins?|minutes?",
    "hours": "(?-i:h)|hrs?|hours?",
    **{f"{name}s": f"{name}s?" for name in ("day", "week", "month", "year", "cent")},
    **{f"{name}s": f"{name}s?" for name in ("newton", "joule", "watt", "volt", "kelvin", "ohm")},
    "dollars": r"(?:US )?dollars?|USD|(?:US)?\$",
    "euros": "euros?|EUR|€",
    "yen": "yen|¥",
    "rupees": r"rupees?|INR|₹|Rs\.?",
    "percent": "percent|per cent|%",
    "°C": "(?:°|degrees) ?C|(?:degrees )?Celsius",
    "°F": "(?:°|degrees) ?F|(?:degrees )?Fahrenheit",
    "degrees": "degrees?|°",
    "square": r"square|sq\.?",
    **{name.upper(): rf"{name[0]}\.?{name[1]}\.?" for name in ("am", "pm")},
    "BC": r"BCE?|B\.C\.?(?:E\.?)?",
    "AD": r"AD|A\.D\.?|CE|C\.E\.?",
}
_UNIT_NAMES = list(_UNITS)
UNIT = re.compile(
    "(?:" + "|".join(f"({spellings})" for spellings in _UNITS.values()) + r")(?![^\W\d_])", re.I
)
_WORD = re.compile(r"\\?[^\W_]+|\S")
_CURRENCY = re.compile(r"(?:US)?\$(?=[-\d. ])|[€£¥₹]|Rs\.?|USD|EUR|GBP|INR")

# Decoration, and nothing else, is dropped.
_MARKUP = re.compile(
    r"\\(?:text|math|mbox|operatorname)[a-z]*|\\(?:q?quad|right|left|checkmark|blacksquare|square)"
    r"|\\[,;:! ()\[\]]|\\(?=%)|[*_`{}~“”«»「」✓✔✅]|\$(?!\d)"
)
_REMARK = re.compile(
    r"""\((?:[^()]*[=≈][^()]*|[^()]*\d\ ?[-+*/×x]\ ?\$?\d[^()]*|(?:approx|rounded|exact)[^()]*)\)
      | ,?\ ?\b(?:in\ total|in\ all|altogether|overall|exactly|approximately|rounded\ to\ .*)$
      | [\s,;:.!]+$""",
    re.X,
)
ADVERBS = (
    "actually|certainly|clearly|definitely|evidently|exactly|hence|indeed|(?:most )?likely"
    "|obviously|of course|precisely|(?:most )?probably|simply|surely|therefore|thus|undoubtedly"
)
_IDLE_LEAD = re.compile(
    rf"(?:\b(?:{ADVERBS}|about|around|approx\w*\.?|roughly|circa|ca?\.|just|only|also|still|then"
    r"|equal to|that|(?:a )?total of)(?:,? |$)|[~≈:约約] ?|\\approx ?)+$",
    re.I,
)
# These make another value of the number, so it is not the bare number either.
_CHANGES_THE_VALUE = re.compile(
    r"(?:^| )(?:or|and (?:above|below|over|under|up|older|younger|more)|at (?:least|most)|squared"
    r"|cubed|factorial|power|dozen|score|quarters|halves|plus|minus|times \d|out of|in \d+$"
    r"|(?:more|less|fewer) than \d|(?-i:[Rr] ?\d)|remainder|mod(?:ulo)?|base|recurring|repeating"
    r"|max(?:imum)?|min(?:imum))\b|^[-+±…]$|^\. \."
)
_LINKS_TO_ITS_VALUE = re.compile(
    r"(?:\b(?:is|are|was|were|be|has|have|had|equals?|\w+s|\w+ed|made|paid|spent|got|get|make"
    r"|need|take|pay)|=)$"
)


def words_of(text: str) -> str:
    """Give a phrase one spelling. A short symbol keeps its case, since mW is not MW."""
    text = re.sub(r"\^ ?\{? ?\\circ\}?|\\degree", "°", text)
    text = _MARKUP.sub(" ", text.replace("²", "^2").replace("³", "^3"))
    text = " ".join(text.split())
    words = []
    at = 0
    while word := _WORD.search(text, at):
        if (unit := UNIT.match(text, word.start())) and unit.lastindex:
            words.append(_UNIT_NAMES[unit.lastindex - 1])
        else:
            words.append(word[0] if len(word[0]) <= 3 else normal_text(word[0]))
        at = (unit or word).end()
    for i, name in enumerate(words[1:]):  # "a day" is "per day"
        if words[i] in ("a", "an", "each", "every", "per") and name in _UNITS:
            words[i : i + 2] = "per", name.removesuffix("s")
    return re.sub(r" ?([/^'’-]) ?(?=\w)", r"\1", " ".join(words))


def is_idle(lead: str) -> bool:
    """Whether these words before a number say nothing, as "about" does."""
    return not _without_idle_end(lead)


def _without_idle_end(lead: str) -> str:
    words = " ".join(_MARKUP.sub(" ", lead).split()).removeprefix("that ")
    return _IDLE_LEAD.sub("", words).strip()


def is_statement(lead: str) -> bool:
    """Whether the number completes it, as in "Dave has 2" and unlike "at least 2"."""
    lead = _without_idle_end(lead)
    is_link = bool(_LINKS_TO_ITS_VALUE.search(lead)) and not re.search(r"\bnot?\b|n't", lead)
    return is_link and (lead.endswith("=") or " " in lead)


def of_number(
    clause: str, first: int, start: int, end: int, *, only_unit: bool = False
) -> Qualifier:
    """Read the words around the number ``clause[start:end]``.

    The text before `first` is the working that led to the number, and is left out.
    """
    lead = clause[first:start]
    spelled = clause[start:end]
    rest = _REMARK.sub("", _REMARK.sub("", _unclosed(clause[end:], clause[:end])))
    if only_unit:
        unit = UNIT.match(rest, len(rest) - len(rest.lstrip()))
        rest = rest[: unit.end()] if unit else ""
    is_in_maths = clause.startswith("$", end) or ("\\$" not in spelled and "$" in rest)
    currency = None if is_in_maths else _CURRENCY.search(spelled)
    after = words_of(rest)
    if currency:
        currency_name = words_of(currency[0].replace("$", "USD"))
        if not after.startswith(currency_name):
            after = f"{currency_name} {after}".strip()
    before = words_of(_without_idle_end(lead))
    is_strict = bool(_CHANGES_THE_VALUE.search(after) or (before and not is_statement(lead)))
    written_after = rest.rstrip("*_`$} \\)]" if after else None)
    span_start = first if before else start
    return Qualifier(before, after, is_strict, span_start, end + len(written_after))


def of_text(end: int, rest: str) -> Qualifier:
    """Read the `rest` of a clause, after a phrase that markup closes at `end`."""
    after = words_of(_REMARK.sub("", rest)).strip(" ,")
    return Qualifier("", after, False, 0, end + len(rest.rstrip(" .")))


def _unclosed(rest: str, before: str) -> str:
    """Drop the quotes and brackets that close what was opened before."""
    for opener, closer in "()", "[]", '""', "''", "‘’":
        is_open = before.count(opener) % 2 if opener == closer else opener in before
        if is_open and closer in rest:
            at = rest.index(closer)
            rest = f"{rest[:at]} {rest[at + 1 :]}"
    return rest


def agrees(first: Qualifier, second: Qualifier) -> bool:
    """Whether the second says all that the first does, and changes none of it."""
    if first.is_strict or second.is_strict:
        return first[:2] == second[:2]
    fewer, more = ([word.removesuffix("s") for word in x.words.split()] for x in (first, second))
    added = set(more) - set(fewer)
    # "12 feet" is not "12 square feet", nor "12 feet 3 inches".
    goes_on_with_a_number = len(more) > len(fewer) and more[len(fewer)].isdigit()
    if fewer and (added & {"square", "cubic"} or goes_on_with_a_number):
        return False
    remaining = iter(more)  # The words must come in the same order.
    return all(word in remaining for word in fewer)


def kept_apart(answers: Sequence[_T | None], *, first_leads: bool = False) -> list[_T | None]:
    """Where the words around one value conflict, each answer takes the words that it agrees with.

    The answers are each a `Reading` or a `Found`. If the `first_leads`, it gets all that it can.
    """
    given: list[Any] = list(answers)
    ways = defaultdict[str, Counter[Qualifier]](Counter)  # of qualifying each value
    for one in filter(None, given):
        ways[one.answer][one.qualifier._replace(start=0, end=0)] += 1
    leader = given[0] if first_leads else None
    ranked = {
        value: _rivals(some, leader.qualifier if leader and leader.answer == value else None)
        for value, some in ways.items()
    }

    def apart(one: Any) -> Any:
        if len(rivals := ranked[one.answer]) == 1:
            return one
        own = one.qualifier
        words = next((x for x in rivals[: 2 * _MOST_COMPARED] if agrees(own, x)), own)
        span = {"start": own.start, "end": own.end} if own.words else {}
        return replace(one, answer=words.around(one.answer), **span)

    return [one and apart(one) for one in given]


def _rivals(ways: Counter[Qualifier], leader: Qualifier | None) -> list[Qualifier]:
    """Return the wordings that no fuller one covers, with the most votes first."""
    fullest: list[Qualifier] = []
    for way in sorted(ways, key=lambda way: (-len(way.words.split()), -ways[way], way)):
        if not any(agrees(way, other) for other in fullest[:_MOST_COMPARED]):
            fullest.append(way)
    votes = {
        x: sum(n for way, n in ways.items() if agrees(way, x)) for x in fullest[:_MOST_COMPARED]
    }
    return sorted(fullest, key=lambda x: (not (leader and agrees(leader, x)), -votes.get(x, 0), x))
