"""Whether the text after an answer takes that answer back.

These patterns can only leave a reply unread. None of them can give it an answer.
"""

import re

from pyuqfast.kinds.answer import mentions
from pyuqfast.kinds.answer.choices import Labels
from pyuqfast.parsing.reading import MAX_LENGTH, Reading

_REACH = 2 * MAX_LENGTH  # characters that are read at each end of a long text
_LIST_NUMBER = re.compile(r"^\W*\d+\. ", re.M)
_NUMERAL = re.compile(r"\d+(?:\.\d+)?")
_SCALE = re.compile(r"\A[*_]*(?: ?/ ?| out of )\d+")  # as in "4/5"
_OPERATORS = " * ", " x ", " × ", " + ", " - ", " / "  # a number after one is a step, and no result
_SECOND_THOUGHT = re.compile(
    r"(?:^|[.!?(\n])\W{0,4}(?:but |no )?(?:wait|no[,.!]|actually|sorry|oops|hm+|correction|hold on"
    r"|not really|(?:wrong|incorrect)\)|on second thought|I (?:retract|take .{2,4} back))"
    r"|\b(?:that|this|which)(?: is|'s| was) (?:wrong|incorrect|not (?:right|correct))"
    r"|\b(?:my|made an?) (?:mistake|error)",
    re.I,
)
_OTHER_VALUES = {
    "choice": re.compile(r"(?<!\w)\(?[A-HJ]\b"),
    "text": re.compile(
        r"(?:(?<= is )|(?<='s )|(?<= be )|(?<=that )|(?<=[:,] ))[*_]*[A-ZÀ-Þ]\w+(?: [A-ZÀ-Þ]\w+)*"
        r"|(?<![\w'])(?i:yes|no|true|false)(?=[.!]|\Z)"
    ),
}
_CLAUSE_END = re.compile(r"""(?: [a-z]+)?[*_`"'”)\]}$% ]*(?:[.,;!?](?!\d)|\n|\Z)""")
_CLAUSE_START = re.compile(r"(?<!\d),|[;!?(\n—]|\.(?!\d)|\.\.\.| [-–] ")
_SENTENCE_START = re.compile(r"[!?\n]|\.(?!\d)")
_CONNECTIVE = "so|thus|therefore|hence|but|however|instead|rather|or|maybe|perhaps"
# The words before a value, where its clause has no subject that the value could belong to.
_NO_SUBJECT_OF_ITS_OWN = re.compile(
    rf"""^(?:\W|{_CONNECTIVE}|no)*$
      | \b(?:it|that|this|result|total|value|verdict|score)
        (?:'s|:|(?:\ \w+)?\ (?:is|was|be|equals|makes|gives|comes\ to|becomes))(?:\ \w+ly)?\W*$
      | \banswer\W*:\W*$
      | \b(?:make|change|correct)\ (?:it|that)(?:\ to)?\W*$
      | \b(?:I|we)(?:'\w+)?\ (?:\w+\ ){{0,3}}(?:mean|meant|get|got|say|choose|pick|with)\W*$""",
    re.I | re.X,
)
_CONCLUDES = re.compile(rf"\W*(?:{_CONNECTIVE})\b", re.I)


def is_taken_back(answer: Reading, rest: str, labels: Labels | None) -> bool:
    """Whether `rest` doubts the answer that it follows, or puts another value in its place.

    A value that belongs to something else, as in "She sells 9 eggs", takes nothing back.
    """
    rest = f"{rest[:_REACH]} {rest[_REACH:][-_REACH:]}".rstrip()
    rest = _SCALE.sub("", _LIST_NUMBER.sub("", rest))
    if _SECOND_THOUGHT.search(rest):
        return True

    values = _values_in(rest, answer, labels)
    rivals = [value for value in values if value.answer != answer.answer]
    # Working that uses the answer is a check of it. Other working may end in a new result.
    is_used = answer.answer in _NUMERAL.findall(rest.replace(",", ""))
    may_conclude_anew = len(rivals) == len(values) and not is_used
    for rival in rivals:
        if not _CLAUSE_END.match(rest, rival.end):
            continue
        before = rest[: rival.start]
        clause = _CLAUSE_START.split(before)[-1]
        if _NO_SUBJECT_OF_ITS_OWN.search(clause):
            return True
        if labels and clause.rstrip("*_ ").endswith(":"):  # a heading is a cue for a label
            return True
        sentence = _SENTENCE_START.split(before)[-1]
        is_conclusion = before.rstrip().endswith("=") or _CONCLUDES.match(sentence)
        if may_conclude_anew and rival is rivals[-1] and is_conclusion:
            return True
    return False


def _values_in(text: str, answer: Reading, labels: Labels | None) -> list[Reading]:
    """Find the values in `text` that are of the same kind as `answer`."""
    if labels:
        return list(labels.mentions(text))
    if answer.kind == "number":
        return [
            number
            for number in mentions.numbers(text)
            if number.answer == answer.answer or not text[: number.start].endswith(_OPERATORS)
        ]
    if answer.kind not in _OTHER_VALUES:
        return []

    values = []
    for match in _OTHER_VALUES[answer.kind].finditer(text):
        name = match[0].strip("(*_").casefold()
        if name in str(answer.answer).casefold():
            values.append(Reading(answer.answer, answer.kind, *match.span()))
        elif not mentions.is_denied(text, match.start()):
            values.append(Reading(name, answer.kind, *match.span()))
    return values
