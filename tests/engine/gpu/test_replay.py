"""A step that is recorded once and replayed on later steps' data equals the eager step."""

import contextlib
import gc
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from pyuqfast import Engine, Scorer
from pyuqfast.engine.device import Cpu, Device
from pyuqfast.engine.kernels import transfer, triton_tiles
from pyuqfast.engine.local import graphs, readout, runner
from pyuqfast.engine.models import pool
from pyuqfast.engine.requests import HiddenMeansRequest, Query, ScoreRequest
from tests.engine.gpu import stand_ins
from tests.engine.gpu.stand_ins import DEVICE, ON_GPU, triton_engine, use_graphs
from tests.engine.local.test_device_discipline import Watch
from tests.engine.local.test_scheduler import sampling_job
from tests.engine.models.test_fp8 import load, save_in_fp8
from tests.models import ids, long_but, plain_table, tiny, tiny_tokenizer

# The interpreter is slow.
NARROW = {"num_attention_heads": 2, "num_key_value_heads": 1}
SMALL = NARROW | {"num_hidden_layers": 1}
REQUESTS = [(prefix, ids(1, 2, seed=n), ids(2)) for n, prefix in enumerate(ids(3, 2, 1, 3))]


@pytest.fixture
def replays(monkeypatch):
    return use_graphs(monkeypatch)


def assert_scores_are_right(engine, model):
    for request in REQUESTS:
        assert_close(engine.score(*request), plain_table(model, *request), atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", long_but(["llama"], ["llama", "gemma2"]))
def test_replayed_steps_equal_eager_ones_as_paths_finish_and_join(replays, family):
    model = tiny(family, "eager", **NARROW)
    eager, graphed = Engine(model), triton_engine(model, max_batch_tokens=110, draft_rows=0)
    eager._executor.route = "torch"

    def paths(engine):
        jobs = (sampling_job(prefix, 6, 7, range(50)) for prefix in ids(4, 9, 2, 6))
        return list(engine._executor.run(jobs))

    expected = paths(eager)
    assert len({len(path) for job in expected for path in job}) > 4
    assert paths(graphed) == expected
    assert len(replays) >= 8
    assert len(set(replays)) >= 2  # buckets


def test_masks_and_penalties_reach_the_device_with_a_replayed_step(replays):
    tokenizer = tiny_tokenizer()
    model = tiny("llama", "eager", vocab_size=len(tokenizer), **SMALL)
    eager, graphed = (Scorer(model, tokenizer, template=None) for _ in range(2))
    executor = triton_engine(model)._executor
    graphed._pipeline = replace(graphed._pipeline, executor=executor)
    schema = {"type": "array", "items": {"enum": [1, 2, 3]}, "minItems": 3, "maxItems": 3}
    how = {"schema": schema, "n_paths": 2, "frequency_penalty": 1, "seed": 0}
    found, expected = (scorer.ask("Why?", **how) for scorer in (graphed, eager))
    assert [path.text for path in found.paths] == [path.text for path in expected.paths]
    assert (found.nll, bool(replays)) == (pytest.approx(expected.nll, abs=1e-3), True)


@pytest.mark.long
def test_graphs_outlive_a_call_but_not_a_move_of_the_pool_or_a_change_of_the_model(replays):
    engine = triton_engine(model := tiny(**SMALL))
    for change in (
        lambda: None,
        lambda: engine.score(*ids(90), [[]], [[3]]),  # the pool grows
        lambda: setattr(model.model.layers[0].self_attn, "scaling", 1.0),
        lambda: setattr(model.model.norm.weight, "data", 2 * model.model.norm.weight.data),
    ):
        change()
        earlier = set(replays)
        replays.clear()
        assert_scores_are_right(engine, model)
        assert replays
        assert not earlier & set(replays)
    earlier = set(replays)
    model.model.norm.weight.data.mul_(0.5)  # a graph reads the weights where they lie
    assert_scores_are_right(engine, model)
    assert set(replays) == earlier


def test_a_probe_is_read_inside_the_graph(replays):
    engine = triton_engine(model := tiny(**NARROW))
    weights = torch.linspace(-1, 1, 2 * model.config.hidden_size).view(-1, 2)
    executor, (prefix, *paths) = engine._executor.tapping([1], weights.numpy()), ids(20, 2, 3, 2, 1)

    def job():
        found = []
        for path in paths:
            found.append((yield HiddenMeansRequest(prefix, [path], [[slice(None)]]))[0, 0].tolist())
        return found

    list(executor.run([job()]))  # after which the pool has stopped growing
    replays.clear()
    for path, found in zip(paths, next(executor.run([job()])), strict=True):
        tokens = torch.tensor([prefix + path], device=model.device)
        rows = model(tokens, output_hidden_states=True).hidden_states[1][0, len(prefix) :]
        assert found == pytest.approx((rows.mean(0).cpu() @ weights).tolist(), abs=1e-4)
    assert len(replays) >= 3


@pytest.mark.parametrize("family", long_but(["llama"], ["llama", "qwen3_moe"]))
def test_a_pass_with_chains_has_a_graph_of_its_own(replays, monkeypatch, family):
    monkeypatch.setattr(triton_tiles, "LEAST_IN_CHAINS", 1)
    monkeypatch.setattr(triton_tiles, "_LEAST_CHAIN", 12)
    engine = triton_engine(model := tiny(family, **SMALL), prefix_cache_tokens=0)
    engine.score(*ids(40), [[]], [[3]])  # after which the pool has stopped growing
    for seed in range(3):
        for request in ids(12, 1, 2, seed=seed), ids(5, 4, 4, seed=seed):
            given = request[0], request[1:], [[3]]
            assert_close(engine.score(*given), plain_table(model, *given), atol=1e-4, rtol=0)
    assert (len(replays), len(set(replays))) == (4, 2)


@pytest.mark.parametrize(
    "family", ["llama", "gpt2", "gpt_oss", "deepseek_v3", "qwen3_moe", "olmo2"]
)
def test_no_pass_waits_for_the_device_or_copies_to_it(monkeypatch, family):
    """On the meta device, where a tensor that was left on the host shows as it would on a GPU."""
    engine, captured = Engine(model := tiny(family, "eager")), []
    model.to("meta")
    engine._executor = engine._executor.tapping([1], np.ones((32, 2), np.float32))  # with a probe
    engine._executor.route = "triton"
    monkeypatch.setattr(Device, "has_graphs", True)
    monkeypatch.setattr(graphs, "capture", lambda run, _: captured.append(run))
    with Watch():
        engine.score(*REQUESTS[0])
    assert len(captured) == 1


def test_drafts_run_from_graphs_and_change_no_path(replays):
    model, options = tiny(**SMALL), {"n_paths": 2, "max_new_tokens": 16, "temperature": 0}
    model.model.layers[0].self_attn.o_proj.weight.data.zero_()  # so that it repeats itself
    (start,) = Engine(model, draft_rows=0).sample([3], **options | {"n_paths": 1})
    expected = Engine(model, draft_rows=0).sample([3, *start, 3], **options)
    engine = triton_engine(model, prefix_cache_tokens=0)
    for _ in range(2):  # the first call captures the graphs
        replays.clear()
        assert engine.sample([3, *start, 3], **options) == expected
    assert 1 <= len(replays) < 8


def test_a_hook_is_never_skipped(replays):
    engine = triton_engine(model := tiny(**SMALL))
    assert_scores_are_right(engine, model)
    calls = []
    model.model.layers[0].register_forward_hook(lambda *_: calls.append(1))
    with pytest.warns(RuntimeWarning, match="skip a hook"):
        for request in REQUESTS:
            engine.score(*request)
    assert len(calls) == len(REQUESTS)


def test_a_model_that_waits_for_the_device_is_not_captured(replays, monkeypatch):
    model = tiny(**SMALL)
    norm = type(model.model.norm)
    monkeypatch.setattr(norm, "forward", lambda self, x: x * 0.5 if x.isfinite().all() else x)
    engine = triton_engine(model)
    with pytest.warns(RuntimeWarning, match="waits for the device"):
        assert_scores_are_right(engine, model)
    assert not replays


def stale_inputs(monkeypatch):
    """As if each step's inputs went to a new tensor, and not to the one that was captured."""
    trunk, kept = runner.Runner._whole_trunk, []

    def on_a_copy(self, inputs, *rest):
        with torch.utils._python_dispatch._disable_current_modes():
            kept.append(inputs.clone())
        trunk(self, kept[-1], *rest)

    monkeypatch.setattr(runner.Runner, "_whole_trunk", on_a_copy)


def padding_in_slot_0(monkeypatch):
    upload = transfer.upload
    monkeypatch.setattr(transfer, "upload", lambda a, *rest: upload([a[0].clip(0), *a[1:]], *rest))


def graphs_kept_when_the_pool_moves(monkeypatch):
    monkeypatch.setattr(pool.KVPool, "_drop_graphs", lambda self: None)


@pytest.mark.skipif(ON_GPU, reason="a stale address would spoil the device for the other tests")
@pytest.mark.parametrize(
    "fault", [stale_inputs, padding_in_slot_0, graphs_kept_when_the_pool_moves]
)
@pytest.mark.long
def test_a_mutant_is_caught(replays, monkeypatch, fault):
    fault(monkeypatch)
    monkeypatch.setattr(graphs.twins, "is_close", lambda *_: True)  # so that nothing falls back
    engine = triton_engine(model := tiny(**SMALL))
    with pytest.raises(AssertionError, match="not close"):
        for _ in range(2):
            assert_scores_are_right(engine, model)
            engine.score(*ids(90), [[]], [[3]])  # the pool grows


@pytest.mark.skipif(ON_GPU, reason="the copy would itself be captured")
def test_a_graph_that_differs_from_the_eager_pass_gives_way_to_it(replays, monkeypatch):
    stale_inputs(monkeypatch)
    engine = triton_engine(model := tiny(**SMALL))
    with pytest.warns(RuntimeWarning, match="CUDA graphs, because its numbers differ"):
        assert_scores_are_right(engine, model)
    assert len(replays) == 1


def test_running_out_of_memory_in_a_capture_loses_nothing(replays, monkeypatch):
    capture, failures = graphs.capture, [torch.OutOfMemoryError()]

    def fail_once(*arguments):
        if failures:
            raise failures.pop()
        return capture(*arguments)

    monkeypatch.setattr(graphs, "capture", fail_once)
    engine = triton_engine(model := tiny(**SMALL))
    with pytest.warns(RuntimeWarning, match="Memory ran out"):
        assert_scores_are_right(engine, model)
    assert_scores_are_right(engine, model)
    assert replays


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_the_rows_that_pad_a_bucket_hold_no_leftover_memory(replays, monkeypatch, family):
    """Each layer here has one scale for all its input, as some quantised ones do."""
    engine = triton_engine(model := tiny(family, **SMALL if family == "llama" else {}))
    expected = [plain_table(model, *request) for request in REQUESTS]
    empty = torch.Tensor.new_empty

    def soiled(like, *arguments, **options):
        tensor = empty(like, *arguments, **options)
        is_pool = tensor.dim() == 4 and tensor.shape[1] != graphs.BUCKETS[0]
        return tensor.fill_(torch.nan) if tensor.is_floating_point() and not is_pool else tensor

    def whole_trunk(self, *arguments, run=runner.Runner._whole_trunk):
        trunk = self.trunk
        self.trunk = lambda batch: (x := trunk(batch))._replace(rows=x.rows + 0 * x.rows.amax())
        run(self, *arguments)
        self.trunk = trunk

    monkeypatch.setattr(torch.Tensor, "new_empty", soiled)
    monkeypatch.setattr(runner.Runner, "_whole_trunk", whole_trunk)
    assert_close([engine.score(*request) for request in REQUESTS], expected, atol=1e-4, rtol=0)
    assert replays


def test_a_graph_that_gives_nan_fails_its_check(replays, monkeypatch):
    kind = torch.cuda.CUDAGraph if ON_GPU else stand_ins.Recording
    replay = kind.replay

    def spoilt(graph):
        replay(graph)
        engine._executor.store.pool.layers[pool.HIDDEN_ROWS].fill_(torch.nan)

    monkeypatch.setattr(kind, "replay", spoilt)
    engine = triton_engine(model := tiny(**SMALL))
    with pytest.warns(RuntimeWarning, match="CUDA graphs, because its numbers differ"):
        assert_scores_are_right(engine, model)


def test_one_jobs_nan_in_a_first_replay_fails_that_job_and_leaves_the_graphs_on(replays):
    model = tiny(**SMALL)
    engine = triton_engine(model, prefix_cache_tokens=0)
    engine.score(*ids(40), [[]], [[3]])  # after which the pool has stopped growing
    engine.score(*REQUESTS[0])
    model.get_input_embeddings().weight.data[0] = torch.nan
    replays.clear()
    with pytest.raises(ValueError, match="NaN"):
        engine.score([5, 0, 6], [[]], [[3]])
    assert replays
    assert_scores_are_right(engine, model)
    assert engine._executor._runner.has_graphs


def test_the_next_batch_is_prepared_before_the_host_waits_for_this_one(replays, monkeypatch):
    monkeypatch.setattr(Device, "paths_per_step", 2)
    monkeypatch.setattr(Cpu, "paths_per_step", 2)
    engine, events, wait = triton_engine(tiny(**SMALL)), [], readout.Results.wait
    engine.score(*REQUESTS[0])
    monkeypatch.setattr(readout.Results, "wait", lambda self: events.append("wait") or wait(self))

    def job(prefix):
        events.append("prepare")
        yield ScoreRequest(prefix, [[]], [[Query([3])]])

    list(engine._executor.run(map(job, ids(2, 3, 4, 5, 6, 7))))
    assert events[:8] == ["prepare"] * 4 + ["wait", "prepare", "prepare", "wait"]


@pytest.mark.skipif(ON_GPU, reason="it stands in for torch's graphs")
def test_a_capture_has_a_workspace_of_its_own_and_no_garbage_collection(monkeypatch):
    """As in torch, a stream's first product takes a workspace from the memory that is in use."""
    workspaces, memory, seen = {"a stream": "shared"}, ["shared"], []

    @contextlib.contextmanager
    def capturing(*_, **__):
        memory.append("the graph's")
        yield
        memory.pop()

    def product():
        seen.append((workspaces.setdefault("a stream", memory[-1]), gc.isenabled()))

    stand_ins = {"CUDAGraph": type("Graph", (), {}), "Stream": object, "current_stream": object}
    stand_ins |= {"stream": contextlib.nullcontext, "graph": capturing}
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setattr(torch._C, "_cuda_clearCublasWorkspaces", workspaces.clear, raising=False)
    graphs.capture(product, [])
    product()
    assert seen == [("the graph's", False), ("shared", True)]


@pytest.mark.parametrize("name", long_but(["qwen3_moe"], ["llama", "qwen3_moe", "qwen3_5"]))
def test_fp8_weights_are_multiplied_in_8_bits_inside_the_graph(replays, name, tmp_path):
    expanded = save_in_fp8(name, "block", tmp_path, **NARROW, head_dim=16)
    engine = triton_engine(load(tmp_path, DEVICE), prefix_cache_tokens=0)
    engine.score(*ids(30), [[]], [[3]])  # after which the pool has stopped growing
    assert_scores_are_right(engine, expanded)
    assert (engine._executor.explain()["decoder"], bool(replays)) == ("ours, in Triton", True)
