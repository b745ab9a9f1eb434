"""What a kind of request must say about itself. `tests/kinds/test_fifth_kind.py` adds one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Self

from pyuqfast.calibration.parts import Parts
from pyuqfast.calibration.probing.examples import Example
from pyuqfast.engine.requests import Job
from pyuqfast.errors import InputError, InputTypeError
from pyuqfast.estimate import Estimate, Origin
from pyuqfast.options import Options
from pyuqfast.pipeline.pipeline import Pipeline
from pyuqfast.prompts.prompter import Question, last_message
from pyuqfast.records.columns import PROMPT_FIELDS, Columns
from pyuqfast.records.image_parts import taken_from
from pyuqfast.records.images import Image
from pyuqfast.records.inputs import Inputs, RowInputs
from pyuqfast.records.sheets.grader import Grader
from pyuqfast.views import View

_THUMBNAILS = 4


class Grade(NamedTuple):
    is_correct: bool  # whether all of the estimate is right
    parts: dict[str, bool] | list[bool] | None = None  # the same for each part
    gold: Any = None  # the right answer, as the result's line holds it


class Record(ABC):
    """One request: what it asks, what shapes its result, how it runs, and how it is graded."""

    kind_name: ClassVar[str]
    prompt_names: ClassVar[tuple[str, ...]] = PROMPT_FIELDS  # the columns that may hold its prompt
    own_columns: ClassVar[tuple[str, ...]] = ()  # that it reads in any file
    # The columns that a file must have where a command asks for this kind, and advice on each.
    needed_columns: ClassVar[Mapping[str, str]] = {}
    shows_its_truth: ClassVar[bool] = True  # as the `gold` of a result

    # Reading it from a call or a row.

    @classmethod
    def accepts(cls, inputs: Inputs) -> bool:
        """Whether these inputs ask for this kind, though their caller has named none."""
        return any(inputs.get(name) is not None for name in cls.own_columns)

    @classmethod
    @abstractmethod
    def of(cls, inputs: Inputs) -> Self:
        """Make the record, or raise InputError for inputs that make no such request."""

    @classmethod
    def further_columns(cls, columns: Columns) -> Iterable[str]:
        """Name the columns that it also reads where a command asks for this kind."""
        return ()

    @classmethod
    def gold_columns(cls, columns: Columns) -> Iterable[str]:
        """Name the columns beside `gold` that grade it, where a command asks for this kind."""
        return ()

    @classmethod
    def truth_in(cls, row: RowInputs) -> Any:
        """Return what grades a row's estimate, or None if nothing does."""
        return row.gold_as_json()

    # Its options and settings. A policy holds only for the settings that it was fitted with.

    @classmethod  # noqa: B027
    def check_scorer_options(cls, options: Mapping[type[Options], Any]) -> None:
        """Refuse a scorer's options, before its model is loaded."""

    @classmethod
    def option_settings(cls, pipeline: Pipeline, mode: str) -> dict[str, Any]:
        """Return the call's options that shape such a request, and refuse any that cannot work."""
        return {}

    @classmethod  # noqa: B027
    def check_defaults(cls, pipeline: Pipeline, mode: str, defaults: Mapping[str, Any]) -> None:
        """Refuse what a batch gives to all its items, before any item is read."""

    @property
    def mode(self) -> str:
        """How its numbers come about, such as ``"ask"`` or ``"score"``."""
        return self.kind_name

    @property
    def parts(self) -> str | None:
        """The name of its estimate's kind, or None if only the work can show that."""
        return self.kind_name

    def input_settings(self, pipeline: Pipeline) -> dict[str, Any]:
        """Return the settings that follow from its input."""
        return {}

    def check(self, pipeline: Pipeline) -> None:  # noqa: B027
        """Refuse input that cannot work with this model and these options."""

    # Its work.

    @property
    @abstractmethod
    def input_digest(self) -> str | None:
        """A digest of what was asked, without any paths. None if a log does not say."""

    @property
    def origin(self) -> Origin:
        """Its input, as a sheet shows it."""
        return Origin()

    @abstractmethod
    def run(self, pipeline: Pipeline) -> Job[Estimate]:
        """Make the estimate. Its `settings` hold only those that the work has shown."""

    # Its grades.

    def grades_parts(self, truth: Any) -> bool:
        """Whether `truth` says more than a user's own grade of the whole record does."""
        return True

    def check_truth(self, pipeline: Pipeline, truth: Any) -> None:  # noqa: B027
        """Refuse a right answer that could not grade it, before the work is done."""

    @abstractmethod
    def grade(self, pipeline: Pipeline, estimate: Estimate, truth: Any) -> Grade: ...

    def grading(self, pipeline: Pipeline) -> dict[str, Any] | None:
        """Return what its kind's `Grader` needs beyond the estimate, as JSON."""
        return None

    def is_slow_to_grade(self, pipeline: Pipeline) -> bool:
        """Whether grading takes long enough to be done in another thread."""
        return False

    def examples(self, pipeline: Pipeline, truth: Any) -> Job[list[Example]]:
        """Make what a probe is fitted on."""
        raise InputError("A probe rates answers, fields or sentences.")


@dataclass(frozen=True)
class Kind:
    record: type[Record]
    description: str  # completes "The policy was fitted with ..."
    parts: Parts = field(default_factory=Parts)  # for policies and `eval`
    view: View = field(default_factory=View)  # for a terminal, a notebook and a report
    options: tuple[type[Options], ...] = ()  # that a call takes beside those of sampling
    grader: Grader = field(default_factory=Grader)  # for sheets
    # Brings a result or a policy whose settings have no version up to date.
    upgraded: Callable[[dict[str, Any]], dict[str, Any]] = dict

    @property
    def name(self) -> str:
        """Results and policies store it as the setting `parts`."""
        return self.record.kind_name


def origin_of(question: Question) -> Origin:
    images = described(question.images)
    return Origin(question=last_message(question.prompt), context=question.context, images=images)


def described(images: Sequence[Image]) -> list[dict[str, str | None]] | None:
    """Name each image, and show the first few."""
    return [
        {
            "name": image.name,
            "digest": image.digest,
            "thumbnail": image.thumbnail() if i < _THUMBNAILS else None,
        }
        for i, image in enumerate(images)
    ] or None


def image_settings(pipeline: Pipeline, images: Sequence[Image]) -> dict[str, Any]:
    """Return what shapes the numbers of images. A model that reads only text is refused."""
    eyes = [member.prompter.eyes for member in pipeline.method.members] if images else []
    for image in images if eyes else ():
        image.check_source()
    each = [one.settings() for one in eyes if one]
    if not each:
        return {}
    return each[0] | {"prompt": "images", "vision": " ".join(one["vision"] for one in each)}


def question_in(inputs: Inputs, prompt_names: Iterable[str] = PROMPT_FIELDS) -> Question:
    """Read a request's prompt, with its context and its system prompt."""
    prompt, images = taken_from(inputs.prompt(prompt_names), inputs.images, inputs.sources)
    context = inputs.context
    if isinstance(context, (list, tuple)) and all(isinstance(text, str) for text in context):
        context = "\n\n".join(context)
    if not (context is None or isinstance(context, str)):
        raise InputTypeError("context must be a string or a list of strings.", "context")
    return Question(prompt, context or None, inputs.system, images=images)
