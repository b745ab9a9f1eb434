"""The common clients get the reply and reach the estimate, from a real server and a real model."""

import math
import re
import subprocess
import sys
import warnings
from pathlib import Path

import openai
import pydantic
import pytest

from tests.models import SMOL
from tests.servers import served

pytestmark = pytest.mark.hub

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
HOW = {"temperature": 0, "max_tokens": 24}


@pytest.fixture(
    scope="module", params=[pytest.param([], marks=pytest.mark.long), ["--check"]], ids=str
)
def url(request, default_dtype):
    names = ["--served-model-name", "judge", "--served-model-name", "gpt-4o"]
    options = [
        "--model",
        SMOL,
        "--n-paths",
        "2",
        "--max-new-tokens",
        "48",
        "--temperature",
        "0",
        *names,
    ]
    with served("-m", "pyuqfast", "serve", *options, *request.param, *default_dtype) as (_, http):
        yield f"{http.base_url}/v1"


@pytest.fixture(scope="module")
def client(url):
    return openai.OpenAI(base_url=url, api_key="none", max_retries=0)


def assert_says_paris(content, estimate):
    assert "Paris" in content
    assert "The answer is" not in content
    assert (estimate["answer"], estimate["vote_share"]) == ("paris", 1)
    assert estimate["mean"] == pytest.approx(math.exp(-estimate["nll"]))


def test_the_official_client(client):
    assert [model.id for model in client.models.list()] == ["judge", "gpt-4o"]
    reply = client.chat.completions.create(model="gpt-4o", messages=QUESTION, **HOW)
    assert_says_paris(reply.choices[0].message.content, reply.estimate)
    chunks = list(
        client.chat.completions.create(model="judge", messages=QUESTION, stream=True, **HOW)
    )
    assert_says_paris(
        "".join(x.choices[0].delta.content or "" for x in chunks), chunks[-1].estimate
    )
    with client.chat.completions.stream(model="judge", messages=QUESTION, **HOW) as stream:
        message = stream.get_final_completion().choices[0].message
    assert_says_paris(message.content, message.estimate)


def test_langchain(url):
    from langchain_core.messages import HumanMessage
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(base_url=url, api_key="none", model="judge", **HOW)
    with warnings.catch_warnings(action="error"):
        several = model.generate([[HumanMessage(QUESTION[0]["content"])]] * 2)
    for reply in model.invoke(QUESTION), *(one.message for (one,) in several.generations):
        assert_says_paris(reply.content, reply.response_metadata["logprobs"]["estimate"])


def test_litellm(url, monkeypatch):
    monkeypatch.setenv("LITELLM_LOCAL_MODEL_COST_MAP", "True")  # or it fetches a price list
    import litellm

    reply = litellm.completion("openai/judge", QUESTION, api_base=url, api_key="none", **HOW)
    assert_says_paris(reply.choices[0].message.content, reply.estimate)


def test_instructors_default_mode(client):
    import instructor

    class Person(pydantic.BaseModel):
        name: str
        age: int

    create = instructor.from_openai(client).chat.completions.create_with_completion
    messages = [{"role": "user", "content": "Maria is 31 years old."}]
    person, reply = create(model="judge", messages=messages, response_model=Person, temperature=0)
    assert (person.age, reply.estimate["fields"]["arguments.age"]["value"]) == (31, 31)


def test_the_official_client_gets_a_decision(client):
    question = {"type": "predicate", "name": "a", "instructions": "Is it about money?"}
    reply = client.decisions.create(
        model="judge", input="I was billed twice.", questions=[question]
    )
    (answer,) = reply.answers
    assert (answer.name, max(answer.probability, 1 - answer.probability)) == (
        "a",
        pytest.approx(answer.x_mean),
    )


@pytest.mark.long
def test_typesafes_client_and_its_required_checks(url):
    command = [Path(sys.executable).with_name("jevcompat"), "test", url.removesuffix("/v1")]
    report = subprocess.run(command, capture_output=True, text=True, check=False).stdout
    assert re.search(r"MUST (\d+)/\1\b", report), report
