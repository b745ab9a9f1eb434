"""The fallback's estimates of a run, kept as they come, so that a resumed run pays for none twice.

Results are written in order. An estimate may therefore wait long for its line.
"""

import contextlib
import json
import threading
from pathlib import Path
from typing import NamedTuple

from pyuqfast.estimate import Estimate
from pyuqfast.records.results import from_line


def receipts_of(output: Path) -> Path:
    return output.with_name(f"{output.name}.fallback")


class Receipts:
    """A file beside the output, which is removed once the run has finished.

    `run` is a digest of the run's settings. The receipts of any other run are not read.
    """

    def __init__(self, output: Path, run: str) -> None:
        self._run = run
        self._path = receipts_of(output)
        self._lock = threading.Lock()
        self._known: dict[str, bytes] = {}
        with contextlib.suppress(FileNotFoundError), self._path.open("rb") as file:
            for line in file:
                key, _, text = line.partition(b"\t")
                self._known[key.decode(errors="replace")] = text

    def read(self, key: str) -> Estimate | None:
        if text := self._known.pop(f"{self._run} {key}", None):
            with contextlib.suppress(ValueError):  # The line is torn.
                return from_line(json.loads(text)).estimate
        return None

    def write(self, key: str, estimate: Estimate) -> None:
        # A line begins by ending the one before it, which may be torn.
        line = f"\n{self._run} {key}\t{json.dumps(estimate.to_dict())}"
        with self._lock, self._path.open("ab") as file:
            file.write(line.encode())

    def remove(self) -> None:
        self._path.unlink(missing_ok=True)


class Receipt(NamedTuple):
    """The place of one record among the receipts."""

    receipts: Receipts
    key: str

    def read(self) -> Estimate | None:
        return self.receipts.read(self.key)

    def write(self, estimate: Estimate) -> None:
        self.receipts.write(self.key, estimate)
