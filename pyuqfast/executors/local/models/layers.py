"""Our kernels in place of common layers, in the shared backend's view of the model."""

import functools
import inspect
from collections import defaultdict
from collections.abc import Callable, Sequence
from importlib import import_module
from types import FunctionType, MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.activations import ACT2CLS
from transformers.pytorch_utils import Conv1D

from pyuqfast import _C
from pyuqfast.executors.local.gpu import checks
from pyuqfast.executors.local.models.families import family_of
from pyuqfast.executors.local.models.linear import Linears, is_plain
from pyuqfast.executors.local.models.view import is_hooked

ACTIVATIONS = {
    **dict.fromkeys([nn.SiLU, ACT2CLS["silu"]], "silu"),
    **dict.fromkeys([ACT2CLS["gelu_new"], ACT2CLS["gelu_pytorch_tanh"]], "gelu_tanh"),
}
_UNLISTED = "the table of families has no kernel for {}"
_NOT_PLAIN = "its weights are quantised, adapted or offloaded"
_DIFFERENT = "the kernel's numbers are not those of {}"

_Outcome = Callable[..., Any] | str | None  # a new ``forward``; why there is none; or nothing to do


class _Kernels(NamedTuple):
    module: Any  # `_C`, or its twin for a GPU
    matches: dict[Any, bool]  # the classes of layers that have been compared with their kernels


def use_kernels(
    modules: Sequence[nn.Module], route: str, matches: dict[Any, bool]
) -> dict[str, str]:
    """Replace what can be replaced. Return, for each part of the model, what runs it and why."""
    source = "pyuqfast._C" if route == "native" else "pyuqfast.executors.local.gpu.layer_kernels"
    kernels, outcomes = _Kernels(import_module(source), matches), defaultdict(set)
    for module in reversed(modules):  # children first
        kind: Any = type(module)
        if (replacer := _replacer(kind)) and "forward" not in vars(module):
            part, replace = replacer
            if isinstance(forward := replace(module, kernels), str):
                outcomes[part].add(f"torch's, because {forward.format(kind.__name__)}")
            elif forward:
                vars(module)["forward"] = forward
                outcomes[part].add(route)
    return {part: "; some ".join(sorted(outcomes[part])) for part in sorted(outcomes)}


@functools.cache
def _replacer(kind: type) -> tuple[str, Callable[[Any, _Kernels], _Outcome]] | None:
    if kind in (nn.Linear, Conv1D):
        return "linear", _linear
    endings = {"Norm": ("norm", _norm), "MLP": ("mlp", _mlp), "Attention": ("rotary", _attention)}
    return next((endings[end] for end in endings if kind.__name__.endswith(end)), None)


def _checked(layer: Any, twin: Callable[[Tensor], Tensor], like: Tensor, kernels: _Kernels) -> Any:
    """`twin`, if it gives the numbers of the layer's class. Large inputs would show a clamp."""
    matches, key = kernels.matches, (type(layer), kernels.module.__name__)
    if key not in matches and not like.is_meta:
        x = (_noise(2, like.shape[-1]) * torch.tensor([[1], [10]], device="cpu"))[None].to(like)
        failure = checks.failure_of(lambda: _agree(twin(x), layer.forward(x)))
        matches[key] = not failure
        if failure and kernels.module is not _C:
            checks.warn_of_fallback(f"its kernel for {type(layer).__name__}", failure)
    return twin if matches.get(key, True) else _DIFFERENT


def _noise(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0), device="cpu")


def _agree(found: Tensor, expected: Any) -> bool:
    if not (isinstance(expected, Tensor) and found.shape == expected.shape):
        return False
    error, size = (x.float().norm(dim=-1) for x in (found - expected, expected))
    return bool((error <= (4 * torch.finfo(found.dtype).eps + 1e-5) * size).all())


def _linear(layer: Any, kernels: _Kernels) -> _Outcome:
    if kernels.module is not _C:  # on a GPU, torch's product is the fastest
        return None
    if not is_plain(layer):
        return _NOT_PLAIN
    return Linears(
        [layer.weight.T if isinstance(layer, Conv1D) else layer.weight], [layer.bias]
    ).one


def _norm(norm: Any, kernels: _Kernels) -> _Outcome:
    centred = type(norm) is nn.LayerNorm
    offset = 0 if centred else family_of(type(norm)).norm_offset
    epsilon = getattr(norm, "variance_epsilon", None) or getattr(norm, "eps", None)
    if offset is None or epsilon is None:
        return _UNLISTED
    if not is_plain(norm) or norm.weight.dim() != 1:
        return _NOT_PLAIN
    weight, bias, original = norm.weight, norm.bias if centred else None, norm.forward
    kernel = kernels.module.norm

    def forward(x: Tensor) -> Tensor:
        if x.dtype != weight.dtype:
            return original(x)
        output = x.new_empty(x.shape)
        kernel(x.contiguous(), weight, bias, output, epsilon, offset, centred)
        return output

    return _checked(norm, forward, weight, kernels)


def _mlp(block: Any, kernels: _Kernels) -> _Outcome:
    shape = family_of(type(block)).mlp
    names = (*shape.projections, shape.activation, *shape.rest) if shape else ()
    if shape is None or not all(hasattr(block, name) for name in names):
        return _UNLISTED
    *projections, activation = (getattr(block, n) for n in (*shape.projections, shape.activation))
    if type(activation) not in ACTIVATIONS:
        return f"there is no kernel for {type(activation).__name__}"
    if any(map(is_hooked, [*projections, activation])):
        return "a hook watches the values inside it"
    name = ACTIVATIONS[type(activation)]
    if kernels.module is not _C:
        if len(projections) == 1 and not shape.packed:
            return None
        if not all(map(is_plain, projections)):
            return _NOT_PLAIN
        steps = [functools.partial(_gated_on_gpu, kernels.module.gate, projections, name)]
        like = projections[0].weight
    elif (first := Linears.joined(projections)) is None:
        return _NOT_PLAIN
    else:
        like, bias = first.weights[0], first.biases[0]
        if shape.packed:
            first = Linears(like.chunk(2), [None, None] if bias is None else bias.chunk(2))
        steps = [functools.partial(first.activated, name)]
    steps += [getattr(block, name) for name in shape.rest]

    def forward(x: Tensor) -> Tensor:
        for step in steps:
            x = step(x)
        return x

    return _checked(block, forward, like, kernels)


def _gated_on_gpu(kernel: Any, projections: list[nn.Module], activation: str, x: Tensor) -> Tensor:
    outputs = [projection(x).flatten(0, -2) for projection in projections]
    gate, partner = outputs if len(outputs) == 2 else outputs[0].chunk(2, -1)
    kernel(gate, partner, output := gate.new_empty(gate.shape), activation)
    return output.unflatten(0, x.shape[:-1])


def _attention(block: Any, kernels: _Kernels) -> _Outcome:
    """The model's own code, with q, k and v in one call, and our kernel for its rotation."""
    projections = [vars(block).get(name) for name in ("q_proj", "k_proj", "v_proj")]
    if merged := Linears.joined(projections):
        for index, projection in enumerate(projections):
            vars(projection)["forward"] = functools.partial(merged.member, index)
    kind = type(block)
    if not family_of(kind).rotary:
        return _UNLISTED if getattr(vars(block).get("config"), "rope_parameters", None) else None
    forward = _with_rotation(kind.forward, kernels.module.rotate)
    return MethodType(forward, block) if forward else _DIFFERENT


@functools.cache
def _with_rotation(forward: Any, kernel: Any) -> FunctionType | None:
    """A copy of the function, in which the global ``apply_rotary_pos_emb`` is our kernel."""
    # These decorators only rename keywords, or swap in GPU kernels.
    idle = ("transformers.utils.deprecation", "kernels.")
    forward = inspect.unwrap(forward, stop=lambda f: not f.__globals__["__name__"].startswith(idle))
    if (original := forward.__globals__.get("apply_rotary_pos_emb")) is None:
        return None

    def rotate(
        kernel: Any, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1
    ) -> Any:
        if unsqueeze_dim != 1 or cos.dtype != q.dtype or not q.stride(-1) == k.stride(-1) == 1:
            return original(q, k, cos, sin, unsqueeze_dim)
        rotated = torch.empty_like(q), torch.empty_like(k)
        cos, sin = cos.contiguous(), sin.contiguous()
        kernel(q, cos, sin, rotated[0])
        kernel(k, cos, sin, rotated[1])
        return rotated

    q, k, (cos, sin) = *_noise(2, 1, 2, 3, 8), _noise(2, 1, 3, 4).repeat(1, 1, 1, 2)
    if not all(map(_agree, rotate(_C.rotate, q, k, cos, sin), original(q, k, cos, sin))):
        return None
    names = forward.__globals__ | {"apply_rotary_pos_emb": functools.partial(rotate, kernel)}
    copy = FunctionType(forward.__code__, names, None, forward.__defaults__, forward.__closure__)
    copy.__kwdefaults__ = forward.__kwdefaults__
    return copy


class ReadRowsOnly:
    """Takes the place of the last MLP's ``forward``, and skips the tokens that nobody reads."""

    def __init__(self, block: nn.Module) -> None:
        self.rows: Tensor | None = None  # None for all
        self._forward = block.forward
        vars(block)["forward"] = self

    def __call__(self, x: Tensor, *arguments: Any, **options: Any) -> Any:
        if self.rows is None or arguments or options or x.dim() != 3:
            return self._forward(x, *arguments, **options)
        result = self._forward(x.index_select(1, self.rows))
        first = result[0] if isinstance(result, tuple) else result
        full = torch.zeros_like(x).index_copy_(1, self.rows, first)
        return (full, *result[1:]) if isinstance(result, tuple) else full
