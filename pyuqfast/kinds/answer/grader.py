"""Grades a stored short answer."""

import functools
from dataclasses import replace
from typing import Any

from pyuqfast.errors import InputError
from pyuqfast.estimate import Estimate
from pyuqfast.kinds.answer.extract import Extractor
from pyuqfast.kinds.answer.grading import Gold, read_gold
from pyuqfast.records.results import Result
from pyuqfast.records.rows import is_scalar, strings_in
from pyuqfast.records.sheets.cells import as_text
from pyuqfast.records.sheets.grader import GOLD, GoldRow, Grader, OptionOutcome, PartCells

_NOTHING = "(no answer)"  # the gold of a model that gave none
_extractor = functools.lru_cache(16)(Extractor)


class AnswerGrader(Grader):
    def cells(self, result: Result) -> list[PartCells]:
        estimate = result.estimate
        numbers = {"mean": estimate.mean, "vote_share": estimate.vote_share}
        return [PartCells(None, estimate.answer, result.gold, result.correct, numbers)]

    def golds(self, result: Result) -> dict[Any, Any]:
        """Right answers are alike if they have one normal form."""
        if result.correct:
            return {None: result.estimate.answer}
        if not is_scalar(result.gold):
            return {None: result.gold}
        reading = read_gold(result.gold, _extractor_of(result))
        return {None: reading.answer if reading else result.gold}

    def truth_in(self, row: GoldRow, result: Result) -> Any:
        golds = row.of_parts([])
        if unknown := sorted(golds.keys() - {"answer"}):
            raise InputError(
                f"It has gold for `{unknown[0]:.80}`, and a short answer has no parts."
            )
        return strings_in(golds.get("answer") if row.get(GOLD) is None else row.get(GOLD))

    def truth_of(self, other: Estimate, result: Result) -> Any:
        if other.status != "ok":
            return _NOTHING
        if other.reply is not None:
            raise InputError("It checks a given reply, so it holds no answer of that model's own.")
        if other.answer is None or other.fields:
            raise InputError("It is no short answer, unlike the result.")
        return other.answer

    def graded(self, result: Result, truth: Any) -> Result:
        estimate = result.estimate
        if truth == _NOTHING:
            return replace(result, gold=truth, correct=False, grades=None)
        if not all(map(is_scalar, truth if isinstance(truth, list) and truth else [truth])):
            raise InputError("`gold` must be text, a number, or a list of those.")
        is_right = Gold(truth, _extractor_of(result)).accepts(estimate) and estimate.status == "ok"
        return replace(result, gold=truth, correct=is_right, grades=None)

    def outcomes(self, result: Result) -> dict[str, OptionOutcome]:
        if "labels" not in (result.grading or {}):
            return {}
        labels = tuple(_extractor_of(result).labels)
        places = {as_text(label).casefold(): i for i, label in enumerate(labels)}
        chosen = places.get(as_text(result.estimate.answer).casefold(), -1)
        right = self.golds(result)[None]
        gold = None if result.gold is None else places.get(as_text(right).casefold(), -1)
        return {"answer": OptionOutcome(labels, chosen, gold)}


def _extractor_of(result: Result) -> Extractor:
    """A result of an earlier release shows its labels only among its candidates."""
    settings = result.estimate.settings
    labels = (result.grading or {}).get("labels")
    if labels is None and settings.get("labels"):
        labels = list(result.estimate.candidates)
    labels = tuple(labels) if labels else None
    return _extractor(settings.get("answer_type") or "auto", settings.get("cue"), labels)
