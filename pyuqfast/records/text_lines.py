"""Turns bytes into numbered lines, in constant memory."""

import codecs
import io
import lzma
import re
import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from charset_normalizer import from_bytes
from xopen import xopen

MAX_LINE_CHARACTERS = 16_000_000

STANDARD_INPUT = Path("-")
COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz", ".zst")

_BLOCK = 1 << 16  # bytes by which the encoding is judged
# Among more of them, a short file would often be misread in silence.
_ENCODINGS = ["utf_8", "cp1252"]
_WIDE_ENCODINGS = [f"utf_{bits}{order}" for bits in (16, 32) for order in ("", "_le", "_be")]
_BAD_BYTE = re.compile("[\udc80-\udcff]")


class Line(NamedTuple):
    number: int
    text: str  # with its line end, which is always "\n"
    fault: str | None = None


@contextmanager
def opened(path: Path) -> Iterator[io.BufferedReader]:
    """Open a file's bytes, and unpack them if they are compressed."""
    with open(
        0 if path == STANDARD_INPUT else path, "rb", _BLOCK, closefd=path != STANDARD_INPUT
    ) as file:
        try:
            unpacked = xopen(file, "rb", threads=0)
            yield file if unpacked is file else io.BufferedReader(unpacked, _BLOCK)  # type: ignore[arg-type, misc]
        except (EOFError, OSError, lzma.LZMAError, zlib.error) as error:
            raise ValueError(f"{path.name} is not a whole compressed file: {error}.") from None


def lines(
    name: str,
    file: io.BufferedReader,
    encoding: str | None = None,
    limit: int = MAX_LINE_CHARACTERS,
) -> Iterator[Line]:
    chosen = encoding or _encoding_of(name, file.peek(_BLOCK))
    # In UTF-8 a bad byte spoils only its own line.
    errors = "surrogateescape" if chosen.startswith("utf-8") else "strict"
    text = io.TextIOWrapper(file, chosen, errors=errors)
    number = 0
    try:
        while line := text.readline(limit + 1):
            number += 1
            if len(line) > limit and not line.endswith("\n"):
                while (rest := text.readline(1 << 20)) and not rest.endswith("\n"):
                    pass
                yield Line(number, line[:100], f"The line has over {limit:,} characters.")
            elif _BAD_BYTE.search(line):
                fault = "The line is not UTF-8: name the file's --encoding."
                yield Line(number, _BAD_BYTE.sub("\ufffd", line), fault)
            else:  # joined files have a byte order mark in the middle
                yield Line(number, line.lstrip("\ufeff").removesuffix("\x1a"))
    except UnicodeError:
        raise ValueError(f"{name} is not valid {chosen}: name its --encoding.") from None


def _encoding_of(name: str, block: bytes) -> str:
    is_wide = b"\0" in block[:4] or block.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    if len(block) == _BLOCK and not is_wide:  # it may end inside a character
        block = block.rstrip(bytes(range(128, 256)))
    among = _WIDE_ENCODINGS if is_wide else _ENCODINGS
    found = from_bytes(block, threshold=1e9, cp_isolation=among, preemptive_behaviour=False)
    is_utf8 = any("utf_8" in one.could_be_from_charset for one in found)  # whatever else it may be
    best = None if is_utf8 else found.best()
    if (chosen := codecs.lookup(best.encoding if best else among[0]).name) == "cp1252":
        message = (
            f"{name} is not UTF-8, and is read as Windows-1252. If it is not, give --encoding."
        )
        warnings.warn(message, stacklevel=1)
    return chosen
