"""The results and the files of earlier releases still hold."""

import json
import shutil
from pathlib import Path

import pytest

from pyuqfast import Policy, Probe, Scorer
from pyuqfast.records import migration
from tests.release import cases

DATA = Path(__file__).parents[1] / "data"
STORED = DATA / "edb9340"


def assert_holds(found, stored, place="the result"):
    """Later releases may add fields, and round differently."""
    if isinstance(stored, dict) and "weights" in stored:
        found, stored = migration.settings(found), migration.settings(stored)
        if "weights_sample" not in found:  # it is computed only for a file that needs it
            stored = {name: x for name, x in stored.items() if name != "weights_sample"}
    if isinstance(stored, dict) and stored.get("settings", {}).get("mode") in ("ask", "ensemble"):
        assert_same_draws(found, stored, place)
    else:
        assert_close(found, stored, place, assert_holds)


def assert_same_draws(found, stored, place):
    """Those releases forced an answer from a path that was cut off. What was drawn still holds."""
    assert_holds(found["settings"], stored["settings"], place)
    for new, old in zip(found["paths"], stored["paths"], strict=False):
        drawn = new["text"].partition("The answer is")[0].rstrip()
        assert old["text"].startswith(drawn), place
        if "<pad>" not in old["text"] and "\ufffd" not in (old["answer"] or ""):  # no words
            is_cut_off = new.get("finish_reason") == "length"
            assert new["answer"] == (None if is_cut_off else old["answer"])


def assert_close(found, stored, place="the result", inner=None):
    inner = inner or assert_close
    if isinstance(stored, dict):
        for name in stored.keys() - {"model", "error"}:  # a folder's name, and no_answer's reason
            inner(found[name], stored[name], f"{place}.{name}")
    elif isinstance(stored, list):
        assert len(found) == len(stored), place
        for i, pair in enumerate(zip(found, stored, strict=True)):
            inner(*pair, f"{place}[{i}]")
    elif isinstance(stored, float):
        assert found == pytest.approx(stored, rel=2e-3, abs=1e-5), place
    else:
        assert found == stored, place


def lines(*files):
    return [json.loads(line) for file in files for line in Path(file).read_text().splitlines()]


@pytest.fixture(params=["edb9340", "bb8fd4c", "eb3f300", "39a4a9e"])
def stored(cli, request):
    """Copies a release's files and their model to where commands run. Returns the originals."""
    shutil.copytree(folder := DATA / request.param, ".", dirs_exist_ok=True)
    cases.save_model(folder, "model")
    for sidecar in Path().rglob("*run.json"):
        sidecar.write_text(sidecar.read_text().replace("MODEL", str(Path("model").resolve())))
    return folder


@pytest.mark.parametrize("family", cases.FAMILIES)
def test_seeded_results_and_digests_are_the_releases(family):
    expected = json.loads((STORED / f"{family}.json").read_text())
    assert_holds(cases.results(family, STORED), expected)


def test_a_finished_run_is_left_as_it_is(cli, stored):
    status, _, err = cli("run", "in.jsonl", "-o", "finished.jsonl", *cases.RUN)
    assert (status, "Resumed after 20. 0 in" in err) == (0, True)
    assert Path("finished.jsonl").read_bytes() == (stored / "finished.jsonl").read_bytes()
    assert json.loads(cli("eval", "finished.jsonl", "--json")[1])["accuracy"] == 0.35


def test_a_run_that_was_cut_short_ends_as_the_release_ended_it(cli, stored):
    assert cli("run", "in.jsonl", "-o", "cut.jsonl", *cases.RUN)[0] == 0
    assert_holds(lines("cut.jsonl"), lines("finished.jsonl"))


def with_the_least_confidence(line):
    """Those releases passed answers whose own confidence was under a half."""
    parts = [*line.get("fields", {}).values(), *line.get("decisions", {}).values()]
    parts += line.get("sentences", [])
    for one in line, *parts:
        if one.get("confidence") is not None and one["confidence"] < 0.5:
            one["abstain"] = line["abstain"] = True
    return line


def assert_resumes_as_it_ran(cli, stored, kind, name, *fitted):
    output = Path(f"{kind}{name}.jsonl")
    output.write_text(output.read_text().splitlines(True)[0])
    options = ["-o", output.name, *fitted, *cases.OPTIONS[kind]]
    assert "Resumed after 1. 2 in" in cli("run", f"{kind}graded.jsonl", *options)[2]

    expected = [with_the_least_confidence(migration.result(x)) for x in lines(stored / output)]
    for line in expected:
        line.pop("input_digest", None)  # which the migration makes of what the line kept
    if kind and stored.name == "eb3f300":  # where these were the weakest part's
        for line in expected:
            del line["confidence"], line["abstain"]
    assert_holds([*map(migration.result, lines(output))][1:], expected[1:])


WITH_PARTS = [
    (release, kind) for release in ("eb3f300", "39a4a9e") for kind in ("fields.", "sentences.")
]
WITH_PROBES = [("bb8fd4c", ""), ("eb3f300", ""), ("39a4a9e", ""), *WITH_PARTS]
WITH_POLICIES = [("edb9340", ""), *WITH_PROBES, ("39a4a9e", "decisions.")]


@pytest.mark.parametrize(("stored", "kind"), WITH_POLICIES, indirect=["stored"])
def test_a_policy_decides_as_it_did(cli, stored, kind):
    assert_resumes_as_it_ran(cli, stored, kind, "decided", "--policy", f"{kind}policy.json")
    assert cli("eval", f"{kind}decided.jsonl", "--policy", f"{kind}policy.json")[0] == 0


@pytest.mark.parametrize(("stored", "kind"), WITH_PROBES, indirect=["stored"])
def test_a_probe_gives_the_values_that_it_gave(cli, stored, kind):
    assert_resumes_as_it_ran(cli, stored, kind, "probed", "--probe", f"{kind}probe.safetensors")


def test_a_resumed_run_keeps_its_limit_on_tokens(cli, stored):
    options = [x for x in cases.RUN if x not in ("--max-new-tokens", "4")]
    assert cli("run", "in.jsonl", "-o", "cut.jsonl", *options)[0] == 0
    assert lines("cut.jsonl")[-1]["settings"]["max_new_tokens"] == 4


@pytest.mark.parametrize("stored", ["edb9340", "bb8fd4c"], indirect=True)
def test_old_files_still_know_their_model_by_a_sample_of_its_weights(cli, stored):
    model, tokenizer = cases.model_of("llama"), cases.tokenizer_in(stored)
    fitted = {"policy": Policy.load("policy.json")}
    fitted |= {"probe": Probe.load("probe.safetensors")} if stored.name != "edb9340" else {}
    model.lm_head.weight.data[0, 1] += 1  # which the sample misses
    assert Scorer(model, tokenizer, **fitted).score("Why?", cases.PATHS[:2]).confidence > 0
    model.lm_head.weight.data[0, 0] += 1
    for name, value in fitted.items():
        with pytest.raises(ValueError, match=f"{name} was fitted with the model"):
            Scorer(model, tokenizer, **{name: value})
    model.save_pretrained("model")
    assert "began with the model" in cli("run", "in.jsonl", "-o", "cut.jsonl", *cases.RUN)[2]


def test_a_run_of_a_release_is_refused_other_input(cli, stored):
    Path("in.jsonl").write_text(Path("in.jsonl").read_text().replace("Is it 19", "Is it 91"))
    assert "began with other input" in cli("run", "in.jsonl", "-o", "cut.jsonl", *cases.RUN)[2]


@pytest.mark.parametrize("stored", ["39a4a9e"], indirect=True)
@pytest.mark.parametrize("name", ["bad_rows", "logs", "decisions_by_flag"])
def test_a_run_of_any_form_of_input_resumes(cli, stored, name):
    """`bad_rows` has lines that are no records, whose errors that release digested."""
    whole = lines(f"{name}.out")
    Path(f"{name}.out").write_text(Path(f"{name}.out").read_text().splitlines(True)[0])
    assert "Resumed after 1. 2 in" in cli("run", *cases.OTHER_RUNS[name], "-o", f"{name}.out")[2]
    assert_holds(lines(f"{name}.out"), whole)
