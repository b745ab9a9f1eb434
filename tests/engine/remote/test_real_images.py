"""Images on a real server, against the same model in this process: `make test-servers`."""

import openai
import pytest
from PIL import Image, ImageDraw, ImageFont

from pyuqfast import Scorer
from pyuqfast.records.images import data_url
from tests.engine.remote.real import FOLDER, RealServer
from tests.servers import served

pytestmark = [
    pytest.mark.hub,
    pytest.mark.skipif(not FOLDER, reason="needs a real server: make test-servers"),
    pytest.mark.filterwarnings("ignore:.*seeds are not sent"),
]

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = "What is the total? Answer with the number only."
OPTIONS = {
    "llama.cpp": [
        *("--model", f"{FOLDER}/seeing.gguf", "--mmproj", f"{FOLDER}/mmproj.gguf"),
        *("--ctx-size", "8192"),
    ],
    "vllm": [
        "--model",
        MODEL,
        "--max-model-len",
        "2048",
        "--skip-mm-profiling",
        "--enable-scale-out",
    ],
}


def bill(total):
    """It is low, so that it makes few tiles."""
    image = Image.new("RGB", (512, 128), "white")
    ImageDraw.Draw(image).text((40, 40), f"TOTAL {total}", "black", ImageFont.load_default(40))
    return image


@pytest.fixture(scope="module", params=OPTIONS)
def url(request):
    with RealServer(request.param, *OPTIONS[request.param]) as server:
        yield server.url


@pytest.fixture(scope="module")
def local():
    return Scorer.from_pretrained(MODEL, dtype="float32", answer_type="number", embedder=None)


def test_each_image_gets_its_own_estimate(url, local):
    """A server resizes an image in its own way, so the numbers are only close."""
    remote = Scorer.from_server(url, tokenizer=MODEL, answer_type="number", embedder=None)
    for total in "381", "52":
        how = {"images": [bill(total)], "n_paths": 1, "temperature": 0, "max_new_tokens": 12}
        found, expected = (scorer.ask(QUESTION, **how) for scorer in (remote, local))
        assert (found.answer, expected.answer) == (total, total)
        assert found.mean == pytest.approx(expected.mean, abs=0.05)


@pytest.mark.parametrize("url", ["vllm"], indirect=True)
def test_a_decision(url, local):
    remote = Scorer.from_server(url, embedder=None)
    questions = {"q": {"type": "choice", "instructions": "The total?", "criteria": ["52", "381"]}}
    found, expected = (
        scorer.decide(None, questions, images=[bill("52")], n_orders=1).decisions["q"]
        for scorer in (remote, local)
    )
    assert found.probabilities == pytest.approx(expected.probabilities, abs=0.05)


def test_serve_check_sends_the_image_on(url):
    options = "--server", url, "--tokenizer", MODEL, "--n-paths", "1", "--max-new-tokens", "12"
    image = {"type": "image_url", "image_url": {"url": data_url(bill("381"))}}
    chat = [{"role": "user", "content": [image, {"type": "text", "text": QUESTION}]}]
    with served("-m", "pyuqfast", "serve", "--check", *options) as (_, http):
        client = openai.OpenAI(base_url=f"{http.base_url}/v1", api_key="x")
        name = client.models.list().data[0].id
        reply = client.chat.completions.create(
            model=name, messages=chat, temperature=0, max_tokens=12
        )
    assert "381" in reply.choices[0].message.content
    assert (reply.estimate["answer"], reply.estimate["error"]) == ("381", None)
    assert reply.estimate["mean"] > 0.5
