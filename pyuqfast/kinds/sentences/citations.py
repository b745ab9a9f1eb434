"""Tells a sentence's citations from brackets that are part of what it says."""

import re

from pyuqfast.kinds.sentences.evidence import Index
from pyuqfast.parsing.citations import citations_in, cited_numbers

_LAST_WORD = re.compile(r"\w+\Z")


def without_citations(sentence: str, index: Index) -> tuple[str, tuple[int, ...]]:
    """Return the sentence without its citations, and the numbers of the passages that they name."""
    pieces = []
    cited: list[int] = []
    position = 0
    for citation in citations_in(sentence):
        pieces.append(sentence[position : citation.start()])
        position = citation.end()
        if _names_a_source(citation, index):
            cited += cited_numbers(citation)
        elif citation["address"] is not None:  # A link's text is part of the claim.
            pieces.append(f" {citation['text']}")
        else:
            pieces.append(citation[0])
    pieces.append(sentence[position:])
    return "".join(pieces), tuple(cited)


def _names_a_source(citation: re.Match[str], index: Index) -> bool:
    if citation["address"] is not None:
        is_known = index.mentions(citation["address"]) or index.mentions(citation["text"])
        is_at_the_end = not any(map(str.isalnum, citation.string[citation.end() :]))
        return is_known and is_at_the_end
    if citation["title"] is not None:
        return index.mentions(citation["title"])
    is_bare = citation["numbers"] and not citation["named"]
    if is_bare and _is_content(citation, index):
        return False
    return index.has_passages(cited_numbers(citation))


def _is_content(bracket: re.Match[str], index: Index) -> bool:
    """Whether the context has this bracket too, or another after the same word: ``items[0]``."""
    word = _LAST_WORD.search(bracket.string[max(bracket.start() - 40, 0) : bracket.start()])
    opening = bracket[0][: bracket[0].index("[") + 1]
    return index.says(bracket[0].strip()) or bool(word and index.says(word[0] + opening))
