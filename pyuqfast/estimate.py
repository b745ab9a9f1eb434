"""The result of asking or scoring."""

import json
import math
from dataclasses import dataclass, field, is_dataclass, replace
from typing import Annotated, Any, Literal

import pydantic

# These limits are checked when a stored result is read. There, a number that is not finite is null.
Probability = Annotated[float, pydantic.Field(ge=0, le=1)]
_NULL_IS_INFINITE = pydantic.BeforeValidator(lambda x: math.inf if x is None else x)
NO_ANSWER = "No path has an answer."
LOW_SUPPORT = 0.25  # with no policy. docs/quality.md says what it finds.
Measures = dict[str, Annotated[float, _NULL_IS_INFINITE]]


@dataclass(frozen=True, kw_only=True)
class Path:
    text: str = ""
    """The reasoning and its answer, with any cue that had to be added."""
    answer: str | None = None
    """The normal form of the path's own answer."""
    logprob: Annotated[float, pydantic.Field(le=0)] | None = None
    """The log-probability of the estimate's answer after this path's reasoning."""
    status: str = "ok"
    """``"ok"``; ``"forced"`` if `ask` had to make the model finish; ``"uncued"`` if the answer
    stands alone or is the last number; ``"no_answer"`` if the path casts no vote."""
    probe: Probability | None = None
    """With a `Probe`: the probability that its own answer is right."""
    finish_reason: str = "stop"
    """``"length"`` if it ran into `max_new_tokens`, or was cut off where it was sampled."""
    error: str | None = None
    """Why it has no answer."""


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    """Those that the model wrote, in all the paths."""


@dataclass(frozen=True, kw_only=True)
class Field:
    """One leaf of a JSON reply. Its numbers mean what those of an `Estimate` do."""

    value: Any = None
    missing: bool = False
    """Whether the object leaves this field out, though another path wrote it."""
    mean: Probability | None = None
    std: float | None = None
    nll: float | None = None
    mean_bounds: tuple[float, float] | None = None
    vote_share: Probability | None = None
    confidence: Probability | None = None
    abstain: bool | None = None
    candidates: dict[str, float] = field(default_factory=dict)
    """By each value's JSON text. ``missing`` stands for leaving the field out."""
    measures: Measures = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Evidence:
    passage: int
    """Its index in the context. A context that is one string is passage 0."""
    start: int
    end: int
    text: str
    """``passage[start:end]``."""


@dataclass(frozen=True, kw_only=True)
class Sentence:
    text: str
    """``reply[start:end]``."""
    start: int
    end: int
    support: float | None = None
    """From 0 to 1, and doubtful under 0.25. It is 1 with no claim, and None for a mere fragment."""
    verdict: Literal["supported", "contradicted", "unsupported", "no_claim"] | None = None
    evidence: Evidence | None = None
    """What supports or contradicts it, or else comes nearest to it."""
    confidence: Probability | None = None
    """The probability that the context supports it. Only a `Policy` fills this in."""
    abstain: bool | None = None
    measures: Measures = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Decision:
    """The answer to one typed question."""

    value: Any = None
    """An option's name; True or False; or a level's index."""
    type: Literal["choice", "noul", "score"] = "choice"
    probabilities: dict[Any, Probability] = field(default_factory=dict)
    """By value. They add up to 1. With a policy, they are the calibrated ones."""
    mean: Probability | None = None
    """The model's probability of the value among the options, averaged over the orders or paths."""
    std: float | None = None
    nll: float | None = None
    expected: float | None = None
    """Of a score: the mean level."""
    confidence: Probability | None = None
    abstain: bool | None = None
    measures: Measures = field(default_factory=dict)
    """``option_mass`` is how much of the model's probability went to any option at all."""
    logprobs: list[list[float]] = field(default_factory=list, repr=False)
    """Of each option, under each order or path. A policy is fitted on these."""
    similarities: list[float] = field(default_factory=list, repr=False)
    """Of the input's embedding to each option's. A policy is fitted on these too."""
    question_digest: str = field(default="", repr=False)
    levels: list[str] = field(default_factory=list, repr=False)
    """Of a score: what the user calls each level."""

    def __post_init__(self) -> None:
        """Restore the keys that are numbers or booleans, since JSON stores every key as text."""
        if self.type != "choice" and any(isinstance(key, str) for key in self.probabilities):
            vars(self)["probabilities"] = {json.loads(k): x for k, x in self.probabilities.items()}

    def name_of(self, value: Any) -> str:
        """Name a value as the user does. A score's value is only the index of its level."""
        return self.levels[value] if self.levels and isinstance(value, int) else str(value)


@dataclass(frozen=True, kw_only=True)
class Origin:
    """What an estimate is about. Only a stored result has more than its input."""

    question: str | None = None
    """The question, a chat's last message, or the input of decisions."""
    context: str | None = None
    images: list[dict[str, str | None]] | None = field(default=None, repr=False)
    """Each one's `name`, its `digest`, and a `thumbnail` as a data URL."""
    kept: dict[str, Any] | None = None
    gold: Any = None
    correct: bool | None = None
    grades: dict[str, bool] | list[bool] | None = None
    grading: dict[str, Any] | None = field(default=None, repr=False)


@dataclass(frozen=True, kw_only=True)
class Estimate:
    """An answer, and how far to trust it.

    The statistics are None unless `status` is ``"ok"``. Replies without log-probabilities have only
    `vote_share`. With a schema they are those of the weakest field, and with questions those of the
    weakest decision. A check of sentences has none.
    """

    answer: str | None = None
    """The normal form of the voted answer, such as ``"1250"``."""
    spelling: str | None = None
    """That answer as most paths wrote it, such as ``"$1,250.00"``."""
    mean: Probability | None = None
    """The answer's probability, averaged over the paths."""
    std: float | None = None
    """Its standard deviation over the paths. It is also low if all paths doubt the answer."""
    nll: float | None = None
    """``-log(mean)``."""
    mean_bounds: tuple[float, float] | None = None
    """Where only some tokens' probabilities were known. The statistics are then at the low end."""
    vote_share: Probability | None = None
    """The answer's votes divided by the number of paths."""
    tied: bool = False
    status: Literal["ok", "no_answer", "error"] = "ok"
    error: str | None = None
    """Why there is no answer, or what failed."""
    confidence: Probability | None = None
    """The probability that the answer is right. Only a `Policy` fills this in."""
    abstain: bool | None = None
    """Whether the policy says to give no answer."""
    unfamiliar: bool | None = None
    """With a policy for decisions: whether the input is unlike the graded ones, and abstains."""
    escalated: "Estimate | None" = field(default=None, repr=False)
    """The first model's estimate, if this is the fallback's."""
    seen_by_probe: bool = False
    """Whether the probe was fitted on this question. Such a result must not calibrate anything."""
    candidates: dict[str, float] = field(default_factory=dict)
    """The leading answers' mean probabilities, highest first."""
    measures: Measures = field(default_factory=dict)
    expected: float | None = None
    """Where every label is a number: their mean, weighted by `candidates`."""
    parsed: Any = None
    """With a schema: the answer as an instance of that model, or as plain JSON values."""
    fields: dict[str, Field] = field(default_factory=dict)
    """By names such as ``"items[0].price"``."""
    decisions: dict[str, Decision] = field(default_factory=dict)
    """By the names of their questions."""
    reply: str | None = None
    """The text that was checked."""
    sentences: tuple[Sentence, ...] = ()
    context_digest: str | None = None
    """Equal for replies to one context, whose sentences are not independent."""
    input_digest: str | None = None
    """Equal for equal inputs, so that a calibration can tell repeats. A log may not show it."""
    embedding: str | None = field(default=None, repr=False)
    """Of the input of decisions, as base64 of float16. It can give away the input's text."""
    usage: Usage | None = None
    paths: tuple[Path, ...] = ()
    settings: dict[str, Any] = field(default_factory=dict, repr=False)
    """The model and the options that shaped the numbers. A policy holds only for the same ones."""
    index: Any = None
    """In a `_many` call: the item's place, or its label in a pandas data frame or column."""
    origin: Origin | None = field(default=None, repr=False, compare=False)
    """Its input, which `to_frame` shows. `to_dict` leaves it out."""

    def to_dict(self) -> dict[str, Any]:
        """Return it as plain JSON types. A number that is not finite becomes None."""
        parsed = json.loads(self.answer) if self.fields and self.answer else None
        escalated = self.escalated and self.escalated.to_dict()
        values = vars(self) | {"parsed": parsed, "escalated": escalated}
        del values["origin"]
        return _plain(values)

    def _repr_html_(self) -> str:
        from pyuqfast import views

        return views.as_html(self)

    def __str__(self) -> str:
        from pyuqfast import views

        return views.as_text(self)


AnyPart = Estimate | Field | Sentence | Decision


def kind_by_shape(estimate: Estimate) -> str:
    """Name the built-in kind whose estimates have such parts."""
    for name in "sentences", "decisions", "fields":
        if getattr(estimate, name):
            return name
    return "answer"


def parts_of(estimate: Estimate) -> dict[Any, AnyPart]:
    """Return what has numbers of its own: fields and decisions by name, or sentences by number.

    A short answer is the estimate's one part, under None.
    """
    if estimate.sentences:
        return {i: one for i, one in enumerate(estimate.sentences) if one.support is not None}
    return {**estimate.fields, **estimate.decisions} or {None: estimate}


def with_parts(estimate: Estimate, parts: dict[Any, Any]) -> Estimate:
    """Put these parts in the place of those that `parts_of` gave."""
    fields = {name: parts.get(name, one) for name, one in estimate.fields.items()}
    decisions = {name: parts.get(name, one) for name, one in estimate.decisions.items()}
    sentences = tuple(parts.get(i, one) for i, one in enumerate(estimate.sentences))
    return replace(
        parts.get(None, estimate), fields=fields, decisions=decisions, sentences=sentences
    )


def least_confidence(risk: float) -> float:
    """No policy passes an answer below this, though the good answers could carry its mistakes."""
    return min(0.5, 1 - risk)


def _plain(value: Any) -> Any:
    if is_dataclass(value):
        value = vars(value)
    if isinstance(value, dict):
        return {
            key if isinstance(key, str) else json.dumps(key): _plain(item)
            for key, item in value.items()
        }
    if isinstance(value, (list, tuple)):
        return [_plain(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if value is None or isinstance(value, (str, int)) else str(value)
