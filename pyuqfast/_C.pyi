from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

_Indices = NDArray[np.int64]

FORMATS: dict[str, tuple[int, int]]

def build_info() -> dict[str, Any]: ...
def borrow_thread_pool(libtorch_cpu: str, /) -> bool: ...
def log_mean_exp(paths: Sequence[float], /) -> float: ...
def logprobs(
    logits: Tensor,
    targets: Tensor,
    logprobs: Tensor,
    temperature: float,
    ignore_index: int,
    entropy: Tensor | None = None,
    argmax: Tensor | None = None,
    logsumexp: Tensor | None = None,
    target_rows: Tensor | None = None,
    path_offsets: Tensor | None = None,
    paths: Tensor | None = None,
    ensembles: Tensor | None = None,
    workspace: Tensor | None = None,
    stream: int = 0,
) -> None: ...
def gradient(
    logits: Tensor,
    targets: Tensor,
    logit_grads: Tensor,
    temperature: float,
    ignore_index: int,
    logprob_grads: Tensor,
    entropy_grads: Tensor | None,
    logsumexp_grads: Tensor | None,
    workspace: Tensor | None = None,
    stream: int = 0,
) -> None: ...
def cuda_workspace_size(logits: Tensor, n_paths: int, /) -> int: ...
def cuda_draw_workspace_size(logits: Tensor, draws: int, /) -> int: ...
def draw(
    logits: Tensor,
    rows: Tensor,
    uniforms: Tensor,
    tokens: Tensor,
    temperature: float,
    top_p: float,
    top_k: int,
    workspace: Tensor | None,
    stream: int,
    /,
) -> None: ...
def linear(
    input: Tensor,
    weights: Sequence[Any],  # tensors, or `Quantised`
    biases: Sequence[Tensor | None],
    outputs: Sequence[Tensor],
    activation: str,  # "", "silu" or "gelu_tanh"
    /,
) -> None: ...
def expand(weight: Any, output: Tensor, /) -> None: ...
def norm(
    input: Tensor, weight: Tensor, output: Tensor, epsilon: float, offset: float, /
) -> None: ...

_Ints = Sequence[int]

class TokenTree:
    """See csrc/cpu/token_tree.h. `step` is `walk` by one token from each of some nodes."""

    slots: int
    def __len__(self) -> int: ...
    def new_root(self) -> int: ...
    def walk(self, node: int, tokens: _Ints, /) -> list[int]: ...
    def step(self, nodes: _Ints, tokens: _Ints, /) -> list[int]: ...
    def rename(self, nodes: _Ints, tokens: _Ints, /) -> None: ...
    def hold(self, nodes: _Ints, /) -> None: ...
    def release(self, nodes: _Ints, /) -> None: ...
    def shifts(self, nodes: _Ints, /) -> list[int]: ...
    def set_shift(self, node: int, shift: int, /) -> None: ...
    def pin(self, node: int, /) -> None: ...
    def lineage(self, node: int, /) -> list[int]: ...
    def tokens(self, nodes: _Ints, /) -> list[int]: ...
    def positions(self, nodes: _Ints, /) -> list[int]: ...
    def has_keys(self, nodes: _Ints, /) -> list[bool]: ...
    def has_hidden(self, nodes: _Ints, /) -> list[bool]: ...
    def to_forward(self, wanted: _Ints, /) -> list[int]: ...
    def mark_forwarded(self, nodes: _Ints, with_hidden: bool, /) -> None: ...
    def forget_forwarded(self) -> None: ...
    def compact(self) -> list[int]: ...

class Drafter:
    """See csrc/cpu/drafter.h. `draft` gives the nodes, paths, parents, tokens and depths."""

    def __init__(self, prompt: _Ints, paths: int, stop: _Ints, /) -> None: ...
    def extend(self, tokens_of_each_path: Sequence[_Ints], /) -> None: ...
    def is_hitting(self) -> bool: ...
    def draft(
        self, tree: TokenTree, paths: _Ints, tips: _Ints, depths: _Ints, count: int, least: float, /
    ) -> list[list[int]]: ...

class History:
    slots: list[int]  # the windows, records and states that the pool must have

class HistoryRule:
    """See csrc/cpu/history.h."""

    budget: int
    may_run_twice: bool
    def __init__(
        self, window: int, bytes: _Ints, recent: int, first_fold: int, lasting: int, /
    ) -> None: ...
    def to_forward(self, tree: TokenTree, wanted: _Ints, /) -> list[int]: ...
    def plan(self, tree: TokenTree, batch: _Ints, /) -> History: ...
    def compact(self, tree: TokenTree, /) -> list[list[int]]: ...

class TilePlan:
    def __init__(
        self,
        tree: TokenTree,
        batch: _Ints,
        rows: _Ints,
        size: int,
        window: int,
        /,
        reach: _Ints = ...,
    ) -> None: ...
    @property
    def offsets(self) -> _Indices: ...
    @property
    def keys(self) -> NDArray[np.int32]: ...
    @property
    def seen_by(self) -> NDArray[np.uint32]: ...

def gpu_plan(
    tree: TokenTree,
    batch: _Ints,
    tilings: Sequence[tuple[int, int, int]],
    chain_block: int,
    least_chain: int,
    least_in_chains: int,
    history: History | None,
    /,
    full_reach: _Ints = ...,
    windowed_reach: _Ints = ...,
) -> tuple[NDArray[np.int32], bool]: ...
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cache: Tensor,
    slots: _Indices,
    plan: TilePlan,
    output: Tensor,
    scale: float,
    softcap: float,
    sinks: Tensor | None,
    /,
) -> None: ...

class DecoderLayer:
    def __init__(self, layer: Any, /) -> None: ...  # a `Layer` of kernels/spec.py

# A layer, its memory, its plan and its own embedding: see csrc/bindings/decoder.cpp.
_LayerCall = tuple[DecoderLayer, Sequence[Tensor], TilePlan | History | None, Tensor | None]

def run_layers(
    calls: Sequence[_LayerCall], slots: _Indices, stream: Tensor, wanted: _Indices | None, /
) -> None: ...
def pack_levels(values: Tensor, levels: Tensor, packed: Tensor, /) -> bool: ...
