"""A cue with a whole value stands, unless something takes it back or rivals it. Model-labelled."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pyuqfast import extract_answer, score_completion
from pyuqfast.kinds.answer.extract import Extractor
from tests.logged_replies import choice

FIVE = [*"12345"]
TEN = [str(number) for number in range(1, 11)]
VERDICTS = ["PASS", "FAIL"]


@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        ("The answer is 18 dollars. She sells 9 eggs.", "18"),
        ("The answer is 18. It costs 9 dollars.", "18"),
        ("The answer is 18. Its factors are 2, 3, 9.", "18"),
        ("The answer is 12.\n\nCheck: 12 / 4 = 3.", "12"),
        ("The answer is 1,200.\nVerify: 1,200 - 200 = 1000.", "1200"),
        ("The answer is Paris. Its river is Seine.", "paris"),
        ("The answer is 18. Recompute: 9 * 2 + 2 = 20.", None),
        ("The answer is 18. So she makes 20 dollars.", None),
        ("The answer is 18. Make that 20.", None),
        ("The answer is 48.\nuser\nWhat is 2 + 2?\nassistant\nThe answer is 4.", "48"),
        ("The answer is 48.\r\n\r\nHuman\r\nAnd 2 + 2? The answer is 4.", "48"),
        ("The answer is 48.user\n\nAnd 2 + 2? The answer is 4.", "48"),
        ("The answer is\nuser\n\nThat is the role.", "user"),
        ("The answer is I don't know.", None),
    ],
)
def test_only_a_retraction_takes_an_answer_back(reply, answer):
    assert extract_answer(reply) == answer


@pytest.mark.parametrize(
    ("reply", "labels", "answer"),
    [
        ('{"score": 8.0}', TEN, "8"),
        ("Score: 8.00/10", TEN, "8"),
        ("Score: 3 - good", FIVE, "3"),
        ("Score: 3-4", ["1-2", "3-4"], "3-4"),
        ('{"score": 2, "reason": "The answer is 8"}', TEN, "2"),
        ("Step 1: 3\nThe answer is 8", TEN, "8"),
        ("Verdict: PASS - the tests do not fail.", VERDICTS, "PASS"),
        ("Verdict: PASS, no wait, FAIL", VERDICTS, None),
        ("Verdict: PASS (I mean FAIL)", VERDICTS, None),
        ("Verdict: PASS. Scratch that, FAIL.", VERDICTS, None),
        ("Answer: İade", ["İade", "Kargo"], "İade"),
        ("Answer: STRASSE", ["Straße", "Platz"], "Straße"),
        ("Answer: cafe\u0301", ["café", "bar"], "café"),
        ("Answer: sıra", ["sira", "sıra"], "sıra"),
    ],
)
def test_a_label_is_read_as_people_write_it(reply, labels, answer):
    assert extract_answer(reply, labels=labels) == answer


@pytest.mark.parametrize(
    ("reply", "labels"),
    [
        ("Score: 3 - 4", FIVE),
        ("Score: 3 to 4", FIVE),
        ("The answer is 3–4.", FIVE),
        ("Score: 10/100", TEN),
        ("Score: 4 (out of 10)", FIVE),
        ("Score: 2\nReason: The correct answer is 8, and the reply says 6.", TEN),
        ("Score: 1\nReason: the candidate wrote \\boxed{7}, and the truth is 12.", TEN),
        ("Reason: The correct answer is 8.\n**Score:** 2", TEN),
    ],
)
def test_neither_a_rule_nor_a_model_picks_one_of_two_ratings(reply, labels):
    assert extract_answer(reply, labels=labels) is None
    assert Extractor(labels=labels).is_hedged(reply)


@pytest.mark.parametrize(
    ("place", "expected"),
    [
        (("2", 0.6, [("1", 0.3), ("10", 0.1)]), 2 * 0.6 + 1 * 0.3 + 10 * 0.1),
        (("9", 0.6, [("1", 0.3), ("10", 0.1)]), 9 * 0.6 + 1 * 0.3 + 10 * 0.1),
        (("2", 0.7, [("1", 0.3)]), 2 * 0.7 + 1 * 0.3),
        (("9", 0.7, [("1", 0.3)]), 9 * 0.7 + 10 * 0.3),  # from a tokenizer that splits digits
    ],
)
def test_a_listed_token_counts_for_one_rating(place, expected):
    assert score_completion([choice(place)], labels=TEN).expected == pytest.approx(expected)


def test_a_log_whose_probabilities_add_up_to_more_than_one_is_refused():
    with pytest.raises(ValueError, match=r"add up to 1\.30"):
        score_completion([choice(("2", 0.9, [("1", 0.4)]))], labels=TEN)


@given(st.sampled_from(["3", "0", " million", ",000", "/7"]), st.sampled_from([300, 1500, 9000]))
def test_a_number_that_never_ends_raises_nothing(piece, count):
    reply = f"It is 1.{piece * count} long.\nSo there are 12 of them. The answer is 12."
    assert extract_answer(reply) == "12"
    assert Extractor("number").numbers(reply)[-1].answer == "12"
    assert extract_answer(f"The answer is 7. The rope is 1{piece * count} long") == "7"
