"""lm-evaluation-harness with our backend and its own, on five-shot AQuA-RAT."""

import re

import pytest

from benchmarks.report import OURS

pytestmark = pytest.mark.long

QUESTIONS = 16


def options_of(row):
    return re.findall(r"^[A-E]\)(.*)", row["question"], re.M)


CHOICES = {
    "letters": list("ABCDE"),  # the stock backend already scores these in one pass
    "option texts": lambda row: [
        f"{c}) {o}" for c, o in zip("ABCDE", options_of(row), strict=True)
    ],
}


@pytest.fixture(scope="module")
def results():
    return {}


@pytest.mark.parametrize("name", [OURS, "hf"])
@pytest.mark.parametrize("choices", CHOICES)
def test_multiple_choice(timed, pytestconfig, loaded, plain, results, choices, name):
    if not pytestconfig.option.aqua:
        pytest.skip("give --aqua")
    import lm_eval
    from lm_eval.api.registry import get_model
    from lm_eval.api.task import ConfigurableTask

    import pyuqfast.integrations.lm_eval  # noqa: F401

    task = {"task": "aqua", "dataset_path": "json", "output_type": "multiple_choice"}
    task["dataset_kwargs"] = {"data_files": {"test": pytestconfig.option.aqua}}
    task |= {"test_split": "test", "fewshot_split": "test", "num_fewshot": 5}
    task |= {"fewshot_config": {"sampler": "first_n"}, "doc_to_text": "{{question}}\nAnswer:"}
    task |= {
        "doc_to_target": lambda row: "ABCDE".index(row["gold"]),
        "doc_to_choice": CHOICES[choices],
    }
    tasks = {"aqua": ConfigurableTask(config=task | {"metric_list": [{"metric": "acc"}]})}
    # One sequence at a time is the stock backend's fastest on a CPU.
    size = 1 if loaded[0].device.type == "cpu" else 16
    lm = get_model(name)(pretrained=plain, tokenizer=loaded[1], batch_size=size)

    def run():
        # The first five are the examples.
        found = lm_eval.evaluate(lm, tasks, samples={"aqua": list(range(5, 5 + QUESTIONS))})
        scores = [x[0] for row in found["samples"]["aqua"] for x in row["filtered_resps"]]
        results[choices, name] = scores, found["results"]["aqua"]["acc,none"]

    timed(f"lm-eval, {QUESTIONS} questions, scoring {choices}", name, run, rounds=1)
    if name != OURS:
        (ours, accuracy), (stock, expected) = results[choices, OURS], results[choices, name]
        exact = loaded[0].dtype.itemsize == 4
        assert ours == pytest.approx(stock, abs=1e-3 if exact else 2)
        assert accuracy == expected or not exact
