import json
import math
import os
import signal
from pathlib import Path

import pytest

from pyuqfast import Scorer
from pyuqfast.engine.models import loading
from pyuqfast.integrations.ray import ScoreBatch
from pyuqfast.records.shards import OutputFolder
from tests.calibration.test_probe import PATHS, random_probe
from tests.release import cases
from tests.release.test_release import assert_holds, lines, stored  # noqa: F401

ray = pytest.importorskip("ray")

OPTIONS = {"n_paths": 2, "max_new_tokens": 4, "seed": 0}
QUICK = ["--n-paths", "2", "--max-new-tokens", "4", "--seed", "0", "--dtype", "float32"]
pytestmark = pytest.mark.long  # a cluster and its actors take most of a minute to start


@pytest.fixture(scope="module", autouse=True)
def cluster():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # which keeps Ray on loopback
        ray.init("local", num_cpus=2, include_dashboard=False, _node_ip_address="127.0.0.1")
        yield
        ray.shutdown()


def essence(text):
    lines = [json.loads(line) for line in text.splitlines()]
    kept = [(x["id"], x["error"], x["answer"], [p["text"] for p in x["paths"]]) for x in lines]
    return kept, [line["nll"] for line in lines]


def test_two_actors_equal_one_process_though_one_is_killed(cli, folder, monkeypatch):
    records = [json.dumps({"question": f"Is it {i}?", "gold": 1}) for i in range(320)]
    Path("in.jsonl").write_text("\n".join([*records, "not json"]))
    command = ["run", "in.jsonl", "--model", folder, *QUICK]
    expected, write, killed = essence(cli(*command)[1]), OutputFolder.write, []

    def write_and_kill(output, *shard):
        if not killed:
            actors = [a for a in ray._private.state.actors().values() if a["State"] == "ALIVE"]
            killed.extend(a["Pid"] for a in actors if "_ScoreShard" in a["ActorClassName"])
            os.kill(killed[0], signal.SIGKILL)
        write(output, *shard)

    monkeypatch.setattr(OutputFolder, "write", write_and_kill)
    command += ["--ray", "--actors", "2", "-o", "out"]
    status, _, err = cli(*command)
    assert (status, "1 failed" in err, len(killed)) == (1, True, 2)
    Path("out/part-00000003.jsonl").unlink()
    assert "Resumed after 305. 16 in" in cli(*command)[2]
    found = essence("".join(part.read_text() for part in sorted(Path("out").glob("part-*"))))
    assert found == (expected[0], pytest.approx(expected[1], abs=1e-3))
    assert "began with n_paths 2" in cli(*command, "--n-paths", "3")[2]
    assert json.loads(cli("eval", "out", "--json")[1])["n"] == 320


def test_score_batch_in_map_batches(folder):
    rows = [{"question": f"Is it {i}?", "answer": "theirs", "paths": None} for i in range(5)]
    rows += [
        {"question": q, "answer": "theirs", "paths": ["Answer: 4", "A: 5"]} for q in ("", "Why?")
    ]
    scored = ray.data.from_items(rows).map_batches(
        ScoreBatch,
        fn_constructor_args=(folder,),
        fn_constructor_kwargs=OPTIONS | {"dtype": "float32"},
        batch_size=2,
        compute=ray.data.ActorPoolStrategy(size=2),
    )
    found = {row["question"]: row for row in scored.take_all()}
    assert "prompt is empty" in found.pop("")["error"]
    scorer = Scorer.from_pretrained(folder, dtype="float32")
    expected = {row["question"]: scorer.ask(row["question"], **OPTIONS) for row in rows[:5]}
    for question, estimate in (
        expected | {"Why?": scorer.score("Why?", rows[-1]["paths"])}
    ).items():
        row = found[question]
        assert (row["answer"], row["input_answer"]) == (estimate.answer or "", "theirs")
        assert json.loads(row["result"])["nll"] == pytest.approx(estimate.nll, abs=1e-3)
        assert row["nll"] == pytest.approx(estimate.nll or math.nan, abs=1e-3, nan_ok=True)


def test_a_folder_that_the_release_began_is_finished(cli, stored):  # noqa: F811
    status, _, err = cli("run", "in.jsonl", "-o", "shards", "--ray", *cases.RUN)
    assert (status, "Resumed after 16. 4 in" in err) == (0, True)
    assert_holds(lines(*sorted(Path("shards").glob("part-*"))), lines("finished.jsonl"))


def test_a_probe_travels_to_the_actors(cli, folder):
    random_probe(*loading.load(folder, "cpu", "float32", None)).save("probe.safetensors")
    Path("in.jsonl").write_text(json.dumps({"question": "Why?", "paths": PATHS}))
    command = ["run", "in.jsonl", "--model", folder, "--dtype", "float32", "--template", "none"]
    command += ["--probe", "probe.safetensors", "--weighted"]
    expected = json.loads(cli(*command)[1])["measures"]["probe"]
    assert cli(*command, "--ray", "-o", "out")[0] == 0
    found = json.loads(Path("out/part-00000000.jsonl").read_text())
    assert found["measures"]["probe"] == pytest.approx(expected, abs=1e-5)
