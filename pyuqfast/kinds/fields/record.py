"""A request for a JSON reply or a call of tools. Each field is a part."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self, cast

import numpy as np

from pyuqfast._digests import text_digest
from pyuqfast.calibration.probing.examples import Example
from pyuqfast.engine.requests import Job
from pyuqfast.errors import InputError, InputTypeError, OtherRequestError, checking
from pyuqfast.estimate import Estimate
from pyuqfast.kinds.answer import AnswerRecord
from pyuqfast.kinds.base import Grade, question_in
from pyuqfast.kinds.fields.cells import schema_in, tools_in
from pyuqfast.kinds.fields.estimation import estimate_fields
from pyuqfast.kinds.fields.grading import gold_fields, gold_tree, grade_fields
from pyuqfast.kinds.fields.leaves import MISSING
from pyuqfast.kinds.fields.reader import (
    OptionalCallReader,
    SchemaReader,
    TypedPath,
    TypedReader,
    logged_paths,
    question_for,
    read_again,
)
from pyuqfast.kinds.fields.schema import ANY_CALL, Schema
from pyuqfast.kinds.fields.splitting import Splitter
from pyuqfast.kinds.paths_record import PathsRecord
from pyuqfast.method.batched_jobs import together
from pyuqfast.method.groups import ModelPaths
from pyuqfast.method.member import Member
from pyuqfast.method.path_reader import PathReader
from pyuqfast.method.steps import Part
from pyuqfast.options import Answers
from pyuqfast.pipeline.pipeline import Pipeline
from pyuqfast.prompts.prompter import last_message
from pyuqfast.records.inputs import Inputs

_INVALID_GOLD = (
    "A gold object is not valid under its schema, as when a number is written as text. The fields "
    "that make it so are always graded as wrong."
)


@dataclass(frozen=True)
class FieldsRecord(PathsRecord):
    """Where a call is optional and most replies make none, they are read for a short answer."""

    schema: Schema = field(kw_only=True)
    has_own_format: bool = field(default=False, kw_only=True)  # then we add no instruction

    kind_name = "fields"
    own_columns = ("schema", "tools")

    @classmethod
    def accepts(cls, inputs: Inputs) -> bool:
        if schema_in(inputs) is not None or tools_in(inputs):
            return True
        replies = inputs.paths() or filter(None, [inputs.reply()])
        return any(reply.calls for reply in replies)

    @classmethod
    def of(cls, inputs: Inputs) -> Self:
        question = question_in(inputs)
        given_schema = schema_in(inputs)
        tools = tools_in(inputs)
        reply = inputs.reply(may_be_an_object=given_schema is not None or bool(tools))
        paths = inputs.paths(may_be_values=given_schema is not None)
        if inputs.named_answer is not None:
            raise InputError("A schema does not work with answer: leave one out.", "schema")

        if not tools:
            schema = ANY_CALL if given_schema is None else Schema.of(given_schema)
        elif given_schema is not None:
            raise InputError("Give a schema or tools, and not both.", "schema")
        elif isinstance(tools, (list, tuple)):
            schema = Schema.of_tools(tools, None, is_optional=paths is not None)
        else:
            raise InputTypeError("tools must be a list, in OpenAI's format.", "tools")
        return cls(question, paths, reply, inputs.model, schema=schema)

    @classmethod
    def check_defaults(cls, pipeline: Pipeline, mode: str, defaults: Mapping[str, Any]) -> None:
        _check_schema(pipeline, Schema.of(defaults["schema"]), is_sampled=mode != "score")

    @property
    def parts(self) -> str | None:
        return None if self.schema.is_optional else self.kind_name

    def input_settings(self, pipeline: Pipeline) -> dict[str, Any]:
        settings = super().input_settings(pipeline)
        return settings if self.schema.is_optional else settings | _settings_of(self.schema)

    def check(self, pipeline: Pipeline) -> None:
        _check_schema(pipeline, self.schema, is_sampled=self.paths is None)

    @property
    def input_digest(self) -> str | None:
        return self.digest_with(self.schema.text)

    @property
    def _as_text(self) -> AnswerRecord:
        return AnswerRecord(self.question, self.paths, self.reply, self.model, self.to_end)

    def reader(self, member: Member) -> PathReader:
        question = question_for(member, self.question, self.schema, self.has_own_format)
        if self.schema.is_optional:
            return OptionalCallReader(member, question, self.schema)
        return SchemaReader(member, question, self.schema)

    def estimate_of(self, pipeline: Pipeline, groups: Sequence[ModelPaths]) -> Job[Estimate]:
        (group,) = groups
        reader = cast(TypedReader, group.reader)
        with checking("reply"):
            checked = reader.by_the_rules([self.reply]) if self.reply else []

        schema = reader.schema
        is_a_call = [isinstance(path, TypedPath) for path in checked or group.paths]
        if schema.is_optional and not _is_usual(is_a_call):
            if schema.otherwise is None:
                estimate = yield from self._as_text.estimate_of(pipeline, groups)
                return replace(estimate, settings={"parts": AnswerRecord.kind_name})
            schema = schema.otherwise
            checked = read_again(checked, schema, reader.thoughts)
            group = replace(group, paths=read_again(group.paths, schema, reader.thoughts))

        measures = pipeline.sampling.measures
        estimate = yield from estimate_fields(pipeline.method, group, schema, measures, checked)
        return replace(estimate, settings=_settings_of(schema))

    def estimate_of_log(self, pipeline: Pipeline) -> Job[Estimate]:
        replies = self.paths or []
        if self.schema.is_optional and not _is_usual([bool(reply.calls) for reply in replies]):
            estimate = yield from self._as_text.estimate_of_log(pipeline)
            return replace(estimate, settings=estimate.settings | {"parts": AnswerRecord.kind_name})

        logged = logged_paths(replies, self.schema, last_message(self.question.prompt) or "")
        measures = pipeline.sampling.measures
        estimate = yield from estimate_fields(pipeline.method, logged, self.schema, measures)
        settings = _settings_of(self.schema) | {"logprobs": any(logged.logprobs)}
        return replace(estimate, settings=settings)

    def grades_parts(self, truth: Any) -> bool:
        """False if the right reply is a short answer, and no call."""
        golds = truth if isinstance(truth, list) else [truth]
        return not self.schema.is_optional or any(isinstance(gold, dict) for gold in golds)

    def check_truth(self, pipeline: Pipeline, truth: Any) -> None:
        if self.grades_parts(truth):
            gold_tree(truth)
        else:
            self._as_text.check_truth(pipeline, truth)

    def grade(self, pipeline: Pipeline, estimate: Estimate, truth: Any) -> Grade:
        if not self.grades_parts(truth):
            return self._as_text.grade(pipeline, estimate, truth)
        gold = self.schema.without_padding(truth)
        if not (self.schema.tools or self.schema.is_valid(gold)):
            warnings.warn(_INVALID_GOLD, stacklevel=1)
        grades = grade_fields(estimate if estimate.fields else Estimate(), gold, self.schema.typed)
        return Grade(all(grades.values()), grades, truth)

    def grading(self, pipeline: Pipeline) -> dict[str, Any] | None:
        """Only a schema can say that the order of a list does not count."""
        return {"schema": self.schema.text} if '"uniqueItems"' in self.schema.text else None

    def is_slow_to_grade(self, pipeline: Pipeline) -> bool:
        return self._as_text.is_slow_to_grade(pipeline)

    def examples(self, pipeline: Pipeline, truth: Any) -> Job[list[Example]]:
        (group,) = yield from self.model_paths(pipeline)
        splitter = Splitter(group, cast(TypedReader, group.reader).schema)
        best = splitter.best()
        if not best:
            return []
        right = gold_fields(splitter.root(best[0].tree), truth, self.schema.typed)
        parts = splitter.parts(best[0])
        jobs = [
            _example(pipeline, part, right.get(name, MISSING)) for name, (_, part) in parts.items()
        ]
        return (yield from together(jobs))


def _is_usual(is_a_call: Sequence[bool]) -> bool:
    return 2 * sum(is_a_call) >= len(is_a_call)


def _settings_of(schema: Schema) -> dict[str, Any]:
    return {"parts": FieldsRecord.kind_name, "schema": text_digest(schema.text)}


def _check_schema(pipeline: Pipeline, schema: Schema, *, is_sampled: bool) -> None:
    clash = "A schema does not work with {}: leave one out."
    if pipeline.method.is_ensemble:
        raise InputError(clash.format("an Ensemble"), "schema")
    if is_sampled and schema is ANY_CALL:
        raise InputError("The reply calls a tool: give the `tools` too.", "tools")
    if schema.otherwise:
        schema.otherwise.grammar()
    if schema.is_optional:
        return
    if is_sampled:
        schema.grammar()
    if pipeline.options_of(Answers).labels:
        raise OtherRequestError(clash.format("labels"), "schema")
    if pipeline.sampling.weighted:
        raise OtherRequestError(clash.format("weighted"), "schema")


def _example(pipeline: Pipeline, part: Part, gold: str) -> Job[Example]:
    """`gold` is the right value's JSON text. Paths that are alike up to the field count once."""
    estimate = yield from pipeline.method.estimate(part, pipeline.sampling.measures)
    group = cast(ModelPaths, part.group)
    distinct = {(tuple(path.stem), path.answer): path for path in group.paths if path.stem}
    paths = list(distinct.values())
    rows = (yield from group.hidden_means(paths)) if paths else np.empty((0, 0, 0))
    right = np.array([path.answer == gold for path in paths], bool)
    voted = np.array([path.answer == estimate.answer for path in paths], bool)
    return Example(group.reader.prompt.asked, estimate.mean or 0.0, np.array(rows), right, voted)
