"""The experts' products as one grouped product, in Triton.

A pair is a token and one of the experts that it chose. The device sorts the pairs by expert, and a
program finds its expert's range there. So the host never waits, and a CUDA graph can hold it.
"""

from typing import NamedTuple, Self

import torch
import triton
import triton.language as tl
from torch import Tensor

from pyuqfast.engine.kernels.operators import operator
from pyuqfast.engine.kernels.quantised import Quantised


@triton.jit
def grouped_kernel(
    x, weight, scales, bias, output, order, starts, expert_stride, output_stride, input_stride,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, PAIRS_PER_ROW: tl.constexpr, BIASED: tl.constexpr,
    SCALE_WIDTH: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr, BLOCK_OUTPUTS: tl.constexpr, BLOCK_INPUTS: tl.constexpr,
):  # fmt: skip
    """Multiply rows by their experts. With a SCALE_WIDTH, the weight is FP8 in scaled blocks."""
    expert = tl.program_id(2).to(tl.int64)
    n = tl.program_id(1) * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)[None, :]
    columns = weight + expert * expert_stride + n * output_stride
    start = tl.load(starts + expert)
    end = tl.load(starts + expert + 1)
    for first in range(
        start + tl.program_id(0) * BLOCK_PAIRS, end, tl.num_programs(0) * BLOCK_PAIRS
    ):
        place = first + tl.arange(0, BLOCK_PAIRS)[:, None]
        pair = tl.load(order + place, place < end, other=0)
        rows = x + pair // PAIRS_PER_ROW * INPUTS
        sums = tl.zeros([BLOCK_PAIRS, BLOCK_OUTPUTS], tl.float32)
        for depth in range(0, INPUTS, BLOCK_INPUTS):
            k = depth + tl.arange(0, BLOCK_INPUTS)
            a = tl.load(rows + k[None, :], k[None, :] < INPUTS, other=0.0)
            real = (k[:, None] < INPUTS) & (n < OUTPUTS)
            b = tl.load(columns + k[:, None] * input_stride, real, other=0)
            if SCALE_WIDTH:
                # Ampere has no FP8. In float16's fields, its bits are 2^-8 of its value.
                bits = b.to(tl.uint16)
                bits = ((bits & 0x7F) << 7) | ((bits & 0x80) << 8)
                values = bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32).to(a.dtype)
                at = (expert * OUTPUTS + n) * tl.cdiv(INPUTS, SCALE_WIDTH) + depth // SCALE_WIDTH
                scale = 256 * tl.load(scales + at, n < OUTPUTS, other=0.0)
                sums += tl.dot(a, values, input_precision="ieee") * scale
            else:
                sums = tl.dot(a, b, sums, input_precision="ieee")
        if BIASED:
            sums += tl.load(bias + expert * OUTPUTS + n, n < OUTPUTS, other=0.0).to(tl.float32)
        wanted = (place < end) & (n < OUTPUTS)
        tl.store(output + pair * OUTPUTS + n, sums.to(output.dtype.element_ty), wanted)


@operator(
    "_grouped(Tensor x, Tensor weight, Tensor? scales, int scale_width, Tensor? bias,"
    " Tensor(a!) output, Tensor order, Tensor starts) -> ()"
)
def _grouped(
    x: Tensor, weight: Tensor, scales: Tensor | None, scale_width: int, bias: Tensor | None,
    output: Tensor, order: Tensor, starts: Tensor,
) -> None:  # fmt: skip
    experts, outputs, inputs = weight.shape
    typical = triton.cdiv(len(order), experts)
    is_exact = x.dtype == torch.float32
    # With few pairs for each expert, the time goes to reading the weights, in many small programs.
    pairs, columns = (16, 64) if typical <= 16 or is_exact else (64, 64 if scale_width else 128)
    grouped_kernel[triton.cdiv(typical, pairs), triton.cdiv(outputs, columns), experts](
        x, weight, scales, bias, output, order, starts, *weight.stride(),
        inputs, outputs, len(order) // len(x), bias is not None, scale_width, pairs, columns,
        32 if is_exact or scale_width % 64 else 64, num_warps=4, num_stages=3,
    )  # fmt: skip


class Groups(NamedTuple):
    order: Tensor  # the pairs, sorted by expert
    starts: Tensor  # [experts + 1]: where each expert's begin

    @classmethod
    def of(cls, chosen: Tensor, experts: int) -> Self:
        """`chosen` is [tokens, top k]."""
        ranked, order = chosen.flatten().sort()
        numbers = torch.arange(experts + 1, device=chosen.device)
        return cls(order, torch.searchsorted(ranked, numbers))

    @classmethod
    def of_one(cls, x: Tensor) -> Self:
        """Group the rows for a dense FP8 layer, which is one expert that every row chose."""
        ends = torch.arange(0, len(x) + 1, len(x), device=x.device)
        return cls(torch.arange(len(x), device=x.device), ends)

    def product(self, x: Tensor, weight: Tensor | Quantised, bias: Tensor | None = None) -> Tensor:
        """Return ``x @ weight[expert].T + bias[expert]`` for each pair, as [pairs, outputs].

        `x` has a row for each token, or for each pair.
        """
        scales = None
        scale_width = 0
        if isinstance(weight, Quantised):
            scales = weight.scales
            scale_width = weight.scale_width
            weight = weight.data.unflatten(0, (len(self.starts) - 1, -1))
        output = x.new_empty((len(self.order), weight.shape[1]))
        _grouped(x.contiguous(), weight, scales, scale_width, bias, output, *self)
        return output

    @staticmethod
    def weighted_sum(rows: Tensor, weights: Tensor) -> Tensor:
        """Add up the rows of each token's pairs. `weights` is [tokens, top k]."""
        return (weights.to(rows.dtype)[:, None] @ rows.unflatten(0, weights.shape))[:, 0]
