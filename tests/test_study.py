"""The study's shortcuts give what the plain ways give."""

import json
import sys

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from benchmarks import quality
from benchmarks.study.questions import SIZES, Questions
from benchmarks.study.statistics import HeldOut, auroc, resampled
from pyuqfast import Estimate, Scorer
from pyuqfast import Path as Reasoning
from pyuqfast.options import Sampling
from pyuqfast.records.results import Result


def test_a_resumed_study_stores_what_ask_gives(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(
        quality, "SAMPLING", Sampling(n_paths=16, max_new_tokens=6, temperature=0.7, seed=0)
    )
    prompts, source = ["Why?", "How?"], tmp_path / "set.json"
    source.write_text(json.dumps([{"question": prompt, "gold": "a"} for prompt in prompts]))
    command = ["", "--store", str(tmp_path), "sample", str(source), "--model", folder]
    for limit in "1", "2":
        monkeypatch.setattr(sys, "argv", [*command, "--answer-type", "text", "--limit", limit])
        quality.main()
        (stored,) = tmp_path.glob("*.jsonl")
        stored.write_bytes(stored.read_bytes() + b'{"cut off')
    questions = Questions.load(stored)
    scorer = Scorer.from_pretrained(folder, dtype="float32", answer_type="text")
    for size in 2, 16:
        asked = scorer.ask_many(prompts, n_paths=size, max_new_tokens=6, seed=0)
        for result, expected in zip(questions.results[size], asked, strict=True):
            assert [p.text for p in result.estimate.paths] == [p.text for p in expected.paths]
            assert result.estimate.nll == pytest.approx(expected.nll, abs=1e-4)


@pytest.mark.parametrize(
    ("answers", "paths", "right"),
    [("1112" + "2" * 12, 4, 0), ("1232" + "2" * 12, 8, 1), ("12" * 8, 16, 1)],
)
def test_early_stopping_is_replayed(answers, paths, right):
    drawn = tuple(Reasoning(text="", answer=a, logprob=-1.0, status="ok") for a in answers)
    estimate = Estimate(answer="2", paths=drawn, settings={"answer_type": "number"})
    questions = Questions("", {16: [Result(0, 2.0, True, estimate)]}, np.full((1, 16), 10.0))
    assert np.concatenate(questions.stopped_early()).tolist() == [10 * paths, right]


def test_held_out_figures_find_a_known_truth():
    """`mean` is the true probability, and the vote says nothing."""
    rng = np.random.default_rng(0)
    means = rng.random(400)
    correct = rng.random(400) < means
    results = [
        Result(0, 1, bool(right), Estimate(answer="1", mean=mean, std=0.1, vote_share=0.5))
        for mean, right in zip(means, correct, strict=True)
    ]
    held_out = HeldOut(Questions("", dict.fromkeys(SIZES, results), np.ones((400, 16))), 4)
    assert held_out.auroc[0] == pytest.approx(roc_auc_score(correct, means), abs=0.01)
    assert held_out.gain == pytest.approx(held_out.auroc - 0.5)
    # A bin of 40 true probabilities p misses by sqrt(2 p (1 - p) / (40 pi)) on average.
    noise = np.sqrt(2 * means * (1 - means) / (40 * np.pi)).mean()
    assert held_out.ece_if_true() == pytest.approx(noise, rel=0.15)
    assert held_out.ece()[0] == pytest.approx(noise, rel=0.6)
    tied = means.round(1)
    expected = [roc_auc_score(correct, tied, sample_weight=row) for row in resampled(400)[:3]]
    assert auroc(tied, 1.0 * correct)[:3] == pytest.approx(expected)
