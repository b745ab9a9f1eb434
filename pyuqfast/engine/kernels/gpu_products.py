"""Products on a GPU, whose weights stay quantised.

A matrix is expanded into scratch memory just before cuBLAS or the grouped kernel multiplies it.
Only FP8 with few rows is read as it is, since there the time goes to reading the weights.
"""

import torch
from torch import Tensor

from pyuqfast.engine.kernels import expand_kernel
from pyuqfast.engine.kernels.expert_kernel import Groups
from pyuqfast.engine.kernels.quantised import Quantised
from pyuqfast.engine.kernels.spec import Weight

_MOST_ROWS_IN_FP8 = 128  # for each expert
_MOST_SCRATCH = 1 << 26  # numbers of a dense matrix. A head is expanded in parts.


def linear(x: Tensor, weight: Weight, bias: Tensor | None = None) -> Tensor:
    """Equal to ``torch.nn.functional.linear``."""
    if not isinstance(weight, Quantised):
        return torch.nn.functional.linear(x, weight, bias)
    rows = x.reshape(-1, x.shape[-1])
    outputs, inputs = weight.shape
    if not len(rows):
        return x.new_empty((*x.shape[:-1], outputs))
    if _is_read_as_it_is(weight, len(rows)):
        return Groups.of_one(rows).product(rows, weight, bias).view(*x.shape[:-1], outputs)
    step = max(_MOST_SCRATCH // inputs // 128, 1) * 128  # so that every part is aligned
    scratch = x.new_empty((min(step, outputs), inputs))
    parts = []
    for first in range(0, outputs, step):
        some = slice(first, first + step)
        part = weight.rows(some)
        expand_kernel.expand(part, matrix := scratch[: len(part)])
        parts.append(torch.nn.functional.linear(x, matrix, None if bias is None else bias[some]))
    return parts[0] if len(parts) == 1 else torch.cat(parts, -1)


def grouped(groups: Groups, x: Tensor, weight: Weight, bias: Tensor | None = None) -> Tensor:
    """As `Groups.product`, for a weight in any format."""
    experts = len(groups.starts) - 1
    if isinstance(weight, Quantised) and not _is_read_as_it_is(
        weight, len(groups.order) // experts
    ):
        scratch = x.new_empty(weight.shape)
        expand_kernel.expand(weight, scratch, groups.starts)
        weight = scratch.unflatten(0, (experts, -1))
    return groups.product(x, weight, bias)


def _is_read_as_it_is(weight: Quantised, rows: int) -> bool:
    return weight.format == "FP8" and rows <= _MOST_ROWS_IN_FP8
