"""Where a reply ends: at the end of its turn, or where the model goes on to invent a question."""

import re
from collections import Counter

END_OF_TURN = re.compile(
    r"<\|(?i:im_(?:end|start)|eo[tms]\w*|end|return|pad|user|end.?(?:of.?)?"
    r"(?:text|turn|sentence|response|message|sequence)\w*)\|>"
    r"|<(?:/s|(?i:eos|pad)|end_of_turn|turn\||seed:eos)>|\[(?:EOS|PAD)\]"
)
_NEXT_EXAMPLE = re.compile(r"\n[ \t]{0,8}Q:|\[INST\]")
_QUESTIONS = "Q|Question|Problem|User|Human|Instruction"
# A reply may use these as headings of its own, so they end it only after its answer.
_SECTIONS = "Example|Exercise|Task|Input|Prompt|Query|Puzzle|Riddle"
# A reply that begins so is setting out the question that it was given.
_SETTING_OUT = re.compile(
    r"\W*(?:Let|Sure|Okay|OK|Certainly|Of course|First|We need|We are|To solve|Here)\b"
    r"|\W*\w[\w ]{0,24}\W{0,2}:|\s*[#\[]|.*:\W*$",
    re.S,
)
# A word, or a few that end in a number, and then a blank line: an answer, though it has no cue.
_A_BRIEF_REPLY = re.compile(r"(?!Step)(?:\S+|(?:\S+ ){1,5}\S*\d\.?) ?\n\s*")
_BRIEF_REACH = 300  # characters that hold such a reply and the heading after it
# A chat template's own header for a turn, whose marks a server or a log has left out.
_BARE_ROLE = re.compile(
    r"(?:(?<![:\s])(?<!\bis)\s{0,8}\n[ \t]{0,8}(?i:user|human|system|assistant|model)"
    r"|(?<=[.!?\d])(?:user|assistant))(?=[ \t]*\r?\n\s*\S)"
)
_LABEL = re.compile(r"^[#* ]{0,6}([^\W\d][\w ]{0,24}):", re.M)


def _heading(names: str) -> str:
    name = rf"(?:(?:Next|New|Another|Follow-up) )?(?i:{names})(?: ?#?\d{{1,3}})?"
    return (
        rf"(?:\n[ \t*#>]{{0,8}}|(?<=[.!?]) \*{{0,2}})(?:{name}\*{{0,2}}:|\[{name}\]|<{name}>)"
        rf"|\n(?:#{{1,6}} |\*\*){name}\*{{0,2}}(?= ?\n)"
    )


class Turns:
    """`prompt` is a plain one. The headings of its worked examples begin a question too."""

    def __init__(self, prompt: str = "") -> None:
        labels = _LABEL.findall(prompt[-8000:])
        own = [label for label, count in Counter(labels).items() if count > 1]
        own = [re.escape(label) for label in own if label != labels[-1]]
        self._question = re.compile(_heading("|".join([_QUESTIONS, *own])))
        self._section = re.compile(_heading(_SECTIONS))

    def end_of_reply(self, text: str, first: int, cues: re.Pattern[str]) -> int:
        last = len(text)
        begun = last - len(text[first:].lstrip())
        for pattern in _NEXT_EXAMPLE, END_OF_TURN, _BARE_ROLE:
            if end := pattern.search(text, begun, last):
                last = end.start()
        question = self._question.search(text, begun, last)
        if question and not _SETTING_OUT.match(text[begun : question.start()][:2000]):
            last = question.start()
        section = self._section.search(text, begun, min(last, begun + _BRIEF_REACH))
        brief = section and _A_BRIEF_REPLY.fullmatch(text[begun : section.start()][:200])
        if section and brief and not _SETTING_OUT.match(brief[0]) and "Example" not in section[0]:
            last = section.start()
        if cue := cues.search(text, first, last):
            for pattern in self._question, self._section:
                if end := pattern.search(text, cue.end(), last):
                    last = end.start()
        return last
