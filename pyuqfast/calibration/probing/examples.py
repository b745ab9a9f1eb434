"""What a probe is fitted on: for each graded question, its paths' hidden rows and grades."""

import hashlib
import io
import json
import os
import sqlite3
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_DEPTHS = (0.375, 0.5, 0.625, 0.75, 0.875)  # the shares of a model's layers that are tried


def candidate_layers(depth: int) -> list[int]:
    return sorted({min(max(round(share * depth), 1), depth - 1) for share in _DEPTHS})


class Example(NamedTuple):
    """A question or a field, with the paths that answer it; or one sentence."""

    question: str
    mean: float  # what the probe is compared with. For a sentence it is the `support`.
    rows: NDArray[np.float32]  # [paths, spans, layers x hidden size]
    right: NDArray[np.bool_]
    voted: NDArray[np.bool_]  # whether it gave the voted answer


class Journal:
    """Keeps examples as they are made, so that a fit which is cut off can go on.

    An example is filed under all that it depends on, so a journal never mixes two kinds of them.
    """

    def __init__(self, path: str | os.PathLike[str] | None, settings: dict[str, Any]) -> None:
        self._settings = settings
        try:  # SQLite takes "" for a temporary file
            self._file = sqlite3.connect(path or "", isolation_level=None)
            self._file.execute("PRAGMA synchronous = NORMAL")
            self._file.execute("CREATE TABLE IF NOT EXISTS examples_1 (key PRIMARY KEY, arrays)")
        except sqlite3.Error as error:
            raise ValueError(f"{path} cannot be a probe's journal ({error}): remove it.") from None

    def key(self, *inputs: object) -> str:
        text = json.dumps([self._settings, inputs], sort_keys=True, default=repr)
        return hashlib.sha256(text.encode()).hexdigest()

    def get(self, key: str) -> list[Example] | None:
        found = self._file.execute("SELECT arrays FROM examples_1 WHERE key = ?", [key]).fetchone()
        if found is None:
            return None
        arrays = list(np.load(io.BytesIO(found[0])).values())
        size = len(Example._fields)
        each = (arrays[i : i + size] for i in range(0, len(arrays), size))
        return [Example(str(question), float(mean), *rest) for question, mean, *rest in each]

    def put(self, key: str, examples: list[Example]) -> None:
        data = io.BytesIO()
        np.savez(data, *(array for example in examples for array in example))
        try:
            self._file.execute("REPLACE INTO examples_1 VALUES (?, ?)", [key, data.getvalue()])
        except sqlite3.Error as error:
            raise OSError(f"The probe's journal cannot be written: {error}.") from None

    def close(self) -> None:
        self._file.close()
