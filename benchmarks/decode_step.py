"""What work costs on a GPU, counted without one: python -m benchmarks.decode_step

The real executor runs Llama-3-8B on torch's meta device. A step is of 64 prompts of 768 tokens with
16 paths each. Operators are counted as they are dispatched. The host's time is all of Python's and
the planner's, without the driver's part of the launches. It is the best of five runs.

To find how long the device would wait for the host, each pass is taken to keep it busy for the time
of its dense products at an H100's peak rate. A real pass takes longer, and so hides more.
"""

import contextlib
import random
import statistics
import sys
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from unittest.mock import patch

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.shapes import random_model
from benchmarks.workloads import FULL, request
from pyuqfast import Engine
from pyuqfast.engine.device import Meta
from pyuqfast.engine.kernels.triton_tiles import TritonPlans
from pyuqfast.engine.local import graphs, readout
from pyuqfast.engine.local.executor import LocalExecutor
from pyuqfast.engine.models.loading import adopt
from pyuqfast.engine.requests import PathStart, SampleRequest
from pyuqfast.options import Batching, Sampling

PROMPTS, PATHS, PROMPT_TOKENS, PATH_TOKENS = 64, 16, 768, 96
MIDWAY = PATH_TOKENS // 2
PEAK_FLOPS = 989e12  # an H100's, in bfloat16
LAUNCHES = {"_attend": 2, "_draw": 3}  # of the operators that are not one kernel


class Count(TorchDispatchMode):
    """An operator that is not a view or an allocation is a launch, and moves its tensors once."""

    def __init__(self, weights: set[int]) -> None:
        super().__init__()
        self.totals, self._weights = Counter[str](), weights

    def __torch_dispatch__(self, op, _, arguments=(), options=None):
        with self:
            if (result := op.decompose(*arguments, **options or {})) is not NotImplemented:
                return result
        result, name = op(*arguments, **options or {}), op.overloadpacket.__name__
        tensors = [x for x in tree_leaves((arguments, result)) if isinstance(x, torch.Tensor)]
        is_free = op.is_view or "empty" in name or name == "_unsafe_view"
        if is_free or not any(x.is_meta for x in tensors):
            return result
        if any(x.is_cpu and x.dim() for x in tensors):
            self.totals["uploads"] += 1
            return result
        self.totals["launches"] += LAUNCHES.get(name, 1)
        if name in ("embedding", "index_select"):  # these read only the rows that they return
            tensors = [result, result]
        elif name in ("_attend", "_store", "_rotate"):  # the plan says what is read of the pool
            tensors = [x for x in tensors if x.dim() < 4 or x.shape[2] <= PROMPTS * PATHS]
        for x in tensors:
            is_weight = id(x.untyped_storage()) in self._weights
            self.totals["weights" if is_weight else "activations"] += x.nbytes
        return result


class Device:
    """An engine on the meta device, and the times at which a GPU would be busy."""

    def __init__(self, name: str, *, is_ours: bool = True, batch_tokens: int = 1 << 18) -> None:
        self.model = model = random_model(name, torch.device("meta"), torch.bfloat16)
        model = adopt(model) if is_ours else model
        self.engine = Engine(model, backend="plain")
        with self.running():
            self.executor = LocalExecutor(model, Batching(max_batch_tokens=batch_tokens), "triton")
        self.engine._executor = self.executor
        self._storages = [p.untyped_storage() for p in model.parameters()]
        self.weights = set(map(id, self._storages))
        self._body = sum(p.numel() for p in model.model.layers.parameters())
        self.replayed: list[Count] = []
        self.captures = 0
        self.on_wait: Callable[[], None] = lambda: None
        self.idle, self._skipped, self._busy_until = 0.0, 0.0, 0.0
        self._rng = np.random.default_rng(0)

    def _now(self) -> float:
        return time.perf_counter() + self._skipped

    def _capture(self, run: Callable[[], object], _: object) -> Count:
        self.captures += 1
        with Count(self.weights) as graph:
            run()

        def replay() -> None:
            self.replayed.append(graph)
            self.idle += max(self._now() - self._busy_until, 0)
            seconds = 2 * self._body * PROMPTS * PATHS / PEAK_FLOPS
            self._busy_until = max(self._now(), self._busy_until) + seconds

        graph.replay = replay
        return graph

    def _start_download(self, values: torch.Tensor) -> Callable[[], np.ndarray]:
        ready = self._busy_until

        def wait() -> np.ndarray:
            self._skipped += max(ready - self._now(), 0)
            self.on_wait()
            return self._rng.integers(self.model.config.vocab_size, size=len(values))

        return wait

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with (
            patch.object(Meta, "has_graphs", True),
            patch.object(graphs, "capture", self._capture),
            patch.object(readout, "start_download", self._start_download),
            warnings.catch_warnings(action="error", category=RuntimeWarning),
        ):
            yield


@dataclass
class Step:
    host_seconds: float
    idle_seconds: float  # of the device
    graphs: int
    launches: int  # outside the graphs
    graph_nodes: int
    uploads: int
    downloads: int
    weight_bytes: int
    weight_passes: float
    key_value_bytes: int
    least_bytes: int  # the weights, and the distinct keys and values
    activation_bytes: int


def count(name: str = "random-8B") -> Step:
    device, rng = Device(name), np.random.default_rng(0)
    model, executor, plans, times, idle = device.model, device.executor, [], [], []
    sampling, make_words = (
        Sampling(n_paths=PATHS, max_new_tokens=PATH_TOKENS, temperature=0.7, seed=0),
        TritonPlans.words,
    )
    eager, figures = Count(device.weights), {}

    def job(prefix):
        starts = [PathStart(str(i)) for i in range(PATHS)]
        yield SampleRequest(prefix, starts, 2 * PATH_TOKENS, sampling, frozenset())

    def words(*arguments):
        plans[:] = make_words(*arguments)
        return plans

    def on_wait():
        times.append(time.perf_counter())
        idle.append(device.idle)
        tree = executor.store.tree
        depth = (len(tree) - PROMPTS * PROMPT_TOKENS) / (PROMPTS * PATHS)
        if "first" in figures:
            eager.__exit__(None, None, None)
            figures.update(downloads=len(times) - figures["first"], tokens=len(tree))
            raise InterruptedError
        if depth >= MIDWAY:
            figures["first"] = len(times)
            device.replayed.clear()
            eager.__enter__()

    device.on_wait = on_wait
    prompts = rng.integers(model.config.vocab_size, size=(PROMPTS, PROMPT_TOKENS)).tolist()
    with (
        device.running(),
        patch.object(TritonPlans, "words", words),
        contextlib.suppress(InterruptedError),
    ):
        list(executor.run(map(job, prompts)))

    inside = sum((graph.totals for graph in device.replayed), Counter())
    totals, slot_bytes = inside + eager.totals, executor._runner.token_bytes
    embedding, keys = model.model.embed_tokens.weight, int(plans[0][plans[0][1] + 2])
    read_weights = sum(p.nbytes for p in model.parameters()) - embedding.nbytes
    return Step(
        host_seconds=statistics.median(np.diff(times[-12:-1])),
        idle_seconds=statistics.mean(np.diff(idle[-12:-1])),
        graphs=len(device.replayed),
        launches=eager.totals["launches"],
        graph_nodes=inside["launches"],
        uploads=totals["uploads"],
        downloads=figures["downloads"],
        weight_bytes=totals["weights"],
        weight_passes=totals["weights"] / read_weights,
        key_value_bytes=(keys + PROMPTS * PATHS) * slot_bytes,  # read, and written
        least_bytes=read_weights + figures["tokens"] * slot_bytes,
        activation_bytes=totals["activations"],
    )


def score(*, is_ours: bool, calls: int = 20) -> tuple[float, int]:
    """The host's time for a SCORE call with a new prompt, and the graphs that it replays."""
    device, rng, seconds = Device("random-8B", is_ours=is_ours), random.Random(0), []
    with device.running():
        for _ in range(calls):
            prompt, paths, answer = request(FULL, device.model.config.vocab_size, rng)
            device.replayed.clear()
            start = time.perf_counter()
            device.engine.score(prompt, paths, [answer])
            seconds.append(time.perf_counter() - start)
    return min(seconds), len(device.replayed)


def main() -> bool:
    # Other work on a machine only ever adds time.
    step = min((count() for _ in range(5)), key=lambda step: step.host_seconds)
    moved = step.weight_bytes + step.key_value_bytes
    launches = f"{step.graphs} graph of {step.graph_nodes} kernels, and {step.launches} more"
    traffic = f"{moved / 1e9:.1f} GB, {moved / step.least_bytes:.2f}x the least"
    rows = [
        ("Host time", f"{step.host_seconds * 1e3:.1f} ms", True),
        ("The device waits", f"{step.idle_seconds * 1e3:.1f} ms", step.idle_seconds <= 5e-4),
        ("Launches", launches, step.graphs == 1 and step.graph_nodes <= 330),
        ("Transfers", f"{step.uploads} up, {step.downloads} down", step.downloads == 1),
        ("Weights, keys and values", traffic, moved <= 1.3 * step.least_bytes),
        ("Activations", f"{step.activation_bytes / 1e9:.1f} GB", True),
        ("Passes over the weights", f"{step.weight_passes:.2f}", round(step.weight_passes, 2) == 1),
    ]
    for whose in "our", "a user's":
        seconds, replays = score(is_ours=whose == "our")
        figure = f"{seconds * 1e3:.1f} ms of the host, and {replays} graph"
        rows.append((f"SCORE on {whose} model", figure, seconds <= 5e-3 and replays == 1))
    for name, figure, within in rows:
        print(f"{name:<28}{figure}{'' if within else '   OVER BUDGET'}")
    return not all(within for *_, within in rows)


if __name__ == "__main__":
    sys.exit(main())
