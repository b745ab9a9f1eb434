"""What a probe is fitted on: for each graded question, its paths' hidden rows and grades."""

import hashlib
import io
import json
import os
import sqlite3
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pyuqfast.engine.requests import Job
from pyuqfast.estimate import Estimate
from pyuqfast.kinds.answer.grading import Gold
from pyuqfast.kinds.sentences.long_reply import LongReply
from pyuqfast.method.groups import Group
from pyuqfast.method.probe_values import hidden_means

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


def example_of(group: Group, estimate: Estimate, gold: Gold) -> Job[Example]:
    """Call it in the job that made `estimate`, whose tokens are then still forwarded."""
    answered = [i for i, path in enumerate(estimate.paths) if path.answer is not None]
    paths = [estimate.paths[i] for i in answered]
    rows = np.empty((0, 0, 0), np.float32)
    if answered:
        own = [group.paths[i] for i in answered]
        # A path that was given its label has that in the estimate alone.
        own = [
            x if x.found else x.with_label(str(p.answer)) for x, p in zip(own, paths, strict=True)
        ]
        rows = yield from hidden_means(group.reader, own)
    right = [gold.accepts(Estimate(answer=path.answer, paths=(path,))) for path in paths]
    voted = [path.answer == estimate.answer for path in paths]
    asked = group.reader.prompt.asked
    return Example(asked, estimate.mean or 0.0, rows, np.array(right, bool), np.array(voted, bool))


def example_of_field(group: Group, estimate: Estimate, gold: str) -> Job[Example]:
    """`gold` is the right value's JSON text. Paths that are alike up to the field count once."""
    distinct = {(tuple(p.stem), p.answer): p for p in group.paths if p.stem}
    paths = [*distinct.values()]
    rows = (yield from hidden_means(group.reader, paths)) if paths else np.empty((0, 0, 0))
    right, voted = (np.array([p.answer == x for p in paths], bool) for x in (gold, estimate.answer))
    return Example(group.reader.prompt.asked, estimate.mean or 0.0, np.array(rows), right, voted)


def examples_of_sentences(
    reply: LongReply, estimate: Estimate, right: list[bool]
) -> Job[list[Example]]:
    """A sentence is known by its context, so that a context stays in one fold."""
    rows = (yield from reply.hidden_means()) if reply.judged else ()
    return [
        Example(
            reply.context,
            estimate.sentences[i].support or 0.0,
            row[None, None],
            np.array([right[i]]),
            np.array([True]),
        )
        for i, row in zip(reply.judged, rows, strict=True)
    ]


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
        arrays, size = [*np.load(io.BytesIO(found[0])).values()], len(Example._fields)
        each = (arrays[i : i + size] for i in range(0, len(arrays), size))
        return [Example(str(question), float(mean), *rest) for question, mean, *rest in each]

    def put(self, key: str, examples: list[Example]) -> None:
        np.savez(data := io.BytesIO(), *(array for example in examples for array in example))
        try:
            self._file.execute("REPLACE INTO examples_1 VALUES (?, ?)", [key, data.getvalue()])
        except sqlite3.Error as error:
            raise OSError(f"The probe's journal cannot be written: {error}.") from None

    def close(self) -> None:
        self._file.close()
