"""The policy: how it is fitted, applied and stored."""

import json
import os
import warnings
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, Field, ValidationError

from pyuqfast import _checks, _files, migration
from pyuqfast.calibration import parts
from pyuqfast.calibration.regression import Regression, checked_feature
from pyuqfast.calibration.settings import difference
from pyuqfast.errors import InputError
from pyuqfast.estimate import Estimate
from pyuqfast.measures.catalog import OPTIONAL_MEASURES

SCHEMA = 1
_KIND = "pyuqfast policy"
_MAX_BYTES = 1 << 20
_LEAST_ANSWERS = 20
SEEN_BY_PROBE = "{:,} results are left out, since the probe was fitted on their questions."
_Share = Annotated[float, Field(ge=0, le=1)]
_Weight = Annotated[float, Field(ge=-1e100, le=1e100)]


class _File(BaseModel, strict=True, defer_build=True):
    risk: _Share
    threshold: _Share
    coverage: _Share
    settings: dict[str, Any]
    weights: dict[Annotated[str, AfterValidator(checked_feature)], _Weight]
    intercept: _Weight


@dataclass(frozen=True)
class Policy:
    """A calibrated confidence, and the threshold below which to abstain. Make one with `fit`."""

    risk: float
    """With probability 0.9, at most this share of the answers given is wrong."""
    threshold: float
    coverage: float
    """The share of the held-out questions, fields or sentences that it answered."""
    settings: dict[str, Any]
    """Those of the estimates that it was fitted on."""
    _regression: Regression = field(repr=False)

    @classmethod
    def fit(
        cls, estimates: Iterable[Estimate], correct: Iterable[Any], *, risk: float = 0.1
    ) -> Self:
        """Fit the confidence on one half of the estimates, and set the threshold on the other.

        `correct` has True or False for each estimate. For one with fields it has a dict of those by
        name, and for one with sentences a list. Raises ValueError if the data cannot support
        `risk`. Needs the `eval` extra.
        """
        _checks.installed("eval", "sklearn")
        import numpy as np

        from pyuqfast.calibration import threshold

        if not 0 < _checks.real_number("risk", risk) < 1:
            raise ValueError(f"risk must be between 0 and 1, and it is {risk}.")
        answered, labels, answer_rate = _answered(estimates, correct)
        settings = _common_settings(answered)
        has_parts = bool(parts.parts_of(answered[0]))
        regression, (fitted, held_out) = (_fit_parts if has_parts else _fit)(answered, labels)
        least = threshold.choose(threshold.Split(*fitted), threshold.Split(*held_out), risk)
        if least is None:
            right, proof = np.append(fitted[1], held_out[1]), f"{len(held_out[1]):,} held out"
            if has_parts:
                proof = f"{len(set(held_out[2])):,} held-out records or contexts"
            raise ValueError(
                f"These data cannot support a risk of {risk:g}: of {len(right):,} answers, "
                f"{1 - np.mean(right):.0%} are wrong, and the {proof} prove no threshold safe. "
                "Give more graded results, or accept a higher risk."
            )
        coverage = answer_rate * float(np.mean(held_out[0] >= least))
        return cls(float(risk), least, coverage, settings, regression)

    def apply(self, estimate: Estimate) -> Estimate:
        """Return `estimate` with `confidence` and `abstain`, unless its settings are others."""
        check_settings(self, estimate.settings)
        if estimate.status != "ok":
            failed = estimate.status == "error"
            return replace(estimate, confidence=None if failed else 0.0, abstain=True)
        if parts.parts_of(estimate):
            return parts.decided(estimate, self._regression, self.threshold)
        confidence = self._regression.confidence(estimate)
        return replace(estimate, confidence=confidence, abstain=confidence < self.threshold)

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
            stored = _File.model_validate(fields)
        except ValidationError as error:
            raise ValueError(f"{path} is damaged. {_checks.input_error(error)}") from None
        if not stored.settings:
            warnings.warn(f"{path} records no model or settings, so none is checked.", stacklevel=2)
        settings = migration.settings(stored.settings)
        regression = Regression(stored.weights, stored.intercept)
        return cls(stored.risk, stored.threshold, stored.coverage, settings, regression)


def _halves(count: int) -> list[Any]:
    """At random, but repeatably."""
    import numpy as np

    return np.array_split(np.random.default_rng(0).permutation(count), 2)


def _fit(estimates: list[Estimate], labels: list[Any]) -> tuple[Regression, list[Any]]:
    """The regression of the first half, and each half's confidences and grades."""
    import numpy as np

    if any(label not in (False, True) for label in labels):
        raise TypeError("correct must hold True or False for each estimate.")
    halves = [
        ([estimates[i] for i in half], [bool(labels[i]) for i in half])
        for half in _halves(len(estimates))
    ]
    regression = Regression.fit(*halves[0])
    return regression, [
        (np.array([*map(regression.confidence, some)]), np.array(right)) for some, right in halves
    ]


def _fit_parts(estimates: list[Estimate], labels: list[Any]) -> tuple[Regression, list[Any]]:
    """As `_fit`, with each part's group too: its record, or for a sentence its context."""
    import numpy as np

    by_group = defaultdict[Any, list[Any]](list)
    for i, (estimate, grades) in enumerate(zip(estimates, labels, strict=True)):
        by_group[estimate.context_digest or i] += parts.graded(estimate, grades)
    if len(groups := [*by_group.values()]) < _LEAST_ANSWERS:
        raise ValueError(
            f"Replies to {len(groups)} contexts cannot support a policy: give at least "
            f"{_LEAST_ANSWERS} contexts, and better several hundred."
        )
    halves = [[groups[i] for i in half] for half in _halves(len(groups))]
    regression = parts.fit([row for group in halves[0] for row in group])
    rows = [
        [(parts.confidence(regression, x), right, n) for n, g in enumerate(half) for x, right in g]
        for half in halves
    ]
    return regression, [[*map(np.array, zip(*some, strict=True))] for some in rows]


def as_stored(policy: Policy) -> dict[str, Any]:
    """The policy file's content. A run's sidecar holds the same."""
    fields = asdict(policy)
    fields |= fields.pop("_regression")
    return {"kind": _KIND, "schema": SCHEMA, **fields}


def measures_needed(policy: Policy) -> tuple[str, ...]:
    return tuple(name for name in policy._regression.weights if name in OPTIONAL_MEASURES)  # noqa: SLF001


def check_settings(policy: Policy, settings: dict[str, Any]) -> None:
    """A policy that was fitted without a probe also holds with one."""
    own = {name: value for name, value in policy.settings.items() if value or name != "probe"}
    if found := difference(own, settings):
        raise InputError(
            f"The policy was fitted with {found.first} and cannot be applied with {found.second}: "
            "use the same, or calibrate again.",
            found.name,
        )


def _common_settings(estimates: list[Estimate]) -> dict[str, Any]:
    settings = dict(estimates[0].settings)
    for estimate in estimates:
        # Given paths may vary in number from one record to the next.
        varies = estimate.settings.get("n_paths") != settings.get("n_paths")
        if varies and settings.get("mode") not in ("ask", "check"):
            settings.pop("n_paths", None)
        for name in "prompt", "schema":  # where they vary, the policy holds for any
            if estimate.settings.get(name) != settings.get(name):
                settings.pop(name, None)
        if found := difference(settings, estimate.settings):
            raise ValueError(
                f"Some estimates were made with {found.first} and some with {found.second}: "
                "fit a policy for each."
            )
    return settings


def warn_of_repeats(count: int) -> None:
    if count:
        message = "results repeat others. Repeats are not independent, so each is counted once."
        warnings.warn(f"{count:,} {message}", stacklevel=1)


def _answered(
    estimates: Iterable[Estimate], correct: Iterable[Any]
) -> tuple[list[Estimate], list[Any], float]:
    """The estimates that have an answer, their labels, and their share of all."""
    estimates, labels = list(_checks.items(estimates)), list(_checks.items(correct))
    if len(estimates) != len(labels):
        raise ValueError(f"There are {len(estimates):,} estimates and {len(labels):,} labels.")
    if not all(isinstance(estimate, Estimate) for estimate in estimates):
        raise TypeError("estimates must be the results of a Scorer.")
    if seen := sum(estimate.seen_by_probe for estimate in estimates):
        warnings.warn(SEEN_BY_PROBE.format(seen), stacklevel=1)
    distinct = {  # results with no probabilities may be alike without being repeats
        i if estimate.mean is None and not estimate.sentences else repr(estimate): (estimate, label)
        for i, (estimate, label) in enumerate(zip(estimates, labels, strict=True))
        if not estimate.seen_by_probe
    }
    warn_of_repeats(len(estimates) - seen - len(distinct))
    estimates, labels = [e for e, _ in distinct.values()], [x for _, x in distinct.values()]
    kept = [i for i, estimate in enumerate(estimates) if estimate.status == "ok"]
    if len(kept) < _LEAST_ANSWERS:
        raise ValueError(
            f"{len(kept)} answers cannot support a policy: give at least {_LEAST_ANSWERS}, and "
            "better several hundred."
        )
    return [estimates[i] for i in kept], [labels[i] for i in kept], len(kept) / len(labels)
