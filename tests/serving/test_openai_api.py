"""The official client against `pyuqfast serve`, over a local model and as a proxy."""

from contextlib import ExitStack

import numpy as np
import openai
import pytest

from pyuqfast import Policy, Scorer
from tests.calibration.test_policy import draw
from tests.engine.remote.stand_in import Imitation, listening
from tests.models import CHAT, brief_writer, tiny_tokenizer
from tests.servers import metric, served

MESSAGES = [{"role": "user", "content": "Why?"}]
HOW = {"n_paths": 3, "max_new_tokens": 5, "seed": 0}


@pytest.fixture(scope="module")
def chat_folder(tmp_path_factory):
    path, tokenizer = tmp_path_factory.mktemp("chat"), tiny_tokenizer(chat=CHAT)
    brief_writer(tokenizer).save_pretrained(path)
    tokenizer.save_pretrained(path)
    return str(path)


def client_of(http, key="sesame"):
    return openai.OpenAI(base_url=f"{http.base_url}/v1", api_key=key, max_retries=0)


@pytest.fixture(scope="module", params=["local", "proxy"])
def running(request, chat_folder):
    with ExitStack() as stack:
        options = ["--model", chat_folder, "--dtype", "float32"]
        scorer = Scorer.from_pretrained(chat_folder, dtype="float32")
        if request.param == "proxy":
            tokenizer = tiny_tokenizer(chat=CHAT)
            url = stack.enter_context(
                listening(Imitation("vllm", brief_writer(tokenizer), tokenizer))
            ).url
            options = ["--server", url, "--tokenizer", chat_folder]
            scorer = Scorer.from_server(url, tokenizer=chat_folder)
        command = ["-m", "pyuqfast", "serve", *options, "--n-paths", "3"]
        _, http = stack.enter_context(served(*command, PYUQFAST_API_KEY="sesame"))
        (model,) = client_of(http).models.list()
        yield http, model.id, scorer.ask(MESSAGES, **HOW)


def test_the_reply_is_a_path_that_gave_the_answer(running):
    http, name, expected = running
    create = client_of(http).chat.completions.create
    options = {"model": name, "messages": MESSAGES, "seed": 0, "max_completion_tokens": 5}
    reply = create(**options, n=1, user="anyone", presence_penalty=0)
    agreeing = [path.text for path in expected.paths if path.answer == expected.answer]
    assert any(text.startswith(reply.choices[0].message.content.rstrip()) for text in agreeing)
    assert "The answer is" not in reply.choices[0].message.content
    assert reply.estimate["nll"] == pytest.approx(expected.nll, abs=1e-3)
    prompt = tiny_tokenizer(chat=CHAT).apply_chat_template(MESSAGES, add_generation_prompt=True)
    assert reply.usage.prompt_tokens == len(prompt["input_ids"])
    assert 3 <= reply.usage.completion_tokens <= 3 * (5 + 16)

    *chunks, last = create(**options, stream=True, stream_options={"include_usage": True})
    text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert text == reply.choices[0].message.content
    assert last.usage.total_tokens == reply.usage.total_tokens
    assert (chunks[-1].choices[0].finish_reason, chunks[-1].estimate["answer"]) == (
        reply.choices[0].finish_reason,
        expected.answer,
    )
    forced = sum(path.status == "forced" for path in expected.paths)
    counts = [metric(http, f"pyuqfast_{x}") for x in ("forced_answers_total", "mean_count")]
    assert counts == [2 * forced, 2 * (expected.mean is not None)]


@pytest.mark.parametrize(
    "option",
    [
        {"n": 0},
        {"logit_bias": {"5": 1}},
        {"frequency_penalty": 3},
        {"response_format": {"type": "xml"}},
        {"tools": [{"type": "web_search"}]},
        {"temperature": -1},
        {"messages": [{"role": "user", "content": "x " * 3000}]},
    ],
    ids=lambda option: next(iter(option)),
)
def test_a_parameter_that_is_not_honoured_is_refused_by_name(running, option):
    http, name, _ = running
    with pytest.raises(openai.BadRequestError) as refusal:
        client_of(http).chat.completions.create(**{"model": name, "messages": MESSAGES} | option)
    assert ([refusal.value.param], refusal.value.type) == ([*option], "invalid_request_error")


def test_a_wrong_key_and_a_wrong_model(running):
    http, name, _ = running
    with pytest.raises(openai.AuthenticationError):
        client_of(http, "wrong").models.list()
    with pytest.raises(openai.NotFoundError, match="loads no other"):
        client_of(http).chat.completions.create(model="another", messages=MESSAGES)
    assert client_of(http).models.retrieve(name).id == name


def test_requests_default_to_the_settings_of_the_policy(chat_folder, tmp_path):
    scorer = Scorer.from_pretrained(chat_folder, dtype="float32", template="instruction")
    how = {"n_paths": 5, "max_new_tokens": 3, "temperature": 0.5, "early_stop": True}
    settings = scorer.ask("Why?", **how).settings
    Policy.fit(*draw(np.random.default_rng(0), 600, 20, settings=settings)).save(
        tmp_path / "p.json"
    )
    options = ["--model", chat_folder, "--policy", str(tmp_path / "p.json")]
    with served("-m", "pyuqfast", "serve", *options) as (_, http):
        create = client_of(http).chat.completions.create
        estimate = create(model=chat_folder, messages=MESSAGES).estimate
        assert (estimate["settings"], estimate["abstain"]) == (settings, True)
        assert metric(http, "pyuqfast_abstentions_total") == 1
        # The policy says nothing of another kind of request. That still gets its reply.
        other = create(
            model=chat_folder, messages=MESSAGES, response_format={"type": "json_object"}
        )
        assert (other.choices[0].message.content[0], other.estimate["abstain"]) == ("{", True)
        with pytest.raises(openai.BadRequestError, match="fitted with temperature"):
            create(model=chat_folder, messages=MESSAGES, temperature=1)


def test_health_fails_once_the_server_behind_it_has_gone(chat_folder):
    tokenizer = tiny_tokenizer(chat=CHAT)
    with ExitStack() as stack:
        with listening(Imitation("vllm", brief_writer(tokenizer), tokenizer)) as behind:
            options = ["--server", behind.url, "--tokenizer", chat_folder]
            _, http = stack.enter_context(served("-m", "pyuqfast", "serve", *options))
        assert http.get("/health").status_code == 503
