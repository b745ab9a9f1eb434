"""Every option, once: its type, default, limits and help, and whether it shapes a result.

The keywords of the API, the flags of the commands, the server's request bodies, and the settings in
results, policies and sidecars are all derived from these classes.
"""

import hashlib
import inspect
import secrets
from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from enum import Enum
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self, TypedDict, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    PlainSerializer,
    ValidationError,
    model_validator,
)

from pyuqfast import _checks
from pyuqfast._digests import text_digest
from pyuqfast.measures import catalog

_F = TypeVar("_F", bound=Callable[..., Any])

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DEFAULT_CHECKER = "cross-encoder/nli-deberta-v3-base"
DEFAULT_EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
NLI_MODEL = "facebook/bart-large-mnli"  # what the similarity "nli" stands for
BUILT_IN_TEMPLATES = (None, "auto", "instruction")
MAX_NEW_TOKENS = 1 << 20


class Role(Enum):
    """An option with no role shapes the result, so policies and resumed runs compare it."""

    OF_A_RUN = "A resumed run must have the same value. A policy holds for any."
    FREE = "It may change at any time."


def option(default: Any, text: str, **limits: Any) -> Any:
    return Field(default, description=text, **limits)


def _stored_as(convert: Callable[[Any], Any]) -> PlainSerializer:
    """Every result holds its settings, so a long value is stored as its digest."""
    return PlainSerializer(lambda value: (value and convert(value)) or None)


def _plain(value: Any) -> Any:
    """NumPy's numbers count as numbers, and any collection as a list."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return dict(value)
    is_list = isinstance(value, Iterable) and not isinstance(value, (str, bytes))
    return tuple(value) if is_list else value


class Options(BaseModel):
    model_config = ConfigDict(
        frozen=True, strict=True, extra="forbid", allow_inf_nan=False, defer_build=True
    )
    heading: ClassVar[str]  # of these options in --help

    @classmethod
    def of(cls, **given: Any) -> Self:
        """Check the options, or raise an InputError that names the one at fault."""
        try:
            return cls(**{name: _plain(value) for name, value in given.items()})
        except ValidationError as error:
            raise _checks.input_error(error) from None

    @classmethod
    def among(cls, given: Mapping[str, Any]) -> Self:
        """Take those of the `given` options that belong to this class."""
        return cls.of(**{name: given[name] for name in given.keys() & cls.model_fields.keys()})

    @classmethod
    def names(cls, *, without: Sequence[Role] = ()) -> list[str]:
        fields = cls.model_fields.items()
        return [name for name, field in fields if not any(r in field.metadata for r in without)]

    def given(self) -> dict[str, Any]:
        """Return the options that were not left at their defaults."""
        return {name: getattr(self, name) for name in self.model_fields_set}

    def settings(self) -> dict[str, Any]:
        """Return the options that shape a result, as JSON."""
        return self.model_dump(mode="json", include={*self.names(without=list(Role))})


class Draws(Options):
    """How each token is drawn."""

    heading = "Paths"

    n_paths: int = option(16, "Paths to sample for each prompt.", ge=1, le=_checks.MAX_PATHS)
    max_new_tokens: int = option(1024, "The most tokens in a path.", ge=1, le=MAX_NEW_TOKENS)
    temperature: Annotated[float, AfterValidator(_checks.sampling_temperature)] = option(
        0.7, "For sampling; 0 takes the likeliest token. Scores are always at 1."
    )
    top_p: float = option(1.0, "Draw from the likeliest tokens that hold this much.", gt=0, le=1)
    top_k: int | None = option(None, "Draw from so many of the likeliest tokens.", ge=1, le=1 << 30)
    presence_penalty: float = option(0.0, "Off the logit of a token in the path.", ge=-2, le=2)
    frequency_penalty: float = option(0.0, "The same, for each time it is there.", ge=-2, le=2)
    seed: Annotated[int, Role.OF_A_RUN] = Field(
        default_factory=lambda: secrets.randbits(63),
        description="Makes the paths repeatable.",
        ge=-(2**63),
    )

    @model_validator(mode="before")
    @classmethod
    def _none_is_the_default(cls, given: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in given.items() if value is not None}

    @property
    def has_penalties(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty)

    def distribution(self) -> dict[str, Any]:
        """Return the options that shape one draw. Servers get them under these names."""
        return self.model_dump(include={*Draws.names()} - {"n_paths", "max_new_tokens", "seed"})

    def path_seeds(self, prefix: Sequence[int]) -> list[str]:
        """Path i's random stream depends on the seed, the prefix and i alone."""
        of_prefix = hashlib.sha256(array("q", prefix)).hexdigest()
        return [f"{self.seed} {of_prefix} {i}" for i in range(self.n_paths)]


class Scoring(Options):
    """How paths are voted on and measured, wherever they came from."""

    heading = "Answers"

    weighted: bool = option(False, "Count each vote by the probe's value of its path.")
    measures: Annotated[tuple[str, ...], AfterValidator(catalog.checked), Role.OF_A_RUN] = option(
        (), "Further measures to compute, by name."
    )


class Sampling(Scoring, Draws):
    """All that shapes a call which samples its own paths."""

    heading = "Paths"

    max_thinking_tokens: int | None = option(
        None, "Close a thought that is still open after so many tokens.", ge=0, le=MAX_NEW_TOKENS
    )
    early_stop: bool = option(False, "Sample four paths at a time, until the vote is settled.")
    stop: tuple[Annotated[str, Field(min_length=1, max_length=256)], ...] | None = option(
        None, "A path ends before any of these texts.", max_length=64
    )


class Checking(Options):
    """How sentences are checked."""

    heading = "Answers"

    checker: str | None = option(
        DEFAULT_CHECKER, "The NLI model that checks sentences, or none.", min_length=1
    )


class Embedding(Options):
    """What a policy for decisions reads of the input."""

    heading = "Answers"

    embedder: str | None = option(
        DEFAULT_EMBEDDER, "The model that embeds the input of decisions, or none.", min_length=1
    )


class Deciding(Options):
    """How decisions are made."""

    heading = "Answers"

    n_orders: int = option(
        3, "For a decision: the orders in which its options are listed.", ge=1, le=64
    )


class ScoringKeywords(TypedDict, total=False):
    """`Scoring`, for type checkers."""

    weighted: bool
    measures: Sequence[str]


class SamplingKeywords(ScoringKeywords, total=False):
    """`Sampling`, for type checkers."""

    n_paths: int
    max_new_tokens: int | None
    temperature: float
    top_p: float
    top_k: int | None
    presence_penalty: float
    frequency_penalty: float
    seed: int | None
    max_thinking_tokens: int | None
    early_stop: bool
    stop: Sequence[str] | None


class Answers(Options):
    """What a short answer looks like, and which answers count as one."""

    heading = "Answers"

    answer_type: Literal["auto", "number", "choice", "text", "math"] = option(
        "auto", "What an answer looks like. Under math, equal formulas share a vote."
    )
    cue: str | None = option(None, "The phrase before an answer, in place of the built-in ones.")
    labels: Annotated[
        tuple[str, ...] | None, _stored_as(lambda labels: text_digest("\n".join(labels)))
    ] = option(None, "Every answer is one of these.")
    similarity: Annotated[str, _stored_as(lambda name: NLI_MODEL if name == "nli" else name)] = (
        option("exact", "How answers are compared: exact, jaccard, nli, or an NLI model's name.")
    )


class Prompts(Options):
    """How a question becomes a prompt."""

    heading = "Prompts"

    template: Annotated[
        str | None,
        _stored_as(lambda text: text if text in BUILT_IN_TEMPLATES else text_digest(text)),
    ] = option("auto", "auto (worked examples), instruction, none, or a text with {question}.")
    system: Annotated[str | None, _stored_as(text_digest)] = option(
        None, "A system prompt, for prompts that have none of their own."
    )
    chat_template_kwargs: Annotated[  # a policy holds on any day
        dict[str, Any] | None, _stored_as(lambda given: {n: given[n] for n in given if n != "date"})
    ] = option(None, "Variables for the model's chat template.")


class Imaging(Options):
    """How a local model's images are prepared."""

    heading = "Prompts"

    processor_kwargs: dict[str, Any] | None = option(
        None, "Settings for the model's image processor, such as its size."
    )


class Batching(Options):
    """How a local model is run. None of these changes a result."""

    heading = "Model"

    backend: Annotated[Literal["auto", "shared", "cached", "plain"], Role.FREE] = option(
        "auto", "auto takes the fastest backend that is exact for the model."
    )
    max_batch_tokens: Annotated[int | None, Role.FREE] = option(
        None, "The most tokens whose keys and values a batch holds.", ge=1
    )
    prefix_cache_tokens: Annotated[int, Role.FREE] = option(
        2048, "Prompt tokens that are kept from one call to the next.", ge=0
    )
    draft_rows: Annotated[int | None, Role.FREE] = option(
        None, "Fill a step up to so many rows with drafts. Default: by the device.", ge=0, le=1024
    )


# The classes below are options of the commands. The API takes objects in their place.


class Checkpoint(Options):
    """Which model is loaded."""

    heading = "Model"

    model: str = option(
        DEFAULT_MODEL, "A folder, a GGUF file, or a name on the Hub (for GGUF, owner/repo:TYPE)."
    )
    revision: str | None = option(None, "A branch, tag or commit on the Hub.")
    dtype: Annotated[str | None, Role.FREE] = option(  # a run compares the dtype that results
        None, "float32, bfloat16 or float16. Default: the fastest."
    )
    quantize: Annotated[str | None, Role.FREE] = option(  # a run compares the weights that result
        None, "q8_0 quantises a checkpoint as it loads, for speed on a CPU."
    )
    device: Annotated[str | None, Role.FREE] = option(None, "Default: a GPU if there is one.")
    model_kwargs: dict[str, Any] | None = option(None, "For transformers' from_pretrained.")


class Server(Options):
    """The server that runs the model."""

    heading = "Model on a server"

    server: Annotated[str | None, Role.FREE] = option(None, "The URL of vLLM, SGLang or llama.cpp.")
    tokenizer: str | None = option(None, "Default: the one that the server names.")
    server_timeout: Annotated[float, Role.FREE] = option(600.0, "For each request, in seconds.")
    server_concurrency: Annotated[int, Role.FREE] = option(256, "The most paths in flight.")


class Sampler(Options):
    """The API that writes the paths."""

    heading = "Paths from an API"

    sampler_url: Annotated[str | None, Role.FREE] = option(None, "An OpenAI-compatible /v1.")
    sampler_model: str | None = option(None, "The API's name for its model. Default: --model.")
    sampler_timeout: Annotated[float, Role.FREE] = option(120.0, "For each request, in seconds.")


class Escalation(Options):
    """The model that answers where a policy abstains."""

    heading = "Answers"

    fallback_model: str | None = option(None, "A larger model, for where the policy abstains.")
    fallback_server: Annotated[str | None, Role.FREE] = option(
        None, "The URL of a server that runs it. Its key is $PYUQFAST_FALLBACK_API_KEY."
    )
    fallback_tokenizer: str | None = option(None, "Default: the one that this server names.")


class Calibration(Options):
    """What has been fitted on graded results."""

    heading = "Answers"

    policy: Path | None = option(None, "From `pyuqfast calibrate`. Adds confidence and abstain.")
    probe: Path | None = option(None, "From `pyuqfast probe`. Rates each path.")


def takes(*kinds: type[Options]) -> Callable[[_F], _F]:
    """List these options in a function's signature and help, in place of its ``**options``."""

    def decorate(function: _F) -> _F:
        signature = inspect.signature(function)
        own = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
        fields = {name: field for kind in kinds for name, field in kind.model_fields.items()}
        listed = "".join(f"\n    {name}: {field.description}" for name, field in fields.items())
        own += [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default_of(field))
            for name, field in fields.items()
            if name not in signature.parameters
        ]
        vars(function)["__signature__"] = signature.replace(parameters=own)
        function.__doc__ = f"{inspect.getdoc(function)}\n\nOptions:{listed}"
        return function

    return decorate


def default_of(field: Any) -> Any:
    return None if field.default_factory else field.default
