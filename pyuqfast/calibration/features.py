"""The features that the kinds share. All are bounded, so no extreme value can decide a fit."""

import math
from collections.abc import Collection, Mapping, Sequence

from pyuqfast import _checks, registry
from pyuqfast.calibration.confidence import TERMS, Features, Regression, logit

_OF_PARTS = "mean", "logit_mean", "vote_share", "logit_probe"
_OF_RECORDS = "logit_product", "logit_lowest", "log_parts"
INDEPENDENT = Regression({"logit_product": 1.0}, 0.0)  # a record's confidence, with nothing fitted


def checked_name(name: str) -> str:
    """Refuse the name of a feature that no kind has."""
    if not name.startswith(TERMS):
        of_kinds = (own for kind in registry.kinds() for own in kind.parts.feature_names)
        _checks.one_of("A feature", name, dict.fromkeys([*_OF_PARTS, *of_kinds, *_OF_RECORDS]))
    return name


def of_mean(mean: float | None) -> Features:
    return {} if mean is None else {"mean": mean, "logit_mean": logit(mean)}


def of_probe(measures: Mapping[str, float]) -> Features:
    return {"logit_probe": logit(measures["probe"])} if "probe" in measures else {}


def squashed(measures: Mapping[str, float], names: Collection[str]) -> Features:
    return {
        name: math.asinh(max(min(value, 1e6), -1e6))
        for name, value in measures.items()
        if name in names
    }


def of_record(confidences: Sequence[float]) -> Features:
    """Return the features of a whole record, from the confidences of its parts."""
    return {
        "logit_product": logit(math.prod(confidences)),
        "logit_lowest": logit(min(confidences)),
        "log_parts": math.log(len(confidences)),
    }
