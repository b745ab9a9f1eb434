"""The vote and the text measures, for answers that a user already has."""

import re
from collections.abc import Iterable

from pyuqfast._checks import MAX_PATHS
from pyuqfast.errors import InputTypeError
from pyuqfast.kinds.answer.statement import StatementReader, as_statement
from pyuqfast.kinds.answer.voting import representatives
from pyuqfast.measures.catalog import of_source
from pyuqfast.measures.similarity import Similarity
from pyuqfast.measures.texts import measures_of
from pyuqfast.method.vote import Vote, tally
from pyuqfast.parsing.qualifiers import kept_apart
from pyuqfast.parsing.reading import MAX_LENGTH, Reading


def vote(
    answers: Iterable[str | float | None], *, answer_type: str = "auto", similarity: str = "exact"
) -> Vote:
    """Normalise `answers` and count them. None stands for a path with no answer.

    `similarity` says which free-text answers count as one, as in `text_measures`.
    """
    reader = StatementReader(answer_type)
    if isinstance(answers, str):
        raise InputTypeError("answers must be a list of answers, not one string.")

    def read(answer: str | float | None) -> Reading | None:
        return None if answer is None else reader.read(as_statement(answer), alone=True)

    readings = kept_apart([read(answer) for answer in answers])
    given = [(one.answer, one.kind) for one in readings if one and one.answer]
    same = representatives(given, answer_type, Similarity(similarity))
    votes = [same.get(one.answer, one.answer) if one and one.answer else None for one in readings]
    return tally(votes)


def text_measures(
    texts: Iterable[str | None], *, similarity: str = "exact", question: str = ""
) -> dict[str, float]:
    """Return how much `texts` disagree. For all five measures, higher is less confident.

    Args:
        texts: Compared whole. To compare only the answers of replies that reason, give
            ``map(extract_answer, replies)``. None stands for no reply, and is like no other text.
        similarity: ``"exact"`` (but for case, spacing and the spelling of a number), ``"jaccard"``
            over words, ``"nli"`` for facebook/bart-large-mnli, or another NLI model's name.
        question: An NLI model reads it before each text.
    """
    if isinstance(texts, (str, bytes)) or not isinstance(texts, Iterable):
        raise TypeError(f"texts must be a list of strings, not {type(texts).__name__}.")
    texts = list(texts)
    if not 0 < len(texts) <= MAX_PATHS:
        raise ValueError(f"There are {len(texts):,} texts: give from 1 to {MAX_PATHS:,}.")
    for text in [*texts, question]:
        if text is not None and not isinstance(text, str):
            raise TypeError(f"A text must be a string, not {type(text).__name__}.")
    forms = [None if text is None else _normalised(text) for text in texts]
    return measures_of(forms, Similarity(similarity), question or "", of_source("texts"))


def _normalised(text: str) -> str:
    """Use the vote's normal form only where it covers the whole text."""
    line = " ".join(text.split())
    reading = StatementReader().read(line) if len(line) <= MAX_LENGTH else None
    if reading and reading.answer:
        left_out = line[: reading.start] + line[reading.end :]
        if not re.search(r"\w", left_out):
            return reading.answer
    return line.casefold().rstrip(".!?")
