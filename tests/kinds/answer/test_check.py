"""The check of a reply from anywhere, awaited calls, and what else a program sees."""

import asyncio
import threading

import pandas as pd
import pytest
import torch

from pyuqfast import Engine, Scorer
from pyuqfast.engine.local.scheduler import Scheduler
from pyuqfast.kinds.answer.extract import Extractor
from pyuqfast.kinds.answer.grading import Gold
from tests.engine.local.test_drafts import repetitive
from tests.engine.local.test_lookahead import ahead
from tests.models import (
    SMOL,
    brief_writer,
    ids,
    plain_logprobs,
    recite,
    tiny_tokenizer,
    tiny_writer,
)

HOW = {"n_paths": 3, "max_new_tokens": 12, "seed": 0}


@pytest.fixture(scope="module")
def scorer():
    return Scorer(brief_writer(tiny_tokenizer()), tiny_tokenizer(), template="Q: {question}\nA:")


@pytest.fixture(scope="module")
def real():
    return Scorer.from_pretrained(SMOL, dtype="float32")


def reciting(text, **options):
    tokenizer = tiny_tokenizer()
    scorer = Scorer(model := tiny_writer(tokenizer), tokenizer, template=None, **options)
    recite(model, tokenizer.encode(f"Sum?{text}</s>"))
    return scorer


def test_the_replys_answer_is_scored_under_the_models_own_paths():
    scorer = reciting(" So the answer is 18.")
    right, wrong = (
        scorer.check("Sum?", f"6 * 3 = {x}. The answer is {x}.", **HOW) for x in (18, 17)
    )
    assert {path.text for path in right.paths + wrong.paths} == {" So the answer is 18."}
    assert (right.answer, right.vote_share, right.mean) == ("18", 1, pytest.approx(1))
    assert (wrong.answer, wrong.vote_share, wrong.mean) == ("17", 0, pytest.approx(0, abs=1e-9))
    assert (wrong.candidates["18"], wrong.settings["mode"]) == (pytest.approx(1), "check")


@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        ("18", "18"),
        (18.0, "18"),
        ("12 * 7 = 74", "74"),
        ("So she has **$1,250** left.", "1250"),
        ("blue whale", "blue whale"),
        ({"role": "assistant", "content": "Answer: 5"}, "5"),
        (
            {
                "choices": [
                    {
                        "message": {"role": "assistant", "content": "The answer is 1"},
                        "finish_reason": "length",
                    }
                ]
            },
            None,
        ),
        ("5 or 6", None),
        ("The answer is 5 or 6.", None),
        ("It is hard to say, as I have never been there.", None),
        ("", None),
    ],
    ids=str,
)
def test_a_reply_may_be_bare_and_is_never_given_an_answer_that_it_lacks(reply, answer):
    estimate = reciting(" So the answer is 18.").check("Sum?", reply, **HOW)
    assert (estimate.answer, estimate.status) == (answer, "ok" if answer else "no_answer")


def test_a_reply_that_repeats_a_digit_for_ever_states_no_number():
    assert Extractor().numbers("Each gets 10 / 9 = 1." + "1" * 3000) == []


def test_a_reply_is_graded_with_its_own_unit():
    estimate = reciting(" So the answer is 5.").check("Sum?", "5 miles", **HOW)
    assert [Gold(x, Extractor()).accepts(estimate) for x in ("5 miles", "5 km")] == [True, False]


def test_check_many_takes_pairs_and_records_and_a_bad_one_fails_alone(scorer, capsys):
    frame = pd.DataFrame({"Question": ["One?", "Two?", "Three?"], "reply": ["1", None, "3"]})
    first, second, third = scorer.check_many(frame, progress=True, **HOW)
    (expected,) = scorer.check_many([("Three?", "3")], **HOW)
    assert (first.answer, second.error) == ("1", "The record has no `reply`.")
    assert third.nll == pytest.approx(expected.nll, abs=1e-4)
    assert "3/3" in capsys.readouterr().err


@pytest.mark.hub
def test_a_real_model_doubts_a_wrong_reply_that_follows_from_its_own_reasoning(real):
    question, how = "What is 12 times 7?", {"n_paths": 4, "max_new_tokens": 64, "seed": 0}
    assert real.score(question, ["12 * 7 = 74. The answer is 74."]).mean > 0.9
    assert real.check(question, "12 * 7 = 74", **how).mean < 0.05
    replies = ["The capital of France is Paris.", "The capital of France is not Paris."]
    stated, denied = real.check_many(
        [("What is the capital of France?", x) for x in replies], **how
    )
    assert (stated.answer, stated.mean > 0.5, denied.answer != "paris") == ("paris", True, True)


def test_usage_counts_the_prompt_once_and_every_path():
    estimate, tokenizer = reciting(" So the answer is 18.").ask("Sum?", **HOW), tiny_tokenizer()
    prompt, whole = (len(tokenizer.encode(x)) for x in ("Sum?", "Sum? So the answer is 18.</s>"))
    assert vars(estimate.usage) == {
        "prompt_tokens": prompt,
        "completion_tokens": 3 * (whole - prompt),
    }


def test_expected_is_the_mean_of_a_numeric_scale():
    parts = tiny_writer(tiny_tokenizer()), tiny_tokenizer()
    estimate = Scorer(*parts, labels=["1", "2", "4.5"]).score("?", ["Answer: 2", "Hm. Answer: 1"])
    means = estimate.candidates
    assert estimate.expected == pytest.approx(
        sum(float(x) * p for x, p in means.items()) / sum(means.values())
    )
    assert Scorer(*parts, labels=["1", "nan", "no"]).score("?", ["Answer: 1"]).expected is None


def test_a_path_ends_before_a_stop_text():
    scorer = reciting(" Answer: 5 or rather 東京 6.")
    for stop, answer in ([" or r"], "5"), (["zz", "京"], None):
        (path,) = scorer.ask("Sum?", n_paths=1, stop=stop).paths
        assert stop[-1] not in path.text
        assert path.answer == answer or not answer


@pytest.mark.parametrize("runs_ahead", [False, True])
@pytest.mark.parametrize("rows", [0, 16])
def test_penalties_come_off_the_logits_of_a_paths_own_tokens(rows, runs_ahead, monkeypatch):
    model, (prefix,), path = repetitive(), ids(9), []
    for _ in range(24):
        logits = plain_logprobs(model, prefix + path)[-1]
        counts = torch.bincount(torch.tensor(path, dtype=torch.int64), minlength=len(logits))
        path.append((logits - 0.5 * (counts > 0) - 0.3 * counts).argmax().item())
    how = {"n_paths": 2, "max_new_tokens": 24, "temperature": 0, "stop_token_ids": ()}
    if runs_ahead:
        ahead(monkeypatch)
    engine = Engine(model, draft_rows=rows)
    assert engine.sample(prefix, presence_penalty=0.5, frequency_penalty=0.3, **how) == [path] * 2
    assert engine.sample(prefix, **how) != [path] * 2


@pytest.fixture
def steps(monkeypatch):
    """The number of jobs in each step."""
    found, step = [], Scheduler._step
    monkeypatch.setattr(
        Scheduler, "_step", lambda self: found.append(len(self._active)) or step(self)
    )
    return found


def test_awaited_calls_share_a_batch_and_give_the_plain_calls_results(steps):
    scorer = Scorer(tiny_writer(tiny_tokenizer()), tiny_tokenizer(), template=None, draft_rows=0)
    questions, how = [f"Is it {i}?" for i in range(8)], HOW | {"max_new_tokens": 60}

    async def gathered():
        calls = [scorer.aask(question, **how) for question in questions]
        others = scorer.acheck("Sum?", "5", **how), scorer.aask("", **how)
        return await asyncio.gather(*calls, *others, return_exceptions=True)

    *found, checked, error = asyncio.run(gathered())
    assert max(steps) >= 8
    assert "empty" in str(error)
    assert checked.nll == pytest.approx(scorer.check("Sum?", "5", **how).nll, abs=1e-3)
    for estimate, expected in zip(found, scorer.ask_many(questions, **how), strict=True):
        assert [path.text for path in estimate.paths] == [path.text for path in expected.paths]


def test_a_cancelled_call_leaves_the_batch_at_the_next_step(steps):
    scorer = Scorer(tiny_writer(tiny_tokenizer()), tiny_tokenizer(), template=None)

    async def cancelled():
        call = asyncio.create_task(scorer.aask("Sum?", n_paths=64, temperature=1e6, seed=0))
        while len(steps) < 3:
            await asyncio.sleep(0.001)
        call.cancel()
        await asyncio.wait([call])
        await asyncio.sleep(0)
        return len(steps)

    count = asyncio.run(cancelled())
    for thread in threading.enumerate():
        if thread.name == "pyuqfast":
            thread.join()
    assert len(steps) <= count + 1
    assert not scorer._pipeline.executor.store._leases
