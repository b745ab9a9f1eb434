"""Says whether a short answer is right."""

import re
import unicodedata

from pyuqfast.errors import InputError
from pyuqfast.estimate import Estimate
from pyuqfast.kinds.answer import equality
from pyuqfast.kinds.answer.extract import Extractor
from pyuqfast.kinds.answer.statement import as_statement
from pyuqfast.method.paths import Found
from pyuqfast.parsing.qualifiers import agrees
from pyuqfast.parsing.reading import MAX_LENGTH, Reading, without_article


def read_gold(gold: object, extractor: Extractor) -> Reading | Found | None:
    """Read a right answer, which is a value or a worked solution that ends in its answer."""
    gold = str(gold) if isinstance(gold, bool) else gold
    if isinstance(gold, str):
        is_solution = "\n" in gold.strip() or len(gold) > MAX_LENGTH
        # A solution has the usual cues, whatever cue the model is given.
        found = extractor.with_built_in_cues().find(gold, ended=is_solution)
        if found or is_solution:
            numbers = extractor.numbers(gold) if extractor.answer_type == "number" else []
            return found or next(reversed(numbers), None)
    reading = extractor.reader.read(as_statement(gold), alone=True)
    return reading if reading and reading.answer else None


class Gold:
    """One accepted answer or a list of them. Raises ValueError if one is not of the right type."""

    def __init__(self, gold: object, extractor: Extractor) -> None:
        self._extractor = extractor
        self._accepted = []
        golds = gold if isinstance(gold, list) else [gold]
        for one in golds:
            reading = read_gold(one, extractor)
            if reading is None:
                wanted = "a label" if extractor.labels else f"of the type {extractor.answer_type!r}"
                raise InputError(f"The gold answer is not {wanted}.")
            self._accepted.append(reading)

    def accepts(self, estimate: Estimate) -> bool:
        answer = estimate.answer
        return answer is not None and any(
            self._matches(g, answer, estimate) for g in self._accepted
        )

    def _matches(self, gold: Reading | Found, answer: str, estimate: Estimate) -> bool:
        assert gold.answer
        given = self._as_given(estimate) if gold.kind == "number" else None
        if given and given.kind == "number":
            return given.answer == gold.answer and _have_like_words(given, gold)
        if gold.kind == "text":
            return _loosely(gold.answer) == _loosely(answer)
        if self._extractor.answer_type == "math":
            return equality.matches(gold.answer, answer)
        return gold.answer == answer

    def _as_given(self, estimate: Estimate) -> Reading | Found | None:
        """Read the answer as the checked reply or a path wrote it, with any words around it."""
        assert estimate.answer
        texts = [path.text for path in estimate.paths if path.answer == estimate.answer]
        texts = [estimate.reply] if estimate.reply else texts
        found = [one for text in texts if (one := self._extractor.find(text, ended=True))]
        worded = [one for one in found if one.qualifier.words and one.answer in estimate.answer]
        return worded[0] if worded else self._extractor.reader.read(estimate.answer)


def _have_like_words(given: Reading | Found, gold: Reading | Found) -> bool:
    """Whether the words around two numbers agree. "Dave has 2" is graded by its 2."""
    first = given.qualifier
    second = gold.qualifier
    if not (first.is_strict or second.is_strict):
        first = first._replace(before="")
        second = second._replace(before="")
    return agrees(first, second) or agrees(second, first)


def _loosely(text: str) -> str:
    """Drop a leading article, the accents on Latin letters, and the hyphens between words."""
    text = re.sub(r"(?<=[a-z])[\u0300-\u036f]+", "", unicodedata.normalize("NFKD", text))
    text = re.sub(r"(?<=[a-z])[-–](?=[a-z])", " ", text)
    return without_article(text.replace("’", "'"))
