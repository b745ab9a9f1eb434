"""What a policy's regression reads of each kind of part.

All are bounded, so that one extreme value cannot decide a fit.
"""

import functools
import math
from collections.abc import Collection, Sequence
from typing import Any

from pyuqfast import _checks
from pyuqfast.calibration.regression import TERMS, Features, Form, Regression, logit
from pyuqfast.estimate import Decision, Estimate, Field, Sentence
from pyuqfast.kinds.fields.leaves import general_name
from pyuqfast.kinds.sentences import support
from pyuqfast.measures.catalog import OF_SENTENCES, OPTIONAL_MEASURES

_OF_PROBE = "logit_probe", "logit_probe_support", "probe_share"
_OF_RECORDS = "logit_product", "logit_lowest", "log_parts"
_KNOWN: tuple[str, ...] = ("mean", "logit_mean", "std", "vote_share", "logit_best_path", *_OF_PROBE)
_KNOWN += (
    *OPTIONAL_MEASURES,
    "is_null",
    "logit_probability",
    "logit_lead",
    "support",
    *OF_SENTENCES,
    *_OF_RECORDS,
)
# These usually hold most of a short answer's signal. The others' weights are then mostly noise, so
# their prior is narrower by one of these factors: that under which the answers are most likely.
_LEADING, _RESTRAINTS = ("mean", "vote_share"), (5, 1)
INDEPENDENT = Regression({"logit_product": 1.0}, 0.0)  # a record's confidence, with nothing fitted


def checked_name(name: str) -> str:
    if not name.startswith(TERMS):
        _checks.one_of("A feature", name, _KNOWN)
    return name


@functools.singledispatch
def of_part(part: Any, name: Any) -> Features:
    raise TypeError(f"{type(part).__name__} is no part of an estimate.")


@of_part.register
def _(answer: Estimate, name: Any) -> Features:
    paths, found = answer.paths, _of_mean(answer.mean)
    found |= {n: x for n in ("std", "vote_share") if (x := getattr(answer, n)) is not None}
    if paths and answer.mean is not None:  # a stored result has null for -inf
        best = max((path.logprob for path in paths if path.logprob is not None), default=-math.inf)
        found["logit_best_path"] = logit(math.exp(best))
    for measure in (name for name in OPTIONAL_MEASURES if name in answer.measures):
        value, is_unbounded = (
            answer.measures[measure],
            measure in ("perplexity", "sequence_logprob"),
        )
        found[measure] = math.log1p(min(abs(value), 1e6)) if is_unbounded else value
    found |= _of_probe(answer.measures)
    if "logit_probe" in found and paths and paths[0].probe is not None:
        # The answer's weight: for each path, and as a share of all the weight.
        weight = math.fsum(path.probe or 0 for path in paths if path.answer == answer.answer)
        found["logit_probe_support"] = logit(weight / len(paths))
        found["probe_share"] = weight / (math.fsum(path.probe or 0 for path in paths) or 1)
    return {name: value for name, value in found.items() if not math.isnan(value)}


@of_part.register
def _(field: Field, name: Any) -> Features:
    found = _squashed(field.measures, OPTIONAL_MEASURES) | _of_probe(field.measures)
    # Each field is hard in its own way, and so is knowing that it has no value.
    terms = TERMS if field.value is None else TERMS[:1]
    found |= {term + general_name(name): 1.0 for term in terms}
    found |= {"vote_share": field.vote_share or 0.0, "is_null": float(field.value is None)}
    return _of_mean(field.mean) | found  # the first feature is one that rises with trust


@of_part.register
def _(sentence: Sentence, name: Any) -> Features:
    found = _squashed(sentence.measures, OF_SENTENCES) | _of_probe(sentence.measures)
    if sentence.measures.get("mismatch"):  # whatever the models made of it
        found |= _squashed({"entailment": support.MISMATCHED, "gain": 0.0}, found.keys())
    return {"support": math.asinh(sentence.support or 0)} | found


@of_part.register
def _(decision: Decision, name: Any) -> Features:
    first, second, *_ = sorted(decision.probabilities.values(), reverse=True)
    found = {"logit_probability": logit(first), "logit_lead": logit(first / (first + second))}
    return found | {TERMS[0] + decision.question_digest: 1.0}


def of_record(confidences: Sequence[float]) -> Features:
    values = logit(math.prod(confidences)), logit(min(confidences)), math.log(len(confidences))
    return dict(zip(_OF_RECORDS, values, strict=True))


def forms(names: list[str], is_answer: bool) -> list[Form]:
    """The regressions to choose from, given the features that every row has."""
    if not is_answer:
        return [Form(dict.fromkeys(names, 1), 0)]
    probed, leading = [n for n in names if n in _OF_PROBE], [n for n in _LEADING if n in names]
    return [
        Form(dict.fromkeys(leading[:1] + probed, 1), 0),
        Form(dict.fromkeys(leading + probed, 1), 1),
        *(Form({n: 1 if n in leading + probed else r for n in names}, 2) for r in _RESTRAINTS),
    ]


def _of_mean(mean: float | None) -> Features:
    return {} if mean is None else {"mean": mean, "logit_mean": logit(mean)}


def _of_probe(measures: dict[str, float]) -> Features:
    return {"logit_probe": logit(measures["probe"])} if "probe" in measures else {}


def _squashed(measures: dict[str, float], names: Collection[str]) -> Features:
    return {n: math.asinh(max(min(x, 1e6), -1e6)) for n, x in measures.items() if n in names}
