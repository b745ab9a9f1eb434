"""Finds where a reply states the answer that a model has named for it. Only then does it count."""

import re

from pyuqfast.kinds.answer import mentions, refusals
from pyuqfast.kinds.answer.cutting import Cutter
from pyuqfast.kinds.answer.extract import uncued
from pyuqfast.kinds.answer.statement import StatementReader
from pyuqfast.method.paths import Found
from pyuqfast.parsing.reading import PHRASE, Reading

VERDICTS = "yes", "no", "true", "false"  # a reply may give these without saying the word
_MOST_WORDS = 8
_OPENING_VERDICT = re.compile(r"\W*(yes|no|true|false)(?!-?\w| \w)", re.I)
_ASKS_FOR_A_VERDICT = re.compile(
    r"(?:^|[.,:;!?]\s+|\n)(?:(?:is|are|was|were|do|does|did|has|have|had|can|could|will|would"
    r"|should|may|must|am)(?:n['’]t)? (?!you (?:\w+ ){0,3}(?:wh\w+|how)\b))"
    r"|\b(?:yes|true|whether|if)\b|, right\?",
    re.I,
)


def where_stated(cutter: Cutter, text: str, answer: str, others: list[str]) -> Found | None:
    """Find the first mention of the answer in a path's text. `others` are other paths' answers."""
    first, reply = cutter.extractor.reply_in(text)
    question = cutter.prompt.question
    reply = refusals.answering_part(reply, question)
    if answer.lower() in VERDICTS:
        verdict = _verdict(reply, answer, question)
        return Found(verdict, PHRASE, first, first, cued=False) if verdict else None

    reader = cutter.extractor.reader
    mention = _mention(reader, reply, answer)
    if mention is None or _lies_inside_the_question(reply, mention, question):
        return None
    if mention.kind == PHRASE and " or " not in question and _mention(reader, question, answer):
        # The model has only repeated the question. The reply may state another path's answer.
        new = sorted(other for other in set(others) if not _mention(reader, question, other))
        mention = next(filter(None, (_mention(reader, reply, other) for other in new)), None)
    if mention is None:
        return None

    # The model may shorten "Mount Everest" to "Everest" in one path, and not in another.
    for other in sorted(set(others), key=lambda other: (len(other), other)):
        longer = _mention(reader, reply, other) if mention.kind == PHRASE else None
        if longer and longer.start <= mention.start and mention.end <= longer.end:
            mention = longer
    return uncued(mention, text, first)


def _verdict(reply: str, named: str, question: str) -> str | None:
    if opening := _OPENING_VERDICT.match(reply):  # which overrules the model
        return opening[1].lower()
    return named.lower() if _ASKS_FOR_A_VERDICT.search(question) else None


def _lies_inside_the_question(reply: str, mention: Reading, question: str) -> bool:
    """Whether it only fills out a name that was asked about, as in "the 2031 FIFA World Cup"."""
    before = reply[: mention.start].split()[-1:]
    after = reply[mention.end :].split()[:1]
    is_a_name = all(word[0].isupper() or word[0].isdigit() for word in before + after)
    return bool(before and after and is_a_name and f"{before[0]} {after[0]}" in question)


def _mention(reader: StatementReader, text: str, answer: str) -> Reading | None:
    reading = None if answer.lower() in ("", "none") else reader.read(answer)
    if not (reading and reading.answer) or len(reading.answer.split()) > _MOST_WORDS:
        return None
    spelling = answer[reading.start : reading.end].strip("*_\"'")
    return mentions.first_mention(text, reading, spelling)
