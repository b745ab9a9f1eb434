"""What a policy and `eval` read of a sentence."""

import math
from collections.abc import Sequence
from typing import Any

from pyuqfast.calibration import features
from pyuqfast.calibration.confidence import Features
from pyuqfast.calibration.parts import Parts, checked_grades
from pyuqfast.estimate import Estimate, Sentence, parts_of
from pyuqfast.kinds.sentences import support

_OF_THE_MODEL = (
    "logprob",
    "logprob_without_context",
    "lowest_logprob",
    "lowest_gain",
    "tokens",
    "gain",
)
_MEASURES = (*_OF_THE_MODEL, "entailment", "contradiction")


class SentenceParts(Parts):
    noun = "sentences"
    baseline = "support"
    grouped_by = None
    feature_names = ("support", *_MEASURES)
    measures = ("support", "logprob")

    def can_be_wrong(self, part: Sentence) -> bool:
        return part.verdict != "no_claim"

    def features(self, part: Sentence, name: Any) -> Features:
        found = {"support": math.asinh(part.support or 0)}
        found |= features.squashed(part.measures, _MEASURES)
        found |= features.of_probe(part.measures)
        if part.measures.get("mismatch"):  # whatever the models made of it
            found |= features.squashed({"entailment": support.MISMATCHED, "gain": 0.0}, list(found))
        return found

    def grades(self, estimate: Estimate, given: Any) -> dict[Any, bool]:
        judged = parts_of(estimate)
        is_whole = isinstance(given, Sequence) and len(given) == len(estimate.sentences)
        grades = {number: given[number] for number in judged} if is_whole else {}
        wanted = "a list for such an estimate, of True or False for each sentence"
        return checked_grades(grades, judged, wanted)

    def compared_measures(self, part: Sentence) -> dict[str, float]:
        others = {name: x for name, x in part.measures.items() if name in ("probe", "logprob")}
        return {"support": part.support or 0.0} | others
