"""gpt-oss's checkpoints, whose experts are in MXFP4. They stay where they lie in the files."""

import copy
from typing import Any

import torch
from torch import Tensor

from pyuqfast.engine.kernels.quantised import FORMATS, Quantised
from pyuqfast.engine.kernels.spec import Stored
from pyuqfast.engine.models import stored, stored_experts, unused_weights
from pyuqfast.errors import ModelFileError

_FORMAT = "MXFP4_APART"


def is_ours(config: Any, device: torch.device) -> bool:
    """On a GPU, transformers has kernels of its own for them."""
    how = getattr(config, "quantization_config", None) or {}
    is_mxfp4 = config.model_type == "gpt_oss" and how.get("quant_method") == "mxfp4"
    return is_mxfp4 and device.type == "cpu"


def load(name: str, config: Any, tensors: dict[str, Tensor], dtype: torch.dtype) -> Any:
    """`tensors` are those of the mapped files."""
    config = copy.deepcopy(config)
    del config.quantization_config
    model = stored.empty_model(config, dtype)
    unread = dict(tensors)

    def read(key: str) -> Stored | None:
        if key in unread:
            values = unread.pop(key)
            return Stored([values.mT if key.endswith(stored_experts.WEIGHTS) else values])
        blocks = unread.pop(f"{key}_blocks", None)
        exponents = unread.pop(f"{key}_scales", None)
        if blocks is None or exponents is None:
            return None
        _, block_bytes = FORMATS[_FORMAT]
        are_bytes = blocks.dtype == exponents.dtype == torch.uint8
        if not are_bytes or blocks.shape != (*exponents.shape, block_bytes):
            raise ModelFileError(f"{key}_scales in {name} does not fit its blocks.")
        rows = blocks.flatten(-2).flatten(0, -2)
        return Stored([Quantised(rows, _FORMAT, exponents.flatten(0, -2))])

    stored.fill(model, read, name, torch.device("cpu"), keeps_formats=True)
    unused_weights.refuse(name, unread, config)
    in_order = [tensors[key] for key in sorted(tensors)]
    stored.note_origin(model, name, in_order, "experts in MXFP4, mapped")
    return model
