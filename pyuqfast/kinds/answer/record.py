"""A short answer: it is a reply's only part."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from pyuqfast.calibration.probing.examples import Example, example_of
from pyuqfast.engine.requests import Job
from pyuqfast.errors import checking
from pyuqfast.estimate import Estimate, Path
from pyuqfast.kinds.answer.checked_reply import read_reply
from pyuqfast.kinds.answer.grading import Gold
from pyuqfast.kinds.base import Setup
from pyuqfast.kinds.paths_record import PathsRequest
from pyuqfast.method.groups import Group
from pyuqfast.method.read import named_answer
from pyuqfast.method.steps import Part


@dataclass(frozen=True)
class AnswerRequest(PathsRequest):
    answer: Any = None  # to be scored in place of the vote's winner

    @property
    def kind(self) -> dict[str, str]:
        return {
            "mode": self.mode if self.answer is None else "score a named answer",
            "parts": "answer",
        }

    def estimate(self, setup: Setup, groups: Sequence[Group]) -> Job[Estimate]:
        first, pipeline = groups[0], setup.pipeline
        named = None if self.answer is None else named_answer(self.answer, first.extractor)
        if self.reply and not (named := (yield from read_reply(first, self.reply))).found:
            paths = (Path(text=p.text, answer=p.answer, status=p.status) for p in first.paths)
            error = f"The reply cannot be checked. {named.error or 'It states no short answer.'}"
            return Estimate(status="no_answer", error=error, paths=tuple(paths))
        estimate = yield from pipeline.method.estimate(Part(groups, named), setup.sampling)
        if self.paths is None and not self.to_end:
            pipeline.forced.add(estimate, instructed=first.reader.prompt.instructed)
        return estimate

    @checking("gold")
    def check_truth(self, setup: Setup, truth: Any) -> None:
        Gold(truth, setup.pipeline.extractor)

    def grade(self, setup: Setup, estimate: Estimate, truth: Any) -> tuple[bool, None]:
        return estimate.status == "ok" and Gold(truth, setup.pipeline.extractor).accepts(
            estimate
        ), None

    def examples(self, setup: Setup, truth: Any) -> Job[list[Example]]:
        (group,) = yield from replace(self, reply=None).model_paths(setup)
        estimate = yield from setup.pipeline.method.estimate(Part([group]), setup.sampling)
        return [(yield from example_of(group, estimate, Gold(truth, group.extractor)))]
