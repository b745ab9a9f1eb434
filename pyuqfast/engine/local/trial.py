"""The load-time trial: on a backend that it does not fit, a model would be wrong in silence."""

import contextlib
import random
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from pyuqfast._C import TokenTree
from pyuqfast.engine.kernels import checks
from pyuqfast.engine.kernels.spec import Spec
from pyuqfast.engine.kernels.tiles import AttentionShape
from pyuqfast.engine.kernels.transfer import to_device
from pyuqfast.engine.local.backend import Backend
from pyuqfast.engine.local.cached.backend import Abilities, CachedBackend
from pyuqfast.engine.local.cached.caches import size_of
from pyuqfast.engine.local.plain import PlainBackend
from pyuqfast.engine.local.runner import Findings, Runner, best_route
from pyuqfast.engine.local.shared import SharedBackend
from pyuqfast.engine.local.store import Store
from pyuqfast.engine.models import bnb, compact, head, loading
from pyuqfast.engine.models.decoder.adapter import is_cpu_only, read_spec
from pyuqfast.engine.models.info import ModelInfo
from pyuqfast.engine.models.transformers_trunk import TransformersTrunk
from pyuqfast.engine.models.view import view_of
from pyuqfast.errors import UnsupportedModelError

# The largest typical difference between the backends, as a share of the spread of the logits.
_TOLERANCE = {torch.bfloat16: 0.15, torch.float16: 0.03}
_FULL_PRECISION_TOLERANCE = 3e-3  # leaves room for TF32 products

_TRIAL_BYTES = 1 << 30

# The tokens by which each of a trial's sequences grows in each step.
_SHARING_STEPS = [(2, 2), (2, 2)]
_CACHING_STEPS = [(3, 3, 6), (1, 1, 1), (1, 1, 1), (3, 2, 3)]


class _MismatchError(UnsupportedModelError):
    def __init__(self, *, is_finite: bool) -> None:
        super().__init__("a trial run did not match a plain forward pass")
        self.is_finite = is_finite


def shared_runner(model: ModelInfo, store: Store, findings: Findings, route: str) -> Runner:
    """Build a runner on our decoder, or else on transformers' forward pass.

    Each is proven at its first use. If neither fits, UnsupportedModelError gives the reason.
    """
    _check_config(model)
    spec = None
    fault = None
    try:
        spec = _proven_spec(model, findings, route)
    except UnsupportedModelError as cause:
        fault = str(cause)
    # A user's model may leave our decoder later, when its hooks would see the trial's tokens.
    if findings.shapes is None and (fault or not model.watch.is_ours):
        try:
            findings.shapes = _proven_shapes(model, findings)
        except UnsupportedModelError as cause:
            if fault:
                raise UnsupportedModelError(f"{cause} and {fault}") from cause
    runner = Runner(model, store, findings, route, spec)
    if fault:
        runner.parts["decoder"] = f"transformers', because {fault}"
    return runner


def first_findings(model: ModelInfo) -> Findings:
    with _trial():
        return Findings(head.is_data(model))


def _proven_spec(model: ModelInfo, findings: Findings, route: str) -> Spec:
    if fault := findings.decoder_faults.get(route):
        raise UnsupportedModelError(fault)
    if route != "native" and is_cpu_only(model):
        raise UnsupportedModelError("our decoder covers its family only on a CPU")
    spec = read_spec(model)
    if not (findings.head_is_data and head.describe(model.module, native=False)):
        raise UnsupportedModelError("its head cannot run apart")
    if route == "torch" or (
        route == "triton" and not checks.decoder_passes(spec, model.device, model.dtype)
    ):
        raise UnsupportedModelError("our kernels do not run on this device, or in this type")
    if route not in findings.decoder_faults and model.hardware.has_numbers:
        try:
            with _trial():
                _try_our_decoder(model, findings, route, spec)
            findings.decoder_faults[route] = ""
        except UnsupportedModelError as cause:
            findings.decoder_faults[route] = f"with our decoder {cause}"
            checks.warn_of_fallback(f"its own decoder for {model.name}", str(cause))
            raise UnsupportedModelError(findings.decoder_faults[route]) from cause
    return spec


def _try_our_decoder(model: ModelInfo, findings: Findings, route: str, spec: Spec) -> None:
    """A model may be so sensitive to rounding that two right passes differ in 16 bits.

    On a CPU, the same weights are then tried in float32, where only a wrong decoder differs.
    """
    try:
        _compare_with_plain_passes(model, Runner(model, Store(0), findings, route, spec))
    except _MismatchError as mismatch:
        may_widen = model.dtype.itemsize == 2 and model.hardware.widens_weights
        if not (may_widen and mismatch.is_finite):
            raise
        twin = ModelInfo(loading.adopt(compact.float32_twin(model.core)))
        _compare_with_plain_passes(twin, Runner(twin, Store(0), findings, route, read_spec(twin)))


def _proven_shapes(model: ModelInfo, findings: Findings) -> list[AttentionShape]:
    """Check transformers' pass over a tree. Triton's kernels have checks of their own."""
    others = set(_layer_types(model)) - {"full_attention", "sliding_attention"}
    if others:
        raise UnsupportedModelError(f"it has {min(others)} layers")
    route = "native" if best_route(model) == "native" else "torch"
    with _trial():
        runner = Runner(model, Store(0), Findings(head_is_data=False), route, None)
        assert isinstance(runner.trunk, TransformersTrunk)
        _logits_of_a_tree(
            SharedBackend(model, runner), runner.store.tree, model, _SHARING_STEPS[:1]
        )
        shapes = runner.trunk.attention.shapes
        _check_windows(model, [shape.window for shape in shapes])
        if model.hardware.has_numbers:
            _compare_with_plain_passes(
                model, Runner(model, Store(0), replace(findings, shapes=shapes), route, None)
            )
    return shapes


def _compare_with_plain_passes(model: ModelInfo, runner: Runner) -> None:
    store = Store(0)
    plain = PlainBackend(model, store)
    shared = SharedBackend(model, runner)
    expected = _logits_of_a_tree(plain, store.tree, model, _SHARING_STEPS)
    _compare(_logits_of_a_tree(shared, runner.store.tree, model, _SHARING_STEPS), expected, model)


def for_caching(model: ModelInfo) -> Abilities:
    """Find the most that the model's cache can do, or raise UnsupportedModelError."""
    with _trial():
        store = Store(0)
        expected = _logits_of_a_tree(PlainBackend(model, store), store.tree, model, _CACHING_STEPS)
        least = Abilities(False, False, head.is_data(model), _stray_windows(model))
        store = Store(0)
        backend = CachedBackend(model, store, least, _TRIAL_BYTES)
        _compare(_logits_of_a_tree(backend, store.tree, model, _CACHING_STEPS), expected, model)
    parts = backend.last_cache()
    least.state_bytes = size_of(parts.row(0))
    least.token_bytes = size_of([tensor[0, :, :1] for tensor in parts.pooled])
    # The last two count places from the start of the batch, which shows only in long sequences.
    may_pad = parts.is_known and "chunked_attention" not in _layer_types(model)
    may_pad = may_pad and not getattr(model.config, "attn_temperature_tuning", False)
    for pads, takes_runs in (True, True), (False, True), (True, False):
        with contextlib.suppress(UnsupportedModelError), _trial():
            if may_pad or not pads:
                more = replace(least, pads=pads, takes_runs=takes_runs)
                store = Store(0)
                backend = CachedBackend(model, store, more, _TRIAL_BYTES)
                _compare(
                    _logits_of_a_tree(backend, store.tree, model, _CACHING_STEPS), expected, model
                )
                return more
    return least


@contextlib.contextmanager
def _trial() -> Iterator[None]:
    try:
        yield
    except (UnsupportedModelError, torch.OutOfMemoryError):
        raise
    except Exception as cause:  # models raise every kind at inputs that they do not expect
        raise UnsupportedModelError(f"a trial run failed with {cause!r:.200}") from cause


def _compare(found: Tensor, expected: Tensor, model: ModelInfo) -> None:
    is_finite = not found.isnan().any()
    found = found.nan_to_num(neginf=0.0)
    expected = expected.nan_to_num(neginf=0.0)
    # Logits far from 0, such as GPT-2's, are coarse in 16 bits.
    dtype = torch.bfloat16 if any(map(bnb.is_repacked, model.module.modules())) else model.dtype
    rounding = torch.finfo(dtype).eps / 2 * expected.abs().median()
    difference = ((found - expected).std(-1) - rounding).clamp(min=0)
    error = (difference / expected.std(-1).clamp(min=1e-6)).mean().item()
    if not error <= _TOLERANCE.get(dtype, _FULL_PRECISION_TOLERANCE):
        raise _MismatchError(is_finite=is_finite)


def check_causal(model: ModelInfo) -> None:
    """Every backend reads a token's logits from a pass that holds the tokens after it too."""
    rng = random.Random(0)
    rows = []
    start = [rng.randrange(model.vocab_size) for _ in range(3)]
    try:
        with model.inference():
            for more in 1, 6:
                rest = [rng.randrange(model.vocab_size) for _ in range(more)]
                tokens = to_device([start + rest], model.device)
                output = view_of(model.module)(input_ids=tokens, use_cache=False, return_dict=True)
                rows.append(output.logits[0, :3].float().nan_to_num(0, 0, 0))
    except torch.OutOfMemoryError:
        raise
    except Exception as cause:
        raise ValueError(f"{model.name} cannot run on tokens alone: {cause!r:.300}") from cause
    try:
        _compare(rows[0], rows[1], model)
    except UnsupportedModelError:
        raise ValueError(
            f"{model.name} lets later tokens change earlier logits: use a decoder-only model."
        ) from None


def _layer_types(model: ModelInfo) -> list[str]:
    return list(getattr(model.config, "layer_types", None) or ())


def _check_config(model: ModelInfo) -> None:
    """Refuse the features that show only in long sequences, which a trial does not reach."""
    if model.fixed_rope_length is not None:
        raise UnsupportedModelError("its RoPE depends on the sequence's length")
    if getattr(model.config, "alibi", False):
        raise UnsupportedModelError("it uses ALiBi")
    if getattr(model.config, "attn_temperature_tuning", False):
        raise UnsupportedModelError("its attention temperature depends on the place in the batch")
    if not model.keeps_logits:
        raise UnsupportedModelError("its forward pass does not take logits_to_keep")


def _check_windows(model: ModelInfo, windows: list[int]) -> None:
    if not windows:
        raise UnsupportedModelError("it does not use transformers' attention interface")
    window = getattr(model.config, "sliding_window", None) or 0
    kinds = _layer_types(model) or ["sliding_attention"] * len(windows)
    named = [window if kind == "sliding_attention" else 0 for kind in kinds]
    if windows != named and (any(windows) or "sliding_window" not in _stray_windows(model)):
        raise UnsupportedModelError("its attention is not told the windows that its config names")


def _stray_windows(model: ModelInfo) -> list[str]:
    """Name the windows that the config names and that the model's own pass ignores."""

    def logits(**settings: int) -> Tensor:
        tokens = to_device([range(min(6, model.vocab_size))], model.device)
        with model.inference():
            view = view_of(model.module, **settings)
            return view(input_ids=tokens, use_cache=False, return_dict=True).logits

    names = [n for n in ("sliding_window", "attention_chunk_size") if getattr(model.config, n, 0)]
    return [name for name in names if torch.equal(logits(**{name: 2}), logits(**{name: 64}))]


def _logits_of_a_tree(
    backend: Backend, tree: TokenTree, model: ModelInfo, steps: Sequence[Sequence[int]]
) -> Tensor:
    """Return the logits of a small tree that forks, and then grows from its cache."""
    rng = random.Random(0)

    def grow(node: int, count: int) -> int:
        return tree.walk(node, [rng.randrange(model.vocab_size) for _ in range(count)])[-1]

    tips = [grow(tree.new_root(), 4)] * len(steps[0])
    logits: list[Tensor] = []
    with model.inference():
        for counts in steps:
            tips = [grow(tip, count) for tip, count in zip(tips, counts, strict=True)]
            rows = list(backend.row_keys(tips, tips))
            found: dict[object, Tensor] = {}
            for chunk in backend.chunks(list(dict.fromkeys(rows))):
                values, _ = chunk.compute([])
                if chunk.head:
                    values = chunk.head(values)
                found.update(zip(chunk.keys, values, strict=True))
            logits += [found[row] for row in rows]
        return torch.stack(logits).float()
