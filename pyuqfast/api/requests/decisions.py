"""Typed questions about one input: each decision is a part."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from pyuqfast import config, questions
from pyuqfast.api.records import Record, key
from pyuqfast.api.requests.base import Grades, Request, Setup, question_of
from pyuqfast.calibration.policy import check_questions
from pyuqfast.errors import InputError, InputTypeError, checking
from pyuqfast.estimate import Estimate
from pyuqfast.method.chat import checked_messages
from pyuqfast.method.decisions import Decider
from pyuqfast.questions import TypedQuestion, Value, as_text
from pyuqfast.runtime.requests import Job


@dataclass(frozen=True)
class DecisionsRequest(Request):
    text: str
    questions: dict[str, TypedQuestion]
    system: str | None = None

    @classmethod
    def of(cls, record: Record) -> Self:
        for name in (
            x for x in ("paths", "reply", "schema", "tools") if getattr(record, x) is not None
        ):
            raise InputError(f"Questions do not work with `{name}`: leave one out.", name)
        typed, context = questions.parse(record.questions), question_of(record).context
        with checking("input"):
            if not (text := _as_text(record.prompt)).strip():
                raise InputError("The input is empty.")
        return cls(f"{context}\n\n{text}" if context else text, typed, record.system)

    @property
    def kind(self) -> dict[str, str]:
        return {"mode": "decide", "parts": "decisions"}

    def option_settings(self, setup: Setup) -> dict[str, Any]:
        pipeline, sampling = setup.pipeline, setup.sampling
        if not pipeline.method.members or pipeline.method.is_ensemble:
            raise InputError("A decision needs one model, which scores its options.", "questions")
        if why := pipeline.unavailable.get("predictive_entropy"):
            raise InputError(f"Options cannot be scored, since {why}.", "questions")
        given = [name for name in sorted(sampling.model_fields_set) if getattr(sampling, name)]
        for name in {"weighted", "measures", "early_stop"}.intersection(given):
            raise InputError(f"{name} has no effect on a decision: leave it out.", name)
        if not setup.reasons_first:
            for name in sorted({*given} - {"seed", "max_new_tokens"}):
                raise InputError(f"{name} has no effect on a decision without n_paths.", name)
            return {"n_paths": 0, "n_orders": setup.n_orders}
        if pipeline.sampler:
            raise InputError(
                "A decision's paths are the model's own: leave out the sampler.", "n_paths"
            )
        return sampling.settings()

    def input_settings(self, setup: Setup) -> dict[str, Any]:
        digests = {name: question.digest for name, question in self.questions.items()}
        if setup.pipeline.policy and not setup.is_lenient:
            check_questions(setup.pipeline.policy, digests)
        return {"questions": config.digest(" ".join(sorted(digests.values())))}

    def run(self, setup: Setup) -> Job[Estimate]:
        decider = Decider(setup.pipeline.method.members[0], self.text, self.system)
        return decider.estimate(
            self.questions, setup.n_orders, setup.sampling if setup.reasons_first else None
        )

    def stored_truth(self, truth: Any) -> dict[str, Value]:
        """The value of each question that has one."""
        if not isinstance(truth, Mapping) and len(self.questions) > 1:
            raise InputTypeError(
                "`gold` must be an object with an answer for each question.", "gold"
            )
        names = {key(name): name for name in self.questions} | {
            name: name for name in self.questions
        }
        golds = {}
        for given, gold in (
            truth.items() if isinstance(truth, Mapping) else [(*self.questions, truth)]
        ):
            if gold is not None and str(gold).strip():
                if (name := names.get(given) or names.get(key(str(given)))) is None:
                    raise InputError(f"`gold` has `{given!s:.80}`, which is no question.", "gold")
                golds[name] = self.questions[name].value_of(gold, name)
        return golds

    def check_truth(self, setup: Setup, truth: Any) -> None:
        if not self.stored_truth(truth):
            raise InputError("`gold` answers none of the questions.", "gold")

    def grade(self, setup: Setup, estimate: Estimate, truth: Any) -> tuple[bool, Grades]:
        grades = {
            name: estimate.decisions[name].value == x
            for name, x in self.stored_truth(truth).items()
        }
        return all(grades.values()), grades


def _as_text(given: Any) -> str:
    """Messages become a transcript, since the question is about them and is not their next turn."""
    is_chat = isinstance(given, (list, tuple)) and given
    if not (
        is_chat
        and all(
            isinstance(x, Mapping) and "role" in x and x.keys() & {"content", "tool_calls"}
            for x in given
        )
    ):
        return as_text(given, "The input")
    turns = (
        (m["role"], m.get("content"), as_text(m.get("tool_calls") or None, "A call"))
        for m in checked_messages(given)
    )
    return "\n".join(f"{role}: {' '.join(filter(None, said))}" for role, *said in turns)
