"""Typed questions, against plain forward passes and through every way in."""

import asyncio
import json
import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from fastapi.testclient import TestClient

from pyuqfast import Policy, Scorer
from pyuqfast.kinds.decisions.probabilities import normalised, unfitted, with_probabilities
from pyuqfast.serving.app import create_app
from pyuqfast.serving.service import Config
from tests.engine.remote.stand_in import Imitation, listening
from tests.models import CHAT, plain_logprobs, tiny_tokenizer, tiny_writer

TEXT = "My card was charged twice."
QUESTIONS = {
    "team": {"type": "choice", "instructions": "Which team?", "criteria": ["billing", "repair"]},
    "angry": {"type": "noul", "instructions": "Is the writer angry?"},
    "urgency": {"type": "score", "instructions": "How urgent?", "criteria": ["low", "mid", "high"]},
}


@pytest.fixture(scope="module")
def parts():
    model = tiny_writer(tokenizer := tiny_tokenizer(chat=CHAT))
    return model, tokenizer, Scorer(model, tokenizer)


def test_yes_or_no_is_that_of_a_plain_pass(parts):
    model, tokenizer, scorer = parts

    def share(options):
        asked = f"Input: {TEXT}\n\nQuestion: Is the writer angry?{options}"
        chat = [{"role": "user", "content": asked}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        both = []
        for word in "Yes", "No":
            tokens = tokenizer.encode(f"{prompt}Answer: {word}", add_special_tokens=False)
            rows = plain_logprobs(model, tokens)
            both.append(sum(rows[i, token].item() for i, token in enumerate(tokens[1:])))
        return 1 / (1 + math.exp(both[1] - both[0]))

    found = scorer.decide(TEXT, QUESTIONS).decisions["angry"].probabilities[True]
    assert found == pytest.approx((share("") + share(" (No/Yes)")) / 2, rel=2e-3)


def test_questions_never_see_each_other(parts):
    together = parts[2].decide(TEXT, QUESTIONS).decisions
    for name, question in QUESTIONS.items():
        alone = asyncio.run(parts[2].adecide(TEXT, {name: question})).decisions[name]
        assert alone.probabilities == pytest.approx(together[name].probabilities, abs=1e-4)
        assert sum(alone.probabilities.values()) == pytest.approx(1)
    levels = together["urgency"].probabilities
    assert together["urgency"].expected == pytest.approx(levels[1] + 2 * levels[2])


def test_paths_take_the_place_of_orders(parts):
    found = parts[2].decide(TEXT, QUESTIONS, n_paths=4, max_new_tokens=5, seed=0)
    assert [len(one.logprobs) for one in found.decisions.values()] == [4, 4, 4]


def test_a_policy_learns_that_the_model_favours_an_option(parts, tmp_path):
    own, rng = parts[2].decide(TEXT, {"team": QUESTIONS["team"]}), np.random.default_rng(0)

    def draw():
        gold = rng.integers(2)
        logits = [rng.normal(8 + 4 * (1 - 2 * gold), 1.5), 0]
        one = replace(own.decisions["team"], logprobs=[(logits - np.logaddexp(*logits)).tolist()])
        decisions = {"team": with_probabilities(one, unfitted(one))}
        estimate = replace(own, decisions=decisions, input_digest=str(rng.random()))
        return estimate, {"team": ["billing", "repair"][gold]}

    Policy.fit(*zip(*[draw() for _ in range(300)], strict=True)).save(tmp_path / "p.json")
    policy, new = Policy.load(tmp_path / "p.json"), [draw() for _ in range(200)]
    assert np.mean([e.decisions["team"].value == gold["team"] for e, gold in new]) < 0.65
    assert np.mean([policy.apply(e).decisions["team"].value == x["team"] for e, x in new]) > 0.95


def simulated(scorer, rng, count, shares, table_of):
    """Estimates of one choice, with their golds. `table_of(gold)` gives each order's logits."""
    names = [f"team {i}" for i in range(len(shares))]
    own = scorer.decide(TEXT, {"q": {"type": "choice", "instructions": "?", "criteria": names}})
    for gold in rng.choice(len(shares), count, p=shares):
        one = replace(own.decisions["q"], logprobs=normalised(table_of(gold)).tolist())
        one = with_probabilities(one, unfitted(one))
        estimate = replace(own, decisions={"q": one}, input_digest=str(rng.random()))
        yield estimate, {"q": names[gold]}


def accuracy(pairs, policy=None):
    found = ((policy.apply(e) if policy else e).decisions["q"].value == x["q"] for e, x in pairs)
    return np.mean([*found])


@pytest.mark.parametrize(("count", "shares"), [(30, [0.25] * 4), (200, [0.95, 0.03, 0.01, 0.01])])
def test_a_policy_does_no_harm_with_few_records_or_one_common_option(parts, count, shares):
    rng = np.random.default_rng(count)

    def table_of(gold):  # by Bayes' rule, so that nothing can be gained
        return [2.5 * rng.normal(2.5 * np.eye(4)[gold]) + np.log(shares)] * 3

    new, found = [*simulated(parts[2], rng, 300, shares, table_of)], []
    for _ in range(4):
        pairs = simulated(parts[2], rng, count, shares, table_of)
        found.append(accuracy(new, Policy.fit(*zip(*pairs, strict=True), risk=0.5)))
    assert min(found) >= accuracy(new) - 0.02


def test_a_policy_does_not_learn_away_an_option_that_it_has_never_seen(parts):
    rng = np.random.default_rng(0)

    def table_of(gold):
        return [2.5 * rng.normal(2.5 * np.eye(4)[gold]) + [3, 0, 0, 0]] * 3

    graded = simulated(parts[2], rng, 300, [1 / 3] * 3 + [0], table_of)
    with pytest.warns(UserWarning, match=r"options of `q`.*'team 3' \(0\)"):
        policy = Policy.fit(*zip(*graded, strict=True), risk=0.2)
    fourth = [*simulated(parts[2], rng, 300, [0, 0, 0, 1], table_of)]
    assert accuracy(fourth, policy) >= accuracy(fourth) - 0.01
    decided = [policy.apply(estimate).decisions["q"] for estimate, _ in fourth]
    assert all(one.abstain for one in decided if one.value == "team 3")


def test_a_policy_learns_which_order_to_trust(parts):
    rng = np.random.default_rng(0)

    def table_of(gold):
        return rng.normal([4 * np.eye(3)[gold], np.zeros(3), np.zeros(3)], [[1], [6], [6]])

    pairs = [*simulated(parts[2], rng, 400, [1 / 3] * 3, table_of)]
    policy = Policy.fit(*zip(*pairs[:200], strict=True))
    assert accuracy(pairs[200:]) < 0.7 < 0.9 < accuracy(pairs[200:], policy)


@pytest.mark.parametrize("owner", ["vllm", "sglang"])
def test_a_server_gives_the_same_probabilities(parts, owner):
    model, tokenizer, scorer = parts
    with listening(Imitation(owner, model, tokenizer)) as server:
        remote = Scorer.from_server(server.url, tokenizer=tokenizer).decide(TEXT, QUESTIONS)
    for name, one in scorer.decide(TEXT, QUESTIONS).decisions.items():
        assert remote.decisions[name].probabilities == pytest.approx(one.probabilities, abs=5e-3)


def test_from_a_table_to_a_report(cli, folder):
    Path("q.json").write_text(json.dumps(QUESTIONS))
    rows = [
        f"Ticket {i};{['Billing', 'repair'][i % 2]};{['yes', 'No'][i % 3 > 0]};low"
        for i in range(9)
    ]
    Path("in.csv").write_text("\n".join(["Input;Team;Angry;Urgency", *rows]))
    status, _, err = cli(
        "run", "in.csv", "--questions", "q.json", "--model", folder, "-o", "o.jsonl"
    )
    assert status == 0, err
    line = json.loads(Path("o.jsonl").read_text().splitlines()[0])
    assert line["gold"] == {"team": "billing", "angry": True, "urgency": 0}
    status, out, err = cli("eval", "o.jsonl", "--report", "r.html")
    assert (status, "urgency" in out, "urgency" in Path("r.html").read_text()) == (0, True, True), (
        err
    )
    assert "billing" in cli("ask", TEXT, "--questions", "q.json", "--model", folder)[1]


def test_both_routes_give_the_librarys_numbers(parts):
    expected = parts[2].decide(TEXT, QUESTIONS).decisions["angry"].probabilities[True]
    http = TestClient(create_app(parts[2]._pipeline, Config({}, 9, 1 << 20, None)))
    body = {"model": "jev-latest", "state": TEXT, "questions": {"angry": QUESTIONS["angry"]}}
    answer = http.post("/v1/systemone", json=body).json()["answers"]["angry"]
    assert answer["noul"] == pytest.approx(expected, abs=1e-4)
    question = {"type": "predicate", "name": "angry", "instructions": "Is the writer angry?"}
    reply = http.post(
        "/v1/decisions", json={"model": "gpt-x", "input": TEXT, "questions": [question]}
    )
    assert reply.json()["answers"][0]["probability"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("question", "cause"),
    [
        ({"type": "rank", "instructions": "?"}, "type"),
        ({"type": "choice", "instructions": "?", "criteria": ["a", "a"]}, "`q`"),
        ({"type": "noul", "instructions": "?", "weight": 2}, "weight"),
    ],
)
def test_a_bad_question_is_refused_by_name(parts, question, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        parts[2].decide(TEXT, {"q": question})
