"""Ratings, labels and wordings that are easily misread. The cases are model-labelled."""

import math

import pytest

from pyuqfast import extract_answer, score_completion, vote
from tests.logged_replies import choice

RATINGS = list("12345")
A_FOUR = ("4", 0.6, [("3", 0.3), ("5", 0.1)])


@pytest.mark.parametrize(
    ("reply", "options", "answer"),
    [
        ('{"reason": "It has 2 slips", "score": 4}', {"labels": RATINGS}, "4"),
        ("The answer is clear and complete.\nScore: 5", {"labels": RATINGS}, "5"),
        ('{"why": "the <think> tag is left open", "answer": 3}', {}, "3"),
        ("The answer is B. If friction were ignored, the answer would be C.", {}, "B"),
        ("Answer: \u22121", {"labels": ["-1", "0", "1"]}, "-1"),
        (
            "The student's answer is correct in form but wrong in value.\nVerdict: incorrect",
            {"labels": ["correct", "incorrect"]},
            "incorrect",
        ),
    ],
)
def test_a_remark_beside_the_verdict_is_not_read_for_it(reply, options, answer):
    assert extract_answer(reply, **options) == answer


@pytest.mark.parametrize(
    ("reply", "options"),
    [
        ("Answer: non-toxic", {"labels": ["toxic", "safe"]}),
        ("Answer: Not (B), but (D)", {"answer_type": "choice"}),
        ("The answer is 4. Wait, I made a mistake: it is 5.", {}),
        ("The answer is 4? No, 5.", {}),
        ("The answer is 4.\n\nCorrection: 5.", {}),
    ],
)
def test_the_rules_leave_a_denied_or_retracted_answer_unread(reply, options):
    assert extract_answer(reply, **options) is None


def test_a_denied_label_casts_no_vote_for_it():
    replies = ["Answer: Not relevant", "Answer: Not relevant", "Answer: irrelevant"]
    assert score_completion(replies, labels=["relevant", "irrelevant"]).answer == "irrelevant"


def test_a_score_is_read_at_its_own_token_and_not_in_the_reason():
    reply = choice('{"reason":"It has ', "4", ' slips","score":', A_FOUR, "}")
    assert score_completion([reply], labels=RATINGS).mean == pytest.approx(0.6)


def test_the_expected_rating_of_a_log_weighs_the_listed_ratings():
    expected = score_completion([choice(A_FOUR)], labels=RATINGS).expected
    assert expected == pytest.approx(4 * 0.6 + 3 * 0.3 + 5 * 0.1)


@pytest.mark.parametrize(
    ("answers", "share"),
    [
        (["Hudson's Bay", "Hudson\u2019s Bay"], 1),
        (["$18", "$18 per day", "18 dollars a day", "18"], 1),
        (["3 bolts", "3 bolts of fiber", "3"] * 2 + ["4"] * 3, 6 / 9),
    ],
)
def test_wordings_that_agree_share_a_vote(answers, share):
    assert vote(answers).share == pytest.approx(share)


def test_geminis_client_gives_its_log_in_snake_case():
    logprobs = {"The answer is": -0.1, " 18": -0.5, ".": -0.01}
    tokens = [{"token": text, "log_probability": x} for text, x in logprobs.items()]
    candidate = {
        "content": {"role": "model", "parts": [{"text": "The answer is 18."}]},
        "finish_reason": "STOP",
        "logprobs_result": {
            "chosen_candidates": tokens,
            "top_candidates": [{"candidates": [token]} for token in tokens],
        },
    }
    estimate = score_completion({"candidates": [candidate] * 2, "model_version": "g"})
    assert estimate.mean == pytest.approx(math.exp(-0.51), abs=0.02)


def test_the_commentary_of_a_response_is_not_its_answer():
    output = [
        {"type": "message", "phase": phase, "content": [{"type": "output_text", "text": text}]}
        for phase, text in [("commentary", "One moment."), ("final_answer", "Paris")]
    ]
    assert score_completion([{"status": "completed", "output": output}] * 2).answer == "paris"
