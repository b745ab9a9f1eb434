"""The phrases that announce an answer, and the statement after each."""

import re

from pyuqfast.kinds.answer.statement import StatementReader
from pyuqfast.parsing.qualifiers import ADVERBS
from pyuqfast.parsing.reading import MAX_LENGTH, Reading, before_space, first_clause, sentence_end

BUILT_IN_CUES = re.compile(
    r"""(?P<boxed>\\(?:boxed|fbox)\ ?\{)
      | (?P<unbraced>\\(?:boxed|fbox)(?=\ [^\s{]|\d))
      | (?P<tag><answer>)
      | (?P<field>["'](?:final[_\ ]?)?answer["']\ ?:)
      | (?P<terse>(?:^|(?<=[.!?]\ ))(?-i:A):|(?<!\#)\#\#\#\#(?!\#))
      | (?P<label>\banswer[*_]{0,3}\ ?[:=→]|\bfinal\ answer[*_]{0,3}(?=\ ?\n))
      | (?P<sentence>
        \b(?:answer(?:\ (?:to|for)\ [^\n.:]{1,80}?)?|(?:correct|right|best)\ (?:option|choice))
        [*_]{0,3}\ (?:is|was|(?:would|will|should|must)\ be)\b(?:[*_]{0,3}\ ?:)?)""",
    re.I | re.M | re.X,
)
# Markup and line breaks between the cue and the answer belong to the reasoning, as do adverbs.
_TAG = r"(?:strong|b|em|i|u|mark|code|span|p|br|div)(?:[ ][^<>\n]{0,60})?/?>"
_EMOJI = "✅✓✔☑⭐\U0001f300-\U0001faff"
_GAP = re.compile(
    rf"""(?:[*_]{{1,3}}(?=\s|$))?
    (?: \s{{0,8}}(?:\\\[|\$\$|```\w{{0,12}})(?=\n)
      | \s{{0,8}}\n(?:[ \t]{{0,8}}(?:>|\#{{1,6}}|(?P<bullet>[-*•]))(?=\ ))?
      | \s{{0,8}}(?:</?{_TAG}|<\|begin_of_box\|>|[→⇒➡{_EMOJI}]\ufe0f?(?=\ ?[\w*$(]))
      | ,?\ (?:{ADVERBS.replace(" ", "[ ]")})(?:[,:]|(?=\ [^\s]))){{0,6}}""",
    re.X,
)
_CLOSING_TAG = re.compile(rf"</{_TAG}|<\|end_of_box\|>|```| ?[{_EMOJI}]")
_UNBRACED = re.compile(r"(?:\\[a-z]+|[^\s$\\])*")
_NEGATION = re.compile(r"not\b(?! enough| possible)|never \w|neither \(?[A-J\d]\b")
_BARE_REMAINDER = re.compile(r"[^\w\s.]*+(?: ?[^\W\d]++[^\w\s.]?){0,4}[^\w\s]*")
# A cue must begin its clause, unlike those in "a wrong answer is" and "some think the answer is".
_ITS_OWN_CLAUSE = re.compile(
    r"(?:^|[^\w\s'’*]|\d|\n|\b(?:so|and|thus|therefore|hence|then|means|(?-i:(?=\s[*_]*The ))"
    r"|(?:I|we)(?: can)? (?:think|believe|conclude|see|find|get|know))(?: that)?)"
    r"[\s*_]*(?:(?:the|my|our) )?[*_]*(?:(?:final|correct|right|best) )*[*_]*\Z",
    re.I,
)
_OWN = "the", "my", "our", "final", "correct", "right", "best"  # before "answer:"
_ANOTHERS = "your", "their", "'s", "wrong", "incorrect"
_PLACEHOLDER = re.compile(
    r"\W*(?:\\text\{)?(?:(?:your |the |final )*(?:answer|letter|number)(?: here)?|[._?]{2,}|…"
    r"|\\[lc]?dots)\W*|[\[<][A-Z_a-z ]{2,}[\]>]\W*|\$[A-Z]{3,}\W*",
    re.I,
)
# Between two boxes of one answer. The second matches while that could still be what follows a box.
_AFTER_BOX = r"(?:[\s$]|\\[()\[\],; ]|\\q?quad|\\text\{ ?)*"
_JOINT = r"(?:[,;&]|(?:\w+ )?(?:and|or|to)\b)"
_IN_ONE_SENTENCE = r"(?:(?!\b(?:not|wait|so|which|i\.e|that is)\b|[.!?]\s|\n\n).){0,40}"
_BETWEEN_BOXES = re.compile(_AFTER_BOX + _JOINT + _IN_ONE_SENTENCE, re.S | re.I)
_BOX_MAY_FOLLOW = re.compile(
    rf"(?!.*\n){_AFTER_BOX}(?:an?|o|t|\\[a-z]*|{_JOINT}{_IN_ONE_SENTENCE})?", re.I
)
_TURN = re.compile(r"\b(?:but|however|(?:al)?though|which is|not really)\b|\((?=[a-z]+\))")
_OPEN_STRING = re.compile(r""""\s?:\s?"(?:[^"\\]|\\.)*\Z""", re.S)
_STRING_REACH = 2000  # characters that are searched for the start of a JSON string
_SHORT_TEXT_WORDS = 8
_SHORT_PROSE_WORDS = 3
_BOXES = "boxed", "unbraced"
_IN_A_SENTENCE = "sentence", None  # the second is the user's own cue


def cue_pattern(cue: str) -> re.Pattern[str]:
    """Compile a pattern for the user's own cue."""
    if re.fullmatch(r"\w+(?:\.\w+)+", cue):  # a field inside others, such as seller.name
        cue = cue.rpartition(".")[2]
    before = r"\b" if cue[0].isascii() and cue[0].isalnum() else ""
    after = "(?P<boxed>)" if cue.endswith("{") else "(?:(?P<field>[\"'] ?:)| ?:)?"
    return re.compile(before + re.escape(cue) + after, re.I)


def is_in_a_json_string(text: str, cue: re.Match[str]) -> bool:
    """Whether the cue is part of the text of another field, such as a reason."""
    before = text[max(cue.start() - _STRING_REACH, cue.pos) : cue.start()]
    return '"' in before and bool(_OPEN_STRING.search(before))


class CuedStatement:
    """What follows one cue: the rest of its line, or the inside of its box or tag."""

    def __init__(self, text: str, cue: re.Match[str], ended: bool = False) -> None:
        self._text = text
        self._cue = cue
        self._style = cue.lastgroup
        gap = _GAP.match(text, cue.end())
        assert gap  # Every part of that pattern is optional.
        self._after_cue = gap.end()
        self._is_listed = bool(gap["bullet"])
        window = text[self._after_cue : self._after_cue + MAX_LENGTH]
        self._at = self._after_cue + len(window) - len(window.lstrip())
        self._line, self._line_break, self._below = window.lstrip().partition("\n")
        self._closer = {"boxed": "}", "tag": "</answer>"}.get(self._style or "")
        self._truncated = len(window) == MAX_LENGTH and not self._line_break and not self._closer
        if self._closer:
            self._line = _enclosed(window.lstrip(), self._closer)
        if self._style == "tag" and ended and "<" not in window and len(window) < MAX_LENGTH:
            # A server drops the closing tag, since that is the text which it stops at.
            self._line = window.strip()
            self._closer = ""
        if self._style == "unbraced":
            self._line = _UNBRACED.findall(self._line)[0].rstrip(".,")
        self._tag = _CLOSING_TAG.search(self._line, 1)

    def read(self, reader: StatementReader) -> Reading | None:
        line = self._line[: self._tag.start() if self._tag else None].rstrip()
        if not self._announces() or (_PLACEHOLDER.fullmatch(line) and not reader.labels):
            return None
        if self._is_listed and self._below.lstrip()[:2] in ("- ", "* ", "• "):  # one of several
            return None
        negated = _NEGATION.match(line) and not (self._closer or reader.labels)
        reading = None if negated else reader.read(line, alone=self._style in _BOXES)
        if reading is None or "\\boxed" in line[: reading.end]:
            return None
        if self._truncated and reading.end >= len(line) - 1:
            return None
        stop = None if self._closer else sentence_end(line)
        if stop and line[stop[0]] == "?" and reading.kind != "formula":
            return None
        if self._style == "terse":  # also a speaker's turn, a heading, or an option in a list
            heading = reading.kind == "text" and (self._below.strip() or self._cue[0] != "A:")
            if heading or not self._is_bare(reading) or self._below.lstrip().startswith("B:"):
                return None
        return None if self._heads_reasoning(reading) else reading

    def _announces(self) -> bool:
        """Whether the cue is the reply's own, and not part of a word, a remark or a condition."""
        seam = self._text[self._cue.end() - 1 : self._cue.end() + 1]
        if len(seam) == 2 and seam.isascii() and seam.isalpha():  # "Answer" also begins "Answering"
            return False
        if is_in_a_json_string(self._text, self._cue):
            return False
        if self._style == "label":
            return not self._label_word().endswith(_ANOTHERS)
        start = self._cue.start()
        before = self._text[max(start - _STRING_REACH, self._cue.pos) : start]
        is_own = _ITS_OWN_CLAUSE.search(before, max(len(before) - 60, 0))
        return self._style != "sentence" or bool(is_own and self._lead()[:1] != ["If"])

    def _lead(self) -> list[str]:
        """Return the words of the sentence that come before the cue."""
        before = self._text[max(self._cue.start() - MAX_LENGTH, self._cue.pos) : self._cue.start()]
        return before.replace(". ", "\n").replace("? ", "\n").rpartition("\n")[2].split()

    def _label_word(self) -> str:
        return "".join(self._lead()[-1:]).strip("*_#").lower()

    def is_aside(self) -> bool:
        """Whether it may be a what-if, as in "Without friction, the answer would be C"."""
        if self._style == "label":  # or a label such as "Student answer:"
            return self._label_word().isalpha() and self._label_word() not in _OWN
        lead = self._lead()
        after_a_clause = any(word.endswith(",") for word in lead[1:][-2:])
        return self._style == "sentence" and (after_a_clause or "would" in self._cue[0])

    def is_prose(self, reading: Reading) -> bool:
        """Whether it may be a remark on an earlier answer, as in "the answer is a whole number"."""
        is_wordy = reading.kind == "text" or reading.qualifier.is_strict
        is_long = len(first_clause(self._line).split()) > 1
        return self._style in _IN_A_SENTENCE and self._line[:1].islower() and is_wordy and is_long

    def rest(self, reading: Reading) -> str:
        """Return what follows the answer's sentence, or a turn such as "but" inside it."""
        end = self._at + reading.end
        line = self._text[end : end + MAX_LENGTH].partition("\n")[0]
        stop = (sentence_end(line) or (len(line),))[0]
        turn = _TURN.search(line, 0, stop)
        return self._text[end + (turn.start() if turn else stop) :]

    def _heads_reasoning(self, reading: Reading) -> bool:
        """Whether a reply opens with "Answer:" as a heading, and then begins to work it out."""
        if self._style != "label" or self._cue.start() > self._cue.pos + 8:
            return False
        if self._text[self._cue.pos : self._cue.start()].strip("*#_ \n"):
            return False
        begins_to_reason = self._line.startswith(("Let's ", "Let me ", "First,", "Step 1"))
        if reading.kind == "text" and begins_to_reason:
            return True
        return bool(self._below[:1].strip()) and not self._is_bare(reading)

    def leads_to(self, later: re.Match[str]) -> bool:
        """Whether this cue and a later one are boxes that hold parts of one answer."""
        end = self._at + len(self._line) + len(self._closer or "")
        both = self._style in _BOXES and later.lastgroup in _BOXES
        return both and bool(_BETWEEN_BOXES.fullmatch(self._text, end, later.start()))

    def span(self, start: int, end: int) -> tuple[int, int]:
        """Return where the reasoning before a part of the line ends, and where the part does."""
        reasoning_end = before_space(self._text, self._at + start) if start else self._after_cue
        return reasoning_end, self._at + end

    def complete_at(self, reading: Reading, *, ended: bool) -> int | None:
        """Where the answer's sentence ends, if no further text could change the answer."""
        line = self._line
        if self._closer:
            end = self._at + len(line) + len(self._closer)
            more = (
                self._style == "boxed" and not ended and _BOX_MAY_FOLLOW.fullmatch(self._text, end)
            )
            return None if more else end
        if self._is_listed and not (ended or self._below.strip()):
            return None
        if self._style not in _IN_A_SENTENCE:  # a label may head a whole solution
            settled = self._is_bare(reading)
        else:
            words = line[: reading.end].split()
            is_name = not line[: reading.end].islower()
            most = _SHORT_TEXT_WORDS if is_name else _SHORT_PROSE_WORDS
            settled = reading.kind != "text" or len(words) <= most
            stop = sentence_end(line, 0 if reading.kind == "text" else reading.end)
            if settled and stop and reading.end <= stop[1] < len(line):
                return self._at + stop[1]
        return self._at + len(line.rstrip()) if ended or (settled and self._line_break) else None

    def _is_bare(self, reading: Reading) -> bool:
        """Whether the line is an answer and no more, rather than the start of reasoning."""
        line = self._line[: self._tag.start() if self._tag else None].strip()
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
    """Return what stands before the closer, or an empty string if the closer never comes."""
    depth = 0
    for mark in re.finditer(rf"\\.|{re.escape(closer)}|[{{}}]", text):
        if mark[0] == closer and (depth == 0 or closer != "}"):
            return text[: mark.start()]
        depth += {"{": 1, "}": -1}.get(mark[0], 0)
    return ""
