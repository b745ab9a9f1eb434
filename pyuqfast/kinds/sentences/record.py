"""A long reply that should follow from its context: each sentence is a part."""

from dataclasses import dataclass
from typing import Any, Self

from pyuqfast import _checks
from pyuqfast._digests import digest_of_input
from pyuqfast.calibration.probing.examples import Example, examples_of_sentences
from pyuqfast.engine.requests import Job
from pyuqfast.errors import InputError, checking
from pyuqfast.estimate import Estimate
from pyuqfast.kinds.answer.grading import checked_spans, grade_sentences
from pyuqfast.kinds.base import Grades, Request, Setup, form_of
from pyuqfast.kinds.sentences.long_reply import LongReply
from pyuqfast.method.member import Member
from pyuqfast.options import Scoring
from pyuqfast.prompts.prompter import Question
from pyuqfast.records.completions import Completion

MAX_PASSAGES = 10_000


def _member(setup: Setup) -> Member | None:
    """The model, if there is one that can score given tokens."""
    members = setup.pipeline.method.members
    return members[0] if members and "sequence_logprob" not in setup.pipeline.unavailable else None


@dataclass(frozen=True)
class SentencesRequest(Request):
    question: Question
    passages: list[str]
    reply: str

    @classmethod
    def of(cls, question: Question, context: Any, reply: Completion) -> Self:
        if not _checks.text("The context", question.context or "").strip():
            raise InputError(
                "Sentences are checked against a `context`, and there is none. For a reply that "
                "ends in a short answer, use check.",
                "context",
            )
        passages = [context] if isinstance(context, str) else [*context]
        with checking("context"):
            _checks.whole_number("The number of passages", len(passages), 1, MAX_PASSAGES)
        return cls(question, passages, reply.text)

    @property
    def kind(self) -> dict[str, str]:
        return {"mode": "sentences", "parts": "sentences"}

    @property
    def input_digest(self) -> str:
        return digest_of_input(self.question.prompt, self.question.context, self.reply)

    def option_settings(self, setup: Setup) -> dict[str, Any]:
        pipeline, checker = setup.pipeline, setup.pipeline.checker
        if not (checker or _member(setup)):
            why = pipeline.unavailable.get("sequence_logprob", "there is no model")
            raise InputError(f"Sentences need a checker here, since {why}.", "checker")
        return Scoring.among(dict(setup.sampling)).settings() | {
            "checker": checker and checker.name
        }

    def input_settings(self, setup: Setup) -> dict[str, Any]:
        return {"prompt": form_of(self.question)} if _member(setup) else {}

    def _long_reply(self, setup: Setup) -> LongReply:
        return LongReply(
            _member(setup), setup.pipeline.checker, self.question, self.passages, self.reply
        )

    def run(self, setup: Setup) -> Job[Estimate]:
        return self._long_reply(setup).estimate()

    def check_truth(self, setup: Setup, truth: Any) -> None:
        checked_spans(truth, self.reply)

    def grade(self, setup: Setup, estimate: Estimate, truth: Any) -> tuple[bool, Grades]:
        grades = grade_sentences(estimate, truth)
        return estimate.status == "ok" and all(grades), grades

    def examples(self, setup: Setup, truth: Any) -> Job[list[Example]]:
        reply = self._long_reply(setup)
        estimate = yield from reply.estimate()
        return (yield from examples_of_sentences(reply, estimate, grade_sentences(estimate, truth)))
