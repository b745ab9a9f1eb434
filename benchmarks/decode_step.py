"""What one decode step costs on a GPU, counted without one: python -m benchmarks.decode_step

The real executor runs Llama-3-8B on torch's meta device, for 64 prompts of 768 tokens with 16 paths
each. Operators are counted as they are dispatched. The host's time is all of Python's and the
planner's between two steps: the median of ten steps, in the best of five runs.
It leaves out the driver's part of the launches.
"""

import contextlib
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
from pyuqfast.executors.local import readout, runner
from pyuqfast.executors.local.attention.triton_tiles import AttentionShape, TritonPlans
from pyuqfast.executors.local.executor import LocalExecutor
from pyuqfast.executors.local.gpu import graphs
from pyuqfast.requests import PathStart, SampleRequest
from pyuqfast.sampling import Sampling

PROMPTS, PATHS, PROMPT_TOKENS, PATH_TOKENS = 64, 16, 768, 96
MIDWAY = PATH_TOKENS // 2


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
        if (
            op.is_view
            or "empty" in name
            or name == "_unsafe_view"
            or not any(x.is_meta for x in tensors)
        ):
            return result
        if any(x.is_cpu and x.dim() for x in tensors):
            self.totals["uploads"] += 1
            return result
        self.totals["launches"] += 2 if name == "_attend" else 1
        if name in ("embedding", "index_select"):  # these read only the rows that they return
            tensors = [result, result]
        elif name in ("_attend", "_store"):  # and the plan says what is read of the pool
            tensors = [x for x in tensors if x.dim() < 4 or x.shape[2] <= PROMPTS * PATHS]
        for x in tensors:
            is_weight = id(x.untyped_storage()) in self._weights
            self.totals["weights" if is_weight else "activations"] += x.nbytes
        return result


class CountedGraph:
    def __init__(self, run: Callable[[], object], weights: set[int], replayed: list) -> None:
        with Count(weights) as self.count:
            run()
        self.replay = lambda: replayed.append(self)


@dataclass
class Step:
    host_seconds: float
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
    model = random_model(name, torch.device("meta"), torch.bfloat16)
    config, rng = model.config, np.random.default_rng(0)
    storages = [p.untyped_storage() for p in model.parameters()]
    weights, replayed, plans, steps = set(map(id, storages)), [], [], []
    # The trial needs numbers, so its findings are given.
    heads = config.num_attention_heads, config.num_key_value_heads
    shape = AttentionShape(*heads, config.head_dim, config.head_dim, 0, 0.0, False)
    executor = LocalExecutor(model, "plain", prefix_cache_tokens=0)
    executor._findings = runner.Findings([shape] * config.num_hidden_layers, head_is_data=True)
    executor.route, executor.max_batch_tokens = "triton", 1 << 18
    sampling, make_words = Sampling.checked(PATHS, PATH_TOKENS, 0.7, 1.0, 0), TritonPlans.words

    def jobs() -> Iterator:
        def job(prefix):
            starts = [PathStart(str(i)) for i in range(PATHS)]
            yield SampleRequest(prefix, starts, 2 * PATH_TOKENS, sampling, frozenset())

        return map(job, rng.integers(config.vocab_size, size=(PROMPTS, PROMPT_TOKENS)).tolist())

    def words(*arguments):
        plans[:] = [make_words(*arguments)]
        return plans[0]

    eager, figures = Count(weights), {}

    def download(values):
        """Stands for the wait at the end of a step."""
        steps.append(time.perf_counter())
        tree = executor.store.tree
        depth = (len(tree) - PROMPTS * PROMPT_TOKENS) / (PROMPTS * PATHS)
        if "first" in figures:
            eager.__exit__(None, None, None)
            figures.update(downloads=len(steps) - figures["first"], tokens=len(tree))
            raise InterruptedError
        if depth >= MIDWAY:
            figures["first"] = len(steps)
            replayed.clear()
            eager.__enter__()
        return rng.integers(config.vocab_size, size=len(values))

    with (
        patch.object(graphs, "has_graphs", lambda _: True),
        patch.object(graphs, "capture", lambda run, _: CountedGraph(run, weights, replayed)),
        patch.object(readout, "download", download),
        patch.object(TritonPlans, "words", words),
        warnings.catch_warnings(action="error", category=RuntimeWarning),
        contextlib.suppress(InterruptedError),
    ):
        list(executor.run(jobs()))

    inside = sum((graph.count.totals for graph in replayed), Counter())
    totals, slot_bytes = inside + eager.totals, 2 * executor._findings.slot_size
    read_weights = (
        sum(p.nbytes for p in model.parameters()) - model.model.embed_tokens.weight.nbytes
    )
    return Step(
        host_seconds=statistics.median(np.diff(steps[-12:-1])),
        graphs=len(replayed),
        launches=eager.totals["launches"],
        graph_nodes=inside["launches"],
        uploads=totals["uploads"],
        downloads=figures["downloads"],
        weight_bytes=totals["weights"],
        weight_passes=totals["weights"] / read_weights,
        key_value_bytes=(int(plans[0][3]) + PROMPTS * PATHS) * slot_bytes,  # read, and written
        least_bytes=read_weights + figures["tokens"] * slot_bytes,
        activation_bytes=totals["activations"],
    )


def main() -> bool:
    # Other work on a machine only ever adds time.
    step = min((count() for _ in range(5)), key=lambda step: step.host_seconds)
    moved = step.weight_bytes + step.key_value_bytes
    rows = [
        ("Host time", f"{step.host_seconds * 1e3:.1f} ms", step.host_seconds <= 5e-3),
        (
            "Launches",
            f"{step.graphs} graph of {step.graph_nodes} kernels, and {step.launches} more",
            step.graphs == 1 and step.launches <= 10,
        ),
        (
            "Transfers",
            f"{step.uploads} up, {step.downloads} down",
            step.uploads == step.downloads == 1,
        ),
        (
            "Weights, keys and values",
            f"{moved / 1e9:.1f} GB, {moved / step.least_bytes:.2f}x the least",
            moved <= 1.3 * step.least_bytes,
        ),
        ("Activations", f"{step.activation_bytes / 1e9:.1f} GB", True),
        ("Passes over the weights", f"{step.weight_passes:.2f}", round(step.weight_passes, 2) == 1),
    ]
    for name, figure, within in rows:
        print(f"{name:<28}{figure}{'' if within else '   OVER BUDGET'}")
    return not all(within for *_, within in rows)


if __name__ == "__main__":
    sys.exit(main())
