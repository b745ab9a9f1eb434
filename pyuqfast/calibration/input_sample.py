"""A sample of the digests of a policy's graded inputs, by which `eval` knows them again.

It holds the lowest digests. Those are a random sample, and the same one for any other file.
"""

from collections.abc import Iterable

_SIZE = 256
_DIGITS = 12


def _shortened(digests: Iterable[str | None]) -> list[str]:
    return sorted({digest[:_DIGITS] for digest in digests if digest})


def of(digests: Iterable[str | None]) -> str | None:
    return " ".join(_shortened(digests)[:_SIZE]) or None


def share_among(sample: str, digests: Iterable[str | None]) -> float:
    """Estimate the share of the distinct `digests` that are among those that were sampled."""
    known = set(sample.split())
    comparable = _shortened(digests)
    if len(known) == _SIZE:
        highest = max(known)
        comparable = [digest for digest in comparable if digest <= highest]
    return len(known.intersection(comparable)) / max(len(comparable), 1)
