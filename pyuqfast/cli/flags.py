"""The flags that commands share. Those for a model are derived from `pyuqfast.options`."""

import functools
import inspect
import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Context, Option

from pyuqfast.cli.shared_options import CLASSES, Shared, flag_of
from pyuqfast.measures.catalog import OPTIONAL_MEASURES
from pyuqfast.options import Options, default_of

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
Results = Annotated[Path, Argument(help="The output of `run`.")]
Gold = Annotated[
    Path | None, Option(help="Grade the results by this sheet, or by another run's results.")
]
Decimal = Annotated[
    Literal["point", "comma"] | None, Option(help="The decimal mark of numbers in that sheet.")
]

_HELD = 32 << 20  # bytes of results that are kept in memory
_KEYWORD = inspect.Parameter.KEYWORD_ONLY


def with_shared(command: Callable[..., None]) -> Callable[..., None]:
    """Put a flag for each shared option in the place of the command's first parameter."""
    shared_flags: dict[str, inspect.Parameter] = {}
    for options in CLASSES:
        for name in options.names():
            if name not in shared_flags:
                shared_flags[name] = _parameter(options, name)

    @functools.wraps(command)
    def expanded(context: Any, **values: Any) -> None:
        typed = [x for x in shared_flags if context.get_parameter_source(x).name != "DEFAULT"]
        if values.get("questions") and values["n_paths"] == 0:  # a decision's default
            typed.remove("n_paths")
        shared = Shared({name: parsed(name, values[name]) for name in typed})
        shared.check()
        command(shared, **{name: values[name] for name in values.keys() - shared_flags.keys()})

    _, *own = inspect.signature(command).parameters.values()
    context = inspect.Parameter("context", _KEYWORD, annotation=Context)
    parameters = [one.replace(kind=_KEYWORD) for one in (*own, *shared_flags.values(), context)]
    vars(expanded)["__signature__"] = inspect.Signature(parameters)
    expanded.__annotations__ = {one.name: one.annotation for one in parameters}
    return expanded


def _parameter(options: type[Options], name: str) -> inspect.Parameter:
    field = options.model_fields[name]
    value_type: Any = field.annotation
    text = field.description
    default = default_of(field)
    if "tuple" in str(value_type):
        value_type = list[str]
        text = f"{text} Repeatable."
        default = None
    elif "dict" in str(value_type):
        value_type = str
        text = f"{text} As a JSON object."
    flag = Option(flag_of(name), help=text)
    return inspect.Parameter(
        name, _KEYWORD, default=default, annotation=Annotated[value_type, flag]
    )


def parsed(name: str, typed: Any) -> Any:
    """Read an option's value as it was typed. A label that holds a comma needs a flag for each."""
    if name in ("template", "checker", "embedder") and typed == "none":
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
        raise ValueError(f"{flag_of(name)} must be a JSON object, as in {example}.") from None


def kind_asked_for(sentences: bool, questions: Path | None) -> str | None:
    """Name the kind that these flags ask for. Otherwise each record's own fields say."""
    if questions:
        return "decisions"
    return "sentences" if sentences else None


def reader(results: Path, gold: Path | None, decimal: str | None) -> Callable[[], Iterable[Any]]:
    """Return what reads the results, as often as need be, with the gold joined to them."""
    from pyuqfast.records.results import read
    from pyuqfast.records.sheets.gold import joined

    if decimal and not gold:
        raise ValueError("--decimal has no effect without --gold: leave it out.")
    if gold and not (gold.is_file() or gold.is_dir()):
        raise ValueError(f"{gold} is not a file.")
    if gold and results.exists() and gold.samefile(results):
        raise ValueError("--gold names the results themselves, which would all be right.")

    # A pipe can be read only once, and reading takes longer than all else.
    is_small = not results.is_dir() and not (results.is_file() and results.stat().st_size > _HELD)
    held = list(read(results)) if is_small else None

    def stored() -> Iterable[Any]:
        return held or read(results)

    return joined(stored, gold, decimal) if gold else stored


def check_replaceable(path: Path, mark: str, kind: str, within: int = 1024) -> None:
    """A command may replace what it wrote before, and nothing else."""
    if path.is_file() and path.stat().st_size:
        with path.open("rb") as file:
            if mark.encode() not in file.read(within):
                raise ValueError(f"{path} exists and is not {kind}: choose another name.")


def printable(text: str) -> str:
    """Put a text on one line, with nothing in it that a terminal would act on."""
    return "".join(c if c.isprintable() else "\ufffd" for c in " ".join(text.split()))
