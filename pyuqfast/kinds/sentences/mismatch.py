"""Differences between a sentence and its evidence that a model often overlooks.

Each of these can only lower a sentence's support.
"""

import re
from collections.abc import Sequence

from pyuqfast.kinds.sentences import amounts
from pyuqfast.kinds.sentences.evidence import Index, terms

_PASSAGE_BY_NUMBER = re.compile(
    r"\b(?:passage|source|document|doc)s? \d{1,4}(?:(?:,? and |, ?| & )\d{1,4}\b(?! ?[%a-z]{2}))*",
    re.I,
)
_NEGATED = re.compile(r"(?:\b(?:not|no|never|without)\b|n['’]t\b)(?! only)([^,;.:]*)", re.I)
_NAMED_THING = re.compile(r"\b[Tt]he ([A-Z]\w*) ([a-z]{3,})")  # as in "the Basic plan"


def has_another_amount(statement: str, places: Sequence[int], index: Index) -> bool:
    """Whether it has a number, with its sign and unit, that the evidence at these places lacks."""
    claimed = amounts.in_digits(_PASSAGE_BY_NUMBER.sub("", statement))
    if not claimed:
        return False
    if index.is_a_row(places[0]):
        return bool(amounts.lacking(claimed, _amounts_beside_rows(statement, index)))

    nearby = amounts.in_digits_or_words(index.text_of(places))
    lacking = amounts.lacking(claimed, nearby)
    differs = any(amount.has_size_of(other) for amount in lacking for other in nearby)
    # A summary may draw a number from a sentence that shares few words with it.
    return differs or bool(amounts.lacking(lacking, index.amounts))


def _amounts_beside_rows(statement: str, index: Index) -> list[amounts.Amount]:
    """Collect the context's amounts, but of a table only those in the rows that are named."""
    own = terms(statement)
    rows = [place for place in range(len(index)) if index.is_a_row(place)]
    named = {place for place in rows if index.key_of_row(place) <= own}
    left_out = set(rows) - named if named else set()
    text = index.text_of([place for place in range(len(index)) if place not in left_out])
    return amounts.in_digits_or_words(text)


def affirms_what_is_denied(statement: str, evidence: str) -> bool:
    """Whether the evidence has the words that it states only after a negation."""
    if _NEGATED.search(statement):
        return False
    denied = terms(" ".join(_NEGATED.findall(evidence))) - terms(_NEGATED.sub(" ", evidence))
    own = terms(statement)
    return len(own & denied) >= max(len(own) / 2, 1)


def is_about_another(statement: str, evidence: str) -> bool:
    """Whether the evidence is about "the Basic plan", and the statement about "the Pro plan"."""
    theirs = _NAMED_THING.findall(evidence)
    return any(
        thing == other_thing and name not in evidence and other_name not in statement
        for name, thing in _NAMED_THING.findall(statement)
        for other_name, other_thing in theirs
    )
