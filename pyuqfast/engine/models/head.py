"""A model's head as data, so that it can run apart from the trunk."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from pyuqfast import ops
from pyuqfast.engine.device import device_of
from pyuqfast.engine.kernels.quantised import Quantised
from pyuqfast.engine.kernels.spec import Weight
from pyuqfast.engine.kernels.transfer import to_device
from pyuqfast.engine.models import linear
from pyuqfast.engine.models.info import ModelInfo
from pyuqfast.engine.models.stored import StoredLinear
from pyuqfast.engine.models.view import is_hooked, view_of
from pyuqfast.ops.linear import token_stats

IGNORED = -100  # a target that is not scored


class Tap:
    """Replaces the output layer's ``forward``, and keeps the hidden rows that reach it."""

    stand_in: Tensor | None = None  # for the logits; by default there are none

    def __call__(self, hidden: Tensor) -> Tensor:
        self._hidden = hidden
        return hidden[..., :0] if self.stand_in is None else self.stand_in

    def take(self) -> Tensor:
        return vars(self).pop("_hidden")


@dataclass(frozen=True)
class Head:
    """``cap * tanh(scale * (hidden @ weight.T + bias) / cap)``, or without the cap if that is 0."""

    weight: Weight
    bias: Tensor | None
    scale: float
    cap: float
    native: bool

    def __call__(self, hidden: Tensor) -> Tensor:
        if self.native or isinstance(self.weight, Quantised) or self.weight.dtype != hidden.dtype:
            return self.finish(linear.product(hidden, self.weight, self.bias, torch.float32))
        return self.finish(nn.functional.linear(hidden, self.weight, self.bias))

    @property
    def has_fused_op(self) -> bool:
        """On a GPU its many launches would cost more than writing the logits does."""
        is_on_cpu = isinstance(self.weight, Tensor) and self.weight.is_cpu
        return self.native and is_on_cpu and self.scale > 0

    def token_stats(self, hidden: Tensor, targets: Tensor) -> ops.TokenStats:
        """Score targets without the logits. The scale moves outside the cap, as a temperature."""
        assert isinstance(self.weight, Tensor)
        cap = self.cap / self.scale or None
        temperature = 1 / self.scale
        # The public op would refuse a 16-bit weight beside rows in float32.
        return token_stats(hidden, self.weight, targets, self.bias, cap, temperature, IGNORED)

    def finish(self, logits: Tensor) -> Tensor:
        logits = logits if self.scale == 1 else logits.mul_(self.scale)
        return logits.div_(self.cap).tanh_().mul_(self.cap) if self.cap else logits

    def __str__(self) -> str:
        size = " x ".join(f"{n:,}" for n in self.weight.shape)
        bias = "no bias" if self.bias is None else "a bias"
        return f"a weight of {size}, {bias}, scale {self.scale:g}, cap {self.cap or 'none'}"


def describe(model: Any, native: bool) -> Head | None:
    """Describe the model's head as data. Return None if a hook or an adapter needs the logits."""
    layer = model.get_output_embeddings()
    if type(layer) not in (nn.Linear, StoredLinear) or "forward" in vars(layer):
        return None
    path = next(name for name, module in model.named_modules() if module is layer).split(".")
    around = (functools.reduce(getattr, path[:n], model) for n in range(len(path) + 1))
    if any(map(is_hooked, around)):
        return None
    config = model.config.get_text_config()
    scale = getattr(config, "logit_scale", None) or 1 / (getattr(config, "logits_scaling", 0) or 1)
    cap = getattr(config, "final_logit_softcapping", None) or 0.0
    if isinstance(layer, StoredLinear):
        return Head(layer.weight.parts[0], layer.bias, scale, cap, native)
    return Head(layer.weight, layer.bias, scale, cap, native and linear.is_plain(layer))


def detach(view: Any) -> Tap:
    """Make the view stop at its hidden rows."""
    tap = vars(view.get_output_embeddings())["forward"] = Tap()
    return tap


def is_data(model: ModelInfo) -> bool:
    """Whether the model does to a ramp of logits what its `Head` says, and nothing else."""
    view = view_of(model.module)
    if (head := describe(view, native=False)) is None:
        return False
    if not device_of(model.device).has_numbers:
        return True
    ramp = torch.linspace(-300, 300, len(head.weight))[None, None]
    ramp = ramp.to(head.weight if isinstance(head.weight, nn.Parameter) else model.dtype)
    detach(view).stand_in = ramp.clone()
    with model.inference():
        logits = view(input_ids=to_device([[0]], model.device), use_cache=False).logits
    expected = head.finish(ramp).float()
    tolerance = 4 * torch.finfo(ramp.dtype).eps + 1e-6
    return logits.shape == ramp.shape and torch.allclose(logits.float(), expected, tolerance)
