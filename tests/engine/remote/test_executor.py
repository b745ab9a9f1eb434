"""The whole method on a server: each dialect against plain forward passes, and its faults."""

import functools
import json
import math
import pickle
import subprocess
import sys
import time
from email.utils import formatdate
from pathlib import Path

import pytest

from pyuqfast import Ensemble, Scorer
from pyuqfast.engine.remote import connection
from pyuqfast.engine.requests import PathStart, SampleRequest
from pyuqfast.options import Sampling
from pyuqfast.scorer import pipeline_of
from tests.engine.remote.stand_in import Imitation, as_batch, listening
from tests.models import tiny, tiny_tokenizer

SERVERS = {
    "vllm": ("vllm", {}),
    "sglang": ("sglang", {}),
    "vllm with rows": ("vllm", {"rows": True}),
    "sglang with rows": ("sglang", {"rows": True}),
    "old vllm": ("vllm", {"names_tokens": False}),
    "llama.cpp": ("llamacpp", {"most_top": 64}),
}
PATHS = [" The answer is 3.", " So the answer is 3 1/2", " Answer: $3.00", " Answer: foot", " Hm"]
OPTIONS = {"template": "Q: {question}\nA:"}


@functools.cache
def model():
    return tiny(vocab_size=len(tiny_tokenizer()), max_position_embeddings=2048)


@pytest.fixture
def vllm():
    with listening(Imitation("vllm", model(), tiny_tokenizer())) as server:
        server.healthy = server.reply
        yield server


def scorer_of(server, **options):
    return Scorer.from_server(server.url, tokenizer=tiny_tokenizer(), **OPTIONS | options)


@pytest.mark.parametrize("name", SERVERS)
@pytest.mark.parametrize("options", [{}, {"labels": ["foot", "football", "3"]}], ids=str)
def test_it_is_exact_or_its_bounds_hold_the_exact_value(name, options):
    (owner, abilities), tokenizer = SERVERS[name], tiny_tokenizer()
    local = Scorer(model(), tokenizer, **OPTIONS | options)
    with listening(Imitation(owner, model(), tokenizer, **abilities)) as server:
        remote = scorer_of(server, **options)
        found, expected = remote.score("Why?", PATHS), local.score("Why?", PATHS)
        low, high = found.mean_bounds or (found.mean, found.mean)
        if name.startswith(("vllm", "sglang")):
            assert (found.answer, found.mean_bounds) == (expected.answer, None)
            logprobs = [[path.logprob for path in one.paths] for one in (found, expected)]
            assert logprobs[0] == pytest.approx(logprobs[1], abs=3e-3)
        expected = local.score("Why?", PATHS, answer=found.answer)
        assert low * 0.99 <= expected.mean <= high * 1.01
        assert (remote.backend, found.settings["source"]) == ("server", "server")

        how = {"n_paths": 2, "temperature": 0, "max_new_tokens": 5}
        texts = [[path.text for path in s.ask("Why?", **how).paths] for s in (remote, local)]
        assert texts[0] == texts[1] or (options and name in ("old vllm", "llama.cpp"))


@pytest.mark.parametrize("owner", ["vllm", "sglang"])
def test_where_a_server_takes_rows_a_longer_answer_costs_no_more_requests(owner):
    def prompts_sent(server, answer):
        scorer = scorer_of(server)
        server.seen.clear()
        scorer.score("Why?", PATHS[:1], answer=answer)
        sent = [body.get("prompt") or body.get("input_ids") or [0] for body in server.seen]
        return sum(len(as_batch(prompt)) for prompt in sent)

    counts = {}
    for rows in True, False:
        with listening(Imitation(owner, model(), tiny_tokenizer(), rows=rows)) as server:
            counts[rows] = prompts_sent(server, "7777777777") - prompts_sent(server, "7777")
    assert counts[True] <= 0 < counts[False]


def test_rows_that_a_cache_hit_drops_are_found_out_at_the_start_or_asked_for_again():
    imitation = Imitation("vllm", model(), tiny_tokenizer(), rows=True)
    expected = Scorer(model(), tiny_tokenizer(), **OPTIONS).score("Why?", PATHS)

    def dropping(path, body):
        is_cached = sum(x.get("token_ids") == body.get("token_ids") for x in server.seen) > 1
        is_dropped = "token_ids" in body and (is_cached or drops_all)
        return {"prompt_token_id_logprobs": None} if is_dropped else imitation(path, body)

    with listening(dropping) as server:
        drops_all = False
        assert pipeline_of(scorer_of(server)).executor.served.dialect.most_in_a_row == 0
        server.reply = imitation
        scorer, server.reply, drops_all = scorer_of(server), dropping, True
        with pytest.warns(UserWarning, match="each token now takes a request"):
            assert scorer.score("Why?", PATHS).mean == pytest.approx(expected.mean, rel=1e-2)


@pytest.mark.parametrize("owner", ["vllm", "sglang"])
def test_token_measures_are_at_temperature_one(owner):
    measures, local = (
        ["sequence_logprob", "perplexity"],
        Scorer(model(), tiny_tokenizer(), **OPTIONS),
    )
    with listening(Imitation(owner, model(), tiny_tokenizer())) as server:
        remote = scorer_of(server)
        found, expected = (s.score("Why?", PATHS, measures=measures) for s in (remote, local))
        assert found.measures == pytest.approx(expected.measures, rel=1e-3)
        assert pipeline_of(remote).executor.served.dialect.ignores_temperature == (owner == "vllm")
        server.seen.clear()
        with pytest.raises(ValueError, match="token_entropy cannot be measured"):
            remote.ask_many(["Why?"], measures=["token_entropy"])
        assert not server.seen


def test_a_path_that_may_not_stop_is_drawn_again_and_one_that_stops_early_goes_on(vllm):
    executor, sampling = (
        pipeline_of(scorer_of(vllm)).executor,
        Sampling(n_paths=1, max_new_tokens=4, temperature=0, seed=0),
    )

    def draw(start, stop):
        def job():
            return (yield SampleRequest([1, 9], [start], 4, sampling, frozenset(stop), bytes(403)))

        return next(executor.run([job()]))[0]

    free = draw(PathStart("a"), [])
    assert draw(PathStart("a"), free[:1]) == free[:1]
    assert draw(PathStart("a", may_stop=False), free[:1])[0] != free[0]
    vllm.reply = lambda path, body: vllm.healthy(path, body | {"max_tokens": 1})
    assert draw(PathStart("a"), []) == free


def test_seeds_repeat_and_the_scorer_pickles_and_joins_an_ensemble(vllm):
    scorer, how = scorer_of(vllm), {"n_paths": 2, "max_new_tokens": 3, "temperature": 1, "seed": 1}
    first, again = (s.ask("Why?", **how) for s in (scorer, pickle.loads(pickle.dumps(scorer))))
    assert first == again
    assert first.paths[0].text != first.paths[1].text
    both = Ensemble([scorer, Scorer(model(), tiny_tokenizer(), **OPTIONS)]).ask(
        "Why?", max_new_tokens=3
    )
    assert both.paths[0].text == both.paths[1].text


def test_what_cannot_work_is_refused_with_the_cause(vllm):
    with pytest.raises(ValueError, match="is not the server's"):
        Scorer.from_server(vllm.url, tokenizer=tiny_tokenizer("pieces"))
    with pytest.raises(ValueError, match="serves 'tiny': it has no 'big'"):
        Scorer.from_server(vllm.url, "big")
    vllm.reply = lambda path, body: vllm.healthy(path, body) if "models" in path else 400
    with pytest.raises(ValueError, match="--no-model"):
        scorer_of(vllm)


def test_a_spoiled_top_list_bounds_nothing(vllm):
    def spoiled(path, body):
        reply = vllm.healthy(path, body)
        for choice in reply["choices"] if body.get("logprobs", 0) > 1 else ():
            places = choice["logprobs"]["top_logprobs"]
            places[:] = [dict([next(iter(x.items())), ("token_id:0", -9999.0)]) for x in places]
        return reply

    scorer = scorer_of(vllm, answer_type="text")
    expected, vllm.reply = scorer.score("Why?", PATHS[3:]), spoiled
    found = scorer.score("Why?", PATHS[3:])
    assert found.mean == pytest.approx(expected.mean, abs=1e-3)
    assert found.nll < math.inf


@pytest.mark.parametrize(
    "fault",
    [503, 429, 500, b'{"choices": [{"ind', {"choices": []}, {"error": {"message": "x"}}],
    ids=str,
)
def test_a_passing_fault_is_retried(vllm, fault):
    scorer, faults = scorer_of(vllm), [fault] * 2
    expected = scorer.score("Why?", PATHS[:1])
    vllm.reply = lambda *request: faults.pop() if faults else vllm.healthy(*request)
    assert (scorer.score("Why?", PATHS[:1]), faults) == (expected, [])


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [({"retry-after": "7"}, 7), ({"retry-after-ms": "250"}, 0.25), ({"retry-after": "soon"}, 1)],
)
def test_retry_after(headers, seconds):
    assert connection._retry_after(headers, 1) == seconds
    date = {"retry-after": formatdate(time.time() + 100, usegmt=True)}
    assert 50 < connection._retry_after(date, 1) <= 100


@pytest.mark.parametrize("status", [400, 413, 500])
def test_a_run_blames_one_record_or_the_server_and_never_shows_the_key(
    vllm, cli, folder, monkeypatch, status
):
    monkeypatch.setenv("PYUQFAST_SERVER_API_KEY", "sesame")
    Path("in.txt").write_text("One?\n" + "Two~?\n" + "Three?\n")
    command = ["run", "in.txt", "-o", "out", "--server", vllm.url, "--tokenizer", folder]
    command += ["--n-paths", "1", "--max-new-tokens", "2", "--template", "none"]
    (mark,) = tiny_tokenizer().encode("~", add_special_tokens=False)

    def failing(path, body, for_all):
        is_work = body.get("stop_token_ids") or body.get("prompt") == [0]
        is_marked = isinstance(body.get("prompt"), list) and mark in body["prompt"][:6]
        return status if (is_work if for_all else is_marked) else vllm.healthy(path, body)

    vllm.reply = functools.partial(failing, for_all=True)
    code, _, stopped = cli(*command)
    assert (code, "in.txt, line 1" in stopped, Path("out").read_text()) == (2, True, "")
    vllm.reply = functools.partial(failing, for_all=False)
    assert cli(*command)[0] == 1
    lines = [json.loads(line) for line in Path("out").read_text().splitlines()]
    assert [line["status"] == "error" for line in lines] == [False, True, False]
    assert {seen["key"] for seen in vllm.seen} == {"Bearer sesame"}
    assert "sesame" not in stopped + Path("out").read_text() + Path("out.run.json").read_text()
    assert "--dtype has no effect with --server" in cli(*command, "--dtype", "float32")[2]


def test_a_password_in_the_url_appears_nowhere(vllm):
    vllm.reply = lambda *_: 403  # whose text quotes the request's header
    with pytest.raises(ConnectionError) as failure:
        Scorer.from_server(vllm.url.replace("//", "//bob:secret@"))
    assert vllm.seen[0]["key"] == "Basic Ym9iOnNlY3JldA=="
    assert not any(text in str(failure.value) for text in ("secret", "Ym9iOnNlY3JldA"))


def test_sglang_is_told_its_adapter_and_no_server_its_own_penalties():
    imitation = Imitation("sglang", model(), tiny_tokenizer())
    cards = [{"id": "tiny"}, {"id": "lora", "parent": "tiny"}]
    models = {"data": [card | {"owned_by": "sglang"} for card in cards]}
    with listening(lambda p, body: models if "models" in p else imitation(p, body)) as server:
        scorer_of(server, model="lora").ask("Why?", n_paths=1, max_new_tokens=2)
    sent = [body for body in server.seen if body["path"] == "/generate"]
    assert {body["lora_path"] for body in sent} == {"lora"}
    assert {body["sampling_params"]["presence_penalty"] for body in sent} == {0}


def test_a_servers_client_imports_no_torch(vllm, folder):
    code = f"""import sys, pyuqfast
scorer = pyuqfast.Scorer.from_server({vllm.url!r}, tokenizer={folder!r})
print(scorer.score("Why?", ["Answer: 3"]).answer, "torch" in sys.modules)"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "3 False\n"


def test_a_refusal_is_reported_in_the_servers_own_words(vllm):
    def refusing(path, body, reply=vllm.reply):
        return (400, {"error": "Field 'seed' is odd"}, {}) if "seed" in body else reply(path, body)

    vllm.reply = refusing
    with pytest.raises(ValueError, match=r"^The server at .* answered 400: .*'seed' is odd"):
        scorer_of(vllm)
