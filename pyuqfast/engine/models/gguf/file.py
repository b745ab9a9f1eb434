"""A GGUF file's metadata, and where its tensors lie. The file is mapped, and never read whole.

The readers of gguf and of transformers do not serve here. The first takes seconds over a
vocabulary, and the second refuses Q5_0, which a Q4_K_M file falls back to.
"""

import math
import mmap
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from pyuqfast.errors import ModelFileError

_NUMBERS = dict(zip([*range(8), 10, 11, 12], "BbHhIif?Qqd", strict=True))  # by their type's number
_SIZE = struct.Struct("<Q")
_STRING = 8
_ARRAY = 9
_MOST_DIMENSIONS = 4
_UNREADABLE = KeyError, OverflowError, RecursionError, struct.error


class Entry(NamedTuple):
    """A tensor. Its shape is in torch's order."""

    shape: tuple[int, ...]
    type: GGMLQuantizationType
    data: memoryview


class _Listed(NamedTuple):
    """A tensor as the header lists it."""

    name: str
    sizes: tuple[int, ...]
    type: int
    offset: int


class _Cursor:
    def __init__(self, data: mmap.mmap | bytes) -> None:
        self._data = data
        self.at = 0

    def numbers(self, code: str, count: int = 1) -> tuple[Any, ...]:
        layout = f"<{count}{code}"
        values = struct.unpack_from(layout, self._data, self.at)
        self.at += struct.calcsize(layout)
        return values

    def count(self) -> int:
        """Read how many bytes or items follow, which cannot be more than the file has left."""
        (count,) = struct.unpack_from("<Q", self._data, self.at)
        self.at += 8
        if count > len(self._data) - self.at:
            raise OverflowError
        return count

    def string(self) -> str:
        size = self.count()
        self.at += size
        return self._data[self.at - size : self.at].decode(errors="replace")

    def strings(self, count: int) -> list[str]:
        """A vocabulary has up to a million of them, so this loop makes no calls of our own."""
        data = self._data
        at = self.at
        found = []
        for _ in range(count):
            start = at + 8
            at = start + _SIZE.unpack_from(data, at)[0]
            if at > len(data):
                raise OverflowError
            found.append(data[start:at].decode(errors="replace"))
        self.at = at
        return found

    def value(self, kind: int) -> Any:
        if kind != _ARRAY:
            return self.string() if kind == _STRING else self.numbers(_NUMBERS[kind])[0]
        (kind,) = self.numbers("I")
        count = self.count()
        if kind in _NUMBERS:
            return list(self.numbers(_NUMBERS[kind], count))
        if kind == _STRING:
            return self.strings(count)
        return [self.value(kind) for _ in range(count)]

    def tensor(self) -> _Listed:
        name = self.string()
        (dimensions,) = self.numbers("I")
        sizes = self.numbers("Q", dimensions)
        return _Listed(name, sizes, *self.numbers("I"), *self.numbers("Q"))


def damaged(path: object, cause: str) -> ValueError:
    return ModelFileError(f"{path} is damaged, since {cause}: download it again.")


@contextmanager
def header_faults(name: str) -> Iterator[None]:
    """Refuse a file whose settings cannot be built on, whatever error a library raises for it."""
    try:
        yield
    except (MemoryError, ModelFileError, OSError):
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {' '.join(str(error).split()):.200}"
        raise ModelFileError(f"{name} has settings that do not fit together ({cause}).") from error


def _settings(cursor: _Cursor, path: object) -> tuple[dict[str, Any], int]:
    """Read a file's metadata, and the number of its tensors."""
    _, version = cursor.numbers("I", 2)
    if version not in (2, 3):
        raise ModelFileError(f"{path} is of GGUF version {version}, and we read 2 and 3.")
    tensor_count = cursor.count()
    key_count = cursor.count()
    settings = {}
    for _ in range(key_count):
        key = cursor.string()
        if key in settings or not key:
            raise damaged(path, f"it has the setting {key!r:.80} twice, or one with no name")
        settings[key] = cursor.value(*cursor.numbers("I"))
    return settings, tensor_count


class GgufFile:
    """Of one file, or of all the parts of a split one."""

    def __init__(self, parts: Sequence[Path]) -> None:
        self.metadata: dict[str, Any] = {}
        self.tensors: dict[str, Entry] = {}
        for path in reversed(parts):  # the first has the last word
            try:
                self._read(path)
            except _UNREADABLE:
                raise ModelFileError(
                    f"{path} is cut short or damaged: download it again."
                ) from None

        count = self.metadata.get("split.count", 0)
        if not isinstance(count, int):
            raise damaged(parts[0], "its number of parts is no number")
        if count > len(parts):
            raise ModelFileError(
                f"{parts[0]} is one of {count} parts: give them back their names, "
                f"which end in -00001-of-{count:05}.gguf and so on."
            )

    @classmethod
    def from_start(cls, data: bytes, name: str) -> "GgufFile":
        """Read the settings alone, from a file's first bytes."""
        file = cls([])
        try:
            file.metadata, _ = _settings(_Cursor(data), name)
        except _UNREADABLE:
            raise ModelFileError(
                f"The first {len(data):,} bytes of {name} do not hold all of its settings: "
                "download it, and give its path."
            ) from None
        return file

    @property
    def architecture(self) -> str:
        return str(self.metadata.get("general.architecture", ""))

    def _read(self, path: Path) -> None:
        with path.open("rb") as file:
            if file.read(4) != b"GGUF":
                raise ModelFileError(
                    f"{path} is not a GGUF file. For other kinds, give the model's folder."
                )
            data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)  # torch wants it writable
        cursor = _Cursor(data)
        own, tensor_count = _settings(cursor, path)
        self.metadata |= own

        alignment = own.get("general.alignment", 32)
        if type(alignment) is not int or alignment < 1 or alignment & (alignment - 1):
            raise damaged(path, f"its alignment, {alignment!r:.40}, is no power of two")
        table = [cursor.tensor() for _ in range(tensor_count)]
        start = cursor.at + -cursor.at % alignment
        self._add_tensors(path, table, memoryview(data)[start:], alignment)

    def _add_tensors(
        self, path: Path, table: list[_Listed], data: memoryview, alignment: int
    ) -> None:
        """Each must begin where the one before it ends, as llama.cpp demands too."""
        expected = 0
        for name, sizes, kind, offset in sorted(table, key=lambda tensor: tensor.offset):
            if kind not in GGML_QUANT_SIZES:
                raise ModelFileError(
                    f"{path} holds {name} in type {kind}, which the gguf package does not know."
                )
            block, block_bytes = GGML_QUANT_SIZES[GGMLQuantizationType(kind)]
            if name in self.tensors:
                raise damaged(path, f"it holds {name} twice")
            if not (0 < len(sizes) <= _MOST_DIMENSIONS and all(sizes)) or sizes[0] % block:
                raise damaged(path, f"{name} has the impossible shape {sizes!s:.80}")
            if offset != expected:
                fault = (
                    "is not aligned" if offset % alignment else "overlaps another, or leaves a gap"
                )
                raise damaged(path, f"{name} {fault}")

            end = offset + math.prod(sizes) // block * block_bytes
            if end > len(data):
                raise ModelFileError(
                    f"{path} is cut short: {name} lacks {end - len(data):,} bytes. "
                    "Download it again."
                )
            self.tensors[name] = Entry(sizes[::-1], GGMLQuantizationType(kind), data[offset:end])
            expected = end + -end % alignment

    def setting(self, name: str, default: Any = None) -> Any:
        """Return a setting of the file's architecture."""
        return self.metadata.get(f"{self.architecture}.{name}", default)
