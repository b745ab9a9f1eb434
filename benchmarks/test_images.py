"""Questions about images, beside transformers and llama.cpp. Every timed image is a new one."""

import contextlib
import functools
import json
import subprocess
import sys
import time

import httpx2
import pytest
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from benchmarks import processes
from benchmarks.report import OURS
from pyuqfast import Scorer, extract_answer
from pyuqfast.records.images import data_url

pytestmark = pytest.mark.long

PATHS = 8
MOST_TOKENS = 16
THINGS = "bread", "candles", "a filter", "paper", "rope", "seeds", "soap", "tea", "milk", "nails"


@pytest.fixture(scope="module")
def records(pytestconfig):
    """Each has an `image`, which is open here, a `question` and a number as its `gold`."""
    if not (path := pytestconfig.option.images):
        pytest.skip("give --images, and a --model that sees")
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    opened = functools.cache(lambda name: Image.open(path.parent / name).convert("RGB"))
    return [line | {"image": opened(line["image"])} for line in lines]


@pytest.fixture(scope="module")
def distinct(pytestconfig, records):
    """One record for each of the first few images. The first warms the contenders up."""
    by_image = {id(record["image"]): record for record in records}
    return list(by_image.values())[: 1 + (pytestconfig.option.count or 4)]


@pytest.fixture(scope="module")
def ours(pytestconfig, device, dtype):
    """Gives a new scorer, which has seen no image."""
    options = pytestconfig.option
    settings = {"device": device, "dtype": dtype, "processor_kwargs": options.processor_kwargs}
    return lambda: Scorer.from_pretrained(options.model, answer_type="number", **settings)


class Transformers:
    def __init__(self, options, device, dtype):
        self._settings = options.processor_kwargs or {}
        self._processor = AutoProcessor.from_pretrained(options.model)
        self._model = AutoModelForImageTextToText.from_pretrained(options.model, dtype=dtype)
        self._model.to(device)

    def prompt(self, question):
        content = [{"type": "image"}, {"type": "text", "text": question}]
        messages = [{"role": "user", "content": content}]
        return self._processor.apply_chat_template(messages, add_generation_prompt=True)

    def inputs(self, image, question):
        text = self.prompt(question)
        inputs = self._processor(text=text, images=[image], return_tensors="pt", **self._settings)
        return inputs.to(self._model.device, self._model.dtype)

    def generate(self, record, **options):
        inputs = self.inputs(record["image"], record["question"])
        tokens = self._model.generate(**inputs, max_new_tokens=MOST_TOKENS, **options)
        new = tokens[:, inputs["input_ids"].shape[1] :]
        return self._processor.batch_decode(new, skip_special_tokens=True)

    @torch.inference_mode()
    def one_pass(self, image, question):
        return self._model(**self.inputs(image, question), logits_to_keep=1, use_cache=False).logits


@pytest.fixture(scope="module")
def theirs(pytestconfig, device, dtype, records):
    return Transformers(pytestconfig.option, device, dtype)


def ask(scorer, record, **options):
    images = [record["image"]]
    return scorer.ask(record["question"], images=images, max_new_tokens=MOST_TOKENS, **options)


@contextlib.contextmanager
def llama_server(options, tmp_path):
    """Gives a function that samples a record's paths. Its slots share one copy of the prompt."""
    file = processes.gguf(options.llama_cpp, sys.executable, options.model, "bf16")
    encoder = processes.gguf(options.llama_cpp, sys.executable, options.model, "mmproj-bf16")
    socket = str(tmp_path / "llama.sock")
    command = [options.llama_cpp / "bin/llama-server", "--model", file, "--mmproj", encoder]
    command += ["--host", socket, "--parallel", PATHS, "--kv-unified", "--ctx-size", 16384]
    command += ["--threads", torch.get_num_threads(), "--cache-ram", 0, "--log-disable"]
    transport = httpx2.HTTPTransport(uds=socket, retries=8)
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(subprocess.Popen([*map(str, command)]))
        stack.callback(server.terminate)
        client = httpx2.Client(transport=transport, base_url="http://llama", timeout=None)
        stack.callback(client.close)
        while not client.get("/health").is_success:
            time.sleep(0.5)

        def sample(record):
            image = {"type": "image_url", "image_url": {"url": data_url(record["image"])}}
            content = [image, {"type": "text", "text": record["question"]}]
            body = {"messages": [{"role": "user", "content": content}], "n": PATHS}
            body |= {"temperature": 0.7, "max_tokens": MOST_TOKENS}
            return client.post("/v1/chat/completions", json=body).raise_for_status().json()

        yield sample


def test_paths_about_an_image(in_turns, pytestconfig, tmp_path, ours, theirs, distinct):
    options = pytestconfig.option
    sampling = {"do_sample": True, "temperature": 0.7, "top_k": 0, "num_return_sequences": PATHS}
    contenders = {
        OURS: functools.partial(ask, ours(), n_paths=PATHS),
        f"{OURS}, one path": functools.partial(ask, ours(), n_paths=1),
        "transformers, generate": functools.partial(theirs.generate, **sampling),
    }
    with contextlib.ExitStack() as stack:
        if options.llama_cpp and not options.processor_kwargs:  # It has only the default sizes.
            sample = contenders["llama.cpp"] = stack.enter_context(llama_server(options, tmp_path))
            first = distinct[0]
            length = theirs.inputs(first["image"], first["question"])["input_ids"].shape[1]
            assert sample(first)["usage"]["prompt_tokens"] == pytest.approx(length, rel=0.02)
        in_turns(f"{PATHS} paths about a new image", contenders, distinct)


def test_questions_about_an_image(in_turns, ours, theirs, distinct):
    texts = [f"Does this receipt list {thing}?" for thing in THINGS]
    questions = {text: {"type": "bool", "instructions": text} for text in texts}
    scorer = ours()
    contenders = {
        OURS: lambda record: scorer.decide(None, questions, images=[record["image"]]),
        "transformers": lambda record: [theirs.one_pass(record["image"], text) for text in texts],
    }
    in_turns(f"{len(texts)} typed questions about a new image", contenders, distinct)


def test_greedy_answers_about_images(benchmark, ours, theirs, records):
    """It prints its counts, so give -s."""
    scorer = ours()

    def replies_to(record):
        (path,) = ask(scorer, record, n_paths=1, temperature=0).paths
        return path.text, theirs.generate(record, do_sample=False)[0]

    pairs = benchmark.pedantic(lambda: [replies_to(record) for record in records])
    golds = [extract_answer(record["gold"], answer_type="number") for record in records]
    answers = [[extract_answer(text, answer_type="number") for text in pair] for pair in pairs]
    for name, own in zip([OURS, "generate"], zip(*answers, strict=True), strict=True):
        right = sum(answer == gold for answer, gold in zip(own, golds, strict=True))
        print(f"\n{name}: {right} of {len(records)} greedy answers are right")
    same = sum(first == second for first, second in answers)
    print(f"{same} are the same")
    assert same >= 0.9 * len(records)
