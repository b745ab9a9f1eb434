"""A pass through the trunk as a CUDA graph, with one graph for each bucket of rows.

A graph replays kernels on fixed addresses. So a pass's inputs all go to one buffer, its hidden rows
go to the KV pool, and the graphs are dropped when the pool moves or the model changes.
"""

import bisect
import contextlib
import gc
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from pyuqfast.engine.kernels import checks, twins
from pyuqfast.engine.kernels.transfer import packed_size
from pyuqfast.engine.local.inputs import PassInputs
from pyuqfast.engine.models.pool import HIDDEN_ROWS, KVPool

# The last is the longest pass. From 1,024 rows on, at most a ninth of a bucket is padding.
BUCKETS = (8, 16, 32, *range(64, 512, 64), *range(512, 3072, 128), *range(3072, 4097, 256))
_LONG_PASS = 256  # rows
_BUFFER_BYTES = 32 << 20  # a plan takes 8 bytes for each key of each tile
_CAPTURING = threading.Lock()  # torch allows one capture at a time in a process

# Of tokens, positions and slots as [3, rows], the plans, and whether those have chains.
_Trunk = Callable[[Tensor, Tensor, bool], object]
_Key = tuple[int, bool]  # a bucket, and whether its passes have chains


class Graph(Protocol):
    def replay(self) -> None: ...


def capture(run: Callable[[], object], others: Sequence[Any]) -> Graph:
    """`others` are graphs that share their memory with this one: none has an output there.

    This thread must have called `run` before, since cuBLAS cannot start up during a capture.
    """
    graph = torch.cuda.CUDAGraph()
    main = torch.cuda.current_stream()
    side = vars(others[0])["stream"] if others else torch.cuda.Stream()
    vars(graph)["stream"] = side  # graphs that share memory must be captured on one stream
    pool = others[0].pool() if others else None
    # The first capture makes the random generator's state. As an inference tensor, that would break
    # the user's own captures. And "global" errors would break other threads' work on the GPU.
    with (
        _CAPTURING,
        _own_workspace(),
        _no_garbage_collection(),
        torch.inference_mode(False),
        torch.cuda.stream(main),  # a capture that fails does not restore the stream itself
        torch.cuda.graph(graph, pool, side, capture_error_mode="thread_local"),
        torch.inference_mode(),
    ):
        run()
    return graph


@contextlib.contextmanager
def _own_workspace() -> Iterator[None]:
    """Make cuBLAS take a workspace from the graph's own memory, as torch.compile's graphs do.

    torch keeps one for each stream, and others may free that (pytorch#193402).
    """
    torch._C._cuda_clearCublasWorkspaces()  # noqa: SLF001
    try:
        yield
    finally:
        torch._C._cuda_clearCublasWorkspaces()  # noqa: SLF001


@contextlib.contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """Freeing an old graph would end the capture (pytorch#161037)."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class _NoWaits(TorchDispatchMode):
    """Raises at an operation whose result the host would wait for, which no graph can hold."""

    def __torch_dispatch__(self, op: Any, _: Any, arguments: Any = (), options: Any = None) -> Any:
        with self:
            if (result := op.decompose(*arguments, **options or {})) is not NotImplemented:
                return result
        result = op(*arguments, **options or {})
        tensors = [x for x in tree_leaves((arguments, result)) if isinstance(x, Tensor)]
        sized_by_data = torch.Tag.dynamic_output_shape in op.tags
        if op is torch.ops.aten.index.Tensor:
            sized_by_data = any(
                index is not None and index.dtype == torch.bool for index in arguments[1]
            )
        transfers = len({x.device for x in tensors if x.dim()}) > 1
        if sized_by_data or transfers or torch.Tag.data_dependent_output in op.tags:
            raise RuntimeError(f"the model waits for the device in {op}")
        return result


class Graphs:
    """The CUDA graphs that have been captured for one state of a model."""

    def __init__(self, pool: KVPool, device: torch.device) -> None:
        self.failure = ""
        self._pool = pool
        self._buffer = torch.empty(_BUFFER_BYTES, dtype=torch.uint8, device=device)
        self._graphs: dict[_Key, Graph] = {}
        self._unchecked: set[_Key] = set()
        self._used: set[_Key] = set()
        pool.graphs.add(self)

    def clear(self) -> None:
        self._graphs.clear()

    def renew(self, trunk: _Trunk, empty: PassInputs) -> None:
        """Capture again what the pool's moves have dropped, on passes that are all padding."""
        for key in sorted(self._used - self._graphs.keys(), reverse=True):
            self._run(key, trunk, empty._replace(has_chains=key[1]), [])
        self._used.clear()

    def run(self, trunk: _Trunk, inputs: PassInputs, extras: list[Any]) -> list[Tensor] | None:
        """Upload everything at once, run the pass, and return `extras` on the device.

        Returns None if the caller must run the pass itself.
        """
        key = self._key_for(inputs)
        self._used.add(key)
        return self._run(key, trunk, inputs._replace(has_chains=key[1]), extras)

    def _key_for(self, inputs: PassInputs) -> _Key:
        """A long pass that just misses a graph takes that one: a capture would cost far more."""
        first = bisect.bisect_left(BUCKETS, inputs.columns.shape[1])
        own = BUCKETS[first], inputs.has_chains
        near = BUCKETS[first : first + 2] if own[0] >= _LONG_PASS else ()
        keys = ((rows, has_chains) for rows in near for has_chains in (own[1], True))
        return next((key for key in keys if key in self._graphs), own)

    def _run(
        self, key: _Key, trunk: _Trunk, inputs: PassInputs, extras: list[Any]
    ) -> list[Tensor] | None:
        if self.failure:
            return None
        rows = inputs.columns.shape[1]
        padded = np.zeros((3, key[0]), np.int64)
        padded[:, :rows] = inputs.columns
        padded[2, rows:] = -1
        inputs = inputs._replace(columns=padded)
        # With a plan as long as that, the device takes far longer than the host's launches.
        if packed_size(inputs.arrays(extras)) > _BUFFER_BYTES:
            return None
        self._pool.grow()
        columns, _, uploaded = inputs.upload(extras, self._buffer.device, self._buffer)
        if key in self._graphs and key not in self._unchecked:
            self._graphs[key].replay()
            return uploaded

        def eagerly() -> None:  # later plans are longer, so it is given the rest of the buffer
            trunk(columns, self._buffer[columns.nbytes :].view(torch.int32), inputs.has_chains)

        trial = self._check if key in self._graphs else self._capture
        if failure := checks.failure_of(lambda: trial(key, eagerly, columns[2, :rows])):
            self.failure = failure
            self.clear()
            checks.warn_of_fallback("CUDA graphs", failure)
            return None
        return uploaded

    def _capture(self, key: _Key, eagerly: Callable[[], None], slots: Tensor) -> bool:
        with _NoWaits():
            eagerly()  # this pass's result; it also compiles the kernels, and allocates the pool
        self._graphs[key] = capture(eagerly, list(self._graphs.values()))
        self._unchecked.add(key)
        return True

    def _check(self, key: _Key, eagerly: Callable[[], None], slots: Tensor) -> bool:
        """Compare a graph's first replay with an eager pass, on other data than it captured."""
        hidden = self._pool.layers[HIDDEN_ROWS]
        self._graphs[key].replay()
        replayed = hidden.index_select(2, slots)
        eagerly()
        if hidden.is_meta:
            self._unchecked.discard(key)
            return True
        expected = hidden.index_select(2, slots)
        # NaN in the eager pass is a job's own fault. It proves nothing, so the check is made again.
        if not expected.isfinite().all():
            return True
        self._unchecked.discard(key)
        return twins.is_close(replayed, expected)
