"""What the method knows of one model."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from pyuqfast.kinds.answer.extract import Extractor
from pyuqfast.prompts.prompter import Prompter
from pyuqfast.prompts.vocabulary import Vocabulary


class ProbeFacts(NamedTuple):
    """The executor has the probe's weights."""

    bias: float
    has_seen: Callable[[str], bool]  # whether it was fitted on this question
    parts: str = "answer"  # or "fields" or "sentences": what it rates


@dataclass(frozen=True)
class Member:
    """A `Scorer` has one, and an `Ensemble` several."""

    prompter: Prompter
    extractor: Extractor
    vocabulary: Vocabulary
    context_length: int | None  # the most tokens in a sequence
    sampler: Any = None  # an `OpenAISampler` that writes its paths
    probe: ProbeFacts | None = None

    def probe_of(self, parts: str) -> ProbeFacts | None:
        return self.probe if self.probe and self.probe.parts == parts else None
