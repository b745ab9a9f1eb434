"""As a guest in another program: threads, worker processes, and no global changes."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from torch.utils.data import DataLoader

from pyuqfast import Engine, Scorer
from tests.models import ids, plain_table, tiny_tokenizer, tiny_writer

OPTIONS = {"n_paths": 2, "max_new_tokens": 4, "seed": 0, "measures": ["perplexity"]}
QUESTIONS = [f"Is it {i}?" for i in range(8)]


def new_scorer():
    return Scorer(tiny_writer(tiny_tokenizer()), tiny_tokenizer())


def nll(scorer, question):
    return scorer.ask(question, **OPTIONS).nll


@pytest.fixture(scope="module")
def expected():
    return pytest.approx([*map(partial(nll, new_scorer()), QUESTIONS)], abs=1e-3)


def test_threads_share_a_scorer_and_an_engine(expected):
    scorer, engine = new_scorer(), Engine(model := tiny_writer(tiny_tokenizer()))
    requests = [(ids(60)[0] + [i], ids(3, 5, seed=i), ids(2)) for i in range(8)]
    with ThreadPoolExecutor(8) as pool:
        tables = pool.map(lambda request: engine.score(*request), requests)
        assert list(pool.map(partial(nll, scorer), QUESTIONS)) == expected
    for table, request in zip(tables, requests, strict=True):
        assert table == pytest.approx(plain_table(model, *request), abs=1e-4)


@pytest.mark.parametrize("start", ["fork", "spawn"])
@pytest.mark.long
def test_data_loader_workers_use_a_scorer_that_has_run_in_their_parent(expected, start):
    work = partial(nll, new_scorer())
    work("Warm up?")
    options = {
        "num_workers": 1 + (start == "fork"),
        "multiprocessing_context": start,
        "timeout": 200,
    }
    assert list(DataLoader(QUESTIONS, batch_size=None, collate_fn=work, **options)) == expected


def test_no_global_setting_changes(folder):
    script = f"""
import os, random, warnings, numpy, torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained({folder!r})
tokenizer = transformers.AutoTokenizer.from_pretrained({folder!r})
def state():
    return (
        torch.get_num_threads(), torch.is_grad_enabled(), torch.get_default_dtype(),
        torch.get_float32_matmul_precision(), torch.are_deterministic_algorithms_enabled(),
        torch.get_rng_state().tolist(), random.getstate(), numpy.random.get_state()[1].tolist(),
        transformers.logging.get_verbosity(), transformers.logging.is_progress_bar_enabled(),
        dict(os.environ), list(warnings.filters), model.config.to_dict(), tokenizer.padding_side,
    )
before = state()
import pyuqfast
results = pyuqfast.Scorer(model, tokenizer).ask_many(["a", "b"], n_paths=2, max_new_tokens=2)
next(results)
print([i for i, (a, b) in enumerate(zip(before, state())) if a != b])
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout == "[]\n", result.stderr


def test_the_method_runs_without_torch():
    script = "import sys, pyuqfast; pyuqfast.score_completion(['A: 1']); "
    script += "print({'torch', 'transformers'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


ENDINGS = {
    "Ctrl-C": """
loop = asyncio.new_event_loop()
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
loop.call_later(0.3, signal.raise_signal, signal.SIGINT)
with contextlib.suppress(KeyboardInterrupt):
    loop.run_until_complete(ask())""",
    "a loop in a daemon thread": """
threading.Thread(target=asyncio.run, args=[ask()], daemon=True).start()
time.sleep(0.3)""",
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_process_ends_cleanly_with_calls_still_awaited(folder, ending):
    """The calls would take hours. The handler that is registered first runs last."""
    script = f"""
import asyncio, atexit, contextlib, signal, threading, time
atexit.register(lambda: print([t.name for t in threading.enumerate()].count("pyuqfast")))
import pyuqfast
scorer = pyuqfast.Scorer.from_pretrained({folder!r})
async def ask():
    await asyncio.gather(*(scorer.aask("Why?", n_paths=1024, temperature=2) for _ in range(999)))
{ENDINGS[ending]}
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=120)
    assert (result.returncode, result.stdout) == (0, b"0\n"), result.stderr


@pytest.mark.parametrize(
    "option", [{"tempalte": None}, {"template": "Q:"}, {"probe": "probe.safetensors"}]
)
def test_a_bad_option_is_refused_before_the_model_loads(option, monkeypatch):
    monkeypatch.setattr("pyuqfast.engine.models.loading.load", None)
    with pytest.raises((TypeError, ValueError), match=next(iter(option))):
        Scorer.from_pretrained("a model", **option)
