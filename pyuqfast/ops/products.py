"""Matrix products, by the native kernel or by torch's, whichever is faster for their shape."""

import functools
import math

import torch
from torch import Tensor

from pyuqfast import _C

_THIN_ROWS = 128  # up to here, torch spends much of a product on repacking the weights


@functools.cache
def most_native_rows(dtype: torch.dtype) -> float:
    """torch's wide product wins where it can use matrix units or vectors that ours does not."""
    if dtype == torch.float32:
        torch_is_faster = _C.build_info()["cpu_isa"] == "baseline"
    elif dtype == torch.bfloat16 and _C.build_info()["cpu_bf16_dot"]:
        torch_is_faster = torch.cpu._is_amx_tile_supported()  # noqa: SLF001
    else:  # without the processor's help, it multiplies these at an eighth of the speed
        probe = f"_is_mkldnn_{'bf16' if dtype == torch.bfloat16 else 'fp16'}_supported"
        torch_is_faster = (
            torch.backends.mkldnn.is_available() and getattr(torch.ops.mkldnn, probe)()
        )
    return _THIN_ROWS if torch_is_faster else math.inf


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> None:
    """``out = x @ weight.T + bias``, for matrices.

    `out` may be in float32 whatever `x` is in. If `x` is in float32, `weight` may have 16 bits.
    """
    is_dense = weight.numel() and (weight.is_contiguous() or weight.T.is_contiguous())
    if x.is_cpu and is_dense and len(x) <= most_native_rows(x.dtype):
        dense_bias = None if bias is None else bias.contiguous()
        _C.linear(x.contiguous(), [weight], [dense_bias], [out], "")
    elif out.dtype != x.dtype:
        out.copy_(torch.nn.functional.linear(x, weight, bias))
    elif bias is None:
        torch.mm(x, weight.to(x.dtype).T, out=out)
    else:
        torch.addmm(bias, x, weight.to(x.dtype).T, out=out)


def add_product(sums: Tensor, a: Tensor, b: Tensor) -> None:
    """``sums += a @ b``, where `sums` is float32."""
    if a.dtype == sums.dtype:
        sums.addmm_(a, b)
    else:
        sums += a @ b
