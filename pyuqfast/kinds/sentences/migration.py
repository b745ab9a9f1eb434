"""Up to release 0.3, a sentence's `support` was what is now its gain, and there was no checker."""

from typing import Any

from pyuqfast.kinds.sentences import support


def with_support_from_0_to_1(stored: dict[str, Any]) -> dict[str, Any]:
    """Upgrade a result or a policy of such a release. 0.25 is still the limit of doubt."""
    current = stored | {"settings": stored["settings"] | {"checker": None}}
    if "weights" in stored:
        weights = stored["weights"].items()
        current["weights"] = {"gain" if name == "support" else name: x for name, x in weights}
        return current

    current["measures"] = _rescaled(stored["measures"])
    current["sentences"] = [_rescaled(sentence) for sentence in stored["sentences"]]
    return current


def _rescaled(numbers: dict[str, Any]) -> dict[str, Any]:
    gain = numbers.get("support")
    if not isinstance(gain, (int, float)):
        return numbers
    rescaled = numbers | {"support": support.of_gain(gain)}
    if "measures" in numbers:
        rescaled["measures"] = numbers["measures"] | {"gain": gain}
    return rescaled
