"""Ties a model to its backend and its store."""

import copy
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from pyuqfast.config import Batching
from pyuqfast.errors import UnsupportedModelError
from pyuqfast.migration import FORMER_WEIGHTS
from pyuqfast.models import bnb, identity
from pyuqfast.models.fingerprint import Fingerprint
from pyuqfast.models.info import ModelInfo
from pyuqfast.models.taps import Taps, layers_of
from pyuqfast.runtime.local import trial
from pyuqfast.runtime.local.cached.backend import Abilities, CachedBackend
from pyuqfast.runtime.local.plain import PlainBackend
from pyuqfast.runtime.local.runner import Findings, Runner, best_route
from pyuqfast.runtime.local.scheduler import Scheduler
from pyuqfast.runtime.local.shared import SharedBackend
from pyuqfast.runtime.local.store import Store
from pyuqfast.runtime.loop import Batch, Executor, Wake

_CPU_BATCH_BYTES = 4 << 30
_GPU_BATCH_SHARE = 0.7  # of the free memory. The rest is for hidden rows, activations and logits.
_MOST_TOKENS = 1 << 18  # in a batch, unless a GPU's memory sets the limit
_MOST_GPU_TOKENS = 1 << 24  # plans count nodes in 32 bits


class LocalExecutor(Executor):
    def __init__(self, model: nn.Module, batching: Batching | None = None) -> None:
        self.batching = batching = batching or Batching()
        self.model = ModelInfo(model)
        self.route: str | None = None  # tests and the ablation name one; see `best_route`
        self._stores: dict[int, Store] = {}
        self._runner: Runner | None = None
        self._digests: dict[str, str] = {}
        self._digested: list[object] = []  # the state of the model that they are of
        self._taps: Taps | None = None
        self._findings: Findings | None = None
        self._abilities: Abilities | None = None
        self._unfit: dict[str, str] = {}  # the faster backends, and why it cannot use each
        if any(hasattr(module, bnb.REPACKS) for module in self.model.module.modules()):
            self.describe()  # before a pass rounds its scales
        self._choose(batching.backend)
        if self._findings:
            self._current_runner(self._findings)

    def _choose(self, backend: str) -> None:
        name = self.model.name
        for kind in ("shared", "cached") if backend == "auto" else [backend]:
            if kind != "shared" and self.model.device.type != "meta":  # shared has its own mask
                trial.check_causal(self.model)
            try:
                self._findings = trial.for_sharing(self.model) if kind == "shared" else None
                self._abilities = trial.for_caching(self.model) if kind == "cached" else None
                return
            except UnsupportedModelError as reason:
                self._unfit[kind] = f"cannot use the {kind} backend, because {reason}"
                if backend != "auto":
                    raise ValueError(f"{name} {self._unfit[kind]}.") from reason
        reasons = ", and ".join(self._unfit.values())
        warnings.warn(f"{name} {reasons}: using the slower plain backend.", stacklevel=1)

    def tapping(self, layers: Sequence[int], weights: NDArray[np.float32] | None = None) -> Self:
        """A copy that answers a `HiddenMeansRequest`. The arguments are those of `Taps`."""
        other = copy.copy(self)  # with no stores
        other._taps = Taps(layers, weights)  # noqa: SLF001 (this class's own name)
        return other

    @property
    def depth(self) -> int:
        return len(layers_of(self.model.module))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_stores": {}, "_runner": None, "_digested": []}

    @property
    def backend(self) -> str:  # type: ignore[override]
        return "shared" if self._findings else "cached" if self._abilities else "plain"

    @property
    def store(self) -> Store:
        """One for each process, since a fork may catch another thread in mid-step."""
        capacity, process = self.batching.prefix_cache_tokens if self._findings else 0, os.getpid()
        stores = self._stores
        return stores.get(process) or stores.setdefault(process, Store(capacity, self._taps))

    @property
    def batch_tokens(self) -> int:  # type: ignore[override]
        token_bytes = self._abilities.token_bytes if self._abilities else 0
        if self._findings:
            token_bytes = self._findings.slot_size * self.model.dtype.itemsize
        if self.batching.max_batch_tokens or not token_bytes:
            return self.batching.max_batch_tokens or _MOST_TOKENS
        most = _MOST_GPU_TOKENS if self.model.device.type == "cuda" else _MOST_TOKENS
        return min(self._batch_bytes // token_bytes, most)

    @property
    def _batch_bytes(self) -> int:
        if self.model.device.type != "cuda":
            return _CPU_BATCH_BYTES
        own = sum(layer.nbytes for layer in self.store.pool.layers.values())
        # The cached backend needs as much again for its checkpoints, and for its batch's cache.
        share = _GPU_BATCH_SHARE / (4 if self._abilities else 1)
        return int(share * (_free_bytes(self.model.device) + own))

    def describe(self, *, is_relied_on: bool = False) -> dict[str, Any]:
        model, snapshot = self.model, self.model.snapshot()
        state: list[object] = [snapshot, snapshot.writes()]
        if (
            is_relied_on and not model.is_ours
        ):  # a write through `.data` shows only in the weights themselves
            state.append(Fingerprint.of(model))
        if state != self._digested[: len(state)]:
            whole, *former = identity.digests(model.module, model.config)
            sample = identity.sample_digest(model.module)
            self._digests = {"weights": whole, "weights_sample": sample}
            self._digests |= {FORMER_WEIGHTS: " ".join(former)} if former else {}
            self._digested = state
        dtype = str(model.dtype).removeprefix("torch.")
        return {"model": model.origin, "source": None, "dtype": dtype} | self._digests

    def explain(self) -> dict[str, str]:
        """Which backend and which kernels the model gets, and why."""
        backend = self._backend()
        reasons = [f"it {reason}" for reason in self._unfit.values()]
        if isinstance(backend, PlainBackend):
            return {"backend": f"plain, because {'; and '.join(reasons) or 'it was asked for'}"}
        runner = backend.runner if isinstance(backend, SharedBackend) else backend
        own_head = "the model's own, because it is hooked or is not a scaled, capped linear layer"
        reason = "; ".join(["a trial run matched plain forward passes", *reasons])
        head = str(runner.head or own_head)
        parts = {"head": head, **runner.parts, "draft rows": str(self._draft_rows_on(backend))}
        return {"backend": f"{self.backend}, because {reason}", **parts}

    def _draft_rows_on(self, backend: SharedBackend | CachedBackend | PlainBackend) -> int:
        if not isinstance(backend, SharedBackend):  # the others cannot take back a token
            return 0
        rows = self.batching.draft_rows
        return backend.runner.draft_rows if rows is None else rows

    def _current_runner(self, findings: Findings) -> Runner:
        """It is built once, and again only if the model has changed."""
        model, runner = self.model, self._runner
        store, route, snapshot = self.store, self.route or best_route(model), model.snapshot()
        if not runner or (runner.store, runner.route, runner.snapshot) != (store, route, snapshot):
            with model.inference():
                trial.for_decoder(model, findings, route)
                runner = Runner(model, store, findings, route)
                runner.take_up_graphs(model)
            self._runner = runner
        return runner

    def _backend(self) -> SharedBackend | CachedBackend | PlainBackend:
        if self._findings:
            return SharedBackend(self.model, self._current_runner(self._findings))
        if self._abilities:
            return CachedBackend(self.model, self.store, self._abilities, self._batch_bytes)
        return PlainBackend(self.model, self.store)

    def release_memory(self) -> None:
        self.store.shrink()
        if self.model.device.type == "cuda":
            torch.cuda.empty_cache()

    @contextmanager
    def open(self, wake: Wake, *, in_order: bool) -> Iterator[Batch]:
        store, model, backend = self.store, self.model, self._backend()
        # Our decoder holds the weights' addresses, and a user may cast them between two results.
        tensors = backend.runner.snapshot.tensors if isinstance(backend, SharedBackend) else ()
        _kept_alive = [] if model.is_ours else [*map(torch.Tensor.untyped_storage, tensors)]
        limits = self.batch_tokens, self._draft_rows_on(backend)
        try:
            with closing(Scheduler(model, backend, store, *limits, in_order=in_order)) as batch:
                yield batch
            if isinstance(backend, SharedBackend) and backend.runner.has_graphs:
                with store.locked(), model.inference():
                    backend.runner.renew_graphs()
        except KeyboardInterrupt:  # it may have struck in the middle of a change to the tree
            self._stores.clear()
            raise


def _free_bytes(device: torch.device) -> int:
    """What the driver has left, and what torch's allocator holds and does not use."""
    unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + unused
