"""Views of one model that act as different models, for an ensemble. They share its weights."""

import functools
import random
from typing import Any

import torch
from torch import Tensor, nn

from pyuqfast.engine.kernels.transfer import to_device
from pyuqfast.engine.models.info import ModelInfo
from pyuqfast.engine.models.view import view_of


def with_adapter(model: ModelInfo, adapter: str) -> nn.Module:
    """PEFT's own `set_adapter` would reach the user's model, through its parameters."""
    known = list(getattr(model.module, "peft_config", ()))
    if adapter not in known:
        has = f"its adapters are {', '.join(known)}" if known else "it has no PEFT adapters"
        raise ValueError(f"{model.name} has no adapter {adapter!r}: {has}.")
    view = view_of(model.module)
    for module in view.modules():
        fields = vars(module)
        if fields.get("merged_adapters"):
            raise ValueError("An adapter is merged into the weights: call unmerge_adapter first.")
        if "_active_adapter" in fields:
            fields["_active_adapter"] = [adapter]
            fields["_disable_adapters"] = False
        if "active_adapter" in fields:
            fields["active_adapter"] = adapter
    return view


def with_dropout(model: ModelInfo, seed: str) -> nn.Module:
    """Each dropout layer drops one fixed set of features, the same at every token.

    That is one draw of the weights (Gal and Ghahramani 2016), so the member that scores an answer
    is the member that wrote it.
    """
    view = view_of(model.module)
    masks: dict[str, Tensor] = {}
    for name, module in view.named_modules():
        if isinstance(module, nn.Dropout) and 0 < module.p < 1:
            vars(module)["forward"] = functools.partial(_drop, masks, f"{seed} {name}", module.p)
    vars(view)["dropout_seed"] = seed  # part of its digest
    with model.inference():
        view(input_ids=to_device([[0, 0]], model.device), use_cache=False)
    if not masks:
        raise ValueError(
            f"{model.origin} has no dropout layers with a rate above 0, so its members would all "
            "be the same: use a model that has, such as GPT-2."
        )
    return view


def _drop(masks: dict[str, Any], key: str, rate: float, x: Tensor) -> Tensor:
    if x.dim() > 3:  # attention weights, whose last axis is tokens and not features
        return x
    if key not in masks:
        rng = random.Random(key)
        masks[key] = torch.tensor([(rng.random() >= rate) / (1 - rate) for _ in range(x.shape[-1])])
    masks[key] = masks[key].to(x)
    return x * masks[key]
