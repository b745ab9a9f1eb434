"""Measures that need only texts: those of Lin et al. 2023, and semantic entropy."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from pyuqfast.measures.similarity import Similarity

_KEPT_EIGENVALUES = 0.9
_QUICKLY_COMPARED = 64  # distinct texts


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
    distinct = sorted(counts)
    missing = len(answers) - counts.total()
    total = len(answers)
    weights, classes = similarity.compare(distinct, question)
    sizes = np.array([counts[text] for text in distinct] + [1] * missing, dtype=np.float64)
    shares = np.bincount([*classes, *range(len(distinct), len(sizes))], sizes) / total
    shares = shares[shares > 0]
    degrees = sizes
    # If no two texts are alike, each node is a component with one eigenvalue of 0.
    measures: dict[str, Any] = {"eigv": len(sizes), "eccentricity": math.sqrt(len(sizes) - 1)}
    if weights is not None:
        weights = np.pad(weights, (0, missing))
        np.fill_diagonal(weights, 1)
        degrees = weights @ sizes
        measures = _spectral(weights, sizes, degrees) if measures.keys() & names else {}
    measures["num_sets"] = len(shares)
    measures["degree"] = 1 - sizes @ degrees / total**2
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
