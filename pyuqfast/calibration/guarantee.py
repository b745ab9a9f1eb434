"""How sure a policy's guarantee is, and the least evidence that it takes."""

import math

MISS = 0.1  # the probability that the guarantee fails


def least_records(risk: float) -> int:
    """Return how many records with no mistake among them prove this risk."""
    return math.ceil(math.log(MISS) / math.log1p(-risk))
