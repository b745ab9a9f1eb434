"""A policy that reads an embedding, tells unfamiliar inputs, and bounds each option's misses."""

import json
import os
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.stats import binom
from transformers import AutoModel, AutoTokenizer

from pyuqfast import Decision, Estimate, Policy, Scorer
from pyuqfast.kinds.decisions.embeddings import packed, unpacked
from pyuqfast.kinds.decisions.probabilities import normalised, unfitted, with_probabilities
from pyuqfast.options import DEFAULT_EMBEDDER
from tests.kinds.decisions.test_decisions import QUESTIONS
from tests.models import CHAT, tiny_tokenizer, tiny_writer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
DRAWS = int(os.environ.get("PYUQFAST_DRAWS", 10))
SIZE = 16
TOPICS = np.eye(SIZE)


def record(rng, topic, options=3, signal=1.0, noise=0.3):
    """The embedding lies near its topic's axis, and the model sees the topic faintly."""
    embedding = rng.normal(TOPICS[topic], noise)
    embedding /= np.linalg.norm(embedding)
    decision = Decision(
        probabilities=dict.fromkeys(map(str, range(options)), 0.0),
        logprobs=normalised([rng.normal(signal * TOPICS[topic, :options])]).tolist(),
        similarities=rng.normal(0.5, 0.05, options).tolist(),
        question_digest="q",
    )
    estimate = Estimate(
        decisions={"q": with_probabilities(decision, unfitted(decision))},
        embedding=packed(embedding),
        input_digest=str(rng.random()),
        settings={"embedder": "axes", "version": 2},
    )
    return estimate, {"q": str(topic)}


def records(rng, count, shares, **options):
    topics = rng.choice(len(shares), count, p=shares)
    return [record(rng, topic, len(shares), **options) for topic in topics]


def fit(pairs, **options):
    return Policy.fit(*zip(*pairs, strict=True), **options)


def decisions(policy, pairs):
    return [(policy.apply(estimate).decisions["q"], gold["q"]) for estimate, gold in pairs]


@pytest.fixture(scope="module")
def graded():
    return records(np.random.default_rng(0), 240, [1 / 3] * 3, noise=0.15)


def test_it_learns_from_the_embedding_and_abstains_on_another_topic(graded, tmp_path):
    fit(graded).save(tmp_path / "policy.json")
    policy, rng = Policy.load(tmp_path / "policy.json"), np.random.default_rng(1)
    usual = records(rng, 200, [1 / 3] * 3, noise=0.15)
    assert np.mean([estimate.decisions["q"].value == x["q"] for estimate, x in usual]) < 0.75
    assert np.mean([one.value == gold for one, gold in decisions(policy, usual)]) > 0.97
    assert np.mean([policy.apply(estimate).unfamiliar for estimate, _ in usual]) < 0.17

    new = [policy.apply(record(rng, 7, noise=0.15)[0]) for _ in range(30)]
    assert {(x.unfamiliar, x.abstain, x.decisions["q"].abstain) for x in new} == {(True,) * 3}
    assert max(x.confidence for x in new) == 0


def test_a_policy_holds_no_embedding_of_one_input(graded, tmp_path):
    """The outlier is the only record of its option, and is far from all the others."""
    rng = np.random.default_rng(2)
    pairs = [record(rng, topic, 4) for topic in [0, 1, 2] * 40]
    pairs[:1] = [(record(rng, 9, 4, noise=0.01)[0], {"q": "3"})]
    fit(pairs, risk=0.3).save(tmp_path / "policy.json")
    stored = json.loads((tmp_path / "policy.json").read_text())
    weights = (unpacked(x["embedding_weights"]) for x in stored["questions"]["q"].values())
    kept = np.vstack(
        [unpacked(stored["familiar"]["centres"]).reshape(-1, SIZE)]
        + [table.reshape(SIZE, -1).T for table in weights]
    )
    lengths = np.maximum(np.linalg.norm(kept, axis=1), 1e-9)
    assert np.abs(kept @ unpacked(pairs[0][0].embedding) / lengths).max() < 0.75


def test_it_refuses_an_estimate_with_no_embedding_or_with_another(graded):
    policy, (estimate, _) = fit(graded), graded[0]
    with pytest.raises(ValueError, match="this estimate has none"):
        policy.apply(replace(estimate, embedding=None))
    with pytest.raises(ValueError, match="fitted with embedder='axes'"):
        policy.apply(replace(estimate, settings={"embedder": "other"}))


def assert_within_the_guarantee(risks, name):
    over = sum(risk > 0.1 for risk in risks)
    print(f"\n{name}: {over} of {len(risks)} draws are over the risk")
    assert over <= binom.ppf(0.99, len(risks), 0.1)


def test_draws_with_the_rule_for_unfamiliar_inputs():
    rng, risks = np.random.default_rng(0), []
    new = records(rng, 1500, [1 / 3] * 3, noise=0.45)
    for _ in range(DRAWS):
        try:
            policy = fit(records(rng, 300, [1 / 3] * 3, noise=0.45))
        except ValueError:
            risks.append(0)
            continue
        given = [one.value != gold for one, gold in decisions(policy, new) if not one.abstain]
        risks.append(np.mean(given))
    assert np.count_nonzero(risks) > DRAWS / 3
    assert_within_the_guarantee(risks, "with an embedder")


def test_draws_of_a_rare_option():
    rng, risks, answered = np.random.default_rng(0), [], []
    rare = [record(rng, 1, 2, noise=0.6) for _ in range(1000)]
    common = [record(rng, 0, 2, noise=0.6) for _ in range(100)]

    def missed(policy):
        return np.mean(
            [not one.abstain and one.value != gold for one, gold in decisions(policy, rare)]
        )

    for _ in range(DRAWS):
        pairs = records(rng, 600, [0.92, 0.08], noise=0.6)
        policy = fit(pairs, each_option=True)
        risks.append(missed(policy))
        answered.append(np.mean([not one.abstain for one, _ in decisions(policy, common)]))
    assert missed(fit(pairs)) > 0.2
    assert np.mean(answered) > 0.4
    assert_within_the_guarantee(risks, "each option")


def test_each_option_says_what_it_lacks():
    rng = np.random.default_rng(0)
    with pytest.raises(ValueError, match="each option has at least 22 records"):
        fit(records(rng, 120, [1 / 12] * 12, noise=0.05), each_option=True)
    answers = [Estimate(answer="1", mean=x, input_digest=str(x)) for x in rng.random(200)]
    with pytest.raises(ValueError, match="each_option is for decisions"):
        Policy.fit(answers, [x.mean > 0.1 for x in answers], each_option=True)


@pytest.mark.hub
def test_the_embedding_is_the_mean_of_a_plain_pass_in_any_batch():
    scorer = Scorer(tiny_writer(tokenizer := tiny_tokenizer(chat=CHAT)), tokenizer)
    texts = ["My card was charged twice.", "It broke.", "My lamp was charged twice."]
    found = list(scorer.decide_many(texts, QUESTIONS))
    words, model = (x.from_pretrained(DEFAULT_EMBEDDER) for x in (AutoTokenizer, AutoModel))
    for text, estimate in zip(texts, found, strict=True):
        with torch.no_grad():
            expected = model(**words(text, return_tensors="pt"))[0][0].mean(0).numpy()
        assert unpacked(estimate.embedding) @ expected / np.linalg.norm(expected) > 0.999
    assert scorer.decide(texts[0], QUESTIONS).embedding == found[0].embedding
    billing, repair = np.array([one.decisions["team"].similarities for one in found[:2]]).T
    assert (billing > repair).tolist() == [True, False]


@pytest.mark.hub
def test_the_end_of_a_long_input_counts():
    from pyuqfast.engine.models.embedder import load

    start = "The weather is mild today. " * 60
    texts = [start, start + "I want a refund for my broken kettle. " * 30, "A refund for a kettle."]
    plain, longer, refund = load(DEFAULT_EMBEDDER, torch.device("cpu")).embeddings(texts)
    assert longer @ refund > plain @ refund + 0.2


def test_an_embedder_is_optional_but_one_that_is_named_must_load(tmp_path):
    model = tiny_writer(tokenizer := tiny_tokenizer(chat=CHAT))
    question = {"late": {"type": "yes_no", "instructions": "Is it late?"}}
    estimate = Scorer(model, tokenizer, embedder=None).decide("Hello.", question)
    assert (estimate.embedding, estimate.decisions["late"].type) == (None, "noul")
    with pytest.raises(ValueError, match="Could not load the embedder"):
        Scorer(model, tokenizer, embedder=str(tmp_path)).decide("Hello.", question)
