"""Ways for a job to wait: for several jobs that share their passes, or for another thread."""

import itertools
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any, TypeVar

from pyuqfast.engine.requests import HiddenMeansRequest, Job, ScoreRequest, TokenStatsRequest

_T = TypeVar("_T")


def in_a_thread(work: Callable[[], _T]) -> Job[_T]:
    """Do slow work that needs no executor in another thread, so that it stalls no other job."""
    threads = ThreadPoolExecutor(1)
    future = threads.submit(work)
    threads.shutdown(wait=False)
    return (yield future)


def let_others_run() -> Job[None]:
    """Give up the loop for one turn, so that long work holds up no job and can be cancelled."""
    done: Future[None] = Future()
    done.set_result(None)
    yield done


def together(jobs: Sequence[Job[_T]]) -> Job[list[_T]]:
    """Run jobs on one prefix side by side. Their requests are joined, and each gets its share."""
    if len(jobs) == 1:
        return [(yield from jobs[0])]
    results: list[Any] = [None] * len(jobs)
    replies: dict[int, Any] = dict.fromkeys(range(len(jobs)))
    requests: dict[int, Any] = {}
    while replies:
        for i, reply in replies.items():
            try:
                requests[i] = jobs[i].send(reply)
            except StopIteration as stop:
                results[i] = stop.value
        replies = yield from _answer_some(requests)
    return results


def _answer_some(requests: dict[int, Any]) -> Job[dict[int, Any]]:
    """Answer all the requests of one type, and remove those."""
    for request_type in TokenStatsRequest, ScoreRequest, HiddenMeansRequest:
        due = [i for i, request in requests.items() if type(request) is request_type]
        if due:
            alike = {i: requests.pop(i) for i in due}
            rows = iter((yield _joined(list(alike.values()))))
            return {i: list(itertools.islice(rows, one.paths)) for i, one in alike.items()}
    if requests:
        i = next(iter(requests))
        return {i: (yield requests.pop(i))}
    return {}


def _joined(requests: list[Any]) -> Any:
    lists = vars(requests[0]).keys() - {"prefix", "top"}
    joined = {name: [item for one in requests for item in getattr(one, name)] for name in lists}
    return replace(requests[0], **joined)
