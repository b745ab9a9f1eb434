"""Repacks the GGUF types that have no kernel, with no loss: see csrc/cpu/levels.h."""

import gguf
import torch
from torch import Tensor

from pyuqfast import _C
from pyuqfast.engine.kernels.quantised import FORMATS, Quantised
from pyuqfast.errors import ModelFileError

# In each type, 16 neighbouring weights are one scale times these integers, with either sign.
OF_TYPES = {
    **dict.fromkeys(["IQ1_S", "IQ1_M"], (1, 7, 9)),
    **dict.fromkeys(["IQ2_XXS", "IQ2_XS", "IQ2_S"], (8, 25, 43)),
    "IQ3_XXS": (2, 6, 10, 14, 18, 22, 26, 31),
    "IQ3_S": (1, 3, 5, 7, 9, 11, 13, 15),
    **dict.fromkeys(["TQ1_0", "TQ2_0"], (0, 1, 2)),
    "NVFP4": (0, 1, 2, 3, 4, 6, 8, 12),
}
_BYTES_AT_ONCE = 1 << 18  # of the file, so that the expanded values stay small


def repacked(rows: Tensor, kind: gguf.GGMLQuantizationType) -> Quantised:
    """`rows` are a matrix's bytes, as [outputs, bytes]."""
    sizes = torch.tensor(OF_TYPES[kind.name], dtype=torch.int8)
    signed = torch.cat([sizes, -sizes])
    levels = signed[torch.arange(16) % len(signed)].view(torch.uint8)
    own_size, own_bytes = gguf.GGML_QUANT_SIZES[kind]
    size, size_in_bytes = FORMATS["LEVELS"]
    blocks = rows.shape[1] // own_bytes * own_size // size
    packed = rows.new_empty((len(rows), blocks * size_in_bytes))
    step = max(_BYTES_AT_ONCE // rows.shape[1], 1)
    for some, target in zip(rows.split(step), packed.split(step), strict=True):
        values = torch.from_numpy(gguf.dequantize(some.numpy(), kind))
        if not _C.pack_levels(values, levels, target):
            raise ModelFileError(
                f"A weight of the type {kind.name} holds values that it cannot have: the file is "
                "damaged, so download it again."
            )
    return Quantised(packed, "LEVELS", levels=levels)
