import itertools
import json
import random
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from sklearn.metrics import brier_score_loss, roc_auc_score

from pyuqfast import Estimate
from pyuqfast import Path as Reasoning
from pyuqfast.calibration.evaluation.comparison import Comparison
from pyuqfast.calibration.metrics import Ranking
from pyuqfast.records.results import Result

ROWS = st.lists(
    st.tuples(st.sampled_from([0, 0.25, 0.5, 1]), st.booleans(), st.integers(0, 2)),
    min_size=2,
    max_size=5,
)


def area(correct):
    return np.mean([1 - np.mean(correct[:k]) for k in range(1, len(correct) + 1)])


@given(ROWS)
def test_figures_are_averages_over_every_order_of_the_ties(rows):
    repeated = [(score, right) for score, right, count in rows for _ in range(count)]
    assume(len({right for _, right in repeated}) == 2 and len(repeated) <= 6)
    scores, correct, counts = map(np.array, zip(*rows, strict=True))
    found = Ranking(scores.astype(float), correct, probability=True).figures(counts.astype(float))
    orders = [sorted(order, key=lambda row: -row[0]) for order in itertools.permutations(repeated)]
    aurc = np.mean([area([right for _, right in order]) for order in orders])
    scores, correct = map(np.array, zip(*repeated, strict=True))
    chance, oracle = 1 - correct.mean(), area(sorted(correct, reverse=True))
    gaps = [abs((scores - correct)[scores == value].sum()) for value in set(scores)]
    assert found == pytest.approx(
        {
            "auroc": roc_auc_score(correct, scores),
            "aurc": aurc,
            "prr": (chance - aurc) / (chance - oracle),
            "ece": sum(gaps) / len(scores),
            "brier": brier_score_loss(correct, scores),
        }
    )


def results(count, text="Because."):
    rng = random.Random(0)
    for i in range(count):
        mean = rng.random()
        numbers = {"mean": mean, "std": rng.random() / 2, "nll": -np.log(mean)}
        numbers |= {"vote_share": max(round(4 * mean), 1) / 4, "measures": {"degree": 1 - mean}}
        path = Reasoning(text=text, answer=text, logprob=-1.0, status="ok")
        estimate = Estimate(answer=text, paths=(path,), **numbers)
        yield Result(f"{text}{i}", text, rng.random() < mean, estimate).line()


def save(lines, name="out.jsonl"):
    Path(name).write_text("".join(json.dumps(line) + "\n" for line in lines))
    return name


def test_eval_agrees_with_scikit_learn_whatever_the_order(cli):
    lines = [*results(60), *[Result(0, 1, False, Estimate(status="no_answer")).line()] * 4]
    status, out, _ = cli("eval", save(lines), "--json")
    summary, correct = json.loads(out), [line["correct"] for line in lines]
    assert (status, summary["n"], summary["n_unscored"]) == (0, 64, 4)
    assert summary["accuracy"] == np.mean(correct)
    aurocs = {}
    for name, sign in ("mean", 1), ("nll", -1), ("std", -1), ("vote_share", 1):
        scores = [-99 if line[name] is None else sign * line[name] for line in lines]
        aurocs[name] = roc_auc_score(correct, scores)
        assert summary["measures"][name]["auroc"] == pytest.approx(aurocs[name])
    mean = summary["measures"]["mean"]
    assert summary["measures"]["degree"]["auroc"] == mean["auroc"]
    assert mean["auroc_minus_vote_share"] == pytest.approx(aurocs["mean"] - aurocs["vote_share"])
    # Pairing cancels most of the noise, since the two measures nearly agree.
    assert 0 < np.ptp(mean["auroc_minus_vote_share_interval"]) < np.ptp(mean["auroc_interval"]) / 2
    assert "ece" not in summary["measures"]["std"]
    random.Random(0).shuffle(lines)
    assert cli("eval", save(lines), "--json")[1] == out
    assert f"{mean['auroc']:.3f}" in cli("eval", "out.jsonl")[1]


@pytest.mark.parametrize("excess", [0, 0.3])
def test_the_interval_of_an_ece_holds_the_true_one(excess):
    """Noise inflates an ECE, so that a plain percentile interval never holds 0."""
    rng = np.random.default_rng(0)
    for _ in range(3):
        means = rng.uniform(0.3, 1, 400)
        graded = zip(means, rng.random(400) < means - excess, strict=True)
        rows = [Result(0, 1, bool(c), Estimate(answer="1", mean=mean)) for mean, c in graded]
        low, high = Comparison(rows).summary()["measures"]["mean"]["ece_interval"]
        assert excess - 0.2 < low <= excess < high < excess + 0.15


def test_one_class_gets_a_message(cli):
    name = save(line | {"correct": True} for line in results(5))
    status, out, err = cli("eval", name, "--json", "--report", "page.html")
    assert (status, json.loads(out, parse_constant=pytest.fail)["measures"]["mean"]["auroc"]) == (
        0,
        None,
    )
    assert "All 5 answers are right" in err


def test_the_report_is_one_file_and_text_stays_text(cli):
    hostile, tags, texts = "<script>alert(1)</script><img src=x>{{7*7}}", [], []
    lines = [line | {"measures": {hostile: line["mean"]}} for line in results(30, hostile)]
    assert cli("eval", save(lines), "--report", "page.html")[0] == 0
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.handle_data = texts.append
    parser.feed(Path("page.html").read_text())
    assert not {"script", "link", "a"} & {tag for tag, _ in tags}
    assert [found["src"][:14] for tag, found in tags if tag == "img"] == ["data:image/png"] * 3
    boldest = max((line for line in lines if not line["correct"]), key=lambda line: line["mean"])
    assert next(text for text in texts if text[-1].isdigit() and hostile in text) == boldest["id"]
    assert "is not a report" in cli("eval", "out.jsonl", "--report", "out.jsonl")[2]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ({"question": "x"}, "line 1: This is not a result"),
        ({"status": "ok"}, "run on records that have `gold`"),
        ({"status": "ok", "schema": 2}, "schema 2"),
        ({"status": "ok", "mean": "high"}, "mean must be a valid number"),
        ({"status": "ok", "mean": 7}, "mean must be at most 1"),
    ],
)
def test_a_file_that_is_not_results_is_named(cli, line, message):
    status, _, err = cli("eval", save([line]))
    assert (status, message in err) == (2, True)
