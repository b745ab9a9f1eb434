"""Numbers in a sentence, each with its sign and its unit. An NLI model often overlooks those."""

import re
from collections.abc import Iterable
from fractions import Fraction
from typing import NamedTuple

from pyuqfast.parsing import qualifiers
from pyuqfast.parsing.numbers import read_number
from pyuqfast.parsing.quantities import numbers_in

_CURRENCY = r"[$€£¥₹]|USD|EUR|GBP"
_AMOUNT = re.compile(
    rf"""(?:(?P<bound>[<>≤≥])=?\ ?)?
    (?P<minus>(?<![\w%°)\]/-])(?<!\d\ )(?:[-−–]|minus\ |negative\ ))?
    (?:(?P<currency>{_CURRENCY})\ ?(?P<inner_minus>[-−])?)?
    (?<![^\W\d]_)(?<![^\W\d])(?<![\d_])(?<!\d[.,])
    (?P<digits>\d{{1,30}}(?:,\d{{3}}(?!\d)){{0,9}}(?:\.\d{{1,30}})?|(?<![\w.)])\.\d{{1,30}})""",
    re.X,
)
_SYMBOL = re.compile(r"(?:[kKMGTPmµμn]?(?:i?B|Wh?|Hz|V|Ah|Pa|bps)|[kMG]b|mcg|[µμn][gml]|£)(?!\w)")
_BOUNDS = {"≤": "<", "≥": ">"}
_SAME_UNITS = {"£": "pounds", "GBP": "pounds", "µg": "mcg", "μg": "mcg"}


class Amount(NamedTuple):
    sizes: frozenset[Fraction]  # its digits alone, and with what follows them, as in "2 million"
    is_negative: bool = False
    bound: str = ""  # "<" or ">"
    unit: str = ""

    def has_size_of(self, other: "Amount") -> bool:
        return not self.sizes.isdisjoint(other.sizes)

    def agrees_with(self, other: "Amount") -> bool:
        """A bound or a unit that one of them lacks may stand elsewhere in its sentence."""
        is_scaled_alike = max(self.sizes) == max(other.sizes) or 1 in (
            len(self.sizes),
            len(other.sizes),
        )
        return (
            self.has_size_of(other)
            and is_scaled_alike
            and self.is_negative == other.is_negative
            and len({self.bound, other.bound} - {""}) < 2
            and len({self.unit, other.unit} - {"", "degrees"}) < 2
        )


def in_digits(text: str) -> list[Amount]:
    amounts = []
    for match in _AMOUNT.finditer(text):
        sizes = {Fraction(match["digits"].replace(",", ""))}
        end = match.end()
        if number := read_number(text[match.start("digits") : end + 40]):
            sizes.add(number.value)
            end = max(end, match.start("digits") + number.end)
        is_negative = bool(match["minus"] or match["inner_minus"])
        bound = _BOUNDS.get(match["bound"], match["bound"] or "")
        unit = _unit_at(match["currency"] or text[end : end + 32].lstrip(" -"))
        amounts.append(Amount(frozenset(sizes), is_negative, bound, unit))
    return amounts


def in_digits_or_words(text: str) -> list[Amount]:
    in_words = (number for _, number in numbers_in(text) if number.in_words)
    return in_digits(text) + [Amount(frozenset([abs(number.value)])) for number in in_words]


def _unit_at(text: str) -> str:
    if symbol := _SYMBOL.match(text):
        return _SAME_UNITS.get(symbol[0], symbol[0])
    if unit := qualifiers.UNIT.match(text.replace("$", "USD")):
        return qualifiers.words_of(unit[0])
    return _SAME_UNITS.get(text, "")


def lacking(claimed: Iterable[Amount], known: Iterable[Amount]) -> list[Amount]:
    """Return the claimed amounts that agree with none of the known ones."""
    known = list(known)
    return [amount for amount in claimed if not any(map(amount.agrees_with, known))]
