"""Where results go. A file that was cut off at any byte resumes at its last whole line."""

import itertools
import json
import os
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Self

from pyuqfast.records import sidecar
from pyuqfast.records.rows import Record
from pyuqfast.records.sidecar import Sidecar
from pyuqfast.records.tally import Tally

SYNC_EVERY = 16  # records
_LEAST_SYNC_SECONDS = 0.1  # a sync may take as long as a hundred records with no model do

_LINE_START = b'{"schema": '


class Counts(Counter[str]):
    def add(self, line: dict[str, Any]) -> None:
        self.update(["records", line["status"]])
        if line.get("correct") is not None:
            self.update(graded=1, correct=int(line["correct"]))


def encoded(line: dict[str, Any]) -> bytes:
    return json.dumps(line, allow_nan=False).encode() + b"\n"


class OutputFile:
    def __init__(self, path: Path) -> None:
        self._path, self.counts = path, Counts()
        self._file = path.open("ab", buffering=0)
        self._streamed: Tally | None = None
        self._next_sync = 0.0
        try:
            sidecar.lock(self._file.fileno(), path)
            begun = os.fstat(self._file.fileno()).st_size > 0
            self.sidecar = Sidecar(path.with_name(f"{path.name}.run.json"), path, begun=begun)
        except BaseException:
            self._file.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._file:
            os.fsync(self._file.fileno())

    def remaining(self, records: Iterator[Record], whole: Tally | None) -> Iterator[Record]:
        """Check the input and the results so far, and return the records that have no result.

        `whole` describes a file. A stream cannot be read twice, so there the sidecar describes the
        records that have results, and is saved ahead of them.
        """
        self.sidecar.agree_on_input(whole)
        seen, self._whole_lines = Tally(), 0
        with self._path.open("rb") as file:
            # After a power cut, a stream's results may be ahead of the sidecar. Those are redone.
            covered = None if whole else (self.sidecar.get("streamed") or {}).get("records")
            for line in itertools.islice(self._results(file), covered):
                record = next(records, None)
                if record is None or record.id != line["id"]:
                    raise self.sidecar.refusal("other input, or was edited since")
                seen.add(record)
                self.counts.add(line)
        if not whole:
            written = self.sidecar.get("streamed") or seen.state()
            ahead = list(itertools.islice(records, max(written["records"] - seen.records, 0)))
            self._streamed = seen.copy()
            for record in ahead:
                seen.add(record)
            if not seen.matches(written):
                raise self.sidecar.refusal("other input")
            records = itertools.chain(ahead, records)
        return records

    def _results(self, file: Iterable[bytes]) -> Iterator[dict[str, Any]]:
        """Only the last line may be torn, and a first line must at least begin as ours do."""
        for text, following in itertools.pairwise(itertools.chain(file, [b""])):
            try:
                line = json.loads(text)
                intact = text.endswith(b"\n") and {"schema", "id", "status"} <= line.keys()
            except (AttributeError, RecursionError, ValueError):
                intact = False
            if intact:
                self._whole_lines += len(text)
                yield line
            elif following or not (
                self._whole_lines or _LINE_START.startswith(text[:11].rstrip(b"\0"))
            ):
                number = self.counts["records"] + 1
                raise ValueError(
                    f"{self._path}, line {number} is no result: choose another --output."
                )

    def begin(self) -> None:
        """Call once every check has passed. Until then nothing is changed."""
        self.sidecar.save()
        self._file.truncate(self._whole_lines)

    def write(self, record: Record, line: dict[str, Any]) -> None:
        if self._streamed:
            self._streamed.add(record)
            if self._streamed.records > (self.sidecar.get("streamed") or {"records": 0})["records"]:
                self.sidecar.set("streamed", self._streamed.state())
                self.sidecar.update_in_place()
        data = encoded(line)
        try:
            while data:
                data = data[self._file.write(data) :]
            self.counts.add(line)
            if self.counts["records"] % SYNC_EVERY == 0 and time.monotonic() >= self._next_sync:
                os.fsync(self._file.fileno())
                self._next_sync = time.monotonic() + _LEAST_SYNC_SECONDS
        except OSError as error:
            raise sidecar.cannot_write(self._path, error) from None


class OutputStream:
    """Standard output, a pipe or a device, which cannot be resumed."""

    sidecar = None

    def __init__(self, file: Any) -> None:
        self._file, self.counts = file, Counts()

    def remaining(self, records: Iterator[Record], whole: Tally | None) -> Iterator[Record]:
        return records

    def begin(self) -> None:
        """There is nothing to prepare."""

    def write(self, record: Record, line: dict[str, Any]) -> None:
        self._file.write(encoded(line).decode())
        self._file.flush()
        self.counts.add(line)
