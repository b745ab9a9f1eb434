"""The NLI model that checks sentences. It loads at first use, and serves one job at a time."""

import threading
from collections.abc import Sequence
from typing import Any

from pyuqfast.options import DEFAULT_CHECKER


class LazyChecker:
    """`model` is the scorer's, whose device it shares. With none, it takes any GPU."""

    def __init__(self, name: str, model: Any = None) -> None:
        self.name = name
        self._model = model
        self._lock = threading.Lock()
        self.knows_only_english = name == DEFAULT_CHECKER
        self._nli: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return LazyChecker, (self.name, self._model)

    def read(self, pairs: Sequence[tuple[str, str]]) -> list[tuple[float, float | None]]:
        with self._lock:
            return self._loaded().logprobs(pairs) if pairs else []

    def fits(self, premise: str, hypothesis: str) -> bool:
        with self._lock:
            return self._loaded().fits(premise, hypothesis)

    def embeddings(self, texts: Sequence[str]) -> Any:
        with self._lock:
            return self._loaded().embeddings(texts)

    def _loaded(self) -> Any:
        self._nli = self._nli or self._load()
        return self._nli

    def _load(self) -> Any:
        from pyuqfast.engine.models import loading
        from pyuqfast.kinds.sentences.checker_model import CheckerModel

        return CheckerModel(self.name, loading.checked_device(self._model and self._model.device))
