"""Draws that depend on what the path has written: under a grammar, or with penalties."""

import math
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pyuqfast.engine.grammar import Guide
from pyuqfast.engine.local.backend import Arrays
from pyuqfast.engine.local.readout import DRAWN, Draw, Values, picked


class Steering(NamedTuple):
    """The state of one path, or of a draft that goes on from it."""

    guide: Guide | None
    counts: Counter[int] | None  # of its tokens, if there are penalties

    def after(self, token: int) -> "Steering":
        """A draft that the grammar rules out is never kept, so it may have any state."""
        guide, counts = self
        if counts is not None:
            counts = counts.copy()
            counts[token] += 1
        return Steering(guide.after(token) if guide and guide.allows(token) else guide, counts)


@dataclass(frozen=True)
class SteeredDraw:
    """A `Draw` whose argument is a place in `steps`, which has its quantile and its steering."""

    draw: Draw
    has_masks: bool
    penalties: tuple[float, float]  # for a token's presence, and for each time it is there
    steps: list[tuple[float, Steering]] = field(compare=False)

    def arrays(self, rows: NDArray[np.int64], places: Values) -> Arrays:
        quantiles, states = zip(*(self.steps[int(place)] for place in places), strict=True)
        masks = bytearray().join(state.guide.mask for state in states if state.guide)
        counted = [(i, *pair) for i, s in enumerate(states) for pair in (s.counts or {}).items()]
        reads, tokens, counts = np.array(counted, np.int64).reshape(-1, 3).T.copy()
        amounts = (-self.penalties[0] - self.penalties[1] * counts).astype(np.float32)
        own = self.draw.arrays(np.arange(len(rows)), np.array(quantiles))
        return [rows, np.frombuffer(masks, np.uint8), reads, tokens, amounts, *own]

    def __call__(self, logits: Tensor, rows: Tensor, *arrays: Tensor) -> dict[int, Tensor]:
        masks, reads, tokens, amounts, *own = arrays
        steered = logits.index_select(0, rows).float()  # a copy, since other reads may share a row
        size = steered.shape[1]
        if len(amounts):
            steered.view(-1).index_add_(0, reads * size + tokens, amounts)
        if self.has_masks:
            bits = 1 << torch.arange(8, dtype=torch.uint8, device=masks.device)
            barred = (masks.view(len(rows), -1, 1) & bits).flatten(1) == 0
            steered.masked_fill_(barred[:, :size], -math.inf)
        columns = replace(self.draw, with_stats=False)(steered, *own)
        if self.draw.with_stats:  # which are the model's own
            columns |= picked(logits, rows, columns[DRAWN].clamp(min=0), True)
        return columns
