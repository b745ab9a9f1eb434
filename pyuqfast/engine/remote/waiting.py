"""Work on a server is a generator that yields the replies it waits for."""

from collections.abc import Coroutine, Generator, Iterable, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

from pyuqfast.engine.remote.connection import submit

_T = TypeVar("_T")

Waiting = Generator[Sequence[Future[Any]], None, _T]  # it goes on once any of them is done


def gathered(work: Iterable[Coroutine[Any, Any, _T]]) -> Waiting[list[_T]]:
    """Send all at once. If one fails, or the caller gives up, the rest are dropped."""
    replies = list(map(submit, work))
    try:
        for reply in replies:
            while not reply.done():
                yield [reply]
            reply.result()
        return [reply.result() for reply in replies]
    finally:
        for reply in replies:
            reply.cancel()
