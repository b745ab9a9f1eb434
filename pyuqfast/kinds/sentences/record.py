"""A request to check a long reply against its context. Each sentence is a part."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np

from pyuqfast import _checks
from pyuqfast._digests import digest_of_input
from pyuqfast.calibration.probing.examples import Example
from pyuqfast.engine.requests import Job
from pyuqfast.errors import InputError, checking
from pyuqfast.estimate import Estimate, Origin
from pyuqfast.kinds.base import Grade, Record, origin_of, question_in
from pyuqfast.kinds.sentences.grading import checked_spans, grade_sentences
from pyuqfast.kinds.sentences.lazy_checker import LazyChecker
from pyuqfast.kinds.sentences.long_reply import LongReply
from pyuqfast.method.member import Member
from pyuqfast.options import Checking, Scoring
from pyuqfast.pipeline.pipeline import KindState, Pipeline
from pyuqfast.prompts.prompter import Question
from pyuqfast.records.columns import Columns
from pyuqfast.records.inputs import Inputs, RowInputs
from pyuqfast.records.rows import decoded

MAX_PASSAGES = 10_000


class CheckerState(KindState):
    def __init__(self, pipeline: Pipeline) -> None:
        name = pipeline.options_of(Checking).checker
        model = getattr(pipeline.executor, "model", None)
        self.checker = LazyChecker(name, model) if name else None


@dataclass(frozen=True)
class SentencesRecord(Record):
    question: Question
    passages: list[str]
    reply: str

    kind_name = "sentences"
    shows_its_truth = False
    needed_columns: ClassVar[Mapping[str, str]] = {
        "context": "for replies that end in a short answer, leave out --sentences"
    }

    @classmethod
    def of(cls, inputs: Inputs) -> Self:
        question = question_in(inputs)
        if question.images:
            message = "Sentences are checked against text, and not against images: leave them out."
            raise InputError(message, "images")
        reply = inputs.reply()
        if reply is None:
            raise InputError("Sentences are those of a `reply`, and there is none.", "reply")
        if not _checks.text("The context", question.context or "").strip():
            raise InputError(
                "Sentences are checked against a `context`, and there is none. For a reply that "
                "ends in a short answer, use check.",
                "context",
            )
        context = inputs.context
        passages = [context] if isinstance(context, str) else list(context)
        with checking("context"):
            _checks.whole_number("The number of passages", len(passages), 1, MAX_PASSAGES)
        return cls(question, passages, reply.text)

    @classmethod
    def gold_columns(cls, columns: Columns) -> Iterable[str]:
        return ["unsupported"]

    @classmethod
    def truth_in(cls, row: RowInputs) -> Any:
        """Return the spans of the reply that its context does not support."""
        return decoded(row.cell("unsupported"))

    @classmethod
    def option_settings(cls, pipeline: Pipeline, mode: str) -> dict[str, Any]:
        checker = pipeline.options_of(Checking).checker
        if not (checker or _scoring_member(pipeline)):
            why = pipeline.unavailable.get("sequence_logprob", "there is no model")
            raise InputError(f"Sentences need a checker here, since {why}.", "checker")
        return Scoring.among(dict(pipeline.sampling)).settings() | {"checker": checker}

    def input_settings(self, pipeline: Pipeline) -> dict[str, Any]:
        return {"prompt": self.question.form} if _scoring_member(pipeline) else {}

    @property
    def input_digest(self) -> str:
        return digest_of_input(self.question.prompt, self.question.context, self.reply)

    @property
    def origin(self) -> Origin:
        return origin_of(self.question)

    def _long_reply(self, pipeline: Pipeline) -> LongReply:
        member = _scoring_member(pipeline)
        checker = pipeline.state(CheckerState).checker
        return LongReply(member, checker, self.question, self.passages, self.reply)

    def run(self, pipeline: Pipeline) -> Job[Estimate]:
        return self._long_reply(pipeline).estimate()

    def check_truth(self, pipeline: Pipeline, truth: Any) -> None:
        checked_spans(truth, self.reply)

    def grade(self, pipeline: Pipeline, estimate: Estimate, truth: Any) -> Grade:
        grades = grade_sentences(estimate, truth)
        return Grade(estimate.status == "ok" and all(grades), grades)

    def examples(self, pipeline: Pipeline, truth: Any) -> Job[list[Example]]:
        """A sentence is known by its context, so that a context stays in one fold."""
        reply = self._long_reply(pipeline)
        estimate = yield from reply.estimate()
        grades = grade_sentences(estimate, truth)
        rows = (yield from reply.hidden_means()) if reply.judged else ()
        return [
            Example(
                question=reply.context,
                mean=estimate.sentences[i].support or 0.0,
                rows=row[None, None],
                right=np.array([grades[i]]),
                voted=np.array([True]),
            )
            for i, row in zip(reply.judged, rows, strict=True)
        ]


def _scoring_member(pipeline: Pipeline) -> Member | None:
    """Return the model, if there is one that can score given tokens."""
    members = pipeline.method.members
    return members[0] if members and "sequence_logprob" not in pipeline.unavailable else None
