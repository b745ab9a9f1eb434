"""What the native module was built with."""

from typing import Any

from pyuqfast import _C


def build_info() -> dict[str, Any]:
    """Describe the native module.

    ``cpu_isa`` is the instruction set in use, ``cpu_isas`` are those that this processor offers,
    ``cpu_build`` and ``cpu_builds`` also tell apart the extensions for integer products,
    and ``cpu_bf16_dot`` says whether bfloat16 dot products are in use. ``cuda_architectures`` is
    empty for a build without CUDA.
    """
    return _C.build_info()
