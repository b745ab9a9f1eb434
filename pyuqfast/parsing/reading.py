"""What the readers of each kind of answer share: their result, and where a sentence ends."""

import re
import unicodedata
from dataclasses import dataclass, field
from typing import NamedTuple

# The longest statement that is read. It keeps extraction linear in the length of the text.
MAX_LENGTH = 400
PHRASE = "phrase"  # the kind of a text that a sentence mentions. Any word may follow it.
TEXTS = "text", PHRASE


class Qualifier(NamedTuple):
    """The words around a value. With them, the answer runs from `start` to `end`."""

    before: str = ""
    after: str = ""
    is_strict: bool = False  # it differs even from the bare value, as "at least 5" does from "5"
    start: int = 0
    end: int = 0

    @property
    def words(self) -> str:
        return f"{self.before} {self.after}".strip()

    def around(self, value: str) -> str:
        return f"{self.before} {value} {self.after}".strip()


@dataclass(frozen=True)
class Reading:
    """The answer is spelled ``statement[start:end]``, with the markup that opens it."""

    answer: str | None  # None for a hedge, which also overrules earlier answers
    kind: str
    start: int
    end: int
    qualifier: Qualifier = field(default=Qualifier())


# Full-width forms and unusual spaces. The marks that end a sentence with no space after them stay.
_FOLDED = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F) if chr(code) not in "！？"}
_FOLDED |= dict.fromkeys(map(ord, "\u00a0\u2007\u2009\u202f\u3000"), ord(" "))


def folded(text: str) -> str:
    """Character for character, so that a place in the result is that place in `text`."""
    return text if text.isascii() else text.translate(_FOLDED)


def normal_text(text: str) -> str:
    """Neither case nor the way in which an accent or apostrophe is stored makes another answer."""
    return unicodedata.normalize("NFC", text.casefold()).replace("’", "'").replace("ʼ", "'")


def whole_words(pattern: str) -> str:
    """Chinese and Japanese have no spaces, so only a letter of an alphabet goes on a word."""
    letter = r"[^\W_\u2e80-\uffff]"
    return rf"(?<!{letter})(?:{pattern})(?!{letter}|[.,]\d)"


# For a character class. Python's \w leaves out accents that are stored apart, and the vowel signs
# of scripts such as Devanagari and Thai.
MARKS = "".join(c for c in map(chr, range(0x300, 0x3100)) if unicodedata.category(c)[0] == "M")
MARKS += "\u200c\u200d"

# Commands that change only how their argument looks.
STYLES = r"(?:text|math)(?!color)[a-z]*|boldsymbol|bm|pmb|underline|mbox|emph|textcolor\{#?\w+\}"
SWITCHES = r"color\{#?\w+\}|(?:displaystyle|bf|rm|[lL]arge|LARGE|[hH]uge)(?![a-z])"
OPENER = (
    r"""(?:[*_`"'“‘「(\[{]|\\[(\[] ?|\$\$? ?(?=\\|[-a-z])|\$(?=\$|[A-Z]\b)"""
    rf"|\\(?:{STYLES})\{{|\\(?:{SWITCHES}) ?)"
)
_OPENERS = re.compile(f"{OPENER}*")
CLOSERS = r"""[*_`"'”’」)\]}$\\]*"""

_SENTENCE_END = re.compile(rf"(?:(?<!\\)[.!?]+{CLOSERS}(?=\s(?![-+*/=×] ?\w)|$)|[。！？।؟])")
_ABBREVIATION = re.compile(
    r"\b(?:[a-z]|ca|sq|mrs?|ms|dr|st|mt|ft|jr|sr|rs|vs|prof|gen|approx|capt|cpt|col|lt|sgt|maj|adm|cmdr"
    r"|rev|fr|hon|sen|rep|gov|pres|vol|op|ch|fig|inc|ltd|co|corp|bros|ave|dept|univ)$",
    re.I,
)
_NUMBERED = re.compile(r"(?<=\bno)\. \d", re.I)
_NEW_SENTENCE = re.compile(
    r" +(?:Its?|The|This|That|These|So|He|His|She|Her|They|Their|We|You|I|There\w*|Thus|Hence|Wait"
    r"|But|However|Because|In|Let|Note)\b"
)
_EXPLANATION = re.compile(
    r",? (?:because|since)\b|, (?:as|which|so)\b|; (?=\w+ \w+ \w)|,(?:因为|因為|即)"
)


def sentence_end(text: str, start: int = 0) -> tuple[int, int] | None:
    """The span of the first punctuation after `start` that ends a sentence."""
    for stop in _SENTENCE_END.finditer(text, start):
        short = stop[0] == "." and _ABBREVIATION.search(text[start : stop.start()][-8:])
        if (not short or _NEW_SENTENCE.match(text, stop.end())) and not _NUMBERED.match(
            text, stop.start()
        ):
            return stop.span()
    return None


def first_clause(statement: str) -> str:
    stop = sentence_end(statement)
    sentence = statement[: stop[0]] if stop else statement
    return _EXPLANATION.split(sentence, maxsplit=1)[0]


def after_openers(text: str, start: int = 0) -> int:
    match = _OPENERS.match(text, start)
    return match.end() if match else start


def before_space(text: str, index: int) -> int:
    """A space is part of the next word's token, so it goes with the spelling."""
    return index - 1 if index and text[index - 1] == " " else index


def without_article(text: str) -> str:
    first, _, rest = text.partition(" ")
    return rest if first.lower() in ("the", "a", "an") and rest[:1].isalnum() else text
