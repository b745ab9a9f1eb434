"""The policy: how it is fitted, applied and stored."""

# ruff: noqa: SLF001 (the functions here read their own class)

import functools
import json
import math
import os
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field, replace
from statistics import fmean
from typing import Any, Self, TypeVar

from pyuqfast import _checks, _files, registry
from pyuqfast.calibration import features, input_sample, policy_file
from pyuqfast.calibration.confidence import Regression
from pyuqfast.calibration.guarantee import least_records
from pyuqfast.calibration.parts import PartModel, Parts
from pyuqfast.calibration.traffic import Traffic, drift
from pyuqfast.errors import OtherRequestError
from pyuqfast.estimate import Estimate, least_confidence, parts_of, with_parts
from pyuqfast.measures.catalog import OPTIONAL_MEASURES
from pyuqfast.options import Options
from pyuqfast.records import model_identity
from pyuqfast.settings import Settings, options_in

_P = TypeVar("_P", bound="Policy")
_REFUSAL = (
    "The policy was fitted with {stored} and cannot be applied with {current}: use the same, or "
    "calibrate again."
)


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
    _part_model: PartModel = field(default_factory=PartModel, repr=False)
    # By stratum, where there are several. One that has None, or is not here, never passes.
    _thresholds: dict[str, float | None] | None = field(default=None, repr=False)
    _inputs: str | None = field(default=None, repr=False)  # see `input_sample`
    each_option: bool = False
    """Whether `risk` bounds, for each option, the share of its records that get another answer."""
    _traffic: Traffic | None = field(default=None, repr=False)  # of the held-out records

    @classmethod
    def fit(
        cls,
        estimates: Iterable[Estimate],
        correct: Iterable[Any],
        *,
        risk: float = 0.1,
        each_option: bool = False,
    ) -> Self:
        """Fit the confidence on one half of the estimates, and set the threshold on the other.

        `correct` has True or False for each estimate. For one with fields it has a dict of those by
        name, and for one with sentences a list. For decisions it has the right values by name.
        With `each_option`, the risk is that of missing each option, however rare it is.
        If the data cannot support `risk`, the ValueError lists the risks that they can.
        Needs the `eval` extra.
        """
        _checks.installed("eval", "sklearn")
        from pyuqfast.calibration import fitting, graded

        if not 0 < _checks.real_number("risk", risk) < 1:
            raise ValueError(f"risk must be between 0 and 1, and it is {risk}.")
        _checks.optional("each_option", each_option, bool)
        estimates = list(_checks.items(estimates))
        answered, answer_rate = graded.answered(estimates, correct)
        settings = graded.common_settings(answered)
        parts = registry.kind_of(answered[0].estimate).parts
        as_given = graded.halves(answered)
        halves, part_model = parts.learn(as_given)
        for_parts, for_records = fitting.rules(halves, parts, part_model, risk, answer_rate)
        if each_option:
            with_golds = [
                [one._replace(grades=given.grades) for one, given in zip(*both, strict=True)]
                for both in zip(halves, as_given, strict=True)
            ]
            part_model = parts.bounding_each_option(part_model, with_golds, risk)
        if for_parts.lowest is None:
            raise ValueError(f"These data cannot support a risk of {risk:g}: {for_parts.advice}")
        fitting.warn_of_unproven(halves, parts, for_parts)
        if for_records and for_records.lowest is None:
            message = f"At a risk of {risk:g} the policy passes parts, but no whole record"
            warnings.warn(f"{message}: {for_records.advice}", stacklevel=2)

        policy = cls(
            risk=float(risk),
            threshold=for_parts.lowest,
            coverage=for_parts.coverage,
            settings=settings,
            _regression=for_parts.regression,
            record_threshold=for_records.lowest if for_records else None,
            record_coverage=for_records.coverage if for_records else None,
            _record_regression=for_records.regression if for_records else None,
            _part_model=part_model,
            _thresholds=None if "" in for_parts.thresholds else for_parts.thresholds,
            _inputs=input_sample.of(graded.input_of(one.estimate) for one in answered),
            each_option=each_option,
        )
        unanswered = [one for one in estimates if one.status == "no_answer"][::2]  # as in a half
        held_out = [_Judge(policy, parts).judged(one.estimate) for one in as_given[1]]
        policy = replace(policy, _traffic=Traffic.of(held_out + unanswered))
        return _with_coverage_of(held_out, policy, answer_rate) if each_option else policy

    def apply(self, estimate: Estimate) -> Estimate:
        """Return `estimate` with `confidence` and `abstain`, unless its settings are others."""
        check_settings(self, Settings.of(estimate.settings))
        self._part_model.check(estimate, self.settings)
        if not model_identity.can_be_compared(self.settings, estimate.settings):
            message = "This policy knows its model by a digest that only `policy=` or --policy adds"
            warnings.warn(f"{message} to a result, so the model is not checked.", stacklevel=2)
        if estimate.status != "ok":
            confidence = None if estimate.status == "error" else 0.0
            return replace(estimate, confidence=confidence, abstain=True)
        return _Judge(self, registry.kind_of(estimate).parts).judged(estimate)

    def save(self, path: str | os.PathLike[str]) -> None:
        text = json.dumps(as_json(self), indent=2, allow_nan=False)
        _files.write_whole(path, f"{text}\n".encode())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        stored, part_model = policy_file.read(path)
        of_records = stored.record_regression
        return cls(
            risk=stored.risk,
            threshold=stored.threshold,
            coverage=stored.coverage,
            settings=stored.settings,
            _regression=Regression(stored.weights, stored.intercept),
            record_threshold=stored.record_threshold,
            record_coverage=stored.record_coverage,
            _record_regression=Regression(**dict(of_records)) if of_records else None,
            _part_model=part_model,
            _thresholds=stored.thresholds,
            _inputs=stored.inputs,
            each_option=stored.each_option,
            _traffic=stored.traffic,
        )

    @functools.cached_property
    def _compared(self) -> Settings:
        return Settings.of(self.settings)


class _Judge:
    """Applies a policy to estimates of one kind."""

    def __init__(self, policy: Policy, parts: Parts) -> None:
        self._policy = policy
        self._parts = parts

    def judged(self, estimate: Estimate) -> Estimate:
        given = parts_of(estimate)
        judged = {name: self._judged_part(name, part, estimate) for name, part in given.items()}
        confidence, abstain = self._of_the_whole(estimate, list(judged.values()))

        familiarity = self._policy._part_model.familiarity(estimate)
        is_unfamiliar = None if familiarity is None else familiarity < 1
        if is_unfamiliar:
            abstain = True
            judged = {name: replace(part, abstain=True) for name, part in judged.items()}
        if abstain:
            for name, part in judged.items():
                if part.abstain and part.confidence is not None:
                    judged[name] = self._best_guess(name, given[name], part, estimate)
        if is_unfamiliar:  # The confidence was fitted on other inputs, so it counts for less.
            confidence = _lowered(confidence, familiarity)
            for name, part in judged.items():
                judged[name] = replace(part, confidence=_lowered(part.confidence, familiarity))

        estimate = with_parts(estimate, judged)
        return replace(estimate, confidence=confidence, abstain=abstain, unfamiliar=is_unfamiliar)

    def _confidence(self, name: Any, part: Any) -> float:
        return self._policy._regression.confidence(self._parts.features(part, name))

    def _judged_part(self, name: Any, part: Any, estimate: Estimate) -> Any:
        if not self._parts.can_be_wrong(part):
            return replace(part, confidence=1.0, abstain=False)
        revised = self._policy._part_model.revised(part, estimate)
        if revised is None:
            return replace(part, confidence=None, abstain=True)
        confidence = self._confidence(name, revised)
        threshold = self._threshold(revised)
        abstain = threshold is None or confidence < threshold
        return replace(revised, confidence=confidence, abstain=abstain)

    def _threshold(self, part: Any) -> float | None:
        """Return None for a part that does not pass at any confidence."""
        policy = self._policy
        if not policy._part_model.may_pass(part):
            return None
        if policy._thresholds is None:
            return policy.threshold
        return policy._thresholds.get(self._parts.stratum(part))

    def _best_guess(self, name: Any, given: Any, judged: Any, estimate: Estimate) -> Any:
        """The guarantee was not tested on such a guess, so it never passes."""
        guess = self._policy._part_model.best_guess(given, estimate)
        if guess is None:
            return judged
        confidence = min(self._confidence(name, guess), judged.confidence)
        return replace(guess, confidence=confidence, abstain=True)

    def _of_the_whole(self, estimate: Estimate, parts: list[Any]) -> tuple[float | None, bool]:
        """Return the probability that all the parts are right, and whether to abstain."""
        policy = self._policy
        parts = [part for part in parts if self._parts.can_be_wrong(part)]
        confidences = [part.confidence for part in parts] or [1.0]
        if None in confidences:
            return None, True

        if not (policy._record_regression and self._was_tested_on(estimate)):
            # With no test of such records, the parts' chances of error must add up to the risk.
            is_too_risky = len(parts) > 1 and sum(1 - x for x in confidences) > policy.risk
            return math.prod(confidences), is_too_risky or any(part.abstain for part in parts)

        confidence = policy._record_regression.confidence(features.of_record(confidences))
        passes = (
            policy.record_threshold is not None
            and confidence >= policy.record_threshold
            and min(confidences) >= least_confidence(policy.risk)
            and all(self._threshold(part) is not None for part in parts)
        )
        return confidence, not passes

    def _was_tested_on(self, estimate: Estimate) -> bool:
        fitted = self._policy.settings
        own = estimate.settings
        names = self._parts.settings_of_the_whole
        return all(
            fitted[name] == own[name] for name in names if fitted.get(name) and own.get(name)
        )


def _lowered(confidence: float | None, familiarity: float | None) -> float | None:
    return confidence and confidence * (familiarity or 0)


def _with_coverage_of(held_out: list[Estimate], policy: _P, answer_rate: float) -> _P:
    """Count again what a policy answers, since it passes less than its thresholds would."""
    passes = [not part.abstain for one in held_out for part in parts_of(one).values()]
    if not any(passes):
        raise ValueError(
            f"These data cannot support a risk of {policy.risk:g} for each option: it would answer "
            f"nothing. Grade until each option has at least {least_records(policy.risk)} records, "
            "and better three times as many."
        )
    whole = answer_rate * fmean(not one.abstain for one in held_out)
    of_records = None if policy.record_coverage is None else whole
    return replace(policy, coverage=answer_rate * fmean(passes), record_coverage=of_records)


# The rest of the package uses these, which are no part of the public class.


def as_json(policy: Policy) -> dict[str, Any]:
    """Return the content of the policy's file."""
    of_records = policy._record_regression
    fields = {
        "kind": policy_file.KIND,
        "schema": policy_file.schema_for(policy.settings, policy.each_option),
        "risk": policy.risk,
        "threshold": policy.threshold,
        "coverage": policy.coverage,
        "settings": policy.settings,
        **asdict(policy._regression),
        "record_threshold": policy.record_threshold,
        "record_coverage": policy.record_coverage,
        "record_regression": asdict(of_records) if of_records else None,
        "thresholds": policy._thresholds,
        **policy._part_model.as_stored(),
        "inputs": policy._inputs,
        "each_option": policy.each_option or None,
        "traffic": policy._traffic and asdict(policy._traffic),
    }
    return {name: value for name, value in fields.items() if value is not None}


def part_model_of(policy: Policy) -> PartModel:
    return policy._part_model


def traffic_of(policy: Policy) -> Traffic | None:
    """Return what the policy did on its held-out records. An earlier release did not record it."""
    return policy._traffic


def drift_under(policy: Policy, judged: Iterable[Estimate]) -> dict[str, Any]:
    """Test whether the traffic of these estimates differs from that which the policy knows."""
    model = policy._part_model
    distances: list[float | None] = []

    def measured() -> Iterator[Estimate]:
        for estimate in judged:
            distances.append(model.distance(estimate) if estimate.status == "ok" else None)
            yield estimate

    now = Traffic.of(measured())
    known = [distance for distance in distances if distance is not None]
    return drift(policy._traffic, now, model.usual_distances(), known)


def has_several_thresholds(policy: Policy) -> bool:
    return len(policy._thresholds or ()) > 1


def share_fitted_on(policy: Policy, inputs: Iterable[str | None]) -> float:
    """Estimate what share of these distinct inputs the policy was fitted or tested on."""
    return input_sample.share_among(policy._inputs or "", inputs)


def measures_needed(policy: Policy) -> tuple[str, ...]:
    return tuple(name for name in policy._regression.weights if name in OPTIONAL_MEASURES)


def defaults(policy: Policy | None, probe: Any, *classes: type[Options]) -> dict[str, Any]:
    """Return the options of these classes that a policy was fitted with, or a probe's limit."""
    stored = {"max_new_tokens": probe.settings["max_new_tokens"]} if probe else {}
    return options_in(stored | (policy.settings if policy else {}), *classes)


def check_settings(policy: Policy, current: Settings) -> None:
    """Raise InputError if the policy was fitted with other settings."""
    ignored = [name for kind in registry.kinds() for name in kind.parts.settings_of_the_whole]
    optional = ["probe", *(x for kind in registry.kinds() for x in kind.parts.optional_settings)]
    ignored += [name for name in optional if not policy.settings.get(name)]
    policy._compared.check(current, _REFUSAL, ignored)

    has_images = "vision" in current.input
    knows_only_images = policy.settings.get("prompt") == "images"
    is_unknown = "vision" not in policy.settings if has_images else knows_only_images
    if current.input and policy.settings and is_unknown:
        had = "without" if has_images else "with"
        message = f"The policy was fitted on records {had} images: calibrate again for these."
        raise OtherRequestError(message, "images")
