"""The executor for a log. It knows only bounds, from the log-probabilities in the replies.

A path is followed from where its answer begins. Each token that is listed there either completes a
candidate, rules all of them out, or leaves some open. Only the token that was drawn can be followed
further, so what the others leave open goes into the upper bounds alone.
"""

import math
from collections.abc import Iterator, Mapping, Sequence, Set
from contextlib import nullcontext
from typing import Any, NamedTuple

from pyuqfast.engine.loop import Batch, Executor, RunningJob, Take, Wake
from pyuqfast.engine.requests import LoggedPath, LogRequest, TokenReading
from pyuqfast.errors import InputError
from pyuqfast.parsing.endings import SEPARATORS, ends
from pyuqfast.parsing.turns import END_OF_TURN

_UNLISTED = -9999.0  # OpenAI's value for a drawn token that is not among the top 20
_SPACE_MARKS = [
    (mark.encode(), space) for mark, space in zip("Ġ▁Ċ", (b" ", b" ", b"\n"), strict=True)
]
_MOST_TOTAL = 1.02  # of the tokens that are listed at one place, whose values are rounded
_MALFORMED = "A choice's `logprobs` are not in OpenAI's format."


def _logprob(value: Any) -> float:
    if not value <= 1e-3:
        raise InputError(f"A log-probability must be at most 0, and one is {value}.")
    return min(value, 0.0)


def _bytes(entry: Mapping[str, Any]) -> bytes:
    return bytes(entry.get("bytes") or ()) or _legacy_bytes(entry["token"])


def _legacy_bytes(token: str) -> bytes:
    if token.startswith("bytes:\\x"):  # part of a character
        return bytes.fromhex(token.removeprefix("bytes:").replace("\\x", ""))
    return token.encode(errors="replace")


class Log:
    """One choice's tokens, in the chat format or the legacy one. Most are never looked at."""

    def __init__(self, logprobs: Mapping[str, Any]) -> None:
        self._chat = logprobs.get("content")
        self._legacy = logprobs
        # Some servers show a token's white space as its tokenizer's marks, and some leave it out.
        self._has_marks = False
        self.lost_spaces: dict[int, bytes] = {}

    def __len__(self) -> int:
        return len(self._chat or self._legacy["tokens"])

    def token(self, i: int) -> bytes:
        raw = _bytes(self._chat[i]) if self._chat else _legacy_bytes(self._legacy["tokens"][i])
        return self.lost_spaces.get(i, b"") + self._unmarked(raw)

    def _unmarked(self, token: bytes) -> bytes:
        if self._has_marks:
            for mark, space in _SPACE_MARKS:
                token = token.replace(mark, space)
        return token

    def is_known(self, i: int) -> bool:
        """llama.cpp gives a draft model's token a value of 0 and no list, where others have one."""
        if not self._chat or self._chat[i]["logprob"] != 0 or self._chat[i].get("top_logprobs"):
            return True
        return not any(place.get("top_logprobs") for place in self._chat)

    def logprob(self, i: int) -> float:
        if self._chat:
            return _logprob(self._chat[i]["logprob"])
        return _logprob(self._legacy["token_logprobs"][i])

    def others(self, i: int) -> Iterator[tuple[bytes, float]]:
        """Yield the listed tokens that were not drawn."""
        if self._chat:
            listed = [(_bytes(x), x["logprob"]) for x in self._chat[i].get("top_logprobs") or ()]
        else:
            top = (self._legacy.get("top_logprobs") or [None] * len(self))[i] or {}
            listed = [(_legacy_bytes(token), logprob) for token, logprob in top.items()]
        own = self.token(i).removeprefix(self.lost_spaces.get(i, b""))
        listed = [(self._unmarked(token), logprob) for token, logprob in listed]
        return ((token, _logprob(logprob)) for token, logprob in listed if token != own)

    def readings(self) -> list[TokenReading]:
        logprobs = [self.logprob(i) for i in range(len(self))]
        if _UNLISTED in logprobs or not all(map(self.is_known, range(len(self)))):
            raise InputError("A token has no log-probability, which the token measures need.")
        return [TokenReading(logprob, math.nan, -1) for logprob in logprobs]

    def find(self, text: bytes, later: int = 0) -> tuple[int, int] | None:
        """Return the token in which `text` begins, and the number of its bytes before that.

        The occurrence that is wanted has `later` more occurrences after it.
        """
        tail = b""
        for i in reversed(range(len(self))):
            token = self.token(i)
            tail = token + tail
            start = tail.rfind(text, 0, len(token) + len(text) - 1)
            while start >= 0 and later:
                start = tail.rfind(text, 0, start + len(text) - 1)
                later -= 1
            if start >= 0:
                # The first bytes of a character may be logged as an empty token.
                while not start and not text.lstrip()[:1].isascii() and i and not self.token(i - 1):
                    i -= 1
                return i, start
        return None

    def mend_spaces(self, text: bytes) -> None:
        """Give the tokens back the white space that they have in `text`, going from its end."""
        self._has_marks = True
        end = len(text.rstrip())
        for i in reversed(range(len(self))):
            token = self.token(i)
            if text.endswith(token, 0, end):  # else it is a stop token, or part of a character
                end -= len(token)
                # A lone space is an empty token. Otherwise it belongs to the word after it.
                if not (i and not self.token(i - 1).strip() and token):
                    space = text[len(text[:end].rstrip()) : end]
                    if space:
                        self.lost_spaces[i] = space
                    end -= len(space)


class _Outcome(NamedTuple):
    answers: frozenset[str | None]  # that are still possible; None is any other
    if_over: str | None  # the answer, if the reply ends here


class _Share(NamedTuple):
    """Some of a path's probability, and the answers that it may belong to."""

    probability: float
    answers: Set[str | None]
    is_listed: bool = True  # if not, it is what the listed tokens leave over
    spells: str | None = None  # the answer that its tokens spell in full


class Follower:
    """Follows logged paths to find the probabilities of one ballot's candidates."""

    def __init__(self, candidates: Sequence[str], spellings: Sequence[tuple[str, ...]]) -> None:
        self._candidates = candidates
        by_length = sorted(spellings, key=lambda one: len(one[0]))
        self._spellings = [(text.encode(), answer, kind) for text, answer, kind in by_length]
        self._outcomes: dict[bytes, _Outcome] = {}

    def bounds(self, path: LoggedPath) -> list[tuple[float, float]]:
        """Bound each candidate's log-probability. A path with no answer leaves its share open."""
        low = dict.fromkeys(self._candidates, 0.0)
        high = dict.fromkeys(self._candidates, 0.0)
        shares = list(self._shares(path, Log(path.logprobs))) if path.logprobs else []
        for share, answers, *_ in shares or [_Share(1.0, {*low, None})]:
            for answer in answers:
                if answer in high:
                    high[answer] += share
                    if len(answers) == 1:
                        low[answer] += share
        return [(_log(low[answer]), _log(high[answer])) for answer in self._candidates]

    def ratings(self, path: LoggedPath) -> list[float]:
        """Give each candidate, which is a number, the log-probability of the tokens listed for it.

        A listed "1" may be the start of "10". It is not if "10" is a token of its own. Otherwise it
        counts for whichever of the two is nearer to the likeliest rating.
        """
        shares = list(self._shares(path, Log(path.logprobs))) if path.logprobs else []
        shares = [share for share in shares if share.is_listed and share.answers - {None}]
        spelled = [share for share in shares if share.spells in self._candidates]
        found = dict.fromkeys(self._candidates, 0.0)
        if spelled:
            likeliest = float(max(spelled, key=lambda share: share.probability).spells or 0)
            whole = {share.spells for share in spelled}
            for share in shares:
                possible = [x for x in found if x in share.answers]
                possible = [x for x in possible if x == share.spells or x not in whole] or possible
                found[min(possible, key=lambda x: abs(float(x) - likeliest))] += share.probability
        return [_log(probability) for probability in found.values()]

    def _shares(self, path: LoggedPath, log: Log) -> Iterator[_Share]:
        if not path.answer_span:
            return
        text = path.text
        start, end = path.answer_span
        spelling = text[start:end].lstrip()
        rest = text[start:].rstrip().encode()
        place = log.find(rest)
        if not place:
            log.mend_spaces(text.encode())
            later = sum(text.startswith(text[start:end], i) for i in range(start + 1, len(text)))
            place = log.find(rest) or log.find(text[start:end].encode(), later)
        if not place:
            if spelling.isascii():  # a server may garble the parts of other characters
                raise InputError("A choice's `logprobs` do not spell its text.")
            return
        first, offset = place
        # A token may begin before the answer does, and its rivals must then begin alike.
        lead = log.token(first)[:offset] + text[start : end - len(spelling)].encode()
        reached = 1.0  # This is the probability of the tokens that were drawn so far.
        so_far = b""
        for i in range(first, len(log)):
            if not log.is_known(i):
                yield _Share(reached, self._after(lead, so_far).answers | {None}, is_listed=False)
                return
            own = math.exp(log.logprob(i))
            left = 1 - own
            for token, logprob in log.others(i):
                share = math.exp(logprob)
                left -= share
                answers, spells = self._after(lead, so_far + token)
                if log.lost_spaces:  # so this one may have lost a space too
                    answers |= self._after(lead, so_far + b" " + token).answers
                yield _Share(reached * share, answers, spells=spells)
            if 1 - left > _MOST_TOTAL:
                raise InputError(
                    f"The probabilities of the tokens at one place add up to {1 - left:.2f}."
                )
            unlisted = self._after(lead, so_far).answers | {None}
            yield _Share(reached * max(left, 0), unlisted, is_listed=False)
            reached *= own
            so_far += log.token(i)
            answers = self._after(lead, so_far).answers
            if len(answers) == 1:
                yield _Share(reached, answers, spells=next(iter(answers)))
                return
        # OpenAI lists nothing at the token that ends a reply, so the reply's end counts as certain.
        answer = self._after(lead, so_far).if_over
        yield _Share(reached, {answer}, spells=answer)

    def _after(self, lead: bytes, text: bytes) -> _Outcome:
        if text.startswith(lead):
            return self._outcome(text[len(lead) :])
        if lead.startswith(text):
            return self._outcome(b"")
        return _Outcome(frozenset([None]), None)

    def _outcome(self, text: bytes) -> _Outcome:
        """The longest spelling that `text` completes wins, unless a longer one may yet come."""
        if text not in self._outcomes:
            complete = None
            if_over = None
            still_open: set[str] = set()
            for spelling, answer, kind in self._spellings:
                if text.startswith(spelling):
                    rest = text[len(spelling) :].decode(errors="ignore")
                    if ends(kind, rest) or END_OF_TURN.match(rest):
                        complete = answer
                        if_over = answer
                        still_open.clear()
                    elif not rest.strip() or (kind == "number" and rest in SEPARATORS):
                        if_over = answer
                        still_open.add(answer)
                elif spelling.startswith(text):
                    still_open.add(answer)
            self._outcomes[text] = _Outcome(frozenset([complete, *still_open]), if_over)
        return self._outcomes[text]


def _log(probability: float) -> float:
    return min(math.log(probability), 0.0) if probability > 0 else -math.inf


class LogExecutor(Executor):
    """Answers requests from logged log-probabilities. It is its own batch, of one job at a time."""

    backend = "no model"

    def describe(
        self, stored: Sequence[Mapping[str, Any]] = (), *, is_relied_on: bool = False
    ) -> Mapping[str, Any]:
        return {"source": "completions"}

    def open(self, wake: Wake, *, in_order: bool) -> nullcontext[Batch]:
        return nullcontext(LogExecutor())

    def fill(self, take: Take) -> None:
        self._job = take()

    def step(self) -> bool:
        while self._job and self._job.request:
            try:
                self._job.resume(_answer(self._job.request))
            except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
                self._job.resume(error if isinstance(error, InputError) else InputError(_MALFORMED))
        return bool(self._job)

    def drop(self, job: RunningJob) -> None:
        """No job outlasts a step."""


def _answer(request: LogRequest) -> list[Any]:
    if request.candidates is not None:
        follower = Follower(request.candidates, request.spellings)
        follow = follower.ratings if request.as_listed else follower.bounds
        return [follow(path) for path in request.logged]
    if not all(path.logprobs for path in request.logged):
        raise InputError("The token measures need the `logprobs` of every choice.")
    return [Log(path.logprobs).readings() for path in request.logged]
