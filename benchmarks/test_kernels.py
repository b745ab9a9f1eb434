"""The fused kernel against PyTorch."""

import itertools
import math

import pytest
import torch
from torch.testing import assert_close

from benchmarks import measure
from benchmarks.report import FLOOR, OURS
from pyuqfast import ops

CPU_CASES = [
    (rows, vocab, dtype)
    for rows, vocab in [(64, 49152), (512, 128256)]
    for dtype in ["float32", "bfloat16"]
]
GPU_CASES = [(512, 128256, "float32"), *((n, 128256, "bfloat16") for n in (8, 64, 512, 8192))]
TOKENS = 4  # of an answer: rows = paths x tokens
GPU_ROTATION_BYTES = 256 << 20  # several times an L2 cache


def pytest_generate_tests(metafunc):
    """On a CPU the contenders take turns, so that a slow spell of the machine decides no ratio."""
    on_gpu = metafunc.config.option.device.startswith("cuda")
    cases = GPU_CASES if on_gpu else CPU_CASES
    long = metafunc.config.option.long
    cases = cases if long or on_gpu else cases[2:]
    metafunc.parametrize("case", cases, ids=lambda case: "-".join(map(str, case)), scope="module")
    metafunc.parametrize("op", ["token_logprobs", "ensemble_logprobs"][: 1 + long])
    metafunc.parametrize("turn", range(1 if on_gpu else 4))
    metafunc.parametrize("name", [OURS, FLOOR, "torch.compile", "eager", "Liger", "TRL"])


@pytest.fixture(scope="module")
def chosen(case):
    """Each contender's fastest form, and about how long it takes."""
    return {}


@pytest.fixture(scope="module")
def inputs(case, device):
    """Buffers of peaked logits, their targets, and the first one's log-probabilities in float64."""
    rows, vocab, dtype = case
    torch.manual_seed(0)
    logits = torch.randn(rows // TOKENS, TOKENS, vocab, device=device).mul_(3)
    targets, favourites = torch.randint(vocab, (2, *logits.shape[:2]), device=device)
    logits = logits.scatter_(-1, favourites[..., None], 18.0).to(getattr(torch, dtype))
    exact = [
        x.double().log_softmax(-1)[range(TOKENS), t] for x, t in zip(logits, targets, strict=True)
    ]
    copies = GPU_ROTATION_BYTES // logits.nbytes if device.type == "cuda" else 0
    return [logits, *(logits.clone() for _ in range(copies))], targets, torch.stack(exact)


def log_softmax_gather(logits, targets):
    return logits.log_softmax(-1, dtype=torch.float32).gather(-1, targets[..., None])[..., 0]


def gather_less_logsumexp(logits, targets):
    return logits.gather(-1, targets[..., None])[..., 0].float() - logits.float().logsumexp(-1)


def liger(logits, targets):
    loss = pytest.importorskip("liger_kernel.transformers.functional").liger_cross_entropy
    return -loss(logits.flatten(0, 1), targets.flatten(), reduction="none").view(targets.shape)


def trl(logits, targets):
    return pytest.importorskip("trl.trainer.utils").selective_log_softmax(logits, targets)


def over_paths(token_logprobs):
    return token_logprobs.sum(-1).logsumexp(-1) - math.log(token_logprobs.shape[-2])


def contenders(op, name):
    """A rival may have several forms. The fastest one represents it."""
    if name == FLOOR:
        return [lambda logits, _: measure.read_once(logits)]
    if name == OURS:
        ensemble = lambda *arguments: ops.ensemble_logprobs(*arguments).ensemble  # noqa: E731
        return [ops.token_logprobs if op == "token_logprobs" else ensemble]
    forms = {"Liger": [liger], "TRL": [trl]}.get(name, [log_softmax_gather, gather_less_logsumexp])
    if op == "ensemble_logprobs":
        forms = [lambda x, t, form=form: over_paths(form(x, t)) for form in forms]
    if name == "torch.compile":
        torch.compiler.reset()
        return [torch.compile(form, dynamic=False, fullgraph=True) for form in forms]
    return forms


def test_kernel(timed, device, case, inputs, chosen, op, turn, name):
    (logits, *others), targets, exact = inputs
    on_gpu = device.type == "cuda"
    if name == "Liger" and not on_gpu:
        pytest.skip("Liger needs a GPU")
    if name == "torch.compile" and on_gpu and op == "ensemble_logprobs" and case[0] != 64:
        pytest.skip("compiling every case would not fit gpu-check's time")
    buffers = itertools.cycle([*others, logits])
    calls = 20 if on_gpu else 1

    def best(form):
        return min(
            measure.seconds(lambda: form(next(buffers), targets), device, calls) for _ in range(5)
        )

    if (op, name) not in chosen:
        forms = contenders(op, name)
        expected = exact if op == "token_logprobs" else over_paths(exact)
        # Liger and TRL answer in the dtype of the logits.
        rtol = 2e-2 if name in ("Liger", "TRL") else 1e-5
        for form in forms if name != FLOOR else ():
            assert_close(form(logits, targets).double(), expected, atol=1e-3, rtol=rtol)
        chosen[op, name] = min(((best(form), form) for form in forms), key=lambda pair: pair[0])
    seconds, form = chosen[op, name]
    work = f"{op}, {case[0]:,} x {case[1]:,} {case[2]}"
    rounds = 5 if on_gpu else math.ceil(0.25 / seconds)
    timed(work, name, lambda: form(next(buffers), targets), rounds=rounds, calls=calls)
