"""Every measure's name, direction and cost."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from types import MappingProxyType

from pyuqfast import _checks


@dataclass(frozen=True)
class Measure:
    higher_is_confident: bool
    is_probability: bool = False


MEASURES: Mapping[str, Measure] = MappingProxyType(
    {
        "confidence": Measure(True, is_probability=True),
        "mean": Measure(True, is_probability=True),
        "std": Measure(False),
        "nll": Measure(False),
        "vote_share": Measure(True, is_probability=True),
        "probe": Measure(True, is_probability=True),
        "sequence_logprob": Measure(True),
        "perplexity": Measure(False),
        "token_entropy": Measure(False),
        "predictive_entropy": Measure(False),
        "mutual_information": Measure(False),
        "num_sets": Measure(False),
        "degree": Measure(False),
        "eigv": Measure(False),
        "eccentricity": Measure(False),
        "semantic_entropy": Measure(False),
    }
)
SEEN_BY_PROBE = "{:,} results are left out, since the probe was fitted on their questions."
FIELDS = ("confidence", "mean", "std", "nll", "vote_share")  # of every estimate
# The others are computed only when asked for, each by the module of this name.
_SOURCES = {
    "tokens": ("sequence_logprob", "perplexity", "token_entropy"),
    "table": ("predictive_entropy", "mutual_information"),
    "texts": ("num_sets", "degree", "eigv", "eccentricity", "semantic_entropy"),
}
OPTIONAL_MEASURES = tuple(name for name in MEASURES if name not in (*FIELDS, "probe"))


def checked(measures: Iterable[str]) -> tuple[str, ...]:
    names = tuple(name for name in measures if name != "probe")  # which comes with a probe
    for name in names:
        _checks.one_of("A measure", name, OPTIONAL_MEASURES)
    return names


def of_source(*sources: str) -> tuple[str, ...]:
    return tuple(name for source in sources for name in _SOURCES[source])


def need(source: str, measures: Iterable[str]) -> bool:
    return any(name in _SOURCES[source] for name in measures)
