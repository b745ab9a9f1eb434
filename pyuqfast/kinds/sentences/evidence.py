"""Searches a context for the sentences that bear on a claim, by TF-IDF."""

import functools
import heapq
import math
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from pyuqfast.estimate import Evidence
from pyuqfast.kinds.sentences import english
from pyuqfast.kinds.sentences.amounts import Amount, in_digits_or_words
from pyuqfast.kinds.sentences.segments import sentence_spans
from pyuqfast.kinds.sentences.table_rows import first_cell, row_statements

_PIECE = re.compile(r"\S(?:.{0,498}\S(?=\s|\Z)|.{0,499})?", re.S)  # an NLI model reads short texts
_NUMBERED = re.compile(
    r"^\W{0,3}(?:(?:passage|source|document|doc) ?(\d{1,4})\W{1,2}|(?<=\[)(\d{1,4})\]) ?",
    re.I | re.M,
)
_POINTS_BACK = re.compile(r"\W*(?:That|This|No|Not|False|Wrong)\b(?:\W+\w+){0,5}\W*")
_TOPIC_SHARE = 0.3


def pieces(text: str) -> Iterator[tuple[int, int]]:
    return (piece.span() for piece in _PIECE.finditer(text))


def terms(text: str) -> set[str]:
    """A word's first letters stand for all its forms."""
    return {
        word if word[0].isdigit() else word.removesuffix("s")[:6]
        for word in english.words(text)
        if word not in english.FUNCTION_WORDS
    }


class _Sentence(NamedTuple):
    evidence: Evidence
    number: int | None  # of its passage, by which a reply would cite it
    text: str  # as it is read. A row of a table has its header's words.
    is_a_row: bool


def _sentences(passages: Sequence[str]) -> Iterator[_Sentence]:
    for i, passage in enumerate(passages):
        labels = list(_NUMBERED.finditer(passage))
        starts = [0, *(label.end() for label in labels)]
        ends = [*(label.start() for label in labels), len(passage)]
        own_number = None if labels and len(passages) == 1 else i + 1
        numbers = [own_number, *(int(label[1] or label[2]) for label in labels)]
        for start, end, number in zip(starts, ends, numbers, strict=True):
            section = passage[start:end]
            rows = row_statements(section)
            for a, b in sentence_spans(section):
                spans = [(a, b)] if a in rows else [(a + c, a + d) for c, d in pieces(section[a:b])]
                for first, last in spans:
                    text = section[first:last]
                    found = Evidence(passage=i, start=start + first, end=start + last, text=text)
                    yield _Sentence(found, number, rows.get(a, text), a in rows)


class Index:
    """Searches a context's sentences, in linear time and memory. A place is a sentence's number."""

    def __init__(self, passages: tuple[str, ...]) -> None:
        self._passages = passages
        self._sentences = list(_sentences(passages))
        self._numbers = {sentence.number for sentence in self._sentences}
        self._said = "\n".join(sentence.evidence.text for sentence in self._sentences)

        own_terms = [terms(sentence.text) for sentence in self._sentences]
        self._holders = defaultdict[str, list[int]](list)
        for place, some in enumerate(own_terms):
            for term in some:
                self._holders[term].append(place)
        self._weights = {
            term: math.log(1 + len(own_terms) / len(places)) ** 2
            for term, places in self._holders.items()
        }
        self._lengths = [sum(self._weights[term] for term in some) ** 0.25 for some in own_terms]

    def __len__(self) -> int:
        return len(self._sentences)

    def best(
        self, statement: str, count: int, *, topic: str = "", among: Collection[int] = ()
    ) -> list[int]:
        """Find the places that share most with a statement, best first.

        `among` are the numbers of the passages to search, if not all.
        """
        scores = Counter[int]()
        for text, share in (statement, 1.0), (topic, _TOPIC_SHARE):
            for term in sorted(terms(text) & self._weights.keys()):
                for place in self._holders[term]:
                    scores[place] += share * self._weights[term] / self._lengths[place]
        places = [i for i, x in enumerate(self._sentences) if not among or x.number in among]
        return heapq.nsmallest(count, places, lambda place: (-scores[place], place))

    def has_passages(self, numbers: Collection[int]) -> bool:
        return bool(numbers) and self._numbers.issuperset(numbers)

    def says(self, text: str) -> bool:
        """Whether a sentence holds this text. The label of a passage is no sentence."""
        return text in self._said

    def mentions(self, name: str) -> bool:
        name = name.strip().casefold()
        return bool(name) and any(name in passage.casefold() for passage in self._passages)

    def number_of(self, place: int) -> int | None:
        return self._sentences[place].number

    def is_a_row(self, place: int) -> bool:
        return self._sentences[place].is_a_row

    def key_of_row(self, place: int) -> set[str]:
        """Return the terms of the row's first cell, which says what the row is about."""
        name = first_cell(self._sentences[place].evidence.text)
        return terms(name) or {name}

    @functools.cached_property
    def amounts(self) -> list[Amount]:
        found = (in_digits_or_words(sentence.text) for sentence in self._sentences)
        return list({amount: None for some in found for amount in some})

    def _with_neighbours(self, place: int) -> range:
        """A pronoun needs the sentence before it, and a question needs its answer."""

        def goes_with(other: int) -> bool:
            if not 0 <= other < len(self._sentences):
                return False
            one = self._sentences[place]
            two = self._sentences[other]
            return (one.evidence.passage, one.number) == (two.evidence.passage, two.number)

        text = self._sentences[place].text
        has_earlier = goes_with(place - 1) and english.OPENING_PRONOUN.match(text)
        has_later = goes_with(place + 1) and (
            text.endswith("?") or _POINTS_BACK.fullmatch(self._sentences[place + 1].text)
        )
        return range(place - bool(has_earlier), place + 1 + bool(has_later))

    def evidence(self, place: int) -> Evidence:
        places = self._with_neighbours(place)
        first, last = (self._sentences[i].evidence for i in (places[0], places[-1]))
        text = self._passages[first.passage][first.start : last.end]
        return Evidence(passage=first.passage, start=first.start, end=last.end, text=text)

    def text_of(self, places: Collection[int]) -> str:
        """Join these sentences and the neighbours that they need, in the context's order."""
        every = {other for place in places for other in self._with_neighbours(place)}
        return " ".join(self._sentences[place].text for place in sorted(every))


index_of = functools.lru_cache(4)(Index)  # replies to one context come together
