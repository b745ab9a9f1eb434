"""Ties a model to its backend and its store."""

import os
import warnings
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch import nn

from pyuqfast import _checks
from pyuqfast.executors.base import Pacing
from pyuqfast.executors.local import probe
from pyuqfast.executors.local.attention.interface import UnsupportedModelError
from pyuqfast.executors.local.models.fingerprint import digest
from pyuqfast.executors.local.models.info import ModelInfo
from pyuqfast.executors.local.plain import PlainBackend
from pyuqfast.executors.local.runner import Findings, best_route
from pyuqfast.executors.local.scheduler import Scheduler
from pyuqfast.executors.local.shared import SharedBackend
from pyuqfast.executors.local.store import Store
from pyuqfast.executors.remote import OpenAISampler
from pyuqfast.requests import Job

_T = TypeVar("_T")

_CPU_BATCH_BYTES = 4 << 30
_GPU_BATCH_SHARE = 0.7  # of the free memory. The rest is for hidden rows, activations and logits.
_MOST_BATCH_TOKENS = 1 << 18


class LocalExecutor:
    """The options are those of `Engine` and `Scorer`."""

    def __init__(
        self,
        model: nn.Module,
        backend: str = "auto",
        max_batch_tokens: int | None = None,
        prefix_cache_tokens: int = 2048,
        sampler: OpenAISampler | None = None,
    ) -> None:
        _checks.one_of("backend", backend, ("auto", "shared", "plain"))
        if max_batch_tokens is not None:
            _checks.whole_number("max_batch_tokens", max_batch_tokens, 1)
        self.max_batch_tokens, self.sampler = max_batch_tokens, sampler
        self.cache_tokens = _checks.whole_number("prefix_cache_tokens", prefix_cache_tokens, 0)
        self.model = ModelInfo(model)
        self.route: str | None = None  # tests and the ablation name one; see `best_route`
        self._stores: dict[int, Store] = {}
        self._findings, self._why_plain = None, "it was asked for"
        try:
            self._findings = None if backend == "plain" else probe.examine(self.model)
        except UnsupportedModelError as reason:
            self._why_plain = str(reason)
            message = f"{self.model.name} cannot use the shared backend, because {reason}"
            if backend == "shared":
                raise ValueError(f"{message}.") from reason
            warnings.warn(f"{message}: using the slower plain backend.", stacklevel=3)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_stores": {}}

    @property
    def backend(self) -> str:
        return "shared" if self._findings else "plain"

    @property
    def store(self) -> Store:
        """One for each process, since a fork may catch another thread in mid-step."""
        capacity = self.cache_tokens if self._findings else 0
        return self._stores.setdefault(os.getpid(), Store(capacity))

    @property
    def batch_tokens(self) -> int:
        if self.max_batch_tokens or not self._findings:
            return self.max_batch_tokens or _MOST_BATCH_TOKENS
        budget, model = _CPU_BATCH_BYTES, self.model
        if model.device.type == "cuda":
            own = sum(layer.nbytes for layer in self.store.pool.layers.values())
            budget = int(_GPU_BATCH_SHARE * (_free_bytes(model.device) + own))
        return min(budget // (self._findings.slot_size * model.dtype.itemsize), _MOST_BATCH_TOKENS)

    def describe(self) -> dict[str, Any]:
        dtype = str(self.model.dtype).removeprefix("torch.")
        return {"model": self.model.origin, "dtype": dtype, "weights": digest(self.model.module)}

    def explain(self) -> dict[str, str]:
        """Which backend and which kernels the model gets, and why."""
        if not self._findings:
            return {"backend": f"plain, because {self._why_plain}"}
        runner = self._shared_backend(Store(0), self._findings).runner
        own_head = "the model's own, because it is hooked or is not a scaled, capped linear layer"
        backend = "shared, because a trial run matched plain forward passes"
        return {"backend": backend, "head": str(runner.head or own_head), **runner.parts}

    def _shared_backend(self, store: Store, findings: Findings) -> SharedBackend:
        return SharedBackend(self.model, store, findings, self.route or best_route(self.model))

    def run(self, jobs: Iterable[Job[_T]], pacing: Pacing | None = None) -> Iterator[_T]:
        store, model = self.store, self.model
        found = self._findings
        backend = self._shared_backend(store, found) if found else PlainBackend(model, store.tree)
        limits = self.batch_tokens, self.sampler, pacing or Pacing()
        try:
            yield from Scheduler(model, backend, store, *limits).run(jobs)
        except KeyboardInterrupt:  # it may have struck in the middle of a change to the tree
            self._stores.clear()
            raise


def _free_bytes(device: torch.device) -> int:
    """What the driver has left, and what torch's allocator holds and does not use."""
    unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + unused
