"""Searches a context for the sentences that bear on a claim, by TF-IDF."""

import functools
import heapq
import math
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator

from pyuqfast.estimate import Evidence
from pyuqfast.method.claims import FUNCTION_WORDS, Claim, leans, words
from pyuqfast.parsing.segments import sentence_spans

_PIECE = re.compile(r"\S(?:.{0,498}\S(?=\s|\Z)|.{0,499})?", re.S)  # an NLI model reads short texts
_NUMBERED = re.compile(
    r"^\W{0,3}(?:(?:passage|source|document|doc) ?(\d{1,4})\W{1,2}|(?<=\[)(\d{1,4})\]) ?",
    re.I | re.M,
)


def pieces(text: str) -> Iterator[tuple[int, int]]:
    return (piece.span() for piece in _PIECE.finditer(text))


def _terms(text: str) -> set[str]:
    """A word's first letters stand for all its forms."""
    return {
        word if word[0].isdigit() else word.removesuffix("s")[:6]
        for word in words(text)
        if word not in FUNCTION_WORDS
    }


class Index:
    """Its time and memory are linear in the context."""

    def __init__(self, passages: tuple[str, ...]) -> None:
        self.passages, self.sentences = passages, list[Evidence]()
        self._numbers: list[int | None] = []  # by which a reply would cite each sentence
        for i, passage in enumerate(passages):
            labels = [*_NUMBERED.finditer(passage)]
            sections = [
                (0, i + 1 if passages[1:] else None),
                *((x.end(), int(x[1] or x[2])) for x in labels),
            ]
            for (start, number), end in zip(
                sections, [*(x.start() for x in labels), len(passage)], strict=True
            ):
                for a, b in sentence_spans(passage[start:end]):
                    for c, d in pieces(passage[start + a : start + b]):
                        first, last = start + a + c, start + a + d
                        self.sentences.append(
                            Evidence(passage=i, start=first, end=last, text=passage[first:last])
                        )
                        self._numbers.append(number)
        self._holders, terms = (
            defaultdict[str, list[int]](list),
            [_terms(x.text) for x in self.sentences],
        )
        for i, some in enumerate(terms):
            for term in some:
                self._holders[term].append(i)
        self._weights = {
            term: math.log(1 + len(terms) / len(x)) ** 2 for term, x in self._holders.items()
        }
        self._lengths = [sum(map(self._weights.__getitem__, some)) ** 0.25 for some in terms]

    def best(self, claim: Claim, count: int, *, among_cited: bool = False) -> list[int]:
        """The places of the sentences that share most with it, best first."""
        scores = Counter[int]()
        for text, share in (claim.statement, 1.0), (claim.topic, 0.3):
            for term in sorted(_terms(text) & self._weights.keys()):
                for i in self._holders[term]:
                    scores[i] += share * self._weights[term] / self._lengths[i]
        places = (
            [i for i, x in enumerate(self._numbers) if x in claim.cited]
            if among_cited
            else range(len(self.sentences))
        )
        return heapq.nsmallest(count, places, lambda i: (-scores[i], i))

    def cites_another(self, claim: Claim, place: int) -> bool:
        """Whether it names passages of this context, and not the one with that sentence."""
        is_a_citation = claim.cited and self._numbers[place] is not None and max(claim.cited) < 1000
        return bool(is_a_citation and self._numbers[place] not in claim.cited)

    def evidence(self, place: int) -> Evidence:
        """With the sentence before it, if it leans on that."""
        found, before = self.sentences[place], self.sentences[max(place - 1, 0)]
        if not (
            leans(found.text)
            and before.passage == found.passage
            and self._numbers[place] == self._numbers[max(place - 1, 0)]
        ):
            return found
        text = self.passages[found.passage][before.start : found.end]
        return Evidence(passage=found.passage, start=before.start, end=found.end, text=text)

    def text_of(self, places: Collection[int]) -> str:
        """In the context's order."""
        every = {
            *places,
            *(i - 1 for i in places if self.evidence(i) is not self.sentences[i] and i),
        }
        return " ".join(self.sentences[i].text for i in sorted(every))


index_of = functools.lru_cache(4)(Index)  # replies to one context come together
