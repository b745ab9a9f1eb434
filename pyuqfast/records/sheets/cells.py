"""Keeps a spreadsheet program from running a cell's text, or from changing it."""

import calendar
import json
import re
import unicodedata
from typing import Any

MAX_CHARACTERS = 30_000  # Excel's cells hold 32,767.
CUT = " [...] "
_GUARD = "'"
_STARTS_A_FORMULA = tuple("=+-@")
# Excel shows, and so saves, no more digits than these.
_KEPT_NUMBER = re.compile(r"(?=.{1,11}$)-?(0|[1-9][0-9]*)(\.[0-9]*[1-9])?")
_WORD = re.compile(r"[^\W\d_]+")
_MONTHS = [name.casefold() for name in calendar.month_name[1:]]


def shortened(text: str) -> str:
    """Keep both ends of a text that is too long for a cell."""
    if len(text) <= MAX_CHARACTERS:
        return text
    half = (MAX_CHARACTERS - len(CUT)) // 2
    return text[:half] + CUT + text[-half:]


def as_text(value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e15:
        return str(int(value))
    return json.dumps(value, ensure_ascii=False)


def is_kept_as_a_number(text: str) -> bool:
    return bool(_KEPT_NUMBER.fullmatch(text))


def guarded(text: str) -> str:
    """A CSV file has no types. An apostrophe in front makes a cell text."""
    return _GUARD + text if _needs_a_guard(text) else text


def unguarded(text: str) -> str:
    return text[1:] if text.startswith(_GUARD) and _needs_a_guard(text[1:]) else text


def _needs_a_guard(text: str) -> bool:
    plain = unicodedata.normalize("NFKC", text.lstrip(_GUARD)).strip().casefold()
    if is_kept_as_a_number(plain):
        return False
    if plain.startswith(_STARTS_A_FORMULA) or text.lstrip(_GUARD).startswith(("\t", "\r")):
        return True
    is_like_a_value = re.search(r"\d", plain) and all(map(_is_in_values, _WORD.findall(plain)))
    return bool(is_like_a_value) or plain in ("true", "false")


def _is_in_values(word: str) -> bool:
    """Whether a number, a date or a time may hold this word."""
    is_a_month = len(word) >= 3 and any(month.startswith(word) for month in _MONTHS)
    return is_a_month or word in ("e", "am", "pm")


def are_the_same_text(cell: str, original: str) -> bool:
    """Whether a cell is the text that was exported, though a spreadsheet may have saved it since.

    Either may have been shortened. An encoding that lacks a character saves a question mark.
    """
    cell = comparable(cell)
    original = comparable(original)
    if cell == original:
        return True
    for short, other in (cell, original), (original, cell):
        head, cut, tail = short.partition(CUT.strip())
        if cut and other.startswith(head.strip()[:400]) and other.endswith(tail.strip()[-400:]):
            return True
    if "?" not in cell or original.isascii():
        return False
    return _in_ascii(cell) == _in_ascii(original)


def comparable(text: str) -> str:
    visible = "".join(c if c.isprintable() and c != "\ufffd" else " " for c in text)
    return " ".join(unicodedata.normalize("NFKC", visible).casefold().split())


def _in_ascii(text: str) -> str:
    return re.sub(r"[^a-z0-9]", "", text)
