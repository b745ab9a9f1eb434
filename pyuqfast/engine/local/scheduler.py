"""The local executor's batch: which jobs are in it, and their shared forward passes."""

import functools
import warnings
from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch

from pyuqfast.engine import requests
from pyuqfast.engine.local import drafts, tasks
from pyuqfast.engine.local.backend import Backend
from pyuqfast.engine.local.lookahead import Lookahead
from pyuqfast.engine.local.readout import LOGPROB, Readout, Values
from pyuqfast.engine.local.sample_task import SampleTask
from pyuqfast.engine.local.shared import SharedBackend
from pyuqfast.engine.local.store import Lease, Store
from pyuqfast.engine.loop import RunningJob, Take
from pyuqfast.engine.models.info import ModelInfo
from pyuqfast.errors import CapacityError, InputError, ModelError

_FIRST_TYPICAL_PATH = 64  # This many tokens are assumed until some paths have finished.
_LEAST_PASS_TOKENS = 8


class _Entry:
    """A job and its place in the batch."""

    work: requests.Work
    task: tasks.Task
    lease: Lease
    prompt: int  # the last node of the prefix that it joined with
    later_prompts: set[int]  # those of its later requests
    readings: tasks.Readings | None
    suspect = False  # it has read NaN, perhaps through no fault of its own

    def __init__(self, job: RunningJob) -> None:
        self.job = job


class _Load:
    """What the jobs of a batch need. Admitting one adds to the sums, and counts no other again."""

    def __init__(self, entries: list[_Entry], typical_path: float) -> None:
        self._typical_path = typical_path
        self._jobs_by_paths = Counter[int]()
        self.likely_tokens = 0.0
        self.most_growth = 0.0
        for entry in entries:
            self.add(entry)

    def add(self, entry: _Entry) -> None:
        self._jobs_by_paths[entry.task.paths] += 1
        self.likely_tokens += self.likely_tokens_of(entry)
        self.most_growth += entry.task.growth(np.inf)

    def likely_tokens_of(self, entry: _Entry) -> float:
        return entry.lease.size + entry.task.growth(self._typical_path)

    def paths(self, up_to: float = np.inf) -> int:
        """Count the paths of the jobs that have no more than so many."""
        return sum(paths * jobs for paths, jobs in self._jobs_by_paths.items() if paths <= up_to)


def _or_fault(function: Callable[[Any], object], argument: Any) -> Any:
    """A grammar may prove too complex, even in the middle of a path. That fails its job alone."""
    try:
        return function(argument)
    except InputError as error:
        return error


class Scheduler:
    """A job joins if the batch should have room for it, and a job alone is never refused.

    If paths then grow past `max_tokens`, the newest job is preempted: it gives up its nodes, keeps
    what it has drawn, and joins again later.
    """

    def __init__(
        self,
        model: ModelInfo,
        backend: Backend,
        store: Store,
        max_tokens: int,
        draft_rows: int,
        *,
        in_order: bool,
    ) -> None:
        self._model = model
        self._backend = backend
        self._store = store
        self._in_order = in_order
        self._draft_rows = draft_rows
        self._row_cost = model.row_cost
        self._max_tokens = max_tokens
        self._full_size = (max_tokens, backend.pass_tokens)  # `_shrink` lowers both.
        self._width = model.hardware.paths_per_step
        self._width = min(self._width, backend.most_paths or self._width)
        self._typical_path: float = _FIRST_TYPICAL_PATH
        self._waiting: list[_Entry] = []
        self._active: list[_Entry] = []
        self._last_prompt: list[Lease] = []  # outlives its job, so the next finds their preamble
        self._root = store.tree.new_root()
        self._uses_cache = False
        self._take: Take = lambda: None  # of this turn of the loop
        self._lookahead: Lookahead | None = None
        if isinstance(backend, SharedBackend) and backend.runs_ahead:
            self._lookahead = Lookahead(backend, store)

    def close(self) -> None:
        self._store.end_call([entry.lease for entry in self._active] + self._last_prompt)

    # Who is in the batch

    def drop(self, job: RunningJob) -> None:
        for entry in [entry for entry in self._active + self._waiting if entry.job is job]:
            with self._store.locked():
                self._leave(entry)

    def fill(self, take: Take) -> None:
        """Admit jobs: first those that wait, and then new ones."""
        self._take = take
        load = functools.cache(lambda: _Load(self._active, self._typical_path))
        passed = new_tokens = 0
        while new_tokens < self._width * tasks.TOKENS_PER_PATH:
            if self._in_order and (load().paths() if new_tokens else self._paths()) >= self._width:
                break
            if passed == len(self._waiting) and not self._take_a_job():
                break
            entry = self._waiting[passed]
            # Much larger jobs do not count against this one, or one of them would shut it out.
            if load().paths(up_to=2 * entry.task.paths) >= self._width:
                passed += 1
                continue
            with self._store.locked():
                if not self._admit(entry, load()):
                    break
            is_given = isinstance(entry.work, requests.TokenStatsRequest)  # and forwarded at once
            new_tokens += entry.lease.size + (entry.work.most_tokens if is_given else 0)

    def _take_a_job(self) -> bool:
        """Run a new job up to its first request, and let it wait."""
        if (job := self._take()) is None:
            return False
        self._waiting.append(_Entry(job))
        self._new_task(self._waiting[-1])
        return True

    def _prepare_next_batch(self) -> None:
        """Render and tokenise the next jobs' prompts, while the device runs this step."""
        paths = sum(entry.task.paths for entry in self._waiting)
        most = min(self._width, max(self._paths(), 1))
        while paths < most and self._take_a_job():
            paths += self._waiting[-1].task.paths

    def _paths(self) -> int:
        return sum(entry.task.paths for entry in self._active)

    def _admit(self, entry: _Entry, load: _Load) -> bool:
        """Move a waiting job into the batch, and return whether there was room for it."""
        store = self._store
        prefix = entry.work.prefix
        if store.capacity and not self._uses_cache:
            state = self._model.watch.for_the_prefix_cache(store.has_seen(prefix))
            if state is not None:
                self._root = store.root_for(state)
                self._uses_cache = True
        entry.lease = store.lease(store.tree.new_root() if entry.suspect else self._root)
        entry.readings = {} if self._backend.incremental else None
        entry.prompt = entry.lease.enter(prefix)
        entry.later_prompts = set()
        expected = load.likely_tokens + load.likely_tokens_of(entry)
        if self._active and expected + entry.task.known_tokens() > self._max_tokens:
            store.release(entry.lease)
            return False
        entry.task.begin(entry.lease, entry.prompt, entry.readings)
        self._waiting.remove(entry)
        self._active.append(entry)
        load.add(entry)
        at_most = len(store.tree) - len(store.cached) + load.most_growth
        cache = store.capacity if self._uses_cache else len(store.cached)
        store.pool.expected_slots = int(min(at_most, self._max_tokens)) + cache + self._draft_rows
        store.pool.budget = self._max_tokens + cache + self._draft_rows
        if history := store.pool.history:
            history.expect(len(self._active) + load.paths(), store.pool.expected_slots)
        return True

    def _preempt(self, entries: list[_Entry]) -> None:
        for entry in entries:
            self._store.release(entry.lease)
            self._active.remove(entry)
        self._waiting[:0] = entries

    def _drop_shared_nodes(self) -> None:
        self._store.forget()
        self._root = self._store.tree.new_root()
        self._uses_cache = False
        while self._last_prompt:
            self._store.release(self._last_prompt.pop())

    # A step

    def step(self) -> bool:
        if has_work := bool(self._active):
            with self._store.locked():
                self._step()
        return has_work

    def _step(self) -> None:
        while len(self._active) > 1 and sum(e.lease.size for e in self._active) > self._max_tokens:
            self._preempt(self._active[-1:])
        batch = [entry for entry in self._active if entry.suspect][:1] or list(self._active)
        with self._lookahead.step() if self._lookahead else nullcontext():
            readout, spans = self._gather_reads(batch)
            if (values := self._read(readout)) is not None:
                self._advance(spans, values)
        if values is None:  # the traceback held the pass's tensors, so shrink after it has gone
            self._shrink()

    def _gather_reads(self, batch: list[_Entry]) -> tuple[Readout, dict[_Entry, slice]]:
        readout = Readout()
        spans = {}
        paths = sum(entry.task.paths for entry in batch)
        # A job's share follows from the numbers of paths alone, and never from another job's text.
        # A suspect drafts nothing, in case its NaN came from a draft.
        spare = 0 if batch and batch[0].suspect else max(self._draft_rows - paths, 0)
        least_draft = drafts.least_probability(self._row_cost, paths)
        room = tasks.Room(self._width, spare / max(paths, 1), least_draft)
        for entry in batch:
            start = len(readout)
            entry.task.request(readout, room)
            if not (self._lookahead and self._lookahead.puts_off(readout, start)):
                spans[entry] = slice(start, len(readout))
        return readout, spans

    def _read(self, readout: Readout) -> Values | None:
        """Run the step's passes and return its values, or None if memory ran out."""
        self._model.watch.check_files()
        try:
            with self._model.inference():
                results = readout.launch(self._backend)
                if self._lookahead:
                    self._lookahead.start_next_pass(readout, results)
            if self._lookahead:
                self._prepare_next_batch()
            values = results.wait()
            if self._lookahead:
                self._lookahead.learn_draws(values)
            self._model.watch.check_files()  # in case it was written during the pass
            return values
        except (MemoryError, RuntimeError) as error:
            # torch's CPU allocator raises a plain RuntimeError.
            known = isinstance(error, (MemoryError, torch.OutOfMemoryError))
            if not (known or "allocate memory" in str(error)):
                raise
        return None

    def _advance(self, spans: dict[_Entry, slice], values: Values) -> None:
        undefined = np.isnan(values[:, LOGPROB])
        any_undefined = undefined.any()
        suspects = []
        for entry, span in spans.items():
            if any_undefined and undefined[span].any():
                suspects.append(entry)
            else:
                entry.suspect = False
                self._reply(entry, _or_fault(entry.task.advance, values[span]))
        if suspects:
            self._isolate(suspects)

    def _isolate(self, entries: list[_Entry]) -> None:
        """One job's NaN reaches the others in its pass, since a masked value is multiplied by 0.

        So a job that reads NaN takes that step again, alone and on nodes of its own.
        """
        self._drop_shared_nodes()
        if entries[0].suspect:
            cause = "The model gave NaN or infinite logits: check its weights, or try float32."
            self._reply(entries[0], ModelError(cause))
        else:
            for entry in entries:
                entry.suspect = True
            self._preempt(entries)

    def _shrink(self) -> None:
        """Memory ran out: start the batch again with half the room."""
        used = sum(e.lease.size + e.task.growth(self._typical_path) for e in self._active)
        self._max_tokens = int(min(self._max_tokens, used)) // 2
        batch = list(self._active)
        hopeless = len(batch) == 1 and self._backend.pass_tokens <= _LEAST_PASS_TOKENS
        self._backend.pass_tokens = max(self._backend.pass_tokens // 2, _LEAST_PASS_TOKENS)
        self._preempt(batch)
        self._drop_shared_nodes()
        self._store.compact()
        if hopeless:  # it alone is to blame, so the rest go on at full size
            self._max_tokens, self._backend.pass_tokens = self._full_size
            cause = "This prompt does not fit in memory even alone: use fewer or shorter paths."
            self._reply(batch[0], CapacityError(cause))
        else:
            advice = "so the batch is made smaller. Set max_batch_tokens to avoid this."
            warnings.warn(f"Memory ran out, {advice}", RuntimeWarning, stacklevel=1)

    # Between a job and its tasks

    def _reply(self, entry: _Entry, reply: Any) -> None:
        """Hand the job a task's reply or an error, if any, and take up its next request."""
        job = entry.job
        task = entry.task
        if isinstance(task, SampleTask):
            while isinstance(reply, requests.Pause) and job.request:
                job.resume(reply)
                reply = _or_fault(task.resume, job.request) if job.request else reply
            if isinstance(reply, list):
                self._note_lengths(entry.work, reply)
        if reply is None:
            return
        if job.request:
            job.resume(reply)
        if not job.request:
            self._leave(entry)
            return
        self._new_task(entry)
        if entry in self._active:
            prefix = entry.lease.enter(entry.work.prefix)
            entry.later_prompts.add(prefix)
            entry.task.begin(entry.lease, prefix, entry.readings)

    def _note_lengths(self, work: Any, paths: list[list[int]]) -> None:
        if not work.starts[0].stem:  # whole paths, and not endings that were forced
            self._typical_path += (sum(map(len, paths)) / len(paths) - self._typical_path) / 4

    def _new_task(self, entry: _Entry) -> None:
        match work := entry.job.request:
            case requests.SampleRequest():
                task = _or_fault(SampleTask, work)
                entry.task = tasks.FailedTask(task) if isinstance(task, Exception) else task
            case requests.ScoreRequest():
                entry.task = tasks.ScoreTask(work)
            case requests.TokenStatsRequest():
                entry.task = tasks.TokenStatsTask(work)
            case requests.HiddenMeansRequest():
                entry.task = tasks.HiddenMeansTask(work, self._store.pool)
        entry.work = work

    def _leave(self, entry: _Entry) -> None:
        if entry in self._waiting:
            self._waiting.remove(entry)
            return
        cached = self._store.remember(entry.lease, entry.prompt)
        # A later prompt may be worth keeping too, as the reader's worked examples are.
        for prompt in sorted(entry.later_prompts.difference(cached)):
            self._store.remember(entry.lease, prompt)
        self._last_prompt.append(self._store.lease(entry.lease.root))
        self._last_prompt[-1].extend(entry.prompt, ())
        for lease in [entry.lease, *self._last_prompt[:-1]]:
            self._store.release(lease)
        del self._last_prompt[:-1]
        self._active.remove(entry)
