"""What the engine needs to know of a transformers model."""

import inspect
import operator
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from pyuqfast.engine.device import Device, device_of
from pyuqfast.engine.kernels.quantised import Quantised
from pyuqfast.engine.models.stored import StoredLinear
from pyuqfast.engine.models.watch import Watch


class ModelInfo:
    """Reads through to the model, which may be moved, cast or adapted between calls."""

    def __init__(self, model: nn.Module) -> None:
        self.module: Any = getattr(model, "_orig_mod", model)  # inside torch.compile
        modules = self.module.modules() if isinstance(self.module, nn.Module) else ()
        # PEFT wraps the transformers model.
        self._core: Any = next((m for m in modules if isinstance(m, PreTrainedModel)), None)
        if self._core is None:
            raise TypeError(f"model must be a transformers model, not {type(model).__name__}.")
        self.name = type(self._core).__name__
        if self._core.config.is_encoder_decoder:
            raise ValueError(
                f"{self.name} is an encoder-decoder model, and pyuqfast needs a decoder-only one."
            )
        if not self._core.can_generate():
            raise ValueError(
                f"{self.name} does not predict next tokens: load a decoder-only model with "
                "AutoModelForCausalLM."
            )
        self.origin: str = self._core.name_or_path or self.name
        self.config = self._core.config.get_text_config()
        self.keywords = frozenset(inspect.signature(self._core.forward).parameters)
        self.keeps_logits = "logits_to_keep" in self.keywords
        linears = (module for module in self.module.modules() if isinstance(module, StoredLinear))
        stored = [part for linear in linears for part in linear.weight.parts]
        self._is_quantised = any(isinstance(part, Quantised) for part in stored)
        self._is_widened = any(getattr(part, "dtype", self.dtype) != self.dtype for part in stored)
        self.watch = Watch(self.module)

    @property
    def device(self) -> torch.device:
        device = next(self._core.parameters()).device
        # accelerate leaves an offloaded weight on the meta device, and moves the inputs itself.
        offloaded = device.type == "meta" and "forward" in vars(self._core)
        return torch.device("cpu") if offloaded else device

    @property
    def hardware(self) -> Device:
        """The widths, the budgets and the kernels of the device that the model is on now."""
        return device_of(self.device)

    @property
    def dtype(self) -> torch.dtype:
        return self._core.dtype

    @property
    def core(self) -> Any:
        """The transformers model, inside any wrapper."""
        return self._core

    @property
    def row_cost(self) -> float:
        """The time that a further row adds to a step, as a share of a step of one row."""
        return self.hardware.row_cost(is_quantised=self._is_quantised, is_widened=self._is_widened)

    @property
    def vocab_size(self) -> int:
        return self.config.vocab_size

    @property
    def max_logit_rows(self) -> int:
        row_bytes = 4 * self.vocab_size
        return max(1, self.hardware.logits_bytes // row_bytes)

    @property
    def eos_ids(self) -> frozenset[int]:
        ids: set[int] = set()
        for source in self.config, getattr(self._core, "generation_config", None):
            eos = getattr(source, "eos_token_id", None)
            ids.update([eos] if isinstance(eos, int) else eos or ())
        return frozenset(token for token in ids if 0 <= token < self.vocab_size)

    @property
    def caps_attention(self) -> bool:
        """Whether attention applies its soft cap. transformers' sdpa does not, and we match it."""
        return self.config._attn_implementation != "sdpa"  # noqa: SLF001

    def _rope_kinds(self) -> list[dict[str, Any]]:
        rope = getattr(self.config, "rope_parameters", None) or {}
        return [rope, *(kind for kind in rope.values() if isinstance(kind, dict))]

    @property
    def fixed_rope_length(self) -> int | None:
        """The length past which a token's logits depend on how many tokens follow it, if any."""
        most = getattr(self.config, "max_position_embeddings", 0)
        trained = getattr(self.config, "original_max_position_embeddings", None) or most
        lengths = [
            min(kind.get("original_max_position_embeddings") or trained, trained)
            for kind in self._rope_kinds()
            if kind.get("rope_type") in ("dynamic", "longrope")
        ]
        return min(lengths, default=None)

    @property
    def context(self) -> int | None:
        """The most tokens in a sequence, if the model has a limit."""
        limit = getattr(self.config, "max_position_embeddings", None)
        limit = limit or getattr(self.config, "max_seq_len", None)
        if not limit or limit < 0:
            return None
        for kind in self._rope_kinds():
            if kind.get("rope_type") in ("dynamic", "yarn") and kind.get("factor"):
                trained = kind.get("original_max_position_embeddings") or limit
                return max(limit, int(trained * kind["factor"]))
        return limit

    @contextmanager
    def inference(self) -> Iterator[None]:
        """Turn off gradients and the caller's autocast. Never hold this across a ``yield``."""
        device = self.device
        kind = device.type if torch.amp.is_autocast_available(device.type) else "cpu"
        current = torch.cuda.device(device if kind == "cuda" else -1)  # where Triton launches
        with torch.inference_mode(), torch.autocast(kind, enabled=False), current:
            yield

    def token_ids(self, name: str, tokens: Any) -> list[int]:
        """Return the caller's argument `name` as a list of ids that the vocabulary has."""
        try:
            listed = tokens.tolist() if isinstance(tokens, torch.Tensor) else tokens
            checked = list(map(operator.index, listed))
        except TypeError:
            raise TypeError(f"{name} must be a flat list of integer token ids.") from None
        vocab = self.vocab_size
        if checked and not 0 <= min(checked) <= max(checked) < vocab:
            token = next(token for token in checked if not 0 <= token < vocab)
            raise ValueError(
                f"{name} holds token id {token}, which is out of range for a vocabulary of "
                f"{vocab:,}."
            )
        return checked
