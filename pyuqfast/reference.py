"""The ops in plain PyTorch: their definition, and the route for higher derivatives."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from pyuqfast import _checks

__all__ = [
    "EnsembleLogprobs",
    "TokenStats",
    "ensemble_logprobs",
    "linear_token_stats",
    "token_logprobs",
    "token_stats",
]

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


class EnsembleLogprobs(NamedTuple):
    paths: Tensor
    """[..., M]: each path's sum over its tokens; ``-inf`` for padding."""
    ensemble: Tensor
    """[...]: the log of the mean probability over the paths that are not padding."""


class TokenStats(NamedTuple):
    logprob: Tensor
    """Shaped like the targets."""
    entropy: Tensor
    """[...], in nats."""
    argmax: Tensor
    """[...], int64: the first largest logit; -1 for an undefined row."""
    logsumexp: Tensor
    """[...], of ``logits / temperature``."""


def check_tensors(logits: Tensor, targets: Tensor, *, paths: bool = False) -> None:
    if not isinstance(logits, Tensor) or not isinstance(targets, Tensor):
        raise TypeError("logits and targets must be torch tensors.")
    if logits.dtype not in _FLOATS:
        raise TypeError(f"logits must be float32, bfloat16 or float16, not {logits.dtype}.")
    if targets.dtype not in _INTEGERS:
        raise TypeError(f"targets must be integers, not {targets.dtype}.")
    if logits.device != targets.device:
        raise ValueError(f"logits are on {logits.device} and targets on {targets.device}.")
    if logits.dim() < (3 if paths else 1) or logits.shape[-1] == 0:
        shape = "[..., M, T, V]" if paths else "[..., V]"
        raise ValueError(f"logits must be {shape} with V above 0, not {list(logits.shape)}.")
    rows = logits.shape[:-1]
    if targets.shape != rows and (paths or targets.shape[:-1] != rows):
        raise ValueError(
            f"targets of shape {list(targets.shape)} do not fit logits of shape "
            f"{list(logits.shape)}: expected {list(rows)}"
            + ("." if paths else ", or that with one more dimension.")
        )


def check_linear(
    hidden: Tensor, weight: Tensor, targets: Tensor, bias: Tensor | None, softcap: float | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return `hidden`, `weight` and `bias`, cast as autocast would for a linear layer."""
    given = [hidden, weight] if bias is None else [hidden, weight, bias]
    if not all(isinstance(tensor, Tensor) for tensor in given):
        raise TypeError("hidden, weight and bias must be torch tensors.")
    kind = hidden.device.type
    if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
        given = [x.to(torch.get_autocast_dtype(kind)) if x.dtype in _FLOATS else x for x in given]
    if any(x.dtype != given[0].dtype or x.device != hidden.device for x in given):
        found = ", ".join(f"{x.dtype} on {x.device}" for x in given)
        raise TypeError(f"hidden, weight and bias must share a dtype and a device, not {found}.")
    fits = weight.dim() == 2 and hidden.shape[-1:] == weight.shape[1:]
    if not fits or (bias is not None and bias.shape != weight.shape[:1]):
        found = ", ".join(str(list(x.shape)) for x in given)
        raise ValueError(f"hidden, weight and bias must be [..., D], [V, D] and [V], not {found}.")
    if softcap is not None and not 0 < _checks.real_number("softcap", softcap) < math.inf:
        raise ValueError(f"softcap must be positive or None, and it is {softcap}.")
    check_tensors(given[0].new_empty(()).expand(*hidden.shape[:-1], weight.shape[0]), targets)
    return given[0], given[1], None if bias is None else given[2]


def widest_float(tensor: Tensor) -> torch.dtype:
    """Return the widest float of the tensor's device. Apple's GPUs have no float64."""
    return torch.float32 if tensor.is_mps else torch.float64


def logits_of(hidden: Tensor, weight: Tensor, bias: Tensor | None, softcap: float | None) -> Tensor:
    logits = torch.nn.functional.linear(hidden, weight, bias)
    return (logits / softcap).tanh() * softcap if softcap else logits


def _log_softmax(logits: Tensor, temperature: float) -> tuple[Tensor, Tensor, Tensor]:
    """Return the log-probabilities [..., V], the argmax [..., 1] and the logsumexp [..., 1]."""
    logits = logits.float()
    top, argmax = logits.max(-1, keepdim=True)
    shifted = (logits - top) / temperature
    # The maximum's own term stays out of the sum, so log1p keeps a near-certain token's precision.
    rest = shifted.exp().scatter(-1, argmax, 0.0).sum(-1, keepdim=True)
    log_total = torch.where(top.isfinite(), rest.log1p(), math.nan)
    return shifted - log_total, argmax, top / temperature + log_total


def _gather(logprobs: Tensor, targets: Tensor, ignore_index: int) -> Tensor:
    vocab = logprobs.shape[-1]
    index = (targets if targets.dim() == logprobs.dim() else targets.unsqueeze(-1)).long()
    ignored = index == ignore_index
    outside = ((index < 0) | (index >= vocab)) & ~ignored
    if index.is_cpu and not torch.compiler.is_compiling() and outside.any():
        target = int(index[outside][0])
        raise ValueError(f"target {target} is out of range for a vocabulary of {vocab}.")
    picked = logprobs.gather(-1, index.clamp(0, vocab - 1))
    return picked.masked_fill(outside, math.nan).masked_fill(ignored, 0.0).reshape(targets.shape)


def token_logprobs(
    logits: Tensor, targets: Tensor, temperature: float = 1.0, ignore_index: int = -100
) -> Tensor:
    """See `pyuqfast.ops.token_logprobs`."""
    check_tensors(logits, targets)
    logprobs, _, _ = _log_softmax(logits, _checks.temperature(temperature))
    return _gather(logprobs, targets, ignore_index)


def ensemble_logprobs(
    logits: Tensor, targets: Tensor, ignore_index: int = -100
) -> EnsembleLogprobs:
    """See `pyuqfast.ops.ensemble_logprobs`."""
    check_tensors(logits, targets, paths=True)
    real = (targets.long() != ignore_index).any(-1)
    sums = token_logprobs(logits, targets, 1.0, ignore_index).to(widest_float(logits)).sum(-1)
    paths = sums.masked_fill(~real, -math.inf)
    # The extra column gives an ensemble of no paths a maximum too.
    top = torch.nn.functional.pad(paths.detach(), (0, 1), value=-math.inf).amax(-1)
    origin = top.masked_fill(top == -math.inf, 0.0)
    shortfall = (paths - origin.unsqueeze(-1)).expm1().masked_fill(~real, 0.0).sum(-1)
    ensemble = origin + (shortfall / real.sum(-1).clamp(min=1)).log1p()
    return EnsembleLogprobs(paths.float(), ensemble.masked_fill(~real.any(-1), -math.inf).float())


def token_stats(
    logits: Tensor, targets: Tensor, temperature: float = 1.0, ignore_index: int = -100
) -> TokenStats:
    """See `pyuqfast.ops.token_stats`."""
    check_tensors(logits, targets)
    logprobs, argmax, logsumexp = _log_softmax(logits, _checks.temperature(temperature))
    entropy = -(logprobs.exp() * logprobs.masked_fill(logprobs == -math.inf, 0.0)).sum(-1)
    return TokenStats(
        _gather(logprobs, targets, ignore_index),
        entropy,
        argmax.masked_fill(logsumexp.isnan(), -1).squeeze(-1),
        logsumexp.squeeze(-1),
    )


def linear_token_stats(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    bias: Tensor | None = None,
    softcap: float | None = None,
    temperature: float = 1.0,
    ignore_index: int = -100,
) -> TokenStats:
    """See `pyuqfast.ops.linear_token_stats`."""
    logits = logits_of(*check_linear(hidden, weight, targets, bias, softcap), softcap)
    return token_stats(logits, targets, temperature, ignore_index)


def ragged_logprobs(logits: Tensor, rows: Tensor, targets: Tensor, offsets: Tensor) -> Tensor:
    """See `pyuqfast.ops.ragged_logprobs`."""
    picked = _log_softmax(logits, 1.0)[0][rows, targets]
    path = torch.bucketize(torch.arange(len(rows), device=rows.device), offsets[1:], right=True)
    return picked.new_zeros(len(offsets) - 1).index_add_(0, path, picked)
