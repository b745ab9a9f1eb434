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
from pyuqfast.measures.decisions import unfitted, with_probabilities
from pyuqfast.serving.app import create_app
from pyuqfast.serving.service import Config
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

    def share(order):
        chat = [
            {"role": "user", "content": f"Input: {TEXT}\n\nIs the writer angry?\nAnswer {order}."}
        ]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        both = []
        for word in "Yes", "No":
            tokens = tokenizer.encode(f"{prompt}Answer: {word}", add_special_tokens=False)
            rows = plain_logprobs(model, tokens)
            both.append(sum(rows[i, token].item() for i, token in enumerate(tokens[1:])))
        return 1 / (1 + math.exp(both[1] - both[0]))

    found = scorer.decide(TEXT, QUESTIONS).decisions["angry"].probabilities[True]
    assert found == pytest.approx((share("Yes or No") + share("No or Yes")) / 2, rel=2e-3)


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
        estimate = replace(own, decisions={"team": with_probabilities(one, unfitted(one))})
        return estimate, {"team": ["billing", "repair"][gold]}

    Policy.fit(*zip(*[draw() for _ in range(300)], strict=True)).save(tmp_path / "p.json")
    policy, new = Policy.load(tmp_path / "p.json"), [draw() for _ in range(200)]
    assert np.mean([e.decisions["team"].value == gold["team"] for e, gold in new]) < 0.65
    assert np.mean([policy.apply(e).decisions["team"].value == x["team"] for e, x in new]) > 0.95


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
