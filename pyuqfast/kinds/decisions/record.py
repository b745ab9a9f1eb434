"""A request to answer typed questions about one input. Each decision is a part."""

import itertools
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

from pyuqfast._digests import digest_of_input
from pyuqfast.calibration.policy import part_model_of
from pyuqfast.engine.requests import Job
from pyuqfast.errors import InputError, checking
from pyuqfast.estimate import Estimate, Origin
from pyuqfast.kinds.base import Grade, Record, described, image_settings, question_in
from pyuqfast.kinds.decisions import cells
from pyuqfast.kinds.decisions.calibration import FittedQuestions
from pyuqfast.kinds.decisions.decider import Decider
from pyuqfast.kinds.decisions.embedder import Embedder
from pyuqfast.kinds.decisions.input_text import text_of_input
from pyuqfast.kinds.decisions.questions import (
    TypedQuestion,
    digest_of_set,
    gold_values,
    parse_questions,
)
from pyuqfast.options import Deciding
from pyuqfast.pipeline.pipeline import Pipeline
from pyuqfast.records.columns import Columns
from pyuqfast.records.image_parts import MARK
from pyuqfast.records.images import Image
from pyuqfast.records.inputs import Inputs, RowInputs


@dataclass(frozen=True)
class DecisionsRecord(Record):
    text: str
    questions: dict[str, TypedQuestion]
    system: str | None = None
    images: tuple[Image, ...] = ()

    kind_name = "decisions"
    prompt_names = ("input",)

    @classmethod
    def accepts(cls, inputs: Inputs) -> bool:
        has_an_input = inputs.get("input") is not None or bool(inputs.images)
        return has_an_input and isinstance(cells.own_questions(inputs), Mapping)

    @classmethod
    def of(cls, inputs: Inputs) -> Self:
        given = cells.own_questions(inputs) or inputs.defaults.get("questions")
        if given is None and isinstance(inputs, RowInputs):
            raise InputError("The record has no `questions`.", "questions")
        question = question_in(inputs, cls.prompt_names)
        for name, other in ("paths", inputs.paths()), ("reply", inputs.given_reply):
            if other is not None:
                raise InputError(f"Questions do not work with `{name}`: leave one out.", name)

        questions = parse_questions({} if given is None else given)
        with checking("input"):
            is_only_images = question.images and question.prompt in (None, "")
            text = "" if is_only_images else text_of_input(question.prompt)
        if question.images:  # They are shown first, so a chat refers to them by number.
            numbers = itertools.count(1)
            text = re.sub(MARK, lambda _: f"[image {next(numbers)}] ", text).strip()
        if question.context:
            text = f"{question.context}\n\n{text}" if text else question.context
        return cls(text, questions, question.system, question.images)

    @classmethod
    def further_columns(cls, columns: Columns) -> Iterable[str]:
        return ["questions"]

    @classmethod
    def gold_columns(cls, columns: Columns) -> Iterable[str]:
        return cells.gold_columns(columns)

    @classmethod
    def truth_in(cls, row: RowInputs) -> Any:
        return cells.golds_in(row)

    @classmethod
    def option_settings(cls, pipeline: Pipeline, mode: str) -> dict[str, Any]:
        if not pipeline.method.members or pipeline.method.is_ensemble:
            raise InputError("A decision needs one model, which scores its options.", "questions")
        if why := pipeline.unavailable.get("predictive_entropy"):
            raise InputError(f"Options cannot be scored, since {why}.", "questions")

        given = {name for name, value in pipeline.sampling.given().items() if value}
        if unused := sorted(given & {"weighted", "measures", "early_stop"}):
            raise InputError(f"{unused[0]} has no effect on a decision: leave it out.", unused[0])
        if _reasons_first(pipeline):
            if pipeline.sampler:
                message = "A decision's paths are the model's own: leave out the sampler."
                raise InputError(message, "n_paths")
            return pipeline.sampling.settings() | pipeline.state(Embedder).settings()
        if unused := sorted(given - {"seed", "max_new_tokens"}):
            raise InputError(f"{unused[0]} has no effect on a decision without n_paths.", unused[0])
        settings = {"n_paths": 0, "n_orders": pipeline.options_of(Deciding).n_orders}
        return settings | pipeline.state(Embedder).settings()

    @classmethod
    def check_defaults(cls, pipeline: Pipeline, mode: str, defaults: Mapping[str, Any]) -> None:
        _check_against_the_policy(pipeline, defaults.get("questions") or {})

    @property
    def mode(self) -> str:
        return "decide"

    def input_settings(self, pipeline: Pipeline) -> dict[str, Any]:
        asked = {"questions": digest_of_set(one.digest for one in self.questions.values())}
        if not self.images:
            return asked
        no_embedder = {"embedder": None, "embedder_digest": None}
        return asked | no_embedder | image_settings(pipeline, self.images)

    def check(self, pipeline: Pipeline) -> None:
        _check_against_the_policy(pipeline, self.questions)

    @property
    def input_digest(self) -> str:
        asked = sorted(question.digest for question in self.questions.values())
        return digest_of_input(self.text, self.system, asked, *(x.digest for x in self.images))

    @property
    def origin(self) -> Origin:
        return Origin(question=self.text or None, images=described(self.images))

    def run(self, pipeline: Pipeline) -> Job[Estimate]:
        decider = Decider(pipeline.method.members[0], self.text, self.system, self.images)
        sampling = pipeline.sampling if _reasons_first(pipeline) else None
        job = decider.estimate(self.questions, pipeline.options_of(Deciding).n_orders, sampling)
        if self.images:  # An embedding of the text alone would call any picture familiar.
            return job
        return pipeline.state(Embedder).beside(job, self.text, self.questions)

    def check_truth(self, pipeline: Pipeline, truth: Any) -> None:
        if not gold_values(self.questions, truth):
            raise InputError("`gold` answers none of the questions.", "gold")

    def grade(self, pipeline: Pipeline, estimate: Estimate, truth: Any) -> Grade:
        golds = gold_values(self.questions, truth)
        grades = {name: estimate.decisions[name].value == gold for name, gold in golds.items()}
        return Grade(all(grades.values()), grades, golds)


def _reasons_first(pipeline: Pipeline) -> bool:
    """Whether a decision has paths. By default it has none."""
    return "n_paths" in pipeline.sampling.model_fields_set


def _check_against_the_policy(pipeline: Pipeline, questions: Mapping[str, TypedQuestion]) -> None:
    policy = pipeline.policy
    if policy and isinstance(models := part_model_of(policy), FittedQuestions):
        digests = {name: question.digest for name, question in questions.items()}
        models.check_questions(digests, policy.settings)
