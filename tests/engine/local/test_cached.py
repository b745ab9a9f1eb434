"""The cached backend: how much it forwards and holds. Its numbers are in the conformance suite."""

import pytest
import torch
from transformers import DynamicCache

from pyuqfast import _C, Engine, Scorer
from pyuqfast.engine.local.cached import caches, checkpoints
from pyuqfast.engine.models.pool import KVPool
from pyuqfast.measures.catalog import OPTIONAL_MEASURES
from tests.engine.local.test_device_discipline import Watch
from tests.families.shrink import build
from tests.models import count_tokens, ids, plain_table, tiny, tiny_tokenizer, tiny_writer

HYBRIDS = ["qwen3_5_text", "granitemoehybrid", "lfm2", "mamba", "llama4_text"]


@pytest.fixture(params=["small states", "large states"])
def states(request, monkeypatch):
    """Of a real model's states, which take megabytes each, fewer are kept."""
    if request.param == "large states":
        monkeypatch.setattr(checkpoints, "_SMALL_STATE_BYTES", -1)


def distinct(sequences):
    return len({tuple(s[:n]) for s in sequences for n in range(1, len(s) + 1)})


@pytest.mark.parametrize("family", HYBRIDS)
def test_sampling_forwards_each_token_once_in_one_pass_a_step(family):
    engine, (prefix,) = Engine(model := tiny(family), backend="cached"), ids(40)
    passes = count_tokens(model)
    paths = engine.sample(prefix, n_paths=8, max_new_tokens=16, stop_token_ids=(), seed=0)
    assert (engine.backend, len(passes)) == ("cached", 16)
    assert sum(passes) == distinct([prefix + path[:-1] for path in paths])


@pytest.mark.parametrize("family", HYBRIDS)
def test_scoring_forwards_each_token_once(family, states):
    engine, (prefix,) = Engine(model := tiny(family), backend="cached"), ids(40)
    paths, answers = ids(30, 21, 0, 9, 30, seed=1), ids(3, 1, 4, seed=2)
    expected, passes = plain_table(model, prefix, paths, answers), count_tokens(model)
    torch.testing.assert_close(engine.score(prefix, paths, answers), expected, atol=1e-4, rtol=0)
    assert sum(passes) == distinct([prefix + p + a[:-1] for p in paths for a in answers])


@pytest.mark.parametrize("family", HYBRIDS[:4])
def test_a_whole_job_is_that_of_plain_passes_on_few_more_tokens(family, states):
    tokenizer = tiny_tokenizer()
    model, forwarded = tiny_writer(tokenizer, family), []
    cached, plain = (
        Scorer(model, tokenizer, backend=b, template=None) for b in ("cached", "plain")
    )
    how = {"n_paths": 6, "max_new_tokens": 40, "seed": 3, "early_stop": True}
    how["measures"] = OPTIONAL_MEASURES
    hook = model.get_input_embeddings().register_forward_pre_hook(
        lambda _, inputs: forwarded.extend(inputs[0].tolist())
    )
    expected = plain.ask("Why is the result football? " * 3, **how)
    hook.remove()
    passes = count_tokens(model)
    found = cached.ask("Why is the result football? " * 3, **how)
    assert [path.text for path in found.paths] == [path.text for path in expected.paths]
    assert found.nll == pytest.approx(expected.nll, abs=1e-4)
    assert found.measures == pytest.approx(expected.measures, rel=1e-3, abs=1e-4)
    assert sum(passes) <= 1.2 * distinct(forwarded)


def test_a_paths_draws_do_not_depend_on_its_batch():
    scorer = Scorer(
        tiny_writer(tiny_tokenizer(), "qwen3_5_text"),
        tiny_tokenizer(),
        template=None,
        backend="cached",
    )
    prompts, how = (
        ["Why?", "Is the result football?"],
        {"n_paths": 3, "max_new_tokens": 9, "seed": 0},
    )
    for prompt, batched in zip(prompts, scorer.ask_many(prompts, **how), strict=True):
        alone = scorer.ask(prompt, **how)
        assert [path.text for path in batched.paths] == [path.text for path in alone.paths]
        assert batched.nll == pytest.approx(alone.nll, abs=1e-4)


def test_a_hooked_head_is_called():
    model, (prefix,) = tiny("lfm2"), ids(9)
    model.lm_head.register_forward_hook(lambda _, inputs, logits: logits.sin())
    engine, paths, answers = Engine(model), ids(5, 0, 11, seed=1), ids(2, 1, seed=2)
    expected = plain_table(model, prefix, paths, answers)
    assert engine.backend == "cached"
    torch.testing.assert_close(engine.score(prefix, paths, answers), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", ["zamba2", "mamba2", "falcon_h1"])
def test_a_limit_on_the_time_step_holds_for_a_lone_token(kind):
    limit = {"time_step_min": 0.09} if kind == "zamba2" else {"time_step_limit": (0.05, 0.08)}
    engine, (prefix,) = Engine(model := build(kind, **limit)), ids(9)
    paths, answers = ids(1, 2, 3, seed=1), ids(3, seed=2)
    expected = plain_table(model, prefix, paths, answers)
    assert engine.backend == "cached"
    torch.testing.assert_close(engine.score(prefix, paths, answers), expected, atol=1e-4, rtol=0)


def test_a_model_whose_logits_depend_on_later_tokens_is_refused():
    with pytest.raises(ValueError, match="later tokens change earlier logits"):
        Engine(build("prophetnet"))


@pytest.mark.parametrize("backend", ["auto", "cached"])
@pytest.mark.parametrize(
    ("family", "stray"),
    [("llama", "sliding_window"), ("llama", "attention_chunk_size"), ("bloom", "sliding_window")],
)
def test_a_window_that_the_model_ignores_is_not_applied(family, stray, backend):
    engine = Engine(model := tiny(family, **{stray: 20}), backend=backend)
    request = *ids(25), ids(30, 2, 11, seed=1), ids(3, seed=2)
    assert engine.backend == ("shared" if (family, backend) == ("llama", "auto") else "cached")
    expected = plain_table(model, *request)
    torch.testing.assert_close(engine.score(*request), expected, atol=1e-4, rtol=0)


def test_each_layer_is_indexed_on_its_own_device():
    """The meta device stands for a second GPU."""
    cache, tree = DynamicCache(), _C.TokenTree()
    for layer, device in enumerate(["cpu", "meta"]):
        cache.update(*torch.ones(2, 1, 2, 3, 4, device=device), layer)
    parts, pool, slots = (
        caches.Parts(cache, 1),
        KVPool(tree),
        torch.tensor([tree.walk(-1, [1] * 3)[1:]]),
    )
    with Watch():
        parts.store(pool, slots)
        joined = caches.joined(parts.skeleton, [[]], pool, slots)
    assert [layer.keys.device.type for layer in joined.layers] == ["cpu", "meta"]
    assert joined.layers[0].keys.equal(cache.layers[0].keys)
