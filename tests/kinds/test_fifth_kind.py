"""One new file, `fluency.py`, and one registration make a kind that works everywhere."""

import csv
import json
import math
from pathlib import Path

import pytest
from rich.console import Console

from pyuqfast import Policy, Scorer, registry
from pyuqfast.cli.display import show
from tests.kinds.fluency import FLUENCY
from tests.models import plain_score, tiny_tokenizer, tiny_writer

TEXTS = {"plain": " The answer is 18.", "odd": " <b>zq</b>"}


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setattr(registry, "_registered", [])
    registry.register(FLUENCY)


@pytest.fixture(scope="module")
def model():
    return tiny_writer(tiny_tokenizer())


@pytest.fixture
def estimates(model):
    items = [{"question": "Why?", "texts": TEXTS}, "How?", {"question": "Why?", "texts": 3}]
    scorer = Scorer(model, tiny_tokenizer(), template=None)
    return list(scorer.ask_many(items, n_paths=1, max_new_tokens=2))


def test_it_shares_a_batch_with_other_kinds(model, estimates):
    own, short, bad = estimates
    prompt = tiny_tokenizer().encode("Why?")
    for name, text in TEXTS.items():
        tokens = tiny_tokenizer().encode(text, add_special_tokens=False)
        expected = math.exp(plain_score(model, prompt, tokens) / len(tokens))
        assert own.fields[name].mean == pytest.approx(expected, rel=1e-3)
    assert (own.settings["parts"], short.settings["parts"]) == ("fluency", "answer")
    assert bad.error == "`texts` must be an object of texts by name."


def test_it_shows_in_a_terminal_and_in_a_notebook(estimates):
    estimate = estimates[0]
    best = max(TEXTS, key=lambda name: estimate.fields[name].mean)
    with (console := Console(width=100)).capture() as terminal:
        show(estimate, console)
    headline, _, headings, *rows = terminal.get().splitlines()
    assert headline == str(estimate) == f"The most fluent is {best}"
    assert (headings.split(), len(rows)) == (["text", "value", "mean"], 2)
    page = estimate._repr_html_()
    assert headline in page
    assert "&lt;b&gt;zq" in page


def test_it_runs_resumes_and_is_evaluated_and_calibrated(cli, folder):
    with Path("in.csv").open("w", newline="") as file:
        rows = csv.writer(file)
        rows.writerow(["question", "texts", "gold"])
        for i in range(160):
            gold = {"plain": True, "odd": i % 4 == 0}
            rows.writerow([f"Is it {i}?", json.dumps(TEXTS), json.dumps(gold)])
    run = "run", "in.csv", "--model", folder, "--dtype", "float32", "-o"
    assert "160 answered" in cli(*run, "out.jsonl")[2]
    lines = Path("out.jsonl").read_text().splitlines(keepends=True)
    Path("out.jsonl").write_text("".join(lines[:100]) + lines[100][:50])
    assert "Resumed after 100. 60 in" in cli(*run, "out.jsonl")[2]

    figures = json.loads(cli("eval", "out.jsonl", "--json")[1])
    by_name = {name: group["accuracy"] for name, group in figures["fluency"]["groups"].items()}
    assert (figures["accuracy"], by_name) == (0.25, {"plain": 1, "odd": 0.25})
    assert "320 graded parts" in cli("eval", "out.jsonl", "--report", "report.html")[1]
    assert "Over 320 parts, 62.5% right" in Path("report.html").read_text()

    assert cli("calibrate", "out.jsonl", "-o", "policy.json")[0] == 0
    assert cli(*run, "judged.jsonl", "--policy", "policy.json")[0] == 0
    fields = json.loads(Path("judged.jsonl").read_text().splitlines()[0])["fields"]
    assert {name: field["abstain"] for name, field in fields.items()} == {
        "plain": False,
        "odd": True,
    }
    scorer = Scorer.from_pretrained(folder, policy=Policy.load("policy.json"))
    with pytest.raises(ValueError, match="fitted with mode='fluency'"):
        scorer.ask("Why?")

    Path("in.csv").write_text(Path("in.csv").read_text().replace("zq", "qz"))
    assert "began with other input" in cli(*run, "out.jsonl")[2]
