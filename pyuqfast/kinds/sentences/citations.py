"""Tells a sentence's citations from brackets that are part of what it says."""

import re

from pyuqfast.kinds.sentences.evidence import Index

_NUMBERS = r"\d{1,4}(?:(?:[,;&–-]\ ?|,?\ and\ |\ &\ )\d{1,4}){0,30}"
_CANDIDATE = re.compile(
    rf"""\ ?(?: \[(?P<named>\^|[a-z]+[.:]?\ ?)?(?P<numbers>{_NUMBERS})\](?:\(\S*\))?
      | \((?:from\ |see\ )?(?:passage|source|doc)\w*:?\ (?P<listed>{_NUMBERS})\)
      | \[(?:source|doc)\w*:?\ ?(?P<title>[^\]\n]{{1,200}})\]
      | \[(?P<text>[^\]\n]{{0,200}})\]\((?P<address>\S*)\) )""",
    re.I | re.X,
)
_RANGE = re.compile(r"(\d+)(?:[–-] ?(\d+))?")
_LAST_WORD = re.compile(r"\w+\Z")


def without_citations(sentence: str, index: Index) -> tuple[str, tuple[int, ...]]:
    """Return the sentence without its citations, and the numbers of the passages that they name."""
    cited: list[int] = []

    def removed(match: re.Match[str]) -> str:
        if match["address"] is not None:
            is_a_source = index.mentions(match["address"]) or index.mentions(match["text"])
            is_at_the_end = not any(map(str.isalnum, sentence[match.end() :]))
            return "" if is_a_source and is_at_the_end else f" {match['text']}"
        if match["title"] is not None:
            return "" if index.mentions(match["title"]) else match[0]
        numbers = _expanded(match["numbers"] or match["listed"])
        is_bare = match["numbers"] and not match["named"]
        if not index.has_passages(numbers) or (is_bare and _is_content(match, index)):
            return match[0]
        cited.extend(numbers)
        return ""

    return _CANDIDATE.sub(removed, sentence), tuple(cited)


def _expanded(listed: str) -> list[int]:
    ranges = ((int(first), int(last or first)) for first, last in _RANGE.findall(listed))
    return [number for first, last in ranges for number in range(first, last + 1)]


def _is_content(bracket: re.Match[str], index: Index) -> bool:
    """Whether the context has this bracket too, or another after the same word: ``items[0]``."""
    word = _LAST_WORD.search(bracket.string[max(bracket.start() - 40, 0) : bracket.start()])
    opening = bracket[0][: bracket[0].index("[") + 1]
    return index.says(bracket[0].strip()) or bool(word and index.says(word[0] + opening))
