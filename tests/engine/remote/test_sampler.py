import json
import pickle
import time
from pathlib import Path

import pytest

from pyuqfast import OpenAISampler, Scorer
from tests.engine.remote.stand_in import listening
from tests.models import CHAT, SMOL, tiny_tokenizer, tiny_writer
from tests.servers import served


@pytest.fixture
def stub():
    """`choices(body)` is the test's: a list of them, or any other reply of `listening`."""

    def reply(path, body):
        if path == "/v1/models":
            return {"data": [{"id": "big", "owned_by": server.owner}]}
        found = server.choices(body)
        return {"choices": found} if isinstance(found, list) else found

    with listening(reply) as server:
        server.owner = "anyone"
        yield server


def choice(text, reason="stop"):
    return {"text": text, "finish_reason": reason}


def scorer_of(stub, chat=None, **options):
    sampler, tokenizer = OpenAISampler(stub.url, "big", **options), tiny_tokenizer(chat=chat)
    return Scorer(tiny_writer(tokenizer), tokenizer, sampler=sampler, answer_type="number")


def test_fetched_paths_are_cut_and_scored_here(stub, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "for another service")
    texts = [choice(" The answer is 4. No, the answer is 5."), choice(" The answer is 1", "length")]
    stub.choices = lambda _: [*texts, choice(" It takes some steps")]
    scorer = scorer_of(stub)
    estimate = scorer.ask("Why?", n_paths=3, temperature=0.5, max_new_tokens=9)
    assert [path.answer for path in estimate.paths] == ["5", None, None]
    alone = scorer.score("Why?", [texts[0]["text"]])
    assert estimate.paths[0].logprob == pytest.approx(-alone.nll, abs=1e-4)
    expected = {"model": "big", "n": 3, "temperature": 0.5, "max_tokens": 9, "key": "Bearer none"}
    assert len(stub.seen) == 1
    assert (expected | {"path": "/v1/completions"}).items() <= stub.seen[0].items()
    assert pickle.loads(pickle.dumps(scorer)).ask("Why?", n_paths=3).answer == "5"


def test_top_k_and_the_options_of_the_chat_template_are_sent(stub):
    stub.choices = lambda _: [{"message": {"content": " 54."}, "finish_reason": "stop"}]
    tokenizer, own = (
        tiny_tokenizer(chat=CHAT + "{{ tone }}"),
        {"chat_template_kwargs": {"tone": ""}},
    )
    scorer = Scorer(
        tiny_writer(tokenizer), tokenizer, sampler=OpenAISampler(stub.url, "big"), **own
    )
    begun = [{"role": "user", "content": "6 x 9?"}, {"role": "assistant", "content": "It is"}]
    assert scorer.ask(begun, n_paths=1, top_k=20).answer == "54"
    assert (own | {"top_k": 20, "continue_final_message": True}).items() <= stub.seen[0].items()


def test_a_chat_goes_as_messages_and_keeps_its_thinking(stub):
    message = {"reasoning_content": "The answer is 1.", "content": "Answer: 2"}
    stub.choices = lambda _: [{"message": message, "finish_reason": "stop"}]
    (path,) = scorer_of(stub, CHAT).ask("Why?", n_paths=1).paths
    assert (path.answer, path.text.startswith("<think>")) == ("2", True)
    assert stub.seen[0]["messages"][-1] == {"role": "user", "content": "Why?"}


@pytest.mark.parametrize("refuses", [False, True])
def test_a_server_that_ignores_or_refuses_n_gives_distinct_repeatable_paths(stub, refuses):
    stub.choices = lambda b: 400 if refuses and "n" in b else [choice(f" Answer: {b['seed']}")]
    scorer = scorer_of(stub)
    first, again = ([p.answer for p in scorer.ask("Why?", n_paths=5, seed=0).paths] for _ in "12")
    assert (len(set(first)), again) == (5, first)


def test_n_is_tried_again_after_a_short_reply_or_a_refusal(stub):
    def choices(body):
        if body.get("n", 1) > 1 and not body["temperature"]:
            return 400
        count = body.get("n", 1) - (len(stub.seen) == 1)
        return [choice(f" Answer: {i}") for i in range(count)]

    stub.choices, scorer = choices, scorer_of(stub)
    assert [len(scorer.ask("Why?", n_paths=4, temperature=t).paths) for t in (1, 0, 1)] == [4] * 3
    assert [body.get("n", 1) for body in stub.seen] == [4, 1, 4, 1, 1, 1, 1, 4]


@pytest.mark.parametrize(
    "fault",
    [
        503,
        429,
        b'{"choices": [{"te',
        [],
        {"error": {"message": "x"}},
        [choice(" Answer: 1.", "abort")],
    ],
    ids=str,
)
def test_a_passing_fault_is_retried(stub, fault):
    replies = iter([fault, fault, [choice(" Answer: 4")]])
    stub.choices = lambda _: next(replies)
    assert scorer_of(stub).ask("Why?", n_paths=1).answer == "4"


def test_a_reply_that_trickles_times_out(stub):
    stub.choices = lambda _: (time.sleep(0.02) or b" " for _ in range(3000))
    with pytest.raises(ConnectionError, match="timed out"):
        scorer_of(stub, timeout=0.2, max_retries=0).ask("Why?", n_paths=1)


def test_openai_gets_its_own_names_and_other_servers_no_default_top_k(stub):
    def choices(body):
        for name, advice in (
            ("max_tokens", "Use 'max_completion_tokens'."),
            ("top_k", "No 'top_k'."),
        ):
            if name in body:
                return 400, {"error": {"message": advice}}, {}
        parts = [{"type": "text", "text": text} for text in ("Answer", ": 4")]
        return [{"message": {"content": parts}, "finish_reason": "stop"}]

    stub.choices, scorer = choices, scorer_of(stub, CHAT)
    assert [scorer.ask("Why?", n_paths=1).answer for _ in "12"] == ["4", "4"]
    assert (len(stub.seen), stub.seen[0]["top_k"], stub.seen[-1]["max_completion_tokens"]) == (
        4,
        -1,
        1024,
    )


@pytest.mark.filterwarnings("ignore:.*refuses `seed`")
@pytest.mark.parametrize("name", ["seed", "top_p"])
@pytest.mark.parametrize("says_which", [False, True])
def test_a_neutral_value_that_is_refused_is_left_out(stub, name, says_which):
    refusal = 400, {"error": {"message": name if says_which else "No."}}, {}
    stub.choices = lambda body: refusal if name in body else [choice(" Answer: 4")]
    assert scorer_of(stub).ask("Why?", n_paths=1).answer == "4"
    assert (stub.seen[0]["presence_penalty"], stub.seen[0]["frequency_penalty"]) == (0, 0)


def test_ollama_is_asked_on_its_own_route_where_top_k_holds(stub):
    def reply(path, body):
        if path == "/api/generate":
            return {"model": "big", "response": " Answer: 5", "done": True, "done_reason": "stop"}
        return {"choices": [choice(" Answer: 4")], "system_fingerprint": "fp_ollama"}

    stub.reply = reply
    assert scorer_of(stub).ask("Why?", n_paths=1).answer == "5"
    assert (stub.seen[-1]["raw"], stub.seen[-1]["options"]["top_k"]) == (True, 0)
    assert (stub.seen[-1]["truncate"], stub.seen[-1]["shift"]) == (False, False)


def test_sglang_gets_a_seed_for_each_path(stub):
    stub.owner = "sglang"
    stub.choices = lambda body: [choice(f" Answer: {body['seed']}")] * body.get("n", 1)
    assert len({path.answer for path in scorer_of(stub).ask("Why?", n_paths=5).paths}) == 5


def test_a_unanimous_reply_of_an_sglang_that_seeds_each_choice_stays_one_request(stub):
    def choices(body):
        is_wild = body["temperature"] == 2
        return [choice(f" Answer: {i if is_wild else 4}") for i in range(body.get("n", 1))]

    stub.owner, stub.choices = "sglang", choices
    scorer = scorer_of(stub)
    scorer.ask("Why?", n_paths=5)
    stub.seen.clear()
    assert len(scorer.ask("How?", n_paths=5).paths) == 5
    assert [body["n"] for body in stub.seen] == [5]


@pytest.mark.parametrize("status", [400, 413, 500])
def test_a_run_stops_for_a_failing_server_and_not_for_one_prompt(stub, cli, folder, status):
    Path("in.txt").write_text("One?\nTwo?\nThree?\n")
    command = ["run", "in.txt", "-o", "out", "--model", folder, "--n-paths", "1"]
    stub.choices = lambda _: status
    assert (cli(*command, "--sampler-url", stub.url)[0], Path("out").read_text()) == (2, "")
    stub.choices = lambda body: status if "Two?" in body["prompt"] else [choice(" Answer: 4")]
    assert cli(*command, "--sampler-url", stub.url)[0] == 1
    lines = [json.loads(line) for line in Path("out").read_text().splitlines()]
    assert [line["answer"] for line in lines] == ["4", None, "4"]


@pytest.mark.hub
@pytest.mark.long
def test_a_real_server(cli):
    command = ["-m", "transformers.cli.transformers", "serve", SMOL, "--dtype", "float32"]
    question = "Tom has 3 apples and buys 4 more. How many apples does he have?"
    options = ["--model", SMOL, "--dtype", "float32", "--answer-type", "number", "--json"]
    options += ["--n-paths", "2", "--max-new-tokens", "40", "--temperature", "0"]
    with served(*command, "--host", "127.0.0.1") as (_, client):
        status, out, err = cli("ask", question, *options, "--sampler-url", f"{client.base_url}/v1")
    assert status == 0, err
    remote, local = json.loads(out), json.loads(cli("ask", question, *options)[1])
    assert [path["text"] for path in remote["paths"]] == [path["text"] for path in local["paths"]]
    assert remote["nll"] == pytest.approx(local["nll"], abs=1e-3)
