"""Reads the answer of a reply that is checked. That reply is never one of the paths."""

import contextlib
from collections import Counter

from pyuqfast.engine.requests import Job
from pyuqfast.errors import InputError, checking
from pyuqfast.kinds.answer import mentions, model_reading
from pyuqfast.method.groups import Group
from pyuqfast.method.read import Reasoning, named_answer
from pyuqfast.records.completions import Completion

_MOST_BARE_WORDS = 3


def read_reply(group: Group, reply: Completion) -> Job[Reasoning]:
    """The model's own paths in `group` show what kind of answer to look for."""
    reader, extractor = group.reader, group.extractor
    kinds = Counter(path.found.kind for path in group.paths if path.found)
    known = [path.spelling for path in group.paths if path.found]
    with checking("reply"):
        (given,) = reader.given([reply])
        if 2 * kinds.total() > len(group.paths):  # so the prompt has a short answer
            reader.openness = 0.0
        is_number = 2 * kinds["number"] > kinds.total() and bool(extractor.numbers(reply.text))
        (path,) = yield from model_reading.read(reader, [given], is_number=is_number, known=known)
        if given.is_unread and extractor.labels:
            return (yield from model_reading.label_of(reader, given))
    if path.found:
        return path
    words = extractor.reply_in(reply.text)[1].strip()
    is_bare = 0 < len(words.split()) <= _MOST_BARE_WORDS and not mentions.is_denied(
        words, len(words)
    )
    if (
        given.is_unread
        and path.error != model_reading.OPEN_ENDED
        and is_bare
        and not extractor.cues.search(words)
    ):
        with contextlib.suppress(InputError):  # such as "blue whale"
            return named_answer(words, extractor)
    return path
