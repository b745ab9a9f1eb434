"""Native CPU kernels in place of common layers, in the shared backend's view of the model."""

import functools
import inspect
from collections import defaultdict
from collections.abc import Callable, Sequence
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import ACT2CLS
from transformers.pytorch_utils import Conv1D

from pyuqfast import _C
from pyuqfast.executors.local.models.families import family_of
from pyuqfast.executors.local.models.view import is_hooked

NATIVE_DTYPES = (torch.float32, torch.bfloat16, torch.float16)

_THIN_ROWS = 128  # up to here, torch spends much of a product on repacking the weights
_ACTIVATIONS = {
    **dict.fromkeys([nn.SiLU, ACT2CLS["silu"]], "silu"),
    **dict.fromkeys([ACT2CLS["gelu_new"], ACT2CLS["gelu_pytorch_tanh"]], "gelu_tanh"),
}
_UNLISTED = "the table of families has no kernel for {}"
_NOT_PLAIN = "its weights are quantised, adapted or not on the CPU"
_DIFFERENT = "the kernel's numbers are not those of {}"

_Matches = dict[type, bool]
_Outcome = Callable[..., Any] | str  # a new ``forward``, or the reason why there is none


def use_native(modules: Sequence[nn.Module], matches: _Matches) -> dict[str, str]:
    """Replace what can be replaced. Return, for each part of the model, what runs it and why."""
    outcomes = defaultdict(set, attention={"native"})
    for module in reversed(modules):  # children first
        kind: Any = type(module)
        if (replacer := _replacer(kind)) and "forward" not in vars(module):
            part, replace = replacer
            if isinstance(forward := replace(module, matches), str):
                outcomes[part].add(f"torch's, because {forward.format(kind.__name__)}")
            else:
                vars(module)["forward"] = forward
                outcomes[part].add("native")
    return {part: "; some ".join(sorted(outcomes[part])) for part in sorted(outcomes)}


@functools.cache
def _replacer(kind: type) -> tuple[str, Callable[[Any, _Matches], _Outcome]] | None:
    if kind in (nn.Linear, Conv1D):
        return "linear", _linear
    endings = {"Norm": ("norm", _norm), "MLP": ("mlp", _mlp), "Attention": ("rotary", _attention)}
    return next((endings[end] for end in endings if kind.__name__.endswith(end)), None)


def is_plain(layer: nn.Module) -> bool:
    """Whether its parameters are ordinary tensors, not quantised, sharded or offloaded."""
    weight, bias = getattr(layer, "weight", None), getattr(layer, "bias", None)
    return all(
        type(tensor) is nn.Parameter
        and tensor.is_cpu
        and tensor.dtype in NATIVE_DTYPES
        and tensor.layout == torch.strided
        and tensor.is_contiguous()
        for tensor in ([weight] if bias is None else [weight, bias])
    )


def _checked(layer: Any, twin: Callable[[Tensor], Tensor], like: Tensor, matches: _Matches) -> Any:
    """`twin`, if it gives the numbers of the layer's class. Large inputs would show a clamp."""
    if type(layer) not in matches:
        x = (_noise(2, like.shape[-1]) * torch.tensor([[1], [10]]))[None].to(like.dtype)
        with torch.inference_mode(), torch.autocast("cpu", enabled=False):
            matches[type(layer)] = _agree(twin(x), layer.forward(x))
    return twin if matches[type(layer)] else _DIFFERENT


def _noise(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0), device="cpu")


def _agree(found: Tensor, expected: Any) -> bool:
    if not (isinstance(expected, Tensor) and found.shape == expected.shape):
        return False
    error, size = (x.float().norm(dim=-1) for x in (found - expected, expected))
    return bool((error <= (4 * torch.finfo(found.dtype).eps + 1e-5) * size).all())


@functools.cache
def _most_native_rows(dtype: torch.dtype) -> float:
    """torch's wide product wins where it can use matrix units or vectors that ours does not."""
    if dtype == torch.float32:
        torch_is_faster = _C.build_info()["cpu_isa"] == "baseline"
    else:  # without the processor's help, it multiplies these at an eighth of the speed
        probe = f"_is_mkldnn_{'bf16' if dtype == torch.bfloat16 else 'fp16'}_supported"
        torch_is_faster = (
            torch.backends.mkldnn.is_available() and getattr(torch.ops.mkldnn, probe)()
        )
    return _THIN_ROWS if torch_is_faster else float("inf")


class Linears:
    """Linear layers that share an input. Each weight is [outputs, inputs]."""

    def __init__(self, weights: Sequence[Tensor], biases: Sequence[Tensor | None]) -> None:
        self.weights, self.biases = weights, biases
        self._sizes = [weight.shape[0] for weight in weights]
        self._most = _most_native_rows(weights[0].dtype) * weights[0].shape[1]
        self._input: Tensor | None = None
        self._waiting: dict[int, Tensor] = {}

    @classmethod
    def joined(cls, layers: Sequence[Any]) -> "Linears | None":
        """None unless all the layers are native."""
        own = [getattr(getattr(layer, "forward", None), "__self__", None) for layer in layers]
        native = [one for one in own if isinstance(one, Linears)]
        if len(native) < len(layers) or len({one.weights[0].shape[1] for one in native}) > 1:
            return None
        return cls([one.weights[0] for one in native], [one.biases[0] for one in native])

    def _run(self, x: Tensor, sizes: list[int], activation: str = "") -> list[Tensor]:
        if x.numel() > self._most:
            return list(map(functools.partial(nn.functional.linear, x), self.weights, self.biases))
        rows = x.shape[:-1]
        outputs = [x.new_empty((*rows, size)) for size in sizes]
        _C.linear(x.contiguous(), self.weights, self.biases, outputs, activation)
        return outputs

    def one(self, x: Tensor) -> Tensor:
        return self._run(x, self._sizes)[0]

    def activated(self, activation: str, x: Tensor) -> Tensor:
        """``activation(first(x))``, times ``second(x)`` if there are two layers."""
        first, *second = self._run(x, self._sizes[:1], activation)
        if x.numel() > self._most and activation == "silu":
            first = nn.functional.silu(first, inplace=True)
        elif x.numel() > self._most:
            first = nn.functional.gelu(first, approximate="tanh")
        return first.mul_(*second) if second else first

    def member(self, index: int, x: Tensor) -> Tensor:
        """The first member to be called computes them all."""
        if x is not self._input or index not in self._waiting:
            self._input, self._waiting = x, dict(enumerate(self._run(x, self._sizes)))
        if len(self._waiting) == 1:
            self._input = None
        return self._waiting.pop(index)


def _linear(layer: Any, _: _Matches) -> _Outcome:
    if not is_plain(layer):
        return _NOT_PLAIN
    return Linears(
        [layer.weight.T if isinstance(layer, Conv1D) else layer.weight], [layer.bias]
    ).one


def _norm(norm: Any, matches: _Matches) -> _Outcome:
    centred = type(norm) is nn.LayerNorm
    offset = 0 if centred else family_of(type(norm)).norm_offset
    epsilon = getattr(norm, "variance_epsilon", None) or getattr(norm, "eps", None)
    if offset is None or epsilon is None:
        return _UNLISTED
    if not is_plain(norm) or norm.weight.dim() != 1:
        return _NOT_PLAIN
    weight, bias, original = norm.weight, norm.bias if centred else None, norm.forward

    def forward(x: Tensor) -> Tensor:
        if x.dtype != weight.dtype:
            return original(x)
        output = x.new_empty(x.shape)
        _C.norm(x.contiguous(), weight, bias, output, epsilon, offset, centred)
        return output

    return _checked(norm, forward, weight, matches)


def _mlp(block: Any, matches: _Matches) -> _Outcome:
    shape = family_of(type(block)).mlp
    names = (*shape.projections, shape.activation, *shape.rest) if shape else ()
    if shape is None or not all(hasattr(block, name) for name in names):
        return _UNLISTED
    *projections, activation = (getattr(block, n) for n in (*shape.projections, shape.activation))
    if type(activation) not in _ACTIVATIONS:
        return f"there is no kernel for {type(activation).__name__}"
    if any(map(is_hooked, [*projections, activation])):
        return "a hook watches the values inside it"
    if (first := Linears.joined(projections)) is None:
        return _NOT_PLAIN
    if shape.packed:
        bias = first.biases[0]
        first = Linears(first.weights[0].chunk(2), [None, None] if bias is None else bias.chunk(2))
    steps = [functools.partial(first.activated, _ACTIVATIONS[type(activation)])]
    steps += [getattr(block, name) for name in shape.rest]

    def forward(x: Tensor) -> Tensor:
        for step in steps:
            x = step(x)
        return x

    return _checked(block, forward, first.weights[0], matches)


def _attention(block: Any, matches: _Matches) -> _Outcome:
    """The model's own code, with q, k and v in one call, and our kernel for its rotation."""
    projections = [vars(block).get(name) for name in ("q_proj", "k_proj", "v_proj")]
    if merged := Linears.joined(projections):
        for index, projection in enumerate(projections):
            vars(projection)["forward"] = functools.partial(merged.member, index)
    kind = type(block)
    if not family_of(kind).rotary:
        return _UNLISTED
    forward = _with_native_rotation(kind.forward)
    return MethodType(forward, block) if forward else _DIFFERENT


@functools.cache
def _with_native_rotation(forward: Any) -> FunctionType | None:
    """A copy of the function, in which the global ``apply_rotary_pos_emb`` is our kernel."""
    # These decorators only rename keywords, or swap in GPU kernels.
    idle = ("transformers.utils.deprecation", "kernels.")
    forward = inspect.unwrap(forward, stop=lambda f: not f.__globals__["__name__"].startswith(idle))
    if (original := forward.__globals__.get("apply_rotary_pos_emb")) is None:
        return None

    def rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1) -> Any:
        if unsqueeze_dim != 1 or cos.dtype != q.dtype or not q.stride(-1) == k.stride(-1) == 1:
            return original(q, k, cos, sin, unsqueeze_dim)
        rotated = torch.empty_like(q), torch.empty_like(k)
        cos, sin = cos.contiguous(), sin.contiguous()
        _C.rotate(q, cos, sin, rotated[0])
        _C.rotate(k, cos, sin, rotated[1])
        return rotated

    q, k, (cos, sin) = *_noise(2, 1, 2, 3, 8), _noise(2, 1, 3, 4).repeat(1, 1, 1, 2)
    if not all(map(_agree, rotate(q, k, cos, sin), original(q, k, cos, sin))):
        return None
    names = forward.__globals__ | {"apply_rotary_pos_emb": rotate}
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
