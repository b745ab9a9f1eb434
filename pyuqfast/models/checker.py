"""The NLI model that checks sentences. It loads at first use, and serves one job at a time."""

import threading
from collections.abc import Sequence
from typing import Any

from pyuqfast import config


class LazyChecker:
    """`model` is the scorer's, whose device it shares. With none, it takes any GPU."""

    def __init__(self, name: str, model: Any = None) -> None:
        self.name, self._model, self._lock = name, model, threading.Lock()
        self.knows_only_english = name == config.DEFAULT_CHECKER
        self._nli: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return LazyChecker, (self.name, self._model)

    def read(self, pairs: Sequence[tuple[str, str]]) -> list[tuple[float, float]]:
        if not pairs:
            return []
        with self._lock:
            self._nli = self._nli or self._load()
            return self._nli.logprobs(pairs, truncation="only_first")

    def _load(self) -> Any:
        from pyuqfast.models import loading
        from pyuqfast.models.checker_model import CheckerModel

        return CheckerModel(self.name, loading.checked_device(self._model and self._model.device))
