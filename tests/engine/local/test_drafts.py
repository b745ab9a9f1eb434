"""Drafts save steps, and change no result."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pyuqfast import _C, Engine, Scorer
from pyuqfast.engine.local import drafts
from pyuqfast.engine.local.executor import LocalExecutor
from pyuqfast.engine.local.sample_task import SampleTask
from pyuqfast.options import Batching
from tests.engine.local.test_lookahead import ahead
from tests.engine.local.test_scheduler import sampling_job
from tests.models import SMOL, count_tokens, ids, tiny, tiny_tokenizer, tiny_writer
from tests.probes import random_probe
from tests.release.cases import EVERY_MEASURE
from tests.release.test_release import assert_close

THINKING = "{% for m in messages %}{{ m.content }}{% endfor %}<think>"


def repetitive(seed=0, name="llama"):
    """It writes few words, so that drafts often hit. They include answers, line ends and EOS."""
    tokenizer = tiny_tokenizer()
    model = tiny_writer(tokenizer, name, seed=seed, tie_word_embeddings=False)
    likely = [*tokenizer.encode(" answer is 18.\n", add_special_tokens=False), 2]
    model.lm_head.bias = torch.nn.Parameter(torch.full([model.config.vocab_size], -30.0))
    model.lm_head.bias.data[likely] = torch.tensor([0.0] * (len(likely) - 1) + [-2])
    return model


@settings(max_examples=40)
@given(
    seed=st.integers(0, 99),
    rows=st.sampled_from([None, 7, 64]),
    room=st.sampled_from([70, 9999]),  # with the first, jobs are preempted
    runs_ahead=st.booleans(),
    options=st.fixed_dictionaries(
        {
            "n_paths": st.sampled_from([1, 3, 6]),
            "temperature": st.sampled_from([0, 0.5, 1]),
            "top_p": st.sampled_from([1, 0.8]),
            "top_k": st.sampled_from([None, 2]),
            "max_new_tokens": st.sampled_from([9, 10, 40]),
            "max_thinking_tokens": st.sampled_from([None, 6]),
            "early_stop": st.booleans(),
        }
    ),
)
def test_estimates_are_those_without_drafts(seed, rows, room, runs_ahead, options):
    model, thinks = repetitive(seed), options["max_thinking_tokens"]
    tokenizer = tiny_tokenizer(chat=THINKING) if thinks else tiny_tokenizer()
    shared = {"template": "{question}", "max_batch_tokens": room}
    shared["probe"] = random_probe(model, tokenizer, template="{question}")
    prompts = ["One?", "The answer is 18. Why?", "One?"]
    prompts = [[{"role": "user", "content": p}] for p in prompts] if thinks else prompts

    def estimates(rows):
        scorer = Scorer(model, tokenizer, draft_rows=rows, **shared)
        found = [*scorer.ask_many(prompts, seed=seed, measures=EVERY_MEASURE, **options)]
        store = scorer._pipeline.executor.store
        assert len(store.tree) == len(store.cached)
        assert not any(estimate.status == "error" for estimate in found)
        return [estimate.to_dict() for estimate in found]

    expected = estimates(0)
    with pytest.MonkeyPatch.context() as patch:
        if runs_ahead:
            ahead(patch)
        assert_close(estimates(rows), expected)


@pytest.mark.hub
@pytest.mark.long
def test_a_real_model_gives_the_same_estimate_in_fewer_steps():
    found, question = [], "Tom has 3 apples and buys 4 more. How many apples does he have now?"
    scorer = Scorer.from_pretrained(SMOL, dtype="float32")
    passes = count_tokens(scorer._pipeline.executor.model.module)
    for rows in 0, 16:
        scorer._pipeline.executor.batching = Batching(draft_rows=rows)
        passes.clear()
        estimate = scorer.ask(question, n_paths=3, max_new_tokens=40, top_p=0.9, seed=0)
        found.append((estimate.to_dict(), len(passes)))
    assert_close(found[1][0], found[0][0])
    assert found[1][1] < 0.75 * found[0][1]


def test_steps_are_filled_to_the_rows_and_rejected_nodes_leave_at_once(monkeypatch):
    engine, sizes, request = Engine(model := repetitive(), draft_rows=20), [], SampleTask.request

    def spy(task, *arguments):
        kept = {(*path.drawn[:n],) for path in task._all for n in range(1, len(path.drawn) + 1)}
        sizes.append(len(task._lease.tree) - len(kept))
        request(task, *arguments)

    monkeypatch.setattr(SampleTask, "request", spy)
    passes = count_tokens(model)
    paths = engine.sample([3, 4], n_paths=2, max_new_tokens=80, stop_token_ids=(), seed=0)
    assert [*map(len, paths)] == [80, 80]
    assert (max(passes), set(sizes)) == (20, {2})
    assert len(passes) < 50


def test_a_full_batch_drafts_nothing(monkeypatch):
    monkeypatch.setattr(_C, "Drafter", None)
    executor = LocalExecutor(repetitive(), Batching(draft_rows=8))
    assert len([*executor.run(sampling_job(prefix, 4, 20) for prefix in ids(3, 4))]) == 2


def test_drafts_that_keep_missing_stop_costing_rows():
    engine = Engine(model := tiny(), draft_rows=64)
    passes = count_tokens(model)
    engine.sample(*ids(300), n_paths=4, max_new_tokens=60, temperature=9, stop_token_ids=(), seed=0)
    assert passes[1] > 4
    assert set(passes[20:]) == {4}


def test_the_default_follows_the_device_and_the_model():
    def rows(model, **options):
        return Engine(model, **options)._executor.explain()["draft rows"]

    assert rows(tiny()) == rows(tiny("gpt2")) in ("4", "8", "16")
    assert rows(tiny("qwen3_moe")) == rows(tiny("mamba"), draft_rows=8) == "0"
    model = Engine(tiny().bfloat16())._executor.model
    assert drafts.default_rows(model, "triton") == 64
    with pytest.raises(ValueError, match="draft_rows"):
        Engine(tiny(), draft_rows=-1)


@pytest.mark.isa
def test_the_drafter_follows_the_longest_match_of_the_prompt_or_another_path():
    tree, drafter = _C.TokenTree(), _C.Drafter([1, 2, 3, 4, 5, 9, 3, 7, 0], 3, [5])
    drafter.extend([[1, 2], [20, 21, 22, 23], [20, 21]])
    tips = tree.step([-1, -1], [2, 21])
    nodes, paths, _, tokens, depths = drafter.draft(tree, [0, 2], tips, [9, 1], 3, 0.01)
    assert (paths, tokens, depths) == ([0, 0, 0, 1, 1], [-1, 3, 4, -1, 22], [0, 1, 2, 0, 1])
    assert tree.tokens(tree.lineage(nodes[2])) == [2, 3, 4]
    assert 5 not in drafter.draft(tree, [0], tips[:1], [9], 99, 0.01)[3]  # which would end the path
    assert drafter.draft(tree, [0], tips[:1], [9], 99, 0.999)[4] == [0]  # the tip alone
    for call in lambda: drafter.extend([[1]]), lambda: drafter.draft(tree, [0], [99], [1], 1, 0):
        with pytest.raises(ValueError, match=r"each path|not in the tree"):
            call()
