"""Asks the model what a reply in prose has answered, and finds where the reply states that."""

import functools
import tomllib
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

from pyuqfast.config import Draws
from pyuqfast.method import score
from pyuqfast.method.member import Member
from pyuqfast.method.read import PathReader, Reasoning
from pyuqfast.method.vote import Ballot
from pyuqfast.parsing import mentions
from pyuqfast.parsing.extract import Found, uncued
from pyuqfast.parsing.reading import PHRASE, Reading, without_article
from pyuqfast.runtime.requests import Job, PathStart, Pause, Resume, SampleRequest

OPEN_ENDED = "The prompt asks for no short answer."
_NOT_STATED = "It states no short answer."
# On a scale from the typical question of fact, 0, to the typical open request, 1.
_OPEN, _OPEN_EVEN_IF_AGREED = 0.4, 0.55
_NAMES_A_FORMAT, _LEAST_SCALE = 0.6, 0.5  # in nats
_IS_AN_OPINION = -7.0  # a model that finds both values less likely has not followed the examples
_ANSWER_TOKENS, _MOST_WORDS = 16, 8
_REQUEST_REACH, _REPLY_REACH = 200, 400  # characters at each end that the model is shown
_VERDICTS = "yes", "no", "true", "false"  # a reply may give these without saying the word


@functools.cache
def _tasks() -> dict[str, Any]:
    return tomllib.loads(Path(__file__).with_name("reader.toml").read_text("utf-8"))


def _ends(text: str, reach: int) -> str:
    text = text if len(text) <= 2 * reach else f"{text[:reach]} ... {text[-reach:]}"
    return " ".join(text.split())


def _with_examples(member: Member, task: str, blocks: list[str], last: str, room: int) -> list[int]:
    """As a plain text, which suits every model. It has as many examples as leave `room` tokens."""
    for count in range(len(blocks), -1, -1):
        tokens = member.prompter.plain_tokens(
            "\n\n".join([_tasks()[task]["lead"], *blocks[:count], last])
        )
        if len(tokens) + room <= (member.context_length or len(tokens) + room):
            return tokens
    return []


def _leans(member: Member, task: str, requests: Sequence[str]) -> Job[list[float]]:
    """By how many nats the model prefers the task's second value. 0 if the task does not fit."""
    field, examples = _tasks()[task]["field"], _tasks()[task]["examples"]
    blocks = [f"Request: {example}\n{field}: {value}" for example, value in examples]
    lasts = (f"Request: {_ends(request, _REQUEST_REACH)}\n{field}:" for request in requests)
    prompts = [_with_examples(member, task, blocks, last, _ANSWER_TOKENS) for last in lasts]
    if not all(prompts):
        return [0.0] * len(requests)
    table = yield from score.logprobs_of(
        member, prompts, [f" {x}" for x in _tasks()[task]["values"]]
    )
    return [b - a if max(a, b) > _IS_AN_OPINION else 0.0 for a, b in table.clip(min=-30).tolist()]


def names_a_format(member: Member, request: str) -> Job[bool]:
    return (yield from _leans(member, "form", [request]))[0] > _NAMES_A_FORMAT


def _openness(reader: PathReader) -> Job[float]:
    """How far the prompt seems to be small talk, or to ask for advice, code or a text.

    Each model has its own bias, so it also judges a few requests whose kind is known.
    """
    if reader.openness is None and not reader.expects_short_answer:
        facts, others = _tasks()["request"]["typical"]
        own, *known = yield from _leans(
            reader.member, "request", [reader.prompt.question, *facts, *others]
        )
        low, high = fmean(known[: len(facts)]), fmean(known[len(facts) :])
        reader.openness = (own - low) / (high - low) if high - low > _LEAST_SCALE else 0.0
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
        answers = yield from score.choose_numbers(reader, [paths[i] for i in unread])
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
    table = yield from score.TableScorer(reader, ballot).fill(
        [reply], has_all_paths=True, tight=False
    )
    (chosen,) = score.choose_labels([reply], reader.extractor, table[0])
    return replace(reply, error=_NOT_STATED) if chosen.is_guess else chosen


def _named(reader: PathReader, replies: list[str]) -> Job[list[str]]:
    """What the model writes as each reply's short answer."""
    member, words, examples = (
        reader.member,
        reader.member.vocabulary,
        _tasks()["answer"]["examples"],
    )
    shown = [_ends(reader.extractor.reply_in(reply)[1], _REPLY_REACH) for reply in replies]
    if not (distinct := sorted(set(filter(None, shown)))):
        return [""] * len(replies)
    blocks = ["Question: {}\nReply: {}\nShort answer: {}".format(*example) for example in examples]
    last = f"Question: {_ends(reader.prompt.question, _REQUEST_REACH)}\nReply:"
    anchor = words.encode(last)
    stems = [words.join(anchor, f" {reply}\nShort answer:")[1] for reply in distinct]
    room = max(map(len, stems)) + _ANSWER_TOKENS
    if not (prefix := _with_examples(member, "answer", blocks, last, room)):
        return [""] * len(replies)
    starts = [PathStart("", stem) for stem in stems]
    drawn = yield SampleRequest(
        *(prefix, starts, _ANSWER_TOKENS, Draws(temperature=0.0, seed=0), words.stop),
        pause_after=words.closing,
        likely_ends=["\n"],
    )
    while isinstance(drawn, Pause):
        drawn = yield Resume([i for i, x in drawn.drawn.items() if "\n" in words.decode(x)], [])
    texts = (words.text_after(prefix, [t for t in some if t not in words.stop]) for some in drawn)
    lines = dict(zip(distinct, (text.partition("\n")[0].strip() for text in texts), strict=True))
    # It may copy the whole sentence, as in "the tallest animal is the giraffe".
    return [
        without_article(lines.get(reply, "").rpartition(" is ")[2]).rstrip(".") for reply in shown
    ]


def _place(reader: PathReader, text: str, answer: str, others: list[str]) -> Found | None:
    """Where the reply first states the answer. It counts only if it does."""
    first, reply = reader.extractor.reply_in(text)
    mention = _mention(reader, reply, answer)
    if answer.lower() in _VERDICTS:  # the reply's first word overrules the model
        opening = "".join(filter(str.isalpha, reply.split()[0])).lower() if reply.split() else ""
        verdict = opening if opening in _VERDICTS else answer.lower()
        return Found(verdict, PHRASE, first, first, cued=False)
    question = reader.prompt.question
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
