"""All that calibration and `eval` know of a kind: its parts, their features and their grades."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from pyuqfast import registry
from pyuqfast.calibration import features
from pyuqfast.calibration.confidence import PART_TERM, Features, Form
from pyuqfast.estimate import Estimate, parts_of
from pyuqfast.records.results import Result

if TYPE_CHECKING:
    from pyuqfast.calibration.graded import Graded

_COMPARED = "confidence", "abstain", "mean", "std", "nll", "vote_share"


@dataclass(frozen=True)
class PartModel:
    """What a policy has learnt that may change a part's value. By default it is nothing."""

    def check(self, estimate: Estimate, fitted_with: Mapping[str, Any]) -> None:
        """Raise OtherRequestError for an estimate with parts that the graded ones did not have."""

    def revised(self, part: Any, estimate: Estimate) -> Any:
        """Return the part as the policy has it, or None if no such part was graded."""
        return part

    def may_pass(self, part: Any) -> bool:
        return True

    def best_guess(self, part: Any, estimate: Estimate) -> Any:
        """Return a better value for a part that does not pass, or None if there is none."""
        return None

    def distance(self, estimate: Estimate) -> float | None:
        """Say how far the input is from the graded ones, or None if it cannot tell."""
        return None

    def usual_distances(self) -> list[float]:
        """Return those of the graded inputs, each from a fit that left it out."""
        return []

    def familiarity(self, estimate: Estimate) -> float | None:
        """Return 1 for an input like the graded ones, less for others, or None if unknown."""
        return None

    def as_stored(self) -> dict[str, Any]:
        """Return its fields of the policy's file."""
        return {}


class Parts:
    """The defaults suit a kind whose parts are in `Estimate.fields`, and are graded by name."""

    noun: ClassVar[str] = "parts"
    baseline: ClassVar[str] = "mean"  # the number that a part is judged by with no policy
    feature_names: ClassVar[tuple[str, ...]] = ()  # beside those that all kinds share
    measures: ClassVar[tuple[str, ...]] = ()  # of its own that `eval` compares. Higher is surer.
    grouped_by: ClassVar[str | None] = "part"  # `eval` also has a row for each of these
    needs_every_grade: ClassVar[bool] = True  # whether a graded record must grade all its parts
    # If one of these differs from the policy's, that still judges the parts, but not their whole.
    settings_of_the_whole: ClassVar[tuple[str, ...]] = ()
    # A policy that was fitted without one of these also holds with it.
    optional_settings: ClassVar[tuple[str, ...]] = ()

    def can_be_wrong(self, part: Any) -> bool:
        return True

    def features(self, part: Any, name: Any) -> Features:
        """Return what a policy's regression reads. The first feature must rise with trust."""
        return features.of_mean(part.mean) | {f"{PART_TERM}{name}": 1.0}

    def forms(self, names: Sequence[str]) -> list[Form]:
        """Return the regressions to choose from, given the features that every part has."""
        return [Form(dict.fromkeys(names, 1), level=0)]

    def stratum(self, part: Any) -> str:
        """Parts of one stratum share a threshold, and pass only on the evidence of their own."""
        return ""

    def truth_of(self, result: Result) -> Any:
        """Return what `Policy.fit` takes for a stored result, or None if it is not graded."""
        return result.correct if None in parts_of(result.estimate) else result.grades

    def grades(self, estimate: Estimate, given: Any) -> dict[Any, bool]:
        """Turn what `Policy.fit` was given into a grade for each part."""
        grades = dict(given) if isinstance(given, Mapping) else {}
        needed = parts_of(estimate) if self.needs_every_grade else ()
        return checked_grades(grades, needed, f"a dict for its {self.noun}, of True or False")

    def learn(self, halves: list[list["Graded"]]) -> tuple[list[list["Graded"]], PartModel]:
        """Fit a `PartModel` on the first half, and return both halves as it revises them."""
        return halves, PartModel()

    def bounding_each_option(
        self, model: PartModel, halves: list[list["Graded"]], risk: float
    ) -> PartModel:
        """Return a model that also bounds the misses of each option.

        `halves` have the estimates as `learn` revised them, and the grades as they were given.
        """
        raise ValueError(f"each_option is for decisions, and these are {self.noun}.")

    def signs(self, estimate: Estimate) -> dict[tuple[str, str], bool]:
        """Say what else is so of a judged estimate that may show drift, by its key and its name."""
        return {}

    def stored_model(self, stored: Mapping[str, Any]) -> PartModel | None:
        """Read its `PartModel` from a policy's file, if that has one."""
        return None

    def regraded(self, result: Result) -> Result:
        """Grade a result again, after a policy may have changed its values."""
        return result

    def group_of(self, name: Any) -> str:
        return str(name)

    def compared_measures(self, part: Any) -> dict[str, float]:
        return part.measures

    def as_results(self, result: Result) -> list[Result]:
        """Make a result of each graded part, whose `id` is the part's name."""
        whole = result.estimate
        grades = result.grades or {}
        parts = parts_of(whole)
        group = whole.context_digest or whole.input_digest or str(result.id)
        unanswered = Estimate(status="no_answer", abstain=True, seen_by_probe=whole.seen_by_probe)

        golds = registry.kind_of(whole).grader.golds(result)
        results = []
        named_grades = grades.items() if isinstance(grades, dict) else enumerate(grades)
        for name, is_right in named_grades:
            if part := parts.get(name):
                numbers: dict[str, Any] = {own: getattr(part, own, None) for own in _COMPARED}
                measures = self.compared_measures(part)
                alone = replace(unanswered, status="ok", measures=measures, **numbers)
                results.append(Result(name, golds.get(name), is_right, alone, group=group))
            elif isinstance(grades, dict):  # only the gold has this part
                results.append(Result(name, None, is_right, unanswered, group=group))
        return results


def checked_grades(grades: dict[Any, Any], needed: Collection[Any], wanted: str) -> dict[Any, bool]:
    """Raise TypeError unless each of the `needed` parts has True or False."""

    def is_a_grade(value: Any) -> bool:
        return isinstance(value, (int, float, np.number, np.bool_)) and value in (False, True)

    if not (grades.keys() >= set(needed) and all(map(is_a_grade, grades.values()))):
        raise TypeError(f"correct must hold {wanted}.")
    return {name: bool(grade) for name, grade in grades.items()}
