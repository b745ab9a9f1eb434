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
from pyuqfast.records.entries import Entry
from pyuqfast.records.receipts import receipts_of
from pyuqfast.records.sidecar import Sidecar
from pyuqfast.records.source import Source
from pyuqfast.records.tally import Tally

SYNC_EVERY = 16  # records
_LEAST_SYNC_SECONDS = 0.1  # a sync may take as long as a hundred records with no model do
_LINE_START = b'{"schema": '


class Counts(Counter[str]):
    """The numbers of `records`, of each status, and of those that are `graded` and `correct`."""

    def add(self, line: dict[str, Any]) -> None:
        self.update(["records", line["status"]])
        self.update(escalated=int(bool(line.get("escalated"))))
        self.update(abstained=int(bool(line.get("abstain")) and line["status"] == "ok"))
        if line.get("correct") is not None:
            self.update(graded=1, correct=int(line["correct"]))


def encoded(line: dict[str, Any]) -> bytes:
    return json.dumps(line, allow_nan=False).encode() + b"\n"


def sidecar_of(output: Path) -> Path:
    return output.with_name(f"{output.name}.run.json")


class OutputFile:
    def __init__(self, path: Path) -> None:
        self.counts = Counts()
        self._path = path
        # A fallback may have been paid before the first result was written.
        was_paid = path.exists() and receipts_of(path).exists() and sidecar_of(path).exists()
        self._file = path.open("ab", buffering=0)
        self._intact_bytes = 0
        self._streamed: Tally | None = None  # of the rows that have results, for a stream
        self._next_sync = 0.0
        try:
            sidecar.lock(self._file.fileno(), path)
            begun = os.fstat(self._file.fileno()).st_size > 0 or was_paid
            self.sidecar = Sidecar(sidecar_of(path), path, begun=begun)
        except BaseException:
            self._file.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._file:
            os.fsync(self._file.fileno())

    def remaining(self, source: Source) -> Iterator[Entry]:
        """Check the input and the results so far, and return the entries that have no result."""
        self.sidecar.agree_on_input(source)
        entries = source.entries()
        if source.tally is None:
            return self._remaining_of_a_stream(source, entries)
        for _ in self._finished(entries, None):
            pass
        return entries

    def _remaining_of_a_stream(self, source: Source, entries: Iterator[Entry]) -> Iterator[Entry]:
        """A stream cannot be read twice, so the sidecar describes the rows that have results.

        It is saved ahead of them. After a power cut the results may still be ahead of the sidecar,
        and those are done again.
        """
        written = self.sidecar.get("streamed")
        seen = Tally(source.columns, written, is_a_stream=True)
        for entry in self._finished(entries, written and written["records"]):
            seen.add(entry.inputs.row)
        self._streamed = seen.copy()
        if not written:
            return entries

        ahead = list(itertools.islice(entries, max(written["records"] - seen.count, 0)))
        for entry in ahead:
            seen.add(entry.inputs.row)
        if not seen.matches(written):
            raise self.sidecar.refusal("other input")
        return itertools.chain(ahead, entries)

    def _finished(self, entries: Iterator[Entry], most: int | None) -> Iterator[Entry]:
        """Take the entries that the file has results for, and count those results."""
        with self._path.open("rb") as file:
            for line in itertools.islice(self._results(file), most):
                entry = next(entries, None)
                if entry is None or entry.id != line["id"]:
                    raise self.sidecar.refusal("other input, or was edited since")
                self.counts.add(line)
                yield entry

    def _results(self, file: Iterable[bytes]) -> Iterator[dict[str, Any]]:
        """Yield the results. Only the last line may be torn, and the first must begin as ours."""
        for text, following in itertools.pairwise(itertools.chain(file, [b""])):
            if line := _whole_result(text):
                self._intact_bytes += len(text)
                yield line
                continue
            begins_as_ours = _LINE_START.startswith(text[: len(_LINE_START)].rstrip(b"\0"))
            if following or not (self._intact_bytes or begins_as_ours):
                place = f"{self._path}, line {self.counts['records'] + 1}"
                raise ValueError(f"{place} is no result: choose another --output.")

    def begin(self) -> None:
        """Call this once every check has passed. Until then nothing is changed."""
        self.sidecar.save()
        self._file.truncate(self._intact_bytes)

    def write(self, entry: Entry, line: dict[str, Any]) -> None:
        if self._streamed:
            self._streamed.add(entry.inputs.row)
            written = self.sidecar.get("streamed")
            if not written or self._streamed.count > written["records"]:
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


def _whole_result(text: bytes) -> dict[str, Any] | None:
    try:
        line = json.loads(text)
    except (RecursionError, ValueError):
        return None
    is_ours = isinstance(line, dict) and line.keys() >= {"schema", "id", "status"}
    return line if is_ours and text.endswith(b"\n") else None


class OutputStream:
    """Standard output, a pipe or a device, which cannot be resumed."""

    sidecar = None

    def __init__(self, file: Any) -> None:
        self.counts = Counts()
        self._file = file

    def remaining(self, source: Source) -> Iterator[Entry]:
        return source.entries()

    def begin(self) -> None:
        """There is nothing to prepare."""

    def write(self, entry: Entry, line: dict[str, Any]) -> None:
        self._file.write(encoded(line).decode())
        self._file.flush()
        self.counts.add(line)
