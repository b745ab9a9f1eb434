"""The options of the commands that load a model, and the scorer that they describe."""

import contextlib
import functools
import gc
import importlib
import json
import os
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar

from pyuqfast import _checks
from pyuqfast.options import (
    Answers,
    Batching,
    Calibration,
    Checking,
    Checkpoint,
    Deciding,
    Embedding,
    Escalation,
    Imaging,
    Options,
    Prompts,
    Role,
    Sampler,
    Sampling,
    Scoring,
    Server,
)

if TYPE_CHECKING:
    from pyuqfast.pipeline.pipeline import Pipeline

_O = TypeVar("_O", bound=Options)

CLASSES: list[type[Options]] = [Checkpoint, Batching, Server, Sampler, Prompts, Imaging]
CLASSES += [Scoring, Sampling, Answers, Checking, Embedding, Deciding, Calibration, Escalation]
_FALLBACK_KEY_VARIABLE = "PYUQFAST_FALLBACK_API_KEY"
_FALLBACK_RETRIES = 4  # A record already has an estimate, so it should not wait for long.
# Of --model-kwargs: secrets, and what only says where files and weights go.
_NOT_RECORDED = {"token", "proxies", "cache_dir", "local_files_only", "device_map", "max_memory"}


@dataclass(frozen=True)
class Shared:
    """The options of every command that loads a model. `given` are those that have a value."""

    given: dict[str, Any]

    def of(self, options: type[_O]) -> _O:
        return options.among(self.given)

    def keywords(self, *classes: type[Options]) -> dict[str, Any]:
        """Check the given options of these classes, and return them."""
        return {name: value for own in classes for name, value in self.of(own).given().items()}

    def with_defaults(self, **defaults: Any) -> Self:
        return type(self)(defaults | self.given)

    def refuse(self, names: Iterable[str], because: str) -> None:
        if unused := sorted(self.given.keys() & set(names)):
            raise ValueError(f"{flag_of(unused[0])} has no effect {because}: leave it out.")

    def schema_in(self, path: Path | None, *, sentences: bool = False) -> Any:
        """Read --schema, and refuse the options that it or --sentences leaves with no effect."""
        if sentences:
            self.refuse([*Sampling.names(), *Answers.names(), *Sampler.names()], "on sentences")
        else:
            self.refuse(["checker"], "without --sentences")
        if path is None:
            return None
        if sentences:
            raise ValueError("--schema has no effect on sentences: leave it out.")
        self.refuse(Answers.names(), "with --schema")
        from pyuqfast.kinds.fields import MAX_CHARACTERS, Schema

        with path.open("rb") as file:
            data = file.read(16 * MAX_CHARACTERS)
        try:
            schema = Schema.of(json.loads(data, object_pairs_hook=_checks.unique_names))
        except (RecursionError, TypeError, ValueError) as error:
            raise ValueError(f"{path} is not a JSON Schema that can be used. {error}") from None
        return json.loads(schema.text)

    def questions_in(self, path: Path | None, **others: Any) -> Any:
        """Read --questions. `others` are the options that do not work with it."""
        if path is None:
            return None
        if clashing := [name for name, value in others.items() if value]:
            raise ValueError(
                f"{flag_of(clashing[0])} does not work with --questions: leave one out."
            )
        self.refuse([*Answers.names(), "template", "probe", *Sampler.names()], "with --questions")
        from pyuqfast.kinds.decisions import parse_questions

        try:
            questions = json.loads(path.read_bytes(), object_pairs_hook=_checks.unique_names)
            parse_questions(questions)
        except (RecursionError, TypeError, ValueError) as error:
            raise ValueError(f"{path} does not hold questions that can be used. {error}") from None
        return questions

    def check(self) -> None:
        """Refuse bad options, and those with no effect, before the slow load."""
        self.keywords(*CLASSES)
        if "policy" not in self.given:
            self.refuse(Escalation.names(), "without --policy")
        if "fallback_server" not in self.given:
            self.refuse(["fallback_tokenizer"], "without --fallback-server")
        if "probe" not in self.given:
            self.refuse(["weighted"], "without --probe")
        if "sampler_url" not in self.given:
            self.refuse(Sampler.names(), "without --sampler-url")
        if "server" in self.given:
            local = [*Checkpoint.names(), *Imaging.names(), *Batching.names(), *Sampler.names()]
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
        options = defaults(
            *fitted, Sampling, Answers, Prompts, Checking, Embedding, Imaging, Deciding
        )
        stored: dict[str, Any] = next((one.settings for one in fitted if one), {})
        if loads_a_model and "server" not in self.given:
            if source := stored.get("source"):
                flag = "--server" if source == "server" else "run --no-model"
                raise ValueError(f"The policy was not fitted with a local model: use {flag}.")
            if isinstance(stored.get("model"), str) and stored["model"]:
                options["model"] = stored["model"]
        return self.with_defaults(**options)

    def scorer_options(self) -> dict[str, Any]:
        """Return the keywords of `Scorer.from_pretrained`, or of `Scorer.from_server`."""
        from pyuqfast import OpenAISampler

        options = self.keywords(Answers, Prompts, Checking, Embedding) | self.fitted
        server = self.of(Server)
        if server.server:
            options |= {"timeout": server.server_timeout, "concurrency": server.server_concurrency}
            return options | {"tokenizer": server.tokenizer, "model": self.given.get("model")}

        api = self.of(Sampler)
        checkpoint = dict(self.of(Checkpoint))
        if api.sampler_url:
            name = api.sampler_model or checkpoint["model"]
            options["sampler"] = OpenAISampler(api.sampler_url, name, timeout=api.sampler_timeout)
        checkpoint["name_or_folder"] = checkpoint.pop("model")
        return options | checkpoint | self.keywords(Imaging, Batching)

    def of_a_run(self) -> dict[str, Any]:
        """Return the options that a resumed run must share."""
        from pyuqfast.calibration.policy import as_json
        from pyuqfast.probe import fitted_of

        options: dict[str, Any] = {}
        for own in CLASSES:
            values = self.of(own)
            options |= {name: getattr(values, name) for name in own.names(without=[Role.FREE])}
        has_a_sampler = "sampler_url" in self.given
        sampler_model = options["sampler_model"] or options["model"]
        loading = options["model_kwargs"] or {}
        policy = self.fitted["policy"]
        probe = self.fitted.get("probe")
        return options | {
            # A server's model is compared by its weights.
            "model": None if "server" in self.given else resolved(options["model"]),
            "fallback_model": options["fallback_model"] and resolved(options["fallback_model"]),
            "fallback_server": True if "fallback_server" in self.given else None,
            "sampler_model": sampler_model if has_a_sampler else None,
            "model_kwargs": {name: loading[name] for name in loading.keys() - _NOT_RECORDED}
            or None,
            "probe": probe and fitted_of(probe).digest,
            "policy": policy and as_json(policy),
        }

    def pipeline(self) -> "Pipeline":
        options = self.scorer_options()
        server = self.given.get("server")
        with _without_collection():
            quieten_transformers()
            from pyuqfast.scorer import Scorer, pipeline_of

            if not server:
                importlib.import_module("pyuqfast.engine.models.loading")
        from pyuqfast.pipeline.building import with_fallback

        fallback = self._fallback()
        scorer = (
            Scorer.from_server(server, **options) if server else Scorer.from_pretrained(**options)
        )
        return with_fallback(pipeline_of(scorer), fallback)

    @property
    def has_a_fallback(self) -> bool:
        return bool(self.keywords(Escalation))

    def _fallback(self) -> "Pipeline | None":
        """It reads prompts as the first model does. With no policy, it needs no embedder."""
        from pyuqfast.engine.remote.connection import Connection
        from pyuqfast.pipeline import building
        from pyuqfast.scorer import Scorer, pipeline_of

        chosen = self.of(Escalation)
        options = self.keywords(Answers, Prompts, Checking) | {"embedder": None}
        if chosen.fallback_server:
            # The first model's server may be another party's, so each has a key of its own.
            server = self.of(Server)
            limits = server.server_timeout, _FALLBACK_RETRIES, server.server_concurrency
            connection = Connection(chosen.fallback_server, None, _FALLBACK_KEY_VARIABLE, *limits)
            checked = building.checked_options(options, None, *building.ON_A_SERVER)
            names = chosen.fallback_model, chosen.fallback_tokenizer
            return building.on_a_server(checked, None, connection, *names)
        if chosen.fallback_model:
            device = self.given.get("device")
            return pipeline_of(
                Scorer.from_pretrained(chosen.fallback_model, device=device, **options)
            )
        return None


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


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def resolved(model: str) -> str:
    path = Path(os.path.expanduser(model))  # noqa: PTH111 (a Path would refuse an unknown user)
    return str(path.resolve()) if path.exists() else model


def quieten_transformers() -> None:
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    import transformers

    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
