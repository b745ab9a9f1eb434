"""The path-by-candidate table: the probability that the answer is `a` and ends there.

A spelling's event is that its tokens come next, followed by an ending. A candidate's probability is
the sum over its spellings, less the part that a longer spelling claims: "3 1/2" comes off "3".

A server lists only some tokens, and each further list costs a request. So there the table is a pair
of bounds, which is narrowed as far as the result needs.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from pyuqfast.measures.statistics import is_exact
from pyuqfast.method.member import Member
from pyuqfast.method.read import PathReader, Reasoning
from pyuqfast.method.vocabulary import common_length
from pyuqfast.method.vote import Ballot, Spelling
from pyuqfast.parsing.endings import CLOSED, ends
from pyuqfast.parsing.extract import Extractor, Found
from pyuqfast.parsing.mentions import is_denied
from pyuqfast.runtime.requests import (
    Bounds,
    Job,
    Query,
    ScoreRequest,
    TokenReading,
    TokenStatsRequest,
)

_MOST_SPELLINGS = 64  # the most used are scored under every path, and another only under its own

# Whether "18," ends the number takes one more token to tell. That look is skipped where it could
# change a result by less than these shares.
_FINE = math.log(1e-5)  # of a likely winner's probability under that path
_COARSE = math.log(1e-3)  # of another candidate's mean
_CLOSE = math.log(0.99)  # a contender this near the best may still win

# How far apart a server may leave the bounds of one event, at first.
_ROUGH = 1e-2
_TIGHT = 4e-4  # for given paths and the table's measures; and among labels, as a share of the best
_NARROWING = 4  # at each turn in which a likely winner is not yet exact

_Array = NDArray[np.float64]
_Key = tuple[tuple[int, ...], str, str, tuple[Spelling, ...]]  # what tells paths apart here


def bounds_of(reply: float | Bounds) -> Bounds:
    return reply if isinstance(reply, Bounds) else Bounds(reply, reply)


@dataclass(eq=False)
class _Event:
    spelling: Spelling
    tokens: list[int]
    parent: "_Event | None" = None  # the longest other event that contains this one
    terms: list[Bounds] = field(default_factory=list)  # the log-probabilities of its endings
    # Separators not yet looked past: the log-probability of reaching each, and the tokens to it.
    open_ends: list[tuple[Bounds, list[int]]] = field(default_factory=list)
    precise: bool = False  # it is a term of a difference, which magnifies errors

    tolerance: float = 0.0

    @property
    def logprob(self) -> Bounds:
        return Bounds(*np.logaddexp.reduce(self.terms).tolist())

    @property
    def at_most(self) -> float:
        terms = self.terms + [reached for reached, _ in self.open_ends]
        return float(np.logaddexp.reduce([term.high for term in terms]))


def _totals(events: list[_Event]) -> dict[str, float]:
    """For each answer, about the log of its probabilities' sum over the paths."""
    totals: dict[str, float] = defaultdict(lambda: -math.inf)
    for event in events:
        answer = event.spelling.answer
        totals[answer] = float(np.logaddexp(totals[answer], event.at_most))
    return totals


def _forked(
    reader: PathReader, stem: Sequence[int], rest: str, continuations: Sequence[str]
) -> tuple[list[int], list[list[int]]]:
    """The tokens up to the last that all the continuations share, and each one's tokens from there.

    Were each to fork where it likes, their probabilities could add up to more than 1.
    """
    words = reader.member.vocabulary
    joins = [words.join(stem, rest + text) for text in continuations]
    keep, more = words.join(stem, rest) if rest else (len(stem), [])
    reasoning = [*stem[:keep], *more]
    sequences = [[*stem[:keep], *more] for keep, more in joins]
    fork = common_length([reasoning, *(sequence[:-1] for sequence in sequences)])
    reader.check_fits("The prompt with a path and an answer", max(map(len, sequences)) + 1)
    return reasoning[:fork], [sequence[fork:] for sequence in sequences]


def _spelled(reader: PathReader, tokens: Sequence[int], tolerance: float = 0.0) -> Query:
    """The event that their text comes next, whatever punctuation merges into its last token."""
    return Query(tokens[:-1], reader.member.vocabulary.starting_like(tokens[-1]), tolerance)


def shares(
    reader: PathReader, choices: Sequence[tuple[list[int], str, tuple[str, str]]]
) -> Job[_Array]:
    """Each choice is a stem, the text after it, and two texts of which one must come next.

    Returns the bounds of the logs of each text's share of the two: [2, choices, texts].
    """
    forks = [_forked(reader, *choice) for choice in choices]
    queries = [[_spelled(reader, tokens) for tokens in both] for _, both in forks]
    rows = yield ScoreRequest(reader.prefix, [stem for stem, _ in forks], queries)
    own = np.array([[*map(bounds_of, row)] for row in rows]).transpose(2, 0, 1).clip(min=-1e30)
    return own - np.logaddexp(own, own[::-1, :, ::-1])


def support_of_answers(
    reader: PathReader, paths: Sequence[Reasoning], ballot: Ballot
) -> Job[dict[str, float]]:
    """For each answer: its spellings' probabilities, summed over only the paths that gave it."""
    own = sorted((p.stem, p.rest, p.gap, s) for p in paths if (s := ballot.spelling_of(p)))
    forks = [_forked(reader, stem, rest, [gap + s.text]) for stem, rest, gap, s in own]
    queries = [[Query(tokens)] for _, (tokens,) in forks]
    logprobs = yield ScoreRequest(reader.prefix, [stem for stem, _ in forks], queries)
    support: dict[str, float] = defaultdict(float)
    for (*_, spelling), (logprob,) in zip(own, logprobs, strict=True):
        support[spelling.answer] += math.exp(bounds_of(logprob).low)
    return support


def choose_labels(
    paths: Sequence[Reasoning], extractor: Extractor, table: _Array
) -> list[Reasoning]:
    """A path with no label takes the one that it makes most likely, unless it was cut off.

    That is a vote only if the path had mentioned the label.
    """
    chosen, labels = list(paths), extractor.reader.labels
    for i, path in enumerate(paths):
        if labels and path.found is None and not path.is_cut_off and table[i].max() > -math.inf:
            label, reply = labels.names[int(table[i].argmax())], extractor.reply_in(path.said)[1]
            named = (x.answer for x in labels.mentions(reply) if not is_denied(reply, x.start))
            chosen[i] = path.with_label(label, is_guess=label not in named or bool(path.error))
    return chosen


def choose_numbers(reader: PathReader, paths: Sequence[Reasoning]) -> Job[list[Found | None]]:
    """Of each path's last numbers, the one that the model finds likeliest after the path's cue."""
    numbers = [reader.extractor.numbers(path.said) for path in paths]
    chosen = [some[0] if some else None for some in numbers]
    if due := [i for i, some in enumerate(numbers) if len(some) > 1]:
        texts = {
            i: [paths[i].gap + paths[i].said[x.start : x.end].strip() for x in numbers[i]]
            for i in due
        }
        forks = [_forked(reader, paths[i].stem, paths[i].rest, texts[i]) for i in due]
        endings = reader.member.vocabulary.endings("number", after=".")  # anything but a digit
        queries = [[Query(tokens, endings) for tokens in some] for _, some in forks]
        rows = yield ScoreRequest(reader.prefix, [stem for stem, _ in forks], queries)
        for i, row in zip(due, rows, strict=True):
            chosen[i] = numbers[i][int(np.argmax([bounds_of(reply).low for reply in row]))]
    return chosen


def logprobs_of(member: Member, prompts: Sequence[list[int]], texts: Sequence[str]) -> Job[_Array]:
    """[prompts, texts]: that the text comes next. The prompts end alike."""
    queries = [Query(member.vocabulary.join(prompts[0], text)[1]) for text in texts]
    fork = common_length([prompt[:-1] for prompt in prompts])
    stems = [prompt[fork:] for prompt in prompts]
    rows = yield ScoreRequest(prompts[0][:fork], stems, [queries] * len(stems))
    return np.array([[bounds_of(reply).high for reply in row] for row in rows])


def token_readings(reader: PathReader, paths: Sequence[Reasoning]) -> Job[list[list[TokenReading]]]:
    """At each token of each path's whole text."""
    stems, texts = [], []
    for path in paths:
        text = reader.spaced(path.text) if path.drawn is None else path.text
        tokens = reader.tokens_for(text, path.drawn or reader.tail)
        reader.check_fits("The prompt with a path", len(tokens))
        start = common_length([tokens, reader.tail])
        stems.append(tokens[:start])
        texts.append(tokens[start:])
    return (yield TokenStatsRequest(reader.prefix, stems, texts))


class TableScorer:
    """Scores the ballot's candidates under one member's paths."""

    def __init__(self, reader: PathReader, ballot: Ballot) -> None:
        self._reader, self._vocabulary, self._ballot = reader, reader.member.vocabulary, ballot
        self._candidates = dict.fromkeys(ballot.candidates)
        own = [s for s in ballot.spellings if s.answer in self._candidates]
        most, others = _MOST_SPELLINGS + len(ballot.labels), set(ballot.spellings) - set(own)
        rivals = (s for s in ballot.spellings if s in others and any(map(s.extends, own[:most])))
        needed = list(dict.fromkeys([*own, *rivals]))
        self._common, self._rare = sorted(needed[:most]), set(needed[most:])

    def fill(self, paths: Sequence[Reasoning], *, has_all_paths: bool, tight: bool) -> Job[_Array]:
        """Return the lower and the upper bounds of the log-probabilities, [2, M, K]."""
        # Equal paths are scored once, and in one order, so that their order cannot show.
        keys = [
            (tuple(p.stem), p.rest, p.gap, tuple(self._rare & {self._ballot.spelling_of(p)}))
            for p in paths
        ]
        forks = {key: self._events(*key) for key in sorted(set(keys))}
        given = all(path.drawn is None for path in paths)
        allowed = np.full((len(paths), len(self._candidates)), _TIGHT if tight or given else _ROUGH)
        while True:
            rows = yield from self._rows(
                forks, dict(zip(keys, allowed, strict=True)), has_all_paths
            )
            table = np.array([rows[key] for key in keys]).transpose(2, 0, 1)
            low, high = np.exp(table)
            needed = self._needed(paths, low, high, allowed)
            if not ((high - low > needed) & (needed < allowed / 2) & (allowed > 1e-30)).any():
                return table
            allowed = needed

    def _needed(
        self, paths: Sequence[Reasoning], low: _Array, high: _Array, allowed: _Array
    ) -> _Array:
        """The tolerances that these probabilities call for. Given paths get an exact winner."""
        needed = allowed.copy()
        contends = np.array([answer in self._ballot.contenders for answer in self._candidates])
        if contends.any():
            likely = contends & (high.mean(0) >= low.mean(0)[contends].max())
            inexact = ~is_exact(low.mean(0), high.mean(0))
            gaps = (high - low).max(0) / _NARROWING
            needed[:, likely & inexact] = np.minimum(allowed / _NARROWING, gaps)[
                :, likely & inexact
            ]
            needed[:, likely & all(path.drawn is None for path in paths)] = 0
        if self._ballot.labels:  # a path that names none must choose, however unlikely all are
            choosing = np.array([path.found is None for path in paths])
            needed[choosing] = np.minimum(needed, _TIGHT * high.max(1, keepdims=True))[choosing]
        return np.minimum(needed, allowed)

    def _rows(
        self,
        forks: dict[_Key, tuple[list[int], list[_Event]]],
        tolerances: dict[_Key, _Array],
        has_all_paths: bool,
    ) -> Job[dict[_Key, list[Bounds]]]:
        for key, (_, some) in forks.items():
            allowed = dict(zip(self._candidates, tolerances[key].tolist(), strict=True))
            for event in some:
                answers = (e.spelling.answer for e in (event, event.parent) if e)
                event.tolerance = min(allowed.get(answer, 1.0) for answer in answers)
                event.terms, event.open_ends = [], []
        stems = [stem for stem, _ in forks.values()]
        events = [some for _, some in forks.values()]
        yield from self._score_spellings(stems, events)
        everything = [event for some in events for event in some]
        likely = self._ballot.contenders
        # Only likely winners need the fine look past separators. The totals can name them, unless
        # another member has some of the paths, or a longer spelling is still to be subtracted.
        if len(likely) > 1 and has_all_paths and not any(event.precise for event in everything):
            yield from self._look_past_separators(everything, len(forks), fine=())
            totals = _totals(everything)
            best = max(totals[answer] for answer in likely)
            likely = [answer for answer in likely if totals[answer] >= best + _CLOSE]
        yield from self._look_past_separators(everything, len(forks), fine=likely)
        return {key: self._row(some) for key, (_, some) in forks.items()}

    def _events(
        self, stem: Sequence[int], rest: str, gap: str, rare: Sequence[Spelling]
    ) -> tuple[list[int], list[_Event]]:
        spellings = [*self._common, *rare]
        shared, sequences = _forked(self._reader, stem, rest, [gap + s.text for s in spellings])
        by_tokens: dict[tuple[int, ...], _Event] = {}
        for spelling, sequence in zip(spellings, sequences, strict=True):
            by_tokens.setdefault(tuple(sequence), _Event(spelling, sequence))
        by_text = defaultdict(list)
        for event in by_tokens.values():
            by_text[event.spelling.text].append(event)
        for event in by_tokens.values():
            text = event.spelling.text
            starts = (
                other for end in range(len(text) + 1) for other in by_text.get(text[:end], ())
            )
            around = [other for other in starts if self._contains(other, event)]
            event.parent = max(around, key=lambda other: len(other.spelling.text), default=None)
            if event.parent:
                event.precise = event.parent.precise = True
        needed = [e for e in by_tokens.values() if self._counts(e) or self._counts(e.parent)]
        return shared, needed

    def _counts(self, event: _Event | None) -> bool:
        return event is not None and event.spelling.answer in self._candidates

    def _contains(self, outer: _Event, inner: _Event) -> bool:
        """Whether `inner` is `outer` and then an ending, as "3 1/2" is "3" and a space."""
        *stem, last = outer.tokens
        if outer is inner or inner.tokens[: len(stem)] != stem or len(inner.tokens) == len(stem):
            return False
        piece = self._vocabulary.pieces[last]
        first, *more = (self._vocabulary.pieces[token] for token in inner.tokens[len(stem) :])
        following = first.removeprefix(piece) + "".join(more)
        same_start = inner.tokens[len(stem)] == last or (first != piece and first.startswith(piece))
        return same_start and ends(outer.spelling.kind, following)

    def _other_endings(self, event: _Event) -> list[tuple[list[int], bool]]:
        *stem, last = event.tokens
        if event.spelling.kind == CLOSED:
            return []
        others = self._vocabulary.other_endings(event.spelling.kind, last)
        return [(stem + tokens, is_open) for tokens, is_open in others]

    def _score_spellings(self, stems: list[list[int]], events: list[list[_Event]]) -> Job[None]:
        queries: list[list[Query]] = [[] for _ in stems]
        for asked, some in zip(queries, events, strict=True):
            for event in some:
                if event.spelling.kind == CLOSED:
                    asked.append(_spelled(self._reader, event.tokens, event.tolerance))
                    continue
                endings = self._vocabulary.endings(event.spelling.kind)
                asked.append(Query(event.tokens, endings, event.tolerance))
                asked += [Query(x, None, event.tolerance) for x, _ in self._other_endings(event)]
        results = yield ScoreRequest(self._reader.prefix, stems, queries)

        for stem, some, replies in zip(stems, events, results, strict=True):
            values = map(bounds_of, replies)
            for event in some:
                event.terms.append(next(values))
                for tokens, is_open in self._other_endings(event):
                    if is_open:
                        event.open_ends.append((next(values), stem + tokens))
                    else:
                        event.terms.append(next(values))

    def _look_past_separators(
        self, events: list[_Event], paths: int, fine: Sequence[str]
    ) -> Job[None]:
        """The largest open ends go first. The rest are judged again by what those have added."""
        while True:
            totals, due = _totals(events), []
            for event in events:
                if event.precise:
                    least = -math.inf
                elif event.spelling.answer in fine:
                    least = _FINE + event.at_most
                else:
                    least = _COARSE + totals[event.spelling.answer] - math.log(paths)
                due += [(event, *end) for end in event.open_ends if end[0].high > least]
                event.open_ends = [end for end in event.open_ends if end[0].high <= least]
            if not due:
                return
            endings = self._vocabulary.endings("number", after=".")
            queries = [
                [Query((), endings, event.tolerance * math.exp(min(-reached.high, 700)))]
                for event, reached, _ in due
            ]
            results = yield ScoreRequest(self._reader.prefix, [end for *_, end in due], queries)
            for (event, reached, _), (reply,) in zip(due, results, strict=True):
                ended = bounds_of(reply)
                event.terms.append(Bounds(reached.low + ended.low, reached.high + ended.high))

    def _row(self, events: list[_Event]) -> list[Bounds]:
        row = {answer: [-math.inf] * 2 for answer in self._candidates}
        longer = defaultdict(list)
        for event in events:
            longer[event.parent].append(event.logprob)
        for event in filter(self._counts, events):
            totals = row[event.spelling.answer]
            for side, own in enumerate(event.logprob):
                # A difference is lowest where the part that comes off is highest.
                claimed = sum(math.exp(min(x[1 - side] - own, 0)) for x in longer[event])
                if claimed < 1:
                    totals[side] = float(np.logaddexp(totals[side], own + math.log1p(-claimed)))
        return [Bounds(min(low, 0.0), min(high, 0.0)) for low, high in row.values()]
