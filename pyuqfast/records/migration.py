"""Brings settings that an earlier release stored up to date. Every reader of a file calls this."""

from collections.abc import Mapping
from itertools import zip_longest
from typing import Any

from pyuqfast._digests import digest_of_input
from pyuqfast.estimate import least_confidence
from pyuqfast.kinds.sentences import support
from pyuqfast.options import Answers, Deciding, Options, Prompts, Role, Sampling, Scoring

VERSION = 2  # of settings. Those that name none are of version 1.
# Each of these settings has been stored from the start, so it shows that its class was in use.
_CLASS_BY_SETTING: dict[str, type[Options]] = {
    "answer_type": Answers,
    "template": Prompts,
    "mode": Scoring,
    "temperature": Sampling,
}
# Earlier releases did not record these. Their files are checked by `weights_sample` alone.
NOT_IN_OLD_FILES = ("weights", "tokenizer_digest")
SAMPLE_OF_WEIGHTS = "weights_sample"
# The other digests that `eb3f300` gave a model, with spaces between them. Most models have none.
FORMER_WEIGHTS = "former_weights"


def needs_sample(stored: Mapping[str, Any]) -> bool:
    """Whether these settings know their model only by the digest of a sample of its weights."""
    return bool(stored.get(SAMPLE_OF_WEIGHTS) and not stored.get("weights"))


def lacks_sample(settings: Mapping[str, Any]) -> bool:
    return bool(settings.get("weights") and not settings.get(SAMPLE_OF_WEIGHTS))


def is_renamed(name: str, first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    """Whether the setting is a model's digest, and the two sides have digests of one model."""
    if name != "weights":
        return False
    one, other = map(_digests, (first, second))
    return len(one) == len(other) > 0 and all(map(set.intersection, one, other))


def _digests(settings: Mapping[str, Any]) -> list[set[str]]:
    """Of each model, since an ensemble has several."""
    both = zip_longest(*(_listed(settings.get(name)) for name in ("weights", FORMER_WEIGHTS)))
    return [{own, *(former or "").split()} for own, former in both]


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []


def settings(stored: dict[str, Any]) -> dict[str, Any]:
    """Of a result or a policy. An option that they do not name was at its default."""
    if not stored or "version" in stored:
        return stored
    current = stored | {"version": VERSION}
    if stored.get("mode") == "ensemble":  # a setting that no member uses was a list of None
        current |= {n: None for n, x in stored.items() if isinstance(x, list) and not any(x)}
    for name, kind in _CLASS_BY_SETTING.items():
        if name in stored:
            fields = kind.model_fields
            current = {n: fields[n].default for n in kind.names(without=[*Role])} | current
    if "answer_type" in stored:
        current = {"source": None, "probe": None, "parts": "answer"} | current
    if _has_support_in_nats(stored):
        current["checker"] = None
    is_local = current.get("source") not in ("server", "completions")
    if (
        is_local
        and stored.get("weights")
        and "weights_sample" not in stored
        and not _is_full(stored)
    ):
        current["weights_sample"] = current.pop("weights")
    return current


def _is_full(stored: dict[str, Any]) -> bool:
    """The digest of all the weights is longer than that of a sample."""
    return len(str(_listed(stored["weights"])[0])) > 16


def probe_settings(stored: dict[str, Any]) -> dict[str, Any]:
    """A probe that does not name its limit on tokens had the default of its day."""
    return {"max_new_tokens": 256} | settings(stored)


def policy(stored: dict[str, Any]) -> dict[str, Any]:
    """In version 1, a sentence's `support` was what is now its gain.

    Earlier releases also let a threshold fall below the least confidence.
    """
    for name in "threshold", "record_threshold":
        if stored.get(name) is not None:
            stored = stored | {name: max(stored[name], least_confidence(stored["risk"]))}
    if questions := stored.get("questions"):
        questions = {
            digest: {use: {"unseen": []} | model for use, model in models.items()}
            for digest, models in questions.items()
        }
        stored = stored | {"questions": questions}
    if _has_support_in_nats(stored["settings"]):
        weights = {
            "gain" if name == "support" else name: x for name, x in stored["weights"].items()
        }
        stored = stored | {"weights": weights}
    return stored | {"settings": settings(stored["settings"])}


def input_digest(stored: dict[str, Any]) -> str | None:
    """A result line of an earlier release shows its input only by what it kept of that."""
    if stored.get("input_digest") or not (stored.get("question") or stored.get("context_digest")):
        return stored.get("input_digest")
    questions = (stored.get("settings") or {}).get("questions")
    kept = [stored.get(name) for name in ("question", "reply", "context_digest")]
    return digest_of_input(*kept, questions)


def result(stored: dict[str, Any]) -> dict[str, Any]:
    """Such a `support` goes onto today's scale, where 0.25 is still the limit of doubt."""
    if not _has_support_in_nats(stored.get("settings") or {}):
        return stored

    def scaled(one: Any) -> Any:
        if not isinstance(gain := one.get("support"), (int, float)):
            return one
        return (
            one
            | {"support": support.of_gain(gain)}
            | ({"measures": one["measures"] | {"gain": gain}} if "measures" in one else {})
        )

    return stored | {
        "sentences": [*map(scaled, stored["sentences"])],
        "measures": scaled(stored["measures"]),
    }


def _has_support_in_nats(stored: dict[str, Any]) -> bool:
    return stored.get("mode") == "sentences" and "version" not in stored


def sidecar(stored: dict[str, Any]) -> dict[str, Any]:
    current = settings(stored)
    current = Deciding().settings() | {"checker": None} | current
    current["weighted"] = bool(stored.get("weighted"))
    current["template"] = None if stored.get("template") == "none" else stored.get("template")
    if stored.get("policy"):
        current["policy"] = policy(stored["policy"])
    return current
