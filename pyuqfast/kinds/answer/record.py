"""A request for a short answer, which is its reply's only part."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self, cast

import numpy as np

from pyuqfast.calibration.probing.examples import Example
from pyuqfast.engine.requests import Job
from pyuqfast.errors import InputError, checking
from pyuqfast.estimate import Estimate, Path
from pyuqfast.kinds.answer.checked_reply import read_reply
from pyuqfast.kinds.answer.cutting import NoAnswer, named_answer, with_label
from pyuqfast.kinds.answer.estimation import estimate_answer
from pyuqfast.kinds.answer.extract import Extractor, extractor_for
from pyuqfast.kinds.answer.forced_answers import ForcedAnswers
from pyuqfast.kinds.answer.grading import Gold
from pyuqfast.kinds.answer.groups import AnswerPaths, LoggedAnswers
from pyuqfast.kinds.answer.instruction import instruction_for
from pyuqfast.kinds.answer.reader import AnswerReader
from pyuqfast.kinds.base import Grade, question_in
from pyuqfast.kinds.paths_record import PathsRecord
from pyuqfast.method.groups import ModelPaths
from pyuqfast.method.member import Member
from pyuqfast.method.paths import Reasoning
from pyuqfast.options import Answers, Options
from pyuqfast.pipeline.pipeline import Pipeline
from pyuqfast.prompts.prompter import last_message
from pyuqfast.records.inputs import Inputs, RowInputs
from pyuqfast.records.rows import is_scalar, strings_in


@dataclass(frozen=True)
class AnswerRecord(PathsRecord):
    answer: Any = None  # to be scored in place of the vote's winner
    has_own_format: bool = False  # then no instruction or example of ours is added

    kind_name = "answer"

    @classmethod
    def of(cls, inputs: Inputs) -> Self:
        question = question_in(inputs)
        reply = inputs.reply()
        paths = inputs.paths()
        return cls(question, paths, reply, inputs.model, answer=inputs.named_answer)

    @classmethod
    def truth_in(cls, row: RowInputs) -> Any:
        gold = strings_in(row.gold())
        accepted = gold if isinstance(gold, list) and gold else [gold]
        if gold is not None and not all(map(is_scalar, accepted)):
            rule = "must be text, a number, or a list of those. Or give a schema."
            raise InputError(f"`{row.columns.gold}` {rule}", "gold")
        return gold

    @classmethod
    def check_scorer_options(cls, options: Mapping[type[Options], Any]) -> None:
        extractor_for(options[Answers])

    @property
    def mode(self) -> str:
        return super().mode if self.answer is None else "score a named answer"

    def reader(self, member: Member) -> AnswerReader:
        if self.has_own_format:
            return AnswerReader(member, self.question)
        return AnswerReader(
            member, self.question._replace(instruction=instruction_for(member.answers))
        )

    def estimate_of(self, pipeline: Pipeline, groups: Sequence[ModelPaths]) -> Job[Estimate]:
        answer_groups = cast(Sequence[AnswerPaths], groups)
        first = answer_groups[0]
        named = None if self.answer is None else named_answer(self.answer, first.extractor)
        if self.reply:
            named = yield from read_reply(first, self.reply)
            if not named.found:
                return _unchecked(first, named)

        estimate = yield from estimate_answer(
            pipeline.method, answer_groups, pipeline.sampling, named
        )
        if self.paths is None and not self.to_end:
            pipeline.state(ForcedAnswers).add(estimate, instructed=first.reader.prompt.instructed)
        return estimate

    def estimate_of_log(self, pipeline: Pipeline) -> Job[Estimate]:
        question = last_message(self.question.prompt) or ""
        logged = LoggedAnswers.read(self.paths or (), _extractor(pipeline), question)
        estimate = yield from estimate_answer(pipeline.method, [logged], pipeline.sampling)
        return replace(estimate, settings={"logprobs": any(logged.logprobs)})

    def grades_parts(self, truth: Any) -> bool:
        return False

    def check_truth(self, pipeline: Pipeline, truth: Any) -> None:
        with checking("gold"):
            Gold(truth, _extractor(pipeline))

    def grade(self, pipeline: Pipeline, estimate: Estimate, truth: Any) -> Grade:
        gold = Gold(truth, _extractor(pipeline))
        return Grade(estimate.status == "ok" and gold.accepts(estimate), gold=truth)

    def grading(self, pipeline: Pipeline) -> dict[str, Any] | None:
        labels = pipeline.options_of(Answers).labels
        return {"labels": list(labels)} if labels else None

    def is_slow_to_grade(self, pipeline: Pipeline) -> bool:
        return pipeline.options_of(Answers).answer_type == "math"

    def examples(self, pipeline: Pipeline, truth: Any) -> Job[list[Example]]:
        (group,) = cast(list[AnswerPaths], (yield from self.model_paths(pipeline)))
        estimate = yield from estimate_answer(pipeline.method, [group], pipeline.sampling)
        return [(yield from example_of(group, estimate, Gold(truth, group.extractor)))]


def _extractor(pipeline: Pipeline) -> Extractor:
    members = pipeline.method.members
    if members:
        return extractor_for(members[0].answers, members[0].thoughts)
    return extractor_for(pipeline.options_of(Answers))


def _unchecked(group: AnswerPaths, reply: Reasoning) -> Estimate:
    paths = (Path(text=path.text, answer=path.answer, status=path.status) for path in group.paths)
    error = f"The reply cannot be checked. {reply.error or NoAnswer.NOT_STATED}"
    return Estimate(status="no_answer", error=error, paths=tuple(paths))


def example_of(group: AnswerPaths, estimate: Estimate, gold: Gold) -> Job[Example]:
    """Make a probe's example in the job that made `estimate`, while its tokens are forwarded."""
    pairs = [pair for pair in zip(group.paths, estimate.paths, strict=True) if pair[1].answer]
    rows = np.empty((0, 0, 0), np.float32)
    if pairs:
        # A path that was given its label has that in the estimate alone.
        paths = [own if own.found else with_label(own, str(path.answer)) for own, path in pairs]
        rows = yield from group.hidden_means(paths)
    right = [gold.accepts(Estimate(answer=path.answer, paths=(path,))) for _, path in pairs]
    voted = [path.answer == estimate.answer for _, path in pairs]
    asked = group.reader.prompt.asked
    return Example(asked, estimate.mean or 0.0, rows, np.array(right, bool), np.array(voted, bool))
