"""What the scheduler asks of a task, and the task that only waits."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Sequence
from concurrent import futures
from typing import Any, TypeVar

from pyuqfast.engine.readout import Readout
from pyuqfast.engine.tree import Lease
from pyuqfast.sampling import Sampling

UNDEFINED = "The model gave NaN or infinite logits: check its weights, or try float32."


class Task(ABC):
    prefix: Sequence[int]
    failure: Exception | None = None  # once set, from any thread, it ends the task

    def _done(self) -> "Job[None]":
        yield self
        if self.failure:
            raise self.failure

    @property
    @abstractmethod
    def paths(self) -> int:
        """The paths that are still in the batch."""

    @property
    @abstractmethod
    def tokens(self) -> int:
        """The most tokens that the task adds after its prefix."""

    @abstractmethod
    def begin(self, lease: Lease, prefix: int, *, length_dependent: bool) -> None:
        """Enter the tree, below the last node of the prefix; again, if memory ran out."""

    @abstractmethod
    def request(self, readout: Readout) -> None:
        """Say what to read in the next step. If that step fails, this is called again."""

    @abstractmethod
    def advance(self) -> bool:
        """Take in what was read. Return whether the task is done."""


_T = TypeVar("_T")
Job = Generator[Task, None, _T]


def caught(job: Job[_T]) -> Job[_T | Exception]:
    """A fault of this one item becomes its result, so that the rest of the batch goes on."""
    try:
        return (yield from job)
    except (MemoryError, TypeError, ValueError) as error:
        return error


class Wait(Task):
    """Holds a job's place in the batch while another thread gets its paths."""

    def __init__(
        self, prefix: Sequence[int], work: futures.Future[Any], sampling: Sampling
    ) -> None:
        self.prefix, self._work, self._sampling = prefix, work, sampling

    def run(self) -> Job[Any]:
        yield from self._done()
        return self._work.result()

    @staticmethod
    def briefly(tasks: Iterable["Wait"]) -> None:
        futures.wait([task._work for task in tasks], 0.02, futures.FIRST_COMPLETED)

    @property
    def paths(self) -> int:
        return self._sampling.n_paths

    @property
    def tokens(self) -> int:
        return self._sampling.n_paths * self._sampling.max_new_tokens

    def begin(self, lease: Lease, prefix: int, *, length_dependent: bool) -> None:
        """It adds nothing to the tree."""

    def request(self, readout: Readout) -> None:
        """It reads nothing."""

    def advance(self) -> bool:
        return self._work.done()
