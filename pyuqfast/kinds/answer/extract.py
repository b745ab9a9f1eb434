"""Finds a path's final answer, and the place where its reasoning ends."""

import copy
import functools
import re
from collections import deque
from collections.abc import Iterable
from dataclasses import replace

from pyuqfast.errors import InputError, InputTypeError
from pyuqfast.kinds.answer import json_field, mentions, refusals
from pyuqfast.kinds.answer.choices import Labels, lists_options
from pyuqfast.kinds.answer.cues import (
    BUILT_IN_CUES,
    CuedStatement,
    cue_pattern,
    is_in_a_json_string,
)
from pyuqfast.kinds.answer.json_field import JsonField
from pyuqfast.kinds.answer.retractions import is_taken_back
from pyuqfast.kinds.answer.statement import StatementReader
from pyuqfast.method.paths import Found
from pyuqfast.options import Answers
from pyuqfast.parsing.reading import MAX_LENGTH, Reading, before_space, folded
from pyuqfast.parsing.turns import Turns
from pyuqfast.prompts import thoughts
from pyuqfast.prompts.thoughts import Thoughts

DEFAULT_CUE = "The answer is"

_ANY_FIELD = re.compile(r'(?P<field>"\w{1,40}" ?:)')
_LINE = re.compile(r"(?=\S)(?P<heading>[#* ]{0,8}\w+(?: \w+){0,2}\W{0,2}:[* ]*)?(?P<value>.*\S)")
_NUMBERED_STEP = re.compile(r"\d\W*$")
_PARTICLES = "of", "the", "and", "da", "de", "van", "von"  # inside a name
_OPTION_LINE = re.compile(r"\W{0,3}[A-J](?:[.):]|\W*$)")
_MOST_BARE_WORDS, _LONGEST_NAME = 6, 28
_MOST_NUMBERS = 8  # among which a model chooses
_MOST_BARE_QUALIFIERS = 3  # words, after a number that stands alone
_MOST_CUES = 16  # tried from the last one back
_BEGUN_REACH = 200  # characters of a begun reply in which a cue may lie


class Extractor:
    def __init__(
        self, answer_type: str = "auto", cue: str | None = None, labels: Iterable[str] | None = None
    ) -> None:
        self.reader = StatementReader(answer_type, None if labels is None else Labels(labels))
        if cue is not None and not isinstance(cue, str):
            raise InputTypeError(f"cue must be a string, not {type(cue).__name__}.")
        if cue is not None and not cue.strip():
            raise InputError("The cue is empty: give a phrase such as 'Result:', or None.")
        self.answer_type = answer_type
        self.labels = self.reader.labels.names if self.reader.labels else ()
        self.cue = DEFAULT_CUE if cue is None else cue.strip()
        self.cues = BUILT_IN_CUES if cue is None else cue_pattern(folded(self.cue))
        self.thoughts, self._turns, self._begun = thoughts.Thoughts(), Turns(), ""

    def for_prompt(self, prompt: str, question: str, begun: str = "") -> "Extractor":
        """For replies that may begin inside a thought, go on from `begun`, or choose an option."""
        other = copy.copy(self)
        other.thoughts = self.thoughts.after(prompt, begun)
        other.reader = replace(self.reader, among_options=lists_options(question))
        other._turns = Turns(prompt) if prompt.rstrip().endswith(":") else self._turns  # noqa: SLF001
        other._begun = self._last_open_cue(folded(begun[-_BEGUN_REACH:]))  # noqa: SLF001
        return other

    def _last_open_cue(self, begun: str) -> str:
        """The cue that a begun reply ends on, if it does."""
        cues = [cue for cue in self.cues.finditer(begun) if not begun[cue.end() :].strip(" *\n\"'")]
        return begun[cues[-1].start() :] if cues else ""

    def with_built_in_cues(self) -> "Extractor":
        other = copy.copy(self)
        other.cues = BUILT_IN_CUES
        return other

    def find(self, text: str, *, ended: bool = False) -> Found | None:
        """An answer that is unmistakable. Once a text has `ended`, it may stand alone."""
        text = folded(self._begun + text)
        first, last = self._own_part(text)
        found = self._cued(text[:last], first, ended=ended, is_closed=last < len(text))
        if found is False:
            found = self._alone(text[:last], first) if ended or last < len(text) else None
        if not isinstance(found, Found):
            return None
        if found.kind == "text" and refusals.declines(text[found.start : found.end]):
            return None
        return found.moved(-len(self._begun))

    def reply_in(self, text: str) -> tuple[int, str]:
        """Where the reply begins, and the reply: no thought, and nothing after its turn."""
        first, last = self._own_part(text := folded(text))
        return first, text[first:last]

    def is_hedged(self, text: str) -> bool:
        """Whether it offers several answers, as "5 or 6" does. No model may pick one of those."""
        reply = self.reply_in(text)[1]
        last = deque(self.cues.finditer(reply), 1)
        if last:
            reading = CuedStatement(reply, last[0], True).read(self.reader)
            if reading and self._is_disputed_by_a_heading(reply, 0, last[0], reading):
                return True
            readings = [reading]
        else:
            readings = [self.reader.read(reply.strip()[:MAX_LENGTH])]
            readings += self._under_headings(reply, 0).values()
        return any(reading and reading.answer is None for reading in readings)

    def _under_headings(self, text: str, first: int) -> dict[re.Match[str], Reading]:
        """Read the lines that are a heading and a label, as "Score: 2" is."""
        if not self.labels:
            return {}
        lines = deque((x for x in _LINE.finditer(text, first) if x["heading"]), _MOST_CUES)
        readings = {}
        for line in lines:
            if _NUMBERED_STEP.search(line["heading"]):
                continue
            if reading := self.reader.read(line["value"][:MAX_LENGTH]):
                readings[line] = reading
        return readings

    def _is_disputed_by_a_heading(
        self, text: str, first: int, cue: re.Match[str], reading: Reading
    ) -> bool:
        """Whether another line has a heading and another label.

        A judge that writes "Score: 2" may go on to say what the correct answer is. Several such
        lines are ratings of several things, and the cue sums them up.
        """
        others = []
        for line, other in self._under_headings(text, first).items():
            if line.start() <= cue.start() < line.start("value"):  # the cue is a heading itself
                return False
            if not line.start() <= cue.start() < line.end():
                others.append(other)
        return len(others) == 1 and others[0].answer != reading.answer

    def numbers(self, text: str) -> list[Found]:
        """The last mention of each of the reply's last few numbers."""
        first, reply = self.reply_in(text)
        start = reply.find(" ", len(reply) - MAX_LENGTH) if len(reply) > MAX_LENGTH else 0
        readings = [*mentions.numbers(reply[start:])] if start >= 0 else []
        in_digits = [x for x in readings if any(map(str.isdigit, reply[start:][x.start : x.end]))]
        last = sorted({x.answer: x for x in in_digits or readings}.values(), key=lambda x: x.start)
        return [uncued(reading, text, first + start) for reading in last[-_MOST_NUMBERS:]]

    def _cued(self, text: str, first: int, *, ended: bool, is_closed: bool) -> Found | bool | None:
        """The last answer after a cue, unless the rest puts it in doubt. False if there is none."""
        cues = deque(self.cues.finditer(text, first), _MOST_CUES)
        if self.labels:
            cues = deque(cue for cue in cues if not is_in_a_json_string(text, cue))
        if any_field := self.labels and not cues:  # a label shows which field is the answer
            cues = deque(_ANY_FIELD.finditer(text, first), _MOST_CUES)
        remark: Found | bool | None = False
        while cues:
            cue = cues.pop()
            if cue.lastgroup == "field":
                fields = [*(one for one in cues if one.lastgroup == "field"), cue]
                value = self._of_fields(text, first, fields, bool(any_field), ended or is_closed)
                if value is not False:
                    return value
                cues = deque(one for one in cues if one.lastgroup != "field")
                continue
            statement = CuedStatement(text, cue, ended)
            if (reading := statement.read(self.reader)) is None:
                continue
            if reading.answer is None or self._is_disputed_by_a_heading(text, first, cue, reading):
                return None
            complete_at = statement.complete_at(reading, ended=is_closed)
            found = replace(_found(reading, statement), complete_at=complete_at)
            # A sampled path ends with its answer, so what its last token adds does not count.
            rest = statement.rest(reading)
            is_open = (ended or is_closed) and is_taken_back(reading, rest, self.reader.labels)
            if statement.is_prose(reading):
                remark = (None if is_open else found) if remark is False else remark
                continue
            earlier = (CuedStatement(text, one, ended).read(self.reader) for one in cues)
            is_disputed = (
                any(one and one.answer != reading.answer for one in earlier)
                if statement.is_aside()
                else False
            )
            return (
                None if is_open or is_disputed else self._with_earlier_boxes(text, found, cue, cues)
            )
        return remark

    def _of_fields(
        self, text: str, first: int, cues: list[re.Match[str]], any_field: bool, ended: bool
    ) -> Found | bool | None:
        """The outermost field of that name in the last object, unless several disagree.

        False if none has a value.
        """
        places, wanted = json_field.places(text, first), tuple(self.cue.lower().split("."))
        candidates = []
        for cue in cues:
            place, statement = places.get(cue.end()), JsonField(text, cue)
            if len(wanted) > 1 and not (place and place.path[-len(wanted) :] == wanted):
                continue
            if reading := statement.read(self.reader):
                candidates.append((place, statement, reading))
        if not candidates:
            return False
        place, statement, reading = candidates[-1]
        complete_at = statement.complete_at(reading, ended=ended)
        if place:
            rivals = [c for c in candidates if c[0] and c[0].outermost is place.outermost]
            depth = min(len(p.path) for p, *_ in rivals if p)
            rivals = [c for c in rivals if any_field or (c[0] and len(c[0].path) == depth)]
            _, statement, reading = rivals[0]
            if len({(r.answer, r.qualifier[:2]) for *_, r in rivals}) > 1:
                return None
            complete_at = statement.complete_at(reading, ended=ended)
            if any_field or depth > len(wanted):  # a rival may yet come
                complete_at = place.outermost.end
        if reading.answer is None:
            return None
        return replace(_found(reading, statement), complete_at=complete_at)

    def _with_earlier_boxes(
        self, text: str, found: Found, cue: re.Match[str], earlier: deque[re.Match[str]]
    ) -> Found | None:
        """Boxes that one sentence joins hold one answer, as two roots do."""
        parts, start = [found.qualifier.around(found.answer)], found.start
        while earlier and (box := CuedStatement(text, earlier[-1])).leads_to(cue):
            if (reading := box.read(self.reader)) is None or reading.answer is None:
                break
            part, start = reading.qualifier.around(reading.answer), box.span(reading.start, 0)[0]
            parts, cue = [part, *parts], earlier.pop()
        if len(set(parts)) == 1:
            return found
        whole = self.reader.read(joined := ", ".join(parts), alone=True)
        if self.labels or whole is None or whole.answer is None:
            return None
        answer = joined if whole.kind == "number" else whole.answer
        return Found(answer, whole.kind, start, found.end, complete_at=found.complete_at)

    def _alone(self, text: str, first: int) -> Found | None:
        """An answer that is the whole reply. An option or a label may be its first or last line."""
        lines = [*_LINE.finditer(text, first)]
        if len(lines) > 1 and not (self.labels or self.answer_type == "choice"):
            return None
        # Several lines that read differently are a list of options, or ratings of several things.
        found = {}
        for line in lines[:_MOST_CUES] + lines[_MOST_CUES:][-_MOST_CUES:]:
            group = "value" if self.labels and not self.reader.read(line[0]) else 0
            reading = self.reader.read(line[group]) if len(line[0]) <= MAX_LENGTH else None
            if reading and reading.answer and _stands_alone(line[group], reading, self.answer_type):
                found[line] = reading, line.start(group)
        if len({reading.answer for reading, _ in found.values()}) != 1:
            return None
        if not (outer := [found[line] for line in (lines[-1], lines[0]) if line in found]):
            return None
        reading, at = outer[0]
        rest = text[at + reading.end :]
        is_open = reading.kind in ("label", "choice") and is_taken_back(
            reading, rest, self.reader.labels
        )
        return None if is_open else uncued(reading, text, at)

    def is_over(self, text: str) -> bool:
        """Whether the text has a complete answer, or has gone on past its turn."""
        found = self.find(text)
        return bool(found and found.complete_at) or self.own_text(text) != text

    def own_text(self, text: str) -> str:
        """Up to where the turn ends, or another question is invented."""
        return text[: self._own_part(folded(self._begun + text))[1] - len(self._begun)]

    def _own_part(self, text: str) -> tuple[int, int]:
        first = self.thoughts.reply_start(text)[0]
        return first, self._turns.end_of_reply(text, first, self.cues)

    def with_cue(self, text: str) -> str:
        """An answerless `text`, continued so that an answer comes next."""
        if thinking := self.thoughts.reply_start(text)[1]:
            return thoughts.closed(text, thinking) + self.cue
        text = self.own_text(text).rstrip()
        tail = folded((self._begun.rstrip() + text)[-99:])
        if any(cue.end() == len(tail) for cue in self.cues.finditer(tail)):
            return text
        return f"{text}\n{self.cue}" if text else self.cue


@functools.lru_cache(64)
def extractor_for(options: Answers, model_thoughts: Thoughts | None = None) -> Extractor:
    """Raises InputError for options that cannot work together."""
    extractor = Extractor(options.answer_type, options.cue, options.labels)
    extractor.thoughts = model_thoughts or extractor.thoughts
    return extractor


def _found(reading: Reading, statement: CuedStatement | JsonField) -> Found:
    assert reading.answer
    start, end = statement.span(*reading.qualifier[3:])
    qualifier = reading.qualifier._replace(start=start, end=end)
    span = statement.span(reading.start, reading.end)
    return Found(reading.answer, reading.kind, *span, qualifier=qualifier)


def uncued(reading: Reading, text: str, at: int) -> Found:
    """For a reading of the text from `at` on."""
    assert reading.answer
    start, end = before_space(text, at + reading.qualifier.start), at + reading.qualifier.end
    span = before_space(text, at + reading.start), at + reading.end
    qualifier = reading.qualifier._replace(start=start, end=end)
    return Found(reading.answer, reading.kind, *span, cued=False, qualifier=qualifier)


def _stands_alone(line: str, reading: Reading, answer_type: str) -> bool:
    if line.endswith(("?", ",", "=")):
        return False
    if reading.kind == "label" or (reading.kind == "choice" and _OPTION_LINE.match(line)):
        return True
    start, end, words = reading.start, reading.end, reading.qualifier
    if reading.kind == "number" and len(words.after.split()) <= _MOST_BARE_QUALIFIERS:
        end = max(end, words.end)
    is_sum = line[:start].rstrip().endswith("=") and not any(
        map(str.isalpha, line[:start].replace("x", ""))
    )
    if any(map(str.isalnum, line[start if is_sum else 0 : start] + line[end:])):
        return False
    # A short sentence such as "Who knows" is an answer only if text is what was asked for.
    names = [word.lstrip("*_\"'“") for word in line.split()]
    is_name = len(names) == 1 or not any(w[:1].islower() and w not in _PARTICLES for w in names)
    is_short = len(names) <= _MOST_BARE_WORDS and len(names[0]) <= _LONGEST_NAME
    is_plain = not any(mark in line.strip(".!") for mark in "{}<>!?")
    return reading.kind != "text" or (
        is_short and (answer_type == "text" or (is_name and is_plain))
    )


def extract_answer(
    text: str,
    *,
    answer_type: str = "auto",
    cue: str | None = None,
    labels: Iterable[str] | None = None,
) -> str | None:
    """Return the normal form of the answer after the last cue in `text`, or None.

    With no cue in the text, it takes an answer that stands alone. Prose is left unread, and so is
    an answer that later text may take back. `cue` is a phrase to look for in place of the built-in
    ones. With `labels`, the answer is one of those.
    """
    if not isinstance(text, str):
        raise InputTypeError(f"text must be a string, not {type(text).__name__}.")
    found = Extractor(answer_type, cue, labels).find(text, ended=True)
    return found.answer if found else None
