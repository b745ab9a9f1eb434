"""What the method knows of one model."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from pyuqfast.options import Answers
from pyuqfast.prompts.prompter import Prompter
from pyuqfast.prompts.thoughts import Thoughts
from pyuqfast.prompts.vocabulary import Vocabulary


class ProbeFacts(NamedTuple):
    """What the method needs of a probe. The executor has its weights."""

    bias: float
    has_seen: Callable[[str], bool]  # whether it was fitted on this question
    kind_name: str  # of the parts that it rates


@dataclass(frozen=True)
class Member:
    """A `Scorer` has one, and an `Ensemble` several."""

    prompter: Prompter
    vocabulary: Vocabulary
    thoughts: Thoughts
    answers: Answers  # the options that say what its answers look like
    context_length: int | None  # the most tokens in a sequence
    sampler: Any = None  # an `OpenAISampler` that writes its paths
    probe: ProbeFacts | None = None

    def probe_of(self, kind_name: str) -> ProbeFacts | None:
        return self.probe if self.probe and self.probe.kind_name == kind_name else None
