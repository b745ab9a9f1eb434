"""The GPU route, on torch's meta device: it too refuses CPU operands and cannot be read cheaply."""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from pyuqfast import _C, Engine, reference
from pyuqfast.engine.kernels import tiles
from pyuqfast.engine.requests import Query, ScoreRequest
from pyuqfast.engine.token_engine import _job
from tests.models import count_tokens, ids, tiny

aten = torch.ops.aten
DATA_DEPENDENT = {aten._local_scalar_dense.default, aten.nonzero.default, aten.equal.default}


class Watch(TorchDispatchMode):
    """Counts waits for the device, and fails on an operation that mixes it with the host."""

    def __init__(self):
        super().__init__()
        self.waits = 0

    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        keywords = keywords or {}
        tensors = [t for t in tree_leaves((arguments, keywords)) if isinstance(t, torch.Tensor)]
        devices = {t.device.type for t in tensors if t.dim()}
        assert len(devices) <= 1 or op is aten.copy_.default, f"{op} mixes devices"
        assert op not in DATA_DEPENDENT or not tensors[0].is_meta, f"{op} waits for the device"
        to_host = keywords.get("device") == torch.device("cpu")
        if to_host and tensors and tensors[0].is_meta:
            self.waits += 1
            return torch.arange(tensors[0].numel()).remainder(200).add(3).to(tensors[0].dtype)
        return op(*arguments, **keywords)


@pytest.fixture(params=["llama", "gemma2"])
def on_meta(request):
    model = tiny(request.param, "eager")
    engine = Engine(model, backend="shared")
    return engine, count_tokens(model.to("meta"))


@pytest.mark.parametrize("top_p", [1.0, 0.9])
def test_a_decode_step_waits_once(on_meta, top_p):
    engine, passes = on_meta
    with Watch() as watch:
        engine.sample(*ids(9), max_new_tokens=4, top_p=top_p, stop_token_ids=())
    assert (watch.waits, len(passes)) == (4, 4)


def test_scoring_waits_once_however_many_passes_it_takes(on_meta, monkeypatch):
    monkeypatch.setattr("pyuqfast.engine.device.Device.pass_tokens", 40)
    engine, passes = on_meta
    queries = [Query([3, 4]), Query([5], bytes(np.arange(257) < 9))]
    with Watch() as watch:
        next(engine._executor.run([_job(ScoreRequest(*ids(9), ids(30, 40, 20), [queries] * 3))]))
    assert (watch.waits, len(passes)) == (1, 3)


def test_torchs_attention_is_one_fused_call_for_each_layer_and_never_cudnns(monkeypatch):
    engine, allowed, attend = Engine(tiny()), [], tiles.scaled_dot_product_attention
    engine._executor.route = "torch"

    def spy(*arguments, **options):
        allowed.append(torch.backends.cuda.cudnn_sdp_enabled())
        return attend(*arguments, **options)

    monkeypatch.setattr(tiles, "scaled_dot_product_attention", spy)
    with torch.profiler.profile() as profile:
        engine.score_many((prefix, ids(30, 40), [[3]]) for prefix in ids(50, 9, 70))
    assert sum("flash_attention" in event.name for event in profile.events()) == 2
    assert (allowed, torch.backends.cuda.cudnn_sdp_enabled()) == ([False, False], True)


def test_the_batch_is_sized_from_the_memory_that_is_free(monkeypatch):
    executor = Engine(tiny())._executor
    monkeypatch.setattr(type(executor.model), "device", torch.device("cuda"))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (2_000_000, 10**11))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 9_000_000)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: 8_440_000)
    token_bytes = 2 * 2 * (8 + 8) * 4  # layers, key heads, a key and a value, float32
    assert executor.batch_tokens == pytest.approx(0.7 * 2_560_000 / token_bytes, abs=1)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (10**9 - 560_000, 10**11))
    assert executor.batch_tokens == pytest.approx(0.7e9 / token_bytes, abs=1)


def test_the_reference_needs_no_float64_on_a_device_that_has_none():
    class OnMps(torch.Tensor):
        is_mps = True

        @classmethod
        def __torch_function__(cls, *given, **named):
            result = super().__torch_function__(*given, **named)
            with torch._C.DisableTorchFunctionSubclass():
                assert getattr(result, "dtype", None) != torch.float64
            return result

    logits, targets = torch.randn(2, 3, 4, 9), torch.randint(9, (2, 3, 4))
    found = reference.ensemble_logprobs(logits.as_subclass(OnMps), targets).ensemble
    paths = logits.double().log_softmax(-1).gather(-1, targets[..., None]).sum((-1, -2))
    assert found.tolist() == pytest.approx(paths.exp().mean(-1).log().tolist(), abs=1e-4)


def test_gathered_keys_grow_as_prompt_plus_paths():
    tree = _C.TokenTree()
    tips = tree.step(tree.walk(-1, range(8000))[-1:] * 512, range(512))
    plan = _C.TilePlan(tree, tips, range(512), 32, 0)
    assert tiles._merge_tiles(plan)[0].size <= 2 * 8512


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_on_a_gpu_a_step_waits_only_for_its_own_results(dtype, monkeypatch):
    engine = Engine(tiny().to("cuda", dtype), backend="shared")
    for _ in range(3):  # the kernels' checks and the graphs' captures wait too
        engine.sample(*ids(9), max_new_tokens=5, temperature=0, stop_token_ids=())
    waits, wait = [], torch.cuda.Event.synchronize
    monkeypatch.setattr(torch.cuda.Event, "synchronize", lambda e: waits.append(e) or wait(e))
    torch.cuda.set_sync_debug_mode("error")  # for a wait on the whole stream
    try:
        engine.sample(*ids(9), max_new_tokens=5, temperature=0, stop_token_ids=())
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(waits) == 5
