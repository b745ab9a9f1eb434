"""A record's optional fields, from the file to `eval` and `calibrate`."""

import bz2
import gzip
import json
import lzma
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from pyuqfast import Policy, Scorer
from pyuqfast.records import files
from pyuqfast.records.columns import Columns
from pyuqfast.records.results import Result
from pyuqfast.records.source import Source
from tests.calibration.test_policy import draw
from tests.models import CHAT, tiny_tokenizer, tiny_writer
from tests.release.test_release import cases, stored  # noqa: F401

TWAIN = ["The answer is Samuel Clemens."]


def write(name, lines):
    Path(name).write_text("".join(json.dumps(line) + "\n" for line in lines))


def run(cli, folder, name, *options):
    out = cli("run", name, "--model", folder, "--dtype", "float32", *options)[1]
    return [json.loads(line) for line in out.splitlines()]


def test_gold_lists_own_grades_and_kept_columns(cli, folder):
    base = {"question": "Who?", "paths": TWAIN, "Topic": {"a": 1}}
    more = [{"gold": ["Mark Twain", "Samuel Clemens"]}, {"gold": '["Twain", "samuel clemens"]'}]
    more += [{"gold": ["Twain"]}, {"gold": "Twain", "correct": True}, {"correct": "FALSE"}, {}]
    write("in.jsonl", [base | fields for fields in [*more, {"correct": "A"}, {"gold": []}]])
    *lines, letter, empty = run(cli, folder, "in.jsonl", "--keep", "topic")
    assert [line.get("correct") for line in lines] == [True, True, False, True, False, None]
    assert [line.get("question") for line in lines] == ["Who?"] * 6
    assert all(line["input"] == {"topic": {"a": 1}} for line in lines)
    assert ("--gold-column" in letter["error"], empty["status"]) == (True, "error")
    assert "check --keep" in cli("run", "in.jsonl", "--keep", "team")[2]


def test_a_records_context_and_system_are_its_prompts(cli, folder):
    fields = {"system": "S", "context": ["One.", "Two."], "question": "Who?", "paths": TWAIN}
    write("in.jsonl", [fields, {"question": "S\n\nOne.\n\nTwo.\n\nWho?", "paths": TWAIN}])
    given, typed = run(cli, folder, "in.jsonl", "--template", "none", "--dtype", "float32")
    assert given["nll"] == pytest.approx(typed["nll"], abs=1e-4)


@pytest.mark.parametrize(("suffix", "module"), [(".gz", gzip), (".bz2", bz2), (".xz", lzma)])
def test_compressed_files(tmp_path, suffix, module):
    for name, text in ("a.jsonl", '{"question": "Café?"}'), ("a.csv", "question\nCafé?"):
        (path := tmp_path / (name + suffix)).write_bytes(module.compress(text.encode("utf-16")))
        assert [r.prompt for r in Source(path, Columns()).entries()] == ["Café?"]
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ValueError, match="not a whole compressed file"):
        list(files.read(path, Columns()))


@pytest.mark.parametrize(
    ("text", "columns"),
    [
        ("\nOne, or two?\t1\nWhy?\t2\n", "12"),
        ('"One, or two?";1\nWhy?;2', "12"),
        ('0,1\n"One, or two?",1\nWhy?,2', "01"),
    ],
)
def test_the_columns_of_a_table_with_no_header_have_numbers(tmp_path, text, columns):
    (path := tmp_path / "a.tsv").write_text(text)
    fields = Columns(columns[0], gold=columns[1])
    records = Source(path, fields).entries()
    assert [(r.prompt, r.gold) for r in records] == [("One, or two?", "1"), ("Why?", "2")]
    with pytest.raises(ValueError, match="--question-column 1"):
        list(files.read(path, Columns()))


def graded(count, seed):
    estimates, correct = draw(np.random.default_rng(seed), count, 20)
    return [
        Result(i, 1, bool(right), estimate, f"<b>Is it {i}?", {"team": "ab"[i % 2]})
        for i, (estimate, right) in enumerate(zip(estimates, correct, strict=True))
    ]


def test_eval_splits_by_a_field_and_shows_what_a_policy_really_does(cli):
    write("fit.jsonl", [result.line() for result in graded(600, 0)])
    new = graded(200, 1)
    write("new.jsonl", [result.line() for result in new])
    cli("calibrate", "fit.jsonl", "-o", "policy.json")
    policy, options = Policy.load("policy.json"), ["--by", "Team", "--policy", "policy.json"]
    summary = json.loads(cli("eval", "new.jsonl", "--json", "--report", "r.html", *options)[1])
    for some, figures in (new, summary), (new[1::2], summary["groups"]["b"]):
        given = [r.correct for r in some if not policy.apply(r.estimate).abstain]
        assert figures["accuracy"] == pytest.approx(np.mean([r.correct for r in some]))
        found = figures["policy"]["coverage"], figures["policy"]["risk"]
        assert found == pytest.approx((len(given) / len(some), 1 - np.mean(given)))
    page = Path("r.html").read_text()
    assert ("&lt;b&gt;Is it" in page, "<b>Is it" in page, "By Team" in page) == (True, False, True)
    assert cli("eval", "new.jsonl", *options)[1].count("The policy answers") == 4
    assert "--keep colour" in cli("eval", "new.jsonl", "--by", "colour")[2]


def test_eval_leaves_out_an_nll_that_is_null(cli):
    write("out.jsonl", [result.line() for result in graded(30, 0)])
    assert set(json.loads(cli("eval", "out.jsonl", "--json")[1])["measures"]) == {
        "mean",
        "std",
        "vote_share",
    }


@pytest.mark.parametrize("with_questions", [True, False])
def test_calibrate_counts_a_repeat_once(cli, with_questions):
    results = [r if with_questions else replace(r, question=None) for r in graded(14, 0)]
    write("out.jsonl", [result.line() for result in results] * 40)
    status, _, err = cli("calibrate", "out.jsonl", "-o", "policy.json")
    assert (status, "546 results repeat" in err, "14 distinct inputs" in err) == (2, True, True)


def test_a_new_policy_knows_the_form_of_its_prompts_and_any_policy_the_new_options():
    tokenizer, messages = tiny_tokenizer(chat=CHAT), [{"role": "user", "content": "Who?"}]
    model = tiny_writer(tokenizer)
    settings = Scorer(model, tokenizer).score("Who?", TWAIN).settings
    new = Policy.fit(*draw(np.random.default_rng(0), 600, 20, settings=settings))
    old = replace(new, settings={k: v for k, v in settings.items() if k != "prompt"})
    with pytest.raises(ValueError, match="fitted with prompt='text'"):
        Scorer(model, tokenizer, policy=new).score(messages, TWAIN)
    assert Scorer(model, tokenizer, policy=old).score(messages, TWAIN).confidence < 0.01
    for name, value in ("labels", ["a", "b"]), ("system", "S"):
        with pytest.raises(ValueError, match=f"fitted with {name}=None"):
            Scorer(model, tokenizer, policy=old, **{name: value})


def test_a_run_of_the_release_does_not_resume_with_a_new_option(cli, stored):  # noqa: F811
    status, _, err = cli("run", "in.jsonl", "-o", "cut.jsonl", *cases.RUN, "--labels", "7,8")
    assert (status, "began with labels None" in err) == (2, True)
