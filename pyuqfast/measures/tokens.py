"""The softmax baselines: the model's own confidence in the tokens of its paths."""

import math
from collections.abc import Sequence
from typing import Any


def token_measures(paths: Sequence[Sequence[Sequence[Any]]]) -> dict[str, float]:
    """Compute measures from each token's log-probability and entropy. Paths weigh the same."""

    def over_paths(values: list[float]) -> float:
        return math.fsum(values) / len(paths)

    logprobs, entropies = ([math.fsum(x[i] for x in path) for path in paths] for i in (0, 1))
    lengths = [max(len(path), 1) for path in paths]
    per_token = over_paths([x / length for x, length in zip(logprobs, lengths, strict=True)])
    return {
        "sequence_logprob": over_paths(logprobs),
        "perplexity": math.exp(-per_token) if per_token > -700 else math.inf,
        "token_entropy": over_paths([x / n for x, n in zip(entropies, lengths, strict=True)]),
    }
