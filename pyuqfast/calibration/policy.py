"""The policy: how it is applied and stored."""

# ruff: noqa: SLF001 (the functions here read their own class)

import json
import math
import os
import warnings
from collections.abc import Collection, Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, Field, TypeAdapter, ValidationError

from pyuqfast import _checks, _files, config, migration
from pyuqfast.calibration import features
from pyuqfast.calibration.options import QuestionModels
from pyuqfast.calibration.regression import Regression
from pyuqfast.errors import InputError
from pyuqfast.estimate import Estimate, can_be_wrong, parts_of, with_parts
from pyuqfast.measures.catalog import OPTIONAL_MEASURES
from pyuqfast.measures.decisions import with_probabilities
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


@dataclass(frozen=True)
class Policy:
    """A calibrated confidence, and the threshold below which to abstain. Make one with `fit`."""

    risk: float
    """With probability 0.9, at most this share of the answers given is wrong."""
    threshold: float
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
        from pyuqfast.calibration import fitting

        if not 0 < _checks.real_number("risk", risk) < 1:
            raise ValueError(f"risk must be between 0 and 1, and it is {risk}.")
        graded, answer_rate = fitting.answered(estimates, correct)
        settings = fitting.common_settings(graded)
        both, questions = fitting.halves(graded), None
        if graded[0].estimate.decisions:
            both, questions = fitting.with_options_learnt(both)
        parts, records = fitting.rules(both, risk, answer_rate)
        if parts.threshold is None:
            raise ValueError(f"These data cannot support a risk of {risk:g}: {parts.other_risks}")
        policy = cls(
            float(risk),
            parts.threshold,
            parts.coverage,
            settings,
            parts.regression,
            _questions=questions,
        )
        if not records:
            return policy
        if records.threshold is None:
            message = f"At a risk of {risk:g} the policy passes parts, but no whole record"
            warnings.warn(f"{message}: {records.other_risks}", stacklevel=2)
        limits = {"record_threshold": records.threshold, "record_coverage": records.coverage}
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
        )


def decided(policy: Policy, estimate: Estimate) -> Estimate:
    """For an estimate whose settings are known to be the policy's."""
    if estimate.status != "ok":
        failed = estimate.status == "error"
        return replace(estimate, confidence=None if failed else 0.0, abstain=True)
    parts, models = parts_of(estimate), policy._questions or {}
    for name, one in estimate.decisions.items():
        parts[name] = with_probabilities(one, models[one.question_digest].tested.probabilities(one))
    for name, part in parts.items():
        value = (
            policy._regression.confidence(features.of_part(part, name))
            if can_be_wrong(part)
            else 1.0
        )
        parts[name] = replace(part, confidence=value, abstain=value < policy.threshold)
    confidences = [part.confidence or 0.0 for part in parts.values() if can_be_wrong(part)] or [1.0]
    confidence, abstain = _of_record(policy, confidences)
    for name, one in estimate.decisions.items() if abstain else ():
        if (doubted := parts[name]).abstain:
            guess = with_probabilities(one, models[one.question_digest].final.probabilities(one))
            value = policy._regression.confidence(features.of_part(guess, name))
            parts[name] = replace(
                guess, confidence=min(value, doubted.confidence or 0), abstain=True
            )
    return replace(with_parts(estimate, parts), confidence=confidence, abstain=abstain)


def _of_record(policy: Policy, confidences: list[float]) -> tuple[float, bool]:
    """The probability that all the parts are right, and whether to abstain."""
    if regression := policy._record_regression:
        confidence = regression.confidence(features.of_record(confidences))
        return confidence, policy.record_threshold is None or confidence < policy.record_threshold
    # It has no test of whole records. The parts' chances of being wrong must add up to the risk.
    is_too_risky = len(confidences) > 1 and sum(1 - x for x in confidences) > policy.risk
    return math.prod(confidences), is_too_risky or min(confidences) < policy.threshold


def as_stored(policy: Policy) -> dict[str, Any]:
    """The policy file's content. A run's sidecar holds the same."""
    fields = asdict(policy)
    fields |= fields.pop("_regression")
    used = {name.lstrip("_"): value for name, value in fields.items() if value is not None}
    return {"kind": _KIND, "schema": SCHEMA, **used}


def knows(policy: Policy, estimate: Estimate) -> bool:
    return all(x.question_digest in (policy._questions or ()) for x in estimate.decisions.values())


def check_questions(policy: Policy, digests: Mapping[str, str]) -> None:
    """`digests` are by the questions' names."""
    for name in (name for name, x in digests.items() if x not in (policy._questions or ())):
        raise InputError(
            f"The policy was not fitted on the question `{name}` in these words and with these "
            "options: use the same, or calibrate again.",
            "questions",
        )


def measures_needed(policy: Policy) -> tuple[str, ...]:
    return tuple(name for name in policy._regression.weights if name in OPTIONAL_MEASURES)


def defaults(policy: Policy | None, probe: Any, *kinds: type[config.Options]) -> dict[str, Any]:
    """The options of these classes that a policy was fitted with. A probe gives its token limit."""
    limit = {"max_new_tokens": probe.settings["max_new_tokens"]} if probe else {}
    return Settings(limit | (policy.settings if policy else {})).options(*kinds)


def difference(
    policy: Policy, settings: Mapping[str, Any], ignoring: Collection[str] = ()
) -> Difference | None:
    """A policy that was fitted without a probe also holds with one."""
    ignoring = ignoring if policy.settings.get("probe") else [*ignoring, "probe"]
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
