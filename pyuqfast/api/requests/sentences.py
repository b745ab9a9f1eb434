"""A long reply that should follow from its context: each sentence is a part."""

from dataclasses import dataclass
from typing import Any, Self

from pyuqfast.api.requests.base import Grades, Request, Setup, form_of
from pyuqfast.calibration.probing.examples import Example, examples_of_sentences
from pyuqfast.config import Scoring
from pyuqfast.errors import InputError
from pyuqfast.estimate import Estimate
from pyuqfast.method.render import Question
from pyuqfast.method.sentences import LongReply
from pyuqfast.parsing.completions import Completion
from pyuqfast.parsing.grading import checked_spans, grade_sentences
from pyuqfast.runtime.requests import Job


@dataclass(frozen=True)
class SentencesRequest(Request):
    question: Question
    passages: list[str]
    reply: str

    @classmethod
    def of(cls, question: Question, context: Any, reply: Completion) -> Self:
        return cls(
            question, [context] if isinstance(context, str) else [*(context or ())], reply.text
        )

    @property
    def kind(self) -> dict[str, str]:
        return {"mode": "sentences", "parts": "sentences"}

    def option_settings(self, setup: Setup) -> dict[str, Any]:
        if not setup.pipeline.method.members:
            raise InputError("A reply is checked by a model, and here there is none.", "reply")
        if why := setup.pipeline.unavailable.get("sequence_logprob"):
            raise InputError(f"Sentences cannot be checked, since {why}.", "context")
        return Scoring.among(dict(setup.sampling)).settings()

    def input_settings(self, setup: Setup) -> dict[str, Any]:
        return {"prompt": form_of(self.question)}

    def run(self, setup: Setup) -> Job[Estimate]:
        return LongReply(setup.pipeline.method.members[0], self.question, self.reply).estimate()

    def check_truth(self, setup: Setup, truth: Any) -> None:
        checked_spans(truth, self.reply)

    def grade(self, setup: Setup, estimate: Estimate, truth: Any) -> tuple[bool, Grades]:
        grades = grade_sentences(estimate, truth)
        return estimate.status == "ok" and all(grades), grades

    def examples(self, setup: Setup, truth: Any) -> Job[list[Example]]:
        reply = LongReply(setup.pipeline.method.members[0], self.question, self.reply)
        estimate = yield from reply.estimate()
        return (yield from examples_of_sentences(reply, estimate, grade_sentences(estimate, truth)))
