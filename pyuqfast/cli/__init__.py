"""The command line. Each command imports what it needs as it runs, so ``--help`` is instant."""

import atexit
import gc
import os
import sys
import warnings

import typer

from pyuqfast.cli import ask, calibrate, evaluate, flags, info, probe, run, serve

_OBJECTS_BETWEEN_COLLECTIONS = 100_000

app = typer.Typer(
    help="Say how far to trust a language model's answer.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(ask.ask)
app.command()(run.run)
app.command("eval")(evaluate.evaluate)
app.command()(calibrate.calibrate)
app.command()(probe.probe)
app.command()(serve.serve)
app.command()(info.info)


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
    lines = map(flags.printable, str(message).split("\n  risk "))
    print(f"{kind}:", "\n  risk ".join(lines), file=sys.stderr)
