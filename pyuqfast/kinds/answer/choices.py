"""Reads a statement as the letter of an option, or as one of the user's labels."""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from decimal import Decimal

from pyuqfast import _checks
from pyuqfast.errors import InputError, InputTypeError
from pyuqfast.parsing.reading import (
    CLOSERS,
    MAX_LENGTH,
    OPENER,
    Reading,
    after_openers,
    first_clause,
    folded,
    whole_words,
)

MAX_LABELS = 256

_LETTER = re.compile(
    rf"(?P<named>(?i:{OPENER}*(?:option|choice|letter)s?:? ))?"
    rf"(?P<spelling>{OPENER}*(?P<letter>[A-Za-z]))(?![A-Za-z\d\u00b2-\u1fff\u2070-\u209f])"
)
# A value and then its letter, as in "42 km (C)".
_LETTER_AT_THE_END = re.compile(r"(?![Nn]ot\b)[^(]*(?P<spelling>\((?P<letter>[A-J]))\)\W*$")
_AFTER_A_CHOICE = re.compile(
    rf"{CLOSERS}(?:\s*$|[.:,!;](?! ?[A-Za-z]\.)(?![A-Za-z\d])|[。、]"
    r"| (?:because|since|as|is|which|or|and|&)(?: |$))|[*_}]*[)\]]|\*\*| ?[/,] ?[A-J]\b| [-–(]"
)
_A_VARIABLE = re.compile(
    r" ?[=+^<>]|_[^\W_]|! ?[-+*/]|(?<=[a-z])!$|(?<=c)\. ?\d{3}"
    r"|(?<=[a-z])(?: [-–] |, ?[a-z]\))| - \d*[A-Za-z]\b(?! \w)"
)
_ANOTHER = re.compile(
    rf"{CLOSERS}(?:,? (?:and|&) |, ?|、)(?:[Oo]ption )?{OPENER}*([A-HJ])\b(?! (?!and|because)[a-z])"
)
_HEDGE = re.compile(
    rf"{CLOSERS}(?:,? (?:or|and)|,| ?/) ?(?:[Oo]ption )?{OPENER}*(?:[A-HJ]\b|[a-j]\)|[b-h]\b)"
    r"|[^.]*? or (?:\(?[A-J]\)|[Oo]ption [A-J]\b)"
)
# What may follow a label: markup, a scale as in "4/5", and then the end or the start of a reason.
_AFTER_A_LABEL = re.compile(
    r"(?: stars?)?(?:(?: ?/ ?| out of )\d+(?: stars)?)?[*_`\"'”’」)\]}$\\]*(?:\s*$|[.!:;,]| [-–—(])"
)
_PLAIN_NUMBER = re.compile(r"[-+]?\d{1,20}(?:\.\d{1,20})?(?![^\W_]|[.,]\d)")
_OUT_OF = re.compile(r"[*_]*(?: stars?| points?)?(?: ?/ ?|,? \(?(?:out )?of )(\d+(?:\.\d+)?)")
_UP_TO = re.compile(r"[*_]*(?: ?[-–—~] ?| to | or )[*_]*\d")
_OPTIONS = re.compile(r"(?<!\w)\(?A[.):].*(?<!\w)\(?B[.):]", re.S)


def lists_options(question: str) -> bool:
    return bool(_OPTIONS.search(question[-2000:]))


def read_choice(statement: str, *, sure: bool, among_options: bool) -> Reading | None:
    """Read one or more letters. `sure` says that the answer's type is known to be a choice."""
    match = _LETTER.match(statement)
    if match and not _is_an_option(match, sure=sure, among_options=among_options):
        match = None
    if match is None and sure:
        match = _LETTER_AT_THE_END.match(first_clause(statement))
    if match is None:
        return None
    letters = {match["letter"].upper()}
    start, end = match.span("spelling")
    while another := _ANOTHER.match(statement, end):
        letters.add(another[1])
        end = another.end()
    if _HEDGE.match(statement, end):
        return Reading(None, "choice", start, end)
    return Reading(", ".join(sorted(letters)), "choice", start, end)


def _is_an_option(match: re.Match[str], *, sure: bool, among_options: bool) -> bool:
    """Whether a statement's first letter names an option, and is no word or variable."""
    statement = match.string
    letter = match["letter"]
    rest = statement[match.end() :]
    is_expected = sure or among_options
    if letter.upper() > "J" and not sure:
        return False
    has_its_value = rest[:3] == " = " and rest[3:].lstrip("$-")[:1].isdigit()  # B = 12
    if letter.isupper() and is_expected and has_its_value:
        return True
    if not match["named"] and _A_VARIABLE.match(statement, match.end()):
        return False
    if not is_expected and rest.startswith(". ") and rest[2:3].islower():  # E. coli
        return False
    if match["named"] or _AFTER_A_CHOICE.match(statement, match.end()):
        return True
    return sure and letter.isupper() and letter not in "AI"  # "A" and "I" are words too.


def _plain(text: str) -> str:
    return folded(text).replace("−", "-").replace("’", "'")


def _key(label: str) -> str:
    return re.sub(r"(?<=.)[ _-]+(?=.)", " ", unicodedata.normalize("NFC", _plain(label).lower()))


def _pattern_of(label: str) -> str:
    """Match the label in any case, and however its accents are stored."""
    spellings = (_plain(label), _plain(label).upper())
    forms = {unicodedata.normalize(form, x) for x in spellings for form in ("NFC", "NFD")}
    words = (re.split(r"(?<=.)[ _-]+(?=.)", form) for form in sorted(forms))
    return "|".join("[ _-]+".join(map(re.escape, some)) for some in words)


class Labels:
    """The user's labels match in any case, with spaces, hyphens or underscores between words."""

    def __init__(self, labels: Iterable[str]) -> None:
        self.names = tuple(_checks.items(labels))
        _checks.whole_number("The number of labels", len(self.names), 2, MAX_LABELS)
        self._by_key: dict[str, str] = {}
        for label in self.names:
            if not isinstance(label, str):
                raise InputTypeError(f"A label must be a string, not {type(label).__name__}.")
            if not 0 < len(label) <= MAX_LENGTH // 2 or label != " ".join(label.split()):
                limit = f"1 to {MAX_LENGTH // 2} characters on one line, with no spare spaces"
                raise InputError(f"The label {label!r:.80} must have {limit}.")
            if (twin := self._by_key.get(_key(label))) is not None:
                raise InputError(
                    f"The labels {twin!r} and {label!r} cannot be told apart in a reply."
                )
            self._by_key[_key(label)] = label
        # The longest come first, so that "Refund status" is not read as "Refund".
        self._longest_first = sorted(self.names, key=len, reverse=True)
        each = "|".join(f"({_pattern_of(label)})" for label in self._longest_first)
        self._pattern = re.compile(whole_words(each), re.I)
        numeric = [label for label in self.names if _PLAIN_NUMBER.fullmatch(_plain(label))]
        self._by_value = {Decimal(_plain(label)): label for label in numeric}

    def read(self, statement: str) -> Reading | None:
        """Read the label that is the whole statement, apart from a reason that follows it."""
        statement = _plain(statement)
        found = self._at(statement, 0) or self._at(statement, after_openers(statement))
        if found is None or statement.startswith("?", found.end):
            return None
        label = found.answer
        rest = first_clause(statement[found.end :])
        if label in self._by_value.values() and self._is_no_rating(rest):
            return Reading(None, "label", 0, found.end)
        other = next((one for one in self.mentions(rest) if one.answer != label), None)
        is_whole = _AFTER_A_LABEL.match(rest)
        joint = rest[: other.start].strip(" ,;/&*") if other else None
        if joint in ("or", "and") or (joint == "" and not (is_whole and "/" in is_whole[0])):
            return Reading(None, "label", 0, found.end)
        return Reading(label, "label", 0, found.end) if is_whole else None

    def _at(self, text: str, start: int) -> Reading | None:
        """Read the label that begins here. A number matches by its value, so 8.0 is 8."""
        if match := self._pattern.match(text, start):
            return Reading(self._label(match), "label", *match.span())
        number = _PLAIN_NUMBER.match(text, start)
        if number and (label := self._by_value.get(Decimal(number[0]))):
            return Reading(label, "label", *number.span())
        return None

    def _is_no_rating(self, rest: str) -> bool:
        """Whether the text after a number makes it a range, or a rating on another scale."""
        if scale := _OUT_OF.match(rest):
            return Decimal(scale[1]) != max(self._by_value)
        return bool(_UP_TO.match(rest))

    def mentions(self, text: str) -> Iterator[Reading]:
        for match in self._pattern.finditer(_plain(text)):
            yield Reading(self._label(match), "label", *match.span())

    def _label(self, match: re.Match[str]) -> str:
        """A pattern that ignores case takes the Turkish dotless i for i, so exact letters win."""
        matched = self._longest_first[(match.lastindex or 1) - 1]
        return self._by_key.get(_key(match[0]), matched)
