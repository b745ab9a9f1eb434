"""What shaped a result: the model, the options and the kind of request."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from pyuqfast.options import BUILT_IN_TEMPLATES, Options
from pyuqfast.records import migration

# These follow from the input of a request, and not from the options of its call.
OF_THE_INPUT = "mode", "parts", "schema", "prompt", "questions"
_NOT_COMPARED = "model", "version", migration.FORMER_WEIGHTS
_SOURCES = {None: "a local model", "server": "a model on a server", "completions": "no model"}


class Difference(NamedTuple):
    name: str
    first: str  # how each side has that setting, in words
    second: str


class Settings(Mapping[str, Any]):
    """Frozen, and of today's version. `migration.settings` brings stored ones up to that."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values = {**values, "version": migration.VERSION}

    def __getitem__(self, name: str) -> Any:
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __or__(self, more: Mapping[str, Any]) -> "Settings":
        return Settings({**self, **more})

    def difference(
        self, other: Mapping[str, Any], ignoring: Collection[str] = ()
    ) -> Difference | None:
        """The first setting that both name and that differs. A model's name does not count."""
        for name in self:
            is_compared = name in other and name not in _NOT_COMPARED and name not in ignoring
            if (
                is_compared
                and self[name] != other[name]
                and not migration.is_renamed(name, self, other)
            ):
                return Difference(name, _in_words(name, self), _in_words(name, other))
        return None

    def options(self, *kinds: type[Options]) -> dict[str, Any]:
        """Those of these classes that can be given again. A long one is stored as its digest."""
        names = {name for kind in kinds for name in kind.names()} - {"labels", "system"}
        if self.get("template") not in BUILT_IN_TEMPLATES:
            names -= {"template"}
        if self.get("temperature") is None:  # the paths were given
            names -= {"n_paths"}
        is_ensemble = self.get("mode") == "ensemble"  # whose settings are lists
        return {} if is_ensemble else {name: self[name] for name in names & self.keys()}


def _in_words(name: str, settings: Mapping[str, Any]) -> str:
    value = settings[name]
    if name == "source" and not isinstance(value, list):
        return _SOURCES.get(value, str(value))
    if name in ("weights", migration.SAMPLE_OF_WEIGHTS):
        return f"the model {settings.get('model')} (weights {value})"
    if name == "parts":
        return {"answer": "short answers", "fields": "the fields of JSON replies"}.get(value, value)
    if name == "mode" and value in ("check", "ask"):
        return {"check": "checks of given replies", "ask": "mode='ask'"}[value]
    if name == "questions":
        return f"the set of questions {value}"
    if name == "tokenizer_digest":
        return f"the tokenizer and chat template {value}"
    return f"{name}={value!r}"
