"""The vote on short answers, of which many spellings and wordings mean the same."""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from pyuqfast.engine.requests import Job
from pyuqfast.kinds.answer import equality
from pyuqfast.kinds.answer.extract import Extractor
from pyuqfast.kinds.answer.groups import AnswerGroup
from pyuqfast.measures.similarity import Similarity
from pyuqfast.method.batched_jobs import in_a_thread
from pyuqfast.method.events import Spelling
from pyuqfast.method.paths import Found, Reasoning
from pyuqfast.method.vote import Ballot, spelling_in
from pyuqfast.parsing.qualifiers import kept_apart
from pyuqfast.parsing.reading import TEXTS, after_openers


def with_words_kept(
    paths: Sequence[Reasoning], named: Reasoning | None
) -> tuple[list[Found | None], Reasoning | None]:
    """Give the paths' answers and the named one those words that tell them apart."""
    answers = [named.found if named else None, *(path.found for path in paths)]
    first, *others = kept_apart(answers, first_leads=True)
    return others, named and replace(named, found=first)


def ballot_of(
    group: AnswerGroup,
    similarity: Similarity,
    named: Reasoning | None = None,
    *,
    weighted: bool = False,
) -> Job["AnswerBallot"]:
    answer_type = group.extractor.answer_type
    spellings = filter(None, map(spelling_in, [*group.paths, named]))
    answers = [(spelling.answer, spelling.kind) for spelling in spellings]
    work = partial(representatives, answers, answer_type, similarity, group.question)
    is_slow = len(set(answers)) > 1 and (answer_type == "math" or similarity.is_a_model)
    same = (yield from in_a_thread(work)) if is_slow else work()
    return AnswerBallot(group.paths, group.extractor, named, same, weighted)


class AnswerBallot(Ballot):
    def __init__(
        self,
        paths: Sequence[Reasoning],
        extractor: Extractor,
        named: Reasoning | None = None,
        same: Mapping[str, str] | None = None,
        weighted: bool = False,
    ) -> None:
        super().__init__(paths, named, same, extractor.labels, weighted)
        self._paths = paths
        self._named = spelling_in(named)
        # The text measures compare answers by the similarity themselves, but know no formulas.
        if extractor.answer_type != "math":
            pairs = zip(paths, self.votes, strict=True)
            self.compared = [vote and path.answer for path, vote in pairs]

        guesses = sum(path.is_guess for path in paths)
        if not self._named and guesses > sum(self.counts.values()):  # the likeliest label wins
            self.contenders = list(extractor.labels)
            self.is_tied = False

    def as_written(self, answer: str) -> str:
        """Return the answer's most frequent spelling, without markup."""
        uses = Counter[str]()
        for path in self._paths:
            spelling = self.spelling_of(path)
            if path.found and spelling and spelling.answer == answer:
                uses[_without_markup(spelling, path.text[path.found.end :])] += 1
        if uses:
            return min(uses, key=lambda text: (-uses[text], text))
        return _without_markup(self._named, "") if self._named else answer


def _without_markup(spelling: Spelling, following: str) -> str:
    text = spelling.text
    if "\\u" in text:  # escaped in a JSON string
        return spelling.answer
    if spelling.kind == "formula":
        return re.sub(r"^(?:\*\*|\$+|\\[(\[])+ ?", "", text)
    if spelling.kind in TEXTS:  # whose brackets are its own
        return re.sub(r"^(?:[*_`\"'“‘«「$]|\\[a-z]+\{)+", "", text)
    text = text[after_openers(text) :].replace("\\$", "$")
    return text.removeprefix("$") if following.startswith("$") else text


def representatives(
    answers: Sequence[tuple[str, str]], answer_type: str, similarity: Similarity, question: str = ""
) -> dict[str, str]:
    """Map each answer that means the same as others to the most frequent, then shortest, of them.

    `answers` are pairs of a normal form and its kind.
    """
    texts = [answer for answer, kind in answers if kind in TEXTS]
    if similarity.name == "exact":
        same = _merged(texts, _classes_but_for_the_article)
    else:
        same = _merged(texts, lambda distinct: similarity.compare(distinct, question).classes)
    if answer_type != "math":
        return same

    # A number that has kept its words is no formula, since math-verify would drop them again.
    formulas = [
        answer
        for answer, kind in answers
        if kind == "formula" or (kind == "number" and " " not in answer)
    ]
    return _merged(formulas, equality.classes) | same


def _merged(answers: list[str], classes: Callable[[list[str]], list[int]]) -> dict[str, str]:
    """`classes` gives for each of some distinct answers the first that means the same."""
    counts = Counter(answers)
    ranked = sorted(counts, key=lambda answer: (-counts[answer], len(answer), answer))
    return {answer: ranked[first] for answer, first in zip(ranked, classes(ranked), strict=True)}


def _classes_but_for_the_article(texts: list[str]) -> list[int]:
    firsts: dict[str, int] = {}
    return [firsts.setdefault(text.removeprefix("the "), i) for i, text in enumerate(texts)]
