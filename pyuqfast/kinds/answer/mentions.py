"""Where prose names an answer. Which of its mentions is the answer, only a model can say."""

import re
from collections.abc import Iterator

from pyuqfast.parsing import qualifiers
from pyuqfast.parsing.numbers import format_number
from pyuqfast.parsing.quantities import numbers_in
from pyuqfast.parsing.reading import PHRASE, Reading, whole_words

_DENIAL = re.compile(r"(?:\b(?:not|never|nor|non|than)\b|n['’]t)(?:\W\w+){0,2}[^\w,;.:]*\Z", re.I)


def is_denied(text: str, start: int) -> bool:
    """Whether a negation stands just before this place, as in "it is not Madrid"."""
    return bool(_DENIAL.search(text, max(start - 48, 0), start))


def numbers(text: str) -> Iterator[Reading]:
    """Yield each number that is not denied, with its unit only: other words differ by path."""
    for start, number in numbers_in(text):
        if not is_denied(text, start):
            unit = qualifiers.of_number(
                text[: number.end + 32], start, start, number.end, only_unit=True
            )
            yield Reading(format_number(number.value), "number", start, number.end, unit)


def first_mention(text: str, answer: Reading, spelling: str) -> Reading | None:
    """Find where the text first mentions an answer that the model has named and spelled."""
    if answer.kind == "number":
        return next((one for one in numbers(text) if one.answer == answer.answer), None)
    # Only case tells the option A from the article.
    pattern = re.compile(whole_words(re.escape(spelling)), 0 if answer.kind == "choice" else re.I)
    kind = PHRASE if answer.kind == "text" else answer.kind
    places = (one.span() for one in pattern.finditer(text) if not is_denied(text, one.start()))
    return next((Reading(answer.answer, kind, *place) for place in places), None)
