"""The vote on a prompt's paths, which may come from several models."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from pyuqfast.engine.requests import Job
from pyuqfast.kinds.answer.extract import Extractor, Found
from pyuqfast.kinds.answer.voting import representatives, tally, weighed
from pyuqfast.measures.similarity import Similarity
from pyuqfast.method.batched_jobs import in_a_thread
from pyuqfast.method.events import Spelling
from pyuqfast.method.read import Reasoning
from pyuqfast.parsing.qualifiers import kept_apart
from pyuqfast.parsing.reading import TEXTS, after_openers

# A candidate costs a few tokens under every path, so their number is bounded.
LEADING_CANDIDATES = 4
MOST_TIED_CANDIDATES = 16
ABSENT = "absent"  # the kind of a field that a path leaves out. It has no spelling.


def _unwrapped(spelling: Spelling, following: str) -> str:
    text = spelling.text
    if "\\u" in text:  # escaped in a JSON string
        return spelling.answer
    if spelling.kind == "formula":
        return re.sub(r"^(?:\*\*|\$+|\\[(\[])+ ?", "", text)
    if spelling.kind in TEXTS:  # whose brackets are its own
        return re.sub(r"^(?:[*_`\"'“‘«「$]|\\[a-z]+\{)+", "", text)
    text = text[after_openers(text) :].replace("\\$", "$")
    return text.removeprefix("$") if following.startswith("$") else text


def _spelling(path: Reasoning | None) -> Spelling | None:
    return (
        Spelling(path.spelling, path.found.answer, path.found.kind) if path and path.found else None
    )


def with_words_kept(
    paths: Sequence[Reasoning], given: Reasoning | None
) -> tuple[list[Found | None], Reasoning | None]:
    """The paths' answers and the given one, with the words that tell them apart."""
    answers = [given.found if given else None, *(path.found for path in paths)]
    first, *others = kept_apart(answers, first_leads=True)
    return others, given and replace(given, found=first)


def ballot_of(
    paths: Sequence[Reasoning],
    question: str,
    extractor: Extractor,
    similarity: Similarity,
    given: Reasoning | None = None,
    *,
    weighted: bool = False,
) -> Job["Ballot"]:
    answers = [one[1:] for one in map(_spelling, [*paths, given]) if one]
    work = partial(representatives, answers, extractor.answer_type, similarity, question)
    is_slow = len(set(answers)) > 1 and (extractor.answer_type == "math" or similarity.is_a_model)
    same = (yield from in_a_thread(work)) if is_slow else work()
    return Ballot(paths, extractor, same, given, weighted)


class Ballot:
    """A `given` answer takes the place of the winner. If `weighted`, a vote counts by its probe.

    `same` maps an answer to the one that represents it.
    """

    def __init__(
        self,
        paths: Sequence[Reasoning],
        extractor: Extractor,
        same: dict[str, str],
        given: Reasoning | None,
        weighted: bool = False,
    ) -> None:
        used, named = [*filter(None, map(_spelling, [*paths, given]))], _spelling(given)
        if named:  # it represents all that mean the same
            leader = same.get(named.answer)
            same = {a: named.answer if first == leader else first for a, first in same.items()}
        self._same = same
        self._named, self._written = named, Counter[tuple[str, str]]()
        for path in paths:
            if path.found and (own := self.spelling_of(path)):
                self._written[own.answer, _unwrapped(own, path.text[path.found.end :])] += 1
        used += [spelling._replace(text=spelling.answer) for spelling in used]
        uses = Counter(s._replace(answer=same.get(s.answer, s.answer)) for s in used)
        self.labels = [Spelling(label, label, "label") for label in extractor.labels]
        ranked = sorted(uses, key=lambda spelling: (-uses[spelling], spelling))
        self.spellings = [s for s in dict.fromkeys(self.labels + ranked) if s.kind != ABSENT]
        self.answers = [path.answer and same.get(path.answer, path.answer) for path in paths]
        self.votes = [None if p.is_guess else x for p, x in zip(paths, self.answers, strict=True)]
        # The text measures compare answers by the similarity themselves, and know no formulas.
        is_math = extractor.answer_type == "math"
        self.compared = [
            x and (x if is_math else p.answer) for p, x in zip(paths, self.votes, strict=True)
        ]

        counts = self.counts = tally(self.votes).counts
        weights = [path.probe for path in paths] if weighted else [1.0] * len(paths)
        totals = weighed(self.votes, weights)
        most = max(totals.values(), default=0)
        # Those that may become the answer, and those that are scored under every path.
        self.contenders = [named.answer] if named else [a for a in counts if totals[a] == most]
        self.is_tied = len(self.contenders) > 1
        guesses = sum(path.is_guess for path in paths)
        if not named and guesses > sum(counts.values()):  # then the likeliest label wins
            self.contenders, self.is_tied = [*extractor.labels], False
        self.candidates = list(
            extractor.labels or dict.fromkeys(self.contenders + list(counts)[:LEADING_CANDIDATES])
        )

    def also_score(self, spellings: Sequence[Spelling]) -> None:
        self.spellings = [*dict.fromkeys([*self.spellings, *spellings])]
        self.candidates = [*dict.fromkeys([*self.candidates, *(x.answer for x in spellings)])]

    def spelling_of(self, path: Reasoning) -> Spelling | None:
        if (found := path.found) is None:
            return None
        return Spelling(path.spelling, self._same.get(found.answer, found.answer), found.kind)

    def as_written(self, answer: str) -> str:
        """Its most frequent spelling, without markup."""
        own = {text: count for (one, text), count in self._written.items() if one == answer}
        unused = _unwrapped(self._named, "") if self._named else answer
        return min(own, key=lambda text: (-own[text], text), default=unused)

    def shortlist(self, support: Mapping[str, float]) -> None:
        """Of too many tied answers, keep those with the most support."""
        ranked = sorted(self.contenders, key=lambda answer: (-support[answer], answer))
        self.contenders = self.candidates = ranked[:LEADING_CANDIDATES]
