"""What a policy reads of a short answer."""

import math
from collections.abc import Sequence
from typing import Any

from pyuqfast.calibration import features
from pyuqfast.calibration.confidence import Features, Form, logit
from pyuqfast.calibration.parts import Parts, checked_grades
from pyuqfast.estimate import Estimate
from pyuqfast.measures.catalog import OPTIONAL_MEASURES
from pyuqfast.records.results import Result

_OF_THE_PROBE = "logit_probe", "logit_probe_support", "probe_share"
# These usually hold most of a short answer's signal. The others' weights are then mostly noise, so
# their prior is narrower by one of these factors: that under which the answers are most likely.
_LEADING = "mean", "vote_share"
_RESTRAINTS = 5, 1
_UNBOUNDED = "perplexity", "sequence_logprob"


class AnswerParts(Parts):
    """The estimate itself is its only part."""

    noun = "questions"
    feature_names = ("std", "logit_best_path", *_OF_THE_PROBE, *OPTIONAL_MEASURES)

    def features(self, part: Estimate, name: Any) -> Features:
        found = features.of_mean(part.mean)
        for statistic in "std", "vote_share":
            if (value := getattr(part, statistic)) is not None:
                found[statistic] = value
        if part.paths and part.mean is not None:
            # A stored result has null for -inf.
            logprobs = [path.logprob for path in part.paths if path.logprob is not None]
            found["logit_best_path"] = logit(math.exp(max(logprobs, default=-math.inf)))
        for measure in OPTIONAL_MEASURES:
            if (value := part.measures.get(measure)) is not None:
                is_unbounded = measure in _UNBOUNDED
                found[measure] = math.log1p(min(abs(value), 1e6)) if is_unbounded else value
        found |= _of_the_probe(part)
        return {feature: value for feature, value in found.items() if not math.isnan(value)}

    def forms(self, names: Sequence[str]) -> list[Form]:
        probed = [name for name in names if name in _OF_THE_PROBE]
        leading = [name for name in _LEADING if name in names]
        forms = [
            Form(dict.fromkeys(leading[:1] + probed, 1), level=0),
            Form(dict.fromkeys(leading + probed, 1), level=1),
        ]
        for restraint in _RESTRAINTS:
            narrowing = {name: 1.0 if name in leading + probed else restraint for name in names}
            forms.append(Form(narrowing, level=2))
        return forms

    def grades(self, estimate: Estimate, given: Any) -> dict[Any, bool]:
        return checked_grades({None: given}, [None], "True or False for each estimate")

    def as_results(self, result: Result) -> list[Result]:
        return []


def _of_the_probe(answer: Estimate) -> Features:
    """Add the answer's weight: for each path, and as a share of all the weight."""
    found = features.of_probe(answer.measures)
    paths = answer.paths
    if found and paths and paths[0].probe is not None:
        weight = math.fsum(path.probe or 0 for path in paths if path.answer == answer.answer)
        found["logit_probe_support"] = logit(weight / len(paths))
        found["probe_share"] = weight / (math.fsum(path.probe or 0 for path in paths) or 1)
    return found
