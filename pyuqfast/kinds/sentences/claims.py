"""Puts each sentence of a reply as a statement that can be judged alone.

Nothing here judges a sentence, or keeps one from being judged.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

from pyuqfast.kinds.sentences import english
from pyuqfast.kinds.sentences.citations import without_citations
from pyuqfast.kinds.sentences.evidence import Index
from pyuqfast.kinds.sentences.table_rows import row_statements

_LIST_MARKER = re.compile(r"^(?:[#>*+•-]+ +)*\**(?:(?:Step )?\d{1,3}[.):]\** +)?")
_LONE_MARKER = re.compile(r"\W*(?:\d{1,3}|[A-Za-z])[.)]\W*")
_YES_OR_NO = re.compile(r"\W*(?:(?P<yes>yes)|no)\b", re.I)
_BARE_WORDS = 3


class Claim(NamedTuple):
    statement: str
    said: str  # the sentence's own words, without markup and citations
    is_denied: bool = False  # the reply says "No" to the statement
    is_bare: bool = False  # it is an answer such as "Yes", whose own words are in no context
    cited: tuple[int, ...] = ()  # the numbers of the passages that it names
    topic: str = ""  # the earlier sentence that its pronoun points to
    may_be_talk: bool = True  # "Of course!" is none if it is the whole answer to a question

    @property
    def stated(self) -> str:
        """What the reply vouches for. A bare "30 days" leaves out its question's numbers."""
        return self.said if self.statement.endswith(f"? {self.said}") else self.statement


def claims(
    reply: str, spans: Sequence[tuple[int, int]], question: str, index: Index
) -> list[Claim | None]:
    """Give a claim for each span of the reply, or None for one that has no words."""
    rows = row_statements(reply)
    found: list[Claim | None] = []
    subject = topic = ""
    has_answered = False
    for number, (start, end) in enumerate(spans):
        sentence = rows.get(start, reply[start:end])
        text, cited = without_citations(sentence.replace("’", "'"), index)
        text = _LIST_MARKER.sub("", text.strip()).replace("**", "")
        is_a_marker = number + 1 < len(spans) and number > 0 and _LONE_MARKER.fullmatch(text)
        if is_a_marker or not any(map(str.isalnum, text)):
            found.append(None)
            continue

        claim = _as_yes_or_no(text, question)
        if not (claim or has_answered):
            claim = _as_a_bare_answer(text, question, is_alone=len(spans) == 1)
        if claim is None and (pronoun := english.OPENING_PRONOUN.match(text)):
            claim = Claim(_with_subject(text, pronoun, subject), text, topic=topic)
        elif claim is None:
            claim = Claim(text[:1].upper() + text[1:], text)
            if not text.endswith(":"):
                subject = english.subject_of(text)
                topic = text
        has_answered |= text.endswith(".")
        found.append(claim._replace(cited=cited))
    return found


def _with_subject(text: str, pronoun: re.Match[str], subject: str) -> str:
    if not subject:
        return text
    return subject + ("'s" if pronoun["possessive"] else "") + text[pronoun.end() :]


def _last_sentence(question: str) -> str:
    return re.split(r"(?<=[.!?:])\s+|\n", question.strip())[-1]


def _as_yes_or_no(text: str, question: str) -> Claim | None:
    """A reply such as "Yes, it is." claims what was asked."""
    verdict = _YES_OR_NO.match(text)
    asked = _last_sentence(question)
    if not (verdict and asked and english.FUNCTION_WORDS.issuperset(english.words(text))):
        return None
    return Claim(
        english.as_a_statement(asked), text, not verdict["yes"], is_bare=True, may_be_talk=False
    )


def _as_a_bare_answer(text: str, question: str, *, is_alone: bool) -> Claim | None:
    """A reply's first words, such as "30 days.", are read together with what they answer."""
    asked = _last_sentence(question)
    is_short = len(english.words(text)) <= _BARE_WORDS and not text.endswith((":", "?"))
    if not (is_short and asked.endswith("?")):
        return None
    asks_yes_or_no = english.as_a_statement(asked) != asked
    may_be_talk = not (is_alone and asks_yes_or_no)
    return Claim(f"{asked} {text}", text, is_bare=True, may_be_talk=may_be_talk)
