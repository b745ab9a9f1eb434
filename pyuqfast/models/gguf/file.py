"""A GGUF file's metadata, and where its tensors lie. The file is mapped, and never read whole.

The readers of gguf and of transformers do not serve here. The first takes seconds over a
vocabulary, and the second refuses Q5_0, which a Q4_K_M file falls back to.
"""

import math
import mmap
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

_NUMBERS = dict(zip([*range(8), 10, 11, 12], "BbHhIif?Qqd", strict=True))  # by their type's number
_STRING, _ARRAY = 8, 9


class Entry(NamedTuple):
    """A tensor. Its shape is in torch's order."""

    shape: tuple[int, ...]
    type: GGMLQuantizationType
    data: memoryview


class _Cursor:
    def __init__(self, data: mmap.mmap) -> None:
        self._data, self.at = data, 0

    def numbers(self, code: str, count: int = 1) -> tuple[Any, ...]:
        values = struct.unpack_from(layout := f"<{count}{code}", self._data, self.at)
        self.at += struct.calcsize(layout)
        return values

    def string(self) -> str:
        (size,) = struct.unpack_from("<Q", self._data, self.at)
        self.at += 8 + size
        return self._data[self.at - size : self.at].decode(errors="replace")

    def value(self, kind: int) -> Any:
        if kind != _ARRAY:
            return self.string() if kind == _STRING else self.numbers(_NUMBERS[kind])[0]
        (kind,), (count,) = self.numbers("I"), self.numbers("Q")
        if kind in _NUMBERS:
            return list(self.numbers(_NUMBERS[kind], count))
        return [self.value(kind) for _ in range(count)]


class GgufFile:
    """Of one file, or of all the parts of a split one."""

    def __init__(self, parts: Sequence[Path]) -> None:
        self.metadata: dict[str, Any] = {}
        self.tensors: dict[str, Entry] = {}
        for path in reversed(parts):  # the first has the last word
            try:
                self._read(path)
            except (KeyError, OverflowError, RecursionError, struct.error):
                raise ValueError(f"{path} is cut short or damaged: download it again.") from None
        if (count := self.metadata.get("split.count", 0)) > len(parts):
            raise ValueError(
                f"{parts[0]} is one of {count} parts: give them back their names, "
                f"which end in -00001-of-{count:05}.gguf and so on."
            )
        self.architecture: str = self.metadata.get("general.architecture", "")

    def _read(self, path: Path) -> None:
        with path.open("rb") as file:
            if file.read(4) != b"GGUF":
                raise ValueError(
                    f"{path} is not a GGUF file. For other kinds, give the model's folder."
                )
            data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)  # torch wants it writable
        cursor = _Cursor(data)
        (_, version), (tensors, keys) = cursor.numbers("I", 2), cursor.numbers("Q", 2)
        if version not in (2, 3):
            raise ValueError(f"{path} is of GGUF version {version}, and we read 2 and 3.")
        own = {cursor.string(): cursor.value(*cursor.numbers("I")) for _ in range(keys)}
        self.metadata |= own
        table: list[tuple[Any, ...]] = [
            (
                cursor.string(),
                cursor.numbers("Q", *cursor.numbers("I")),
                *cursor.numbers("I"),
                *cursor.numbers("Q"),
            )
            for _ in range(tensors)
        ]
        start = cursor.at + -cursor.at % (own.get("general.alignment") or 32)
        for name, sizes, kind, offset in table:
            if kind not in GGML_QUANT_SIZES:
                raise ValueError(
                    f"{path} holds {name} in type {kind}, which the gguf package does not know."
                )
            size, size_in_bytes = GGML_QUANT_SIZES[kind]
            end = start + offset + math.prod(sizes) // size * size_in_bytes
            if end > len(data):
                raise ValueError(
                    f"{path} is cut short: it has {len(data):,} bytes, "
                    f"and {name} ends at {end:,}. Download it again."
                )
            self.tensors[name] = Entry(
                sizes[::-1], GGMLQuantizationType(kind), memoryview(data)[start + offset : end]
            )

    def setting(self, name: str, default: Any = None) -> Any:
        """One of the architecture's own."""
        return self.metadata.get(f"{self.architecture}.{name}", default)
