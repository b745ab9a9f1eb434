"""Each kind of request gives the recorded results through each entry point.

These are no independent check. They show what a change to the code has changed for users.
`PYUQFAST_RECORD=1` records them again.
"""

import asyncio
import gzip
import json
import os
import re
import warnings
from pathlib import Path

import pytest
from fastapi.testclient import TestClient

from pyuqfast import Policy, Scorer
from pyuqfast.serving.app import create_app
from pyuqfast.serving.service import Config
from tests.release import cases

DATA = Path(__file__).parents[1] / "data"
GOLDEN = DATA / "golden"
IS_RECORDING = bool(os.environ.get("PYUQFAST_RECORD"))
KINDS = ["answer", "fields", "sentences", "decisions"]
SAMPLING = {"n_paths": 2, "max_new_tokens": 24, "seed": 0}
MODEL = ["--model", "model", "--dtype", "float32"]
# An embedder computes in the processor's fastest dtype, so its numbers cannot be recorded.
FLAGS = {"sentences": ["--sentences", "--checker", "none"], "decisions": ["--embedder", "none"]}
SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}, "to": {"enum": ["Paris", "football"]}},
    "required": ["ok", "to"],
}
CONTEXT = "The result is 7. It is football."
REPLY = "The result is 7. Nobody knows why zebras hum."
NUMBER = re.compile(r"(-?\d+(?:\.\d+)?(?:e-?\d+)?)")
CHANGES_BY_ITSELF = {"model", "created", "id"}


def graded_answer(i):
    paths = [cases.PATHS[i % 3], cases.PATHS[0]]
    return {"question": f"Is it {i}?", "paths": paths, "gold": 7 + i % 3}


GRADED = {
    "answer": graded_answer,
    "fields": cases.graded_fields,
    "sentences": cases.graded_sentences,
    "decisions": cases.graded_decisions,
}


def assert_same(found, recorded, place):
    if isinstance(recorded, dict):
        assert found.keys() == recorded.keys(), place
        for name in recorded.keys() - CHANGES_BY_ITSELF:
            assert_same(found[name], recorded[name], f"{place}.{name}")
    elif isinstance(recorded, list):
        assert len(found) == len(recorded), place
        for i, pair in enumerate(zip(found, recorded, strict=True)):
            assert_same(*pair, f"{place}[{i}]")
    elif isinstance(recorded, float):
        assert found == pytest.approx(recorded, rel=5e-3, abs=1.1e-3), place
    elif isinstance(recorded, str):  # white space between two tags does not show
        assert found.replace("> <", "><") == recorded.replace("> <", "><"), place
    else:
        assert found == recorded, place


def words_and_numbers(text):
    """Split a display, so that neither its padding nor a last digit counts."""
    pieces = NUMBER.split(re.sub(r"base64,[^\"]*", "", " ".join(text.split())))
    return [float(piece) if i % 2 else piece for i, piece in enumerate(pieces)]


@pytest.fixture
def holds(request):
    def check(found):
        name = re.sub(r"\W+", "_", request.node.name.removeprefix("test_")).strip("_")
        file = GOLDEN / f"{name}.json.gz"
        if IS_RECORDING:
            file.write_bytes(gzip.compress(json.dumps(found).encode(), mtime=0))
        assert_same(
            json.loads(json.dumps(found)), json.loads(gzip.decompress(file.read_bytes())), name
        )

    warnings.simplefilter("ignore")
    return check


@pytest.fixture(scope="module")
def scorer():
    tokenizer = cases.tokenizer_in(DATA / "39a4a9e", cases.CHAT)
    return Scorer(cases.model_of("llama"), tokenizer, checker=None, embedder=None)


@pytest.fixture
def command(cli):
    cases.save_model(DATA / "39a4a9e", "model")
    Path("schema.json").write_text(json.dumps(SCHEMA))
    Path("questions.json").write_text(json.dumps(cases.QUESTIONS))

    def run(*arguments):
        status, output, messages = cli(*map(str, arguments))
        assert status == 0, messages
        return output

    return run


def estimates_of(scorer, kind):
    """Make each of the kind's calls: alone, in a batch, and awaited."""
    if kind == "sentences":
        return [
            scorer.check_sentences("What?", REPLY, context=CONTEXT),
            *scorer.check_sentences_many([("What?", REPLY), ("Why?", 5, "")], context=[CONTEXT]),
        ]
    if kind == "decisions":
        return [
            scorer.decide("It is late.", cases.QUESTIONS),
            scorer.decide({"late": True}, cases.QUESTIONS, n_paths=2, max_new_tokens=4, seed=0),
            *scorer.decide_many(["One.", {"input": "Two."}, ""], cases.QUESTIONS, n_orders=2),
            asyncio.run(scorer.adecide("It is late.", cases.QUESTIONS)),
        ]

    form = {"schema": SCHEMA} if kind == "fields" else {}
    objects = [json.dumps({"ok": ok, "to": "Paris"}) for ok in (True, True, False)]
    paths = objects if form else cases.PATHS
    return [
        scorer.score("How many?", paths, measures=cases.EVERY_MEASURE, **form),
        scorer.ask("How many?", context=CONTEXT, **form, **SAMPLING),
        scorer.check("How many?", paths[0], **form, **SAMPLING),
        *scorer.ask_many(["One?", {"question": "Two?"}, ""], **form, **SAMPLING),
        *scorer.score_many([("One?", paths), ("Two?", [])], **form),
        *scorer.check_many([("One?", paths[1])], **form, **SAMPLING),
        asyncio.run(scorer.aask("How many?", **form, **SAMPLING)),
    ]


@pytest.mark.parametrize("kind", KINDS)
def test_library(scorer, holds, kind):
    estimates = estimates_of(scorer, kind)
    shown = [words_and_numbers(f"{one} {one._repr_html_()}") for one in estimates]
    holds({"estimates": [one.to_dict() for one in estimates], "shown": shown})


@pytest.mark.parametrize("kind", KINDS)
def test_terminal(command, holds, kind):
    sampling = ["--n-paths", 2, "--max-new-tokens", 24, "--seed", 0]
    flags = {
        "answer": ["--reply", "The answer is 7.", *sampling],
        "fields": ["--schema", "schema.json", *sampling],
        "sentences": ["--reply", REPLY, "--context", CONTEXT, *FLAGS["sentences"]],
        "decisions": ["--questions", "questions.json", *FLAGS["decisions"]],
    }
    holds(words_and_numbers(command("ask", "How many?", *MODEL, *flags[kind])))


@pytest.mark.parametrize("kind", KINDS)
def test_run(command, holds, kind):
    cases.write_lines("in.jsonl", map(GRADED[kind], range(200 if IS_RECORDING else 4)))
    command("run", "in.jsonl", "-o", "out.jsonl", *MODEL, *FLAGS.get(kind, ()))
    results = Path("out.jsonl").read_text().replace(str(Path("model").resolve()), "model")
    if IS_RECORDING:
        (GOLDEN / f"{kind}.jsonl.gz").write_bytes(gzip.compress(results.encode(), mtime=0))
    holds([json.loads(line) for line in results.splitlines()[:4]])


@pytest.mark.parametrize("kind", KINDS)
def test_calibrate_and_eval(command, holds, kind):
    """These read recorded results, since rounding on another processor would reorder ties."""
    results = GOLDEN / f"{kind}.jsonl.gz"
    advice = command("calibrate", results, "--risk", 0.3, "-o", "policy.json")
    policy = Policy.load("policy.json")
    shown = command("eval", results, "--report", "report.html")
    judged = json.loads(command("eval", results, "--policy", "policy.json", "--json"))
    holds(
        {
            "policy": [policy.threshold, policy.coverage, policy.record_threshold, policy.settings],
            "advice": words_and_numbers(advice),
            "figures": json.loads(command("eval", results, "--json")),
            "with the policy": judged["policy"],
            "terminal": words_and_numbers(shown),
            "report": words_and_numbers(Path("report.html").read_text()),
        }
    )


@pytest.mark.parametrize("kind", KINDS)
def test_server(scorer, holds, kind):
    chat = {"messages": [{"role": "user", "content": "How many?"}]}
    form = {"type": "json_schema", "json_schema": {"schema": SCHEMA}}
    predicate = {"type": "predicate", "instructions": "Is it late?"}
    requests = {
        "answer": [
            ("ask", {"question": "How many?"}),
            ("score", graded_answer(1)),
            ("check", {"question": "How many?", "reply": "7"}),
            ("chat/completions", chat),
        ],
        "fields": [
            ("ask", {"question": "How many?", "schema": SCHEMA}),
            ("score", cases.graded_fields(1)),
            ("chat/completions", chat | {"response_format": form}),
        ],
        "sentences": [("check", cases.graded_sentences(3) | {"sentences": True})],
        "decisions": [
            ("systemone", {"state": "It is late.", "questions": cases.QUESTIONS}),
            ("decisions", {"input": "It is late.", "questions": [predicate]}),
        ],
    }
    http = TestClient(create_app(scorer._pipeline, Config(SAMPLING, 9, 1 << 20, None)))
    replies = [http.post(f"/v1/{route}", json=body) for route, body in requests[kind]]
    assert [reply.status_code for reply in replies] == [200] * len(replies)
    holds([reply.json() for reply in replies])
