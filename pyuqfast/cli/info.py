"""``pyuqfast info``"""

import json
import platform
from importlib.metadata import version
from typing import Annotated, Any

from typer import Exit, Option

from pyuqfast.cli import flags
from pyuqfast.cli.shared_options import quieten_transformers


def info(
    as_json: flags.Json = False,
    model: Annotated[
        str | None, Option(help="Also say how this model would be run, and why.")
    ] = None,
    dtype: Annotated[str | None, Option(help="For --model. Default: the fastest.")] = None,
    quantize: Annotated[str | None, Option(help="For --model: q8_0.")] = None,
    device: Annotated[
        str | None, Option(help="For --model. Default: a GPU if there is one.")
    ] = None,
    model_kwargs: Annotated[str | None, Option(help="For --model: a JSON object.")] = None,
) -> None:
    """Show the instruction set in use, the state of CUDA, and versions. Check a GPU's kernel."""
    import torch

    from pyuqfast.engine.kernels.build import build_info

    facts: dict[str, Any] = {"python": platform.python_version()}
    facts |= {name: version(name) for name in ("pyuqfast", "torch", "transformers")}
    facts |= build_info()
    facts["threads"] = torch.get_num_threads()
    works = True
    if not facts["cuda_architectures"]:
        facts["cuda"] = "not in this build; install again with nvcc on the PATH"
    elif not torch.cuda.is_available():
        facts["cuda"] = "kernels built, but torch sees no GPU"
    else:
        works, verdict = check_kernel("cuda")
        facts["cuda"] = f"{torch.cuda.get_device_name()}: {verdict}"
    from pyuqfast.engine.device import why_no_triton

    cause = why_no_triton(torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    facts["triton"] = f"not used: {cause}, so a GPU takes the torch route" if cause else "installed"
    if model is not None:
        quieten_transformers()
        from pyuqfast.engine.local.executor import LocalExecutor
        from pyuqfast.engine.models import loading

        more = flags.parsed("model_kwargs", model_kwargs)
        loaded, _ = loading.load(model, device, dtype, None, more, quantize)
        executor = LocalExecutor(loading.adopt(loaded))
        facts |= {**executor.describe(), **executor.explain()}
    elif dtype or quantize or device or model_kwargs:
        raise ValueError("--dtype, --quantize, --device and --model-kwargs need --model.")
    if as_json:
        print(json.dumps(facts))
    else:
        for name, value in facts.items():
            shown = (", ".join(value) or "none") if isinstance(value, list) else value
            print(f"{name:<20}{shown}")
    raise Exit(0 if works else 1)


def check_kernel(device: str) -> tuple[bool, str]:
    """Compare the kernel with `reference` on peaked, unaligned rows of every dtype."""
    import torch

    from pyuqfast import ops, reference

    generator = torch.Generator().manual_seed(0)
    logits = (4 * torch.randn(4, 3, 50257, generator=generator)).to(device)
    targets = torch.randint(50257, (4, 3), generator=generator).to(device)
    errors = []
    try:
        for dtype in torch.float32, torch.bfloat16, torch.float16:
            for name in "ensemble_logprobs", "token_stats":
                found, expected = (
                    getattr(m, name)(logits.to(dtype), targets) for m in (ops, reference)
                )
                errors += [
                    (a - b).abs().max().float() for a, b in zip(found, expected, strict=True)
                ]
        error = torch.stack(errors).max().item()
    except RuntimeError as failure:
        return False, f"the kernel FAILED to run: {failure}"
    works = error <= 1e-4
    return works, f"the kernel {'matches' if works else 'DIFFERS from'} the reference ({error:.1e})"
