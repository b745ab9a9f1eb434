"""Finds the brackets with which a text points to its sources."""

import re
from collections.abc import Iterator

_NUMBERS = r"\d{1,4}(?:(?:[,;&–-]\ ?|,?\ and\ |\ &\ )\d{1,4}){0,30}"
_CITATION = re.compile(
    rf"""\ ?(?:
        \[(?P<named>\^|[a-z]+[.:]?\ ?)?(?P<numbers>{_NUMBERS})\](?:\(\S*\))?  # [1, 2] or [doc 1]
      | \((?:from\ |see\ )?(?:passage|source|doc)\w*:?\ (?P<listed>{_NUMBERS})\)  # (passage 2)
      | \[(?:source|doc)\w*:?\ ?(?P<title>[^\]\n]{{1,200}})\]  # [Source: The manual]
      | \[(?P<text>[^\]\n]{{0,200}})\]\((?P<address>\S*)\)  # a link in Markdown
      | (?P<unread>\([^()\n]{{0,30}}\d[^()\n]{{0,30}}\)|\[[^\[\]\n]{{1,200}}\])  # (Li 2020)
    )""",
    re.I | re.X,
)
_AFTER_CITATION = re.compile(r"\.? *")
_RANGE = re.compile(r"(\d+)(?:[–-] ?(\d+))?")
_LARGEST_FOOTNOTE = 999


def citations_in(text: str) -> Iterator[re.Match[str]]:
    """Yield each citation that gives a passage's number, a title or an address."""
    position = 0
    while citation := _CITATION.search(text, position):
        if citation["unread"]:  # It may hold a citation that we can read.
            position = citation.start("unread") + 1
        else:
            position = citation.end()
            yield citation


def cited_numbers(citation: re.Match[str]) -> list[int]:
    """Return the numbers that a citation lists, with its ranges written out."""
    numbers: list[int] = []
    for first, last in _RANGE.findall(citation["numbers"] or citation["listed"] or ""):
        numbers += range(int(first), int(last or first) + 1)
    return numbers


def end_of_citations(text: str, start: int) -> int:
    """Return where the citations that follow one another from `start` end."""
    while citation := _CITATION.match(text, start):
        after = _AFTER_CITATION.match(text, citation.end())
        start = (after or citation).end()
    return start


def is_footnote(text: str, start: int, end: int) -> bool:
    """Whether ``text[start:end]`` is only small numbers in square brackets, such as ``[1, 2]``."""
    citation = _CITATION.fullmatch(text, start, end)
    if not (citation and citation["numbers"]):
        return False
    return max(cited_numbers(citation), default=0) <= _LARGEST_FOOTNOTE
