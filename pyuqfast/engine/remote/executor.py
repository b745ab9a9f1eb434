"""The executor for a model on a vLLM, SGLang or llama.cpp server."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any
from weakref import WeakSet

from pyuqfast.engine import requests
from pyuqfast.engine.loop import Batch, Executor, RunningJob, Take, Wake
from pyuqfast.engine.remote import sampling, scoring
from pyuqfast.engine.remote.connection import submit
from pyuqfast.engine.remote.dialects import Dialect
from pyuqfast.engine.remote.discovery import Served
from pyuqfast.engine.remote.eyes import attached_to
from pyuqfast.engine.remote.knowledge import Node
from pyuqfast.engine.remote.upstream import Upstream
from pyuqfast.engine.remote.waiting import Waiting

API_KEY_VARIABLE = "PYUQFAST_SERVER_API_KEY"


class ServerExecutor(Executor):
    """Jobs run in the loop's thread, and only their HTTP requests in another."""

    backend = "server"

    def __init__(self, served: Served) -> None:
        self.served = served
        self._dialect = served.dialect
        dialect = served.dialect
        self.upstream = Upstream(dialect.connection, f"{dialect.root}/v1", dialect.model)

    def describe(
        self, stored: Sequence[Mapping[str, Any]] = (), *, is_relied_on: bool = False
    ) -> Mapping[str, Any]:
        weights = f"{self.served.origin} on {self._dialect.name}"
        return {"model": self._dialect.model, "source": "server", "dtype": None, "weights": weights}

    def check_alive(self) -> None:
        submit(self._dialect.connection.check_alive(f"{self._dialect.root}/health")).result()

    @contextmanager
    def open(self, wake: Wake, *, in_order: bool) -> Iterator[Batch]:
        batch = _InFlight(self._dialect, wake)
        try:
            yield batch
        finally:
            for job in list(batch.work):
                batch.drop(job)


class _InFlight:
    def __init__(self, dialect: Dialect, wake: Wake) -> None:
        self._dialect = dialect
        self._wake = wake
        self.work: dict[RunningJob, tuple[Waiting[None], Sequence[Future[Any]]]] = {}
        self._watched = WeakSet[Future[Any]]()

    def fill(self, take: Take) -> None:
        room = self._dialect.connection.concurrency - sum(job.request.paths for job in self.work)
        while room > 0 and (job := take()):
            room -= job.request.paths
            self._advance(job, self._carry_out(job))

    def step(self) -> bool:
        due = [job for job, (_, replies) in self.work.items() if any(map(Future.done, replies))]
        for job in due:
            self._advance(job, self.work.pop(job)[0])
        return bool(due)

    def drop(self, job: RunningJob) -> None:
        if job in self.work:
            self.work.pop(job)[0].close()

    def _advance(self, job: RunningJob, work: Waiting[None]) -> None:
        if replies := next(work, ()):
            self.work[job] = work, replies
        for reply in replies:
            if reply not in self._watched:
                self._watched.add(reply)
                reply.add_done_callback(self._wake)

    def _carry_out(self, job: RunningJob) -> Waiting[None]:
        def show(pause: requests.Pause) -> requests.Resume:
            job.resume(pause)
            orders = job.request
            job.request = job.request and request
            return orders or job.future.result()

        roots = defaultdict[int, Node](Node)  # What is known holds only for the same images.
        while request := job.request:
            images = attached_to(request.prefix)
            known = self._dialect, roots[hash(tuple(images.urls)) if images else 0]
            reply: object
            try:
                if isinstance(request, requests.SampleRequest):
                    reply = yield from sampling.sample(*known, request, show)
                elif isinstance(request, requests.ScoreRequest):
                    reply = yield from scoring.score(*known, request)
                else:
                    reply = yield from scoring.token_stats(*known, request)
            except Exception as error:
                reply = error
            if job.request:
                job.resume(reply)
