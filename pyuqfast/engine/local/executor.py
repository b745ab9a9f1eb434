"""Ties a model to its backend and its store."""

import copy
import functools
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from torch import nn

from pyuqfast.engine.device import Device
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


class LocalExecutor(Executor):
    """Runs requests on a model in this process, with the fastest backend that fits the model.

    `route` overrides the choice of kernels that `best_route` makes, for tests and ablations.
    """

    def __init__(
        self, model: nn.Module, batching: Batching | None = None, route: str | None = None
    ) -> None:
        self.batching = batching or Batching()
        self.model = ModelInfo(model)
        self.route = route
        self._stores: dict[int, Store] = {}
        self._digests: list[str] = []
        self._digested: tuple[object, ...] = ()  # The model's state when it was digested.
        self._taps: Taps | None = None
        self._findings: Findings | None = None
        self._runner: Runner | None = None
        self._runner_is_for: tuple[object, ...] = ()  # A store, a route and a state of the model.
        self._abilities: Abilities | None = None
        self._unfit: dict[str, str] = {}  # Why the model cannot use each faster backend.
        asked = self.batching.backend
        self._candidates = ["shared", "cached", "plain"] if asked == "auto" else [asked]
        if any(hasattr(module, bnb.REPACKS) for module in self.model.module.modules()):
            self.describe()  # Digest the weights before a forward pass rounds their scales.
        self._is_tried = False
        self.model.watch.snapshot()  # This notes the state of the model's files.
        self._choose()

    def _choose(self) -> None:
        """Drop backends from the front of `_candidates` until one fits the model as it is now."""
        while True:
            try:
                return self._prepare(self._candidates[0])
            except UnsupportedModelError as reason:
                kind = self._candidates[0]
                self._unfit[kind] = f"cannot use the {kind} backend, because {reason}"
                if len(self._candidates) == 1:
                    raise ValueError(f"{self.model.name} {self._unfit[kind]}.") from reason
                self._candidates = self._candidates[1:]
                self._stores = {}
                self._is_tried = False

    def _prepare(self, kind: str) -> None:
        model = self.model
        if kind == "shared":
            self._prepare_runner()
        elif not self._is_tried:
            self._runner = None
            if model.hardware.has_numbers:  # The shared backend needs no check: it makes the mask.
                trial.check_causal(model)
            self._abilities = trial.for_caching(model) if kind == "cached" else None
            self._is_tried = True
            if kind == "plain" and (reasons := ", and ".join(self._unfit.values())):
                warnings.warn(
                    f"{model.name} {reasons}: using the slower plain backend.", stacklevel=1
                )

    def _prepare_runner(self) -> None:
        """Build the runner, unless it was built for the model as it is now."""
        model = self.model
        store = self.store
        route = self.route or best_route(model)
        state = (store, route, model.watch.snapshot())
        if state == self._runner_is_for:
            return
        with model.inference():
            self._findings = self._findings or trial.first_findings(model)
            runner = trial.shared_runner(model, store, self._findings, route)
            runner.take_up_graphs(model)
        self._runner = runner
        self._runner_is_for = state

    def tapping(self, layers: Sequence[int], weights: NDArray[np.float32] | None = None) -> Self:
        """Return a copy that answers a `HiddenMeansRequest`. The arguments are those of `Taps`."""
        other = copy.copy(self)  # `__getstate__` leaves the stores behind.
        other._taps = Taps(layers, weights)  # noqa: SLF001 (this class's own name)
        return other

    @property
    def depth(self) -> int:
        return len(layers_of(self.model.module))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_stores": {}, "_runner": None, "_runner_is_for": (), "_digested": ()}

    @property
    def backend(self) -> str:  # type: ignore[override]
        return self._candidates[0]

    @property
    def store(self) -> Store:
        """Each process has its own store, since a fork may catch another thread in mid-step."""
        capacity = self.batching.prefix_cache_tokens if self.backend == "shared" else 0
        stores = self._stores
        process = os.getpid()
        return stores.get(process) or stores.setdefault(process, Store(capacity, self._taps))

    @property
    def batch_tokens(self) -> int:  # type: ignore[override]
        if self.backend == "shared" and not self._runner:
            self._choose()
        if self.batching.max_batch_tokens:
            return self.batching.max_batch_tokens
        measured = self._runner or self._abilities
        if not (measured and measured.token_bytes):
            return Device.most_batch_tokens
        fitting_tokens = self._batch_bytes // measured.token_bytes
        return min(fitting_tokens, self.model.hardware.most_batch_tokens)

    @property
    def _batch_bytes(self) -> int:
        """The bytes for a batch's keys and values.

        On a GPU they get half of the budget beside recurrent layers, and a quarter of it on the
        cached backend.
        """
        pool = self.store.pool
        if self._abilities:
            shares = 4
        elif pool.history:
            shares = 2
        else:
            shares = 1
        return self.model.hardware.cache_bytes(pool.nbytes, shares)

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
        described = {"model": model.origin, "source": None, "dtype": dtype, **weights}
        origin = vars(model.module).get(ORIGIN)
        return described | ({"quantize": origin.quantize} if origin and origin.quantize else {})

    @property
    def digested(self) -> tuple[object, ...]:
        """The state of the model when a call last described it."""
        return self._digested

    def explain(self) -> dict[str, str]:
        """Say which backend and which kernels the model gets, and why."""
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
        if not isinstance(backend, SharedBackend):  # The others cannot take back a token.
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
        self.model.hardware.release_cached_memory()

    @contextmanager
    def open(self, wake: Wake, *, in_order: bool) -> Iterator[Batch]:
        backend = self._backend()
        store = self.store
        model = self.model
        _kept_alive = model.watch.storages()
        limits = self.batch_tokens, self._draft_rows_on(backend)
        try:
            with closing(Scheduler(model, backend, store, *limits, in_order=in_order)) as batch:
                yield batch
            if isinstance(backend, SharedBackend) and backend.runner.has_graphs:
                with store.locked(), model.inference():
                    backend.runner.renew_graphs()
        except KeyboardInterrupt:  # It may have struck in the middle of a change to the tree.
            self._stores.clear()
            raise
