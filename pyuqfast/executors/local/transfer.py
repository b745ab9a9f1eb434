"""Host-to-device copies that do not make the host wait."""

from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Tensor


def to_device(values: Any, device: torch.device, dtype: DTypeLike = np.int64) -> Tensor:
    tensor = torch.from_numpy(np.asarray(values, dtype=dtype))
    if device.type == "cuda":
        # A copy from pageable memory may wait for the stream.
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
