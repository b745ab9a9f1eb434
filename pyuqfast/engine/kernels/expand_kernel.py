"""Expands a quantised matrix on a GPU, in Triton. csrc/cpu/formats.h reads the same layouts.

Each function gives weight `j` of the block that begins at the pointer `b`.
"""

import struct

import triton
import triton.language as tl
from torch import Tensor

from pyuqfast.engine.kernels.operators import operator
from pyuqfast.engine.kernels.quantised import FORMATS, Quantised

_BLOCK_ROWS = 4
_BLOCK_COLUMNS = 256
_IQ4_LEVELS = -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113
_DOUBLED_FP4_LEVELS = 0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12
_LEVELS = {
    **dict.fromkeys(["IQ4_NL", "IQ4_XS"], _IQ4_LEVELS),
    **dict.fromkeys(["MXFP4", "MXFP4_APART"], _DOUBLED_FP4_LEVELS),
}


@triton.jit
def bits(at, first, COUNT: tl.constexpr):
    return (tl.load(at).to(tl.int32) >> first) & ((1 << COUNT) - 1)


@triton.jit
def signed(at):
    return tl.load(at).to(tl.int8, bitcast=True).to(tl.float32)


@triton.jit
def half(at):
    both = bits(at, 0, 8) | (bits(at + 1, 0, 8) << 8)
    return both.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def nibble(at, j):
    """Of 32 codes in 16 bytes, whose low four bits are the first half of them."""
    return bits(at + j % 16, j % 32 // 16 * 4, 4)


@triton.jit
def level(code, first, second, third, fourth):
    """Each of the four words holds four of the signed levels."""
    word = tl.where(code < 8, tl.where(code < 4, first, second), tl.where(code < 12, third, fourth))
    return ((word << (24 - code % 4 * 8)) >> 24).to(tl.float32)


@triton.jit
def halved_power(exponent):
    power = tl.where(exponent < 2, (exponent + 1) << 21, (exponent - 1) << 23)
    return power.to(tl.float32, bitcast=True)


@triton.jit
def small_block(b, j, BYTES: tl.constexpr, FIFTHS: tl.constexpr, OFFSET: tl.constexpr):
    """Q4_0, Q4_1, Q5_0 and Q5_1."""
    code = nibble(b + BYTES - 16, j)
    if FIFTHS:
        code |= bits(b + BYTES - 20 + j // 8, j % 8, 1) << 4
    centre: tl.constexpr = 16 if FIFTHS else 8
    return code * half(b) + half(b + 2) if OFFSET else (code - centre) * half(b)


@triton.jit
def q4_k_or_q5_k(b, j, FIFTHS: tl.constexpr):
    group = j // 32
    header = b + 4 + group % 4
    late_scale = bits(header + 8, 0, 4) | (bits(header, 6, 2) << 4)
    late_minimum = bits(header + 8, 4, 4) | (bits(header + 4, 6, 2) << 4)
    scale = tl.where(group < 4, bits(header, 0, 6), late_scale)
    minimum = tl.where(group < 4, bits(header + 4, 0, 6), late_minimum)
    code = bits(b + (48 if FIFTHS else 16) + group // 2 * 32 + j % 32, group % 2 * 4, 4)
    if FIFTHS:
        code |= bits(b + 16 + j % 32, group, 1) << 4
    return code * (scale * half(b)) - minimum * half(b + 2)


@triton.jit
def two_bits(at, j):
    """Of 256 codes in 64 bytes, of which each 32 serve four groups."""
    return bits(at + j // 128 * 32 + j % 32, j % 128 // 32 * 2, 2)


@triton.jit
def q6_k(b, j):
    low = bits(b + j // 128 * 64 + j % 64, j % 128 // 64 * 4, 4)
    code = low | (two_bits(b + 128, j) << 4)
    return (code - 32) * (signed(b + 192 + j // 16) * half(b + 208))


@triton.jit
def q2_k(b, j):
    scale = bits(b + j // 16, 0, 4) * half(b + 80)
    return two_bits(b + 16, j) * scale - bits(b + j // 16, 4, 4) * half(b + 82)


@triton.jit
def q3_k(b, j):
    run = j // 16
    scale = bits(b + 96 + run % 8, run // 8 * 4, 4) | (
        bits(b + 104 + run % 4, run // 4 * 2, 2) << 4
    )
    code = two_bits(b + 32, j) | (bits(b + j % 32, j // 32, 1) << 2)
    return (code - 4) * ((scale - 32) * half(b + 108))


@triton.jit
def iq4_xs_scale(b, group):
    low = bits(b + 4 + group // 2, group % 2 * 4, 4)
    high = bits(b + 2 + group // 4, group % 4 * 2, 2)
    return ((low | (high << 4)) - 32) * half(b)


@triton.jit
def fp8(at):
    """Ampere has no FP8. In float16's fields, its bits are 2^-8 of its value."""
    fields = (bits(at, 0, 7) << 7) | (bits(at, 7, 1) << 15)
    return 256 * fields.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit(do_not_specialize=["rows", "expert_rows", "first", "second", "third", "fourth"])
def expand_kernel(
    data, scales, starts, output, rows, expert_rows, first, second, third, fourth,
    FORMAT: tl.constexpr, SIZE: tl.constexpr, BYTES: tl.constexpr, COLUMNS: tl.constexpr,
    SCALE_WIDTH: tl.constexpr, SKIPS: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    # Spare lanes repeat the last row and the last column, so no load needs a mask.
    own_row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    own_column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    row = tl.minimum(own_row, rows - 1)
    column = tl.minimum(own_column, COLUMNS - 1)
    is_wanted = True
    if SKIPS:
        is_wanted = tl.load(starts + tl.min(row) // expert_rows) < tl.load(
            starts + tl.max(row) // expert_rows + 1
        )
    if is_wanted:
        b = data + (row * (COLUMNS // SIZE) + column // SIZE) * BYTES
        j = column % SIZE
        if FORMAT == "FP8":
            at = row * tl.cdiv(COLUMNS, SCALE_WIDTH) + column // SCALE_WIDTH
            value = fp8(b + j) * tl.load(scales + at)
        elif FORMAT == "Q8_0":
            value = signed(b + 2 + j) * half(b)
        elif FORMAT == "Q4_K":
            value = q4_k_or_q5_k(b, j, False)
        elif FORMAT == "Q5_K":
            value = q4_k_or_q5_k(b, j, True)
        elif FORMAT == "Q6_K":
            value = q6_k(b, j)
        elif FORMAT == "Q2_K":
            value = q2_k(b, j)
        elif FORMAT == "Q3_K":
            value = q3_k(b, j)
        elif FORMAT == "IQ4_NL":
            value = level(nibble(b + 2, j), first, second, third, fourth) * half(b)
        elif FORMAT == "IQ4_XS":
            code = nibble(b + 8 + j // 32 * 16, j)
            value = level(code, first, second, third, fourth) * iq4_xs_scale(b, j // 32)
        elif FORMAT == "MXFP4":
            power = halved_power(bits(b, 0, 8))
            value = level(nibble(b + 1, j), first, second, third, fourth) * power
        elif FORMAT == "MXFP4_APART":
            power = halved_power(bits(scales + row * (COLUMNS // SIZE) + column // SIZE, 0, 8))
            value = level(bits(b + j // 2, j % 2 * 4, 4), first, second, third, fourth) * power
        elif FORMAT == "LEVELS":
            scale = tl.load((b + j // 16 * 4).to(tl.pointer_type(tl.float32)))
            value = level(nibble(b + 8, j), first, second, third, fourth) * scale
        else:
            value = small_block(b, j, BYTES, BYTES >= 22, BYTES % 4 == 0)
        is_real = (own_row < rows) & (own_column < COLUMNS)
        tl.store(output + row * COLUMNS + column, value.to(output.dtype.element_ty), is_real)


def expand(weight: Quantised, output: Tensor, starts: Tensor | None = None) -> None:
    """With `starts`, which are those of `Groups`, the experts that have no pair are left out."""
    if weight.levels is None:
        levels = struct.pack("16b", *_LEVELS.get(weight.format, [0] * 16))
    else:
        levels = bytes(weight.levels.tolist())
    words = struct.unpack("<4i", levels)
    _expand(weight.data, weight.scales, starts, output, weight.format, weight.scale_width, words)


@operator(
    "_expand(Tensor data, Tensor? scales, Tensor? starts, Tensor(a!) output, str format,"
    " int scale_width, int[] levels) -> ()"
)
def _expand(
    data: Tensor, scales: Tensor | None, starts: Tensor | None, output: Tensor, kind: str,
    scale_width: int, levels: list[int],
) -> None:  # fmt: skip
    rows, columns = output.shape
    expert_rows = rows if starts is None else rows // (len(starts) - 1)
    expand_kernel[triton.cdiv(rows, _BLOCK_ROWS), triton.cdiv(columns, _BLOCK_COLUMNS)](
        data, scales, starts, output, rows, expert_rows, *levels,
        kind, *FORMATS[kind], columns, scale_width, starts is not None, _BLOCK_ROWS, _BLOCK_COLUMNS,
    )  # fmt: skip
