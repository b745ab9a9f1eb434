"""Asks the model what a reply in prose has answered, and whether its prompt has a short answer."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from pyuqfast.engine.requests import Job, PathStart, Pause, Resume, SampleRequest
from pyuqfast.kinds.answer.cutting import Cutter, NoAnswer
from pyuqfast.kinds.answer.model_choices import choose_numbers
from pyuqfast.kinds.answer.stated_answers import VERDICTS, where_stated
from pyuqfast.method.few_shot import ANSWER_TOKENS, REQUEST_REACH, Task, both_ends
from pyuqfast.method.member import Member
from pyuqfast.method.paths import Found, Reasoning
from pyuqfast.options import Draws
from pyuqfast.parsing.reading import PHRASE, without_article

_TASKS = Path(__file__).with_name("reading.toml")
_IS_OPEN_ENDED = Task(_TASKS, "request")
_HAS_A_FORMAT = Task(_TASKS, "form")
_SHORT_ANSWER = Task(_TASKS, "answer")

# These are on a scale from the typical question of fact, 0, to the typical open request, 1.
_OPEN = 0.4
_OPEN_EVEN_IF_AGREED = 0.55
# The judge is not shown a prompt's images, and without them "What is the total?" seems open too.
_OPEN_EVEN_IF_AGREED_ABOUT_IMAGES = 1.0
_NAMES_A_FORMAT = 0.6  # in nats
_REPLY_REACH = 400  # characters at each end that the model is shown
# A request about a few words. A small model takes "thank you" in it for small talk.
_ABOUT_WORDS = re.compile(
    r"\W*(?:how (?:\w+ ){1,2}(?:say|spell) (?:\S+ ){1,5}in (?-i:[A-Z])\w+"
    r"|how (?:\w+ ){1,2}spell \S+"
    r"|translate (?:\S+ ){1,5}(?:in)?to \w+|what(?: is|['’]s) (?:\S+ ){1,3}word for(?: \S+){1,5}"
    r"|what does ['\"“‘][^\n]{1,30}['\"”’] mean(?: in \w+)?)\W*",
    re.I,
)


def names_a_format(member: Member, request: str) -> Job[bool]:
    """Whether a request says in its own words what form the reply should have."""
    (log_odds,) = yield from _HAS_A_FORMAT.log_odds(member, [request])
    return log_odds > _NAMES_A_FORMAT


def read(
    cutter: Cutter,
    paths: Sequence[Reasoning],
    *,
    is_number: bool = False,
    known: Sequence[str] = (),
) -> Job[list[Reasoning]]:
    """Give an answer to each path that states one which the rules have left unread.

    `known` are the spellings of other paths' answers.
    """
    unread = [i for i, path in enumerate(paths) if path.is_unread and not cutter.extractor.labels]
    # To small talk, a reply of one word such as "Hello!" is no answer.
    bare = {
        i: path.found for i, path in enumerate(paths) if path.found and _is_bare(cutter, path.found)
    }
    doubtful = [*unread, *bare]
    answered = sum(path.found is not None for path in paths) - len(bare)
    openness = (yield from _openness(cutter)) if len(doubtful) > answered else 0.0
    most_open = _OPEN_EVEN_IF_AGREED_ABOUT_IMAGES if cutter.prompt.pages else _OPEN_EVEN_IF_AGREED

    in_prose = [paths[i] for i in unread]
    answers: list[Found | None] = [None] * len(unread)
    if is_number or cutter.extractor.answer_type == "number":
        answers = yield from choose_numbers(cutter, in_prose)
    elif openness <= most_open:
        named = yield from _short_answers(cutter, [path.said for path in in_prose])
        for n, (path, answer) in enumerate(zip(in_prose, named, strict=True)):
            answers[n] = where_stated(cutter, path.said, answer, [*named, *known])

    done = list(paths)
    for i, found in zip(unread, answers, strict=True):
        if found:
            done[i] = _cut_at(cutter, paths[i], found)
        else:
            done[i] = replace(paths[i], error=NoAnswer.NOT_STATED)
    if any(answers):  # so that a bare word is scored as the same word in a sentence is
        for i, found in bare.items():
            done[i] = _cut_at(cutter, paths[i], replace(found, kind=PHRASE))

    if openness > (most_open if _most_agree(done) else _OPEN):
        for i in doubtful:
            done[i] = replace(cutter.answerless(paths[i]), error=NoAnswer.OPEN_ENDED)
    return [replace(path, is_unread=False) for path in done]


def _is_bare(cutter: Cutter, found: Found) -> bool:
    return bool(cutter.prompt.messages) and found.kind == "text" and not found.cued


def _most_agree(paths: Sequence[Reasoning]) -> bool:
    counts = Counter(path.answer for path in paths if path.answer not in (None, *VERDICTS))
    return max(counts.values(), default=0) > max(len(paths) / 2, 1)


def _openness(cutter: Cutter) -> Job[float]:
    """Say how far the prompt seems to be small talk, or to ask for advice, code or a text."""
    request = cutter.prompt.question
    is_about_words = len(request) < REQUEST_REACH and _ABOUT_WORDS.fullmatch(request)
    if cutter.openness is None and not (cutter.expects_short_answer or is_about_words):
        (cutter.openness,) = yield from _IS_OPEN_ENDED.on_its_scale(cutter.member, [request])
    return cutter.openness or 0.0


def _short_answers(cutter: Cutter, replies: list[str]) -> Job[list[str]]:
    """Have the model write each reply's short answer."""
    shown = [both_ends(cutter.extractor.reply_in(reply)[1], _REPLY_REACH) for reply in replies]
    distinct = sorted(set(filter(None, shown)))
    lines = (yield from _first_lines(cutter, distinct)) if distinct else {}

    answers = []
    for reply in shown:
        # The model may copy the whole sentence, as in "the tallest animal is the giraffe".
        answer = lines.get(reply, "").rpartition(" is ")[2]
        answers.append(without_article(answer).rstrip("."))
    return answers


def _first_lines(cutter: Cutter, replies: list[str]) -> Job[dict[str, str]]:
    """Return the line that the model writes after each reply, if it finishes one."""
    vocabulary = cutter.vocabulary
    form = "Question: {}\nReply: {}\nShort answer: {}"
    blocks = [form.format(*example) for example in _SHORT_ANSWER.table["examples"]]
    last = f"Question: {both_ends(cutter.prompt.question, REQUEST_REACH)}\nReply:"
    anchor = vocabulary.encode(last)
    stems = [vocabulary.join(anchor, f" {reply}\nShort answer:")[1] for reply in replies]
    room = max(map(len, stems)) + ANSWER_TOKENS
    prefix = _SHORT_ANSWER.prompt(cutter.member, blocks, last, room)
    if not prefix:
        return {}

    drawn = yield SampleRequest(
        prefix=prefix,
        starts=[PathStart("", stem) for stem in stems],
        limit=ANSWER_TOKENS,
        sampling=Draws(temperature=0.0, seed=0),
        stop=vocabulary.stop,
        pause_after=vocabulary.closing,
        likely_ends=["\n"],
    )
    while isinstance(drawn, Pause):
        ended = [i for i, tokens in drawn.drawn.items() if "\n" in vocabulary.decode(tokens)]
        drawn = yield Resume(end=ended, watch=[])

    lines = {}
    for reply, tokens in zip(replies, drawn, strict=True):
        text = vocabulary.text_after(prefix, [x for x in tokens if x not in vocabulary.stop])
        if "\n" in text or len(tokens) < ANSWER_TOKENS:
            lines[reply] = text.partition("\n")[0].strip()
    return lines


def _cut_at(cutter: Cutter, path: Reasoning, found: Found) -> Reasoning:
    """Cut a path at an answer that has no cue, or repeat the answer after a cue.

    That is needed where the reply opens with its answer. At a reply's start, most of the
    probability goes to other ways to begin.
    """
    first, _ = cutter.extractor.reply_in(path.said)
    opens_the_reply = not any(map(str.isalnum, path.said[first : found.start]))
    is_unspelled = found.start == found.end
    if not (is_unspelled or (opens_the_reply and cutter.prompt.messages)):
        return cutter.recut(path, path.said, "uncued", found)

    spelling = path.said[found.start : found.end].strip() or found.answer
    cued = cutter.extractor.with_cue(path.said)
    text = cued + (f"{spelling}}}" if cued.endswith("{") else f" {spelling}.")
    start = len(cued)
    end = len(text) - 1
    qualifier = found.qualifier._replace(start=start, end=end)
    found = replace(found, start=start, end=end, qualifier=qualifier)
    return cutter.recut(path, text, "forced", found)
