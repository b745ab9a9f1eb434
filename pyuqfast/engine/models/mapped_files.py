"""Notices when a file whose bytes are a model's weights is written over.

Weights are mapped from their file, and not copied. So after ``cp new.gguf model.gguf`` the model
would give other numbers under its old hash, or the process would die of SIGBUS. A file that is
replaced by ``mv`` or deleted does no harm, since the mapping keeps the old one.
"""

import bisect
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from pyuqfast.errors import ModelError

_MAPS = Path("/proc/self/maps")  # only Linux has this list


class _Stamp(NamedTuple):
    inode: int
    size: int
    written: int


def _stamp(path: Path) -> _Stamp | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return _Stamp(status.st_ino, status.st_size, status.st_mtime_ns)


def _files_under(tensors: Iterable[Tensor]) -> set[Path]:
    addresses = sorted(tensor.data_ptr() for tensor in tensors if tensor.is_cpu)
    files = set()
    mappings = _MAPS.read_text(errors="surrogateescape") if _MAPS.exists() else ""
    for line in mappings.splitlines():
        span, *_, name = line.split(maxsplit=5)
        start, end = (int(address, 16) for address in span.split("-"))
        holds_some = bisect.bisect_left(addresses, start) < bisect.bisect_left(addresses, end)
        if holds_some and name.startswith("/") and not name.startswith("/dev/"):
            files.add(Path(name))
    return files


class MappedFiles:
    def __init__(self, tensors: Iterable[Tensor], earlier: "MappedFiles | None" = None) -> None:
        """A file that the `earlier` tensors were mapped from too keeps the stamp that it had."""
        known = earlier._stamps if earlier else {}  # noqa: SLF001 (this class's own name)
        self._stamps: dict[Path, _Stamp | None] = {
            path: known.get(path) or _stamp(path) for path in _files_under(tensors)
        }

    def check(self) -> None:
        for path, before in self._stamps.items():
            now = _stamp(path)
            if before and now and now.inode == before.inode and now != before:
                raise ModelError(
                    f"{path} was written over while its weights were in use: load the model again. "
                    "To replace such a file safely, write a new one and rename it."
                )
