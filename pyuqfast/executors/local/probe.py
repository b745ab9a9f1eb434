"""The load-time probe: on the shared backend, an unfit model would be wrong in silence."""

import random

import torch
from torch import Tensor

from pyuqfast._C import TokenTree
from pyuqfast.executors.local.attention.interface import UnsupportedModelError
from pyuqfast.executors.local.backend import Backend
from pyuqfast.executors.local.models import head
from pyuqfast.executors.local.models.info import ModelInfo
from pyuqfast.executors.local.plain import PlainBackend
from pyuqfast.executors.local.runner import Findings, best_route
from pyuqfast.executors.local.shared import SharedBackend
from pyuqfast.executors.local.store import Store

# The largest typical difference between the backends, as a share of the spread of the logits.
_TOLERANCE = {torch.bfloat16: 0.15, torch.float16: 0.03}
_FULL_PRECISION_TOLERANCE = 3e-3  # leaves room for TF32 products


def examine(model: ModelInfo) -> Findings:
    """Raises UnsupportedModelError, with the reason."""
    _check_config(model)
    tree, findings = TokenTree(), Findings()
    expected = _probe(PlainBackend(model, tree), tree, model)
    try:
        # On a GPU this judges the model alone. Triton's kernels have checks of their own.
        store, route = Store(0), "native" if best_route(model) == "native" else "torch"
        trial = SharedBackend(model, store, findings, route)
        _probe(trial, store.tree, model, steps=1)
        findings.shapes = trial.runner.attention.shapes
        _check_windows(model, [shape.window for shape in findings.shapes])
        findings.head_is_data = head.is_data(model)
        found = _probe(SharedBackend(model, store, findings, route), store.tree, model)
        # Logits far from 0, such as GPT-2's, are coarse in 16 bits.
        rounding = torch.finfo(model.dtype).eps / 2 * expected.abs().median()
        difference = ((found - expected).std(-1) - rounding).clamp(min=0)
        error = (difference / expected.std(-1).clamp(min=1e-6)).mean().item()
    except UnsupportedModelError:
        raise
    except (AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError) as cause:
        raise UnsupportedModelError(f"a trial run failed with {cause!r}") from cause
    if not error <= _TOLERANCE.get(model.dtype, _FULL_PRECISION_TOLERANCE):
        raise UnsupportedModelError("a trial run did not match a plain forward pass")
    return findings


def _layer_types(model: ModelInfo) -> list[str]:
    return list(getattr(model.config, "layer_types", None) or ())


def _check_config(model: ModelInfo) -> None:
    """These show only in long sequences, where a trial does not reach."""
    unknown = set(_layer_types(model)) - {"full_attention", "sliding_attention"}
    if unknown:
        raise UnsupportedModelError(f"it has {min(unknown)} layers")
    if model.length_dependent:
        raise UnsupportedModelError("its RoPE depends on the sequence's length")
    if getattr(model.config, "alibi", False):
        raise UnsupportedModelError("it uses ALiBi")
    if getattr(model.config, "attn_temperature_tuning", False):
        raise UnsupportedModelError("its attention temperature depends on the place in the batch")
    if not model.keeps_logits:
        raise UnsupportedModelError("its forward pass does not take logits_to_keep")


def _check_windows(model: ModelInfo, windows: list[int]) -> None:
    if not windows:
        raise UnsupportedModelError("it does not use transformers' attention interface")
    window = getattr(model.config, "sliding_window", None) or 0
    kinds = _layer_types(model) or ["sliding_attention"] * len(windows)
    if windows != [window if kind == "sliding_attention" else 0 for kind in kinds]:
        raise UnsupportedModelError("its attention is not told the windows that its config names")


def _probe(backend: Backend, tree: TokenTree, model: ModelInfo, steps: int = 2) -> Tensor:
    """The logits of a small tree that forks, and then grows from its cache."""
    rng = random.Random(0)

    def grow(node: int, count: int) -> int:
        return tree.walk(node, [rng.randrange(model.vocab_size) for _ in range(count)])[-1]

    tips = [grow(tree.new_root(), 4)] * 2
    logits: list[Tensor] = []
    with model.inference():
        for _ in range(steps):
            tips = [grow(tip, 2) for tip in tips]
            rows = list(backend.row_keys(tips, tips))
            parts = ((c.keys, c.compute([])[0]) for c in backend.chunks(list(dict.fromkeys(rows))))
            found = {row: x for part, values in parts for row, x in zip(part, values, strict=True)}
            logits += [found[row] for row in rows]
        return torch.stack(logits).float().nan_to_num(neginf=0.0)
