"""Tells inputs that are unlike the graded ones, by their distance from groups of those."""

import bisect
import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from pyuqfast.kinds.decisions.embeddings import packed, unpacked
from pyuqfast.kinds.decisions.probabilities import Array

# Of the usual inputs. With fewer, most new intents of a known domain would pass.
_UNFAMILIAR_SHARE = 0.1
# Where inputs are all much alike, even the farthest is no stranger. So an input is familiar within
# this share of the distance between texts that have little to do with each other.
_NEAR = 0.35
_LEAST_IN_A_GROUP = 3  # An embedding can give away its text, so none is kept alone.
_INPUTS_PER_GROUP = 5
_MOST_GROUPS = 256
_MOST_INPUTS = 4096  # that are grouped, since that takes the square of their number
_FOLDS = 10


@dataclass(frozen=True)
class Familiarity:
    centres: str  # [groups, size], packed
    usual: list[float]  # the distances of the graded inputs, rising
    near: float  # An input that is no farther is always familiar.

    @classmethod
    def fit(cls, embeddings: Array, held_out: Array, unrelated: float) -> Self:
        """Each input's distance is measured from groups that were made without it.

        The `held_out` inputs help to set the limit, and can still test a threshold. Whatever limit
        their ranks give, those within it are a random sample of all that are within it.
        `unrelated` is the embedder's usual distance between unlike texts.
        """
        embeddings = embeddings[:_MOST_INPUTS]
        folds = np.arange(len(embeddings)) % _FOLDS
        own_centres = _centres(embeddings)
        distances = _distances(held_out, own_centres).tolist()
        for fold in np.unique(folds):
            centres = _centres(embeddings[folds != fold])
            distances += _distances(embeddings[folds == fold], centres).tolist()
        kept = distances[:: len(distances) // _MOST_INPUTS + 1]
        return cls(packed(own_centres), sorted(np.round(kept, 4).tolist()), _NEAR * unrelated)

    def distance(self, embedding: Array) -> float:
        centres = unpacked(self.centres).reshape(-1, len(embedding))
        return round(float(_distances(embedding[None], centres)[0]), 4)

    def of(self, distance: float) -> float:
        """Return 1 for a familiar input. It falls to 0 for one beyond all the usual inputs."""
        if distance <= self.near:
            return 1
        as_far = len(self.usual) - bisect.bisect_left(self.usual, distance)
        return min(as_far / max(math.floor(_UNFAMILIAR_SHARE * (len(self.usual) + 1)), 1), 1)


def _distances(embeddings: Array, centres: Array) -> Array:
    return 1 - (embeddings @ centres.T).max(1)


def _centres(embeddings: Array) -> Array:
    """Group the inputs by Ward's method. Those of a group that is too small join the nearest."""
    from scipy.cluster import hierarchy

    count = min(max(len(embeddings) // _INPUTS_PER_GROUP, 1), _MOST_GROUPS)
    groups = hierarchy.fcluster(hierarchy.ward(embeddings), count, "maxclust")
    names, sizes = np.unique(groups, return_counts=True)
    large = names[sizes >= min(_LEAST_IN_A_GROUP, sizes.max())]

    def centres() -> Array:
        sums = np.array([embeddings[groups == name].sum(0) for name in large])
        return sums / np.maximum(np.linalg.norm(sums, axis=1, keepdims=True), 1e-30)

    nearest = large[(embeddings @ centres().T).argmax(1)]
    groups = np.where(np.isin(groups, large), groups, nearest)
    return centres()
