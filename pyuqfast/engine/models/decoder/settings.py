"""A model's config, read as its family reads it."""

from typing import Any

from pyuqfast.engine.kernels.spec import Norm
from pyuqfast.engine.models.decoder.families import FAMILIES
from pyuqfast.engine.models.decoder.tensors import Tensors
from pyuqfast.errors import UnsupportedModelError

_ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu2": "squared_relu",
}
_CLAMPED_SILU = {"swiglu_alpha": 1.702, "swiglu_limit": 7.0}  # as the kernel has them


class Settings:
    def __init__(self, config: Any) -> None:
        self.config = config
        self.family = FAMILIES[config.model_type]
        self.epsilon: float = getattr(config, self.family.epsilon)
        self.activation = self._activation()

    def _activation(self) -> str:
        if self.family.has_clamped_experts:
            if any(getattr(self.config, name, x) != x for name, x in _CLAMPED_SILU.items()):
                raise UnsupportedModelError("our decoder has no kernel for its experts' limits")
            return "clamped_silu"
        name = getattr(self.config, self.family.activation, "silu")
        if name not in _ACTIVATIONS:
            raise UnsupportedModelError(f"our decoder has no kernel for the activation {name}")
        return _ACTIVATIONS[name]

    def multiplier(self, kind: str) -> float:
        return getattr(self.config, f"{kind}_multiplier") if self.family.has_multipliers else 1.0

    def norm(self, tensors: Tensors, *names: str) -> Norm:
        """Return the first of these norms that the tensors have."""
        name = tensors.find(*names) or names[-1]
        return Norm(tensors.plain(f"{name}.weight"), self.epsilon, self.family.norm_offset)

    def optional_norm(self, tensors: Tensors, *names: str) -> Norm | None:
        return self.norm(tensors, *names) if tensors.find(*names) else None
