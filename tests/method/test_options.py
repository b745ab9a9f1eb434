"""Further measures, early stopping, and running out of memory."""

import math

import pytest
import torch
from scipy.stats import beta

from pyuqfast import Engine, Scorer
from pyuqfast.method.early_stop import is_settled
from tests.models import (
    count_tokens,
    ids,
    plain_logprobs,
    recite,
    tiny,
    tiny_tokenizer,
    tiny_writer,
)

PROMPT = "Q: How many are left?\nA:"
BASELINES = ["sequence_logprob", "perplexity", "token_entropy"]


def baselines(model, sequences, start):
    totals, means, entropies = [], [], []
    for tokens in sequences:
        rows = plain_logprobs(model, tokens)[start - 1 : -1]
        picked = rows[range(len(rows)), tokens[start:]]
        totals.append(picked.sum().item())
        means.append(picked.mean().item())
        entropies.append(-(rows.exp() * rows).sum(-1).mean().item())
    values = sum(totals), sum(means), sum(entropies)
    total, mean, entropy = (value / len(sequences) for value in values)
    return dict(zip(BASELINES, (total, math.exp(-mean), entropy), strict=True))


@pytest.mark.parametrize("backend", ["shared", "plain"])
def test_softmax_baselines_match_plain_passes(backend):
    tokenizer = tiny_tokenizer()
    model, paths = tiny_writer(tokenizer), [" So the answer is 18.", " Answer: 5", " Answer: 18"]
    scorer = Scorer(model, tokenizer, template=None, backend=backend)
    sequences = [tokenizer.encode(PROMPT + path) for path in paths]
    expected = baselines(model, sequences, len(tokenizer.encode(PROMPT)))
    assert scorer.score(PROMPT, paths, measures=BASELINES).measures == pytest.approx(expected, 1e-4)
    assert scorer.score(PROMPT, paths).measures == {}


def test_baselines_of_sampled_paths_are_at_temperature_one_and_forward_nothing():
    tokenizer, text = tiny_tokenizer(), " So the answer is 18."
    model = tiny_writer(tokenizer)
    scorer = Scorer(model, tokenizer, template=None)
    recite(model, tokenizer.encode(PROMPT + text + "</s>"))
    # Far from certain at temperature 1, and certain at the sampler's.
    model.register_forward_hook(lambda _, x, output: output.logits.div_(12) is None or None)
    passes = count_tokens(model)
    scorer.ask(PROMPT, n_paths=2, temperature=0.01)
    without = sum(passes)
    asked = scorer.ask(PROMPT, n_paths=2, temperature=0.01, measures=BASELINES)
    assert sum(passes) == 2 * without
    assert asked.measures["perplexity"] > 2
    scored = scorer.score(PROMPT, [text], measures=BASELINES)
    assert asked.measures == pytest.approx(scored.measures, 1e-4)


@pytest.mark.parametrize("first", range(12))
def test_a_vote_is_settled_when_the_posterior_says_so(first):
    for second in range(first + 1):
        expected = beta.sf(0.5, first + 1, second + 1) >= 0.8
        assert is_settled(["a"] * first + ["b"] * second + [None], 100) == expected


def test_a_vote_is_settled_when_it_cannot_be_overturned():
    assert [is_settled([*"aaaabb"], most) for most in (7, 8)] == [True, False]


def test_early_stopping_keeps_the_first_paths():
    tokenizer, options = tiny_tokenizer(), {"n_paths": 10, "max_new_tokens": 12, "seed": 1}
    model = tiny_writer(tokenizer)
    scorer = Scorer(model, tokenizer, template=None)
    early, whole = (scorer.ask(PROMPT, early_stop=stop, **options) for stop in (True, False))
    assert [path.text for path in early.paths] == [path.text for path in whole.paths]
    recite(model, tokenizer.encode(PROMPT + " Answer: 7</s>"))
    agreed = scorer.ask(PROMPT, early_stop=True, **options)
    assert (len(agreed.paths), agreed.answer, agreed.vote_share) == (4, "7", 1)


def run_out(model, when):
    """The allocator's own error, from the middle of a pass."""

    def hook(_, inputs):
        if when(inputs[0].shape[0] * inputs[0].shape[1]):
            torch.empty(1 << 60, dtype=torch.uint8)

    model.model.layers[-1].register_forward_pre_hook(hook)


def test_running_out_of_memory_changes_no_result():
    model = tiny_writer(tiny_tokenizer())
    scorer = Scorer(model, tiny_tokenizer(), template=None)
    prompts = [f"Question {i}, " * 9 for i in range(6)]
    options = {"n_paths": 3, "max_new_tokens": 9, "seed": 0, "measures": BASELINES}
    expected, calls = list(scorer.ask_many(prompts, **options)), iter(range(10**6))
    run_out(model, lambda tokens: tokens > 100 or next(calls) in (7, 20))
    with pytest.warns(RuntimeWarning, match="Memory ran out"):
        found = list(scorer.ask_many(prompts, **options))
    for ours, theirs in zip(found, expected, strict=True):
        assert [path.text for path in ours.paths] == [path.text for path in theirs.paths]
        assert ours.nll == pytest.approx(theirs.nll, abs=1e-3)
        assert ours.measures == pytest.approx(theirs.measures, 1e-3)


@pytest.mark.filterwarnings("ignore:Memory ran out")
def test_a_prompt_that_never_fits_fails_alone():
    tokenizer = tiny_tokenizer()
    model, cursed = tiny_writer(tokenizer), tokenizer.convert_tokens_to_ids("~")
    scorer = Scorer(model, tokenizer, template=None)

    def hook(_, inputs):
        if (inputs[0] == cursed).any():
            raise torch.OutOfMemoryError

    model.get_input_embeddings().register_forward_pre_hook(hook)
    results = list(scorer.score_many((prompt, [" Answer: 4"]) for prompt in ["a", "b ~", "c"]))
    assert [estimate.status for estimate in results] == ["ok", "error", "ok"]
    assert "does not fit in memory" in results[1].error


@pytest.mark.filterwarnings("ignore:Memory ran out")
def test_the_engine_raises_when_nothing_fits():
    model = tiny()
    engine = Engine(model)
    run_out(model, lambda tokens: True)
    with pytest.raises(MemoryError, match="even alone"):
        engine.score(*ids(5), ids(3), ids(2))
