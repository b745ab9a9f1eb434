"""The options that commands share."""

import functools
import inspect
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Option

from pyuqfast.sampling import Sampling

if TYPE_CHECKING:
    from pyuqfast.pipeline import Pipeline

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"

Kind = Literal["auto", "number", "choice", "text", "math"]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Results = Annotated[Path, Argument(help="The output of `run` on records that have `gold`.")]


def _model(text: str) -> Any:
    return Option(help=text, rich_help_panel="Model")


def _paths(text: str, *names: str) -> Any:
    return Option(*names, help=text, rich_help_panel="Paths")


def _answers(text: str) -> Any:
    return Option(help=text, rich_help_panel="Answers")


@dataclass(frozen=True)
class Shared:
    """The options of every command that loads a model."""

    model: Annotated[str, _model("A name on the Hugging Face Hub, or a folder.")] = DEFAULT_MODEL
    revision: Annotated[str | None, _model("A branch, tag or commit on the Hub.")] = None
    dtype: Annotated[str | None, _model("float32, bfloat16 or float16. Default: the fastest.")] = (
        None
    )
    device: Annotated[
        str | None, _model("cpu, cuda, cuda:1... Default: a GPU if there is one.")
    ] = None
    max_batch_tokens: Annotated[int | None, _model("Bounds the memory for keys and values.")] = None
    n_paths: Annotated[int, _paths("Reasoning paths to sample for each question.")] = 16
    max_new_tokens: Annotated[int, _paths("The most tokens of reasoning in a path.")] = 256
    temperature: Annotated[float, _paths("For sampling. Scores are always at 1.")] = 0.7
    top_p: Annotated[float, _paths("Sample from the most likely tokens that hold this much.")] = 1.0
    seed: Annotated[int | None, _paths("Makes the paths repeatable.")] = None
    early_stop: Annotated[bool, _paths("Stop once the vote is settled.", "--early-stop")] = False
    template: Annotated[str, _paths("auto, instruction, none, or a text with {question}.")] = "auto"
    system: Annotated[str | None, _paths("A system prompt. A record's own comes first.")] = None
    sampler_url: Annotated[str | None, _paths("Sample at this OpenAI-compatible /v1.")] = None
    sampler_model: Annotated[str | None, _paths("Its name for its model. Default: --model.")] = None
    sampler_timeout: Annotated[float, _paths("For each request to it, in seconds.")] = 120.0
    answer_type: Annotated[Kind, _answers("What an answer looks like.")] = "auto"
    cue: Annotated[str | None, _answers("The phrase that comes before an answer.")] = None
    labels: Annotated[list[str] | None, _answers("With commas between, or one at a time.")] = None
    measures: Annotated[list[str] | None, _answers("Names, with commas between, or 'all'.")] = None
    similarity: Annotated[str, _answers("exact, jaccard, nli, or an NLI model.")] = "exact"
    policy: Annotated[Path | None, _answers("From `calibrate`: adds confidence, abstain.")] = None

    def sampling(self) -> Sampling:
        options = self.n_paths, self.max_new_tokens, self.temperature, self.top_p
        return Sampling.checked(*options, self.seed, self.early_stop)

    def measure_names(self) -> tuple[str, ...]:
        from pyuqfast.measures import catalog

        names = ",".join(self.measures or ()).replace(",", " ").split()
        return catalog.OPTIONAL_MEASURES if names == ["all"] else catalog.checked(names)

    def label_names(self) -> tuple[str, ...] | None:
        """The option is repeated for labels that hold a comma."""
        from pyuqfast.answers.extract import Extractor

        if not self.labels:
            return None
        names = self.labels[0].split(",") if len(self.labels) == 1 else self.labels
        return Extractor(self.answer_type, labels=[name.strip() for name in names]).labels

    def scorer_options(self) -> dict[str, Any]:
        """The keywords of `Scorer.from_pretrained`."""
        from pyuqfast.executors.remote import OpenAISampler
        from pyuqfast.policy import Policy

        sampler = None
        if self.sampler_url:
            name = self.sampler_model or self.model
            sampler = OpenAISampler(self.sampler_url, name, timeout=self.sampler_timeout)
        elif self.sampler_model:
            raise ValueError("--sampler-model needs --sampler-url.")
        same = "revision", "dtype", "device", "max_batch_tokens", "answer_type", "cue", "similarity"
        return {name: getattr(self, name) for name in same} | {
            "template": None if self.template == "none" else self.template,
            "policy": Policy.load(self.policy) if self.policy else None,
            "sampler": sampler,
            "system": self.system,
            "labels": self.label_names(),
        }

    def decisive(self) -> dict[str, Any]:
        """The options that a resumed run must share. Its seed and dtype are settled apart."""
        from pyuqfast.policy.policy import as_stored

        policy, folder = self.scorer_options()["policy"], Path(self.model)
        free = "device", "dtype", "max_batch_tokens", "seed", "sampler_url", "sampler_timeout"
        return {name: value for name, value in vars(self).items() if name not in free} | {
            "model": str(folder.resolve()) if folder.is_dir() else self.model,
            "sampler_model": (self.sampler_model or self.model) if self.sampler_url else None,
            "measures": self.measure_names(),
            "labels": self.label_names(),
            "policy": policy and as_stored(policy),
        }

    def pipeline(self) -> "Pipeline":
        options = self.scorer_options()
        quieten_transformers()
        from pyuqfast.scorer import Scorer, pipeline_of

        return pipeline_of(Scorer.from_pretrained(self.model, **options))


def quieten_transformers() -> None:
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    import transformers

    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()


def with_shared(command: Callable[..., None]) -> Callable[..., None]:
    """Put the fields of `Shared` in the place of the command's first parameter."""
    own = list(inspect.signature(command).parameters.values())[1:]
    shared = inspect.signature(Shared).parameters

    @functools.wraps(command)
    def expanded(**values: Any) -> None:
        options = Shared(**{name: values.pop(name) for name in shared})
        options.sampling(), options.measure_names(), options.label_names()  # before the slow load
        command(options, **values)

    parameters = [p.replace(kind=p.KEYWORD_ONLY) for p in (*own, *shared.values())]
    vars(expanded)["__signature__"] = inspect.Signature(parameters)
    expanded.__annotations__ = {p.name: p.annotation for p in parameters}
    return expanded


def check_replaceable(path: Path, mark: str, kind: str) -> None:
    """A command may replace what it wrote before, and nothing else."""
    if path.is_file() and path.stat().st_size:
        with path.open("rb") as file:
            if mark.encode() not in file.read(1024):
                raise ValueError(f"{path} exists and is not {kind}: choose another name.")


def printable(text: str) -> str:
    """One line, with nothing in it that a terminal would act on."""
    return "".join(c if c.isprintable() else "\ufffd" for c in " ".join(text.split()))
