"""A JSON reply or a call of tools: each field is a part."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from pyuqfast import config
from pyuqfast.api.requests.answer import AnswerRequest
from pyuqfast.api.requests.base import Grades, Setup
from pyuqfast.api.requests.paths import PathsRequest
from pyuqfast.calibration.probing.examples import Example, example_of_field
from pyuqfast.errors import InputError, checking
from pyuqfast.estimate import Estimate
from pyuqfast.method import fields
from pyuqfast.method.groups import Group
from pyuqfast.method.jobs import Part
from pyuqfast.method.together import together
from pyuqfast.parsing.grading import gold_fields, gold_tree, grade_fields
from pyuqfast.parsing.leaves import MISSING
from pyuqfast.parsing.schema import ANY_CALL, Schema
from pyuqfast.runtime.requests import Job

_INVALID_GOLD = (
    "A gold object is not valid under its schema, as when a number is written as text. The fields "
    "that make it so are always graded as wrong."
)


@dataclass(frozen=True)
class FieldsRequest(PathsRequest):
    """Where a call is optional and most replies make none, they are read for a short answer."""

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
        return super().input_settings(setup) | ({} if schema.is_optional else self._settings)

    @property
    def _settings(self) -> dict[str, str]:
        return {"parts": "fields", "schema": config.digest(self.schema.text)}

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
        if self.schema.is_optional and 2 * sum(calls) < len(calls):
            estimate = yield from self._as_text.estimate(setup, groups)
            return replace(estimate, settings={"parts": "answer"})
        options = setup.sampling.model_copy(update={"weighted": False})
        estimate = yield from fields.estimate(
            setup.pipeline.method, groups[0], self.schema, options, checked
        )
        return replace(estimate, settings=self._settings if self.schema.is_optional else {})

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
        splitter = fields.Splitter(group, self.schema)
        if not (best := splitter.best()):
            return []
        assert best[0].tree
        right = gold_fields(splitter.root(best[0].tree), truth, self.schema.typed)

        def example(name: str, part: Part) -> Job[Example]:
            estimate = yield from setup.pipeline.method.estimate(part, setup.sampling)
            return (yield from example_of_field(part.groups[0], estimate, right.get(name, MISSING)))

        parts = splitter.parts(best[0])
        return (yield from together([example(name, part) for name, (_, part) in parts.items()]))
