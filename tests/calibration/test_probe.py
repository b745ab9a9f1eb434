"""The probe: its values against plain forward passes, its fit, its file, and what is left out."""

import json
import random
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.special import expit, logit

from pyuqfast import Ensemble, Policy, Probe, Scorer
from pyuqfast.calibration.probing import training
from pyuqfast.calibration.probing.examples import Example
from pyuqfast.calibration.probing.fitted import question_digest
from pyuqfast.method.early_stop import is_settled_by_weight
from pyuqfast.pipeline import probe_fitting as fitting
from tests.calibration.test_policy import draw
from tests.models import SMOL, count_tokens, recite, tiny_tokenizer, tiny_writer
from tests.probes import PATHS, QUESTION, random_probe
from tests.servers import served


@torch.no_grad()
def plain_logit(model, tokenizer, probe, reasoning, answer):
    prompt, context, whole = (
        tokenizer.encode(QUESTION + text) for text in ("", reasoning, reasoning + answer)
    )
    output = model(torch.tensor([whole], device=model.device), output_hidden_states=True)
    rows, weights = output.hidden_states[1][0].cpu().double().numpy(), probe._fitted.weights
    spans = rows[len(prompt) :].mean(0), rows[len(context) :].mean(0)
    return 0.3 + spans[0] @ weights[:, 0] + spans[1] @ weights[:, 1]


def plain_logits(model, tokenizer, probe):
    parts = (" So the answer is", " 18"), (" It is foot. The answer is", " 18")
    return [plain_logit(model, tokenizer, probe, *x) for x in (*parts, (" Q The answer is", " 5"))]


@pytest.fixture(params=["llama shared", "gpt2 shared", "lfm2 cached", "llama plain"])
def case(request):
    family, backend = request.param.split()
    tokenizer, depth = tiny_tokenizer(), {"n_positions": 512} if family == "gpt2" else {}
    model = tiny_writer(tokenizer, family, **depth)
    options = {"template": None, "backend": backend}
    probe = random_probe(model, tokenizer)
    return model, probe, *(Scorer(model, tokenizer, probe=p, **options) for p in (probe, None))


def test_a_question_is_known_however_it_was_typed():
    assert question_digest("Who is Jos\u00e9?") == question_digest(" who\u00a0is JOSE\u0301?")
    assert question_digest("What is 2\u00b2?") != question_digest("What is 22?")


@pytest.mark.parametrize("weighted", [False, True])
def test_values_are_those_of_plain_passes(case, weighted):
    model, probe, scorer, _ = case
    expected = plain_logits(model, tiny_tokenizer(), probe)
    estimate = scorer.score(QUESTION, PATHS, weighted=weighted)
    assert [path.probe for path in estimate.paths] == pytest.approx([*expit(expected), 0], abs=1e-5)
    assert estimate.measures["probe"] == pytest.approx(expit(np.mean(expected[:2])), abs=1e-5)


def test_it_costs_hardly_a_token_and_changes_nothing_else(case):
    model, _, *scorers = case
    passes, how, results = count_tokens(model), {"n_paths": 6, "max_new_tokens": 12, "seed": 0}, []
    for scorer in scorers:
        passes.clear()
        estimates = scorer.ask(QUESTION, **how), scorer.score(QUESTION, PATHS)
        results.append(([e.mean for e in estimates], sum(passes)))
    assert results[0][0] == results[1][0]
    assert results[0][1] <= 1.02 * results[1][1]  # an answer that no pass has reached


def test_a_sampled_path_has_the_value_of_the_same_path_given():
    model, tokenizer = tiny_writer(tiny_tokenizer()), tiny_tokenizer()
    scorer = Scorer(
        model, tokenizer, template=None, probe=(probe := random_probe(model, tokenizer))
    )
    expected = plain_logits(model, tokenizer, probe)[1]
    recite(model, tokenizer.encode(QUESTION + PATHS[1] + "</s>"))
    (path,) = scorer.ask(QUESTION, n_paths=1, weighted=True, early_stop=True).paths
    assert (path.text, logit(path.probe)) == (PATHS[1], pytest.approx(expected, abs=1e-4))


def test_values_hold_in_a_batch_that_is_preempted_and_with_labels():
    model, tokenizer, options = (
        tiny_writer(tiny_tokenizer()),
        tiny_tokenizer(),
        {"labels": ["Q", "foot"]},
    )
    options |= {"probe": random_probe(model, tokenizer, **options), "template": None}
    roomy, tight = (Scorer(model, tokenizer, max_batch_tokens=n, **options) for n in (None, 200))
    prompts, how = [f"Why {i}?" for i in range(6)], {"n_paths": 3, "max_new_tokens": 90, "seed": 0}
    ended = 0
    for prompt, found in zip(prompts, tight.ask_many(prompts, **how), strict=True):
        expected = [path.probe for path in roomy.ask(prompt, **how).paths]
        assert [path.probe for path in found.paths] == pytest.approx(expected, abs=1e-5)
        assert [p > 0 for p in expected] == [p.finish_reason == "stop" for p in found.paths]
        ended += sum(p > 0 for p in expected)
    assert 0 < ended < 18


def test_the_weighted_vote_follows_the_probe():
    model, tokenizer = tiny_writer(tiny_tokenizer()), tiny_tokenizer()
    fitted, winners = random_probe(model, tokenizer)._fitted, set()
    for sign in 1, -1:
        probe = Probe._of(replace(fitted, weights=sign * 40 * fitted.weights, bias=-60.0))
        scorer = Scorer(model, tokenizer, template=None, probe=probe)
        estimate = scorer.score(QUESTION, PATHS[1:], weighted=True)
        assert estimate.answer == max(estimate.paths, key=lambda path: path.probe).answer
        assert (estimate.vote_share, estimate.tied) == (1 / 3, False)
        winners.add(estimate.answer)
    assert winners == {"18", "5"}
    with pytest.raises(ValueError, match="needs a probe"):
        Scorer(model, tokenizer).score(QUESTION, PATHS, weighted=True)


def test_weighted_early_stopping_goes_by_the_weights():
    assert is_settled_by_weight(["1", "2", "2", "2"], [0.95, 0.01, 0.01, 0.01], 16)
    assert not is_settled_by_weight(["1", "2", "2", "2"], [0.6, 0.2, 0.2, 0.2], 16)
    assert is_settled_by_weight(["1", "2"], [0.5, 0.5], 2)


def synthetic(count, signal, seed=0):
    """Only the second of three layers knows whether a path is right."""
    rng = np.random.default_rng(seed)
    for i in range(count):
        right = np.full(3, rng.random() < 0.4)
        rows = rng.normal(size=(3, 2, 24)).astype(np.float32)
        rows[:, 0, 9] += signal * right
        yield Example(f"{i}", rng.random(), 50 * rows + 7, right, np.ones(3, bool))


def test_the_fit_finds_the_layer_and_gives_probabilities():
    found = training.fit(list(synthetic(400, 2.0)), [3, 5, 7])
    assert (found.layers, found.report["gain_interval"][0] > 0.3) == ([5], True)
    rows = np.concatenate([example.rows for example in synthetic(100, 2.0, seed=1)])
    ours = expit(found.bias + np.einsum("psd,ds->p", rows[:, :, 8:16], found.weights))
    bayes = expit(logit(0.4) + 2 * (rows[:, 0, 9] - 7) / 50 - 2)
    assert np.abs(ours - bayes).mean() < 0.06
    assert "no gain" not in training.verdict(found.report)


def test_it_says_when_there_is_no_gain():
    assert "no gain" in training.verdict(training.fit(list(synthetic(200, 0.0)), [3, 5, 7]).report)


def test_variants_of_a_story_stay_together():
    rng = random.Random(0)
    plots = [" ".join("".join(rng.choices("abcdefgh", k=6)) for _ in range(12)) for _ in range(30)]
    numbers = training.stories([f"{plot} {end}" for plot in plots for end in ("3 more?", "left?")])
    assert (len(set(numbers)), all(numbers[::2] == numbers[1::2])) == (30, True)


def records(numbers):
    """A path is right if it speaks of football."""
    for i in numbers:
        right, wrong = (
            f" It is football. The answer is {i}.",
            f" He said Paris. The answer is {i + 1}.",
        )
        yield {"question": f"What is {i}?", "gold": i, "paths": [[right, wrong][i % 3 > 0]] * 2}


def columns(some):
    return zip(*(record.values() for record in some), strict=True)


@pytest.fixture
def plain(folder):
    return Scorer.from_pretrained(folder, dtype="float32", template=None)


def test_bad_examples_are_named(plain):
    for some, cause in [
        (records(range(9)), "9 questions are too few"),
        (records(range(0, 90, 3)), "Only 0 of 30 questions have a wrong path"),
        (
            [*records(range(30)), {"question": "?", "gold": None, "paths": None}],
            "Question 30: It has no gold",
        ),
    ]:
        with pytest.raises(ValueError, match=cause):
            Probe.fit(plain, *columns(some))
    with pytest.raises(ValueError, match="30 questions and 1 golds"):
        Probe.fit(plain, ["?"] * 30, [1])


def test_a_fit_that_is_cut_off_goes_on(plain, tmp_path, monkeypatch):
    data, made, real = list(columns(records(range(30)))), [], fitting.Journal.put

    def put(*arguments):
        made.append(real(*arguments))
        if len(made) == 12:
            raise KeyboardInterrupt

    monkeypatch.setattr(fitting.Journal, "put", put)
    with pytest.raises(KeyboardInterrupt):
        Probe.fit(plain, *data, journal=tmp_path / "journal")
    assert Probe.fit(plain, *data, journal=tmp_path / "journal").report["auroc"] == 1
    assert len(made) == 30


def test_a_file_is_refused_if_it_is_damaged_or_for_another_model(tmp_path):
    model, tokenizer, path = (
        tiny_writer(tiny_tokenizer()),
        tiny_tokenizer(),
        tmp_path / "p.safetensors",
    )
    random_probe(model, tokenizer).save(path)
    data, probe = path.read_bytes(), Probe.load(path)
    with pytest.raises(ValueError, match="probe was fitted with the model LlamaForCausalLM"):
        Scorer(tiny_writer(tokenizer, seed=1), tokenizer, template=None, probe=probe)
    with pytest.raises(ValueError, match="fitted with template=None"):
        Scorer(model, tokenizer, probe=probe)
    with pytest.raises(ValueError, match="hidden states"):
        Scorer.from_server("http://127.0.0.1:9", probe=probe)
    with pytest.raises(ValueError, match="has a probe"):
        Ensemble([Scorer(model, tokenizer, template=None, probe=probe)])
    for damaged, cause in [
        (data[:-9], "is damaged"),
        (data[:-1] + bytes([data[-1] ^ 1]), "is damaged"),
        (data.replace(b"0.3", b"0.4"), "is damaged"),
        (data.replace(b'"schema":"1"', b'"schema":"2"'), "has schema 2"),
        (b"{}", "is damaged, or is not a probe"),
    ]:
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match=f"p.safetensors {cause}"):
            Probe.load(path)


def test_a_policy_reads_the_probe_and_leaves_out_its_questions():
    rng = np.random.default_rng(0)
    values = rng.random(3000)
    estimates = [
        replace(e, measures={"probe": v}, seen_by_probe=i >= 2000)
        for i, (e, v) in enumerate(zip(draw(rng, 3000, 0)[0], values, strict=True))
    ]
    correct = (rng.random(3000) < values) | (np.arange(3000) >= 2000)
    with pytest.warns(UserWarning, match="1,000 results are left out"):
        policy = Policy.fit(estimates, correct, risk=0.2)
    assert [policy.apply(e).confidence for e in estimates[:50]] == pytest.approx(
        values[:50], abs=0.08
    )


def write(name, some):
    Path(name).write_text("".join(json.dumps(record) + "\n" for record in some))


@pytest.mark.hub
@pytest.mark.long
def test_from_graded_questions_to_a_served_policy_on_a_real_model(cli):
    write("fit.jsonl", records(range(24)))
    write("more.jsonl", records(range(20, 200)))
    model = "--model", SMOL, "--template", "none"
    status, out, _ = cli("probe", "fit.jsonl", "-o", "probe.safetensors", *model)
    assert (status, "AUROC is" in out, list(Path().glob("*.journal"))) == (0, True, [])
    probed = *model, "--probe", "probe.safetensors"
    assert cli("run", "more.jsonl", "-o", "out.jsonl", "--weighted", *probed)[0] == 0
    summary = json.loads(cli("eval", "out.jsonl", "--json")[1])
    assert (summary["n"], summary["n_seen_by_probe"], summary["measures"]["probe"]["auroc"]) == (
        176,
        4,
        1,
    )
    # A policy answers all that its risk allows. At a high one, that takes in wrong answers too.
    with warnings.catch_warnings():
        warnings.simplefilter("always")
        status, _, messages = cli("calibrate", "out.jsonl", "--risk", "0.1", "-o", "policy.json")
    assert (status, "4 results are left out" in messages) == (0, True)
    assert "fitted with probe=" in cli("run", "more.jsonl", "--policy", "policy.json", *model)[2]
    with served("-m", "pyuqfast", "serve", "--policy", "policy.json", *probed) as (_, client):
        replies = [client.post("/v1/score", json=record).json() for record in records([90, 91])]
    assert [reply["abstain"] for reply in replies] == [False, True]
    assert replies[0]["paths"][0]["probe"] > 0.5 > replies[1]["measures"]["probe"]
