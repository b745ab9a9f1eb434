"""A JSON reply or a call of tools: each field is a part."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from pyuqfast._digests import text_digest
from pyuqfast.calibration.probing.examples import Example, example_of_field
from pyuqfast.engine.requests import Job
from pyuqfast.errors import InputError, checking
from pyuqfast.estimate import Estimate
from pyuqfast.kinds.answer.grading import gold_fields, gold_tree, grade_fields
from pyuqfast.kinds.answer.record import AnswerRequest
from pyuqfast.kinds.base import Grades, Setup
from pyuqfast.kinds.fields import splitting
from pyuqfast.kinds.fields.leaves import MISSING
from pyuqfast.kinds.fields.schema import ANY_CALL, Schema
from pyuqfast.kinds.paths_record import PathsRequest
from pyuqfast.method.batched_jobs import together
from pyuqfast.method.groups import Group
from pyuqfast.method.read import Reasoning, Written, typed_path
from pyuqfast.method.steps import Part

_INVALID_GOLD = (
    "A gold object is not valid under its schema, as when a number is written as text. The fields "
    "that make it so are always graded as wrong."
)


def _settings(schema: Schema) -> dict[str, str]:
    return {"parts": "fields", "schema": text_digest(schema.text)}


def _under(schema: Schema, paths: Sequence[Reasoning], group: Group) -> list[Reasoning]:
    every = (path.written or Written(path.said, path.is_cut_off) for path in paths)
    return [typed_path(written, schema, group.extractor) for written in every]


@dataclass(frozen=True)
class FieldsRequest(PathsRequest):
    """Where a call is optional and most replies make none, they are read as other replies are."""

    @property
    def schema(self) -> Schema:
        assert self.question.schema
        return self.question.schema

    @property
    def kind(self) -> dict[str, str]:
        return {"mode": self.mode} | ({} if self.schema.is_optional else {"parts": "fields"})

    def input_settings(self, setup: Setup) -> dict[str, Any]:
        pipeline, schema = setup.pipeline, self.schema
        clashes = {"labels": pipeline.extractor.labels, "weighted": setup.sampling.weighted}
        clashes = {} if setup.is_lenient or schema.is_optional else clashes
        clashes["an Ensemble"] = pipeline.method.is_ensemble
        for name in filter(clashes.get, clashes):
            raise InputError(f"A schema does not work with {name}: leave one out.", "schema")
        if self.paths is None and schema is ANY_CALL:
            raise InputError("The reply calls a tool: give the `tools` too.", "tools")
        if self.paths is None and not schema.is_optional:
            schema.grammar()
        if schema.otherwise:
            schema.otherwise.grammar()
        return super().input_settings(setup) | ({} if schema.is_optional else _settings(schema))

    @property
    def _as_text(self) -> AnswerRequest:
        return AnswerRequest(
            self.question._replace(schema=None), self.paths, self.reply, self.model, self.to_end
        )

    def run(self, setup: Setup) -> Job[Estimate]:
        calls = [bool(path.calls) for path in self.paths or ()]
        if (
            self.schema.is_optional
            and not setup.pipeline.method.members
            and 2 * sum(calls) < len(calls)
        ):
            estimate = yield from self._as_text.run(setup)
            return replace(estimate, settings=estimate.settings | {"parts": "answer"})
        return (yield from super().run(setup))

    def estimate(self, setup: Setup, groups: Sequence[Group]) -> Job[Estimate]:
        with checking("reply"):
            checked = groups[0].reader.given([self.reply]) if self.reply else []
        calls = [path.is_typed for path in checked or groups[0].paths]
        group, schema = groups[0], self.schema
        if schema.is_optional and 2 * sum(calls) < len(calls):
            if schema.otherwise is None:
                estimate = yield from self._as_text.estimate(setup, groups)
                return replace(estimate, settings={"parts": "answer"})
            schema = schema.otherwise
            paths, checked = (_under(schema, some, group) for some in (group.paths, checked))
            group = replace(group, paths=paths)
        options = setup.sampling.model_copy(update={"weighted": False})
        estimate = yield from splitting.estimate(
            setup.pipeline.method, group, schema, options, checked
        )
        return replace(estimate, settings=_settings(schema) if self.schema.is_optional else {})

    def _is_of_text(self, truth: Any) -> bool:
        golds = truth if isinstance(truth, list) else [truth]
        return self.schema.is_optional and not any(isinstance(gold, dict) for gold in golds)

    def check_truth(self, setup: Setup, truth: Any) -> None:
        if self._is_of_text(truth):
            self._as_text.check_truth(setup, truth)
        else:
            gold_tree(truth)

    def grade(self, setup: Setup, estimate: Estimate, truth: Any) -> tuple[bool, Grades | None]:
        if self._is_of_text(truth):
            return self._as_text.grade(setup, estimate, truth)
        gold = self.schema.without_padding(truth)
        if not (self.schema.tools or self.schema.is_valid(gold)):
            warnings.warn(_INVALID_GOLD, stacklevel=1)
        grades = grade_fields(estimate if estimate.fields else Estimate(), gold, self.schema.typed)
        return all(grades.values()), grades

    def examples(self, setup: Setup, truth: Any) -> Job[list[Example]]:
        (group,) = yield from replace(self, reply=None).model_paths(setup)
        splitter = splitting.Splitter(group, self.schema)
        if not (best := splitter.best()):
            return []
        assert best[0].tree
        right = gold_fields(splitter.root(best[0].tree), truth, self.schema.typed)

        def example(name: str, part: Part) -> Job[Example]:
            estimate = yield from setup.pipeline.method.estimate(part, setup.sampling)
            return (yield from example_of_field(part.groups[0], estimate, right.get(name, MISSING)))

        parts = splitter.parts(best[0])
        return (yield from together([example(name, part) for name, (_, part) in parts.items()]))
