"""Measures that need only texts: those of Lin et al. 2023, and semantic entropy."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from pyuqfast._checks import MAX_PATHS
from pyuqfast.kinds.answer.statement import StatementReader
from pyuqfast.measures.catalog import of_source
from pyuqfast.measures.similarity import Similarity
from pyuqfast.parsing.reading import MAX_LENGTH

_KEPT_EIGENVALUES = 0.9
_QUICKLY_COMPARED = 64  # distinct texts


def text_measures(
    texts: Iterable[str | None], *, similarity: str = "exact", question: str = ""
) -> dict[str, float]:
    """Return how much `texts` disagree. For all five measures, higher is less confident.

    Args:
        texts: Compared whole. To compare only the answers of replies that reason, give
            ``map(extract_answer, replies)``. None stands for no reply, and is like no other text.
        similarity: ``"exact"`` (but for case, spacing and the spelling of a number), ``"jaccard"``
            over words, ``"nli"`` for facebook/bart-large-mnli, or another NLI model's name.
        question: An NLI model reads it before each text.
    """
    if isinstance(texts, (str, bytes)) or not isinstance(texts, Iterable):
        raise TypeError(f"texts must be a list of strings, not {type(texts).__name__}.")
    texts = list(texts)
    if not 0 < len(texts) <= MAX_PATHS:
        raise ValueError(f"There are {len(texts):,} texts: give from 1 to {MAX_PATHS:,}.")
    for text in [*texts, question]:
        if text is not None and not isinstance(text, str):
            raise TypeError(f"A text must be a string, not {type(text).__name__}.")
    forms = [None if text is None else _normalised(text) for text in texts]
    return measures_of(forms, Similarity(similarity), question or "", of_source("texts"))


def _normalised(text: str) -> str:
    """The vote's normal form where that covers the whole text: a sentence keeps all its words."""
    line = " ".join(text.split())
    reading = StatementReader().read(line) if len(line) <= MAX_LENGTH else None
    if reading and reading.answer:
        left_out = line[: reading.start] + line[reading.end :]
        if not re.search(r"\w", left_out):
            return reading.answer
    return line.casefold().rstrip(".!?")


def is_quick(answers: Sequence[str | None], similarity: Similarity) -> bool:
    is_few = similarity.name == "jaccard" and len(set(answers)) <= _QUICKLY_COMPARED
    return is_few or similarity.name == "exact"


def measures_of(
    answers: Sequence[str | None], similarity: Similarity, question: str, names: Sequence[str]
) -> dict[str, float]:
    """Equal texts are merged into one weighted node, so the cost follows the distinct texts.

    That changes only eigenvalues of 1, which count in no measure.
    """
    counts = Counter(answer for answer in answers if answer is not None)
    distinct, missing, total = sorted(counts), len(answers) - counts.total(), len(answers)
    weights, classes = similarity.compare(distinct, question)
    sizes = np.array([counts[text] for text in distinct] + [1] * missing, dtype=np.float64)
    shares = np.bincount([*classes, *range(len(distinct), len(sizes))], sizes) / total
    shares, degrees = shares[shares > 0], sizes
    # If no two texts are alike, each node is a component with one eigenvalue of 0.
    measures: dict[str, Any] = {"eigv": len(sizes), "eccentricity": math.sqrt(len(sizes) - 1)}
    if weights is not None:
        weights = np.pad(weights, (0, missing))
        np.fill_diagonal(weights, 1)
        degrees = weights @ sizes
        measures = _spectral(weights, sizes, degrees) if measures.keys() & names else {}
    measures["num_sets"], measures["degree"] = len(shares), 1 - sizes @ degrees / total**2
    measures["semantic_entropy"] = -(shares * np.log(shares)).sum()
    # Rounded, so that equal disagreement ties exactly and rounding errors rank nothing.
    return {name: round(float(measures[name]), 10) + 0.0 for name in names}


def _spectral(weights: Any, sizes: Any, degrees: Any) -> dict[str, Any]:
    scale = np.sqrt(sizes / degrees)
    eigenvalues, vectors = np.linalg.eigh(np.eye(len(sizes)) - scale[:, None] * weights * scale)
    embedding = vectors[:, eigenvalues < _KEPT_EIGENVALUES] / np.sqrt(sizes)[:, None]
    centred = embedding - sizes @ embedding / sizes.sum()
    eccentricity = math.sqrt(sizes @ (centred**2).sum(1))
    return {"eigv": np.maximum(1 - eigenvalues, 0).sum(), "eccentricity": eccentricity}
