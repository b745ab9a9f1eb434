"""Fills a step's spare rows with guesses at how the paths go on.

A drafted token is a node of the tree, and is drawn after like any other. A draw depends only on its
node and on the quantile of its path at that depth. So where a draw equals the draft, the draw after
that draft is the one that the next step would have made, and the paths do not change.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from pyuqfast import _C
from pyuqfast.engine.models.info import ModelInfo
from pyuqfast.engine.models.linear import is_plain_weight

# The native product puts a row in each lane of a vector, so that many rows cost as much as one.
_LANES = {"avx512": 16, "avx2": 8, "baseline": 4}
# Products stay bound by memory beyond these. float32 has no tensor cores.
_TRITON_ROWS = 64
_TRITON_FLOAT32_ROWS = 32


def default_rows(model: ModelInfo, route: str) -> int:
    """Return the rows that a step has almost for free. A rule sets them, as a timing would vary."""
    # With experts, more rows read more weights. Other libraries' layers have unknown costs.
    has_experts = any(hasattr(module, "experts") for module in model.module.modules())
    if has_experts or route == "torch" or not all(map(is_plain_weight, model.module.parameters())):
        return 0
    if route == "native":
        return _LANES[_C.build_info()["cpu_isa"]]
    return _TRITON_FLOAT32_ROWS if model.dtype == torch.float32 else _TRITON_ROWS


def least_probability(row_cost: float, paths: int) -> float:
    """Return the least probability at which a draft token pays for its row.

    A draft that is kept saves what a token costs without drafts, which is its share of a step.
    """
    step_cost = 1 + row_cost * (paths - 1)
    return row_cost * paths / step_cost


class Drafts(NamedTuple):
    """The rows of one step: each path's tip, and then its drafted nodes. See csrc/cpu/drafter.h."""

    nodes: list[int]
    paths: list[int]
    parents: list[int]
    tokens: list[int]
    depths: list[int]

    def kept(self, drawn: Sequence[int]) -> list[list[int]]:
        """The rows whose draws count, by depth. `drawn` has each row's token."""
        levels: list[list[int]] = []
        last = -1  # a path's rows are together, and its parents come first
        for row, parent in enumerate(self.parents):
            if parent < 0 or (parent == last and self.tokens[row] == drawn[parent]):
                if self.depths[row] == len(levels):
                    levels.append([])
                levels[self.depths[row]].append(row)
                last = row
        return levels
