"""The ops inside torch's machinery: opcheck, compile, autocast and higher derivatives."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.testing import assert_close

from pyuqfast import ops, reference
from pyuqfast.ops import linear, operators
from tests.ops.contract import exact_logprobs, peaked
from tests.ops.gradients import exact_stats, floats, grads_of
from tests.ops.linear import VOCAB, exact, head


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    monkeypatch.setattr(linear, "_CPU_TILE", (8, 50))


def test_opcheck():
    logits, targets = peaked(2, 3, 40)
    for op in operators.token_logprobs, operators.token_stats:
        torch.library.opcheck(op, (logits.requires_grad_(), targets, 0.7, -100))
    torch.library.opcheck(operators.ensemble_logprobs, (logits, targets, -100))
    torch.library.opcheck(linear._part_stats, (*head(rows=(11,), targets=(2,)), 5.0, 0.7))


def everything(impl, hidden, weight, bias, targets):
    logits = torch.nn.functional.linear(hidden, weight, bias)
    return (
        impl.token_logprobs(logits, targets, 0.7),
        *floats(impl.token_stats(logits, targets)),
        *impl.ensemble_logprobs(logits, targets),
        *floats(impl.linear_token_stats(hidden, weight, targets, bias, 6.0)),
    )


def test_forward_and_backward_compile_into_one_graph():
    compiled = torch.compile(everything, fullgraph=True, backend="aot_eager")
    for rows in (3, 7), (4, 5):  # the second call compiles for any size
        *inputs, targets = head(rows=rows)
        found, expected = compiled(ops, *inputs, targets), everything(reference, *inputs, targets)
        assert_close(found, expected, atol=1e-4, rtol=1e-5)
        assert_close(grads_of(found, *inputs), grads_of(expected, *inputs), atol=2e-4, rtol=1e-4)


def test_autocast_casts_as_for_a_linear_layer():
    *inputs, targets = head()
    with torch.autocast("cpu", torch.bfloat16):
        found, expected = (everything(impl, *inputs, targets) for impl in (ops, reference))
        ours = grads_of(found, *inputs)
    assert_close(found, expected, atol=0.05, rtol=0)
    assert not torch.allclose(found[-1], everything(ops, *inputs, targets)[-1], atol=1e-4)
    for one, other in zip(ours, grads_of(expected, *inputs), strict=True):
        assert (one.dtype, (one - other).norm() < 0.03 * other.norm()) == (torch.float32, True)


@pytest.mark.parametrize("op", ["logprobs", "stats", "ensemble", "linear"])
def test_second_derivatives_match_float64(op):
    *inputs, targets = head()
    logits, wide = (
        inputs[0].to(d) @ inputs[1].to(d).T + inputs[2] for d in (torch.float, torch.double)
    )
    ours, theirs = {
        "logprobs": lambda: (
            [ops.token_logprobs(logits, targets)],
            [exact_logprobs(wide, targets)],
        ),
        "stats": lambda: (floats(ops.token_stats(logits, targets)), exact_stats(wide, targets)),
        "ensemble": lambda: (
            [ops.ensemble_logprobs(logits, targets).ensemble],
            [exact_logprobs(wide, targets).sum(-1).logsumexp(-1)],
        ),
        "linear": lambda: (
            floats(ops.linear_token_stats(*inputs[:2], targets, inputs[2], 5.0)),
            exact(*inputs, targets, 5.0)[0],
        ),
    }[op]()
    second = [grads_of(grads_of(x, *inputs, create_graph=True), *inputs) for x in (ours, theirs)]
    assert_close(*second, atol=1e-3, rtol=1e-3)


def test_torch_func_and_forward_mode():
    logits, targets = peaked(3, 40)
    expected = torch.nn.functional.one_hot(targets, 40) - logits.softmax(-1)
    assert_close(
        torch.func.vmap(torch.func.grad(ops.token_logprobs), (0, None))(logits, targets[0])[0],
        expected[0],
    )
    with forward_ad.dual_level():
        dual = ops.token_logprobs(forward_ad.make_dual(logits, logits.cos()), targets)
        assert_close(forward_ad.unpack_dual(dual).tangent, (expected * logits.cos()).sum(-1))


def largest_allocations(work):
    with torch.profiler.profile(profile_memory=True) as profile:
        work()
    return sorted(event.self_cpu_memory_usage for event in profile.events())[::-1]


def test_the_backward_pass_allocates_only_the_gradient():
    logits, targets = peaked(8, 4000)
    loss = sum(x.sum() for x in floats(ops.token_stats(logits.requires_grad_(), targets)))
    first, second, *_ = largest_allocations(loss.backward)
    assert (first, second < 1000) == (logits.nbytes, True)


def test_the_logits_of_a_linear_layer_are_never_held():
    hidden, weight, _, targets = head(rows=(100,))
    work = lambda: ops.linear_token_stats(hidden, weight, targets).logprob.sum().backward()  # noqa: E731
    assert largest_allocations(work)[0] < 100 * VOCAB * 4 / 5


@pytest.mark.parametrize("impl", [ops, reference], ids=["ops", "reference"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"targets": torch.full((3, 7), VOCAB)}, f"target {VOCAB} is out of range"),
        ({"targets": torch.full((3, 7), -1)}, "target -1 is out of range"),
        ({"targets": torch.zeros(3).long()}, "do not fit"),
        ({"weight": torch.zeros(9, VOCAB)}, r"must be \[..., D\], \[V, D\]"),
        ({"bias": torch.zeros(VOCAB).half()}, "share a dtype"),
        ({"softcap": 0}, "softcap must be positive"),
    ],
)
def test_bad_arguments_of_linear_token_stats_are_named(impl, change, message):
    arguments = dict(zip(("hidden", "weight", "bias", "targets"), head(), strict=True))
    with pytest.raises((TypeError, ValueError), match=message):
        impl.linear_token_stats(**arguments | change)
