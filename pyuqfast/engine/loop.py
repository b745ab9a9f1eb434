"""The one loop that admits jobs to an executor's batch. It sleeps until something happens."""

import contextlib
import math
import queue
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, InvalidStateError
from typing import Any, Protocol, TypeVar

from pyuqfast.engine.requests import Job, UseMember

_T = TypeVar("_T")
Wake = Callable[..., None]

_MOST_JOBS = 1024  # results come in order, so a slow job must not let the rest pile up
_MOST_PARKED = 64  # jobs from an iterator that wait for work in another thread
_READ_AHEAD = 256


class RunningJob:
    """A job that is suspended at its `request` to the executor, or at a future that it `awaits`."""

    def __init__(self, job: Job[Any], wake: Wake = lambda *_: None) -> None:
        self.future: Future[Any] = Future()
        self.request: Any = None
        self.awaits: Future[Any] | None = None
        self._job = job
        self._wake = wake

    def resume(self, reply: object = None) -> None:
        """Run the job to its next request. A reply that is an exception is raised inside it."""
        job = self._job
        self.request = None
        self.awaits = None
        with contextlib.suppress(InvalidStateError):  # the future has just been cancelled
            try:
                request = job.throw(reply) if isinstance(reply, Exception) else job.send(reply)
            except StopIteration as stop:
                self.future.set_result(stop.value)
            except Exception as error:
                self.future.set_exception(error)
            else:
                if isinstance(request, Future):
                    self.awaits = request
                    request.add_done_callback(self._wake)
                else:
                    self.request = request

    def relay(self) -> Job[None]:
        """Carry this job on inside another, until it ends or turns to another ensemble member."""
        while (step := self.request or self.awaits) and not isinstance(step, UseMember):
            try:
                self.resume((yield step))
            except Exception as error:
                self.resume(error)


Take = Callable[[], RunningJob | None]


class Batch(Protocol):
    """The jobs that an executor is working on. A job leaves once it has no `request`."""

    def fill(self, take: Take) -> None:
        """Take jobs for as long as there is room."""

    def step(self) -> bool:
        """Return whether there was work to do. If not, the loop sleeps until it is woken."""

    def drop(self, job: RunningJob) -> None:
        """Forget a job that has been cancelled."""


class Executor(ABC):
    backend: str
    batch_tokens = 1 << 22  # the most that the jobs of a batch hold

    @abstractmethod
    def describe(
        self, stored: Sequence[Mapping[str, Any]] = (), *, is_relied_on: bool = False
    ) -> Mapping[str, Any]:
        """Identify the model as it is now, so that it can be compared with the `stored` settings.

        If a policy or a probe `is_relied_on`, a user's weights are checked even if they show no
        sign of a change.
        """

    @abstractmethod
    def open(self, wake: Wake, *, in_order: bool) -> contextlib.AbstractContextManager[Batch]:
        """Open a new batch. Unless it is `in_order`, a small job may pass a large one."""

    def check_alive(self) -> None:  # noqa: B027
        """Raise SamplerError if a server that it needs does not answer."""

    def release_memory(self) -> None:  # noqa: B027
        """Give back what no call is using."""

    def run(
        self, jobs: Iterable[Job[_T]], *, most_held: int = _MOST_JOBS, may_block: bool = False
    ) -> Iterator[_T]:
        """Yield the jobs' results in order. The loop runs in the caller's thread.

        No job is taken while `most_held` results wait for an earlier one. If `jobs` `may_block`, as
        standard input does, another thread reads them.
        """
        loop = Loop(_MOST_PARKED)
        results: deque[Future[_T]] = deque()
        source = _read_ahead(jobs, loop.wake) if may_block else _until_failure(jobs)
        has_more = True

        def submit_next() -> None:
            nonlocal has_more
            if has_more and len(results) < min(len(loop) + most_held, _MOST_JOBS):
                try:
                    job = next(source)
                except StopIteration:
                    has_more = False
                    loop.wake()
                    return
                if job:
                    results.append(loop.submit(job))

        with self.open(loop.wake, in_order=True) as batch, contextlib.closing(loop):
            while has_more or results:
                loop.turn(batch, submit_next)
                while results and results[0].done():
                    loop.wake()  # there may be room for another job now
                    yield results.popleft().result()


class Loop:
    """Any thread may `submit`. One thread calls `turn`."""

    def __init__(self, most_parked: float = math.inf) -> None:
        self._most_parked = most_parked
        self._woken = threading.Event()
        self._new: deque[RunningJob] = deque()
        self._resumed: deque[RunningJob] = deque()
        self._jobs: dict[RunningJob, None] = {}  # all that have not ended
        self.is_stopped = False

    def __len__(self) -> int:
        return len(self._jobs)

    def wake(self, *_: object) -> None:
        self._woken.set()

    def stop(self) -> None:
        """From now on, a turn admits no job and does not sleep."""
        self.is_stopped = True
        self.wake()

    def submit(self, job: Job[_T]) -> Future[_T]:
        """If the future is cancelled, the job leaves the batch before the next step."""
        running = RunningJob(job, self.wake)
        running.future.add_done_callback(self.wake)
        self._jobs[running] = None
        self._new.append(running)
        self.wake()
        return running.future

    def is_idle(self) -> bool:
        return all(job.future.done() for job in list(self._jobs))

    def turn(
        self, batch: Batch, submit_next: Callable[[], None], timeout: float | None = None
    ) -> bool:
        """Admit jobs and take one step, or else sleep. Return False if the sleep timed out."""
        self._woken.clear()
        parked = 0
        for job in list(self._jobs):
            if job.awaits and job.awaits.done() and not job.future.done():
                job.resume(job.awaits.exception() or job.awaits.result())
                if job.request:
                    self._resumed.append(job)
            if job.future.cancelled():
                self._cancel(job)
                batch.drop(job)
            if job.future.done():
                del self._jobs[job]
            parked += bool(job.awaits)

        def take() -> RunningJob | None:
            nonlocal parked
            while self._resumed:
                job = self._resumed.popleft()
                if job.request:
                    return job
            while parked < self._most_parked and not self.is_stopped:
                if not self._new:
                    submit_next()
                if not self._new:
                    break
                job = self._new.popleft()
                if not job.future.done():
                    job.resume()
                if job.request:
                    return job
                if job.future.done():
                    self._jobs.pop(job, None)
                parked += bool(job.awaits)
            return None

        batch.fill(take)
        return self.is_stopped or batch.step() or self._woken.wait(timeout)

    def close(self, error: Exception | None = None) -> None:
        """Give up the jobs that are left. With an `error`, their futures raise it."""
        for job in list(self._jobs):
            self._cancel(job)
            with contextlib.suppress(InvalidStateError):
                if error:
                    job.future.set_exception(error)
                else:
                    job.future.cancel()

    @staticmethod
    def _cancel(job: RunningJob) -> None:
        awaited = job.awaits
        job.request = None
        job.awaits = None
        if awaited:
            awaited.cancel()


def _until_failure(jobs: Iterable[Job[_T]]) -> Iterator[Job[_T] | None]:
    """A failure of the input becomes a last job, which raises it after the others' results."""

    def failing(error: Exception) -> Job[_T]:
        yield from ()
        raise error

    try:
        yield from jobs
    except Exception as error:
        yield failing(error)


def _read_ahead(jobs: Iterable[Job[_T]], wake: Wake) -> Iterator[Job[_T] | None]:
    """Read the jobs in another thread, and yield None while the next has not come."""
    ready: queue.Queue[Any] = queue.Queue(_READ_AHEAD)

    def read() -> None:
        for job in _until_failure(jobs):
            ready.put(job)
            wake()
        ready.put(StopIteration)
        wake()

    threading.Thread(target=read, daemon=True).start()
    while (job := None if ready.empty() else ready.get()) is not StopIteration:
        yield job
