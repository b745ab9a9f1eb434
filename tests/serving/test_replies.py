"""What a chat returns is what the model wrote. Scripted models stand behind the real routes."""

import json

import pytest
from fastapi.testclient import TestClient

from pyuqfast import Scorer
from pyuqfast.serving.app import create_app
from pyuqfast.serving.service import Config
from tests.engine.remote.stand_in import Imitation, listening
from tests.kinds.fields.test_fields import TOOLS, Item, Order
from tests.models import CHAT, plain_logprobs, recite, tiny_tokenizer, tiny_writer
from tests.prompts.test_thinking import Thinker

TOKENIZER = tiny_tokenizer(chat=CHAT)
CALL = {"id": "a", "type": "function", "function": {"name": "wait", "arguments": '{"s": 1}'}}
NATIVE = CHAT.replace(
    "{{ m.content }}",
    "{{ m.content }}{% for c in m.tool_calls or [] %}"
    "<tool_call>\n{{ c.function | tojson }}</tool_call>{% endfor %}",
).replace("{{ bos_token }}", "{% if tools %}{{ tools | tojson }}{% endif %}")


def user(text):
    return [{"role": "user", "content": text}]


def tokens_of(messages):
    return TOKENIZER.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


@pytest.fixture(params=[False, True], ids=["voted", "checked"])
def checks(request):
    return request.param


class Chat:
    """Asks for a reply whole and as a stream, which must agree."""

    def __init__(self, scorer, checks):
        config = Config({"n_paths": 3, "max_new_tokens": 120, "seed": 0}, 9, 1 << 20, None, checks)
        self.http = TestClient(create_app(scorer._pipeline, config))

    def post(self, **body):
        return self.http.post("/v1/chat/completions", json=body)

    def __call__(self, messages, **options):
        reply = self.post(messages=messages, **options)
        assert reply.status_code == 200, reply.text
        whole, events = reply.json(), self.post(messages=messages, stream=True, **options).text
        *self.chunks, done = [event.removeprefix("data: ") for event in events.split("\n\n")[:-1]]
        self.chunks = [*map(json.loads, self.chunks)]
        for choice in whole["choices"]:
            own = [c for x in self.chunks for c in x["choices"] if c["index"] == choice["index"]]
            for name in "content", "reasoning_content":
                text = "".join(piece["delta"].get(name) or "" for piece in own)
                assert text == (choice["message"].get(name) or "")
            calls = [
                call["function"] for piece in own for call in piece["delta"].get("tool_calls", ())
            ]
            assert calls == [call["function"] for call in choice["message"].get("tool_calls", ())]
            assert [c["finish_reason"] for c in own if c["finish_reason"]] == [
                choice["finish_reason"]
            ]
        assert (done, self.chunks[-1]["estimate"]["answer"]) == (
            "[DONE]",
            whole["estimate"]["answer"],
        )
        return whole["choices"][0]["message"], whole["choices"][0]["finish_reason"], whole


def scripted(messages, text, checks, **options):
    scorer = Scorer(model := tiny_writer(TOKENIZER), TOKENIZER, **options)
    recite(model, tokens_of(messages) + TOKENIZER.encode(f"{text}</s>")[1:])
    return Chat(scorer, checks)


@pytest.mark.parametrize(
    ("question", "text", "answer"),
    [
        ("Hi, thanks for your help today!", "You are welcome! 東京", None),
        (
            'Reply only with JSON like {"answer": "..."}',
            '{"answer": "Paris", "reason": "So."}',
            "paris",
        ),
        ("Reply only with JSON with keys vendor, total.", '{"vendor": "A", "total": 5}', None),
        (
            "Start with 'The answer is', then explain.",
            "The answer is 18. It is 6 * 3.\nQ: So?",
            "18",
        ),
    ],
)
def test_the_content_is_one_whole_path(checks, question, text, answer, monkeypatch):
    monkeypatch.setattr(
        "pyuqfast.kinds.answer.model_reading._NAMES_A_FORMAT", -1e9
    )  # the weights are random
    template = "auto" if question.startswith("Hi") else "instruction"
    message, reason, whole = scripted(user(question), text, checks, template=template)(
        user(question)
    )
    assert (message["content"], reason, whole["estimate"]["answer"]) == (text, "stop", answer)
    assert whole["usage"]["prompt_tokens"] == len(tokens_of(user(question)))


def test_a_reply_never_goes_over_its_limit_or_past_a_stop(checks):
    chat = scripted(
        user("A poem."), text := "Waves roll in. The answer is hidden. 東京 sleeps.", checks
    )
    message, reason, _ = chat(user("A poem."), max_tokens=10)
    assert (message["content"], reason) == (
        TOKENIZER.decode(TOKENIZER.encode(text)[1:11]),
        "length",
    )
    for stop, expected in ("l in", "Waves rol"), (["x", "京 s"], text[: text.index("京")]):
        message, reason, _ = chat(
            user("A poem."), stop=stop, top_k=-1, min_p=0, repetition_penalty=1
        )
        assert (message["content"], reason) == (expected, "stop")


def test_a_check_streams_token_by_token_and_changes_no_reply():
    chat = scripted(
        user("Why?"), text := "So the answer is 18. Indeed.", True, template="instruction"
    )
    assert chat(user("Why?"))[0]["content"] == text
    assert len(chat.chunks) >= len(TOKENIZER.encode(text)) - 1
    assert ["estimate" in chunk for chunk in chat.chunks[-2:]] == [False, True]
    assert chat.chunks[-1]["estimate"]["settings"]["mode"] == "check"
    sentences = chat(user("Why?"), context="It is 18.")[2]["estimate"]["sentences"]
    assert [one["text"] for one in sentences] == ["So the answer is 18.", "Indeed."]


@pytest.mark.parametrize("opens", [False, True])
@pytest.mark.parametrize("family", ["qwen", "spelled out", "gpt-oss"])
def test_a_thought_is_apart_from_the_content(checks, family, opens):
    thinker = Thinker(family, opens)
    thinker.will_write(f"{thinker.opening}Hm, 7?{thinker.family.to_reply}Answer: 18", "</s>")
    message = Chat(thinker.scorer, checks)(user("Why?"), reasoning_effort="low")[0]
    assert (message["reasoning_content"], message["content"]) == ("Hm, 7?", "Answer: 18")


@pytest.mark.parametrize("on_a_server", [False, True])
def test_n_choices_have_the_models_own_logprobs(checks, on_a_server):
    model = tiny_writer(TOKENIZER)
    with listening(Imitation("vllm", model, TOKENIZER)) as server:
        is_remote = on_a_server and not checks
        scorer = (
            Scorer.from_server(server.url, tokenizer=TOKENIZER)
            if is_remote
            else Scorer(model, TOKENIZER)
        )
        options = {
            "n": 4,
            "max_tokens": 5,
            "logprobs": True,
            "top_logprobs": 3,
            "presence_penalty": 1,
        }
        choices = Chat(scorer, checks)(user("Why?"), temperature=1, **options)[2]["choices"]
    assert len({choice["message"]["content"] for choice in choices}) == 4
    by_bytes = {
        bytes(scorer._pipeline.method.members[0].vocabulary.for_grammars().decode_bytes([t])): t
        for t in range(len(TOKENIZER))
    }
    for choice in choices:
        places = choice["logprobs"]["content"]
        tokens = [by_bytes[bytes(place["bytes"])] for place in places]
        rows = plain_logprobs(model, tokens_of(user("Why?")) + tokens)[-len(tokens) - 1 :]
        for place, token, row in zip(places, tokens, rows, strict=False):
            found = [place["logprob"], *(one["logprob"] for one in place["top_logprobs"])]
            assert found == pytest.approx(
                [row[token].item(), *row.topk(3).values.tolist()], abs=1e-4
            )


@pytest.mark.parametrize("template", [CHAT, NATIVE], ids=["plain", "native"])
def test_a_response_format_and_a_tool_choice_are_honoured(checks, template):
    chat = Chat(Scorer(tiny_writer(TOKENIZER), tiny_tokenizer(chat=template)), checks)
    own = {"type": "json_schema", "json_schema": {"name": "x", "schema": Item.model_json_schema()}}
    message, reason, whole = chat(user("Why?"), response_format=own)
    assert (json.loads(message["content"]), reason) == (whole["estimate"]["parsed"], "stop")
    assert Item.model_validate_json(message["content"])

    history = [*user("Why?"), {"role": "assistant", "content": None, "tool_calls": [CALL]}]
    history.append({"role": "tool", "tool_call_id": "a", "content": "done"})
    choice = {"type": "function", "function": {"name": "order"}}
    message, reason, whole = chat(history, tools=TOOLS, tool_choice=choice, max_tokens=200)
    (call,) = message["tool_calls"]
    assert (message["content"], reason, call["function"]["name"]) == (None, "tool_calls", "order")
    assert Order.model_validate_json(call["function"]["arguments"])
    assert whole["estimate"]["parsed"]["arguments"] == json.loads(call["function"]["arguments"])


@pytest.mark.parametrize(
    ("text", "content", "count"),
    [
        ("Answer: 18", "Answer: 18", 0),
        ('Sure.\n<tool_call>\n{"name": "wait", "arguments": {}}</tool_call>', "Sure.", 1),
        ('<tool_call>\n{"name": "wait", "arguments": {}}</tool_call>' * 2, None, 2),
        ('{"name": "unknown", "arguments": {}}', '{"name": "unknown", "arguments": {}}', 0),
    ],
)
def test_with_tool_choice_auto_the_model_may_call_or_reply(checks, text, content, count):
    tokenizer, tools = tiny_tokenizer(chat=NATIVE), TOOLS[1:]
    prompt = tokenizer.apply_chat_template(user("Why?"), tools, add_generation_prompt=True)
    scorer = Scorer(model := tiny_writer(tokenizer), tokenizer)
    recite(model, prompt["input_ids"] + tokenizer.encode(f"{text}</s>")[1:])
    message, _, whole = Chat(scorer, checks)(user("Why?"), tools=tools)
    assert (message["content"], len(message.get("tool_calls", ()))) == (content, count)
    assert len(whole["estimate"]["fields"]) == 2 * count + (count > 1)  # and their number


@pytest.mark.parametrize(
    "text", ['<tool_call>\n{"name": "wait", "arguments": {}}</tool_call>', "No call, and no JSON."]
)
def test_with_tools_and_a_format_a_reply_is_a_call_or_has_that_format(checks, text):
    tokenizer, tools = tiny_tokenizer(chat=NATIVE), TOOLS[1:]
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    shown = (
        f"Unless you call a tool: Reply only with JSON that fits this schema: {json.dumps(schema)}"
    )
    messages = [{"role": "system", "content": shown}, *user("Why?")]
    prompt = tokenizer.apply_chat_template(messages, tools, add_generation_prompt=True)
    scorer = Scorer(model := tiny_writer(tokenizer), tokenizer)
    recite(model, prompt["input_ids"] + tokenizer.encode(f"{text}</s>")[1:])
    form = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}
    message, reason, whole = Chat(scorer, checks)(user("Why?"), tools=tools, response_format=form)
    if "wait" in text:
        assert (reason, whole["estimate"]["fields"]["name"]["value"]) == ("tool_calls", "wait")
    else:
        assert json.loads(message["content"]) == {"ok": whole["estimate"]["fields"]["ok"]["value"]}


def test_a_schemas_descriptions_are_shown_to_the_model(checks):
    chat = Chat(Scorer(tiny_writer(TOKENIZER), TOKENIZER), checks)

    def prompt_tokens(**more):
        schema = {"type": "object", "properties": {"ok": {"type": "boolean", **more}}}
        form = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}
        return chat(user("Why?"), response_format=form)[2]["usage"]["prompt_tokens"]

    assert prompt_tokens() == len(tokens_of(user("Why?")))
    assert prompt_tokens(description="a " * 30) > prompt_tokens(description="a") > prompt_tokens()


def test_under_check_only_the_checks_paths_have_the_servers_limit():
    text = "So " * 150 + "the answer is 18."
    message, reason, whole = scripted(user("Why?"), text, True)(user("Why?"))
    assert (message["content"], reason) == (text, "stop")
    assert {path["finish_reason"] for path in whole["estimate"]["paths"]} == {"length"}


def test_under_check_a_request_goes_upstream_as_it_came():
    own = Imitation("vllm", tiny_writer(TOKENIZER), TOKENIZER)
    deltas = [{"role": "assistant", "content": ""}, {"content": "Answer:"}, {"content": " 18"}]

    def reply(path, body):
        if path != "/v1/chat/completions":
            return own(path, body)
        if body.get("best_of"):
            return 400
        if not body.get("stream"):
            message = {"role": "assistant", "content": "Answer: 18", "own": 1}
            return {
                "id": "x",
                "choices": [{"index": 0, "message": message, "finish_reason": "stop"}],
            }
        choices = [
            {"index": 0, "delta": x, "finish_reason": "stop" if x is deltas[-1] else None}
            for x in deltas
        ]
        events = [*(json.dumps({"id": "x", "choices": [choice]}) for choice in choices), "[DONE]"]
        return (f"data: {event}\n\n".encode() for event in events)

    with listening(reply) as server:
        chat = Chat(Scorer.from_server(server.url, tokenizer=TOKENIZER, api_key="secret"), True)
        options = {"tools": TOOLS[1:], "logit_bias": {"5": 1}, "Own-Option": None, "max_tokens": 7}
        message, _, whole = chat(user("Why?"), n_paths=2, **options)
        sent = next(body for body in server.seen if body["path"] == "/v1/chat/completions")
        refused = chat.post(messages=user("Why?"), best_of=2, stream=True)
        sound = chat.post(messages=user([{"type": "input_audio", "input_audio": {}}])).json()
    assert sent == options | {
        "messages": user("Why?"),
        "model": "tiny",
        "path": sent["path"],
        "key": "Bearer secret",
    }
    assert (message["own"], whole["estimate"]["answer"], len(whole["estimate"]["paths"])) == (
        1,
        "18",
        2,
    )
    assert (refused.status_code, "secret" in refused.text) == (400, False)
    assert (sound["choices"][0]["message"], sound["estimate"]["status"]) == (message, "error")


def test_the_route_for_checks(checks):
    scorer = Scorer(tiny_writer(TOKENIZER), TOKENIZER)
    post, record = (
        Chat(scorer, checks).http.post,
        {"question": "Why?", "reply": "It is eighteen now."},
    )
    line = post("/v1/check", json=record | {"reply": 18, "gold": 18, "max_new_tokens": 4}).json()
    expected = scorer.check("Why?", 18, n_paths=3, max_new_tokens=4, seed=0)
    assert (line["correct"], line["nll"]) == (True, pytest.approx(expected.nll, abs=1e-3))
    line = post("/v1/check", json=record | {"sentences": True, "context": "18"}).json()
    expected = scorer.check_sentences(*record.values(), context="18")
    assert line["sentences"][0]["support"] == pytest.approx(expected.sentences[0].support, abs=1e-4)
    assert post("/v1/check", json=record | {"sentences": True}).json()["field"] == "context"
    assert post("/v1/ask", json=record).json()["field"] == "reply"
    assert (
        "name"
        in post("/v1/ask", json={"question": "?", "schema": Item.model_json_schema()}).json()[
            "fields"
        ]
    )
