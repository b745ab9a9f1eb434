"""Several models' executors as one."""

import itertools
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

from pyuqfast.engine.loop import Batch, Executor, RunningJob, Take, Wake

_JOBS_AT_ONCE = 64


def side_by_side(each: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """The members' settings as lists. A setting that no member uses is None."""
    lists = {name: [one.get(name) for one in each] for some in each for name in some}
    return {name: values if any(values) else None for name, values in lists.items()}


class EnsembleExecutor(Executor):
    backend = "ensemble"

    def __init__(self, members: Sequence[Executor]) -> None:
        self._members = members

    def describe(
        self, stored: Sequence[Mapping[str, Any]] = (), *, is_relied_on: bool = False
    ) -> Mapping[str, Any]:
        return side_by_side([one.describe(is_relied_on=is_relied_on) for one in self._members])

    def open(self, wake: Wake, *, in_order: bool) -> nullcontext[Batch]:
        return nullcontext(_Turns(self._members))


class _Turns:
    """The members take turns at the jobs, so that only one holds its keys and values."""

    def __init__(self, members: Sequence[Executor]) -> None:
        self._members = members
        self._jobs: list[RunningJob] = []

    def fill(self, take: Take) -> None:
        self._jobs = [job for job in self._jobs if job.request]
        self._jobs = self._jobs or list(itertools.islice(iter(take, None), _JOBS_AT_ONCE))

    def step(self) -> bool:
        if not self._jobs:
            return False
        turn = self._jobs[0].request
        due = [job for job in self._jobs if job.request == turn]
        for job in due:
            job.resume()
        list(self._members[turn.number].run(job.relay() for job in due))
        return True

    def drop(self, job: RunningJob) -> None:
        """It has no request any more, so `fill` leaves it out."""
