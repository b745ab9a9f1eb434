"""Finds a path's final answer, and the place where its reasoning ends."""

import copy
import functools
import re
from collections import deque
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from pyuqfast.errors import InputError, InputTypeError
from pyuqfast.kinds.answer import mentions, refusals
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
from pyuqfast.parsing.json_tree import Place, field_places
from pyuqfast.parsing.reading import MAX_LENGTH, Reading, before_space, folded
from pyuqfast.parsing.turns import Turns
from pyuqfast.prompts import thoughts
from pyuqfast.prompts.thoughts import Thoughts

DEFAULT_CUE = "The answer is"

_ANY_FIELD = re.compile(r'(?P<field>"\w{1,40}" ?:)')
_LINE = re.compile(r"(?=\S)(?P<heading>[#* ]{0,8}\w+(?: \w+){0,2}\W{0,2}:[* ]*)?(?P<value>.*\S)")
_NUMBERED_STEP = re.compile(r"\d\W*$")
_NAME_PARTICLES = "of", "the", "and", "da", "de", "van", "von"
_OPTION_LINE = re.compile(r"\W{0,3}[A-J](?:[.):]|\W*$)")
_MOST_BARE_WORDS = 6
_LONGEST_NAME = 28
_MOST_NUMBERS = 8  # A model chooses the answer among this many numbers.
_MOST_BARE_QUALIFIERS = 3  # This many words may follow a number that stands alone.
_MOST_CUES = 16  # Cues are tried from the last one back.
_BEGUN_REACH = 200  # A cue may lie this many characters before the end of a begun reply.


class _FieldAnswer(NamedTuple):
    place: Place | None
    statement: JsonField
    reading: Reading


class Extractor:
    """Reads answers of one type. The searches inside it have three outcomes.

    They return a `Found`, or False if the text has no answer, or None if it has one that is in
    doubt. After False another search may be tried. After None the path casts no vote.
    """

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
        self.thoughts = thoughts.Thoughts()
        self._turns = Turns()
        self._begun = ""

    def for_prompt(self, prompt: str, question: str, begun: str = "") -> "Extractor":
        """Adapt a copy to a prompt, which may open a thought, begin the reply or list options."""
        other = copy.copy(self)
        other.thoughts = self.thoughts.after(prompt, begun)
        other.reader = replace(self.reader, among_options=lists_options(question))
        other._turns = Turns(prompt) if prompt.rstrip().endswith(":") else self._turns  # noqa: SLF001
        other._begun = self._last_open_cue(folded(begun[-_BEGUN_REACH:]))  # noqa: SLF001
        return other

    def _last_open_cue(self, begun: str) -> str:
        """Return the cue that a begun reply ends on, or an empty string."""
        cues = [cue for cue in self.cues.finditer(begun) if not begun[cue.end() :].strip(" *\n\"'")]
        return begun[cues[-1].start() :] if cues else ""

    def with_built_in_cues(self) -> "Extractor":
        other = copy.copy(self)
        other.cues = BUILT_IN_CUES
        return other

    def find(self, text: str, *, ended: bool = False) -> Found | None:
        """Find an unmistakable answer. Once the text has `ended`, the answer needs no cue."""
        text = folded(self._begun + text)
        first, last = self._own_part(text)
        is_closed = last < len(text)
        found = self._after_a_cue(text[:last], first, ended=ended, is_closed=is_closed)
        if found is False and (ended or is_closed):
            found = self._alone(text[:last], first)
        if not isinstance(found, Found):
            return None
        if found.kind == "text" and refusals.declines(text[found.start : found.end]):
            return None
        return found.moved(-len(self._begun))

    def reply_in(self, text: str) -> tuple[int, str]:
        """Return where the reply begins, and the reply without thoughts or later turns."""
        text = folded(text)
        first, last = self._own_part(text)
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
        """Return the last mention of each of the reply's last few numbers."""
        first, reply = self.reply_in(text)
        start = 0
        if len(reply) > MAX_LENGTH:
            start = reply.find(" ", len(reply) - MAX_LENGTH)
        if start < 0:
            return []
        tail = reply[start:]
        readings = list(mentions.numbers(tail))
        in_digits = [one for one in readings if any(map(str.isdigit, tail[one.start : one.end]))]
        by_value = {reading.answer: reading for reading in in_digits or readings}
        in_order = sorted(by_value.values(), key=lambda reading: reading.start)
        return [uncued(reading, text, first + start) for reading in in_order[-_MOST_NUMBERS:]]

    def _after_a_cue(
        self, text: str, first: int, *, ended: bool, is_closed: bool
    ) -> Found | bool | None:
        """Find the last answer that follows a cue, unless the rest of the text puts it in doubt."""
        cues = deque(self.cues.finditer(text, first), _MOST_CUES)
        if self.labels:
            cues = deque(cue for cue in cues if not is_in_a_json_string(text, cue))
        any_field = bool(self.labels) and not cues
        if any_field:  # A label shows which field is the answer.
            cues = deque(_ANY_FIELD.finditer(text, first), _MOST_CUES)
        is_over = ended or is_closed
        # What may be only a remark on an earlier answer counts if there is no such answer.
        remark: Found | bool | None = False
        while cues:
            cue = cues.pop()
            if cue.lastgroup == "field":
                fields = [one for one in cues if one.lastgroup == "field"]
                value = self._in_a_field(text, first, [*fields, cue], any_field, is_over)
                if value is not False:
                    return value
                cues = deque(one for one in cues if one.lastgroup != "field")
                continue

            statement = CuedStatement(text, cue, ended)
            reading = statement.read(self.reader)
            if reading is None:
                continue
            if reading.answer is None or self._is_disputed_by_a_heading(text, first, cue, reading):
                return None
            complete_at = statement.complete_at(reading, ended=is_closed)
            found = replace(_found(reading, statement), complete_at=complete_at)
            # A sampled path ends with its answer, so what its last token adds does not count.
            rest = statement.rest(reading)
            is_retracted = is_over and is_taken_back(reading, rest, self.reader.labels)
            if statement.is_prose(reading):
                if remark is False:
                    remark = None if is_retracted else found
                continue
            if is_retracted:
                return None
            if statement.is_aside():
                earlier = (CuedStatement(text, one, ended).read(self.reader) for one in cues)
                if any(one and one.answer != reading.answer for one in earlier):
                    return None
            return self._with_earlier_boxes(text, found, cue, cues)
        return remark

    def _in_a_field(
        self, text: str, first: int, cues: list[re.Match[str]], any_field: bool, ended: bool
    ) -> Found | bool | None:
        """Read the outermost field of the cue's name in the last object, unless several differ."""
        places = field_places(text, first)
        wanted = tuple(self.cue.lower().split("."))
        answers = []
        for cue in cues:
            place = places.get(cue.end())
            if len(wanted) > 1 and not (place and place.path[-len(wanted) :] == wanted):
                continue
            statement = JsonField(text, cue)
            if reading := statement.read(self.reader):
                answers.append(_FieldAnswer(place, statement, reading))
        if not answers:
            return False

        place, statement, reading = answers[-1]
        complete_at = statement.complete_at(reading, ended=ended)
        if place:
            in_same_object = [
                (len(one.place.path), one)
                for one in answers
                if one.place and one.place.outermost is place.outermost
            ]
            least_depth = min(depth for depth, _ in in_same_object)
            rivals = [one for depth, one in in_same_object if any_field or depth == least_depth]
            if len({(one.reading.answer, one.reading.qualifier[:2]) for one in rivals}) > 1:
                return None
            _, statement, reading = rivals[0]
            complete_at = statement.complete_at(reading, ended=ended)
            if any_field or least_depth > len(wanted):  # A rival may yet come.
                complete_at = place.outermost.end
        if reading.answer is None:
            return None
        return replace(_found(reading, statement), complete_at=complete_at)

    def _with_earlier_boxes(
        self, text: str, found: Found, cue: re.Match[str], earlier: deque[re.Match[str]]
    ) -> Found | None:
        """Join the boxes of one sentence into one answer, such as an equation's two roots."""
        parts = [found.qualifier.around(found.answer)]
        start = found.start
        while earlier:
            box = CuedStatement(text, earlier[-1])
            reading = box.read(self.reader) if box.leads_to(cue) else None
            if reading is None or reading.answer is None:
                break
            parts.insert(0, reading.qualifier.around(reading.answer))
            start, _ = box.span(reading.start, 0)
            cue = earlier.pop()
        if len(set(parts)) == 1:
            return found
        joined = ", ".join(parts)
        whole = self.reader.read(joined, alone=True)
        if self.labels or whole is None or whole.answer is None:
            return None
        answer = joined if whole.kind == "number" else whole.answer
        return Found(answer, whole.kind, start, found.end, complete_at=found.complete_at)

    def _alone(self, text: str, first: int) -> Found | None:
        """Find an answer that is the whole reply. An option or a label may be an outer line."""
        lines = list(_LINE.finditer(text, first))
        if len(lines) > 1 and not (self.labels or self.answer_type == "choice"):
            return None
        found = {}
        for line in lines[:_MOST_CUES] + lines[_MOST_CUES:][-_MOST_CUES:]:
            if len(line[0]) > MAX_LENGTH:
                continue
            group = "value" if self.labels and not self.reader.read(line[0]) else 0
            reading = self.reader.read(line[group])
            if reading and reading.answer and _stands_alone(line[group], reading, self.answer_type):
                found[line] = (reading, line.start(group))
        # Several lines that read differently are a list of options, or ratings of several things.
        if len({reading.answer for reading, _ in found.values()}) != 1:
            return None
        outer = found.get(lines[-1]) or found.get(lines[0])
        if not outer:
            return None
        reading, start = outer
        rest = text[start + reading.end :]
        if reading.kind in ("label", "choice") and is_taken_back(reading, rest, self.reader.labels):
            return None
        return uncued(reading, text, start)

    def is_over(self, text: str) -> bool:
        """Whether the text has a complete answer, or has gone on past its turn."""
        found = self.find(text)
        return bool(found and found.complete_at) or self.own_text(text) != text

    def own_text(self, text: str) -> str:
        """Cut the text where the turn ends, or where the model invents another question."""
        _, end = self._own_part(folded(self._begun + text))
        return text[: end - len(self._begun)]

    def _own_part(self, text: str) -> tuple[int, int]:
        first = self.thoughts.reply_start(text)[0]
        return first, self._turns.end_of_reply(text, first, self.cues)

    def with_cue(self, text: str) -> str:
        """Continue a text that has no answer, so that an answer comes next."""
        if thinking := self.thoughts.reply_start(text)[1]:
            return thoughts.closed(text, thinking) + self.cue
        text = self.own_text(text).rstrip()
        tail = folded((self._begun.rstrip() + text)[-99:])
        if any(cue.end() == len(tail) for cue in self.cues.finditer(tail)):
            return text
        return f"{text}\n{self.cue}" if text else self.cue


@functools.lru_cache(64)
def extractor_for(options: Answers, model_thoughts: Thoughts | None = None) -> Extractor:
    """Build the extractor, or raise InputError for options that cannot work together."""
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
    """Turn a reading of ``text[at:]`` into an answer that had no cue."""
    assert reading.answer
    start = before_space(text, at + reading.qualifier.start)
    end = at + reading.qualifier.end
    span = before_space(text, at + reading.start), at + reading.end
    qualifier = reading.qualifier._replace(start=start, end=end)
    return Found(reading.answer, reading.kind, *span, cued=False, qualifier=qualifier)


def _stands_alone(line: str, reading: Reading, answer_type: str) -> bool:
    if line.endswith(("?", ",", "=")):
        return False
    if reading.kind == "label" or (reading.kind == "choice" and _OPTION_LINE.match(line)):
        return True
    start = reading.start
    end = reading.end
    words = reading.qualifier
    if reading.kind == "number" and len(words.after.split()) <= _MOST_BARE_QUALIFIERS:
        end = max(end, words.end)
    is_sum = line[:start].rstrip().endswith("=") and not any(
        map(str.isalpha, line[:start].replace("x", ""))
    )
    if any(map(str.isalnum, line[start if is_sum else 0 : start] + line[end:])):
        return False
    # A short sentence such as "Who knows" is an answer only if text is what was asked for.
    names = [word.lstrip("*_\"'“") for word in line.split()]
    is_name = len(names) == 1 or not any(
        w[:1].islower() and w not in _NAME_PARTICLES for w in names
    )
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
