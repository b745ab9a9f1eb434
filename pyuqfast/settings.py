"""What shaped a result: the model, the options and the request. They are compared only here."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from pyuqfast import registry
from pyuqfast.errors import InputError, OtherRequestError
from pyuqfast.options import BUILT_IN_TEMPLATES, Options
from pyuqfast.records import migration, model_identity
from pyuqfast.records.model_identity import Difference, ModelIdentity

OF_THE_KIND = ("mode", "parts")
OF_THE_INPUT = ("schema", "prompt", "questions", "vision")
_ARE_NO_OPTIONS = {*model_identity.NAMES, *OF_THE_KIND, *OF_THE_INPUT, "version"}


@dataclass(frozen=True)
class Settings:
    """A setting that is left out is unknown or may vary, and is not compared."""

    model: ModelIdentity
    kind: Mapping[str, Any] = field(default_factory=dict)  # the request's `mode` and `parts`
    options: Mapping[str, Any] = field(default_factory=dict)  # of the scorer and the call
    input: Mapping[str, Any] = field(default_factory=dict)  # such as the digest of a schema

    @classmethod
    def of(cls, stored: Mapping[str, Any]) -> Self:
        """Read them as an estimate, a policy or a probe holds them."""
        return cls(
            model=model_identity.among(stored),
            kind={name: stored[name] for name in OF_THE_KIND if name in stored},
            options={name: x for name, x in stored.items() if name not in _ARE_NO_OPTIONS},
            input={name: stored[name] for name in OF_THE_INPUT if name in stored},
        )

    def differences(self, current: Self, ignoring: Collection[str] = ()) -> Iterator[Difference]:
        """Compare these stored settings with the `current` ones, the weightiest first."""
        if found := model_identity.difference(self.model, current.model):
            yield found
        groups = (
            (self.kind, current.kind),
            (self.options, current.options),
            (self.input, current.input),
        )
        for stored, now in groups:
            for name, value in stored.items():
                if name in now and now[name] != value and name not in ignoring:
                    yield Difference(name, _in_words(name, value), _in_words(name, now[name]))

    def check(self, current: Self, refusal: str, ignoring: Collection[str] = ()) -> None:
        """Raise InputError if they differ. `refusal` has the places {stored} and {current}.

        The error is an OtherRequestError if the model and the options are the same.
        """
        differences = list(self.differences(current, ignoring))
        if not differences:
            return
        first = differences[0]
        message = refusal.format(stored=first.stored, current=first.current)
        if all(found.name in OF_THE_KIND + OF_THE_INPUT for found in differences):
            raise OtherRequestError(message, first.name)
        raise InputError(message, first.name)


def as_stored(*groups: Mapping[str, Any]) -> dict[str, Any]:
    """Join settings into the one object that a result or a file holds. Later ones count."""
    stored: dict[str, Any] = {}
    for group in groups:
        stored.update(group)
    stored["version"] = migration.VERSION
    return stored


def options_in(stored: Mapping[str, Any], *classes: type[Options]) -> dict[str, Any]:
    """Return those options of these classes that can be given again as they were stored."""
    if stored.get("mode") == "ensemble":  # whose settings are lists
        return {}
    names = {name for options in classes for name in options.names()}
    names -= {"labels", "system"}  # which are stored as digests, as the user's own template is
    if stored.get("template") not in BUILT_IN_TEMPLATES:
        names.discard("template")
    if stored.get("temperature") is None:  # no path was sampled
        names.discard("n_paths")
    return {name: stored[name] for name in names & stored.keys()}


def _in_words(name: str, value: Any) -> str:
    if name == "parts" and (kind := registry.find(value)):
        return kind.description
    if (name, value) == ("mode", "check"):
        return "checks of given replies"
    return f"{name}={value!r}"
