"""A transformers model whose weights stay as their file has them.

Our decoder reads those weights itself. These modules serve the load-time trial and the other
backends, and expand no more than a block of a weight at a time.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from pyuqfast.engine.device import device_of
from pyuqfast.engine.kernels import checks
from pyuqfast.engine.kernels.quantised import Quantised
from pyuqfast.engine.kernels.spec import Stored, Weight
from pyuqfast.engine.models import linear, stored_experts
from pyuqfast.engine.models.decoder.families import FAMILIES
from pyuqfast.errors import ModelFileError

ORIGIN = "pyuqfast_origin"  # a model's attribute


class Origin(NamedTuple):
    """What a model was made from, which is the same on every device and in every dtype."""

    tensors: list[Tensor]
    formats: str  # in words
    quantize: str | None = None  # the option that it was loaded with


class StoredLinear(nn.Module):
    def __init__(self, weight: Stored, bias: nn.Parameter | None) -> None:
        super().__init__()
        self.weight = weight
        self.bias = bias
        # On the weight's device, since a CUDA graph can hold no transfer.
        first = weight.parts[0]
        device = first.data.device
        _, rows, columns = weight
        self._inputs = None if columns is None else columns.argsort().to(device)
        self._outputs = None if rows is None else rows.to(device)

    def forward(self, x: Tensor) -> Tensor:
        x = x if self._inputs is None else x.index_select(-1, self._inputs)
        y = torch.cat([linear.product(x, part) for part in self.weight.parts], -1)
        y = y if self._outputs is None else y.index_select(-1, self._outputs)
        return y if self.bias is None else y + self.bias


class StoredEmbedding(nn.Module):
    def __init__(self, weight: Weight, dtype: torch.dtype, scale: Tensor | None) -> None:
        super().__init__()
        self.weight = weight
        self._dtype = dtype
        self._scale = scale  # Gemma scales its embeddings.

    def forward(self, tokens: Tensor) -> Tensor:
        if isinstance(self.weight, Quantised):
            rows = self.weight.expanded(self._dtype, tokens)
        else:
            rows = nn.functional.embedding(tokens, self.weight).to(self._dtype)
        return rows if self._scale is None else rows * self._scale.to(self._dtype)


def empty_model(
    config: Any, dtype: torch.dtype, auto: Any = AutoModelForCausalLM, attention: str | None = None
) -> Any:
    """Build a model that has its buffers, and parameters that hold nothing yet."""
    if attention is None and getattr(config, "attn_logit_softcapping", None):
        attention = "eager"  # The default would drop Gemma 2's soft cap.
    with torch.device("meta"):
        model = auto.from_config(config, dtype=dtype, attn_implementation=attention)
    _compute_buffers(model, model)
    return model.eval()


def _compute_buffers(module: nn.Module, owner: Any) -> None:
    owner = module if isinstance(module, PreTrainedModel) else owner
    if buffers := dict(module.named_buffers(recurse=False)):
        for name, buffer in buffers.items():
            setattr(module, name, torch.empty_like(buffer, device="cpu"))
        owner._init_weights(module)  # noqa: SLF001 (as from_pretrained does)
    for child in module.children():
        _compute_buffers(child, owner)


def is_of_a_known_family(config: Any) -> bool:
    return config.get_text_config().model_type in FAMILIES


def has_stored_form(module: nn.Module, config: Any) -> bool:
    """Whether one of the modules above can take this one's place."""
    if isinstance(module, nn.Embedding):
        is_scaled = isinstance(getattr(module, "embed_scale", None), Tensor)
        return type(module) is nn.Embedding or is_scaled
    if stored_experts.are_experts(module):
        return is_of_a_known_family(config)  # Other families lay out their experts in other ways.
    return type(module) is nn.Linear


def fill(
    model: Any,
    read: Callable[[str], Stored | None],
    name: str,
    device: torch.device,
    *,
    keeps_formats: bool,
) -> None:
    """Give each parameter and saved buffer its values, which `read` finds by its name."""
    dtype = model.dtype
    for path, buffer in saved_buffers(model).items():
        (values,) = _checked(read(path), buffer, path, name).parts
        buffer.copy_(_as_tensor(values, buffer.dtype).view(buffer.shape))
    head = model.get_output_embeddings()
    is_tied = head.weight is model.get_input_embeddings().weight and head.bias is None
    for path, module in list(model.named_modules()):
        empty = dict(module.named_parameters(recurse=False))
        if not empty or (is_tied and module is head):
            continue
        found = {
            own: _checked(read(f"{path}.{own}".lstrip(".")), x, f"{path}.{own}", name)
            for own, x in empty.items()
        }
        if isinstance(module, Conv1D) and isinstance(found["weight"].parts[0], Quantised):
            module = nn.Linear(module.nx, module.nf, device="meta")  # as it was quantised
            empty = dict(module.named_parameters())
            model.set_submodule(path, module)
        kept = [x for x in ("weight", *stored_experts.WEIGHTS) if x in found]
        may_keep = keeps_formats and has_stored_form(module, model.config)
        if not may_keep or all(_fits_a_parameter(found[x], dtype, device) for x in kept):
            kept = []
        for own in found.keys() - kept:
            values = _expanded(found[own], module, own, dtype).to(device)
            setattr(module, own, nn.Parameter(values, requires_grad=False))
        if kept:
            weights = {own: _moved(found[own], dtype, device) for own in kept}
            model.set_submodule(path, _stored_form(module, weights, dtype))
    embedding = model.get_input_embeddings()
    if is_tied and isinstance(embedding, StoredEmbedding):
        model.set_output_embeddings(StoredLinear(Stored([embedding.weight]), None))
    elif is_tied:
        head.weight = embedding.weight
    model.to(device)
    if device.type == "cuda":
        checks.require_expansion(quantised_weights(model), device, dtype)


def quantised_weights(model: nn.Module) -> list[Quantised]:
    held = [value for module in model.modules() for value in vars(module).values()]
    parts = [part for weight in held if isinstance(weight, Stored) for part in weight.parts]
    return [weight for weight in [*held, *parts] if isinstance(weight, Quantised)]


def saved_buffers(model: nn.Module) -> dict[str, Tensor]:
    """Return the buffers that a checkpoint holds."""
    return {
        f"{path}.{name}".lstrip("."): buffer
        for path, module in model.named_modules()
        for name, buffer in module.named_buffers(recurse=False)
        if name not in vars(module)["_non_persistent_buffers_set"]
    }


def _stored_form(module: Any, weights: dict[str, Stored], dtype: torch.dtype) -> nn.Module:
    if isinstance(module, nn.Linear):
        return StoredLinear(weights["weight"], module.bias)
    if isinstance(module, nn.Embedding):
        (table,) = weights["weight"].parts
        return StoredEmbedding(table, dtype, getattr(module, "embed_scale", None))
    return stored_experts.StoredExperts(weights, module)


def is_widened(own: torch.dtype, dtype: torch.dtype, device: torch.device) -> bool:
    """Whether weights of their `own` dtype stay so, and the products widen them to `dtype`."""
    return own.itemsize == 2 and dtype == torch.float32 and device_of(device).widens_weights


def _fits_a_parameter(weight: Stored, dtype: torch.dtype, device: torch.device) -> bool:
    first = weight.parts[0]
    is_narrow = isinstance(first, Tensor) and is_widened(first.dtype, dtype, device)
    return weight.is_plain and not is_narrow


def note_origin(
    model: Any, name: str, tensors: list[Tensor], formats: str, quantize: str | None = None
) -> None:
    model.name_or_path = name
    vars(model)[ORIGIN] = Origin(tensors, formats, quantize)


def _checked(weight: Stored | None, empty: Tensor, own_name: str, name: str) -> Stored:
    if weight is None:
        raise ModelFileError(f"{name} lacks the weight {own_name}: give a whole checkpoint.")
    if (count := sum(math.prod(part.shape) for part in weight.parts)) != empty.numel():
        raise ModelFileError(
            f"{name} has {count:,} numbers for {own_name}, and its settings say {empty.numel():,}."
        )
    return weight


def _as_tensor(weight: Weight, dtype: torch.dtype) -> Tensor:
    return weight.expanded(dtype) if isinstance(weight, Quantised) else weight.to(dtype)


def _expanded(weight: Stored, module: nn.Module, name: str, dtype: torch.dtype) -> Tensor:
    """Return the module's parameter. A plain weight in this dtype and in order is not copied."""
    empty = getattr(module, name)
    is_transposed = stored_experts.is_transposed(module, name)
    shape = empty.mT.shape if is_transposed else empty.shape
    parts = [_as_tensor(part, dtype) for part in weight.parts]
    if len(parts) > 1 and name.endswith("bias"):
        parts = [stored_experts.joined(module, parts, -1)]
    elif len(parts) > 1:
        matrices = [part.view(*shape[:-2], -1, shape[-1]) for part in parts]
        parts = [stored_experts.joined(module, matrices, -2)]
    values = parts[0].view(shape)
    if is_transposed:
        return values.mT.contiguous()
    values = values if weight.row_order is None else values[weight.row_order]
    return values if weight.column_order is None else values[..., weight.column_order]


def _moved(weight: Stored, dtype: torch.dtype, device: torch.device) -> Stored:
    def moved(part: Weight) -> Weight:
        if isinstance(part, Quantised):
            return part.to(device)
        if is_widened(part.dtype, dtype, device):
            return part.detach()
        return part.detach().to(device, dtype)

    return weight._replace(parts=[moved(part) for part in weight.parts])
