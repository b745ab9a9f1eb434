"""Every family at its real head sizes, against transformers and against llama.cpp itself.

`make test-llama-cpp` builds llama.cpp, and sets $PYUQFAST_SERVERS to the folder that holds it.
"""

import shutil
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from pyuqfast import Engine
from pyuqfast.engine.models import loading
from tests.engine.models.converted import CHANGES
from tests.engine.models.real_sized import SIZED
from tests.engine.remote.real import FOLDER, RealServer
from tests.models import plain_table

pytestmark = pytest.mark.filterwarnings("error:pyuqfast is not using")
CHAT = [
    {"role": "user", "content": "Zoë's 1,250 pears cost $3.75 each in 東京.\n\nWhat do they cost?"},
    {"role": "assistant", "content": "They cost  1250 * 3.75 = 4,687.50 dollars. IT'S a lot!"},
    {"role": "user", "content": "And half of them? " + "Think it through, step by step. " * 12},
]
# llama.cpp takes GELU from a table in float16, and rounds the ramp of gpt-oss's YaRN outwards.
TOLERANCES = {"gemma": 2e-3, "gpt_oss": 1e-2}


def test_every_family_that_has_a_file_is_compared():
    assert SIZED.keys() == CHANGES.keys()


@pytest.fixture
def file(name, tmp_path):
    command = "-m", "tests.engine.models.real_sized", Path(FOLDER, "llama.cpp"), tmp_path, name
    subprocess.run([sys.executable, *command], check=True)
    yield tmp_path / f"{name}.gguf"
    shutil.rmtree(tmp_path)


def as_llama_cpp_has_it(file):
    """Return its tokens for the chat, and its likeliest tokens after some prefixes of them."""
    with (
        RealServer("llama.cpp", "--model", file, "--no-warmup") as server,
        httpx.Client(base_url=server.url, trust_env=False, timeout=60) as client,
    ):

        def post(route, **body):
            return client.post(route, json=body).raise_for_status().json()

        text = post("/apply-template", messages=CHAT)["prompt"]
        tokens = post("/tokenize", content=text, add_special=True)["tokens"]
        whole_token = post("/tokenize", content="a")["tokens"][-1]  # beside others it lists nothing
        how = {"n_predict": 1, "n_probs": 8, "temperature": 0, "logit_bias": [[whole_token, 100]]}
        listed = {}
        for length in 3, 40, len(tokens):
            (place,) = post("/completion", prompt=tokens[:length], **how)[
                "completion_probabilities"
            ]
            listed[length] = {one["id"]: one["logprob"] for one in place["top_logprobs"]}
    return tokens, listed


@pytest.mark.skipif(not FOLDER, reason="needs llama.cpp")
@pytest.mark.parametrize("name", SIZED)
def test_a_family_has_the_tokens_and_the_logprobs_of_llama_cpp_and_of_plain_passes(name, file):
    tokens, listed = as_llama_cpp_has_it(file)
    model, tokenizer = loading.load(file, "cpu", "float32", None)
    # llama-server has a model think unless it is told not to.
    how = {"tokenize": False, "add_generation_prompt": True, "enable_thinking": True}
    text = tokenizer.apply_chat_template(CHAT, **how)
    assert tokenizer.encode(text, add_special_tokens=False) == tokens

    checkpoint = AutoModelForCausalLM.from_pretrained(
        file.with_suffix(""), attn_implementation="eager"
    )
    engines = Engine(loading.adopt(model)), Engine(checkpoint)
    tolerance = next((x for start, x in TOLERANCES.items() if name.startswith(start)), 2e-4)
    for length, theirs in listed.items():
        request = tokens[:length], [[]], [[token] for token in theirs]
        expected = plain_table(checkpoint, *request)
        for engine in engines:
            found = engine.score(*request)
            assert "ours" in engine._executor.explain()["decoder"]
            assert_close(found, expected, atol=1e-4, rtol=0)
            assert_close(found[0], torch.tensor([*theirs.values()]), atol=tolerance, rtol=0)
