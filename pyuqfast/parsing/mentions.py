"""Where prose names an answer. Which of its mentions is the answer, only a model can say."""

import re
from collections.abc import Iterator

from pyuqfast.parsing import qualifiers
from pyuqfast.parsing.choices import Labels
from pyuqfast.parsing.numbers import format_number
from pyuqfast.parsing.quantities import numbers_in
from pyuqfast.parsing.reading import MAX_LENGTH, PHRASE, Reading, whole_words

_DENIAL = re.compile(r"(?:\b(?:not|never|nor|non|than)\b|n['’]t)(?:\W\w+){0,2}[^\w,;.:]*\Z", re.I)
_CLAUSE_END = re.compile(r"""(?: [a-z]+)?[*_`"'”)\]}$% ]*(?:[.,;!?](?!\d)|\n|\Z)""")
# Taking an answer back without giving another. It can only leave a reply unread.
_SECOND_THOUGHT = re.compile(
    r"(?:^|[.!?(\n])\W{0,4}(?:but )?(?:wait|no[,.!]|actually|sorry|oops|hm+|correction|hold on"
    r"|not really|(?:wrong|incorrect)\)|on second thought|I (?:retract|take .{2,4} back))"
    r"|\b(?:that|this|which)(?: is|'s| was) (?:wrong|incorrect|not (?:right|correct))"
    r"|\b(?:my|made an?) (?:mistake|error)",
    re.I,
)
_OTHERS = {
    "choice": re.compile(r"(?<!\w)\(?[A-HJ]\b"),
    "text": re.compile(
        r"(?:(?<= is )|(?<='s )|(?<= be )|(?<=that )|(?<=[:,] ))[*_]*[A-ZÀ-Þ]\w+(?: [A-ZÀ-Þ]\w+)*"
        r"|(?<![\w'])(?i:yes|no|true|false)(?=[.!]|\Z)"
    ),
}


def is_denied(text: str, start: int) -> bool:
    """Whether a negation stands just before this place, as in "it is not Madrid"."""
    return bool(_DENIAL.search(text, max(start - 48, 0), start))


def numbers(text: str) -> Iterator[Reading]:
    """Each that is not denied. It keeps only its unit, since the other words differ by path."""
    for start, number in numbers_in(text):
        if not is_denied(text, start):
            unit = qualifiers.of_number(
                text[: number.end + 32], start, start, number.end, only_unit=True
            )
            yield Reading(format_number(number.value), "number", start, number.end, unit)


def first_mention(text: str, answer: Reading, spelling: str) -> Reading | None:
    """Of an answer that the model has named, and spelled so."""
    if answer.kind == "number":
        return next((one for one in numbers(text) if one.answer == answer.answer), None)
    # Only case tells the option A from the article.
    pattern = re.compile(whole_words(re.escape(spelling)), 0 if answer.kind == "choice" else re.I)
    kind = PHRASE if answer.kind == "text" else answer.kind
    places = (one.span() for one in pattern.finditer(text) if not is_denied(text, one.start()))
    return next((Reading(answer.answer, kind, *place) for place in places), None)


_OPERATORS = " * ", " x ", " × ", " + ", " - ", " / "  # a number after one is a step, and no result


def reopens(rest: str, answer: Reading, labels: Labels | None) -> bool:
    """Whether the text after an answer may take it back: it doubts it, or states another value."""
    rest = f"{rest[: 2 * MAX_LENGTH]} {rest[2 * MAX_LENGTH :][-2 * MAX_LENGTH :]}".rstrip()
    rest = re.sub(r"(?m)^\W*\d+\. ", "", rest)  # the numbers of a list
    ends: list[int] = []
    if labels:
        ends = [one.end for one in labels.mentions(rest) if one.answer != answer.answer]
    elif answer.kind == "number":
        stated = (x for x in numbers(rest) if not rest[: x.start].endswith(_OPERATORS))
        ends = [one.end for one in stated if one.answer != answer.answer]
    elif pattern := _OTHERS.get(answer.kind):
        own = str(answer.answer).casefold()
        others = (x for x in pattern.finditer(rest) if x[0].strip("(*_").casefold() not in own)
        ends = [one.end() for one in others if not is_denied(rest, one.start())]
    return bool(_SECOND_THOUGHT.search(rest)) or any(_CLAUSE_END.match(rest, end) for end in ends)
