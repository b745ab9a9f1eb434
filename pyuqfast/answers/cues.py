"""The phrases that announce an answer, and how far each can be trusted."""

import re

from pyuqfast.answers.reading import MAX_LENGTH, Reading, sentence_end
from pyuqfast.answers.statement import StatementReader

BUILT_IN_CUES = re.compile(
    r"""(?P<boxed>\\(?:boxed|fbox)\ ?\{)
      | (?P<tag><answer>)
      | (?P<field>["'](?:final[_\ ]?)?answer["']\ ?:)
      | (?P<terse>(?:^|(?<=[.!?]\ ))(?-i:A):|(?<!\#)\#\#\#\#(?!\#))
      | (?P<label>\banswer[*_]{0,3}\ ?[:=]|\bfinal\ answer[*_]{0,3}(?=\ ?\n))
      | \b(?:answer(?:\ (?:to|for)\ [^\n.:]{1,80}?)?|(?:correct|right|best)\ (?:option|choice))
        [*_]{0,3}\ (?:is|was|(?:would|will|should|must)\ be)\b(?:[*_]{0,3}\ ?:)?""",
    re.I | re.M | re.X,
)
# Markup that closes the cue, and line breaks, belong to the reasoning.
_GAP = re.compile(r"(?:[*_]{1,3}(?=\s|$))?(?:\s{0,8}(?:\\\[|\$\$)(?=\n))?(?:\s{0,8}\n)?")
_NEGATION = re.compile(r"not\b(?! enough| possible)|never \w|neither \(?[A-J\d]\b")
_BARE_REMAINDER = re.compile(r"[^\w\s.]*+(?: ?[^\W\d]++[^\w\s.]?){0,4}[^\w\s]*")
_COMMENT = re.compile(
    r"(?:in)?(?:correct|valid)|right|wrong|helpful|reasonable|consistent|clear|based|calculated"
    r"|found|given|obtained|derived|rounded|useful|confirmed|verified|checked|supported|accurate"
)
_PASSIVE = re.compile(r"[a-z]{3,}ed (?:by|through|using|via|as|to)\b")
_POINTS_BACK = re.compile(r"\b(?:this|that|your|above|whether the|hope \w+) $", re.I)
_BEGINS_REASONING = re.compile(
    r"(?:Let(?:'s| us| me)|First,?|We|I|To|Here(?:'s)?|Okay,|Sure,) [a-z]|Step 1"
)
# Between two boxes of one answer. The second matches while that could still be what follows a box.
_JOINT = r"(?:[\s$,;]|\\[()\[\],; ]|\\quad|\\text\{ ?and ?\}|and)"
_BETWEEN_BOXES = re.compile(rf"(?=.*(?:,|and)){_JOINT}{{1,12}}(?:[a-z]_?\d? ?= ?)?", re.S)
_BOX_MAY_FOLLOW = re.compile(
    rf"(?!.*\n){_JOINT}{{0,12}}(?:an?|[a-z]_?\d? ?=? ?|\\[a-z]*(?:\{{.*)?)?"
)
_OPEN_STRING = re.compile(r""""\s?:\s?"(?:[^"\\]|\\.)*\Z""", re.S)
_STRING_REACH = 2000  # characters that are searched for the start of a JSON string
_SHORT_TEXT_WORDS = 8


def cue_pattern(cue: str) -> re.Pattern[str]:
    """Matches the user's own phrase."""
    before = r"\b" if cue[0].isascii() and cue[0].isalnum() else ""
    after = "(?P<boxed>)" if cue.endswith("{") else "(?:(?P<field>[\"'] ?:)| ?:)?"
    return re.compile(before + re.escape(cue) + after, re.I)


def before_space(text: str, index: int) -> int:
    """A space is part of the next word's token, so it goes with the spelling."""
    return index - 1 if index and text[index - 1] == " " else index


class CuedStatement:
    """What follows one cue: the rest of its line, or the inside of its box or tag."""

    def __init__(self, text: str, cue: re.Match[str]) -> None:
        self._text, self._cue, self._style = text, cue, cue.lastgroup
        gap = _GAP.match(text, cue.end())
        self._after_cue = gap.end() if gap else cue.end()
        window = text[self._after_cue : self._after_cue + MAX_LENGTH]
        self._at = self._after_cue + len(window) - len(window.lstrip())
        self._line, self._line_break, self._below = window.lstrip().partition("\n")
        self._closer = {"boxed": "}", "tag": "</answer>"}.get(self._style or "")
        self._truncated = len(window) == MAX_LENGTH and not self._line_break and not self._closer
        if self._closer:
            self._line = _enclosed(window.lstrip(), self._closer)

    def read(self, reader: StatementReader) -> Reading | None:
        line = self._line.rstrip()
        negated = _NEGATION.match(line) and not (self._closer or reader.labels)
        reading = None if negated else reader.read(line, alone=self._style == "boxed")
        if reading is None or "\\boxed" in line[: reading.end]:
            return None
        if self._truncated and reading.end >= len(line) - 1:
            return None
        if self._style == "terse":  # also a speaker's turn, a heading, or an option in a list
            heading = reading.kind == "text" and self._below.strip()
            if heading or not self._is_bare(reading) or self._below.lstrip().startswith("B:"):
                return None
        return None if self._heads_reasoning(reading) else reading

    def _heads_reasoning(self, reading: Reading) -> bool:
        """Whether a reply opens with "Answer:" as a heading, and then begins to work it out."""
        if self._style != "label" or self._cue.start() > self._cue.pos + 8:
            return False
        if self._text[self._cue.pos : self._cue.start()].strip("*#_ \n"):
            return False
        if reading.kind == "text" and _BEGINS_REASONING.match(self._line):
            return True
        return bool(self._below[:1].strip()) and not self._is_bare(reading)

    def leads_to(self, later: re.Match[str]) -> bool:
        """Whether this cue and a later one are boxes that hold parts of one answer."""
        end = self._at + len(self._line) + 1
        both = self._style == later.lastgroup == "boxed"
        return both and bool(_BETWEEN_BOXES.fullmatch(self._text, end, later.start()))

    def span(self, reading: Reading) -> tuple[int, int]:
        """Where the reasoning ends, and where the answer's spelling does."""
        inside = before_space(self._text, self._at + reading.start)
        return inside if reading.start else self._after_cue, self._at + reading.end

    def is_doubtful(self, reading: Reading) -> bool:
        """Whether to prefer any other answer, as in "I hope this answer is helpful"."""
        seam = self._text[self._cue.end() - 1 : self._cue.end() + 1]
        if re.fullmatch("[A-Za-z]{2}", seam):  # the user's cue "Answer" also begins "Answering"
            return True
        before = self._text[max(self._cue.start() - _STRING_REACH, 0) : self._cue.start()]
        if '"' in before and _OPEN_STRING.search(before):  # another field of a JSON reply
            return True
        if reading.kind != "text" or self._closer:
            return False
        comment = _COMMENT.fullmatch(self._line.split()[0].strip(".,!")) or _PASSIVE.match(
            self._line
        )
        return self._style == "terse" or bool(comment or _POINTS_BACK.search(before[-16:]))

    def complete_at(self, reading: Reading, *, ended: bool) -> int | None:
        """Where the answer's sentence ends, if no further text could change the answer."""
        line = self._line
        if self._closer:
            end = self._at + len(line) + len(self._closer)
            more = (
                self._style == "boxed" and not ended and _BOX_MAY_FOLLOW.fullmatch(self._text, end)
            )
            return None if more else end
        if self._style:  # a label may head a whole solution
            settled = self._is_bare(reading)
        else:
            settled = (
                reading.kind != "text" or len(line[: reading.end].split()) <= _SHORT_TEXT_WORDS
            )
            stop = sentence_end(line, 0 if reading.kind == "text" else reading.end)
            if settled and stop and reading.end <= stop[1] < len(line):
                return self._at + stop[1]
        return self._at + len(line.rstrip()) if ended or (settled and self._line_break) else None

    def _is_bare(self, reading: Reading) -> bool:
        """Whether the line is an answer and no more, rather than the start of reasoning."""
        line = self._line.strip()
        if reading.kind == "choice" or (reading.kind == "label" and not reading.start):
            return True
        if len(line) - reading.end > 48 or not _BARE_REMAINDER.fullmatch(line, reading.end):
            return False
        if reading.kind == "text":
            words = line[: reading.end].split()
            is_sentence = line.endswith(".") and sum(map(str.islower, words)) >= 4
            return len(words) <= 5 and not is_sentence
        return not reading.start or line[: reading.start].rstrip().endswith("=")


def _enclosed(text: str, closer: str) -> str:
    """What stands before the closer; nothing if it never comes."""
    depth = 0
    for mark in re.finditer(rf"\\.|{re.escape(closer)}|[{{}}]", text):
        if mark[0] == closer and (depth == 0 or closer != "}"):
            return text[: mark.start()]
        depth += {"{": 1, "}": -1}.get(mark[0], 0)
    return ""
