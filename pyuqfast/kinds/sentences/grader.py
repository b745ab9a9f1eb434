"""Grades the sentences of a stored reply. A sentence's gold is whether its context supports it."""

from dataclasses import replace
from typing import Any

from pyuqfast.errors import InputError
from pyuqfast.estimate import Estimate, parts_of
from pyuqfast.kinds.sentences.grading import grade_sentences
from pyuqfast.parsing.yes_or_no import yes_or_no
from pyuqfast.records.results import Result
from pyuqfast.records.rows import decoded
from pyuqfast.records.sheets.grader import GoldRow, Grader, PartCells, numbers_of

_IS_SUPPORTED = {"supported": True, "no_claim": True, "unsupported": False, "contradicted": False}


class SentenceGrader(Grader):
    def cells(self, result: Result) -> list[PartCells]:
        golds = self.golds(result)
        cells = []
        for number, sentence in _judged(result.estimate).items():
            gold = golds.get(number)
            agrees = None if gold is None else gold == _IS_SUPPORTED.get(str(sentence.verdict))
            numbers = numbers_of(sentence, "verdict", "support")
            cells.append(PartCells(_name(number), sentence.text, gold, agrees, numbers))
        return cells

    def golds(self, result: Result) -> dict[Any, Any]:
        return dict(enumerate(result.grades or ()))

    def truth_in(self, row: GoldRow, result: Result) -> Any:
        """Return the spans that are not supported."""
        sentences = {_name(number): x for number, x in _judged(result.estimate).items()}
        cells = row.of_parts(sentences)
        if not cells:
            return decoded(row.get("unsupported"))
        if unknown := sorted(cells.keys() - sentences.keys()):
            raise InputError(f"It has gold for `{unknown[0]:.80}`, and the reply has no such part.")

        spans = []
        for name, sentence in sentences.items():
            cell = cells.get(name)
            is_supported = _IS_SUPPORTED.get(str(cell).strip().casefold(), yes_or_no(cell))
            if is_supported is None:
                raise InputError(f"`gold_{name}` must be yes if the sentence is supported, or no.")
            if not is_supported:
                spans.append((sentence.start, sentence.end))
        return spans

    def truth_of(self, other: Estimate, result: Result) -> Any:
        reply = result.estimate.reply or ""
        if other.status != "ok":
            return [(0, len(reply))]
        if other.reply != reply or not other.sentences:
            raise InputError("It does not check the sentences of the same reply.")
        doubted = (x for x in other.sentences if not _IS_SUPPORTED.get(str(x.verdict), True))
        return [(sentence.start, sentence.end) for sentence in doubted]

    def graded(self, result: Result, truth: Any) -> Result:
        grades = grade_sentences(result.estimate, truth)
        is_right = result.estimate.status == "ok" and all(grades)
        return replace(result, gold=None, grades=grades, correct=is_right)


def _judged(estimate: Estimate) -> dict[int, Any]:
    return parts_of(estimate) if estimate.sentences else {}


def _name(number: int) -> str:
    return f"sentence_{number + 1}"
