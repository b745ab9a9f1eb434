"""vLLM and llama.cpp give the local results: live under `make test-servers`, and else replayed."""

import functools
import json
import math
import os
import subprocess
import sys
import time
from contextlib import ExitStack

import openai
import pytest

from pyuqfast import Scorer, score_completion
from pyuqfast.engine.models import loading
from pyuqfast.engine.requests import Bounds, Query, ScoreRequest
from pyuqfast.scorer import pipeline_of
from tests.engine.remote.real import FOLDER, RealServer, recorded, replayed
from tests.models import SMOL, long_but, plain_logprobs
from tests.servers import served

pytestmark = [pytest.mark.hub, pytest.mark.filterwarnings("ignore:.*seeds are not sent")]

CASES = {
    "number": (
        {},
        "Tom has 13 apples and buys 4 more. How many has he now?",
        ["17", "1", "$17.50"],
    ),
    "text": ({"answer_type": "text"}, "What is the capital of Japan?", ["Tokyo", "Kyoto", "東京"]),
    "labels": (
        {"labels": ["refund", "refund status", "repair"]},
        "Where is my refund?",
        ["refund"],
    ),
}


@pytest.fixture(scope="module", params=["vllm", "llama.cpp"])
def server(request):
    with ExitStack() as stack:
        if not FOLDER:
            yield request.param, stack.enter_context(replayed(request.param)).url
            return
        url = stack.enter_context(RealServer(request.param)).url
        if os.environ.get("PYUQFAST_RECORD"):
            url = stack.enter_context(recorded(request.param, url)).url
        yield request.param, url


@functools.cache
def local_model():
    return loading.load(SMOL, "cpu", "float32", None, keeps_16_bits=False)


def on_server(server, **options):
    name, url = server
    return Scorer.from_server(url, tokenizer=SMOL if name == "llama.cpp" else None, **options)


def assert_agrees(found, expected, name):
    assert (found.answer, found.vote_share) == (expected.answer, expected.vote_share)
    if found.mean_bounds:
        assert name == "llama.cpp"
        assert found.mean_bounds[0] - 1e-3 <= expected.mean <= found.mean_bounds[1] + 1e-3
    else:
        assert (found.mean, found.std) == pytest.approx((expected.mean, expected.std), abs=1e-3)


def test_queries_equal_plain_passes(server):
    (model, tokenizer), executor = local_model(), pipeline_of(on_server(server)).executor
    prefix, digits = (
        tokenizer.encode("Count: 1, 2,"),
        tokenizer.convert_tokens_to_ids([*"0123456789"]),
    )
    answers = [tokenizer.encode(text) for text in (" 3", " zebra crossing")]
    members = bytes(token in digits for token in range(len(tokenizer)))

    def job():
        return (
            yield ScoreRequest(prefix, [[]], [[*map(Query, answers), Query(answers[0], members)]])
        )

    ((*found,),) = next(executor.run([job()]))
    rows = [plain_logprobs(model, prefix + answer)[len(prefix) - 1 :] for answer in answers]
    expected = [row[range(len(a)), a].sum().item() for row, a in zip(rows, answers, strict=True)]
    expected.append(expected[0] + rows[0][-1, digits].logsumexp(0).item())
    for reply, value in zip(found, expected, strict=True):
        low, high = reply if isinstance(reply, Bounds) else (reply, reply)
        assert low - 2e-3 <= value <= high + 2e-3
        assert low == high or server[0] == "llama.cpp"


@pytest.mark.parametrize("kind", long_but(["number"], CASES))
def test_estimates_equal_the_local_ones(server, kind):
    options, question, answers = CASES[kind]
    remote, local = on_server(server, **options), Scorer(*local_model(), **options)
    paths = [f"Let me think. The answer is {answer}." for answer in [answers[0], *answers]]
    found, expected = (scorer.score(question, paths) for scorer in (remote, local))
    assert_agrees(found, expected, server[0])
    assert found.candidates == pytest.approx(expected.candidates, abs=2e-3)

    sampled = remote.ask(question, n_paths=3, max_new_tokens=40, seed=0)
    assert_agrees(sampled, local.score(question, [path.text for path in sampled.paths]), server[0])


@pytest.mark.long
def test_a_greedy_path_is_the_local_one_and_so_are_its_token_measures(server):
    options = {"n_paths": 1, "temperature": 0, "max_new_tokens": 40, "seed": 0}
    measures = ["sequence_logprob"] if server[0] == "vllm" else []
    question, remote, local = CASES["number"][1], on_server(server), Scorer(*local_model())
    found, expected = (s.ask(question, measures=measures, **options) for s in (remote, local))
    assert found.paths[0].text == expected.paths[0].text
    given = remote.score(question, [found.paths[0].text], measures=measures)
    assert found.measures == pytest.approx(expected.measures, abs=1e-2)
    assert given.measures == pytest.approx(expected.measures, abs=1e-2)
    assert math.isclose(found.mean, expected.mean, abs_tol=1e-3)


def test_top_k_and_a_thinking_budget_hold_there_too(server):
    messages = [{"role": "user", "content": CASES["number"][1]}]
    messages.append({"role": "assistant", "content": "<think>\nFirst, Tom"})
    how = {"n_paths": 1, "max_new_tokens": 12, "max_thinking_tokens": 4, "seed": 0}
    (found,) = on_server(server).ask(messages, temperature=2, top_k=1, **how).paths
    (expected,) = Scorer(*local_model()).ask(messages, temperature=0, **how).paths
    assert found.text == expected.text
    assert "</think>" in found.text[:40]


def test_a_schema_is_enforced_by_the_servers_own_structured_output(server):
    fields = {"name": {"type": "string", "maxLength": 12}, "age": {"type": "integer"}}
    schema = {"type": "object", "properties": fields, "required": [*fields]}
    chat = [{"role": "user", "content": "Give the name and age as JSON: Maria is 31 years old."}]
    found = on_server(server).ask(chat, schema=schema, n_paths=2, max_new_tokens=40, seed=0)
    texts = [path.text for path in found.paths]
    assert [json.loads(text).keys() for text in texts] == [fields.keys()] * 2
    expected = Scorer(*local_model()).score(chat, texts, schema=schema)
    for name, field in found.fields.items():
        low, high = field.mean_bounds or (field.mean, field.mean)
        assert low - 2e-3 <= expected.fields[name].mean <= high + 2e-3


def test_a_check_and_a_replys_sentences(server):
    remote, local = on_server(server), Scorer(*local_model())
    how = {"n_paths": 1, "temperature": 0, "max_new_tokens": 40, "seed": 0}
    assert_agrees(*(s.check(CASES["number"][1], "17", **how) for s in (remote, local)), server[0])
    if server[0] == "vllm":
        arguments = "When?", "It opens at nine. It never closes at all."
        found, expected = (
            [one.support for one in s.check_sentences(*arguments, context="Open 9 to 5.").sentences]
            for s in (remote, local)
        )
        assert found == pytest.approx(expected, abs=2e-3)


@pytest.mark.skipif(not FOLDER or "PYUQFAST_RECORD" in os.environ, reason="needs a live server")
def test_serve_check_gives_the_servers_own_reply(server):
    options = [
        "--server",
        server[1],
        "--tokenizer",
        SMOL,
        "--n-paths",
        "2",
        "--max-new-tokens",
        "32",
    ]
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    with served("-m", "pyuqfast", "serve", "--check", *options) as (_, http):
        ours, theirs = (
            openai.OpenAI(base_url=f"{x}/v1", api_key="x") for x in (http.base_url, server[1])
        )
        how = {
            "model": ours.models.list().data[0].id,
            "messages": chat,
            "temperature": 0,
            "max_tokens": 24,
        }
        *chunks, last = ours.chat.completions.create(stream=True, **how)
        expected = theirs.chat.completions.create(**how).choices[0].message.content
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected
    assert (len(chunks) > 3, last.estimate["answer"]) == (True, "paris")


def test_another_tokenizer_is_refused(server):
    with pytest.raises(ValueError, match="is not the server's"):
        Scorer.from_server(server[1], tokenizer="openai-community/gpt2")


@pytest.mark.skipif(not FOLDER, reason="needs a real server: make test-servers")
def test_a_run_survives_a_restart_of_the_server(tmp_path):
    records = [{"question": f"What is {i} plus 7?", "gold": i + 7} for i in range(40)]
    (source := tmp_path / "in.jsonl").write_text("".join(json.dumps(r) + "\n" for r in records))
    output, server = tmp_path / "out.jsonl", RealServer("vllm")
    command = [sys.executable, "-m", "pyuqfast", "run", source, "-o", output, "--n-paths", "4"]
    command += ["--server", server.url, "--server-concurrency", "16"]
    with server:
        run = subprocess.Popen(command)
        while not (output.exists() and output.stat().st_size):
            assert run.poll() is None
            time.sleep(0.1)
    assert len(output.read_text().splitlines()) < len(records)
    with server:
        if run.wait():  # the server took longer than the retries last
            subprocess.run(command, check=True)
    lines = [json.loads(line) for line in output.read_text().splitlines()]
    assert [line["id"] for line in lines] == list(range(len(records)))
    assert not any(line["error"] for line in lines)


@pytest.mark.skipif(not FOLDER, reason="needs a real server: make test-servers")
def test_a_draft_models_tokens_are_not_taken_as_certain():
    options = "-md", f"{FOLDER}/model.gguf", "--spec-type", "draft-simple"
    chat = [{"role": "user", "content": "Pick a number from 1 to 9. Begin with 'The answer is'."}]
    how = {"n_paths": 2, "temperature": 0, "max_new_tokens": 16, "seed": 0}
    with RealServer("llama.cpp", *options) as real:
        found = on_server(("llama.cpp", real.url)).ask(
            CASES["number"][1], **how | {"max_new_tokens": 40}
        )
        client = openai.OpenAI(base_url=f"{real.url}/v1", api_key="x")
        logged = client.chat.completions.create(
            model="x", messages=chat, temperature=0, max_tokens=16, logprobs=True, top_logprobs=5
        )
    assert not all(place.top_logprobs for place in logged.choices[0].logprobs.content)  # it drafted
    local = Scorer(*local_model())
    assert_agrees(
        found, local.score(CASES["number"][1], [p.text for p in found.paths]), "llama.cpp"
    )
    bounded = score_completion(logged, answer_type="number")
    exact = local.score(chat, [logged.choices[0].message.content], answer=bounded.answer)
    assert bounded.mean_bounds[0] - 1e-2 <= exact.mean <= bounded.mean_bounds[1] + 1e-2
