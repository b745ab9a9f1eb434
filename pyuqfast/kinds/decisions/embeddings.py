"""How embeddings, and weights for them, are stored as text."""

import base64
import binascii
import functools

import numpy as np

from pyuqfast.errors import InputError
from pyuqfast.estimate import Estimate
from pyuqfast.kinds.decisions.probabilities import Array


def packed(numbers: Array) -> str:
    return base64.b64encode(np.asarray(numbers, "<f2").tobytes()).decode()


@functools.lru_cache(1024)
def unpacked(text: str) -> Array:
    try:
        numbers = np.frombuffer(base64.b64decode(text, validate=True), "<f2").astype(np.float64)
    except (binascii.Error, ValueError):
        raise InputError("An embedding is damaged.") from None
    if not np.isfinite(numbers).all():
        raise InputError("An embedding is damaged.")
    return numbers


def embedding_of(estimate: Estimate) -> Array:
    if not estimate.embedding:
        raise InputError(
            "The policy reads an embedding of the input, and this estimate has none: run its "
            "record again with the policy's embedder.",
            "embedder",
        )
    return unpacked(estimate.embedding)
