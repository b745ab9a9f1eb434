"""What every kind of request has."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel

from pyuqfast import _checks
from pyuqfast.calibration.probing.examples import Example
from pyuqfast.engine.requests import Job
from pyuqfast.errors import InputError, InputTypeError, checking
from pyuqfast.estimate import Estimate
from pyuqfast.options import Sampling
from pyuqfast.parsing.json_tree import dumps
from pyuqfast.pipeline.pipeline import Pipeline
from pyuqfast.prompts.prompter import Question
from pyuqfast.records import completions
from pyuqfast.records.completions import Completion
from pyuqfast.records.rows import Record

Grades = dict[str, bool] | list[bool]  # of each part: by its name, or in order


@dataclass(frozen=True)
class Setup:
    """What a request runs with."""

    pipeline: Pipeline
    sampling: Sampling
    is_lenient: bool = False  # an option that does not suit a request is then left unused
    n_orders: int = 3

    @property
    def reasons_first(self) -> bool:
        """Whether a decision has paths. By default it has none."""
        return "n_paths" in self.sampling.model_fields_set


class Request(ABC):
    @property
    @abstractmethod
    def kind(self) -> dict[str, str]:
        """The settings `mode` and, if it is known before the work, `parts`."""

    @property
    @abstractmethod
    def input_digest(self) -> str | None:
        """A digest of what was asked, without any paths. None if a log does not say."""

    @abstractmethod
    def option_settings(self, setup: Setup) -> dict[str, Any]:
        """The options that shape every request of this `kind`. It refuses any that cannot work."""

    @abstractmethod
    def input_settings(self, setup: Setup) -> dict[str, Any]:
        """The settings that follow from its input. It refuses input that cannot work."""

    @abstractmethod
    def run(self, setup: Setup) -> Job[Estimate]:
        """The estimate's `settings` hold those that only the work could show."""

    @abstractmethod
    def check_truth(self, setup: Setup, truth: Any) -> None:
        """Refuses a gold answer that could not grade it."""

    @abstractmethod
    def grade(self, setup: Setup, estimate: Estimate, truth: Any) -> tuple[bool, Grades | None]:
        """Whether all of the estimate is right, and whether each of its parts is."""

    def stored_truth(self, truth: Any) -> Any:
        """The gold answer as a result holds it."""
        return truth

    def examples(self, setup: Setup, truth: Any) -> Job[list[Example]]:
        """What a probe is fitted on."""
        raise InputError("A probe rates answers, fields or sentences.")


def question_of(record: Record) -> Question:
    context = record.context
    if isinstance(context, (list, tuple)) and all(isinstance(one, str) for one in context):
        context = "\n\n".join(context)
    if not (context is None or isinstance(context, str)):
        raise InputTypeError("context must be a string or a list of strings.", "context")
    return Question(record.prompt, context or None, record.system)


def form_of(question: Question) -> str:
    return "messages" if isinstance(question.prompt, (list, tuple)) else "text"


@checking("reply")
def reply_of(record: Record) -> Completion:
    """A reply is text, a number, an object under a schema, or an API's response or message."""
    reply = record.reply
    if isinstance(reply, BaseModel):
        reply = reply.model_dump(mode="json", by_alias=True)
    if isinstance(reply, Mapping) and reply.get("role") == "assistant" and "type" not in reply:
        reply = {"message": reply}
    if isinstance(reply, Mapping) and completions.is_from_an_api(reply):
        reply = completions.parse([reply])[0][0]
    elif isinstance(reply, Mapping) and record.schema is None and not record.tools:
        raise InputTypeError("The reply is an object: give its schema.")
    if not isinstance(reply, (str, Completion)):
        try:
            reply = dumps(reply)
        except (RecursionError, TypeError, ValueError):
            raise InputTypeError(f"reply must be text, not {type(reply).__name__}.") from None
    reply = Completion(reply) if isinstance(reply, str) else reply
    _checks.text("The reply", reply.with_calls)
    return reply
