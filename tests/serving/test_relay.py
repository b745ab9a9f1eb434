"""`serve --check` in front of servers that fail, or that answer as few others do."""

import json
from contextlib import contextmanager

import pytest

from pyuqfast import OpenAISampler, Scorer
from tests.engine.remote.stand_in import Imitation, listening
from tests.kinds.fields.test_fields import TOOLS
from tests.models import tiny_writer
from tests.serving.test_replies import TOKENIZER, Chat, user

ROUTE = "/v1/chat/completions"
WHOLE = {"index": 0, "message": {"role": "assistant", "content": "Hi."}, "finish_reason": "stop"}
NAMED = {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "wait"}}}


@contextmanager
def upstream(reply, owner="vllm"):
    own = Imitation(owner, tiny_writer(TOKENIZER), TOKENIZER)
    with listening(lambda path, body: reply() if path == ROUTE else own(path, body)) as server:
        yield server


def post(server, **body):
    chat = Chat(Scorer.from_server(server.url, tokenizer=TOKENIZER), True)
    return chat.post(messages=user("Why?"), n_paths=1, **body)


def sent(server):
    return [body for body in server.seen if body["path"] == ROUTE]


def events(*choices):
    chunks = (json.dumps({"choices": [{"index": 0} | x]}, ensure_ascii=False) for x in choices)
    return (f"data: {chunk}\n\n".encode() for chunk in chunks)


def streamed(reply):
    *chunks, done = [event.removeprefix("data: ") for event in reply.text.split("\n\n")[:-1]]
    assert done == "[DONE]"
    return [choice for chunk in chunks for choice in json.loads(chunk)["choices"]]


def test_a_stream_keeps_every_character_and_its_last_logprobs():
    text, logprobs = "a\u2028b\x85c\x0cd", {"content": [{"token": "d", "logprob": -1.0}]}
    last = {"delta": {}, "logprobs": logprobs, "finish_reason": "stop"}
    with upstream(lambda: events({"delta": {"content": text}}, last)) as server:
        choices = streamed(post(server, stream=True))
    assert "".join(choice["delta"].get("content", "") for choice in choices) == text
    assert [choice["logprobs"] for choice in choices if choice.get("logprobs")] == [logprobs]


def test_a_server_that_dies_after_its_last_chunk_has_given_a_whole_reply():
    def reply():
        pieces = events({"delta": {"content": "Hi."}, "finish_reason": "stop"})
        return 200, pieces, {"Content-Length": "9999"}

    with upstream(reply) as server:
        first, last = streamed(post(server, stream=True))
    assert (first["delta"]["content"], last["finish_reason"]) == ("Hi.", "stop")


def test_an_impossible_token_has_openais_lowest_value():
    logprobs = {"content": [{"token": "Hi.", "logprob": float("-inf")}]}
    with upstream(lambda: {"choices": [WHOLE | {"logprobs": logprobs}]}) as server:
        (choice,) = post(server).json()["choices"]
    assert choice["logprobs"]["content"] == [{"token": "Hi.", "logprob": -9999}]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("status", [400, 429])
def test_a_refusal_is_passed_on_as_it_came(status, stream):
    error = {"message": "No.", "code": "own_code", "param": "own_param"}
    with upstream(
        lambda: (status, json.dumps({"error": error}).encode(), {"Retry-After": "30"})
    ) as server:
        reply = post(server, stream=stream)
    assert (reply.status_code, reply.headers["Retry-After"]) == (status, "30")
    assert [reply.json()["error"][name] for name in ("code", "param")] == ["own_code", "own_param"]


@pytest.mark.parametrize("owner", ["vllm", "llamacpp"])
def test_llama_cpp_gets_only_the_function_that_is_named(owner):
    with upstream(lambda: {"choices": [WHOLE]}, owner) as server:
        post(server, **NAMED)
        sampler = OpenAISampler(server.url, "tiny")
        Chat(Scorer(tiny_writer(TOKENIZER), TOKENIZER, sampler=sampler), False).post(
            messages=user("Why?"), n_paths=1, **NAMED
        )
    expected = NAMED if owner == "vllm" else {"tools": TOOLS[1:], "tool_choice": "required"}
    assert [{name: body[name] for name in NAMED} for body in sent(server)] == [expected] * 2


@pytest.mark.parametrize(
    ("owner", "kind", "status"),
    [("llamacpp", "number", 400), ("llamacpp", "integer", 200), ("vllm", "number", 200)],
)
def test_a_bound_that_llama_cpp_would_ignore_is_refused_by_name(owner, kind, status):
    schema = {"type": "object", "properties": {"p": {"type": kind, "maximum": 1}}}
    form = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}
    with upstream(lambda: {"choices": [WHOLE]}, owner) as server:
        reply = post(server, response_format=form)
    assert (reply.status_code, "`maximum`" in reply.text) == (status, status == 400)
