"""Ways for a job to wait: for several jobs that share their passes, or for another thread."""

import itertools
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any, TypeVar

from pyuqfast.engine.requests import HiddenMeansRequest, Job, ScoreRequest, TokenStatsRequest

_T = TypeVar("_T")


def in_a_thread(work: Callable[[], _T]) -> Job[_T]:
    """For slow work that needs no executor, so that it stalls no other job."""
    future = (threads := ThreadPoolExecutor(1)).submit(work)
    threads.shutdown(wait=False)
    return (yield future)


def let_others_run() -> Job[None]:
    """Give up the loop for one turn, so that long work holds up no job and can be cancelled."""
    done: Future[None] = Future()
    done.set_result(None)
    yield done


def together(jobs: Sequence[Job[_T]]) -> Job[list[_T]]:
    """Requests of one kind must have one prefix. They are joined, and each job gets its share."""
    if len(jobs) == 1:
        return [(yield from jobs[0])]
    results: list[Any] = [None] * len(jobs)
    replies, requests = dict.fromkeys(range(len(jobs))), dict[int, Any]()
    while replies:
        for i, reply in replies.items():
            try:
                requests[i] = jobs[i].send(reply)
            except StopIteration as stop:
                results[i] = stop.value
        replies = yield from _answer_some(requests)
    return results


def _answer_some(requests: dict[int, Any]) -> Job[dict[int, Any]]:
    """Removes the requests that it answers."""
    for kind in TokenStatsRequest, ScoreRequest, HiddenMeansRequest:
        if some := {i: requests.pop(i) for i in list(requests) if type(requests[i]) is kind}:
            first = next(iter(some.values()))
            lists = vars(first).keys() - {"prefix", "top"}
            joined = {n: [x for one in some.values() for x in getattr(one, n)] for n in lists}
            rows = iter((yield replace(first, **joined)))
            return {i: list(itertools.islice(rows, one.paths)) for i, one in some.items()}
    for i in list(requests):
        return {i: (yield requests.pop(i))}
    return {}
