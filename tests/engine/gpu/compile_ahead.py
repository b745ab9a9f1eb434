"""Compiles the Triton kernels for GPUs that are not here, and reports registers and spills.

    python -m tests.engine.gpu.compile_ahead [--quick]

The launches are the product's own, so each kernel gets the blocks and the alignment hints that it
gets on a GPU. The exit status is 1 if one spills much, or needs more shared memory than a GPU has.
"""

import itertools
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

from pyuqfast.engine.kernels import (
    attention_kernel,
    expand_kernel,
    expert_kernel,
    history_kernels,
    layer_kernels,
)
from pyuqfast.engine.kernels.quantised import FORMATS, Quantised
from pyuqfast.engine.kernels.spec import Filter, Norm, Recurrent, RecurrentShape
from pyuqfast.engine.kernels.tiles import AttentionShape, LayerAttention
from pyuqfast.engine.kernels.triton_tiles import TritonPlans

SHARED_BYTES = 99 << 10  # the least that a block may have since Ampere
MOST_SPILLED_BYTES = 96  # ptxas may spill a few registers by choice, to fit one more block
# The recurrence holds a state beside its products, in the registers of four warps.
MOST_FOR_STATES = {torch.bfloat16: 192, torch.float16: 192, torch.float32: 2304}
SHAPES = {
    "Llama-3-8B": AttentionShape(32, 8, 128, 128, 0, 0.0, False),
    "SmolLM2-1.7B": AttentionShape(32, 32, 64, 64, 0, 0.0, False),
    "Gemma 2 9B": AttentionShape(16, 8, 256, 256, 4096, 50.0, False),
    "gpt-oss": AttentionShape(64, 8, 64, 64, 128, 0.0, True),
    "Qwen2.5-7B": AttentionShape(28, 4, 128, 128, 0, 0.0, False),
    "Phi-3": AttentionShape(32, 32, 96, 96, 0, 0.0, False),
    "Gemma 4": AttentionShape(32, 4, 512, 512, 0, 0.0, False),
}


def launches(shape, dtype, *, every_kernel):
    """The kernels that one layer launches, each with its arguments."""
    found = []
    JITFunction.run = lambda kernel, *arguments, grid, warmup, **options: found.append(
        (kernel, arguments, options)
    )
    query = torch.empty(1, 16, shape.heads, shape.key_size, dtype=dtype).transpose(1, 2)
    key = query[:, : shape.key_heads]
    pool = torch.empty(1, shape.key_heads, 64, 2 * shape.key_size, dtype=dtype)
    layer = LayerAttention(
        pool, 0.1, shape.softcap, torch.empty(shape.heads) if shape.has_sinks else None
    )
    slots, words = torch.empty(16, dtype=torch.int64), torch.empty(9, dtype=torch.int32)
    tiling = TritonPlans([shape], pool.device).tiling(slots, words, has_chains=True)
    tiling.tiles(shape, query).attend(query, key, key, layer)
    rows = torch.empty(16, 4096, dtype=dtype)
    hidden, norm = rows[None, None], Norm(rows[0], 1e-5, 0.0)
    attention_kernel.store(hidden, hidden[..., :0], hidden, slots)
    layer_kernels.add_and_norm(rows, layer_kernels.Update(rows, norm, 1.0), norm)
    q, k = (x.transpose(1, 2).flatten(2)[0] for x in (query, key))
    angles = torch.empty(2, 16, shape.key_size // 2)
    layer_kernels.rotate_and_store(q, k, k, norm, norm, angles, pool, slots)
    layer_kernels.gate("silu", rows, rows)
    for tokens in 4, 64:  # each takes other blocks
        groups = expert_kernel.Groups.of(torch.zeros(tokens, 2, dtype=torch.int64), 2)
        groups.product(rows.new_empty(tokens, 4096), rows.new_empty(2, 1024, 4096))
        fp8 = Quantised(
            torch.empty(2048, 4096, dtype=torch.uint8), "FP8", torch.empty(2048, 32), 128
        )
        groups.product(rows.new_empty(tokens, 4096), fp8)
    for kind, (size, size_in_bytes) in FORMATS.items():
        data = torch.empty(64, 4096 // size * size_in_bytes, dtype=torch.uint8)
        scales = {"FP8": torch.empty(64, 32), "MXFP4_APART": data}.get(kind)
        weight = Quantised(data, kind, scales, 128, torch.zeros(16, dtype=torch.uint8))
        expand_kernel.expand(weight, rows.new_empty(64, 4096), slots[:3] if "K" in kind else None)
    for sizes in (True, 32, 16, 128, 128), (False, 48, 1, 128, 64):  # Qwen3.5's and Granite 4's
        channels, heads = 2 * (sizes := RecurrentShape(*sizes)).keys + sizes.values, rows[0]
        taps, given = Filter(rows.new_empty(channels, 1, 4), None), rows.new_empty(16, 2 * channels)
        mixer = Recurrent(
            sizes, taps, heads, heads, None if sizes.is_delta_rule else heads, 0.0, 9.0, norm
        )
        mixed = history_kernels.convolve(given[:, :channels], taps, rows, tiling.history, silu=True)
        memory = rows, torch.empty(16), torch.empty(1, sizes.value_size)
        history_kernels.recur(mixer, given, mixed, memory, tiling.history, rows)
    return found if every_kernel else found[1:3]


def compiled(kernel, arguments, options, architecture):
    backend = make_backend(target := GPUTarget("cuda", architecture, 32))
    bind = create_function_from_signature(kernel.signature, kernel.params, backend)
    parsed, signature, constants, hints = kernel._pack_args(
        backend, options, *bind(*arguments, **options)
    )
    return triton.compile(ASTSource(kernel, signature, constants, hints), target, vars(parsed))


def registers_and_spills(binary):
    with tempfile.NamedTemporaryFile(suffix=".ptx", mode="w") as file:
        print(ptx := binary.asm["ptx"], file=file, flush=True)
        architecture = re.search(r"\.target (\w+)", ptx)[1]
        command = [triton.knobs.nvidia.ptxas.path, "-v", f"-arch={architecture}", "-o", "/dev/null"]
        log = subprocess.run(
            [*command, file.name], capture_output=True, text=True, check=True
        ).stderr
    return (
        int(re.search(rf"(\d+) {what}", log)[1]) for what in ("registers", "bytes spill stores")
    )


def main():
    cases = [*itertools.product(SHAPES, [torch.bfloat16, torch.float16, torch.float32])]
    print("| Kernel | Shape | Type | GPU | Registers | Spilled bytes | Shared KiB | Tensor cores |")
    print("|---|---|---|---|--:|--:|--:|---|")
    faults, everything = 0, cases[:1] if "--quick" in sys.argv else cases[:3]
    for case in [cases[0], cases[2], cases[6], cases[18]] if "--quick" in sys.argv else cases:
        name, dtype = case
        for launch in launches(SHAPES[name], dtype, every_kernel=case in everything):
            for architecture in 80, 90:
                binary = compiled(*launch, architecture)
                (registers, spills), shared = registers_and_spills(binary), binary.metadata.shared
                cores = re.search(r"wgmma|mma(?=\.sync)|$", binary.asm["ptx"])[0] or "no"
                cells = binary.name, name, str(dtype)[6:], f"sm_{architecture}", registers, spills
                print(f"| {' | '.join(map(str, (*cells, shared >> 10, cores)))} |", flush=True)
                is_recurrent = binary.name == "recur_kernel"
                most = MOST_FOR_STATES[dtype] if is_recurrent else MOST_SPILLED_BYTES
                faults += spills > most or shared > SHARED_BYTES
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())
