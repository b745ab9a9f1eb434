"""What each sentence of a reply claims, as a statement that can be judged alone. For English."""

import re
from collections.abc import Sequence
from typing import NamedTuple

_FUNCTION = """a about after all also am an and any are as at be been being but by can could d did
do does for from had has have he her here him his how however i if in into is it its just let ll m
may me might more my no not of on or other our please re s she should so some such t than that the
their them then there therefore these they this those to too us ve very was we were what when where
which who why will with would yes you your don doesn didn isn aren cannot"""
# Words for the conversation and its sources, as opposed to the world.
_TALK = """according additional answer answers anything apologize article ask assist assistance
based below brief briefly certainly context course details document documents else feel follow
following follows free further given glad good great happy hello help helpful helps hi hope
information know luck mentioned need overview passage passages provide provided question questions
response sorry source sources summary sure text thank thanks unable unfortunately useful welcome
words"""
FUNCTION_WORDS, _TALK_WORDS = frozenset(_FUNCTION.split()), frozenset(_TALK.split())
_VERBS = "is are was were has have had can could will would should may must do does did"
_AUXILIARIES = frozenset(_VERBS.split())
_SOURCE = r"(?:passages?|context|documents?|sources?|text|article|information)"
_SAYS = r"(?:say|mention|state|specif|provid|contain|giv|answer|address"
_SAYS += r"|cover|discuss|determin|find|offer)"
_NOT_IN_THE_SOURCE = re.compile(
    rf"\b{_SOURCE}(?: \w+){{0,3}} (?:do|does|did)(?: not|n't) (?:\w+ly )?(?:{_SAYS}|includ)"
    rf"|\b(?:none|neither) of the (?:\w+ ){{0,2}}{_SOURCE}|\bno (?:\w+ )?(?:information|mention)\b"
    rf"|\bnot (?:\w+ly )?{_SAYS}\w* (?:in|by) (?:\w+ ){{0,4}}{_SOURCE}"
    r"|\b(?:answer|question) (?:\w+ ){0,3}cannot be|\b(?:im|not )possible to (?:\w+ an )?answer"
    rf"|(?:^\W*|\bI(?: am|'m)? )(?:unable to|cannot|can't|could not|do not|don't) "
    rf"(?:{_SAYS}|know|have)",
    re.I,
)
_CITATION = re.compile(
    r" ?(?:\[\^?(?:[a-z]+:? ?)?(\d{1,4}(?:[,-] ?\d{1,4})*)\]|\[(?:source|doc)[^\]\n]*\]"
    r"|\[[^\]\n]*\]\(\S*\)(?=\W*$)|\((?:passage|source|doc)\w* (\d[\d, &and]*)\))",
    re.I,
)
_ATTRIBUTION = re.compile(
    rf"^(?:(?:based on|according to|as \w+ in|in) (?:\w+ ){{0,2}}{_SOURCE}[^,:]{{0,20}}[,:]"
    rf"|(?:the )?{_SOURCE}(?: \d+)? (?:also )?\w+s that) ",
    re.I,
)
_MARKER = re.compile(r"^(?:[#>*+•-]+ +)*\**(?:(?:Step )?\d{1,3}[.):]\** +)?")
_LEANS = re.compile(
    r"(?:He|She|They|It(?! (?:is|'s|may be) \w+ (?:to|that)\b)|(His|Her|Their|Its))\b(?!')"
)
_BARE_WORDS, _MOST_SUBJECT_WORDS = 3, 5


class Claim(NamedTuple):
    statement: str
    is_denied: bool = False  # the reply says "No" to the statement
    is_bare: bool = False  # it is an answer such as "Yes", whose own words are in no context
    cited: tuple[int, ...] = ()  # the numbers of the passages that it names
    topic: str = ""  # the sentence that it leans on


def words(text: str) -> list[str]:
    return re.findall(r"\d+(?:[.,]\d+)*|[^\W\d_]+", text.casefold())


def leans(sentence: str) -> bool:
    return bool(_LEANS.match(sentence))


def claims(sentences: Sequence[str], question: str) -> list[Claim | None]:
    """None for a greeting, a lead-in, or a remark that the source does not say."""
    found, subject, topic = list[Claim | None](), "", ""
    for sentence in sentences:
        cited = (
            number for x in _CITATION.findall(sentence) for number in re.findall(r"\d+", "".join(x))
        )
        text = _MARKER.sub("", _CITATION.sub("", sentence.replace("’", "'")).strip()).replace(
            "**", ""
        )
        claim = None if any(found) else _answer(text, question)
        if not (claim or _is_talk(text, sentence, question)):
            text = _ATTRIBUTION.sub("", text)
            if lean := _LEANS.match(text):
                text = subject + "'s" * bool(lean[1]) + text[lean.end() :] if subject else text
            else:
                subject, topic = _subject(text), text
            claim = Claim(text[:1].upper() + text[1:], topic=topic if lean else "")
        found.append(claim and claim._replace(cited=(*map(int, cited),)))
    return found


def _is_talk(text: str, sentence: str, question: str) -> bool:
    every = words(text)
    content = set(every) - FUNCTION_WORDS - _TALK_WORDS
    if not content or text.endswith("?"):
        return True
    if lack := _NOT_IN_THE_SOURCE.search(text):  # unless it goes on to claim something after all
        return not re.search(r"[,;] (?:but|however|although|though)\b", text[lack.end() :])
    new = content - set(words(question))
    if text.endswith(":") or sentence.startswith(
        "#"
    ):  # a lead-in, unless it brings names or numbers
        return len(new) <= 3 or not any(
            x[0].isupper() or x[0].isdigit() for x in text.split()[1:] if {*words(x)} & new
        )
    talk = _TALK_WORDS.intersection(every)
    is_to_the_user = bool({"i", "me", "you", "your"} & {*every}) and len(talk) > 1
    return is_to_the_user and 2 * len(new) <= len(talk) and not any(map(str.isdigit, text))


def _answer(text: str, question: str) -> Claim | None:
    """A reply's first words, such as "Yes." or "30 days.", together with what they answer."""
    every, asked = words(text), re.split(r"(?<=[.!?:])\s+|\n", question.strip())[-1]
    if not (every and asked) or text.endswith((":", "?")):
        return None
    if every[0] in ("yes", "no") and FUNCTION_WORDS.issuperset(every):
        return Claim(_as_a_statement(asked), is_denied=every[0] == "no", is_bare=True)
    is_bare = (
        len(every) <= _BARE_WORDS
        and set(every) - FUNCTION_WORDS - _TALK_WORDS
        and asked.endswith("?")
    )
    return Claim(f"{asked} {text}", is_bare=True) if is_bare else None


def _as_a_statement(question: str) -> str:
    """ "Is the hall open?" becomes "the hall is open"."""
    verb, *rest = question.rstrip("? ").split() or [""]
    if (verb := verb.lower()) not in _AUXILIARIES or not rest:
        return question
    length = 1 + (rest[0] in ("the", "a", "an", "my", "this", "your"))
    while length < len(rest) - 1 and rest[length][0].isupper():
        length += 1
    return " ".join([*rest[:length], *[verb] * (not verb.startswith("d")), *rest[length:]]) + "."


def _subject(sentence: str) -> str:
    """Its words before the first that looks like a verb. Empty if that is not plain."""
    every = sentence.split()
    for i, word in enumerate(every[: _MOST_SUBJECT_WORDS + 1]):
        after_a_name = (
            i and every[i - 1][0].isupper() and every[i - 1].lower() not in FUNCTION_WORDS
        )
        is_verb = (
            word in _AUXILIARIES
            or word.endswith("ed")
            or (word.endswith("s") and every[i + 1 : i + 2] != ["are"] and i > 1)
        )
        if (
            i
            and word.islower()
            and word != "of"
            and (is_verb or (after_a_name and i > 1 and every[0] != "The"))
        ):
            is_plain = "," not in "".join(every[:i]) and (
                every[0] in ("The", "A") or every[0].lower() not in FUNCTION_WORDS
            )
            return (
                " ".join(every[:i])
                if is_plain and every[i - 1].lower() not in FUNCTION_WORDS
                else ""
            )
    return ""
