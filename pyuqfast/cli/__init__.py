"""The command line. Each command imports what it needs as it runs, so ``--help`` is instant."""

import atexit
import gc
import os
import sys
import warnings
from typing import Annotated

import typer

from pyuqfast import __version__
from pyuqfast.cli import ask, calibrate, evaluate, export, flags, info, probe, run, serve
from pyuqfast.cli.short_help import ShortHelp

_OBJECTS_BETWEEN_COLLECTIONS = 100_000

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)


def _show_the_version(is_asked_for: bool) -> None:
    if is_asked_for:
        print(f"pyuqfast {__version__}")
        raise typer.Exit


@app.callback()
def _before_a_command(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_the_version, help="Show the version.")
    ] = False,
) -> None:
    """Say how far to trust a language model's answer."""


app.command(cls=ShortHelp)(ask.ask)
app.command(cls=ShortHelp)(run.run)
app.command()(export.export)
app.command("eval")(evaluate.evaluate)
app.command()(calibrate.calibrate)
app.command(cls=ShortHelp)(probe.probe)
app.command(cls=ShortHelp)(serve.serve)
app.command(cls=ShortHelp)(info.info)


def main() -> None:
    warnings.showwarning = lambda message, *_, **__: _say("warning", message)
    # Imports and a vocabulary make millions of objects, and few cycles.
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    try:
        app(prog_name="pyuqfast")
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except (MemoryError, ModuleNotFoundError, OSError, TypeError, ValueError) as error:
        named = isinstance(error, OSError) and error.filename
        message = f"{error.filename}: {error.strerror}." if named else error  # type: ignore[union-attr]
        _say("error", message)
        sys.exit(2)
    finally:
        # As it exits, Python would search all of torch's and transformers' objects for cycles.
        atexit.register(gc.freeze)


def _say(kind: str, message: object) -> None:
    """Print a message. Only the indented lines of a list keep their line breaks."""
    lines = map(flags.printable, str(message).split("\n  - "))
    print(f"{kind}:", "\n  - ".join(lines), file=sys.stderr)
