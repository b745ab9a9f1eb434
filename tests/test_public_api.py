"""`data/public_api.txt` lists what is public, so that a change to it is seen in review."""

import dataclasses
import importlib
import inspect
from importlib.resources import files
from pathlib import Path

import typer

import pyuqfast
from pyuqfast.cli import app
from pyuqfast.options import Sampling, SamplingKeywords, Scoring, ScoringKeywords

PINNED = Path(__file__).parent / "data" / "public_api.txt"


def parameters(name, function):
    """A line for each, with its place if it may be given by place, and its default."""
    yield name
    for place, p in enumerate(inspect.signature(function).parameters.values()):
        if p.name != "self" and not p.name.startswith("_"):
            kind = f" at {place}" if p.kind is p.POSITIONAL_OR_KEYWORD else ""
            yield f"{name}({p.name}{'' if p.default is p.empty else f'={p.default!r}'}){kind}"


def describe(name, thing):
    if inspect.ismodule(thing):
        for member in thing.__all__:
            yield from describe(f"{name}.{member}", getattr(thing, member))
    elif inspect.isclass(thing):
        fields = (
            [f.name for f in dataclasses.fields(thing)] if dataclasses.is_dataclass(thing) else []
        )
        fields = fields or getattr(thing, "_fields", ())
        yield from [name] if fields else parameters(name, thing)
        for member in {*fields, *vars(thing)}:
            if not member.startswith("_"):
                value = None if member in fields else getattr(thing, member)
                yield from describe(f"{name}.{member}", value)
    elif callable(thing):
        yield from parameters(name, thing)
    else:
        yield name


def surface():
    yield from describe("pyuqfast", pyuqfast)
    for name in "ray", "lm_eval":
        yield from describe(name, importlib.import_module(f"pyuqfast.integrations.{name}"))
    yield from (f"measure {name}" for name in pyuqfast.MEASURES)
    for name, command in typer.main.get_command(app).commands.items():
        for parameter in command.params:
            yield f"$ pyuqfast {name} {'|'.join(parameter.opts)} = {parameter.default}"


def test_the_public_names_and_signatures_are_pinned():
    assert sorted(surface()) == PINNED.read_text().splitlines()


def test_the_package_is_marked_as_typed():
    assert files("pyuqfast").joinpath("py.typed").is_file()


def test_type_checkers_are_told_of_every_option():
    assert SamplingKeywords.__annotations__.keys() == Sampling.model_fields.keys()
    assert ScoringKeywords.__annotations__.keys() == Scoring.model_fields.keys()
