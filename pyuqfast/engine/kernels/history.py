"""The memory of convolutions and recurrent layers. csrc/cpu/history.h says what is kept."""

import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from pyuqfast import _C
from pyuqfast.engine.kernels.spec import Recurrent, ShortConvolution
from pyuqfast.engine.kernels.transfer import in_use, to_device

_RECENT = 13  # tokens before a leaf, within which an answer's cue usually ends
_LASTING = 512  # tokens between checkpoints that stay, and so the most that a branch forwards again
_LEAST_FOLD = 32
_MOST_FOLD = 144
_LEAST_PATHS = 16
_IDLE_BYTES = 256 << 20
# On a CPU a tensor this large is mapped apart, and only the pages that are written take memory.
_LEAST_CPU_BYTES = 33 << 20
_KINDS = 0, 1, 1, 2  # a layer's tensors have windows, records, records' decays and states


def _slots_of(
    mixer: Recurrent | ShortConvolution, dtype: torch.dtype
) -> list[tuple[tuple[int, ...], torch.dtype]]:
    window = (len(mixer.filter.weight),), dtype
    if isinstance(mixer, ShortConvolution):
        return [window]
    shape = mixer.shape
    state = shape.heads, shape.key_size, -(-shape.value_size // 16) * 16
    return [
        window,
        ((shape.keys + shape.values,), dtype),
        ((shape.heads,), torch.float32),
        (state, torch.float32),
    ]


class History:
    """`layers` has each mixer's tensors. The sets of `graphs` hold their addresses."""

    def __init__(
        self,
        tree: _C.TokenTree,
        mixers: Mapping[int, Recurrent | ShortConvolution],
        graphs: Iterable[Any],
        most_fold: int = _MOST_FOLD,
    ) -> None:
        weight = next(iter(mixers.values())).filter.weight
        self._tree = tree
        self._device = weight.device
        self._graphs = graphs
        self._has_graphs = False
        self.has_grown = False  # since this was last reset
        self.layout = (
            weight.device,
            weight.shape,
            {n: _slots_of(x, weight.dtype) for n, x in mixers.items()},
        )
        self.layers: dict[int, list[Tensor]] = {
            number: [weight.new_empty((0, *shape), dtype=dtype) for shape, dtype in slots]
            for number, slots in self.layout[2].items()
        }
        # These have an entry for each kind of tensor.
        self._bytes = [0, 0, 0]
        self._slots = [0, 0, 0]
        self._touched = [0, 0, 0]
        self._expected = [0, 0, 0]
        for slots in self.layout[2].values():
            for kind, (shape, dtype) in zip(_KINDS, slots, strict=False):
                self._bytes[kind] += math.prod(shape) * dtype.itemsize
        # A branch gets a checkpoint of its own once its records would be larger than one.
        window, record, state = self._bytes
        fold = min(max(state // max(record, 1), _LEAST_FOLD), most_fold)
        self._rule = _C.HistoryRule(weight.shape[-1] - 1, self._bytes, _RECENT, fold, _LASTING)
        self._of_a_path = 2 * _RECENT, fold + 3 * _RECENT, 1  # slots
        self._path_bytes = state and sum(map(operator.mul, self._of_a_path, self._bytes))
        self.token_bytes = state // _LASTING if state else window  # beside its keys and values

    def share(self, budget: int) -> int | None:
        """Keep to so many bytes. Returns the most paths that then fit, if there is a limit."""
        self._rule.budget = max(budget, _LEAST_PATHS * self._path_bytes)
        return self._rule.budget // self._path_bytes if self._path_bytes else None

    def expect(self, branches: int, tokens: int) -> None:
        """Make room at the next pass for all that a batch will keep, since a move drops graphs.

        `branches` counts its prompts and its paths. On a CPU, a move costs little.
        """
        if not self._has_graphs:
            return
        if not self._path_bytes:  # With no state, every token has a window.
            self._expected = [tokens, 0, 0]
            return
        branches = min(branches + tokens // _LASTING, self._rule.budget // self._path_bytes)
        self._expected = [branches * slots for slots in self._of_a_path]

    def allow_graphs(self) -> None:
        self._rule.may_run_twice = True
        self._has_graphs = True

    def to_forward(self, wanted: Sequence[int]) -> list[int]:
        return self._rule.to_forward(self._tree, wanted)

    def plan(self, nodes: Sequence[int]) -> _C.History:
        """The tree is changed as if the pass had run."""
        plan = self._rule.plan(self._tree, nodes)
        self._touched = [*map(max, self._touched, plan.slots)]
        self.grow()
        return plan

    def grow(self, spare: float = 0) -> None:
        """To a slot for all that has been planned, and that share more."""
        for kind, touched in enumerate(self._touched):
            needed = max(int(touched * (1 + spare)), self._expected[kind])
            if needed > self._slots[kind]:
                self._move(kind, range(self._slots[kind]), max(needed, self._slots[kind] * 3 // 2))
                self.has_grown = True

    @property
    def is_too_large_to_idle(self) -> bool:
        held = map(max, self._touched, self._expected)
        return sum(map(operator.mul, held, self._bytes)) > 2 * self._idle_bytes

    @property
    def _idle_bytes(self) -> int:
        return max(_IDLE_BYTES // 2, 2 * self._path_bytes)

    def compact(self) -> None:
        """Keep only the latest starts, in tensors that hold nothing else."""
        budget = self._rule.budget
        self._rule.budget = self._idle_bytes
        kept = self._rule.compact(self._tree)
        self._rule.budget = budget
        self._expected = [0, 0, 0]
        for kind, slots in enumerate(kept):
            self._move(kind, slots, len(slots))
            self._touched[kind] = len(slots)

    def _move(self, kind: int, kept: Sequence[int], slots: int) -> None:
        """To new tensors with so many slots, of which the `kept` become the first."""
        for graphs in self._graphs:
            graphs.clear()
        if self._device.type == "cpu" and self._bytes[kind]:
            slots = max(slots, _LEAST_CPU_BYTES * len(self.layers) // self._bytes[kind])
        places = to_device(kept, self._device)
        for tensors in self.layers.values():
            for i in (i for i in range(len(tensors)) if _KINDS[i] == kind):
                old = in_use(tensors[i])
                new = tensors[i].new_empty((slots, *tensors[i].shape[1:]))
                torch.index_select(old, 0, places, out=new[: len(places)])
                tensors[i] = new
        self._slots[kind] = slots


def mix_in_torch(mixer: Recurrent | ShortConvolution, given: Tensor) -> Tensor:
    """The kernels' twin, for one sequence: the convolution, and any recurrence before its norm."""
    given = given.float()
    weight, bias = mixer.filter
    at = mixer.shape.layout if isinstance(mixer, Recurrent) else None
    inputs = given.narrow(1, at.channels if at else 0, len(weight))
    windows = functional.pad(inputs, (0, 0, weight.shape[-1] - 1, 0)).unfold(0, weight.shape[-1], 1)
    channels = (windows * weight[:, 0]).sum(-1) + (0 if bias is None else bias)
    if not (isinstance(mixer, Recurrent) and at):
        return channels
    shape = mixer.shape
    channels = functional.silu(channels)
    query, key = (
        channels.narrow(1, first, shape.keys)
        .unflatten(1, (-1, shape.key_size))
        .repeat_interleave(shape.heads // shape.key_heads, 1)
        for first in (at.query, at.key)
    )
    value = channels.narrow(1, at.value, shape.values).unflatten(1, (shape.heads, -1))
    steps, strengths = (given.narrow(1, first, shape.heads) for first in (at.step, at.strength))
    steps = functional.softplus(steps + mixer.step_biases).clamp(mixer.least_step, mixer.most_step)
    if shape.is_delta_rule:
        query, key = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (query, key))
        query = query / shape.key_size**0.5
    state = given.new_zeros((shape.heads, shape.key_size, shape.value_size))
    outputs = []
    for q, k, v, step, strength in zip(query, key, value, steps, strengths.sigmoid(), strict=True):
        state = state * (-mixer.log_rates.float().exp() * step).exp()[:, None, None]
        update = step[:, None] * v
        if shape.is_delta_rule:
            update = strength[:, None] * (v - (k[..., None] * state).sum(1))
        state = state + k[..., None] * update[:, None]
        skipped = 0 if mixer.skips is None else mixer.skips[:, None] * v
        outputs.append((q[..., None] * state).sum(1) + skipped)
    return torch.stack(outputs).flatten(1)
