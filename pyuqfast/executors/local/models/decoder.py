"""A known family's decoder layers as one native call, in the shared backend's view.

A layer's weights push the interpreter's own code and data out of the processor's cache, which makes
the Python between two layers several times slower. So the model's loop only lists the layers, and
the last one runs them all.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from pyuqfast import _C
from pyuqfast.executors.local.attention.interface import TreeAttention
from pyuqfast.executors.local.attention.triton_tiles import AttentionShape
from pyuqfast.executors.local.models.families import family_of, norms_of_layer
from pyuqfast.executors.local.models.layers import ACTIVATIONS
from pyuqfast.executors.local.models.view import is_hooked
from pyuqfast.ops.products import most_native_rows

_MOST_DEFERRED_ROWS = 256  # a longer pass gains nothing, and Ctrl-C would wait for its end


class DecoderLayers:
    """Make it before `layers.use_kernels` runs, and fuse after: a part must pass its check."""

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self._layers = [m for m in modules if type(m).__name__.endswith("DecoderLayer")]
        self._modules = modules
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

    def join(self) -> None:
        """Call it last: a layer whose `forward` has been wrapped needs its input computed."""
        for trunk in self._modules:
            layers, config = vars(trunk).get("layers"), vars(trunk).get("config")
            if not self._layers or not isinstance(layers, nn.ModuleList):
                continue
            # The family's own loop hands each layer's output to the next, and does not look at it.
            home = type(self._layers[0]).__module__
            if type(trunk).forward.__module__ != home or "forward" in vars(trunk):
                continue
            looped = list(layers)[: getattr(config, "num_hidden_layers", 0)]
            for one, following in itertools.pairwise(vars(x).get("forward") for x in looped):
                if isinstance(one, _Fused):
                    one.defers = isinstance(following, _Fused)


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


@dataclass
class _Deferred:
    """Stands for `rows` after some layers. It is no tensor, so other code cannot misread it."""

    rows: Tensor
    calls: list[Any]

    def run(self) -> Tensor:
        if not self.calls:
            return self.rows
        output = self.rows.new_empty(self.rows.shape)
        _C.run_layers(self.calls, self.rows.contiguous(), output)
        return output


class _Fused:
    defers = False  # to the next layer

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

    def __call__(self, x: Tensor | _Deferred, *arguments: Any, **options: Any) -> Any:
        due = x if isinstance(x, _Deferred) else _Deferred(x, [])
        rows, rotation = due.rows, options.get("position_embeddings")
        if not (
            rotation
            and not arguments
            and options.get("attention_mask") is None
            and rows.shape[1] <= self._most_rows
            and rows.dtype == rotation[0].dtype == self._dtype
            and (turn := self._attention.take_turn(self._shape, rows))
        ):
            return self._in_parts(due.run(), *arguments, **options)
        cos, sin = (angles.contiguous() for angles in rotation)
        due.calls.append((self._kernel, cos, sin, *turn, self._scale, self._shape.softcap))
        return due if self.defers and rows.shape[1] <= _MOST_DEFERRED_ROWS else due.run()


def _described(norm: Any) -> tuple[Tensor, float, float]:
    epsilon = getattr(norm, "variance_epsilon", None) or norm.eps
    return norm.weight, epsilon, family_of(type(norm)).norm_offset or 0.0
