"""How results, policies, probes and runs know their model, in this release and in earlier ones."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple, TypedDict, cast

_SOURCES = {None: "a local model", "server": "a model on a server", "completions": "no model"}
_SAMPLE_DIGITS = 16  # the digest of all the weights is longer


class ModelIdentity(TypedDict, total=False):
    """A value that is left out is unknown. An ensemble has a list of each, for its members."""

    model: Any  # its name, which is never compared
    source: Any  # None for a local model, "server", or "completions" for a log
    dtype: Any
    quantize: Any  # if it was quantised as it was loaded; its weights then have another digest
    weights: Any  # a digest of all its weights, or its name on a server or in a log
    tokenizer_digest: Any
    former_weights: Any  # the other digests that release 0.3 gave it, with spaces between them
    weights_sample: Any  # the digest of a sample of its weights, which is all that 0.1 and 0.2 had


NAMES = tuple(ModelIdentity.__annotations__)
# These say which network it is, wherever and in whatever precision it runs.
OF_THE_NETWORK = ("model", "quantize", "weights", "weights_sample", "tokenizer_digest")


class Difference(NamedTuple):
    name: str  # of the setting
    stored: str  # how each side has that setting, in words
    current: str


def among(settings: Mapping[str, Any]) -> ModelIdentity:
    return cast(ModelIdentity, {name: settings[name] for name in NAMES if name in settings})


def as_it_is_today(identity: ModelIdentity) -> dict[str, Any]:
    """Leave out the former digests, which a new file does not need."""
    return {name: value for name, value in identity.items() if name != "former_weights"}


def of_weights(
    digests: Sequence[str], sample: Callable[[], str], stored: Iterable[Mapping[str, Any]]
) -> ModelIdentity:
    """Identify local weights, so that they can be compared with each of the `stored` settings.

    `digests` begin with today's. The `sample` takes time, so it is computed only if it is needed.
    """
    identity = ModelIdentity(weights=digests[0])
    if digests[1:]:
        identity["former_weights"] = " ".join(digests[1:])
    if any(map(_has_only_a_sample, stored)):
        identity["weights_sample"] = sample()
    return identity


def difference(stored: Mapping[str, Any], current: Mapping[str, Any]) -> Difference | None:
    """Say how a stored model differs from this one. None means that it is this one."""
    for name in "source", "dtype", "weights", "weights_sample", "tokenizer_digest":
        if name not in stored or name not in current or stored[name] == current[name]:
            continue
        if name == "weights" and _share_digests(stored, current):
            continue
        return Difference(name, _in_words(name, stored), _in_words(name, current))
    return None


def can_be_compared(stored: Mapping[str, Any], current: Mapping[str, Any]) -> bool:
    lacks_the_sample = current.get("weights") and not current.get("weights_sample")
    return not (lacks_the_sample and _has_only_a_sample(stored))


def upgraded(settings: dict[str, Any]) -> dict[str, Any]:
    """The first releases stored the digest of a sample under the name `weights`."""
    is_local = settings.get("source") not in ("server", "completions")
    digests = _for_each_member(settings.get("weights"))
    if not (is_local and digests) or "weights_sample" in settings:
        return settings
    if len(str(digests[0])) > _SAMPLE_DIGITS:
        return settings
    others = {name: value for name, value in settings.items() if name != "weights"}
    return others | {"weights_sample": settings["weights"]}


def _has_only_a_sample(stored: Mapping[str, Any]) -> bool:
    return bool(stored.get("weights_sample") and not stored.get("weights"))


def _share_digests(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    ones = _all_digests(first)
    others = _all_digests(second)
    return len(ones) == len(others) > 0 and all(map(set.intersection, ones, others))


def _all_digests(settings: Mapping[str, Any]) -> list[set[str]]:
    digests = _for_each_member(settings.get("weights"))
    former = _for_each_member(settings.get("former_weights"))
    return [{own, *(others or "").split()} for own, others in zip_longest(digests, former)]


def _for_each_member(value: Any) -> list[Any]:
    if isinstance(value, list):
        return value
    return [value] if value else []


def _in_words(name: str, settings: Mapping[str, Any]) -> str:
    value = settings[name]
    if name == "source" and not isinstance(value, list):
        return _SOURCES.get(value, str(value))
    if name.startswith("weights"):
        how = f" with quantize={settings['quantize']!r}" if settings.get("quantize") else ""
        return f"the model {settings.get('model')}{how} (weights {value})"
    if name == "tokenizer_digest":
        return f"the tokenizer and chat template {value}"
    return f"{name}={value!r}"
