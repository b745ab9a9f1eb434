"""The events whose probabilities make up an answer's. Answers, labels and options all use these.

A spelling's event is that its tokens come next, followed by an ending. An answer's probability is
the sum over its spellings, less the part that a longer spelling claims: "3 1/2" comes off "3", and
"password_reset" comes off "password".
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pyuqfast.engine.requests import Bounds, Query
from pyuqfast.errors import ModelError
from pyuqfast.parsing.endings import CLOSED, WORD, ends
from pyuqfast.prompts.vocabulary import Vocabulary, common_length

# In 16 bits, probabilities from two forward passes may disagree by several percent.
_MOST_TOTAL = 1.1


class Spelling(NamedTuple):
    text: str
    answer: str
    kind: str

    def extends(self, other: "Spelling") -> bool:
        return self.text.startswith(other.text) and ends(other.kind, self.text[len(other.text) :])


@dataclass(eq=False)
class Event:
    """One spelling, and the disjoint ways in which it can end."""

    spelling: Spelling
    tokens: list[int]
    queries: list[Query]
    # Each of these reaches a separator, as in "18,", and ends a number only if no digit follows.
    open_ends: list[list[int]]
    parent: "Event | None" = None  # the longest other event that contains this one
    is_in_a_difference: bool = False  # which magnifies errors


def bounds_of(reply: float | Bounds) -> Bounds:
    return reply if isinstance(reply, Bounds) else Bounds(reply, reply)


def forked(
    vocabulary: Vocabulary, stem: Sequence[int], rest: str, continuations: Sequence[str]
) -> tuple[list[int], list[list[int]]]:
    """Return the tokens that all the continuations share, and each one's tokens from there.

    Were each to fork where it likes, their probabilities could add up to more than 1.
    """
    joins = [vocabulary.join(stem, rest + text) for text in continuations]
    keep, more = vocabulary.join(stem, rest) if rest else (len(stem), [])
    reasoning = [*stem[:keep], *more]
    sequences = [[*stem[:keep], *more] for keep, more in joins]
    fork = common_length([reasoning, *(sequence[:-1] for sequence in sequences)])
    return reasoning[:fork], [sequence[fork:] for sequence in sequences]


def spelled(vocabulary: Vocabulary, tokens: Sequence[int]) -> Query:
    """Ask whether the tokens' text comes next, whatever punctuation merges into the last one."""
    return Query(tokens[:-1], vocabulary.starting_like(tokens[-1]))


def events_of(
    vocabulary: Vocabulary, spellings: Sequence[Spelling], sequences: Sequence[list[int]]
) -> list[Event]:
    """Make an event of each spelling and its tokens, and link those that lie inside others."""
    by_tokens: dict[tuple[int, ...], Event] = {}
    for spelling, tokens in zip(spellings, sequences, strict=True):
        if tuple(tokens) not in by_tokens:
            by_tokens[tuple(tokens)] = _event(vocabulary, spelling, tokens)
    events = list(by_tokens.values())

    by_text = defaultdict(list)
    for event in events:
        by_text[event.spelling.text].append(event)
    for event in events:
        text = event.spelling.text
        starts = (other for end in range(len(text) + 1) for other in by_text.get(text[:end], ()))
        around = [other for other in starts if _contains(vocabulary, other, event)]
        event.parent = max(around, key=lambda other: len(other.spelling.text), default=None)
        if event.parent:
            event.is_in_a_difference = event.parent.is_in_a_difference = True
    return events


def _event(vocabulary: Vocabulary, spelling: Spelling, tokens: list[int]) -> Event:
    if spelling.kind == CLOSED:
        return Event(spelling, tokens, [spelled(vocabulary, tokens)], [])
    if spelling.kind == WORD:
        return Event(spelling, tokens, [Query(tokens)], [])

    event = Event(spelling, tokens, [Query(tokens, vocabulary.endings(spelling.kind))], [])
    *stem, last = tokens
    for ending, is_open in vocabulary.other_endings(spelling.kind, last):
        if is_open:
            event.open_ends.append(stem + ending)
        else:
            event.queries.append(Query(stem + ending))
    return event


def _contains(vocabulary: Vocabulary, outer: Event, inner: Event) -> bool:
    """Whether `inner` is `outer` and then an ending, as "3 1/2" is "3" and a space."""
    *stem, last = outer.tokens
    if outer is inner or inner.tokens[: len(stem)] != stem or len(inner.tokens) == len(stem):
        return False
    piece = vocabulary.pieces[last]
    first, *more = (vocabulary.pieces[token] for token in inner.tokens[len(stem) :])
    following = first.removeprefix(piece) + "".join(more)
    same_start = inner.tokens[len(stem)] == last or (first != piece and first.startswith(piece))
    return same_start and ends(outer.spelling.kind, following)


def total(terms: Sequence[Bounds]) -> Bounds:
    """Add up the probabilities of disjoint events, as logs."""
    if len(terms) == 1:
        return terms[0]
    return Bounds(_log_sum([x.low for x in terms]), _log_sum([x.high for x in terms]))


def _log_sum(logprobs: Sequence[float]) -> float:
    highest = max(logprobs, default=-math.inf)
    if highest == -math.inf:
        return highest
    return highest + math.log(math.fsum(math.exp(x - highest) for x in logprobs))


def answer_logprobs(logprobs: Mapping[Event, Bounds], answers: Iterable[str]) -> list[Bounds]:
    """Give each answer its log-probability under one path, from those of the path's events."""
    longer = defaultdict(list)
    for event, logprob in logprobs.items():
        if event.parent:
            longer[event.parent].append(logprob)

    terms: dict[str, list[Bounds]] = {answer: [] for answer in answers}
    for event, logprob in logprobs.items():
        if event.spelling.answer in terms:
            own = _less(logprob, total(longer[event])) if event in longer else logprob
            terms[event.spelling.answer].append(own)

    row = [total(some) for some in terms.values()]
    check_total(sum(math.exp(bounds.low) for bounds in row))
    # What is left above a probability of 1 is rounding, or the slack of an upper bound.
    return [Bounds(min(low, 0.0), min(high, 0.0)) for low, high in row]


def check_total(probability: float) -> None:
    """Refuse to report on a path under which different answers add up to more than 1."""
    if not probability <= _MOST_TOTAL:
        raise ModelError(f"Under one path, the answers' probabilities add up to {probability:.2f}.")


def _less(whole: Bounds, part: Bounds) -> Bounds:
    """Subtract probabilities, as logs. The result is lowest where the part is highest."""

    def difference(first: float, second: float) -> float:
        return first + math.log(-math.expm1(second - first)) if second < first else -math.inf

    return Bounds(difference(whole.low, part.high), difference(whole.high, part.low))
