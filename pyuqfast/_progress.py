"""The progress bar of long work."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from rich.progress import Progress


_T = TypeVar("_T")


def progress_bar() -> "Progress":
    """On standard error, since results may go to standard output."""
    # Importing rich draws from Python's global random generator, so it waits until it is needed.
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    return Progress(*columns, console=Console(stderr=True), redirect_stdout=False)


def tracked(results: Iterator[_T], total: int | None) -> Iterator[_T]:
    with progress_bar() as progress:
        bar = progress.add_task("Scoring", total=total)
        for result in results:
            progress.advance(bar)
            yield result
