"""Brings what an earlier release stored up to date. Every reader of a file calls this."""

from typing import Any

from pyuqfast import registry
from pyuqfast._digests import digest_of_input
from pyuqfast.estimate import least_confidence
from pyuqfast.options import Answers, Deciding, Options, Prompts, Role, Sampling, Scoring
from pyuqfast.records import model_identity

VERSION = 2  # of settings. Those that name none are of version 1.
# Each of these settings has been stored from the start, so it shows that its class was in use.
_CLASS_BY_SETTING: dict[str, type[Options]] = {
    "answer_type": Answers,
    "template": Prompts,
    "mode": Scoring,
    "temperature": Sampling,
}


def settings(stored: dict[str, Any]) -> dict[str, Any]:
    """An option that old settings do not name was at its default."""
    if not stored or "version" in stored:
        return stored
    defaults: dict[str, Any] = {}
    for shown_by, options in _CLASS_BY_SETTING.items():
        if shown_by in stored:
            for name in options.names(without=list(Role)):
                defaults[name] = options.model_fields[name].default
    if "answer_type" in stored:
        defaults |= {"source": None, "probe": None, "parts": registry.default().name}

    current = defaults | stored | {"version": VERSION}
    if stored.get("mode") == "ensemble":  # a setting that no member uses was a list of None
        for name, value in stored.items():
            if isinstance(value, list) and not any(value):
                current[name] = None
    return model_identity.upgraded(current)


def _with_its_settings(stored: dict[str, Any]) -> dict[str, Any]:
    """Upgrade a result or a policy, first as its own kind needs."""
    old = stored.get("settings")
    if not old or "version" in old:
        return stored
    if kind := registry.find(old.get("parts")):
        stored = kind.upgraded(stored)
    return stored | {"settings": settings(stored["settings"])}


def result(stored: dict[str, Any]) -> dict[str, Any]:
    """A line of an earlier release shows its input only by what it kept of that."""
    if not stored.get("input_digest") and (stored.get("question") or stored.get("context_digest")):
        kept = [stored.get(name) for name in ("question", "reply", "context_digest")]
        asked = (stored.get("settings") or {}).get("questions")
        stored = stored | {"input_digest": digest_of_input(*kept, asked)}
    return _with_its_settings(stored)


def policy(stored: dict[str, Any]) -> dict[str, Any]:
    """Earlier releases let a threshold fall below the least confidence."""
    current = dict(stored)
    for name in "threshold", "record_threshold":
        if stored.get(name) is not None:
            current[name] = max(stored[name], least_confidence(stored["risk"]))
    return _with_its_settings(current)


def probe_settings(stored: dict[str, Any]) -> dict[str, Any]:
    """A probe that does not name its limit on tokens had the default of its day."""
    return {"max_new_tokens": 256} | settings(stored)


def sidecar(stored: dict[str, Any]) -> dict[str, Any]:
    current = Deciding().settings() | {"checker": None} | settings(stored)
    current["weighted"] = bool(stored.get("weighted"))
    current["template"] = None if stored.get("template") == "none" else stored.get("template")
    if stored.get("policy"):
        current["policy"] = policy(stored["policy"])
    return current
