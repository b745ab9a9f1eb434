"""Reads the answer of a reply that is checked. That reply is never one of the paths."""

import contextlib
from collections import Counter

from pyuqfast.engine.requests import Job
from pyuqfast.errors import InputError, checking
from pyuqfast.kinds.answer import mentions, model_reading
from pyuqfast.kinds.answer.cutting import NoAnswer, named_answer
from pyuqfast.kinds.answer.extract import Extractor
from pyuqfast.kinds.answer.groups import AnswerPaths
from pyuqfast.kinds.answer.model_choices import label_of
from pyuqfast.method.paths import Reasoning
from pyuqfast.records.completions import Completion

_MOST_BARE_WORDS = 3


def read_reply(group: AnswerPaths, reply: Completion) -> Job[Reasoning]:
    """The model's own paths in `group` show what kind of answer to look for."""
    reader = group.reader
    extractor = group.extractor
    kinds = Counter(path.found.kind for path in group.paths if path.found)
    known = [path.spelling for path in group.paths if path.found]
    if 2 * kinds.total() > len(group.paths):  # so the prompt has a short answer
        reader.openness = 0.0
    is_number = 2 * kinds["number"] > kinds.total() and bool(extractor.numbers(reply.text))

    with checking("reply"):
        (given,) = reader.by_the_rules([reply])
        (path,) = yield from model_reading.read(reader, [given], is_number=is_number, known=known)
        if given.is_unread and extractor.labels:
            return (yield from label_of(reader, given))
    if path.found or not given.is_unread or path.error is NoAnswer.OPEN_ENDED:
        return path
    return _as_a_bare_phrase(reply, extractor) or path


def _as_a_bare_phrase(reply: Completion, extractor: Extractor) -> Reasoning | None:
    """Read a reply such as "blue whale"."""
    phrase = extractor.reply_in(reply.text)[1].strip()
    if not 0 < len(phrase.split()) <= _MOST_BARE_WORDS:
        return None
    if mentions.is_denied(phrase, len(phrase)) or extractor.cues.search(phrase):
        return None
    with contextlib.suppress(InputError):
        return named_answer(phrase, extractor)
    return None
