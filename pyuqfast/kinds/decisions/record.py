"""Typed questions about one input: each decision is a part."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from pyuqfast._digests import digest_of_input
from pyuqfast.calibration.policy import check_questions
from pyuqfast.engine.requests import Job
from pyuqfast.errors import InputError, InputTypeError, checking
from pyuqfast.estimate import Estimate
from pyuqfast.kinds.base import Grades, Request, Setup, question_of
from pyuqfast.kinds.decisions import questions
from pyuqfast.kinds.decisions.decider import Decider
from pyuqfast.kinds.decisions.questions import TypedQuestion, Value, as_text
from pyuqfast.records.completions import text_of
from pyuqfast.records.rows import Record, key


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
            text = _as_text(record.prompt)
            if not text.strip() or _is_hollow(record.prompt):
                raise InputError("The input is empty.")
        return cls(f"{context}\n\n{text}" if context else text, typed, record.system)

    @property
    def kind(self) -> dict[str, str]:
        return {"mode": "decide", "parts": "decisions"}

    @property
    def input_digest(self) -> str:
        asked = sorted(question.digest for question in self.questions.values())
        return digest_of_input(self.text, self.system, asked)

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
        return {"questions": questions.digest_of_set(digests.values())}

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


def _is_hollow(given: Any) -> bool:
    """Whether it is a list or an object with nothing in it to judge, as ``[]`` and ``[""]`` are."""
    if isinstance(given, Mapping):
        return not given
    if isinstance(given, (list, tuple)):
        return all(item is None or _is_hollow(item) for item in given)
    return isinstance(given, str) and not given.strip()


def _is_message(given: Any) -> bool:
    has_role = isinstance(given, Mapping) and isinstance(given.get("role"), str)
    return has_role and bool(given.keys() & {"content", "tool_calls", "function_call"})


def _as_text(given: Any) -> str:
    """Messages become a transcript, since the question is about them and is not their next turn."""
    if not (isinstance(given, (list, tuple)) and given and all(map(_is_message, given))):
        return as_text(given, "The input")
    turns = [turn for turn in map(_turn, given) if turn]
    return as_text("\n".join(turns), "The input")


def _turn(message: Mapping[str, Any]) -> str:
    """Write out all that a message holds, since any of it may bear on a question."""
    fields = {name: x for name, x in message.items() if x is not None and not _is_hollow(x)}
    speaker = fields.pop("role", "")
    if "name" in fields:
        speaker += f" ({as_text(fields.pop('name'), 'A name')})"
    said = [text_of(fields.pop("content", None)), as_text(fields.pop("tool_calls", None), "A call")]
    said.append(as_text(fields or None, "A message"))
    return f"{speaker}: {' '.join(filter(None, said))}" if any(said) else ""
