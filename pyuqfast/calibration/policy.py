"""The policy: how it is applied and stored."""

# ruff: noqa: SLF001 (the functions here read their own class)

import json
import math
import os
import warnings
from collections.abc import Collection, Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, Field, TypeAdapter, ValidationError

from pyuqfast import _checks, _files
from pyuqfast.calibration import features, input_sample
from pyuqfast.calibration.regression import Regression
from pyuqfast.errors import InputError
from pyuqfast.estimate import (
    Decision,
    Estimate,
    can_be_wrong,
    least_confidence,
    parts_of,
    with_parts,
)
from pyuqfast.kinds.decisions.option_model import QuestionModels
from pyuqfast.kinds.decisions.probabilities import with_probabilities
from pyuqfast.kinds.decisions.questions import digest_of_set
from pyuqfast.measures.catalog import OPTIONAL_MEASURES
from pyuqfast.options import Options
from pyuqfast.records import migration
from pyuqfast.settings import Difference, Settings

SCHEMA = 1
_KIND = "pyuqfast policy"
_MAX_BYTES = 1 << 28
_Share = Annotated[float, Field(ge=0, le=1)]
_Weight = Annotated[float, Field(ge=-1e100, le=1e100)]


class _StoredRegression(BaseModel, strict=True, defer_build=True):
    weights: dict[Annotated[str, AfterValidator(features.checked_name)], _Weight]
    intercept: _Weight


def _question_models(stored: Any) -> Any:
    return TypeAdapter(QuestionModels).validate_python(stored)


class _File(_StoredRegression):
    risk: _Share
    threshold: _Share
    coverage: _Share
    settings: dict[str, Any]
    record_regression: _StoredRegression | None = None
    record_threshold: _Share | None = None
    record_coverage: _Share | None = None
    questions: dict[str, Annotated[Any, AfterValidator(_question_models)]] | None = None
    question_thresholds: dict[str, _Share | None] | None = None
    inputs: str | None = None


@dataclass(frozen=True)
class Policy:
    """A calibrated confidence, and the threshold below which to abstain. Make one with `fit`."""

    risk: float
    """With probability 0.9, at most this share of the answers given is wrong."""
    threshold: float
    """Of decisions, the lowest: each question has its own."""
    coverage: float
    """The share of the held-out questions, fields, sentences or decisions that it answered."""
    settings: dict[str, Any]
    """Those of the estimates that it was fitted on."""
    _regression: Regression = field(repr=False)
    record_threshold: float | None = None
    """For whole records of several parts. None if the data proved none safe."""
    record_coverage: float | None = None
    _record_regression: Regression | None = field(default=None, repr=False)
    _questions: dict[str, QuestionModels] | None = field(default=None, repr=False)  # by digest
    # By digest, and None for a question that never passes. An earlier release had one for all.
    _question_thresholds: dict[str, float | None] | None = field(default=None, repr=False)
    _inputs: str | None = field(default=None, repr=False)  # see `input_sample`

    @classmethod
    def fit(
        cls, estimates: Iterable[Estimate], correct: Iterable[Any], *, risk: float = 0.1
    ) -> Self:
        """Fit the confidence on one half of the estimates, and set the threshold on the other.

        `correct` has True or False for each estimate. For one with fields it has a dict of those by
        name, and for one with sentences a list. For decisions it has the right values by name.
        If the data cannot support `risk`, the ValueError lists the risks that they can.
        Needs the `eval` extra.
        """
        _checks.installed("eval", "sklearn")
        from pyuqfast.calibration import fitting, graded
        from pyuqfast.kinds.decisions import calibration

        if not 0 < _checks.real_number("risk", risk) < 1:
            raise ValueError(f"risk must be between 0 and 1, and it is {risk}.")
        answered, answer_rate = graded.answered(estimates, correct)
        settings = graded.common_settings(answered)
        both = graded.halves(answered)
        models = thresholds = None
        if answered[0].estimate.decisions:
            both, models = calibration.with_options_learnt(both)
        parts, records = fitting.rules(both, risk, answer_rate, partial(_may_pass, models))
        if parts.lowest is None:
            raise ValueError(f"These data cannot support a risk of {risk:g}: {parts.other_risks}")
        if models is not None:
            asked = (x.question_digest for one in answered for x in one.estimate.decisions.values())
            thresholds = dict.fromkeys(asked) | parts.thresholds
            calibration.warn_of_unproven(both, thresholds)

        policy = cls(
            float(risk),
            parts.lowest,
            parts.coverage,
            settings,
            parts.regression,
            _questions=models,
            _question_thresholds=thresholds,
            _inputs=input_sample.of(graded.input_of(one.estimate) for one in answered),
        )
        if not records:
            return policy
        if records.lowest is None:
            message = f"At a risk of {risk:g} the policy passes parts, but no whole record"
            warnings.warn(f"{message}: {records.other_risks}", stacklevel=2)
        limits = {"record_threshold": records.lowest, "record_coverage": records.coverage}
        return replace(policy, _record_regression=records.regression, **limits)  # type: ignore[arg-type]

    def apply(self, estimate: Estimate) -> Estimate:
        """Return `estimate` with `confidence` and `abstain`, unless its settings are others."""
        check_questions(self, {name: x.question_digest for name, x in estimate.decisions.items()})
        check_settings(self, estimate.settings)
        if migration.needs_sample(self.settings) and migration.lacks_sample(estimate.settings):
            message = "This policy knows its model by a digest that only `policy=` or --policy adds"
            warnings.warn(f"{message} to a result, so the model is not checked.", stacklevel=2)
        return decided(self, estimate)

    def save(self, path: str | os.PathLike[str]) -> None:
        text = json.dumps(as_stored(self), indent=2, allow_nan=False)
        _files.write_whole(path, f"{text}\n".encode())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        with Path(path).open("rb") as file:
            data = file.read(_MAX_BYTES)
        try:
            fields = json.loads(data)
        except (RecursionError, ValueError):
            fields = None
        if not isinstance(fields, dict) or fields.get("kind") != _KIND:
            raise ValueError(f"{path} is not a policy: make one with `pyuqfast calibrate`.")
        if fields.get("schema") != SCHEMA:
            raise ValueError(
                f"{path} has schema {fields.get('schema')!r}, and this release reads {SCHEMA}: "
                "upgrade pyuqfast."
            )
        try:
            _File.model_validate(fields)
        except ValidationError as error:
            raise ValueError(f"{path} is damaged. {_checks.input_error(error)}") from None
        if not fields["settings"]:
            warnings.warn(f"{path} records no model or settings, so none is checked.", stacklevel=2)
        stored = _File.model_validate(migration.policy(fields))
        records = stored.record_regression
        return cls(
            *(stored.risk, stored.threshold, stored.coverage, stored.settings),
            Regression(stored.weights, stored.intercept),
            *(stored.record_threshold, stored.record_coverage),
            Regression(records.weights, records.intercept) if records else None,
            stored.questions,
            stored.question_thresholds,
            stored.inputs,
        )


def decided(policy: Policy, estimate: Estimate) -> Estimate:
    """For an estimate whose settings are known to be the policy's."""
    if estimate.status != "ok":
        failed = estimate.status == "error"
        return replace(estimate, confidence=None if failed else 0.0, abstain=True)
    parts = {name: _decided_part(policy, name, part) for name, part in parts_of(estimate).items()}
    confidence, abstain = _of_record(policy, estimate, list(parts.values()))
    for name, decision in estimate.decisions.items():
        if abstain and parts[name].abstain and parts[name].confidence is not None:
            parts[name] = _best_guess(policy, name, decision, parts[name].confidence)
    return replace(with_parts(estimate, parts), confidence=confidence, abstain=abstain)


def _decided_part(policy: Policy, name: Any, part: Any) -> Any:
    if not can_be_wrong(part):
        return replace(part, confidence=1.0, abstain=False)
    if isinstance(part, Decision):
        models = (policy._questions or {}).get(part.question_digest)
        if models is None:  # no record graded this question
            return replace(part, confidence=None, abstain=True)
        part = with_probabilities(part, models.tested.probabilities(part))

    confidence = policy._regression.confidence(features.of_part(part, name))
    threshold = _threshold_for(policy, part)
    return replace(part, confidence=confidence, abstain=threshold is None or confidence < threshold)


def _may_pass(models: dict[str, QuestionModels] | None, part: Any) -> bool:
    return models is None or models[part.question_digest].may_pass(part)


def _threshold_for(policy: Policy, part: Any) -> float | None:
    """Return None for a part that does not pass at any confidence."""
    if not _may_pass(policy._questions, part):
        return None
    if policy._question_thresholds is None:
        return policy.threshold
    return policy._question_thresholds[part.question_digest]


def _best_guess(policy: Policy, name: str, decision: Decision, at_most: float) -> Decision:
    """Decide again with the model that was fitted on all the records. That never passes."""
    model = (policy._questions or {})[decision.question_digest].final
    guess = with_probabilities(decision, model.probabilities(decision))
    confidence = policy._regression.confidence(features.of_part(guess, name))
    return replace(guess, confidence=min(confidence, at_most), abstain=True)


def _of_record(policy: Policy, estimate: Estimate, parts: list[Any]) -> tuple[float | None, bool]:
    """Return the probability that all the parts are right, and whether to abstain."""
    parts = [part for part in parts if can_be_wrong(part)]
    confidences = [part.confidence for part in parts] or [1.0]
    if None in confidences:
        return None, True

    questions = estimate.settings.get("questions")
    is_tested = not questions or policy.settings.get("questions") in (None, questions)
    if not (policy._record_regression and is_tested):
        # With no test of such records, the parts' chances of being wrong must add up to the risk.
        is_too_risky = len(parts) > 1 and sum(1 - x for x in confidences) > policy.risk
        return math.prod(confidences), is_too_risky or any(part.abstain for part in parts)

    confidence = policy._record_regression.confidence(features.of_record(confidences))
    passes = (
        policy.record_threshold is not None
        and confidence >= policy.record_threshold
        and min(confidences) >= least_confidence(policy.risk)
        and all(_threshold_for(policy, part) is not None for part in parts)
    )
    return confidence, not passes


def as_stored(policy: Policy) -> dict[str, Any]:
    """The policy file's content. A run's sidecar holds the same."""
    fields = asdict(policy)
    fields |= fields.pop("_regression")
    used = {name.lstrip("_"): value for name, value in fields.items() if value is not None}
    return {"kind": _KIND, "schema": SCHEMA, **used}


def _unknown_questions(policy: Policy, digests: Mapping[str, str]) -> list[str]:
    """Name the questions that were not asked of the graded records. `digests` are by name."""
    if digests and policy.settings.get("questions") == digest_of_set(digests.values()):
        return []
    known = policy._question_thresholds or policy._questions or {}
    return [name for name, digest in digests.items() if digest not in known]


def knows(policy: Policy, estimate: Estimate) -> bool:
    digests = {name: one.question_digest for name, one in estimate.decisions.items()}
    return not _unknown_questions(policy, digests)


def check_questions(policy: Policy, digests: Mapping[str, str]) -> None:
    """`digests` are by the questions' names."""
    if unknown := _unknown_questions(policy, digests):
        raise InputError(
            f"The policy was not fitted on the question `{unknown[0]}` in these words and with "
            "these options: use the same, or calibrate again.",
            "questions",
        )


def share_fitted_on(policy: Policy, inputs: Iterable[str | None]) -> float:
    """Estimate what share of these distinct inputs the policy was fitted or tested on."""
    return input_sample.share_among(policy._inputs or "", inputs)


def measures_needed(policy: Policy) -> tuple[str, ...]:
    return tuple(name for name in policy._regression.weights if name in OPTIONAL_MEASURES)


def defaults(policy: Policy | None, probe: Any, *kinds: type[Options]) -> dict[str, Any]:
    """The options of these classes that a policy was fitted with. A probe gives its token limit."""
    limit = {"max_new_tokens": probe.settings["max_new_tokens"]} if probe else {}
    return Settings(limit | (policy.settings if policy else {})).options(*kinds)


def difference(
    policy: Policy, settings: Mapping[str, Any], ignoring: Collection[str] = ()
) -> Difference | None:
    """A policy that was fitted without a probe also holds with one."""
    ignoring = [*ignoring, "questions"]  # which are checked one by one
    if not policy.settings.get("probe"):
        ignoring.append("probe")
    return Settings(policy.settings).difference(settings, ignoring)


def check_settings(
    policy: Policy, settings: Mapping[str, Any], ignoring: Collection[str] = ()
) -> None:
    if found := difference(policy, settings, ignoring):
        raise InputError(
            f"The policy was fitted with {found.first} and cannot be applied with {found.second}: "
            "use the same, or calibrate again.",
            found.name,
        )
