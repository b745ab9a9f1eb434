"""A larger model answers where a policy abstains."""

import asyncio
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from fastapi.testclient import TestClient

from pyuqfast import Policy, Scorer, read_results
from pyuqfast.records.output import OutputFile
from pyuqfast.serving.app import create_app
from pyuqfast.serving.service import Config
from tests.engine.remote.stand_in import Imitation, listening
from tests.models import CHAT, brief_writer, count_tokens, tiny_tokenizer, tiny_writer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
AGREED = ["The answer is 4."] * 3
SPLIT = [f"The answer is {x}." for x in (4, 5, 6)]
PAIRS = [(f"Question {i}?", SPLIT if i % 3 else AGREED) for i in range(12)]
IS_SPLIT = [paths is SPLIT for _, paths in PAIRS]


def policy_like(estimate):
    """It passes an answer only if all the paths agree."""
    shares = np.random.default_rng(0).choice([1 / 3, 1], 200)
    some = [replace(estimate, vote_share=x, input_digest=str(i)) for i, x in enumerate(shares)]
    return Policy.fit(some, shares == 1)


@pytest.fixture(scope="module")
def models():
    tokenizer = tiny_tokenizer(chat=CHAT)
    return brief_writer(tokenizer), brief_writer(tokenizer, seed=1), tokenizer


def cascade(models, larger=None, prompt="Question?"):
    small, large, tokenizer = models
    policy = policy_like(Scorer(small, tokenizer).score(prompt, AGREED))
    return Scorer(small, tokenizer, policy=policy, fallback=larger or Scorer(large, tokenizer))


def test_each_record_has_the_numbers_of_the_model_that_answers_it(models):
    small, large = (list(Scorer(x, models[2]).score_many(PAIRS)) for x in models[:2])
    found = list(cascade(models).score_many(PAIRS))
    assert [estimate.escalated is not None for estimate in found] == IS_SPLIT
    for estimate, first, second in zip(found, small, large, strict=True):
        assert estimate.nll == pytest.approx(
            (second if estimate.escalated else first).nll, abs=1e-3
        )
        own = estimate.escalated or estimate
        assert (own.nll, own.abstain) == (pytest.approx(first.nll, abs=1e-3), own is not estimate)
    assert [estimate.index for estimate in found] == list(range(12))


def test_escalated_records_share_passes(models):
    large = brief_writer(models[2], seed=1)
    passes = count_tokens(large)
    scorer = cascade(models, Scorer(large, models[2]))
    passes.clear()
    list(scorer.score_many((f"Question {i}?", SPLIT) for i in range(60)))
    assert 0 < len(passes) < 30


def test_a_fallback_that_fails_leaves_the_first_estimate(models):
    imitation, is_away = Imitation("vllm", models[1], models[2]), []
    with listening(lambda *x: 500 if is_away else imitation(*x)) as server:
        scorer = cascade(models, Scorer.from_server(server.url, tokenizer=models[2], max_retries=0))
        is_away.append(True)
        with pytest.warns(UserWarning, match="The fallback failed"):
            found = list(scorer.score_many(PAIRS))
    assert [(x.status, x.abstain, x.escalated) for x in found] == [
        ("ok", x, None) for x in IS_SPLIT
    ]
    assert found[1].error.startswith("The fallback failed")


def test_an_input_that_is_too_long_for_the_first_model_is_escalated(models):
    small = tiny_writer(models[2], "gpt2", n_positions=1024)
    large = tiny_writer(models[2], max_position_embeddings=8192)
    policy = policy_like(Scorer(small, models[2], template=None).score(*PAIRS[0]))
    larger = Scorer(large, models[2], template=None)
    estimate = Scorer(small, models[2], policy=policy, fallback=larger).score("zq " * 700, AGREED)
    assert (estimate.status, estimate.escalated.status) == ("ok", "error")


def test_a_fallback_needs_a_policy(models):
    with pytest.raises(ValueError, match="give a policy too"):
        Scorer(models[0], models[2], fallback=Scorer(*models[1:]))


def test_a_chat_gets_the_reply_of_the_model_that_answers(models):
    """The policy is for given paths, so it abstains on any chat."""
    body = {"messages": [{"role": "user", "content": "What?"}], "n_paths": 3, "seed": 0}

    def reply(scorer):
        config = Config({"max_new_tokens": 12}, 8, 1 << 20, None)
        with TestClient(create_app(scorer._pipeline, config)) as client:
            response = client.post("/v1/chat/completions", json=body)
        assert response.is_success, response.text
        return response.json()

    found, expected = reply(cascade(models, prompt=body["messages"])), reply(Scorer(*models[1:]))
    assert found["choices"] == expected["choices"]
    assert found["estimate"]["escalated"]["abstain"]


def test_awaited_calls_are_escalated(models):
    small, large, tokenizer = models
    options = {"n_paths": 3, "max_new_tokens": 8, "seed": 0}
    own = Scorer(small, tokenizer).ask("What?", **options)
    policy = policy_like(replace(Scorer(small, tokenizer).score(*PAIRS[0]), settings=own.settings))
    scorer = Scorer(small, tokenizer, policy=policy, fallback=Scorer(large, tokenizer))
    estimate = asyncio.run(scorer.aask("What?", **options))
    assert estimate.paths[0].text == Scorer(large, tokenizer).ask("What?", **options).paths[0].text


def test_a_resumed_run_pays_for_no_record_twice(cli, folder, models, monkeypatch):
    records = [{"question": x, "paths": paths, "gold": 4} for x, paths in PAIRS]
    Path("in.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    cli("run", "in.jsonl", "--model", folder, "-o", "plain.jsonl")
    policy_like(read_results("plain.jsonl")[0]).save("policy.json")
    tokenizer = tiny_tokenizer()
    imitation, write = Imitation("vllm", models[1], tokenizer), OutputFile.write

    def until_the_disk_is_full(output, entry, line):
        """By the last record, the fallback has answered all the others."""
        if entry.id == 11:
            raise OSError(28, "No space left on device")
        if entry.id < 2:
            write(output, entry, line)

    with listening(imitation) as server:
        url, requests = server.url, server.seen
        command = "run", "in.jsonl", "--policy", "policy.json", "-o", "out.jsonl"
        command += "--fallback-server", url, "--fallback-tokenizer", folder
        with monkeypatch.context() as patch:
            patch.setattr(OutputFile, "write", until_the_disk_is_full)
            assert cli(*command)[0] == 2
        requests.clear()
        status, _, summary = cli(*command)
        resumed = len(requests)
        requests.clear()
        cli(*command)  # which has nothing to do, but to examine the server
        assert (status, resumed, "The fallback answered 8" in summary) == (0, len(requests), True)

    assert [estimate.escalated is not None for estimate in read_results("out.jsonl")] == IS_SPLIT
    assert not Path("out.jsonl.fallback").exists()
    assert json.loads(cli("eval", "out.jsonl", "--json")[1])["cascade"]["escalated"] == 8 / 12
    assert "began with fallback_" in cli(*command[:6])[2]
