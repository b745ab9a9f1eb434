import json
import os
import random
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from scipy.special import expit, logit

from pyuqfast import Estimate, Policy, Scorer
from pyuqfast import Path as Reasoning
from pyuqfast.measures.catalog import OPTIONAL_MEASURES
from pyuqfast.records.results import Result
from tests.models import brief_writer, tiny_tokenizer

DRAWS = int(os.environ.get("PYUQFAST_DRAWS", 200))
OPTIONS = {"n_paths": 2, "max_new_tokens": 40, "seed": 1}
STORED = Path(__file__).parents[1] / "data" / "policy_schema_1.json"


def draw(rng, size, slope, **fields):
    """`mean` is uniform, and answers are right with probability ``expit(slope * (mean - 0.5))``."""
    means = rng.random(size)
    estimates = [Estimate(answer="1", mean=m, std=0.1, vote_share=0.5, **fields) for m in means]
    return estimates, rng.random(size) < expit(slope * (means - 0.5))


def calibrated(cli, estimates, correct):
    lines = [Result(0, 1, bool(c), e).line() for e, c in zip(estimates, correct, strict=True)]
    Path("out.jsonl").write_text("\n".join(map(json.dumps, lines)))
    status, _, messages = cli("calibrate", "out.jsonl", "-o", "policy.json")
    assert status == 0, messages
    return Policy.load("policy.json")


@pytest.mark.long
@pytest.mark.parametrize(("slope", "size", "least_share"), [(20, 1000, 0.8), (6, 400, 0)])
def test_the_guarantee_holds_over_many_draws(slope, size, least_share):
    rng, grid = np.random.default_rng(0), np.linspace(1, 0, 401)[1:] + 1 / 800
    wrong = 1 - expit(slope * (grid - 0.5))
    oracle = np.mean(wrong.cumsum() / np.arange(1, 401) <= 0.1)
    population = [Estimate(answer="1", mean=m, std=0.1, vote_share=0.5) for m in grid]
    broken, answered = 0, []
    for _ in range(DRAWS):
        try:
            policy = Policy.fit(*draw(rng, size, slope), risk=0.1)
        except ValueError as error:
            assert "cannot support a risk of 0.1" in str(error)
            answered.append(0)
            continue
        given = np.array([not policy.apply(estimate).abstain for estimate in population])
        broken += wrong[given].mean() > 0.1
        answered.append(given.mean())
    print(f"broken in {broken} draws; answers {np.mean(answered) / oracle:.0%} of the oracle's")
    assert broken <= DRAWS / 10
    assert np.mean(answered) > least_share * oracle


def test_confidence_is_the_probability_of_being_right():
    policy = Policy.fit(*draw(np.random.default_rng(1), 20_000, 8))
    for mean in 0.1, 0.4, 0.6, 0.9:
        estimate = policy.apply(Estimate(answer="1", mean=mean, std=0.1, vote_share=0.5))
        assert estimate.confidence == pytest.approx(expit(8 * (mean - 0.5)), abs=0.025)
    silent = policy.apply(Estimate(status="no_answer"))
    assert (silent.confidence, silent.abstain) == (0, True)


def test_confidence_keeps_the_order_of_the_mean_unless_the_data_call_for_more():
    rng = np.random.default_rng(0)
    estimates, correct = draw(rng, 400, 6)
    noisy = [replace(e, std=rng.random() / 2, vote_share=round(4 * e.mean) / 4) for e in estimates]
    policy = Policy.fit(noisy, correct, risk=0.9)
    assert sorted(noisy, key=lambda e: policy.apply(e).confidence) == sorted(
        noisy, key=lambda e: e.mean
    )


def with_paths(*logprobs):
    paths = tuple(Reasoning(text="So.", answer="1", logprob=x, status="ok") for x in logprobs)
    return Estimate(answer="1", mean=0.5, std=0.4, vote_share=0.5, paths=paths)


def test_the_surest_path_counts_where_the_mean_says_nothing(cli):
    rng = np.random.default_rng(0)
    best = expit(rng.uniform(0, 8, 4000))
    estimates = [with_paths(-np.inf, np.log(p), -3.0) for p in best]
    correct = rng.random(4000) < expit(logit(best) - 3)
    policy = Policy.fit(estimates, correct)
    for x in 2, 4, 6:
        found = policy.apply(with_paths(np.log(expit(x)), -9.0)).confidence
        assert found == pytest.approx(expit(x - 3), abs=0.04)
    with pytest.raises(ValueError, match="no `paths`"):
        policy.apply(with_paths())
    assert calibrated(cli, estimates, correct) == policy


def test_measures_that_say_nothing_hardly_disturb_a_small_fit():
    rng, errors = np.random.default_rng(0), []
    for _ in range(10):
        plain, correct = draw(rng, 120, 6)
        noisy = [
            replace(e, measures={name: rng.random() for name in OPTIONAL_MEASURES}) for e in plain
        ]
        policy = Policy.fit(noisy, correct, risk=0.9)
        errors += [policy.apply(e).confidence - expit(6 * (e.mean - 0.5)) for e in noisy]
    assert np.sqrt(np.mean(np.square(errors))) < 0.13  # an even prior gives 0.15


@pytest.mark.parametrize(("size", "slope"), [(10, 20), (40, 20), (2000, 0)])
def test_data_that_cannot_support_the_risk_are_refused(size, slope):
    with pytest.raises(ValueError, match="cannot support"):
        Policy.fit(*draw(np.random.default_rng(0), size, slope))


def test_a_policy_holds_for_its_own_model_and_settings_alone(tmp_path):
    tokenizer = tiny_tokenizer()
    model = brief_writer(tokenizer)
    settings = Scorer(model, tokenizer).ask("Why?", **OPTIONS).settings
    estimates, correct = draw(np.random.default_rng(0), 600, 20, settings=settings)
    degrees = [random.Random(i).random() - right / 2 for i, right in enumerate(correct)]
    estimates = [
        replace(e, measures={"degree": d}) for e, d in zip(estimates, degrees, strict=True)
    ]
    fitted = Policy.fit(estimates, correct)
    fitted.save(tmp_path / "policy.json")
    policy = Policy.load(tmp_path / "policy.json")
    assert policy == fitted

    scorer = Scorer(model, tokenizer, policy=policy)
    found = scorer.ask("Why?", **OPTIONS)
    assert (found.abstain, list(found.measures)) == (
        found.confidence < policy.threshold,
        ["degree"],
    )
    assert scorer.ask("Why?", n_paths=2).settings["max_new_tokens"] == 40
    for call, cause in [
        (lambda: scorer.ask("Why?", n_paths=3), "n_paths=2"),
        (lambda: scorer.ask_many(["Why?"], temperature=1, **OPTIONS), "temperature=0.7"),
        (lambda: scorer.score("Why?", ["a", "b"]), "mode='ask'"),
        (lambda: Scorer(model, tokenizer, template=None, policy=policy), "template='auto'"),
        (lambda: Scorer(brief_writer(tokenizer, seed=1), tokenizer, policy=policy), "the model"),
    ]:
        with pytest.raises(ValueError, match=f"fitted with {cause}"):
            call()
    model.lm_head.weight.data.mul_(2)  # which no version counter sees
    with pytest.raises(ValueError, match="fitted with the model"):
        scorer.ask("Why?", **OPTIONS)
    with pytest.raises(ValueError, match="fit a policy for each"):
        Policy.fit(
            [*estimates, replace(found, settings=settings | {"top_p": 0.5})], [*correct, True]
        )


def test_calibrate_then_ask(cli, folder):
    arguments = ["Why?", "--model", folder, "--n-paths", "2", "--max-new-tokens", "4", "--json"]
    settings = json.loads(cli("ask", *arguments)[1])["settings"]
    estimates, correct = draw(np.random.default_rng(0), 600, 20, settings=settings)
    assert calibrated(cli, estimates, correct) == Policy.fit(estimates, correct)
    result = json.loads(cli("ask", *arguments, "--policy", "policy.json")[1])
    assert (result["abstain"], result["confidence"] < 0.01) == (True, True)
    assert "is not a policy" in cli("calibrate", "out.jsonl", "-o", "out.jsonl")[2]
    status, _, err = cli("calibrate", "out.jsonl", "--risk", "0.001", "-o", "other.json")
    assert (status, "cannot support" in err, Path("other.json").exists()) == (2, True, False)


def test_a_run_applies_its_policy_and_resumes_with_no_other(cli, folder):
    Path("in.jsonl").write_text('{"question": "Why?", "paths": ["The answer is 1."]}\n' * 2)
    command = ["run", "in.jsonl", "-o", "out.jsonl", "--model", folder, "--policy", "policy.json"]
    stored = json.loads(STORED.read_text()) | {"settings": {"mode": "score"}, "intercept": -1}
    Path("policy.json").write_text(json.dumps(stored | {"weights": {"vote_share": 3}}))
    output = Path("out.jsonl")
    for _ in "begun", "resumed":
        assert cli(*command)[0] == 0
        lines = output.read_text().splitlines(keepends=True)
        assert [json.loads(line)["confidence"] for line in lines] == [pytest.approx(expit(2))] * 2
        output.write_text(lines[0])
    Path("policy.json").write_text(json.dumps(stored | {"weights": {"vote_share": 4}}))
    status, _, err = cli(*command)
    assert (status, "began with policy" in err, output.read_text()) == (2, True, lines[0])


def test_a_stored_policy_of_schema_1_still_opens():
    estimate = Estimate(
        answer="1", mean=0.75, std=0.2, vote_share=0.5, measures={"perplexity": 2.0}
    )
    expected = expit(-1 + 2 * 0.75 + 0.5 * np.log(3) - 0.2 + 0.5 - np.log(3))
    assert Policy.load(STORED).apply(estimate).confidence == pytest.approx(expected)


@pytest.mark.parametrize(
    "change",
    [{"schema": 3}, {"threshold": "x"}, {"threshold": 2}, {"weights": {"luck": 1}}, {"weights": 3}],
)
def test_a_damaged_policy_is_refused(tmp_path, change):
    (tmp_path / "p.json").write_text(json.dumps(json.loads(STORED.read_text()) | change))
    with pytest.raises(ValueError, match=r"damaged|schema 2"):
        Policy.load(tmp_path / "p.json")
