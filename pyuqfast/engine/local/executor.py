"""Ties a model to its backend and its store."""

import copy
import functools
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from pyuqfast.engine.local import trial
from pyuqfast.engine.local.cached.backend import Abilities, CachedBackend
from pyuqfast.engine.local.plain import PlainBackend
from pyuqfast.engine.local.runner import Findings, Runner, best_route
from pyuqfast.engine.local.scheduler import Scheduler
from pyuqfast.engine.local.shared import SharedBackend
from pyuqfast.engine.local.store import Store
from pyuqfast.engine.loop import Batch, Executor, Wake
from pyuqfast.engine.models import bnb, identity
from pyuqfast.engine.models.info import ModelInfo
from pyuqfast.engine.models.stored import ORIGIN
from pyuqfast.engine.models.taps import Taps, layers_of
from pyuqfast.errors import UnsupportedModelError
from pyuqfast.options import Batching
from pyuqfast.records import model_identity

_CPU_BATCH_BYTES = 4 << 30
_GPU_BATCH_SHARE = 0.7  # of the free memory. The rest is for hidden rows, activations and logits.
_MOST_TOKENS = 1 << 18  # in a batch, unless a GPU's memory sets the limit
_MOST_GPU_TOKENS = 1 << 24  # plans count nodes in 32 bits


class LocalExecutor(Executor):
    """Tests and the ablation name a `route`: see `best_route`."""

    def __init__(
        self, model: nn.Module, batching: Batching | None = None, route: str | None = None
    ) -> None:
        self.batching, self.model, self.route = batching or Batching(), ModelInfo(model), route
        self._stores: dict[int, Store] = {}
        self._digests: list[str] = []
        self._digested: tuple[object, ...] = ()  # the state of the model that they are of
        self._taps: Taps | None = None
        self._findings: Findings | None = None
        self._runner: Runner | None = None
        self._runs: tuple[object, ...] = ()  # the store, the route and the model that it is for
        self._abilities: Abilities | None = None
        self._unfit: dict[str, str] = {}  # the faster backends, and why it cannot use each
        asked = self.batching.backend
        self._kinds = ["shared", "cached", "plain"] if asked == "auto" else [asked]
        if any(hasattr(module, bnb.REPACKS) for module in self.model.module.modules()):
            self.describe()  # before a pass rounds its scales
        self._is_tried = False
        self.model.watch.snapshot()  # which notes the state of the model's files
        self._choose()

    def _choose(self) -> None:
        """Leave first among `_kinds` the fastest backend that fits the model as it is now."""
        while True:
            try:
                return self._prepare(self._kinds[0])
            except UnsupportedModelError as reason:
                kind = self._kinds[0]
                self._unfit[kind] = f"cannot use the {kind} backend, because {reason}"
                if len(self._kinds) == 1:
                    raise ValueError(f"{self.model.name} {self._unfit[kind]}.") from reason
                self._kinds, self._stores, self._is_tried = self._kinds[1:], {}, False

    def _prepare(self, kind: str) -> None:
        model = self.model
        if kind == "shared":
            self._prepare_runner()
        elif not self._is_tried:
            self._runner = None
            if model.device.type != "meta":  # the shared backend has its own mask
                trial.check_causal(model)
            self._abilities = trial.for_caching(model) if kind == "cached" else None
            self._is_tried = True
            if kind == "plain" and (reasons := ", and ".join(self._unfit.values())):
                warnings.warn(
                    f"{model.name} {reasons}: using the slower plain backend.", stacklevel=1
                )

    def _prepare_runner(self) -> None:
        """It is built once, and again only if the model has changed."""
        model, store, route = self.model, self.store, self.route or best_route(self.model)
        if (runs := (store, route, model.watch.snapshot())) != self._runs:
            with model.inference():
                self._findings = self._findings or trial.first_findings(model)
                runner = trial.shared_runner(model, store, self._findings, route)
                runner.take_up_graphs(model)
            self._runner, self._runs = runner, runs

    def tapping(self, layers: Sequence[int], weights: NDArray[np.float32] | None = None) -> Self:
        """A copy that answers a `HiddenMeansRequest`. The arguments are those of `Taps`."""
        other = copy.copy(self)  # with no stores
        other._taps = Taps(layers, weights)  # noqa: SLF001 (this class's own name)
        return other

    @property
    def depth(self) -> int:
        return len(layers_of(self.model.module))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_stores": {}, "_runner": None, "_runs": (), "_digested": ()}

    @property
    def backend(self) -> str:  # type: ignore[override]
        return self._kinds[0]

    @property
    def store(self) -> Store:
        """One for each process, since a fork may catch another thread in mid-step."""
        capacity = self.batching.prefix_cache_tokens if self.backend == "shared" else 0
        stores, process = self._stores, os.getpid()
        return stores.get(process) or stores.setdefault(process, Store(capacity, self._taps))

    @property
    def batch_tokens(self) -> int:  # type: ignore[override]
        if self.backend == "shared" and not self._runner:
            self._choose()
        known = self._runner or self._abilities
        if self.batching.max_batch_tokens or not (known and known.token_bytes):
            return self.batching.max_batch_tokens or _MOST_TOKENS
        most = _MOST_GPU_TOKENS if self.model.device.type == "cuda" else _MOST_TOKENS
        return min(self._batch_bytes // known.token_bytes, most)

    @property
    def _batch_bytes(self) -> int:
        """For the keys and values. A history gets as many, and the cached backend thrice more."""
        if self.model.device.type != "cuda":
            return _CPU_BATCH_BYTES
        shares = 4 if self._abilities else 2 if self.store.pool.history else 1
        return int(
            _GPU_BATCH_SHARE / shares * (_free_bytes(self.model.device) + self.store.pool.nbytes)
        )

    def describe(
        self, stored: Sequence[Mapping[str, Any]] = (), *, is_relied_on: bool = False
    ) -> Mapping[str, Any]:
        model = self.model
        state = model.watch.state(reads_weights=is_relied_on)
        if state != self._digested[: len(state)]:
            self._digests = identity.digests(model.module, model.config)
            self._digested = state
        sample = functools.partial(identity.sample_digest, model.module)
        weights = model_identity.of_weights(self._digests, sample, stored)
        dtype = str(model.dtype).removeprefix("torch.")
        return {"model": model.origin, "source": None, "dtype": dtype, **weights}

    def explain(self) -> dict[str, str]:
        """Which backend and which kernels the model gets, and why."""
        origin = vars(self.model.module).get(ORIGIN)
        return self._explained() | ({"format": origin.formats} if origin else {})

    def _explained(self) -> dict[str, str]:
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

    def _backend(self) -> SharedBackend | CachedBackend | PlainBackend:
        self._choose()
        if runner := self._runner:
            most_paths = runner.history.share(self._batch_bytes) if runner.history else None
            return SharedBackend(self.model, runner, most_paths)
        if self._abilities:
            return CachedBackend(self.model, self.store, self._abilities, self._batch_bytes)
        return PlainBackend(self.model, self.store)

    def release_memory(self) -> None:
        self.store.shrink()
        if self.model.device.type == "cuda":
            torch.cuda.empty_cache()

    @contextmanager
    def open(self, wake: Wake, *, in_order: bool) -> Iterator[Batch]:
        backend, store, model = self._backend(), self.store, self.model
        _kept_alive = model.watch.storages()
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
