"""Compares the settings that something was fitted with to those that it is used with."""

from typing import Any, NamedTuple

from pyuqfast import migration

_SOURCES = {None: "a local model", "server": "a model on a server", "completions": "no model"}


class Difference(NamedTuple):
    name: str
    first: str  # how each side has that setting, in words
    second: str


def difference(first: dict[str, Any], second: dict[str, Any]) -> Difference | None:
    """The first setting that both name and that differs. A model's name does not count."""
    names = first.keys() & second.keys() - {"model", migration.FORMER_WEIGHTS}
    for name in sorted(names, key=[*first].index):
        if first[name] != second[name] and not migration.is_renamed(name, first, second):
            return Difference(name, _in_words(name, first), _in_words(name, second))
    return None


def _in_words(name: str, settings: dict[str, Any]) -> str:
    value = settings[name]
    if name == "source" and not isinstance(value, list):
        return _SOURCES.get(value, str(value))
    if name in ("weights", "weights_sample"):
        return f"the model {settings.get('model')} (weights {value})"
    if name == "parts":
        return {"answer": "short answers", "fields": "the fields of JSON replies"}.get(value, value)
    if name == "mode" and value in ("check", "ask"):
        return {"check": "checks of given replies", "ask": "mode='ask'"}[value]
    if name == "tokenizer_digest":
        return f"the tokenizer and chat template {value}"
    return f"{name}={value!r}"
