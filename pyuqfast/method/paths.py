"""A path as it was written, and as it is cut where its answer begins."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from pyuqfast.measures.statistics import sigmoid
from pyuqfast.parsing.reading import Qualifier

CUT_OFF = "It was cut off before its answer."


class Written(NamedTuple):
    """A reply as the model wrote it, with no cue added and nothing dropped."""

    text: str
    is_cut_off: bool
    tokens: list[int] | None = None  # the prompt's tail and its own, if it was sampled here
    draws: int = 0  # the number of tokens that the model wrote for it


@dataclass(frozen=True)
class Found:
    """An answer in a text. ``text[:start]`` is the reasoning, and ``text[start:end]`` spells it."""

    answer: str  # its normal form
    kind: str  # of value, which says what may end it: see `parsing.endings`
    start: int
    end: int
    cued: bool = True
    # Where the answer's sentence ends, once no further text could change it.
    complete_at: int | None = None
    qualifier: Qualifier = field(default=Qualifier())

    def moved(self, by: int) -> "Found":
        """Return the same answer, for a text that has so many more characters before it."""
        qualifier = self.qualifier._replace(
            start=max(self.qualifier.start + by, 0), end=max(self.qualifier.end + by, 0)
        )
        return replace(
            self,
            start=max(self.start + by, 0),
            end=self.end + by,
            complete_at=self.complete_at and self.complete_at + by,
            qualifier=qualifier,
        )


@dataclass(frozen=True)
class Reasoning:
    """A path, cut where its answer begins."""

    text: str
    status: str  # as in `Path`
    found: Found | None
    # For a model that scores it: the prompt's tail, and the path's tokens that lie before the cut.
    stem: list[int] = field(default_factory=list)
    rest: str = ""  # the text between those tokens and the cut
    gap: str = ""  # the space, if any, that goes between the cut and an answer
    drawn: list[int] | None = None  # like `stem`, but to the path's end, if it was sampled
    sampled: int = 0  # the number of tokens that the model wrote for it
    said: str = ""  # its text with no cue added
    written: Written | None = None
    probe_logit: float | None = None
    is_cut_off: bool = False  # by the limit on its tokens
    is_unread: bool = False  # the rules found no answer, so a model is still to be asked
    is_guess: bool = False  # it never named its answer, so it casts no vote
    error: str | None = None  # why it has no answer

    @property
    def answer(self) -> str | None:
        return self.found.answer if self.found else None

    @property
    def spelling(self) -> str:
        return self.text[self.found.start : self.found.end].lstrip() if self.found else ""

    @property
    def probe(self) -> float:
        """The probability that its answer is right, which is 0 if it has none."""
        return 0.0 if self.probe_logit is None else sigmoid(self.probe_logit)


def status_of(found: Found | None) -> str:
    if found is None:
        return "no_answer"
    return "ok" if found.cued else "uncued"
