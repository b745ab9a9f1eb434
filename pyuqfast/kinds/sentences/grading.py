"""Says of each sentence whether it is right, from the spans of the reply that are not."""

from typing import Any

from pyuqfast.errors import InputError
from pyuqfast.estimate import Estimate


def checked_spans(spans: Any, reply: str) -> list[tuple[int, int]]:
    """Each span is a pair of places in the reply, or an object with `start` and `end`."""
    pairs = [_as_a_pair(span) for span in spans] if isinstance(spans, (list, tuple)) else [None]
    valid = [pair for pair in pairs if pair and 0 <= pair[0] <= pair[1] <= len(reply)]
    if len(valid) < len(pairs):
        raise InputError(
            "`unsupported` must be a list of [start, end], within the reply's "
            f"{len(reply):,} characters.",
            "unsupported",
        )
    return valid


def _as_a_pair(span: Any) -> tuple[int, int] | None:
    places = [span.get("start"), span.get("end")] if isinstance(span, dict) else span
    if not (isinstance(places, (list, tuple)) and len(places) == 2 and all(map(_is_whole, places))):
        return None
    return int(places[0]), int(places[1])


def _is_whole(number: Any) -> bool:
    """A table may hold 18 as 18.0."""
    return type(number) is int or (isinstance(number, float) and number.is_integer())


def grade_sentences(estimate: Estimate, unsupported: Any) -> list[bool]:
    """A sentence is right unless it overlaps one of the spans."""
    spans = checked_spans(unsupported, estimate.reply or "") if estimate.sentences else []
    return [
        not any(start < sentence.end and sentence.start < end for start, end in spans)
        for sentence in estimate.sentences
    ]
