"""Finds where a reply declines to answer. These patterns can only take a vote away."""

import re

from pyuqfast.parsing.reading import sentence_end

# The speaker is the subject of a negation, as in "I do not have" or "I'm unable to".
_DECLINES = re.compile(
    r"\b[Ii](?:['’](?:m|ve|d))?(?: [a-z]+){0,2}?"
    r"(?: (?:not|no|never|cannot|unable|lack|refuse|decline)\b| [a-z]+n['’]t\b)"
)
# A guess after a doubt is still an answer: "I am not sure, but I think that it is Lima."
_GUESS = re.compile(
    r"\bbut\b(?=[^.]{0,24}\b(?:think|believe|guess|say|probably|likely|it(?: is|['’]s))\b)"
)
_APOLOGY = re.compile(r"\W*(?:I|Sorry|Apologies|Unfortunately)\b")
_SUBJECT_WORD = re.compile(r"\w{4,}")
_ASKING_WORDS = {"what", "which", "where", "when", "many", "much", "does", "tell", "name", "please"}
_MOST_BARE_WORDS = 5
_REACH = 2000  # characters of a reply in which a refusal is looked for


def declines(text: str) -> bool:
    return bool(_DECLINES.search(text, 0, _REACH))


def answering_part(reply: str, question: str) -> str:
    """Blank out what cannot hold the answer of a reply that declines. Places stay as they were.

    What is left is a bare answer at its start, a guess, or a sentence that takes up the whole
    question. Other sentences of such a reply are about something else, such as where to look.
    """
    if not declines(reply):
        return reply

    subject = _subject_words(question)
    kept = []
    for number, sentence in enumerate(_sentences(reply[:_REACH])):
        if refusal := _DECLINES.search(sentence):
            guess = _GUESS.search(sentence, refusal.end())
            start = (
                guess.end() if guess and not declines(sentence[guess.end() :]) else len(sentence)
            )
        else:
            is_bare = number == 0 and len(sentence.split()) <= _MOST_BARE_WORDS
            is_on_the_subject = bool(subject) and subject <= _subject_words(sentence)
            is_apology = bool(_APOLOGY.match(sentence))
            start = 0 if (is_bare and not is_apology) or is_on_the_subject else len(sentence)
        kept.append(" " * start + sentence[start:])
    return "".join(kept).ljust(len(reply))


def is_refusal(reply: str, question: str) -> bool:
    return declines(reply) and not answering_part(reply, question).strip()


def _subject_words(text: str) -> set[str]:
    return set(_SUBJECT_WORD.findall(text.casefold())) - _ASKING_WORDS


def _sentences(text: str) -> list[str]:
    """Split a text into pieces that add up to it."""
    sentences = []
    for line in text.splitlines(keepends=True):
        while stop := sentence_end(line):
            sentences.append(line[: stop[1]])
            line = line[stop[1] :]
        sentences.append(line)
    return sentences
