"""The README's samples and the examples run, and give what plain PyTorch gives."""

import json
import math
import re
import runpy
import sys
from pathlib import Path

import openpyxl
import pandas
import pytest
from torch.autograd import grad
from torch.testing import assert_close

from tests.models import SMOL, plain_score
from tests.servers import metric, served

ROOT = Path(__file__).parents[1]
pytestmark = [pytest.mark.hub, pytest.mark.manual]


def test_the_readme():
    samples, names = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S), {}
    for sample in samples:  # with the smallest model of the family
        exec(re.sub(r"HuggingFaceTB/SmolLM2-[\w.]+-Instruct", SMOL, sample), names)
    assert names["estimate"].status == "ok"
    expected = names["logits"].double().log_softmax(-1).gather(-1, names["targets"][..., None])
    assert_close(names["logprobs"].double(), expected[..., 0], atol=1e-4, rtol=0)


def test_the_readmes_job_is_part_of_the_loop():
    """`test_the_loop` runs those commands."""
    job = (ROOT / "README.md").read_text().split("## One whole job")[1].split("\n## ")[0]
    commands = re.findall(r"^pyuqfast .*", job, re.M)
    steps = (ROOT / "docs" / "loop.md").read_text().splitlines()
    assert len(commands) == 5
    assert [step for step in steps if step in commands] == commands


def test_the_recipes(default_dtype):
    page, names = (ROOT / "docs" / "recipes.md").read_text(), {}
    page = re.sub(r"HuggingFaceTB/SmolLM2-[\w.]+-Instruct", SMOL, page)
    (command,) = re.findall(r"```sh\n(.*?)```", page, re.S)
    with served("-m", *command.split(), "--n-paths", "2", *default_dtype) as (_, http):
        page = page.replace("http://127.0.0.1:8000", str(http.base_url))
        for sample in re.findall(r"```python\n(.*?)```", page, re.S):
            exec(sample, names)
    assert [estimate.status for estimate in names["estimates"] + names["awaited"]] == ["ok"] * 4
    assert 1 < names["rating"].expected < 5
    assert (names["looked_up"].answer, names["typed"].parsed.age) == ("90", 31)
    assert (names["checked"].answer, names["checked"].mean < 0.1) == ("74", True)
    supported, invented = names["result"].sentences
    assert supported.support > invented.support
    assert (names["read"].answer, names["read"].mean > 0.5) == ("381", True)
    assert names["completion"].estimate["answer"] == "paris"
    assert [estimate.abstain for estimate in names["decided"]] == [False, True]


def test_the_loop(cli):
    """The commands run as the page has them. Only the grading is ours."""
    teams = runpy.run_path(f"{ROOT}/examples/make_tickets.py")["teams"]
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs" / "loop.md").read_text(), re.S)
    *commands, serve = (line.split() for block in blocks for line in block.splitlines())
    for command in commands:
        status, out, err = cli(*command[1:])
        assert status == 0, err
        if "--to-grade" in command:
            workbook = openpyxl.load_workbook("sheet.xlsx")
            headings, *rows = workbook.active.iter_rows()
            place = {cell.value: i for i, cell in enumerate(headings)}
            for row in rows:
                row[place["gold_team"]].value = teams[row[place["input"]].value]
            workbook.save("sheet.xlsx")
    assert out.startswith("Verdict: The traffic has drifted")

    answers = pandas.read_csv("answers.csv")
    is_new = ~answers["input"].isin(teams)
    assert answers["escalated"][is_new].tolist() == [True] * 9
    kept = answers[~answers["escalated"]]
    assert len(kept) > 20
    assert (kept["team"] == kept["input"].map(teams)).mean() >= 0.9

    questions = json.loads(Path("questions.json").read_text())
    with served("-m", *serve) as (_, http):
        bodies = [
            {"state": x, "questions": questions} for x in (kept["input"].iloc[0], "Any jobs?")
        ]
        replies = [http.post("/v1/systemone", json=body).json() for body in bodies]
        assert [reply["x_escalated"] for reply in replies] == [False, True]
        assert metric(http, "pyuqfast_escalated_total") == 1
        assert metric(http, 'pyuqfast_sign_shown_total{sign="unfamiliar"}') == 1
        assert metric(http, 'pyuqfast_sign_watched_total{sign="unfamiliar"}') == 2


def test_dpo_step():
    found = runpy.run_path(f"{ROOT}/examples/dpo_step.py")
    assert math.isclose(found["losses"][0], math.log(2), abs_tol=1e-5)
    assert found["losses"] == sorted(set(found["losses"]), reverse=True)
    model, labels = found["model"], found["labels"]
    ours, plain = found["reply_logprobs"]().sum(), -model(**found["batch"], labels=labels).loss
    plain = plain * (labels != -100).sum()
    weights = [model.lm_head.weight, model.model.norm.weight]
    assert_close(ours, plain, atol=1e-3, rtol=0)
    assert_close(grad(ours, weights), grad(plain, weights), atol=1e-2, rtol=1e-3)


def test_conditional_score():
    found = runpy.run_path(f"{ROOT}/examples/conditional_score.py")
    prefix = found["tokenizer"].encode(found["prefix"])
    expected = [plain_score(found["model"], prefix, a) / len(a) for a in found["answers"]]
    assert found["scores"] == pytest.approx(expected, abs=1e-4)


def test_gpt2_ensemble(monkeypatch, capsys):
    options = ["--members", "2", "--steps", "1", "--questions", "2", "--adversarial", "0.01"]
    monkeypatch.setattr(sys, "argv", ["gpt2_ensemble.py", *options])
    runpy.run_path(f"{ROOT}/examples/gpt2_ensemble.py", run_name="__main__")
    assert capsys.readouterr().out.count("on 2 unseen sums") == 3


def test_gpt2_ensemble_asks_no_sum_that_it_trained_on(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["gpt2_ensemble.py", "--steps", "1", "--questions", "201"])
    with pytest.raises(SystemExit):
        runpy.run_path(f"{ROOT}/examples/gpt2_ensemble.py", run_name="__main__")
    assert "from 1 to 200" in capsys.readouterr().err


def example(name, monkeypatch):
    monkeypatch.setattr(sys, "argv", [name, SMOL])
    return runpy.run_path(f"{ROOT}/examples/{name}.py")


def test_route_tickets(monkeypatch):
    found = example("route_tickets", monkeypatch)
    teams = [found["policy"].apply(estimate).decisions["team"] for estimate in found["estimates"]]
    assert all(set(team.probabilities) == set(found["PATTERNS"]) for team in teams)
    right = [team.value == gold for team, (_, gold) in zip(teams, found["graded"], strict=True)]
    assert sum(right) > len(right) / 2  # chance is a third
    assert found["team"].abstain  # The last ticket is for no team.


def test_answer_from_context(monkeypatch):
    results = example("answer_from_context", monkeypatch)["results"]
    assert [(r["input"]["topic"], r["correct"]) for r in results] == [
        ("books", True),
        ("travel", True),
    ]


def test_vote_on_formulas(monkeypatch):
    found = example("vote_on_formulas", monkeypatch)
    assert (found["given"].vote_share, found["sampled"].status) == (0.6, "ok")
    assert "sqrt" in found["given"].answer
