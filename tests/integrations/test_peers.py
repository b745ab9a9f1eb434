"""Against packages that are too heavy for CI: ``make test-peers`` installs them."""

import math
import runpy
from pathlib import Path

import pytest

from pyuqfast import Estimate

EXAMPLES = Path(__file__).parents[2] / "examples"
pytestmark = pytest.mark.hub


def test_polygraph_grades_the_voted_answer_and_ranks_our_measures_with_its_own():
    pytest.importorskip("lm_polygraph")
    found = runpy.run_path(f"{EXAMPLES}/polygraph.py")
    manager, options = found["manager"], {"n_paths": 4, "seed": 0, "max_new_tokens": 32}
    expected = list(found["scorer"].ask_many(found["questions"], **options))
    assert manager.stats["greedy_texts"] == [estimate.answer or "" for estimate in expected]
    correct = [e.answer == str(a * b) for e, (a, b) in zip(expected, found["pairs"], strict=True)]
    assert manager.gen_metrics["sequence", "Accuracy"] == correct
    means = [-estimate.mean if estimate.answer else math.inf for estimate in expected]
    assert manager.estimations["sequence", "pyuqfast_mean"] == pytest.approx(means, abs=1e-4)
    assert {key[1] for key in manager.metrics} == {
        "MaximumSequenceProbability",
        "pyuqfast_mean",
        "pyuqfast_degree",
    }
    silent = {"pyuqfast_estimates": [Estimate(status="no_answer")]}
    assert found["PyuqfastEstimator"]("mean")(silent).tolist() == [math.inf]


def test_engine_score_equals_minicons():
    theirs = pytest.importorskip("minicons.scorer").IncrementalLMScorer
    found = runpy.run_path(f"{EXAMPLES}/conditional_score.py")
    expected = theirs(found["NAME"]).conditional_score(
        [found["prefix"]] * 3, found["continuations"]
    )
    assert found["scores"] == pytest.approx(expected, abs=1e-4)
