"""Each GPU kernel beside its twin in torch. A function here says whether the two agree."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyuqfast import _C
from pyuqfast.engine.kernels import sampler
from pyuqfast.engine.kernels.check_cases import Gating, Norming, Product, Recall, Rotating
from pyuqfast.engine.kernels.history import History, mix_in_torch
from pyuqfast.engine.kernels.quantised import Quantised
from pyuqfast.engine.kernels.spec import Filter, Norm, Recurrent, ShortConvolution
from pyuqfast.engine.kernels.tiles import AttentionShape, LayerAttention, Queries, TorchTiles
from pyuqfast.engine.kernels.transfer import upload
from pyuqfast.engine.kernels.triton_tiles import LEAST_IN_CHAINS, TritonPlans

Noise = Callable[..., Tensor]  # gives normal numbers of a shape, on the device and in the dtype

_TOKENS = 5
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "": lambda x: x,
    "silu": torch.nn.functional.silu,
    "sigmoid": torch.sigmoid,
    "gelu_tanh": lambda x: torch.nn.functional.gelu(x, approximate="tanh"),
}


def is_close(found: Tensor, expected: Tensor) -> bool:
    """Whether each row of two tensors agrees to a few roundings. They do not if either holds NaN.

    In bfloat16 that allows 2.4% of the row's length, and in float16 0.4%. A short row may be off by
    that share of the usual length, since its terms have cancelled.
    """
    errors = (found.float() - expected.float()).norm(dim=-1)
    lengths = expected.float().norm(dim=-1)
    tolerance = 3 * torch.finfo(found.dtype).eps + (1e-3 if found.itemsize == 2 else 2e-4)
    return bool((errors <= tolerance * lengths.clamp(min=lengths.median())).all())


def attention(noise: Noise, shape: AttentionShape) -> bool:
    """A chain with forks, and then a decode step, whose long prefix is cut into pieces."""
    tree = _C.TokenTree()
    prompt = tree.walk(-1, range(LEAST_IN_CHAINS + 2))[1:]
    tips = tree.step([prompt[-1]] * 3 + [prompt[40], -2], range(200, 205))
    passes = prompt + tips, tree.step(tips, range(5))
    sinks = noise(shape.heads).float() if shape.has_sinks else None
    size = 1, shape.key_heads, tree.slots, shape.key_size + shape.value_size
    ours, theirs = (
        LayerAttention(noise(*size), shape.key_size**-0.5, shape.softcap, sinks) for _ in "12"
    )
    plans = TritonPlans([shape], ours.pool.device)
    for nodes in passes:
        query = noise(1, len(nodes), shape.heads, shape.key_size).transpose(1, 2)
        key, value = (
            noise(1, len(nodes), shape.key_heads, size).transpose(1, 2)
            for size in (shape.key_size, shape.value_size)
        )
        words, has_chains = plans.words(tree, nodes)
        slots, on_device = upload([np.array(nodes), words], query.device)
        tiles = plans.tiling(slots, on_device, has_chains).tiles(shape, query)
        found = tiles.attend(query, key, value, ours)
        twin = TorchTiles(
            Queries(tree, nodes, range(len(nodes)), shape.window), query, shape.key_heads
        )
        if not is_close(found, twin.attend(query, key, value, theirs)):
            return False
    return True


def layer(noise: Noise, case: Norming | Rotating | Gating) -> bool:
    if isinstance(case, Norming):
        return _norming(noise, case)
    return _rotating(noise, case) if isinstance(case, Rotating) else _gating(noise, case)


def _normed(x: Tensor, norm: Norm | None) -> Tensor:
    if norm is None:
        return x.float()
    return torch.rms_norm(x.float(), x.shape[-1:], norm.weight.float(), norm.epsilon)


def _norming(noise: Noise, case: Norming) -> bool:
    from pyuqfast.engine.kernels.layer_kernels import Update, add_and_norm

    stream = noise(_TOKENS, case.size)
    rows = noise(_TOKENS, case.size)
    norm = Norm(noise(case.size), 1e-5, 0.0)
    inner = norm if case.norms_the_update else None
    _, alone = add_and_norm(stream, None, norm)
    added, output = add_and_norm(stream, Update(rows, inner, 0.5), norm)
    return (
        is_close(alone, _normed(stream, norm))
        and is_close(added, stream + 0.5 * _normed(rows, inner))
        and is_close(output, _normed(added, norm))
    )


def _rotating(noise: Noise, case: Rotating) -> bool:
    from pyuqfast.engine.kernels.layer_kernels import rotate_and_store

    heads, key_heads, size, pairs, has_norms = case
    q, k, v = (noise(_TOKENS, count * size) for count in (heads, key_heads, key_heads))
    norm = Norm(noise(size), 1e-5, 0.0) if has_norms else None
    angles = noise(2, _TOKENS, pairs).float()
    pool = noise(1, key_heads, 16, 2 * size)

    def by_heads(x: Tensor) -> Tensor:
        return x.unflatten(1, (-1, size)).transpose(0, 1)

    def rotated(x: Tensor) -> Tensor:
        low, high, rest = _normed(by_heads(x), norm).split([pairs, pairs, size - 2 * pairs], -1)
        cos, sin = angles
        return torch.cat((low * cos - high * sin, high * cos + low * sin, rest), -1)

    slots = torch.arange(_TOKENS, device=pool.device)
    query = rotate_and_store(q, k, v, norm, norm, angles if pairs else None, pool, slots)
    keys, values = pool[0, :, :_TOKENS].chunk(2, -1)
    return (
        is_close(query[0], rotated(q)) and is_close(keys, rotated(k)) and values.equal(by_heads(v))
    )


def _gating(noise: Noise, case: Gating) -> bool:
    from pyuqfast.engine.kernels.layer_kernels import gate

    first = noise(_TOKENS, case.size + case.padding)[:, : case.size]
    partner = noise(_TOKENS, case.size)
    expected = _ACTIVATIONS[case.activation](first.float()) * partner
    return is_close(gate(case.activation, first, partner), expected)


def experts(noise: Noise, case: Product) -> bool:
    """Two experts get few pairs and then many, for the kernel's two sets of blocks."""
    from pyuqfast.engine.kernels.expert_kernel import Groups

    inputs, outputs, pairs_per_row, has_bias, scale_width, is_transposed = case
    plain = noise(2, inputs, outputs).mT if is_transposed else noise(2, outputs, inputs)
    bias = noise(2, outputs) if has_bias else None
    weight: Any = plain
    exact = plain.float()
    if scale_width:
        codes = plain.cpu().to(torch.float8_e4m3fn)
        scales = noise(2, outputs, -(-inputs // scale_width)).float()
        data = codes.view(torch.uint8).flatten(0, 1).to(plain.device)
        weight = Quantised(data, "FP8", scales.flatten(0, 1), scale_width)
        each = scales.repeat_interleave(scale_width, -1)[..., :inputs]
        exact = codes.float().to(plain.device) * each
    for pairs in 16, 80:
        x = noise(max(pairs // pairs_per_row, 1), inputs)
        chosen = (noise(len(x), pairs_per_row) > 0).long()
        of_both = x.float() @ exact.mT + (0 if bias is None else bias[:, None])
        expected = of_both[chosen, torch.arange(len(x), device=x.device)[:, None]]
        if not is_close(Groups.of(chosen, 2).product(x, weight, bias), expected.flatten(0, 1)):
            return False
    return True


def expansion(weight: Quantised, dtype: torch.dtype) -> bool:
    """The twin is the CPU's kernel, on the first rows of one of the model's own weights."""
    from pyuqfast.engine.kernels import expand_kernel

    some = weight.rows(slice(16))
    expected = some.to(torch.device("cpu")).expanded(torch.float32).nan_to_num()
    for starts in None, torch.arange(2, device=some.data.device):
        found = some.data.new_zeros(some.shape, dtype=dtype)
        expand_kernel.expand(some, found, starts)
        if not is_close(found.cpu().nan_to_num(), expected):
            return False
    return True


def history(noise: Noise, case: Recall) -> bool:
    """A chain that is folded into a checkpoint, and then branches near its end."""
    from pyuqfast.engine.kernels import history_kernels

    shape, channels, width, has_bias = case
    taps = Filter(noise(channels, 1, width) / width, noise(channels) if has_bias else None)
    mixer: Recurrent | ShortConvolution = ShortConvolution(taps)
    if shape:
        rates = noise(shape.heads)
        biases = noise(shape.heads)
        skips = None if shape.is_delta_rule else noise(shape.heads)
        mixer = Recurrent(shape, taps, rates - 4, biases, skips, 0.0, 9.0, Norm(rates, 0, 0))
    tree = _C.TokenTree()
    kept = History(tree, {0: mixer}, (), most_fold=16)
    chain = tree.walk(-1, range(50))[1:]
    tips = tree.step([chain[-1], chain[-1], chain[-4]], range(50, 53))
    others = shape.values + (1 + shape.is_delta_rule) * shape.heads if shape else 0
    given = noise(len(tree), channels + others)
    plans = TritonPlans([], given.device)
    outputs = []
    for nodes in chain, tips:
        kept.to_forward(nodes)
        words, slots = upload(
            [plans.words(tree, nodes, kept.plan(nodes))[0], np.array(nodes)], given.device
        )
        plan = plans.tiling(slots, words, False).history
        x = given[slots]
        windows, *memory = kept.layers[0]
        inputs = x.narrow(1, shape.layout.channels if shape else 0, channels)
        found = history_kernels.convolve(inputs, taps, windows, plan, silu=bool(shape))
        if isinstance(mixer, Recurrent):
            mixed = found
            found = x.new_empty((len(x), mixer.shape.values))
            history_kernels.recur(mixer, x, mixed, memory, plan, found)
        tree.mark_forwarded(nodes, False)
        outputs.append(found)
    of_chain, *of_tips = upload(
        [np.array(tree.lineage(x)) for x in [chain[-1], *tips]], given.device
    )
    expected = [mix_in_torch(mixer, given[of_chain])]
    expected += [mix_in_torch(mixer, given[nodes])[-1:] for nodes in of_tips]
    return is_close(torch.cat(outputs), torch.cat(expected))


def draw(noise: Noise) -> bool:
    logits = 4 * noise(4, 5001)
    rows, uniforms = upload([np.arange(16) % 4, np.linspace(0.03, 0.97, 16)], logits.device)
    misses = 0
    for options in (0.0, 1.0, 0), (0.7, 1.0, 0), (1.5, 0.9, 0), (1.5, 0.8, 20):
        arguments = logits, rows, uniforms, *options
        misses += int(
            (sampler.draw_natively(*arguments) != sampler.draw_in_torch(*arguments)).sum()
        )
    return misses <= 1  # rounding may turn a draw at the very edge of a token
