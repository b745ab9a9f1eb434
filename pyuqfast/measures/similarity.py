"""How alike two answers are, and which ones mean the same."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pyuqfast.errors import InputError, InputTypeError
from pyuqfast.options import NLI_MODEL
from pyuqfast.parsing.reading import MARKS


class Comparison(NamedTuple):
    # [N, N]: symmetric, from 0 to 1, with a diagonal of 1. None if no two texts are alike.
    weights: NDArray[np.float64] | None
    classes: list[int]  # for each text, the first text that means the same


class Similarity:
    """``"exact"``, ``"jaccard"``, ``"nli"``, or the name or folder of an NLI model."""

    def __init__(self, name: str) -> None:
        if not isinstance(name, str):
            raise InputTypeError(f"similarity must be a string, not {type(name).__name__}.")
        self.name = NLI_MODEL if name == "nli" else name
        self._nli = None
        if self.name in ("exact", "jaccard"):
            return
        if "/" not in self.name and not (name and Path(name).is_dir()):
            raise InputError(
                "similarity must be exact, jaccard, nli, or the name or folder of an NLI model, "
                f"and it is {name!r}."
            )
        from pyuqfast.measures import nli

        self._nli = nli.load(self.name)

    @property
    def is_a_model(self) -> bool:
        return self._nli is not None

    def compare(self, texts: Sequence[str], question: str = "") -> Comparison:
        """`texts` are distinct. An NLI model reads each as a reply to `question`."""
        if self.name == "exact" or len(texts) < 2:
            return Comparison(None, list(range(len(texts))))
        if self._nli is None:
            weights = _jaccard(texts)
            return Comparison(weights, _components(weights == 1))
        entails = self._nli.entailment(texts, question)
        mutual = np.minimum(entails, entails.T) > 0.5
        return Comparison((entails + entails.T) / 2, _components(mutual))


def _jaccard(texts: Sequence[str]) -> NDArray[np.float64]:
    # A sign or a decimal point belongs to its number: "-5" is not "5", nor "1.2" "2.1".
    words = [set(re.findall(rf"-?\d+(?:[.,/]\d+)*|[\w{MARKS}]+", text)) or {text} for text in texts]
    return np.array([[len(a & b) / len(a | b) for b in words] for a in words])


def _components(linked: NDArray[np.bool_]) -> list[int]:
    """Connected components, which unlike greedy clustering do not depend on the order."""
    first = np.arange(len(linked))
    while not np.array_equal(first, least := np.where(linked, first, len(linked)).min(1)):
        first = least
    return first.tolist()
