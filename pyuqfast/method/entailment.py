"""Has an NLI model, the checker, read each claim against its best evidence."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from pyuqfast.errors import InputError
from pyuqfast.estimate import Evidence
from pyuqfast.method.claims import FUNCTION_WORDS, Claim, words
from pyuqfast.method.evidence import Index, pieces

_SENTENCES = 3  # of the context, that a claim is read against if the best one does not entail it
_SURE = math.log(0.9)
_LEAST_ENGLISH = 0.15  # the share of function words in English prose is about 0.4


class Checker(Protocol):
    name: str
    knows_only_english: bool

    def read(self, pairs: Sequence[tuple[str, str]]) -> list[tuple[float, float]]:
        """Each premise and hypothesis gets log-probabilities of entailment and contradiction."""


class Finding(NamedTuple):
    entailment: float
    contradiction: float
    evidence: Evidence
    is_miscited: bool = False  # only a passage that it does not cite entails it


def findings(checker: Checker, index: Index, claims: Sequence[Claim]) -> list[Finding]:
    found = _read(checker, index, claims, among_cited=False)
    places = [index.best(claim, 1)[0] for claim in claims]
    doubted = [
        i
        for i, x in enumerate(claims)
        if found[i].entailment > math.log(0.5) and index.cites_another(x, places[i])
    ]
    cited = [i for i in doubted if index.best(claims[i], 1, among_cited=True)]
    for i in doubted:  # unless the passage that it cites has the fact too, as follows
        found[i] = found[i]._replace(is_miscited=True)
    for i, again in zip(
        cited, _read(checker, index, [claims[i] for i in cited], among_cited=True), strict=True
    ):
        found[i] = again if again.entailment > math.log(0.5) else found[i]
    return found


def _read(
    checker: Checker, index: Index, claims: Sequence[Claim], *, among_cited: bool
) -> list[Finding]:
    """A statement that is too long for the checker is as good as its weakest piece."""
    owners = [
        (i, x._replace(statement=x.statement[a:b]))
        for i, x in enumerate(claims)
        for a, b in pieces(x.statement)
    ]
    parts = [claim for _, claim in owners]
    best = [index.best(claim, _SENTENCES, among_cited=among_cited) for claim in parts]
    is_copy = [
        words(x.statement) == words(index.sentences[some[0]].text)
        for x, some in zip(parts, best, strict=True)
    ]
    values = [(0.0, -10.0) if copy else (-math.inf, -math.inf) for copy in is_copy]
    for count in 1, _SENTENCES:
        due = [i for i, (x, _) in enumerate(values) if x < _SURE and len(best[i]) >= min(count, 2)]
        pairs = [(index.text_of(best[i][:count]), parts[i].statement) for i in due]
        for i, value in zip(due, checker.read(pairs), strict=True):
            values[i] = max(values[i], value)
    found: dict[int, Finding] = {}
    for (i, claim), some, value in zip(owners, best, values, strict=True):
        one = Finding(*(value[::-1] if claim.is_denied else value), index.evidence(some[0]))
        found[i] = min(found.get(i, one), one, key=lambda finding: finding.entailment)
    return [*found.values()]


@functools.cache
def _languages() -> Any:
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    return LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)


def check_language(checker: Checker, what: str, text: str) -> None:
    """Names, lists and code are no language, so a text must also lack English's small words."""
    every = [word for word in words(text[:4000]) if word.isalpha()]
    letters = "".join(every)
    is_short = len(every) < 6 and 2 * sum(ord(x) > 0x2FF for x in letters) <= len(letters)
    if is_short or not checker.knows_only_english:
        return
    if sum(word in FUNCTION_WORDS and len(word) > 1 for word in every) < _LEAST_ENGLISH * len(
        every
    ):
        language, probability = _languages().classify(text[:4000])
        if language not in ("en", "la") and probability > 0.999:
            raise InputError(
                f"The {what} seems to be in the language {language!r}, and the checker "
                f"{checker.name} knows only English. "
                "Give a multilingual `checker`, or none.",
                what,
            )
