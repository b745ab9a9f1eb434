"""The one thread that runs the model. A request joins the batch at the next step."""

import queue
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any

from pyuqfast.errors import InputError
from pyuqfast.executors.base import Executor, Pacing, RunningJob
from pyuqfast.requests import Job

_IDLE_SECONDS = 1.0  # then the batch's keys and values are freed


class Order:
    """A job, and its outcome to come. Set `dropped`, and it leaves before the next step."""

    def __init__(self, job: Job[Any], most_tokens: int) -> None:
        self.outcome: Future[Any] = Future()
        self.dropped = False
        self.job = self._run(job, most_tokens)

    def _run(self, job: Job[Any], most_tokens: int) -> Job[Job[Any]]:
        running = RunningJob(job)
        if running.request and (tokens := running.request.most_tokens) > most_tokens:
            limit = f"this server's limit is {most_tokens:,}: use fewer or shorter ones."
            running.resume(
                InputError(f"The paths could take {tokens:,} tokens, and {limit}", "paths")
            )
        if not self.dropped:
            yield from running.relay()
        try:
            self.outcome.set_result(running.result())
        except Exception as error:
            self.outcome.set_exception(error)
        return self.job


class Worker:
    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._orders: queue.SimpleQueue[Order | None] = queue.SimpleQueue()
        self._running: dict[Job[Any], Order] = {}
        self._stopped = False
        self._thread = threading.Thread(target=self._work, name="pyuqfast", daemon=True)
        self._thread.start()

    def submit(self, order: Order) -> None:
        self._orders.put(order)

    def stop(self) -> None:
        self._orders.put(None)
        self._thread.join()

    def _work(self) -> None:
        pacing = Pacing(
            ready=lambda: not self._orders.empty(),
            in_order=False,
            cancelled=lambda job: self._running[job].dropped,
        )
        while not self._stopped and (first := self._orders.get()):
            self._running = {first.job: first}
            try:
                for job in self._executor.run(self._jobs(first), pacing):
                    del self._running[job]
            except Exception as error:  # fails this batch, and the next one starts afresh
                for order in self._running.values():
                    if not order.outcome.done():
                        order.outcome.set_exception(error)

    def _jobs(self, order: Order | None) -> Iterator[Job[Job[Any]]]:
        while order:
            self._running[order.job] = order
            yield order.job
            try:
                order = self._orders.get(timeout=_IDLE_SECONDS)
            except queue.Empty:
                return
        self._stopped = True
