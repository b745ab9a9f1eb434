"""Notices when a model mostly fails to give its answer in a form that is read."""

import warnings

from pyuqfast.estimate import Estimate

_ENOUGH_PATHS = 64  # to speak before a call has ended


class ForcedPaths:
    """Counts the sampled paths that were forced to an answer or have none, and warns once."""

    def __init__(self) -> None:
        self._paths = self._forced = self._cut_off = 0
        self._has_warned, self._cure = False, ""

    def add(self, estimate: Estimate, *, instructed: bool) -> None:
        self._paths += len(estimate.paths)
        self._forced += sum(path.status in ("forced", "no_answer") for path in estimate.paths)
        self._cure = "Name the model's own cue."
        if not instructed:
            self._cure = 'The prompt does not ask for a form: use template="instruction".'
        self._cut_off += sum(path.finish_reason == "length" for path in estimate.paths)
        if 2 * self._cut_off > self._forced:
            self._cure = "Most were cut off: raise max_new_tokens."
        if self._paths >= _ENOUGH_PATHS:
            self.warn_if_most()

    def warn_if_most(self) -> None:
        if not self._has_warned and 2 * self._forced > self._paths:
            self._has_warned = True
            warnings.warn(
                f"{self._forced:,} of {self._paths:,} paths gave no answer of their own, which "
                f"lowers `mean`. {self._cure}",
                stacklevel=1,
            )
