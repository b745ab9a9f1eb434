"""Asks the model what a reply in prose has answered, and finds where the reply states that."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from pyuqfast.engine.requests import Job, PathStart, Pause, Resume, SampleRequest
from pyuqfast.kinds.answer import mentions, refusals
from pyuqfast.kinds.answer.extract import Found, uncued
from pyuqfast.method import few_shot, scoring
from pyuqfast.method.few_shot import ANSWER_TOKENS, REQUEST_REACH, both_ends
from pyuqfast.method.member import Member
from pyuqfast.method.read import PathReader, Reasoning
from pyuqfast.method.vote import Ballot
from pyuqfast.options import Draws
from pyuqfast.parsing.reading import PHRASE, Reading, without_article

OPEN_ENDED = "The prompt asks for no short answer."
_NOT_STATED = "It states no short answer."
# On a scale from the typical question of fact, 0, to the typical open request, 1.
_OPEN, _OPEN_EVEN_IF_AGREED = 0.4, 0.55
_NAMES_A_FORMAT = 0.6  # in nats
_MOST_WORDS = 8
_REPLY_REACH = 400  # characters at each end that the model is shown
_VERDICTS = "yes", "no", "true", "false"  # a reply may give these without saying the word
_OPENING_VERDICT = re.compile(r"\W*(yes|no|true|false)(?!-?\w| \w)", re.I)
_ASKS_FOR_A_VERDICT = re.compile(
    r"(?:^|[.,:;!?]\s+|\n)(?:(?:is|are|was|were|do|does|did|has|have|had|can|could|will|would"
    r"|should|may|must|am)(?:n['’]t)? (?!you (?:\w+ ){0,3}(?:wh\w+|how)\b))"
    r"|\b(?:yes|true|whether|if)\b|, right\?",
    re.I,
)
# A request about a few words. A small model takes "thank you" in it for small talk.
_ABOUT_WORDS = re.compile(
    r"\W*(?:how (?:\w+ ){1,2}(?:say|spell) (?:\S+ ){1,5}in (?-i:[A-Z])\w+"
    r"|how (?:\w+ ){1,2}spell \S+"
    r"|translate (?:\S+ ){1,5}(?:in)?to \w+|what(?: is|['’]s) (?:\S+ ){1,3}word for(?: \S+){1,5}"
    r"|what does ['\"“‘][^\n]{1,30}['\"”’] mean(?: in \w+)?)\W*",
    re.I,
)


def names_a_format(member: Member, request: str) -> Job[bool]:
    return (yield from few_shot.log_odds(member, "form", [request]))[0] > _NAMES_A_FORMAT


def _openness(reader: PathReader) -> Job[float]:
    """How far the prompt seems to be small talk, or to ask for advice, code or a text."""
    request = reader.prompt.question
    is_about_words = len(request) < REQUEST_REACH and _ABOUT_WORDS.fullmatch(request)
    if reader.openness is None and not (reader.expects_short_answer or is_about_words):
        (reader.openness,) = yield from few_shot.on_its_scale(reader.member, "request", [request])
    return reader.openness or 0.0


def read(
    reader: PathReader,
    paths: Sequence[Reasoning],
    *,
    is_number: bool = False,
    known: Sequence[str] = (),
) -> Job[list[Reasoning]]:
    """The paths, with an answer for each that states one which the rules have left unread.

    `known` are the spellings of other paths' answers.
    """
    done, extractor = list(paths), reader.extractor
    unread = [i for i, path in enumerate(paths) if path.is_unread and not extractor.labels]
    # To small talk, a reply of one word such as "Hello!" is no answer.
    kinds = (path.found.kind if path.found and not path.found.cued else None for path in paths)
    bare = [i for i, kind in enumerate(kinds) if kind == "text" and reader.prompt.messages]
    answered = sum(path.found is not None for path in paths) - len(bare)
    openness = (yield from _openness(reader)) if len(unread + bare) > answered else 0.0
    answers: Sequence[Found | None] = [None] * len(unread)
    if is_number or extractor.answer_type == "number":
        answers = yield from scoring.choose_numbers(reader, [paths[i] for i in unread])
    elif openness <= _OPEN_EVEN_IF_AGREED:
        named = yield from _named(reader, [paths[i].said for i in unread])
        answers = [
            _place(reader, paths[i].said, x, [*named, *known])
            for i, x in zip(unread, named, strict=True)
        ]
    for i, found in zip(unread, answers, strict=True):
        done[i] = _cut(reader, paths[i], found) if found else replace(paths[i], error=_NOT_STATED)
    for i in bare if any(answers) else ():
        done[i] = _cut(reader, paths[i], replace(paths[i].found, kind=PHRASE))  # type: ignore[arg-type, type-var]
    most = max(
        Counter(p.answer for p in done if p.answer not in (None, *_VERDICTS)).values(), default=0
    )
    if openness > (_OPEN_EVEN_IF_AGREED if most > max(len(paths) / 2, 1) else _OPEN):
        for i in unread + bare:
            done[i] = replace(reader.answerless(paths[i]), error=OPEN_ENDED)
    return [replace(path, is_unread=False) for path in done]


def label_of(reader: PathReader, reply: Reasoning) -> Job[Reasoning]:
    """Of the labels that a reply mentions, the model's choice."""
    ballot = Ballot([reply], reader.extractor, {}, None)
    table = yield from scoring.TableScorer(reader, ballot).fill(
        [reply], has_all_paths=True, tight=False
    )
    (chosen,) = scoring.choose_labels([reply], reader.extractor, table[0])
    return replace(reply, error=_NOT_STATED) if chosen.is_guess else chosen


def _named(reader: PathReader, replies: list[str]) -> Job[list[str]]:
    """What the model writes as each reply's short answer."""
    member, words, examples = (
        reader.member,
        reader.member.vocabulary,
        few_shot.task("answer")["examples"],
    )
    shown = [both_ends(reader.extractor.reply_in(reply)[1], _REPLY_REACH) for reply in replies]
    if not (distinct := sorted(set(filter(None, shown)))):
        return [""] * len(replies)
    blocks = ["Question: {}\nReply: {}\nShort answer: {}".format(*example) for example in examples]
    last = f"Question: {both_ends(reader.prompt.question, REQUEST_REACH)}\nReply:"
    anchor = words.encode(last)
    stems = [words.join(anchor, f" {reply}\nShort answer:")[1] for reply in distinct]
    room = max(map(len, stems)) + ANSWER_TOKENS
    if not (prefix := few_shot.with_examples(member, "answer", blocks, last, room)):
        return [""] * len(replies)
    starts = [PathStart("", stem) for stem in stems]
    drawn = yield SampleRequest(
        *(prefix, starts, ANSWER_TOKENS, Draws(temperature=0.0, seed=0), words.stop),
        pause_after=words.closing,
        likely_ends=["\n"],
    )
    while isinstance(drawn, Pause):
        drawn = yield Resume([i for i, x in drawn.drawn.items() if "\n" in words.decode(x)], [])
    lines = {}
    for reply, tokens in zip(distinct, drawn, strict=True):
        text = words.text_after(prefix, [token for token in tokens if token not in words.stop])
        is_finished = "\n" in text or len(tokens) < ANSWER_TOKENS
        lines[reply] = text.partition("\n")[0].strip() if is_finished else ""
    # It may copy the whole sentence, as in "the tallest animal is the giraffe".
    return [
        without_article(lines.get(reply, "").rpartition(" is ")[2]).rstrip(".") for reply in shown
    ]


def _place(reader: PathReader, text: str, answer: str, others: list[str]) -> Found | None:
    """Where the reply first states the answer. It counts only if it does."""
    first, reply = reader.extractor.reply_in(text)
    question = reader.prompt.question
    reply = refusals.answering_part(reply, question)
    if answer.lower() in _VERDICTS:
        if opening := _OPENING_VERDICT.match(reply):  # which overrules the model
            return Found(opening[1].lower(), PHRASE, first, first, cued=False)
        if _ASKS_FOR_A_VERDICT.search(question):
            return Found(answer.lower(), PHRASE, first, first, cued=False)
        return None

    mention = _mention(reader, reply, answer)
    if mention and _lies_inside_the_question(reply, mention, question):
        return None
    if (
        " or " not in question
        and mention
        and mention.kind == PHRASE
        and _mention(reader, question, answer)
    ):
        # The model has only repeated the question. The reply may state another path's answer.
        new = sorted(x for x in set(others) if not _mention(reader, question, x))
        mention = next(filter(None, (_mention(reader, reply, other) for other in new)), None)
    # The model may shorten "Mount Everest" to "Everest" in one path, and not in another.
    for other in sorted(set(others), key=lambda other: (len(other), other)):
        longer = mention and mention.kind == PHRASE and _mention(reader, reply, other)
        if mention and longer and longer.start <= mention.start and mention.end <= longer.end:
            mention = longer
    return uncued(mention, text, first) if mention else None


def _lies_inside_the_question(reply: str, mention: Reading, question: str) -> bool:
    """Whether it only fills out a name that was asked about, as in "the 2031 FIFA World Cup"."""
    before = reply[: mention.start].split()[-1:]
    after = reply[mention.end :].split()[:1]
    is_a_name = all(word[0].isupper() or word[0].isdigit() for word in before + after)
    return bool(before and after and is_a_name and f"{before[0]} {after[0]}" in question)


def _mention(reader: PathReader, reply: str, answer: str) -> Reading | None:
    reading = reader.extractor.reader.read(answer) if answer.lower() not in ("", "none") else None
    if not (reading and reading.answer) or len(reading.answer.split()) > _MOST_WORDS:
        return None
    return mentions.first_mention(
        reply, reading, answer[reading.start : reading.end].strip("*_\"'")
    )


def _cut(reader: PathReader, path: Reasoning, found: Found) -> Reasoning:
    """A reply that opens with its answer is scored after a cue. At a reply's start, most of the
    probability goes to other ways to begin."""
    text, status = path.said, "uncued"
    first = reader.extractor.reply_in(text)[0]
    opens = not any(map(str.isalnum, text[first : found.start]))
    if found.start == found.end or (opens and reader.prompt.messages):
        spelling = text[found.start : found.end].strip() or found.answer
        cued = reader.extractor.with_cue(text)
        text = cued + (f"{spelling}}}" if cued.endswith("{") else f" {spelling}.")
        found, status = replace(found, start=len(cued), end=len(text) - 1), "forced"
        found = replace(found, qualifier=found.qualifier._replace(start=found.start, end=found.end))
    return reader.recut(path, text, status, found)
