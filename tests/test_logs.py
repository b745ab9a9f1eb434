"""Estimates from replies alone. Expected values are worked out by hand, or by a real model."""

import json
import math
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import openai
import pytest

from pyuqfast import Policy, Scorer, score_completion
from pyuqfast.engine.models import loading
from pyuqfast.kinds.answer import estimation
from pyuqfast.kinds.answer.grading import Gold
from pyuqfast.records.output import OutputFile
from tests.models import SMOL, plain_logprobs, tiny_tokenizer, tiny_writer


def entry(token, probability):
    return {"token": token, "logprob": math.log(probability), "bytes": list(token.encode())}


def choice(*places, lead="The answer is", reason="stop"):
    """Each place maps the listed tokens to their probabilities. The first was drawn."""
    content = [entry(lead, 0.5) | {"top_logprobs": []}] if lead else []
    for place in places:
        listed = [entry(*item) for item in place.items()]
        content.append(listed[0] | {"top_logprobs": listed})
    text = "".join(one["token"] for one in content).removesuffix("<|im_end|>")
    message = {"role": "assistant", "content": text}
    return {
        "index": 0,
        "message": message,
        "finish_reason": reason,
        "logprobs": {"content": content},
    }


def as_legacy(one):
    content = one["logprobs"]["content"]
    logprobs = {
        "tokens": [x["token"] for x in content],
        "token_logprobs": [x["logprob"] for x in content],
        "top_logprobs": [
            {y["token"]: y["logprob"] for y in x.get("top_logprobs", ())} for x in content
        ],
    }
    return {"text": one["message"]["content"], "finish_reason": "stop", "logprobs": logprobs}


END = {"<|im_end|>": 1.0}
CHOICES = [
    choice({" 18": 0.8, " 12": 0.1}, {".": 0.9, "0": 0.1}, END),  # 0.72, and 0.1 is unlisted
    choice({" 18": 0.6, " 1": 0.4}, END),  # 0.6, and " 1" could go on
    choice({" 12": 0.7, " 18": 0.3}, END),  # nothing says what would follow " 18"
    choice({" Hm,": 1.0}, lead=""),  # no answer, so all is open
]
BOUNDS = ((0.72 + 0.6) / 4, (0.82 + 1 + 0.3 + 1) / 4)
RESPONSE = {"id": "a", "object": "chat.completion", "created": 0, "model": "m", "choices": CHOICES}
BATCH = {"id": "batch_req_1", "custom_id": "a", "response": {"status_code": 200, "body": RESPONSE}}


@pytest.mark.parametrize(
    "reply",
    [
        RESPONSE,
        CHOICES,
        BATCH,
        [*map(as_legacy, CHOICES)],
        openai.types.chat.ChatCompletion(**RESPONSE),
    ],
    ids=["response", "choices", "batch", "legacy", "client object"],
)
def test_every_format_gives_the_bounds(reply):
    estimate = score_completion(reply, measures=["num_sets"])
    assert (estimate.answer, estimate.vote_share, estimate.measures) == ("18", 0.5, {"num_sets": 3})
    assert (estimate.mean, *estimate.mean_bounds) == pytest.approx((BOUNDS[0], *BOUNDS))


def bounds_of(text, *places, **options):
    one = choice(*({p: 1.0} if isinstance(p, str) else p for p in places), lead="")
    return score_completion([one | {"message": {"content": text}}], **options).mean_bounds


@pytest.mark.parametrize("space", ["", "Ġ", "▁"])
def test_tokens_whose_spaces_are_lost_or_marked(space):
    places = "The", f"{space}answer", f"{space}is", space, {"7": 0.8, "8": 0.2}, "."
    low, high = bounds_of("The answer is 7.", *places)
    assert low - 1e-6 <= 0.8 <= high + 1e-6 < 1


def test_the_first_bytes_of_a_character_may_be_an_empty_token():
    places = {"": 0.3, "京": 0.7}, {"鎌": 0.9, "鏡": 0.1}, "倉", "<|im_end|>"
    low, high = bounds_of("鎌倉", *places, answer_type="text")
    assert low - 1e-6 <= 0.3 * 0.9 <= high + 1e-6 < 0.5


def test_a_drafted_token_of_llama_cpp_is_not_taken_as_certain():
    one = choice({" 18": 1.0}, {".": 0.9, "0": 0.1}, END)
    one["logprobs"]["content"][1]["top_logprobs"] = []
    assert score_completion([one]).mean_bounds == (0, 1)


def test_a_thought_that_was_cut_off_casts_no_vote():
    cut = [{"text": f"Maybe the answer is 7. But {x}", "finish_reason": "length"} for x in "ab"]
    assert score_completion([*cut, "It is 7. No.\n</think>\n\nThe answer is 8."]).answer == "8"


def test_a_closing_tag_that_the_server_stopped_at_is_put_back():
    reply = {"text": "3 + 4 = 7\n<answer>7", "finish_reason": "stop", "stop_reason": "</answer>"}
    assert score_completion([reply]).answer == "7"


APIS = {
    "chat": lambda text, cut: {
        "choices": [{"message": {"content": text}, "finish_reason": "length" if cut else "stop"}]
    },
    "responses": lambda text, cut: {
        "status": "incomplete" if cut else "completed",
        "output": [{"type": "message", "content": [{"type": "output_text", "text": text}]}],
    },
    "anthropic": lambda text, cut: {
        "type": "message",
        "content": [{"type": "text", "text": text}],
        "stop_reason": "max_tokens" if cut else "end_turn",
    },
    "gemini": lambda text, cut: {
        "candidates": [
            {
                "content": {"parts": [{"text": text}]},
                "finishReason": "MAX_TOKENS" if cut else "STOP",
            }
        ]
    },
    "cohere": lambda text, cut: {
        "message": {"content": [{"type": "text", "text": text}]},
        "finish_reason": "MAX_TOKENS" if cut else "COMPLETE",
    },
}


@pytest.mark.parametrize("api", APIS)
def test_one_reply_for_each_sample_in_any_api(cli, api):
    replies = [APIS[api]("The answer is 1", True)] * 2 + [APIS[api]("The answer is 18", False)]
    expected = [(None, "length")] * 2 + [("18", "stop")]
    assert [(p.answer, p.finish_reason) for p in score_completion(replies).paths] == expected
    table = "\n".join(json.dumps(reply | {"qid": 1}) for reply in replies)
    _, (line,), _ = run(cli, "t.jsonl", table, "--group-by", "qid")
    assert [(p["answer"], p["finish_reason"]) for p in line["paths"]] == expected


def test_a_longer_label_comes_off_its_start():
    paths = [
        choice({"Refund": 0.9}, {"<|im_end|>": 0.75, " status": 0.25}, lead=""),
        choice({"Refund": 1.0}, {" status": 0.6, ".": 0.4}, lead=""),  # as OpenAI's, with no end
    ]
    estimate = score_completion(paths, labels=["Refund", "Refund status"])
    assert estimate.candidates == pytest.approx({"Refund": (0.675 + 0.4) / 2, "Refund status": 0.3})


def test_without_log_probabilities_there_is_no_mean():
    estimate = score_completion(["The answer is 4.", "Answer: 4.0", "Answer: 5"])
    assert (estimate.answer, estimate.vote_share) == ("4", pytest.approx(2 / 3))
    assert (estimate.mean, estimate.nll, estimate.mean_bounds, estimate.candidates) == (
        None,
        None,
        None,
        {},
    )
    assert str(estimate) == "4  (67% of 3 paths)"
    assert score_completion([choice({" 1": 0.9}, reason="length")]).status == "no_answer"


@pytest.mark.parametrize(
    ("reply", "options", "message"),
    [
        ("The answer is 4", {}, "list of strings"),
        ({"error": {"message": "No quota"}}, {}, "No quota"),
        ({"choices": []}, {}, "no `choices`"),
        ([CHOICES[0] | {"message": {"content": "Answer: 7"}}], {}, "do not spell its text"),
        ([CHOICES[0] | {"logprobs": {"content": [3]}}], {}, "not in OpenAI's format"),
        (["Answer: 4"], {"measures": ["perplexity"]}, "need the `logprobs`"),
        (CHOICES, {"measures": ["token_entropy"]}, "cannot be measured"),
    ],
)
def test_bad_input_is_named(reply, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        score_completion(reply, **options)


@pytest.mark.hub
def test_the_bounds_hold_a_real_models_mean_closely():
    model, tokenizer = loading.load(SMOL, "cpu", "float32", None, keeps_16_bits=False)
    prompt = "Q: What is 9 + 8?\nA:"
    texts = [f" 9 + 8 = {answer}. The answer is {answer}.\n" for answer in (17, 17, 16)]
    start, choices = len(tokenizer.encode(prompt)), []
    for text in texts:
        tokens = tokenizer.encode(prompt + text)
        rows = plain_logprobs(model, tokens)[start - 1 :].exp()
        places = (
            {tokenizer.decode([t]): row[t].item() for t in [own, *row.topk(20).indices.tolist()]}
            for own, row in zip(tokens[start:], rows, strict=False)
        )
        choices.append(choice(*places, lead=""))
    low, high = score_completion(choices).mean_bounds
    exact = Scorer(model, tokenizer, template=None).score(prompt, texts).mean
    assert exact - 0.02 <= low <= exact + 1e-4 <= high + 2e-4 <= exact + 0.1


def run(cli, name, text, *options):
    Path(name).write_text(text)
    status, out, err = cli("run", name, "--no-model", *options)
    return status, [json.loads(line) for line in out.splitlines()], err


def test_a_log_of_any_shape(cli):
    nested = {"id": "a", "call": {"Reply": RESPONSE}, "meta": {"gold": 18}}
    failed = {"custom_id": "b", "response": None, "error": {"message": "No quota"}}
    text = "".join(json.dumps(line) + "\n" for line in (RESPONSE, BATCH, failed))
    _, (*lines, last), _ = run(cli, "log.jsonl", text)
    names = ["--paths-column", "call.reply.choices", "--gold-column", "meta.gold"]
    lines += run(cli, "nested.jsonl", json.dumps(nested), *names)[1]
    assert [(line["id"], line["mean_bounds"]) for line in lines] == [
        ("a", pytest.approx(BOUNDS))
    ] * 3
    assert (lines[-1]["correct"], last["id"], "No quota" in last["error"]) == (True, "b", True)
    assert "--n-paths has no effect" in run(cli, "log.jsonl", text, "--n-paths", "3")[2]
    assert "has no `choices` or `paths`" in run(cli, "q.jsonl", '{"question": "Why?"}')[2]


def test_a_table_with_a_row_for_each_sample(cli):
    table = "Run 7\nqid;Sample;Response;gold\na;0;Answer: 4;4\nb;0;Paris;Rome\na;1;4.0;4\na;2;;\n"
    _, lines, _ = run(cli, "t.csv", table, "--group-by", "qid")
    found = [(x["id"], x["answer"], len(x["paths"]), x["correct"]) for x in lines]
    assert found == [("a", "4", 2, True), ("b", "paris", 1, False)]
    _, (first, _), _ = run(cli, "t.csv", table + "a;3;4;5\n", "--group-by", "qid")
    assert "differ in `gold`" in first["error"]
    assert (
        "line 7: The row has no `qid`"
        in run(cli, "t.csv", table + ";3;4;5\n", "--group-by", "qid")[2]
    )


def test_a_row_may_have_its_log_probabilities_beside_its_text(cli):
    rows = [{"qid": 1, "text": x["message"]["content"], "logprobs": x["logprobs"]} for x in CHOICES]
    _, (line,), _ = run(cli, "t.jsonl", "\n".join(map(json.dumps, rows)), "--group-by", "qid")
    assert line["mean_bounds"] == pytest.approx(BOUNDS)


@pytest.mark.parametrize("last", ["Exported on Monday", "Total,,2503.0", ",,2503.0"])
def test_a_row_with_no_sample_is_no_sample(cli, last):
    table = f"Question Id,response,gold\na,4,4\n{last}\n"
    status, (line,), _ = run(cli, "t.csv", table, "--group-by", "question_id")
    assert (status, line["id"], line["correct"]) == (0, "a", True)
    assert "Question Id,response" in run(cli, "t.csv", table, "--group-by", "qid")[2]


def test_a_resume_on_other_log_probabilities_is_refused(cli):
    for probability, status in (0.9, 0), (0.9, 0), (0.2, 2):
        record = json.dumps({"choices": [choice({" 18": probability}, END)]})
        assert run(cli, "log.jsonl", record, "-o", "out")[0] == status


def test_an_input_that_shrinks_while_it_is_read_stops_the_run(cli, monkeypatch):
    text, write = '{"paths": ["Answer: 4"]}\n' * 4000, OutputFile.write

    def cut(*arguments):
        os.truncate("log.jsonl", len(text) // 2)
        write(*arguments)

    monkeypatch.setattr(OutputFile, "write", cut)
    status, _, err = run(cli, "log.jsonl", text, "-o", "out")
    assert (status, "changed while it was read" in err) == (2, True)


@pytest.mark.parametrize("bug", [TypeError, ValueError, ZeroDivisionError, RecursionError])
@pytest.mark.parametrize("step", ["the vote", "the grading"])
def test_an_exception_of_any_type_fails_its_record_alone(cli, monkeypatch, bug, step):
    owner, name = (estimation, "ballot_of") if step == "the vote" else (Gold, "accepts")
    original = getattr(owner, name)

    def broken(*arguments, **keywords):
        if "Answer: 13" in str(arguments):
            raise bug("unlucky")
        return original(*arguments, **keywords)

    monkeypatch.setattr(owner, name, broken)
    records = "\n".join(json.dumps({"paths": [f"Answer: {n}"], "gold": 4}) for n in (4, 13, 5))
    assert run(cli, "log.jsonl", records, "-o", "out")[0] == 1
    lines = [json.loads(line) for line in Path("out").read_text().splitlines()]
    assert [line["status"] for line in lines] == ["ok", "error", "ok"]
    assert f"{bug.__name__}: unlucky" in lines[1]["error"]


def test_only_the_text_measures_that_were_asked_for_are_computed(monkeypatch):
    monkeypatch.setattr(np.linalg, "eigh", None)
    replies = [f"Answer: {i}" for i in range(4096)]
    found = score_completion(replies, measures=["semantic_entropy", "eigv"]).measures
    assert found == pytest.approx({"semantic_entropy": math.log(4096), "eigv": 4096})
    found = score_completion(replies[:99], measures=["degree"], similarity="jaccard").measures
    assert found == pytest.approx({"degree": 1 - 1 / 99})


@pytest.mark.filterwarnings("always")
def test_a_files_name_is_shown_as_text(cli):
    Path("a\x1b[2J.csv").write_bytes(b'paths\n"[""Caf\xe9""]"')
    err = cli("run", "a\x1b[2J.csv", "--no-model")[2]
    assert ("Windows-1252" in err, "\x1b[2J" in err) == (True, False)


@pytest.mark.parametrize("finished", ["stop", "STOP", " stop ", ""])
def test_only_a_sample_that_was_cut_off_loses_its_vote(cli, finished):
    samples = [("The answer is 1", "length")] * 2 + [("The answer is 18", finished)]
    choices = [{"text": text, "finish_reason": reason} for text, reason in samples]
    assert score_completion(choices).answer == "18"
    table = "qid,response,Finish Reason\n" + "".join(f"a,{x},{why}\n" for x, why in samples)
    _, (line,), _ = run(cli, "t.csv", table, "--group-by", "qid")
    assert [path["answer"] for path in line["paths"]] == [None, None, "18"]


def test_choices_are_a_records_paths_for_a_model_too(cli, folder):
    records = [{"question": "Why?", "choices": some} for some in (CHOICES, ["red", "blue"])]
    Path("in.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    _, out, err = cli(
        "run", "in.jsonl", "--model", folder, "--n-paths", "1", "--max-new-tokens", "2"
    )
    given, sampled = map(json.loads, out.splitlines())
    assert [path["answer"] for path in given["paths"]] == ["18", "18", "12", None]
    assert (sampled["settings"]["mode"], "`choices` does not hold" in err) == ("ask", True)


def test_votes_alone_are_evaluated_and_calibrated_and_the_policy_knows_it(cli):
    rng, records = np.random.default_rng(0), []
    for votes in rng.integers(3, 9, 600).tolist():
        paths = ["Answer: 1"] * votes + [f"Answer: {2 + i}" for i in range(8 - votes)]
        records.append({"paths": paths, "gold": int(votes > 5 or rng.random() < 0.3)})
    run(cli, "in.jsonl", "".join(json.dumps(r) + "\n" for r in records), "-o", "out.jsonl")
    measures = json.loads(cli("eval", "out.jsonl", "--json", "--report", "r.html")[1])["measures"]
    assert (list(measures), measures["vote_share"]["auroc"] > 0.8) == (["vote_share"], True)
    assert cli("calibrate", "out.jsonl", "-o", "policy.json")[::2] == (0, "")
    policy = Policy.load("policy.json")
    decided = [
        score_completion(["Answer: 1"] * n + ["Hm,"] * (8 - n), policy=policy) for n in (8, 3)
    ]
    assert [estimate.abstain for estimate in decided] == [False, True]
    with pytest.raises(ValueError, match="fitted with logprobs=False"):
        score_completion(CHOICES * 2, policy=policy)
    with pytest.raises(ValueError, match="fitted with no model and cannot be applied with a local"):
        Scorer(tiny_writer(tiny_tokenizer()), tiny_tokenizer(), policy=policy)


def test_it_imports_no_torch():
    command = [sys.executable, "-X", "importtime", "-m", "pyuqfast", "run", "-", "--no-model"]
    result = subprocess.run(command, input=json.dumps(RESPONSE), capture_output=True, text=True)
    assert json.loads(result.stdout)["answer"] == "18"
    assert not any(name in result.stderr for name in ("torch", "transformers"))
