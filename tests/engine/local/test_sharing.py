"""What is forwarded, what is kept, and that nothing kept goes stale."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from pyuqfast import Engine
from pyuqfast.engine.device import Cpu, Device
from pyuqfast.engine.models import info as model_info
from pyuqfast.engine.models import pool, watch
from pyuqfast.engine.models.loading import adopt
from pyuqfast.engine.models.pool import KVPool
from tests.models import count_tokens, ids, plain_table, tiny

(PREFIX,) = ids(100)
PATHS = [[first, *path] for first, path in enumerate(ids(9, 19, 0, 29, seed=1))]
ANSWERS = [[5, 6, 7], [5, 6, 8], [9]]


def assert_right(found, model, prefix=PREFIX, paths=PATHS, answers=ANSWERS):
    assert_close(found, plain_table(model, prefix, paths, answers), atol=1e-4, rtol=0)


@pytest.fixture
def peak_slots(monkeypatch):
    """Gets the size of the key-value cache at each use."""
    sizes, layer_cache = [], KVPool.layer

    def spy(*arguments):
        cache = layer_cache(*arguments)
        sizes.append(cache.shape[2])
        return cache

    monkeypatch.setattr(KVPool, "layer", spy)
    return sizes


def test_each_distinct_token_is_forwarded_once(make_engine):
    model = tiny()
    engine, passes = make_engine(model), count_tokens(model)
    engine.score(PREFIX, PATHS + PATHS, ANSWERS)
    assert passes == [100 + 61 + 4 * 2]  # the answers share [5, 6], and no last token is needed


def test_finished_paths_leave_the_batch(make_engine):
    model = tiny()
    engine, passes = make_engine(model, draft_rows=0), count_tokens(model)
    paths = engine.sample(PREFIX, max_new_tokens=30, stop_token_ids=range(40), seed=0)
    assert len(set(map(len, paths))) > 3
    alive = [{tuple(p[:n]) for p in paths if len(p) > n} for n in range(1, max(map(len, paths)))]
    assert passes == [100, *map(len, alive)]


def test_prompts_share_a_pass_and_their_preamble(make_engine):
    model = tiny("gpt2")  # learned positions show any shift
    engine, passes = make_engine(model), count_tokens(model)
    requests = [([*PREFIX, *[n] * n], PATHS, ANSWERS[2:]) for n in (1, 7, 30)]
    found = engine.score_many(requests)
    assert passes == [100 + 38 + 3 * 61]
    for table, request in zip(found, requests, strict=True):
        assert_right(table, model, *request)


def test_memory_grows_as_prompt_plus_paths(make_engine, peak_slots):
    engine = make_engine(tiny(), prefix_cache_tokens=0, draft_rows=0)
    engine.sample(ids(400)[0], n_paths=64, max_new_tokens=5, stop_token_ids=())
    assert max(peak_slots) <= 400 + 64 * 5


def test_many_prompts_stay_under_the_token_budget(make_engine, peak_slots):
    model = tiny()
    engine = make_engine(model, max_batch_tokens=500, prefix_cache_tokens=0)
    requests = [(ids(50, seed=seed)[0], PATHS, ANSWERS) for seed in range(20)]
    found = engine.score_many(requests)
    assert max(peak_slots) <= 1.5 * 500
    assert_right(found[-1], model, *requests[-1])


def test_passes_and_logits_are_bounded(make_engine, monkeypatch):
    monkeypatch.setattr(Cpu, "pass_tokens", 17)
    monkeypatch.setattr(Device, "pass_tokens", 17)
    monkeypatch.setattr(model_info.ModelInfo, "max_logit_rows", 2)
    model = tiny("gemma2", "eager")
    engine, passes, rows = make_engine(model), count_tokens(model), []
    model.lm_head.register_forward_hook(lambda _, inputs, output: rows.append(output.shape[1]))
    found = engine.score(PREFIX, PATHS, ANSWERS)
    assert (max(passes), max(rows)) == (17, 2)
    assert_right(found, model)


TOKENS = st.lists(st.integers(3, 5), max_size=40)  # so few that sequences share and nest
REQUEST = st.tuples(
    TOKENS.filter(bool),
    st.lists(TOKENS, min_size=1, max_size=4),
    st.lists(st.lists(st.integers(3, 5), min_size=1, max_size=3), min_size=1, max_size=2),
)


@settings(max_examples=20)
@given(requests=st.lists(REQUEST, max_size=4), budget=st.integers(1, 300))
def test_any_forest_matches_plain_passes(make_engine, requests, budget):
    model = tiny("qwen2_swa")
    found = make_engine(model, max_batch_tokens=budget).score_many(requests)
    for table, request in zip(found, requests, strict=True):
        assert_right(table, model, *request)


def test_a_preamble_is_kept_across_calls_within_the_bound(make_engine):
    model = adopt(tiny())
    for capacity, kept in (2048, 100), (60, 60), (0, 0):
        engine, passes = make_engine(model, prefix_cache_tokens=capacity), count_tokens(model)
        engine.score([*PREFIX, 3], PATHS, ANSWERS)
        found = engine.score([*PREFIX, 4], PATHS, ANSWERS)
        assert passes[0] - passes[1] == kept
        assert_right(found, model, [*PREFIX, 4])


@pytest.mark.parametrize("is_ours", [False, True])
def test_weights_are_read_only_for_a_users_model_and_a_prompt_that_has_come_before(
    is_ours, monkeypatch
):
    reads, bit_sums = [], watch._bit_sums
    monkeypatch.setattr(watch, "_bit_sums", lambda x: reads.append(x) or bit_sums(x))
    model = adopt(tiny()) if is_ours else tiny()
    engine, passes, has_read = Engine(model), count_tokens(model), []
    for prefix in PREFIX, ids(100, seed=5)[0], [*PREFIX, 3], [*PREFIX, 4]:
        reads.clear()
        engine.score(prefix, [[]], [[3]])
        has_read.append(bool(reads))
    assert has_read == [False, False, not is_ours, not is_ours]
    assert passes == [100, 100, 1 if is_ours else 101, 1]


def test_the_oldest_preamble_is_dropped(make_engine):
    model = adopt(tiny())
    engine, passes = make_engine(model, prefix_cache_tokens=250), count_tokens(model)
    first, second, third = ids(100, 100, 100)
    for prefix in first, second, third, second, first:
        engine.score(prefix, [[]], [[3]])
    assert passes == [100, 100, 100, 50]  # the second is whole, and half of the first is left


def test_an_idle_pool_shrinks_to_its_cache_and_keeps_it(make_engine, monkeypatch):
    monkeypatch.setattr(pool, "_IDLE_BYTES", 0)
    model = adopt(tiny())
    engine, passes = make_engine(model, prefix_cache_tokens=100), count_tokens(model)
    engine.score_many((prefix, PATHS, ANSWERS) for prefix in [*ids(70, 80, seed=3), PREFIX])
    if model.device.type == "cuda":
        engine.release_memory()
    assert {t.shape[2] for t in engine._executor.store.pool.layers.values()} == {100}
    found = engine.score(PREFIX, PATHS, ANSWERS)
    assert passes[1:] == [61 + 4 * 2]
    assert_right(found, model)


def first_key(model):
    return model.model.layers[0].self_attn.k_proj


CHANGES = {
    "in place": lambda m: first_key(m).weight.detach().mul_(1.5),
    "through .data": lambda m: first_key(m).weight.data.mul_(1.5),
    "columns rolled": lambda m: (w := first_key(m).weight.data).copy_(w.roll(2, 1)),
    "rows rolled": lambda m: (w := first_key(m).weight.data).copy_(w.roll(2, 0)),
    "norm rolled": lambda m: (w := m.model.layers[0].input_layernorm.weight.data).copy_(w.roll(2)),
    "one embedding": lambda m: m.get_input_embeddings().weight.data[PREFIX[50]].neg_(),
    "new parameter": lambda m: setattr(
        first_key(m), "weight", torch.nn.Parameter(2 * first_key(m).weight)
    ),
    "state dict": lambda m: m.load_state_dict(tiny(seed=1).state_dict()),
    "setting": lambda m: setattr(m.model.layers[0].self_attn, "scaling", 1.0),
    "hook": lambda m: first_key(m).register_forward_hook(lambda _, inputs, output: -output),
}


@pytest.mark.parametrize("change", CHANGES)
def test_nothing_is_stale_after_the_model_changes(make_engine, change):
    model = tiny()
    engine = make_engine(model)
    engine.score(PREFIX, PATHS, ANSWERS)
    before = engine.score(PREFIX, PATHS, ANSWERS)  # a user's prompt is cached the second time
    assert engine._executor.store.cached
    CHANGES[change](model)
    after = engine.score(PREFIX, PATHS, ANSWERS)
    assert not torch.allclose(before, after, atol=1e-3)
    assert_right(after, model)


def test_nothing_is_stale_after_the_adapter_or_the_dtype_changes(make_engine):
    peft = pytest.importorskip("peft")
    lora = {"target_modules": ["k_proj", "up_proj"], "init_lora_weights": False}
    model = peft.get_peft_model(tiny(), peft.LoraConfig(task_type="CAUSAL_LM", **lora))
    model.add_adapter("other", peft.LoraConfig(task_type="CAUSAL_LM", **lora))
    engine = make_engine(model.eval(), backend="shared")
    for change in (
        lambda: None,
        lambda: model.set_adapter("other"),
        model.disable_adapter_layers,
        model.enable_adapter_layers,
        model.merge_adapter,
        model.double,
    ):
        change()
        assert_right(engine.score(PREFIX, PATHS, ANSWERS), model)


def test_a_cast_and_back_leaves_nothing_stale(make_engine):
    model = tiny()
    engine = make_engine(model)
    for _ in range(2):
        engine.score(PREFIX, PATHS, ANSWERS)
    model.double()
    engine.score([3], PATHS, ANSWERS)  # too short for a look at the weights
    model.float()
    assert_right(engine.score(PREFIX, PATHS, ANSWERS), model)


def test_one_engine_serves_several_threads(make_engine):
    model = tiny()
    engine = make_engine(model)
    prefixes = [[*PREFIX[: 60 + i], i] for i in range(8)]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda prefix: engine.score(prefix, PATHS, ANSWERS), prefixes))
    for table, prefix in zip(found, prefixes, strict=True):
        assert_right(table, model, prefix)


def test_an_engine_can_be_pickled():
    model = tiny()
    assert_right(pickle.loads(pickle.dumps(Engine(model))).score(PREFIX, PATHS, ANSWERS), model)
