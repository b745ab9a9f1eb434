"""A little English grammar. It shapes what is searched for and read, and decides no verdict."""

import re

_FUNCTION = """a about after all also am an and any are as at be been being but by can could d did
do does for from had has have he her here him his how however i if in into is it its just let ll m
may me might more my no not of on or other our please re s she should so some such t than that the
their them then there therefore these they this those to too us ve very was we were what when where
which who why will with would yes you your don doesn didn isn aren cannot"""
FUNCTION_WORDS = frozenset(_FUNCTION.split())
_VERBS = "is are was were has have had can could will would should may must do does did"
_AUXILIARIES = frozenset(_VERBS.split())
_ARTICLES = "the", "a", "an", "my", "this", "your"
_MOST_SUBJECT_WORDS = 5

# A pronoun that opens a sentence, and stands for something in an earlier one.
OPENING_PRONOUN = re.compile(
    r"(?:He|She|They|It(?! (?:is|'s|may be) \w+ (?:to|that)\b)|(?P<possessive>His|Her|Their|Its))"
    r"\b(?!')"
)


def words(text: str) -> list[str]:
    return re.findall(r"\d+(?:[.,]\d+)*|[^\W\d_]+", text.casefold())


def as_a_statement(question: str) -> str:
    """Turn "Is the hall open?" into "the hall is open." Other questions stay as they are."""
    verb, *rest = question.rstrip("? ").split() or [""]
    verb = verb.lower()
    if verb not in _AUXILIARIES or not rest:
        return question

    subject_length = 2 if rest[0] in _ARTICLES else 1
    while subject_length < len(rest) - 1 and rest[subject_length][0].isupper():
        subject_length += 1
    kept_verb = [] if verb in ("do", "does", "did") else [verb]
    return " ".join([*rest[:subject_length], *kept_verb, *rest[subject_length:]]) + "."


def subject_of(sentence: str) -> str:
    """Return the words before the first that looks like a verb, or "" if they are not plain."""
    every = sentence.split()
    for i in range(1, min(len(every), _MOST_SUBJECT_WORDS + 1)):
        if _is_the_verb(every, i):
            subject = every[:i]
            opens_well = subject[0] in ("The", "A") or subject[0].lower() not in FUNCTION_WORDS
            ends_well = subject[-1].lower() not in FUNCTION_WORDS
            is_plain = opens_well and ends_well and "," not in "".join(subject)
            return " ".join(subject) if is_plain else ""
    return ""


def _is_the_verb(every: list[str], i: int) -> bool:
    word = every[i]
    before = every[i - 1]
    if not word.islower() or word == "of":
        return False
    if word in _AUXILIARIES or word.endswith("ed"):
        return True
    follows_a_name = before[0].isupper() and before.lower() not in FUNCTION_WORDS
    has_a_verbs_ending = word.endswith("s") and every[i + 1 : i + 2] != ["are"]
    return i > 1 and (has_a_verbs_ending or (follows_a_name and every[0] != "The"))
