"""Notices when a model mostly fails to give its answer in a form that is read."""

import warnings

from pyuqfast.estimate import Estimate
from pyuqfast.pipeline.pipeline import KindState, Pipeline

_ENOUGH_PATHS = 64  # to speak before a call has ended


class ForcedAnswers(KindState):
    """Counts the sampled paths that were forced to an answer or have none, and warns once."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._paths = 0
        self._forced = 0
        self._cut_off = 0
        self._is_instructed = True
        self._has_warned = False

    def add(self, estimate: Estimate, *, instructed: bool) -> None:
        self._paths += len(estimate.paths)
        self._forced += sum(path.status in ("forced", "no_answer") for path in estimate.paths)
        self._cut_off += sum(path.finish_reason == "length" for path in estimate.paths)
        self._is_instructed = instructed
        if self._paths >= _ENOUGH_PATHS:
            self.after_a_call()

    def after_a_call(self) -> None:
        if self._has_warned or 2 * self._forced <= self._paths:
            return
        self._has_warned = True
        warnings.warn(
            f"{self._forced:,} of {self._paths:,} paths gave no answer of their own, which "
            f"lowers `mean`. {self._advice()}",
            stacklevel=1,
        )

    def _advice(self) -> str:
        if 2 * self._cut_off > self._forced:
            return "Most were cut off: raise max_new_tokens."
        if not self._is_instructed:
            return 'The prompt does not ask for a form: use template="instruction".'
        return "Name the model's own cue."
