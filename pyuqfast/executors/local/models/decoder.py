"""A known family's whole decoder layer as one native call, in the shared backend's view."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from pyuqfast import _C
from pyuqfast.executors.local.attention.interface import TreeAttention
from pyuqfast.executors.local.attention.triton_tiles import AttentionShape
from pyuqfast.executors.local.models.families import family_of, norms_of_layer
from pyuqfast.executors.local.models.layers import ACTIVATIONS
from pyuqfast.executors.local.models.view import is_hooked
from pyuqfast.ops.products import most_native_rows


class DecoderLayers:
    """Make it before `layers.use_kernels` runs, and fuse after: a part must pass its check."""

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self._layers = [m for m in modules if type(m).__name__.endswith("DecoderLayer")]
        self._obstacles = [_obstacle(layer) for layer in self._layers]

    def fuse(self, attention: TreeAttention, shapes: Sequence[AttentionShape]) -> str:
        """Return what runs the layers, and why."""
        if len(self._layers) != len(shapes):
            return "in parts, because the table of families has no kernel for them"
        outcomes = set()
        for layer, shape, cause in zip(self._layers, shapes, self._obstacles, strict=True):
            if cause or not all("forward" in vars(part) for part in _parts(layer)):
                outcomes.add(f"in parts, because {cause or 'not all of those are native'}")
            else:
                vars(layer)["forward"] = _Fused(layer, attention, shape)
                outcomes.add("native, in one call")
        return "; some ".join(sorted(outcomes, reverse=True))


def _obstacle(layer: Any) -> str | None:
    kinds: list[Any] = [type(layer), type(getattr(layer, "self_attn", None))]
    if not norms_of_layer(kinds[0]) or not getattr(layer.self_attn, "use_rope", True):
        return f"the table of families has no kernel for {kinds[0].__name__}"
    if any(map(is_hooked, layer.modules())):
        return "a hook watches the values inside them"
    is_own = all(kind.forward.__module__ == kinds[0].__module__ for kind in kinds)
    if not is_own or any("forward" in vars(module) for module in layer.modules()):
        return "their code has been replaced"
    return None


def _norms(layer: Any) -> list[Any]:
    return [name and layer.get_submodule(name) for name in norms_of_layer(type(layer)) or ()]


def _products(layer: Any) -> list[Any]:
    attention, mlp = layer.self_attn, layer.mlp
    first = [attention.q_proj, attention.k_proj, attention.v_proj, attention.o_proj]
    return first + [getattr(mlp, f"{name}_proj", None) for name in ("gate", "up", "down")]


def _parts(layer: Any) -> list[Any]:
    """The MLP first, since one of another kind may lack the usual projections."""
    return [layer.mlp, layer.self_attn, *filter(None, _norms(layer) + _products(layer))]


class _Fused:
    def __init__(self, layer: Any, attention: TreeAttention, shape: AttentionShape) -> None:
        self._attention, self._shape, self._scale = attention, shape, layer.self_attn.scaling
        self._in_parts, products = layer.forward, _products(layer)
        self._dtype = products[0].weight.dtype
        self._most_rows = most_native_rows(self._dtype)
        self._kernel = _C.DecoderLayer(
            [product.weight for product in products],
            [product.bias for product in products],
            [norm and _described(norm) for norm in _norms(layer)],
            shape.key_size,
            ACTIVATIONS[type(layer.mlp.act_fn)],
        )

    def __call__(self, x: Tensor, *arguments: Any, **options: Any) -> Any:
        rotation: Any = options.get("position_embeddings")
        is_usual = rotation and not arguments and options.get("attention_mask") is None
        if (
            is_usual
            and x.shape[1] <= self._most_rows
            and x.dtype == rotation[0].dtype == self._dtype
        ):
            output = self._attention.within(self._kernel, x, rotation, self._shape, self._scale)
            if output is not None:
                return output
        return self._in_parts(x, *arguments, **options)


def _described(norm: Any) -> tuple[Tensor, float, float]:
    epsilon = getattr(norm, "variance_epsilon", None) or norm.eps
    return norm.weight, epsilon, family_of(type(norm)).norm_offset or 0.0
