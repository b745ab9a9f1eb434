"""Splits a long reply into sentences, each with its exact place."""

import re
from collections.abc import Iterator

from pyuqfast.parsing.citations import end_of_citations

# A fenced block of code is one unit, and so is a row of a table. Any other line is a block of
# sentences, together with the lines that it wraps into.
_BLOCK = re.compile(
    r"(?P<code>^[ \t]*(?P<fence>```|~~~)(?s:.*?)(?:^[ \t]*(?P=fence)[`~]*|\Z))"
    r"|(?P<row>\|.*\|.*+)"
    r"|\S.*+(?:(?:(?<![.!?:\r])\r?\n[ \t]*(?![a-z][.)] )[a-z].*+){1,30}(?<=[.!?:\r)\"]))?",
    re.M,
)
_MARKER = re.compile(r"(?:[#>*+•-]+ +)*\**(?:(?:Step )?\d{1,3}|[A-Za-z]|[ivx]{1,4})[.)]\** +")
_CLOSING_MARKUP = re.compile(r"(?<=[.!?])[*_`]+ *")
# An inch mark opens no quotation, and the word "no" is short for "number" only before one.
_MISLEADING = re.compile(r'(?<=\d)"(?= [a-z])|(?<=\b[Nn])o(?=\. +\D)|[\r\n]')


def sentence_spans(text: str) -> list[tuple[int, int]]:
    """Return the sentences' spans in order. Only white space lies between them."""
    spans = []
    for block in _BLOCK.finditer(text):
        is_one_unit = block["code"] or block["row"]
        ends = [len(block[0])] if is_one_unit else list(_ends(block[0]))
        for start, end in zip([0, *ends], ends, strict=False):
            piece = block[0][start:end]
            if piece.strip():
                start += block.start() + len(piece) - len(piece.lstrip())
                spans.append((start, start + len(piece.strip())))
    return spans


def _harmless(match: re.Match[str]) -> str:
    return "q" if match[0] == "o" else " "


def _ends(line: str) -> Iterator[int]:
    from sentencex import get_sentence_boundaries

    marker = _MARKER.match(line)
    first = marker.end() if marker else 0
    last = first
    # Its English rules also know the full stops of Chinese, Japanese, Arabic and Hindi.
    for sentence in get_sentence_boundaries("en", _MISLEADING.sub(_harmless, line[first:])):
        end = first + sentence["end_index"]
        if closers := _CLOSING_MARKUP.match(line, end):
            end = closers.end()
        # A source in brackets after a full stop belongs to the sentence before it.
        cited_end = end_of_citations(line, end)
        is_cited = cited_end > end or line[end - 1] == "]"
        end = cited_end
        if end > last and not (is_cited and line[end : end + 2].lstrip()[:1].islower()):  # "et al."
            last = end
            yield end
    yield len(line)
