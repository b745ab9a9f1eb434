"""A policy's file. A run's sidecar holds the same JSON."""

import json
import os
import warnings
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, TypeAdapter, ValidationError

from pyuqfast import _checks, registry
from pyuqfast.calibration import features
from pyuqfast.calibration.parts import PartModel
from pyuqfast.calibration.traffic import Traffic
from pyuqfast.records import migration

SCHEMAS = 1, 2
KIND = "pyuqfast policy"
_MAX_BYTES = 1 << 28
_Share = Annotated[float, Field(ge=0, le=1)]
_Weight = Annotated[float, Field(ge=-1e100, le=1e100)]


def _traffic(stored: Any) -> Traffic:
    traffic = TypeAdapter(Traffic).validate_python(stored)
    if not all(0 <= x.shown <= x.among > 0 for x in traffic.shares.values()):
        raise ValueError("Its traffic has a share that is not between 0 and 1.")
    return traffic


class StoredRegression(BaseModel, strict=True, defer_build=True):
    weights: dict[Annotated[str, AfterValidator(features.checked_name)], _Weight]
    intercept: _Weight


class StoredPolicy(StoredRegression):
    risk: _Share
    threshold: _Share
    coverage: _Share
    settings: dict[str, Any]
    record_regression: StoredRegression | None = None
    record_threshold: _Share | None = None
    record_coverage: _Share | None = None
    thresholds: dict[str, _Share | None] | None = None
    inputs: str | None = None
    each_option: bool = False
    traffic: Annotated[Traffic | None, BeforeValidator(_traffic)] = None


def schema_for(settings: dict[str, Any], each_option: bool) -> int:
    """A release that reads only schema 1 would misread a policy that has either of these."""
    return 2 if settings.get("embedder") or each_option else 1


def read(path: str | os.PathLike[str]) -> tuple[StoredPolicy, PartModel]:
    """Read a policy's file, or raise ValueError if it is no whole policy."""
    with Path(path).open("rb") as file:
        data = file.read(_MAX_BYTES)
    try:
        fields = json.loads(data)
    except (RecursionError, ValueError):
        fields = None
    if not isinstance(fields, dict) or fields.get("kind") != KIND:
        raise ValueError(f"{path} is not a policy: make one with `pyuqfast calibrate`.")
    if fields.get("schema") not in SCHEMAS:
        raise ValueError(
            f"{path} has schema {fields.get('schema')!r}, and this release reads 1 and 2: "
            "upgrade pyuqfast."
        )

    try:
        StoredPolicy.model_validate(fields)  # so that the migration may rely on its form
        models = [kind.parts.stored_model(fields) for kind in registry.kinds()]
    except ValidationError as error:
        raise ValueError(f"{path} is damaged. {_checks.input_error(error)}") from None
    if not fields["settings"]:
        warnings.warn(f"{path} records no model or settings, so none is checked.", stacklevel=3)
    stored = StoredPolicy.model_validate(migration.policy(fields))
    return stored, next(filter(None, models), PartModel())
