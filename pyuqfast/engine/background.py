"""Runs the loop in a thread of its own, for jobs that arrive over time."""

import atexit
import threading
from concurrent.futures import Future
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from pyuqfast.engine.loop import Executor, Loop
from pyuqfast.engine.requests import Job

_T = TypeVar("_T")

_WORKERS: WeakKeyDictionary[threading.Thread, Loop] = WeakKeyDictionary()
_STARTING = threading.Lock()
_EXITING = threading.Event()


@atexit.register
def _end_workers() -> None:
    """Stop the workers, since nobody is left to wait for their jobs.

    A thread that is inside torch when Python ends aborts the process, so each finishes its step.
    """
    with _STARTING:
        _EXITING.set()
    for thread, loop in list(_WORKERS.items()):
        loop.stop()
        thread.join()


class Background:
    """The thread and its batch end when no job is left, or `linger` seconds later.

    A model that may change between calls needs a `linger` of 0.
    """

    def __init__(self, executor: Executor, linger: float = 0) -> None:
        self._executor = executor
        self._linger = linger
        self._lock = threading.Lock()
        self._current: tuple[Loop, threading.Thread] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Background, (self._executor, self._linger)

    def submit(self, job: Job[_T]) -> Future[_T]:
        with self._lock:
            if self._current:
                loop, thread = self._current
                # After a fork, the thread is not alive.
                if thread.is_alive() and (self._linger or not loop.is_idle()):
                    return loop.submit(job)
            loop = Loop()
            future = loop.submit(job)
            thread = threading.Thread(target=self._work, args=[loop], name="pyuqfast", daemon=True)
            with _STARTING:
                if not _EXITING.is_set():
                    self._current = (loop, thread)
                    _WORKERS[thread] = loop
                    thread.start()
            return future

    def _work(self, loop: Loop) -> None:
        try:
            with self._executor.open(loop.wake, in_order=False) as batch:
                while not loop.is_stopped:
                    timeout = self._linger if loop.is_idle() else None
                    if not loop.turn(batch, lambda: None, timeout) and self._leave(loop):
                        return
        except Exception as error:  # it fails this batch, and the next job starts another
            self._leave(loop, even_with_jobs=True)
            loop.close(error)

    def _leave(self, loop: Loop, *, even_with_jobs: bool = False) -> bool:
        with self._lock:
            may_leave = even_with_jobs or loop.is_idle()
            if may_leave and self._current and self._current[0] is loop:
                self._current = None
            return may_leave
