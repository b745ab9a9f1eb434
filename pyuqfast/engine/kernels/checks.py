"""Each GPU kernel against its twin in torch, the first time that it meets a device."""

import functools
import importlib.util
import itertools
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyuqfast import _C
from pyuqfast.engine.device import device_of
from pyuqfast.engine.kernels import sampler
from pyuqfast.engine.kernels.history import History, mix_in_torch
from pyuqfast.engine.kernels.quantised import Quantised
from pyuqfast.engine.kernels.spec import (
    Attention,
    Filter,
    Norm,
    Recurrent,
    RecurrentShape,
    ShortConvolution,
    Spec,
)
from pyuqfast.engine.kernels.tiles import AttentionShape, LayerAttention, Queries, TorchTiles
from pyuqfast.engine.kernels.transfer import upload
from pyuqfast.engine.kernels.triton_tiles import LEAST_IN_CHAINS, TritonPlans


def why_no_triton(device: torch.device) -> str | None:
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    if device.type == "cuda" and (
        torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0)
    ):
        return "our Triton kernels need an NVIDIA GPU of the Ampere generation or later"
    return None


def warn_of_fallback(part: str, cause: str) -> None:
    message = f"pyuqfast is not using {part}, because {cause}. The slower torch route runs instead."
    warnings.warn(message, RuntimeWarning, stacklevel=1)


def failure_of(trial: Callable[[], bool]) -> str | None:
    """Say why a trial did not pass. Running out of memory is no fault of a kernel's."""
    try:
        return None if trial() else "its numbers differ from torch's"
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Triton's compiler and launcher raise many kinds
        return f"it failed with {error!r:.300}"


def is_close(found: Tensor, expected: Tensor) -> bool:
    """Whether two tensors agree. They do not if either holds NaN."""
    error = (found.float() - expected.float()).abs().max()
    size = expected.abs().max()
    return bool(error <= (8 * torch.finfo(found.dtype).eps + 2e-4) * size)


@functools.cache
def passes(part: str, device: torch.device, dtype: torch.dtype, *details: object) -> bool:
    """Whether a part of `PARTS` is right on this device. If it is not, this warns once."""
    if not device_of(device).has_numbers:
        return True
    generator = torch.Generator().manual_seed(0)

    def noise(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device="cpu").to(device, dtype)

    with torch.inference_mode():
        failure = failure_of(lambda: PARTS[part](noise, *details))
    if failure:
        warn_of_fallback(f"its {part} kernel", failure)
    return not failure


def attention_passes(
    shapes: Iterable[AttentionShape], device: torch.device, dtype: torch.dtype
) -> bool:
    return all(passes("attention", device, dtype, shape) for shape in set(shapes))


def decoder_passes(spec: Spec, device: torch.device, dtype: torch.dtype) -> bool:
    """Whether every kernel that this decoder launches is right."""
    parts: set[tuple[Any, ...]] = {("layer",)}
    for layer in spec.layers:
        mixer = layer.mixer
        if layer.has_quantised_weights or (layer.feed_forward and layer.feed_forward.experts):
            parts.add(("experts",))
        if mixer and not isinstance(mixer, Attention):
            parts.add(("history", getattr(mixer, "shape", None), mixer.filter.weight.shape[-1]))
    are_right = all(passes(name, device, dtype, *details) for name, *details in parts)
    return are_right and attention_passes(spec.attention_shapes, device, dtype)


def _attention(noise: Callable[..., Tensor], shape: AttentionShape) -> bool:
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


def _layers(noise: Callable[..., Tensor]) -> bool:
    from pyuqfast.engine.kernels import layer_kernels

    stream, update = noise(2, 5, 48)
    weight = noise(48)
    q, k, v = noise(3, 5, 96)
    norm = Norm(weight, 1e-5, 0.0)
    angles = noise(2, 5, 24).float()
    pool = noise(1, 2, 5, 96)

    def normed(x: Tensor) -> Tensor:
        return torch.rms_norm(x.float(), [48], weight.float(), 1e-5)

    def rotated(x: Tensor) -> Tensor:
        low, high = normed(x.view(5, 2, 48).transpose(0, 1)).chunk(2, -1)
        cos, sin = angles
        return torch.cat((low * cos - high * sin, high * cos + low * sin), -1)

    added, output = layer_kernels.add_and_norm(
        stream, layer_kernels.Update(update, norm, 0.5), norm
    )
    slots = torch.arange(5, device=pool.device)
    query = layer_kernels.rotate_and_store(q, k, v, norm, norm, angles, pool, slots)
    return (
        is_close(added, stream + 0.5 * normed(update))
        and is_close(output, normed(added))
        and is_close(query[0], rotated(q))
        and is_close(pool[0], torch.cat((rotated(k), v.view(5, 2, 48).transpose(0, 1)), -1))
        and is_close(layer_kernels.gate("silu", q, k), torch.nn.functional.silu(q) * k)
        and is_close(layer_kernels.gate("sigmoid", q, k), q.sigmoid() * k)
    )


def _experts(noise: Callable[..., Tensor]) -> bool:
    """Check the experts' kernel, with few and many tokens for its two blocks, and in FP8."""
    from pyuqfast.engine.kernels.expert_kernel import Groups

    weight = noise(4, 80, 96)
    bias = noise(4, 80)
    codes = weight.cpu().to(torch.float8_e4m3fn)
    scales = noise(4, 80, 2).float()
    fp8 = Quantised(
        codes.view(torch.uint8).flatten(0, 1).to(bias.device), "FP8", scales.flatten(0, 1), 64
    )
    expanded = codes.float().to(bias.device) * scales.repeat_interleave(64, -1)[..., :96]
    cases: list[tuple[Any, Tensor]] = [(weight, weight.float()), (fp8, expanded)]
    for x, (given, exact) in itertools.product([noise(5, 96), noise(70, 96)], cases):
        chosen = x[:, :4].topk(2).indices
        expected = (exact[chosen] * x[:, None, None]).sum(-1) + bias[chosen]
        if not is_close(Groups.of(chosen, 4).product(x, given, bias), expected.flatten(0, 1)):
            return False
    return True


def _history(noise: Callable[..., Tensor], shape: RecurrentShape | None, width: int) -> bool:
    """A chain that is folded into a checkpoint, and then branches near its end."""
    from pyuqfast.engine.kernels import history_kernels

    channels = 2 * shape.keys + shape.values if shape else 48
    taps = Filter(noise(channels, 1, width) / width, noise(channels))
    mixer: Recurrent | ShortConvolution = ShortConvolution(taps)
    if shape:
        rates, biases, skips = noise(3, shape.heads)
        skips = None if shape.is_delta_rule else skips
        mixer = Recurrent(shape, taps, rates - 4, biases, skips, 0.0, 9.0, Norm(rates, 0, 0))
    tree = _C.TokenTree()
    history = History(tree, {0: mixer}, (), most_fold=16)
    chain = tree.walk(-1, range(50))[1:]
    tips = tree.step([chain[-1], chain[-1], chain[-4]], range(50, 53))
    given = noise(len(tree), 2 * channels + 2 * shape.heads if shape else channels)
    plans = TritonPlans([], given.device)
    for nodes in chain, tips:
        history.to_forward(nodes)
        words, slots = upload(
            [plans.words(tree, nodes, history.plan(nodes))[0], np.array(nodes)], given.device
        )
        plan = plans.tiling(slots, words, False).history
        x = given[slots]
        windows, *memory = history.layers[0]
        inputs = x.narrow(1, shape.layout.channels if shape else 0, channels)
        found = history_kernels.convolve(inputs, taps, windows, plan, silu=bool(shape))
        if isinstance(mixer, Recurrent):
            mixed = found
            found = x.new_empty((len(x), mixer.shape.values))
            history_kernels.recur(mixer, x, mixed, memory, plan, found)
        tree.mark_forwarded(nodes, False)
    lineages = upload([np.array(tree.lineage(tip)) for tip in tips], given.device)
    return is_close(
        found, torch.stack([mix_in_torch(mixer, given[nodes])[-1] for nodes in lineages])
    )


def draws_natively(logits: Tensor) -> bool:
    if logits.is_cuda:
        return passes("draw", logits.device, logits.dtype)
    return logits.is_cpu or logits.is_meta


def _draw(noise: Callable[..., Tensor]) -> bool:
    logits = 4 * noise(4, 5001)
    rows, uniforms = upload([np.arange(16) % 4, np.linspace(0.03, 0.97, 16)], logits.device)
    misses = 0
    for options in (0.0, 1.0, 0), (0.7, 1.0, 0), (1.5, 0.9, 0), (1.5, 0.8, 20):
        arguments = logits, rows, uniforms, *options
        misses += int(
            (sampler.draw_natively(*arguments) != sampler.draw_in_torch(*arguments)).sum()
        )
    return misses <= 1  # rounding may turn a draw at the very edge of a token


PARTS: dict[str, Callable[..., bool]] = {
    "attention": _attention,
    "layer": _layers,
    "experts": _experts,
    "history": _history,
    "draw": _draw,
}
