"""Rows from JSON Lines, and from a JSON document."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from pyuqfast import _checks
from pyuqfast.errors import InputError
from pyuqfast.records import completions
from pyuqfast.records.columns import Columns
from pyuqfast.records.rows import Row
from pyuqfast.records.text_lines import Line

MAX_DEPTH = 32
MAX_DOCUMENT_CHARACTERS = 256_000_000

_TOO_DEEP = f"It is nested over {MAX_DEPTH} levels deep, or holds too long a number."
_DECODER = json.JSONDecoder(parse_constant=lambda _: None)  # NaN is how pandas says none
# This one calls back for every object, and a log's probabilities are thousands of those.
_STRICT_DECODER = json.JSONDecoder(
    parse_constant=_DECODER.parse_constant, object_pairs_hook=_checks.unique_names
)
_SPACE = re.compile(r"\s*")


def parse(text: str) -> Any:
    """Parse JSON, or raise ValueError with a sentence that says what is wrong."""
    try:
        value = _decoder_for(text).decode(text)
    except InputError:
        raise
    except json.JSONDecodeError as error:
        raise ValueError(f"It is not JSON ({error.msg}, at column {error.colno}).") from None
    except (RecursionError, ValueError):
        raise ValueError(_TOO_DEEP) from None
    if text.count("[") + text.count("{") > MAX_DEPTH and _is_too_deep(value):
        raise ValueError(_TOO_DEEP)
    return value


def _decoder_for(text: str) -> json.JSONDecoder:
    return _DECODER if 'logprob"' in text else _STRICT_DECODER


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH):
        inside = (_items(v) for v in level if isinstance(v, (dict, list)))
        if not (level := [item for items in inside for item in items]):
            return False
    return any(isinstance(item, (dict, list)) for item in level)


def _items(value: dict[str, Any] | list[Any]) -> Iterable[Any]:
    if isinstance(value, list):
        return value
    # A choice's log-probabilities are most of a log, and nothing walks or copies them.
    return (value | {"logprobs": None} if completions.is_choice(value) else value).values()


def lines(name: str, source: Iterable[Line]) -> Iterator[Row]:
    for number, text, fault in source:
        place = f"{name}, line {number}"
        if fault:
            yield Row(place, fault=fault)
        elif text.strip():
            try:
                yield _row(place, parse(text.strip()))
            except ValueError as error:
                yield Row(place, fault=str(error))


def _row(place: str, value: Any) -> Row:
    if not isinstance(value, dict):
        return Row(place, fault="It is not a JSON object, as a record must be.")
    return Row(place, value)


def document(name: str, source: Iterable[Line], fields: Columns) -> Iterator[Row]:
    """A list of records or questions, an object that holds one such list, or records in a row."""
    items: list[Any] = []
    for value in _values(name, _whole(name, source)):
        if isinstance(value, dict) and not any(map(fields.is_essential, value)):
            lists = [key for key, inner in value.items() if isinstance(inner, list) and inner]
            if len(lists) > 1:
                found = f"`{lists[0]}` and `{lists[1]}`"
                raise ValueError(f"{name} holds the lists {found}: keep only that of the records.")
            value = value[lists[0]] if lists and isinstance(value[lists[0]][0], dict) else value
        items += value if isinstance(value, list) else [value]
    for number, item in enumerate(items, 1):
        place = f"{name}, item {number}"
        item = {fields.question or "question": item} if isinstance(item, str) else item
        yield Row(place, fault=_TOO_DEEP) if _is_too_deep(item) else _row(place, item)


def _whole(name: str, source: Iterable[Line]) -> str:
    parts = []
    size = 0
    for number, text, fault in source:
        parts.append(text)
        size += len(text)
        if fault:
            raise ValueError(f"{name}, line {number}: {fault}")
        if size > MAX_DOCUMENT_CHARACTERS:
            limit = f"{MAX_DOCUMENT_CHARACTERS:,} characters"
            raise ValueError(f"{name} has over {limit}: save it as JSON Lines, which streams.")
    return "".join(parts)


def _values(name: str, text: str) -> Iterator[Any]:
    end = 0
    decoder = _decoder_for(text)
    while (start := _SPACE.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        try:
            value, end = decoder.raw_decode(text, start)
        except InputError as error:
            raise ValueError(f"{name}: {error}") from None
        except json.JSONDecodeError as error:
            place = f"{name}, line {error.lineno}, column {error.colno}"
            raise ValueError(f"{place}: It is not JSON ({error.msg}).") from None
        except (RecursionError, ValueError):
            raise ValueError(f"{name}: {_TOO_DEEP}") from None
        yield value
