"""Has a model tell a claim from talk, such as a greeting, a lead-in or "the passages do not say".

The checker does so by a regression on its hidden rows, which is fitted to the examples in
claims.toml at its first use. With no checker, the scorer's own model is shown examples.
"""

import functools
import re
import tomllib
from collections.abc import Sequence
from pathlib import Path
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from pyuqfast.engine.requests import Job
from pyuqfast.kinds.sentences.checker import Checker
from pyuqfast.method.few_shot import Task
from pyuqfast.method.member import Member

_IS_TALK = Task(Path(__file__).with_name("talk.toml"), "sentence")
_PENALTY = 0.5
_MARGIN = 0.1  # on a scale from the typical claim, -1, to typical talk, 1
_LEAST_ACCURACY = 0.85  # on examples that are left out. A weaker checker takes nothing for talk.
_OF_THE_MODEL = 0.45  # on a scale from the typical claim, 0, to typical talk, 1
# A small model is a poor judge, so it is asked only about sentences that have the form of talk.
_MAY_BE_TALK = re.compile(
    r"[:!?]$|\b(?:I|me|helps?|passages?|context|documents?|sources?|text|article|answer)\b"
)
_LONGEST = 400  # characters. A longer sentence is a claim.
# Where a further clause may begin. Talk in one clause must not hide a claim in another.
_JOINT = re.compile(
    r"[;:] +| [-–—] |,? (?=(?:but|although|though|because|whereas|yet) )|, (?=and |so )"
)
_LEAST_CLAUSE_WORDS = 3


class _Classifier:
    """A ridge regression, in its dual form since there are fewer examples than values."""

    def __init__(self, checker: Checker) -> None:
        talk, claims = examples()
        rows = checker.embeddings(talk + claims).astype(np.float64)
        self._centre = rows.mean(0)
        self._spread = rows.std(0) + 1e-9
        rows = self._normalised(rows)

        wanted = np.array([1.0] * len(talk) + [-1.0] * len(claims))
        inverse = np.linalg.inv(rows @ rows.T + _PENALTY * np.eye(len(rows)))
        dual = inverse @ wanted
        left_out = wanted - dual / np.diag(inverse)
        self.is_reliable = np.mean(left_out * wanted > 0) >= _LEAST_ACCURACY
        self._weights = rows.T @ dual

    def _normalised(self, rows: NDArray[np.floating]) -> NDArray[np.float64]:
        scaled = (rows - self._centre) / self._spread
        return scaled / (np.linalg.norm(scaled, axis=1, keepdims=True) + 1e-9)

    def values(self, rows: NDArray[np.floating]) -> list[float]:
        return (self._normalised(rows) @ self._weights).tolist()


_CLASSIFIERS = WeakKeyDictionary[Checker, _Classifier]()


@functools.cache
def examples() -> tuple[list[str], list[str]]:
    """Return the examples of talk, and those of claims."""
    file = tomllib.loads(Path(__file__).with_name("claims.toml").read_text("utf-8"))
    return file["talk"], file["claims"]


def with_clauses(sentence: str) -> list[str]:
    """Return the sentence and its clauses. It is talk only if all of those are."""
    clauses = [x for x in _JOINT.split(sentence) if len(x.split()) >= _LEAST_CLAUSE_WORDS]
    return list(dict.fromkeys([sentence, *clauses]))


def by_the_model(member: Member, sentences: Sequence[str]) -> Job[list[bool]]:
    """Say of each sentence whether it is talk."""
    short = [x for x in sentences if len(x) <= _LONGEST and _MAY_BE_TALK.search(x)]
    texts = sorted({text for sentence in short for text in with_clauses(sentence)})
    values = (yield from _IS_TALK.on_its_scale(member, texts)) if texts else []
    talk = {text for text, value in zip(texts, values, strict=True) if value > _OF_THE_MODEL}
    return [talk.issuperset(with_clauses(sentence)) for sentence in sentences]


def by_the_checker(checker: Checker, sentences: Sequence[str]) -> list[bool]:
    """Say of each sentence whether it is talk."""
    due = [x for x in sentences if len(x) <= _LONGEST and checker.fits(x, "")]
    if not due:
        return [False] * len(sentences)
    if checker not in _CLASSIFIERS:
        _CLASSIFIERS[checker] = _Classifier(checker)
    classifier = _CLASSIFIERS[checker]

    def talk_among(texts: list[str]) -> set[str]:
        values = classifier.values(checker.embeddings(texts)) if texts else []
        return {text for text, value in zip(texts, values, strict=True) if value > _MARGIN}

    talk = talk_among(due) if classifier.is_reliable else set()
    talk |= talk_among(sorted({clause for x in talk for clause in with_clauses(x)[1:]}))
    return [talk.issuperset(with_clauses(sentence)) for sentence in sentences]
