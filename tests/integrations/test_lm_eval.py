import json
import subprocess
import sys

import pytest

from tests.models import count_tokens, ids, plain_logprobs, tiny_tokenizer, tiny_writer

pytest.importorskip("lm_eval")

from lm_eval.api.instance import Instance
from lm_eval.api.registry import get_model

import pyuqfast.integrations.lm_eval  # noqa: F401


def backends(model, **options):
    options |= {"pretrained": model, "tokenizer": tiny_tokenizer(), "batch_size": 2}
    return [get_model(name)(**options) for name in ("pyuqfast", "hf")]


@pytest.mark.parametrize("max_length", [256, 12])
def test_loglikelihoods_and_greediness_are_the_stock_backends(max_length):
    model = tiny_writer(tiny_tokenizer())
    preamble, *questions = ids(20, 3, 4, 1)
    requests = [(None, preamble + q, a) for a in ids(1, 2, 5, seed=1) for q in questions]
    greedy = [plain_logprobs(model, preamble[-5:])[-1].argmax().item()]
    requests += [(None, preamble[-5:], greedy), (None, preamble[-5:], greedy * 2), requests[0]]
    ours, stock = (
        lm._loglikelihood_tokens(requests) for lm in backends(model, max_length=max_length)
    )
    assert [value for value, _ in ours] == pytest.approx([value for value, _ in stock], abs=1e-4)
    assert [flag for _, flag in ours] == [flag for _, flag in stock]
    assert ours[-3][1]


def test_rolling_windows_too():
    request = Instance("loglikelihood_rolling", {}, ("So the answer is 18.5, or 3. " * 9,), 0)
    models = backends(tiny_writer(tiny_tokenizer()), max_length=16)
    ours, stock = (lm.loglikelihood_rolling([request]) for lm in models)
    assert ours == pytest.approx(stock, abs=1e-3)


def test_a_preamble_is_forwarded_once():
    model = tiny_writer(tiny_tokenizer())
    lm, passes = backends(model)[0], count_tokens(model)
    lm._loglikelihood_tokens(
        [(None, [*range(3, 43), q], [a]) for a in (7, 8) for q in (50, 60, 70)]
    )
    assert sum(passes) == 40 + 3


@pytest.mark.manual
def test_the_documented_command_runs_a_task(folder, tmp_path):
    rows = [{"q": f"Is it {i}?", "gold": i % 2} for i in range(6)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    task = {"task": "mine", "dataset_path": "json", "test_split": "train", "fewshot_split": "train"}
    task["dataset_kwargs"] = {"data_files": "rows.jsonl", "cache_dir": "cache"}
    task |= {"output_type": "multiple_choice", "doc_to_text": "q", "doc_to_target": "gold"}
    (tmp_path / "mine.yaml").write_text(json.dumps(task | {"doc_to_choice": ["no", "yes"]}))
    command = [sys.executable, "-m", "pyuqfast.integrations.lm_eval", "--model", "pyuqfast"]
    command += ["--model_args", f"pretrained={folder}", "--tasks", "mine.yaml", "--device", "cpu"]
    result = subprocess.run(
        [*command, "--num_fewshot", "2"], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert "|mine" in result.stdout
