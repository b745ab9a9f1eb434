"""The flags that commands share. They are derived from `pyuqfast.options`."""

import contextlib
import functools
import gc
import importlib
import inspect
import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Self, TypeVar

from typer import Argument, Context, Option

from pyuqfast import _checks
from pyuqfast.measures.catalog import OPTIONAL_MEASURES
from pyuqfast.options import (
    Answers,
    Batching,
    Calibration,
    Checking,
    Checkpoint,
    Deciding,
    Options,
    Prompts,
    Role,
    Sampler,
    Sampling,
    Scoring,
    Server,
    default_of,
)

if TYPE_CHECKING:
    from pyuqfast.pipeline.pipeline import Pipeline

_O = TypeVar("_O", bound=Options)

_KINDS: list[type[Options]] = [Checkpoint, Batching, Server, Sampler, Prompts]
_KINDS += [Scoring, Sampling, Answers, Checking, Deciding, Calibration]
# Of --model-kwargs: secrets, and what only says where files and weights go.
_NOT_RECORDED = {"token", "proxies", "cache_dir", "local_files_only", "device_map", "max_memory"}

Json = Annotated[bool, Option("--json", help="Print JSON.")]
SchemaFile = Annotated[
    Path | None, Option("--schema", help="A JSON Schema. Each field of the reply gets its numbers.")
]
QuestionsFile = Annotated[
    Path | None,
    Option("--questions", help="Typed questions as JSON. Each is decided for the input."),
]
Sentences = Annotated[
    bool, Option("--sentences", help="Check each sentence of the reply against the context.")
]
Results = Annotated[Path, Argument(help="The output of `run` on records that have `gold`.")]


@dataclass(frozen=True)
class Shared:
    """The options of every command that loads a model. `given` are those that have a value."""

    given: dict[str, Any]

    def of(self, kind: type[_O]) -> _O:
        return kind.among(self.given)

    def keywords(self, *kinds: type[Options]) -> dict[str, Any]:
        return {name: value for kind in kinds for name, value in self.of(kind).given().items()}

    def with_defaults(self, **defaults: Any) -> Self:
        return type(self)(defaults | self.given)

    def refuse(self, names: Iterable[str], because: str) -> None:
        for name in sorted(self.given.keys() & {*names}):
            raise ValueError(f"{_flag(name)} has no effect {because}: leave it out.")

    def schema_in(self, path: Path | None, *, sentences: bool = False) -> Any:
        """Reads --schema, and refuses the options that it or --sentences leaves with no effect."""
        from pyuqfast.kinds.fields.schema import MAX_CHARACTERS, Schema

        if sentences:
            self.refuse([*Sampling.names(), *Answers.names(), *Sampler.names()], "on sentences")
        else:
            self.refuse(["checker"], "without --sentences")
        if path is None:
            return None
        if sentences:
            raise ValueError("--schema has no effect on sentences: leave it out.")
        self.refuse(Answers.names(), "with --schema")
        with path.open("rb") as file:
            data = file.read(16 * MAX_CHARACTERS)
        try:
            return json.loads(
                Schema.of(json.loads(data, object_pairs_hook=_checks.unique_names)).text
            )
        except (RecursionError, TypeError, ValueError) as error:
            raise ValueError(f"{path} is not a JSON Schema that can be used. {error}") from None

    def questions_in(self, path: Path | None, **others: Any) -> Any:
        """Reads --questions. `others` are the options that do not work with it."""
        from pyuqfast.kinds.decisions import questions

        if path is None:
            return None
        for name in filter(others.get, others):
            raise ValueError(f"{_flag(name)} does not work with --questions: leave one out.")
        self.refuse([*Answers.names(), "template", "probe", *Sampler.names()], "with --questions")
        try:
            found = json.loads(path.read_bytes(), object_pairs_hook=_checks.unique_names)
            questions.parse(found)
        except (RecursionError, TypeError, ValueError) as error:
            raise ValueError(f"{path} does not hold questions that can be used. {error}") from None
        return found

    def check(self) -> None:
        """Before the slow load."""
        self.keywords(*_KINDS)
        if "probe" not in self.given:
            self.refuse(["weighted"], "without --probe")
        if "sampler_url" not in self.given:
            self.refuse(Sampler.names(), "without --sampler-url")
        if "server" in self.given:
            local = [*Checkpoint.names(), *Batching.names(), *Sampler.names()]
            self.refuse({*local} - {"model"}, "with --server")
        else:
            self.refuse(Server.names(), "without --server")

    @functools.cached_property
    def fitted(self) -> dict[str, Any]:
        """The policy and the probe, loaded."""
        from pyuqfast import Policy, Probe

        files = self.of(Calibration)
        probe = {"probe": Probe.load(files.probe)} if files.probe else {}
        return probe | {"policy": files.policy and Policy.load(files.policy)}

    def with_fitted_settings(self, *, loads_a_model: bool = True) -> Self:
        """An option that the user left out takes the value that the policy was fitted with."""
        from pyuqfast.calibration.policy import defaults

        fitted = self.fitted["policy"], self.fitted.get("probe")
        options = defaults(*fitted, Sampling, Answers, Prompts, Checking, Deciding)
        stored: dict[str, Any] = next((one.settings for one in fitted if one), {})
        if loads_a_model and "server" not in self.given:
            if source := stored.get("source"):
                flag = "--server" if source == "server" else "run --no-model"
                raise ValueError(f"The policy was not fitted with a local model: use {flag}.")
            if isinstance(stored.get("model"), str) and stored["model"]:
                options["model"] = stored["model"]
        return self.with_defaults(**options)

    def scorer_options(self) -> dict[str, Any]:
        """The keywords of `Scorer.from_pretrained`, or of `Scorer.from_server`."""
        from pyuqfast import OpenAISampler

        options, server = (
            self.keywords(Answers, Prompts, Checking) | self.fitted,
            self.of(Server),
        )
        if server.server:
            options |= {"timeout": server.server_timeout, "concurrency": server.server_concurrency}
            return options | {"tokenizer": server.tokenizer, "model": self.given.get("model")}
        api, checkpoint = self.of(Sampler), dict(self.of(Checkpoint))
        if api.sampler_url:
            name = api.sampler_model or checkpoint["model"]
            options["sampler"] = OpenAISampler(api.sampler_url, name, timeout=api.sampler_timeout)
        checkpoint["name_or_folder"] = checkpoint.pop("model")
        return options | checkpoint | self.keywords(Batching)

    def of_a_run(self) -> dict[str, Any]:
        """The options that a resumed run must share."""
        from pyuqfast.calibration.policy import as_stored
        from pyuqfast.probe import fitted_of

        own = {n: getattr(self.of(k), n) for k in _KINDS for n in k.names(without=[Role.FREE])}
        loading, (policy, probe) = (
            own["model_kwargs"] or {},
            map(self.fitted.get, ("policy", "probe")),
        )
        return own | {
            # A server's model is compared with its weights.
            "model": None if "server" in self.given else resolved(own["model"]),
            "sampler_model": own["sampler_model"] or own["model"]
            if "sampler_url" in self.given
            else None,
            "model_kwargs": {n: loading[n] for n in loading.keys() - _NOT_RECORDED} or None,
            "probe": probe and fitted_of(probe).digest,
            "policy": policy and as_stored(policy),
        }

    def pipeline(self) -> "Pipeline":
        options = self.scorer_options()
        server = self.given.get("server")
        with _without_collection():
            quieten_transformers()
            from pyuqfast.scorer import Scorer, pipeline_of

            if not server:
                importlib.import_module("pyuqfast.engine.models.loading")
        if server:
            return pipeline_of(Scorer.from_server(server, **options))
        return pipeline_of(Scorer.from_pretrained(**options))


@contextlib.contextmanager
def _without_collection() -> Iterator[None]:
    """Imports make a million objects that last. Searching them for garbage takes a second."""
    is_first = "transformers" not in sys.modules
    gc.disable()
    try:
        yield
    finally:
        if is_first:
            gc.freeze()
        gc.enable()


def resolved(model: str) -> str:
    return str(Path(model).resolve()) if Path(model).exists() else model


def quieten_transformers() -> None:
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    import transformers

    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()


def with_shared(command: Callable[..., None]) -> Callable[..., None]:
    """Put a flag for each shared option in the place of the command's first parameter."""
    own = list(inspect.signature(command).parameters.values())[1:]
    flags = {name: _parameter(kind, name) for kind in _KINDS[::-1] for name in kind.names()}
    context = inspect.Parameter("context", inspect.Parameter.KEYWORD_ONLY, annotation=Context)

    @functools.wraps(command)
    def expanded(context: Any, **values: Any) -> None:
        typed = [name for name in flags if context.get_parameter_source(name).name != "DEFAULT"]
        if values.get("questions") and values["n_paths"] == 0:  # a decision's default
            typed.remove("n_paths")
        shared = Shared({name: parsed(name, values[name]) for name in typed})
        shared.check()
        command(shared, **{name: values[name] for name in values.keys() - flags.keys()})

    ordered = dict.fromkeys(name for kind in _KINDS for name in kind.names())
    parameters = [
        p.replace(kind=p.KEYWORD_ONLY) for p in (*own, *map(flags.__getitem__, ordered), context)
    ]
    vars(expanded)["__signature__"] = inspect.Signature(parameters)
    expanded.__annotations__ = {p.name: p.annotation for p in parameters}
    return expanded


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _parameter(kind: type[Options], name: str) -> inspect.Parameter:
    field = kind.model_fields[name]
    typed, text, default = field.annotation, field.description, default_of(field)
    if "tuple" in str(typed):
        typed, text, default = list[str], f"{text} Repeatable.", None
    elif "dict" in str(typed):
        typed, text = str, f"{text} As a JSON object."
    flag = Option(_flag(name), help=text, rich_help_panel=kind.__doc__)
    keyword = inspect.Parameter.KEYWORD_ONLY
    return inspect.Parameter(name, keyword, default=default, annotation=Annotated[typed, flag])


def parsed(name: str, typed: Any) -> Any:
    """An option's value, from what was typed. A label that holds a comma needs a flag for each."""
    if name in ("template", "checker") and typed == "none":
        return None
    if name == "labels":
        return [label.strip() for label in (typed[0].split(",") if len(typed) == 1 else typed)]
    if name == "measures":
        names = ",".join(typed).replace(",", " ").split()
        return OPTIONAL_MEASURES if names == ["all"] else names
    if not name.endswith("_kwargs"):
        return typed
    try:
        return json.loads(typed or "{}") | {} or None
    except (RecursionError, TypeError, ValueError):
        example = """'{"name": false}'"""
        raise ValueError(f"{_flag(name)} must be a JSON object, as in {example}.") from None


def check_replaceable(path: Path, mark: str, kind: str, within: int = 1024) -> None:
    """A command may replace what it wrote before, and nothing else."""
    if path.is_file() and path.stat().st_size:
        with path.open("rb") as file:
            if mark.encode() not in file.read(within):
                raise ValueError(f"{path} exists and is not {kind}: choose another name.")


def printable(text: str) -> str:
    """One line, with nothing in it that a terminal would act on."""
    return "".join(c if c.isprintable() else "\ufffd" for c in " ".join(text.split()))
