"""A run's output as a folder of files, each of which appears whole or not at all."""

import itertools
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, Self

from pyuqfast.records import sidecar
from pyuqfast.records.output import Counts, encoded
from pyuqfast.records.results import SHARDS
from pyuqfast.records.rows import Row
from pyuqfast.records.sidecar import Sidecar
from pyuqfast.records.source import Source

_FEWEST_RECORDS = 16  # in a shard
_MOST_RECORDS = 1024
_SHARDS_WANTED = 64  # so that a small input still spreads over the actors


class Shard(NamedTuple):
    number: int
    first: int  # the number of its first row in the input
    rows: list[Row]


class OutputFolder:
    def __init__(self, path: Path) -> None:
        if path.exists() and not path.is_dir():
            raise ValueError(
                f"{path} is a file, and --ray writes a folder: choose another --output."
            )
        path.mkdir(exist_ok=True)
        self.counts = Counts()
        self._path = path
        self._descriptor = os.open(path, os.O_RDONLY)
        try:
            sidecar.lock(self._descriptor, path)
            names = [file.name for file in path.iterdir() if not file.name.startswith(".")]
            self.sidecar = Sidecar(path / "run.json", path, begun=names not in ([], ["run.json"]))
        except BaseException:
            os.close(self._descriptor)
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self._descriptor)

    def _shard(self, number: int) -> Path:
        return self._path / SHARDS.replace("*", f"{number:08}")

    def remaining(self, source: Source) -> Iterator[Shard]:
        """Check the input, count the results so far, and return the shards that are missing."""
        assert source.tally
        total = source.tally.count
        size = min(max(total // _SHARDS_WANTED, _FEWEST_RECORDS), _MOST_RECORDS)
        self.sidecar.agree_on_input(source)
        self.sidecar.agree({"shard_size": size})

        done = set()
        for number, start in enumerate(range(0, total, size)):
            if not self._shard(number).exists():
                continue
            *lines, torn = self._shard(number).read_bytes().split(b"\n")
            if len(lines) == min(size, total - start) and not torn:
                done.add(number)
                for line in lines:
                    self.counts.add(json.loads(line))

        rows = source.rows()
        batches = enumerate(iter(lambda: list(itertools.islice(rows, size)), []))
        return (
            Shard(number, number * size, some) for number, some in batches if number not in done
        )

    def write(self, number: int, lines: list[dict[str, Any]]) -> None:
        self.sidecar.save()
        sidecar.write_whole(self._shard(number), b"".join(map(encoded, lines)))
        for line in lines:
            self.counts.add(line)
