"""Checks, fields and sentences from end to end: `run`, `eval`, `probe`, `calibrate` and `ask`."""

import csv
import json
import os
import random
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest
from scipy.special import expit
from sklearn.metrics import roc_auc_score

from pyuqfast import Estimate, Field, Policy, Probe, Scorer, Sentence
from pyuqfast.records import results

DRAWS = int(os.environ.get("PYUQFAST_DRAWS", 60))
FLAGS = {name: {"type": "boolean"} for name in "ab"}
SCHEMA = {"type": "object", "properties": FLAGS, "required": [*FLAGS]}
MARKUP = "<script>alert(1)</script> [bold]is\x1b[31m invented."


@pytest.fixture
def run(cli, folder):
    def command(name, *arguments, status=0):
        model = ["--model", folder, "--dtype", "float32"] * (name not in ("eval", "calibrate"))
        found, output, messages = cli(name, *arguments, *model)
        assert found == status, messages
        return output if status == 0 else messages

    return command


def write(name, records):
    Path(name).write_text("".join(json.dumps(record) + "\n" for record in records))


def lines(name):
    return [json.loads(line) for line in Path(name).read_text().splitlines()]


def word(i):
    return "".join(random.Random(i).choices("abcdefghijklmnop", k=8))


def test_a_policy_that_was_fitted_on_checks_holds_for_checks_alone(run):
    replies = ["18", "(B)"]  # the random model finds one of them far likelier
    write(
        "in.jsonl", ({"question": word(i), "said": replies[i % 2], "gold": 18} for i in range(120))
    )
    how = ["--n-paths", "2", "--max-new-tokens", "4"]
    run("run", "in.jsonl", "-o", "out", "--reply-column", "said", *how)
    assert [(x["reply"], x["correct"]) for x in lines("out")[:2]] == [("18", True), ("(B)", False)]
    assert json.loads(run("eval", "out", "--json"))["accuracy"] == 0.5
    run("calibrate", "out", "--risk", "0.7", "-o", "policy")
    assert "confidence" in run("ask", "Why?", "--reply", "18", "--policy", "policy")
    assert "fitted with checks" in run("ask", "Why?", "--policy", "policy", status=2)
    assert "check --reply-column" in run("run", "in.jsonl", "--reply-column", "x", status=2)
    assert "other input" in run("run", "in.jsonl", "-o", "out", *how, status=2)


def typed_records(numbers):
    """`a` is always written as true, which is right in a third of them. `b` is always right."""
    for i in numbers:
        question = f"{word(i)} {'football' if i % 3 == 0 else '$$$$$$'}"
        yield {
            "question": question,
            "paths": ['{"a": true, "b": false}'],
            "gold": {"a": i % 3 == 0, "b": False},
        }


def test_from_graded_objects_to_a_decision_for_each_field(run, folder):
    Path("schema.json").write_text(json.dumps(SCHEMA), "utf-16")
    write("some.jsonl", typed_records(range(30)))
    write("others.jsonl", typed_records(range(29, 120)))
    how = ["--schema", "schema.json", "--template", "none"]
    assert "held-out fields" in run("probe", "some.jsonl", "-o", "probe", *how)
    run("run", "others.jsonl", "-o", "out", "--probe", "probe", *how)
    summary = json.loads(run("eval", "out", "--json", "--report", "page.html"))
    by_field = {name: group["accuracy"] for name, group in summary["fields"]["groups"].items()}
    assert (summary["n_seen_by_probe"], summary["accuracy"]) == (1, pytest.approx(1 / 3))
    assert (summary["fields"]["n"], by_field) == (180, pytest.approx({"a": 1 / 3, "b": 1}))
    assert summary["fields"]["measures"]["probe"]["auroc"] > 0.9
    assert "By field" in Path("page.html").read_text()

    assert "held-out fields" in run("calibrate", "out", "-o", "policy", "--risk", "0.15")
    assert {"field:a", "field:b"} <= json.loads(Path("policy").read_text())["weights"].keys()
    fitted = {"policy": Policy.load("policy"), "probe": Probe.load("probe")}
    scorer = Scorer.from_pretrained(folder, dtype="float32", template=None, **fitted)
    decided = list(scorer.score_many(typed_records(range(300, 330)), schema=SCHEMA))
    assert not any(estimate.fields["b"].abstain for estimate in decided)
    doubted = [i for i, estimate in enumerate(decided) if estimate.fields["a"].abstain]
    assert (len(doubted) >= 10, all(i % 3 for i in doubted)) == (True, True)
    assert all(e.abstain for e in decided if e.fields["a"].abstain)
    assert "answers" in run("eval", "out", "--policy", "policy")
    for schema, message in (None, "the fields of JSON"), ({"type": "object"}, "schema="):
        with pytest.raises(ValueError, match=message):
            scorer.score("Why?", ["{}"], schema=schema)


def test_a_table_holds_a_schema_and_its_gold_as_json(run):
    with Path("in.csv").open("w", newline="") as file:
        gold = json.dumps({"a": True, "b": True})
        rows = [["Why?", json.dumps(SCHEMA), gold], ["How?", '{"type": ', gold], ["Who?", "", gold]]
        csv.writer(file, delimiter=";").writerows([["Question", "Schema", "Gold"], *rows[:2]])
    run("run", "in.csv", "-o", "out", "--n-paths", "2", "--seed", "0", status=1)
    first, second = lines("out")
    assert first["grades"] == first["parsed"] == {n: x["value"] for n, x in first["fields"].items()}
    assert "`schema` is not JSON" in second["error"]
    assert next(results.read(Path("out"))).estimate.fields["a"].mean == first["fields"]["a"]["mean"]


def test_parquet_pads_each_schema_and_gold_with_the_other_rows_fields(run):
    def record(name):
        schema = {"type": "object", "properties": {name: {"const": 1}}, "required": [name]}
        return {"question": "Why?", "schema": schema, "gold": {name: 1}}

    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([*map(record, "ab")]), "in.parquet")
    run("run", "in.parquet", "-o", "out", "--n-paths", "1")
    assert [line["grades"] for line in lines("out")] == [{"a": True}, {"b": True}]


def test_ask_shows_each_fields_number_beside_it(run):
    Path("schema.json").write_text(json.dumps(SCHEMA))
    how = ["Why?", "--schema", "schema.json", "--n-paths", "2", "--seed", "0"]
    field = json.loads(run("ask", *how, "--json"))["fields"]["b"]
    row = next(line for line in run("ask", *how).splitlines() if line.startswith("b "))
    assert row.split()[1] == json.dumps(field["value"])
    assert float(row.split()[2]) == pytest.approx(field["mean"], rel=0.5, abs=1e-3)
    assert "--answer-type has no effect" in run("ask", *how, "--answer-type", "text", status=2)


def long_replies(numbers):
    for i in numbers:
        for own in word(-i), word(-i - 999):
            reply = f"The result is football. So is {own}.{f' {MARKUP}' * (i % 2)}"
            spans = [[len(reply) - 9, len(reply)]] * (i % 2)
            yield {"question": "Why?", "context": word(i), "said": reply, "unsupported": spans}


@pytest.mark.long
def test_from_graded_replies_to_marked_sentences(run, folder):
    write("some.jsonl", long_replies(range(12)))
    write("others.jsonl", long_replies(range(11, 72)))
    how = ["--sentences", "--reply-column", "said"]
    assert "held-out sentences" in run("probe", "some.jsonl", "-o", "probe", *how)
    command = ["run", "others.jsonl", "-o", "out", "--probe", "probe", *how]
    run(*command)
    whole = lines("out")
    Path("out").write_bytes(Path("out").read_bytes()[:9000])
    run(*command)
    assert [x["id"] for x in lines("out")] == [x["id"] for x in whole]

    summary = json.loads(run("eval", "out", "--json"))
    pairs = [
        (right, s["support"])
        for x in whole[2:]
        for s, right in zip(x["sentences"], x["grades"], strict=True)
    ]
    over = summary["sentences"]["measures"]
    assert (summary["n"], summary["accuracy"], summary["sentences"]["n"]) == (120, 0.5, 300)
    assert over["support"]["auroc"] == pytest.approx(
        roc_auc_score(*zip(*pairs, strict=True)), abs=1e-3
    )
    assert over["probe"]["auroc"] > 0.95

    assert "held-out sentences" in run("calibrate", "out", "-o", "policy", "--risk", "0.1")
    run("eval", "out", "--policy", "policy", "--report", "page.html")
    page = Path("page.html").read_text()
    assert "<script" not in page
    assert '">&lt;script&gt;alert(1)' in page
    reply = f"The result is football. {MARKUP}"
    fitted = ["--probe", "probe", "--policy", "policy"]
    shown = run("ask", "Why?", "--sentences", "--reply", reply, "--context", "new", *fitted)
    assert "\x1b" not in shown
    assert shown.startswith("The result is football. [[<script>alert(1)</script> [bold]is")


def test_bad_records_of_sentences_name_their_cause(run):
    good = {"question": "Why?", "context": "x", "reply": "It is so."}
    write(
        "in.jsonl",
        [good | {"unsupported": [[0, 99]]}, good | {"context": ""}, good | {"unsupported": []}],
    )
    run("run", "in.jsonl", "-o", "out", "--sentences", status=1)
    first, second, third = lines("out")
    assert ("9 characters" in first["error"], "use check" in second["error"], third["correct"]) == (
        True,
    ) * 3
    assert "--n-paths has no effect" in run(
        "run", "in.jsonl", "--sentences", "--n-paths", "2", status=2
    )


@pytest.mark.parametrize("kind", [pytest.param("fields", marks=pytest.mark.long), "sentences"])
def test_the_guarantee_holds_where_all_the_parts_of_a_group_are_wrong_together(kind):
    """Twelve copies of one part are no more evidence than that part."""
    rng, grid = np.random.default_rng(0), np.linspace(0, 1, 101)

    def estimates(values):
        for i, x in enumerate(values):
            if kind == "fields":
                yield [
                    Estimate(
                        answer="{}", fields={f"f{n}": Field(value=1, mean=x) for n in range(12)}
                    )
                ]
            else:
                sentences = (Sentence(text="", start=0, end=0, support=x),) * 4
                yield [
                    Estimate(sentences=sentences, context_digest=str(i), reply=str(n))
                    for n in range(3)
                ]

    def grades(estimate, right):
        return dict.fromkeys(estimate.fields, right) or [right] * 4

    wrong, broken, fitted = 1 - expit(8 * (grid - 0.4)), 0, 0
    for _ in range(DRAWS):
        values = rng.random(200)
        right = rng.random(200) < expit(8 * (values - 0.4))
        pairs = [
            (e, grades(e, r))
            for some, r in zip(estimates(values), right, strict=True)
            for e in some
        ]
        try:
            policy = Policy.fit(*zip(*pairs, strict=True), risk=0.2)
        except ValueError as error:
            assert "cannot support a risk" in str(error)
            continue
        given = [not policy.apply(some[0]).abstain for some in estimates(grid)]
        broken, fitted = broken + (wrong[given].mean() > 0.2), fitted + 1
    assert broken <= 0.1 * DRAWS
    assert fitted >= 0.6 * DRAWS


@pytest.mark.parametrize("is_independent", [True, False])
@pytest.mark.parametrize("size", [2, 20])
@pytest.mark.filterwarnings("ignore:At a risk of")
def test_the_guarantee_holds_for_whole_records_over_draws(size, is_independent):
    """$PYUQFAST_DRAWS sets their number. One in ten may exceed the risk."""
    rng, draws = np.random.default_rng(size), int(os.environ.get("PYUQFAST_DRAWS", "12"))

    centre = np.log(size) + (2 if is_independent else 1.5)  # so that passing all is too risky

    def chance(means):
        return means.prod(1) if is_independent else means.min(1)

    def records(count, among=1):
        """With `among`, they are evenly spread over a larger draw, and so have its true risk."""
        total = count * among
        means = expit(rng.normal(centre, 1.5, (total, 1)) + rng.normal(0, 1, (total, size)))
        means = means[chance(means).argsort()[among // 2 :: among]] if among > 1 else means
        right = rng.random((count, size if is_independent else 1)) < means
        fields = [
            {f"a[{i}]": Field(value=1, mean=x, vote_share=1.0) for i, x in enumerate(row)}
            for row in means.tolist()
        ]
        estimates = [Estimate(answer="{}", fields=x, mean=x["a[0]"].mean) for x in fields]
        grades = [dict(zip(fields[0], row, strict=True)) for row in right.tolist()]
        return estimates, grades, chance(means)

    (new, _, all_right), over, passed = records(200, 1000), 0, 0
    for _ in range(draws):
        try:
            policy = Policy.fit(*records(400)[:2], risk=0.1)
        except ValueError as error:
            assert "cannot support a risk" in str(error)
            continue
        given = all_right[[not policy.apply(estimate).abstain for estimate in new]]
        over += bool(len(given)) and given.mean() < 0.9
        passed += len(given) / len(new)
    print(f"{over} of {draws} draws are over the risk; {passed / draws:.2f} of records pass")
    assert passed
    assert over <= 0.1 * draws + 1
