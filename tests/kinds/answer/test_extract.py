import json
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pyuqfast import extract_answer, vote
from pyuqfast.kinds.answer.extract import Extractor
from pyuqfast.kinds.answer.grading import read_gold

# Model-labelled, as are the cases below.
LINES = (Path(__file__).parents[2] / "data" / "answers.jsonl").read_text("utf-8").splitlines()
TYPES = ["auto", "number", "choice", "text"]


@pytest.mark.parametrize("case", [*map(json.loads, LINES)], ids=lambda case: case["text"][:40])
def test_labelled_cases(case):
    found = extract_answer(case["text"], answer_type=case["answer_type"])
    assert found == case["answer"]


@pytest.mark.parametrize("answer_type", ["auto", "number"])
@pytest.mark.parametrize(
    ("spelling", "expected"),
    [
        ("-$1,250.50", "-1250.5"),
        ("$-3", "-3"),
        ("negative 4", "-4"),
        ("+7", "7"),
        ("-0.0", "0"),
        ("007", "7"),
        ("€12", "12"),
        ("Rs. 1,25,000", "125000"),
        ("1 000 000", "1000000"),
        (r"\$10{,}000", "10000"),
        ("$18$", "18"),
        (r"$\frac{1}{3}$", "1/3"),
        (r"\(-\dfrac{3}{4}\)", "-0.75"),
        (r"2\frac12", "2.5"),
        ("2½", "2.5"),
        ("2 and a half", "2.5"),
        ("1.5e3", "1500"),
        (r"3 \times 10^{-2}", "0.03"),
        ("$2 billion", "2000000000"),
        ("twenty-one", "21"),
        ("two hundred and five", "205"),
        ("a thousand", "1000"),
        ("two thirds", "2/3"),
        ("5km", "5"),
        ("60 km/h", "60"),
        ("45°", "45"),
        (r"12 \text{ cm}", "12"),
        ("about 12", "12"),
        ("x = 5", "5"),
        ("3 * 4 = 12 apples", "12"),
        ("$5 + $3 = $8", "8"),
        ("12 (3 x 4 = 12)", "12"),
        ("12, because 3 * 4 = 12", "12"),
        ("12 apples in 3 boxes", "12"),
        ("that Dave has 2 tickets left", "2"),
        ("1/2 or 0.5", "0.5"),
        ("5 or 6", None),
        ("not 5", None),
    ],
)
def test_numbers(answer_type, spelling, expected):
    assert extract_answer(f"So the answer is {spelling}.", answer_type=answer_type) == expected


@pytest.mark.parametrize("answer_type", ["auto", "number"])
@pytest.mark.parametrize(
    "text",
    [
        "**Answer:** 42",
        "**Final Answer**: 42",
        "**The answer is 42.**",
        "### Final Answer\n42",
        "THE ANSWER IS: 42!",
        "The answer is:\n\n42\n\nI hope that 1 line helps.",
        "The answer to the question would be 42",
        "answer = 42",
        "<answer> 42 </answer>",
        r"The final answer is $\boxed{42}$. I hope it is correct.",
        r"\boxed{\text{42}}",
        r"\boxed{x = 42}",
        "The answer is 42.\n#### Step 3: check",
        "A: Let us take 6 and 7.\nThe answer is 42.",
        "Question: what is 6 * 7?\nThe answer is 42.\nQuestion: and 1 + 1?\nThe answer is 2.",
        "<think>The answer is 7.</think>The answer is 42.",
        "The answer is 42. Or is it? The answer is",
        "The answer is 42. I hope this answer is helpful.",
        "The answer is 42.\r\nThank you.",
    ],
)
def test_cues(answer_type, text):
    assert extract_answer(text, answer_type=answer_type) == "42"


@pytest.mark.parametrize(
    ("text", "answer_type", "expected"),
    [
        ("The answer is option B.", "auto", "B"),
        ("The answer is **(d)** 15", "auto", "D"),
        ("The answer is B. 42 km", "auto", "B"),
        ("The correct option is A because it fits.", "choice", "A"),
        (r"\boxed{\text{C}}", "auto", "C"),
        ("The answer is 42 km (C).", "choice", "C"),
        ("The answer is B or C.", "choice", None),
        ("The answer is (A) 12 or (C) 15.", "choice", None),
        ("The answer is I think unclear.", "choice", None),
        ("The answer is Because.", "choice", None),
        ("A: 12\nB: 15", "auto", None),
        ("The answer is A Tale of Two Cities.", "auto", "a tale of two cities"),
        ("The answer is C. S. Lewis. He wrote it.", "auto", "c. s. lewis"),
        ("The answer is vitamin C. It is in lemons.", "auto", "vitamin c"),
        ("The answer is Apollo 11.", "auto", "apollo 11"),
        ("The answer is One Direction.", "auto", "one direction"),
        ("The answer is 4 July 1776.", "auto", "4 july 1776"),
        ("The answer is 3:30 pm.", "auto", "3:30 pm"),
        ("The answer is 2x + 1.", "auto", "2x + 1"),
        ("The answer is No, it sinks.", "auto", "no"),
        ("The answer is Paris, because it is the capital.", "text", "paris"),
        ("**The answer is Paris**", "auto", "paris"),
        ("The answer is “Straße”.", "text", "strasse"),
        ("The answer is as follows:\nsteps", "auto", None),
        ("The answer is 3,5.", "number", None),
        ("The answer is 1/0.", "number", None),
        ("The answer is 3 + 4.", "number", None),
        ("It is 9. The answer is unknown.", "number", None),
        ("We get 9 - 4", "number", None),
        ("The answer is " + "9" * 5000, "auto", None),
    ],
    ids=lambda value: str(value)[:40],
)
def test_other_kinds(text, answer_type, expected):
    assert extract_answer(text, answer_type=answer_type) == expected


def test_a_cue_of_the_users_replaces_the_built_in_ones():
    assert extract_answer("Result (x): 4\nThe answer is odd.", cue="Result (x):") == "4"
    assert extract_answer("The answer is 5.", cue="Result") is None


@pytest.mark.parametrize(
    ("text", "kept"),
    [
        ("The answer is 1", None),
        ("The answer is 1.", None),
        ("The answer is 14 - 2", None),
        ("The answer is St. L", None),
        ("Answer: Janet has 16 eggs. She", None),
        ("#### Step one\n", None),
        ("<think>The answer is 1. But", None),
        ("The answer is 1.5. So", "The answer is 1.5."),
        ("#### 3\n", "#### 3"),
        (r"so \boxed{\frac{1}{2}} is", r"so \boxed{\frac{1}{2}}"),
    ],
)
def test_an_answer_is_complete_only_when_no_more_text_could_change_it(text, kept):
    found = Extractor().find(text)
    assert (text[: found.complete_at] if found and found.complete_at else None) == kept


@given(st.fractions(max_denominator=10**6), st.sampled_from(["{}", "${}", "**{}** cups"]))
def test_a_fraction_keeps_its_exact_value(value, form):
    assert Fraction(extract_answer("Answer: " + form.format(value))) == value


@given(st.integers(-(10**30), 10**30))
def test_separators_and_trailing_zeros_do_not_matter(value):
    assert extract_answer(f"The answer is {value:,}.00.") == str(value)


PARTS = ["The answer is", "\\boxed{", "\\frac", "A:", "####", "<think>", "</think>", "Q:", " or "]
PARTS += ["<answer>", "</answer>", "one", " hundred", *'{}()*$.,/-="\n 0123AbİK½²٣e']


@given(st.lists(st.sampled_from(PARTS), max_size=25).map("".join), st.sampled_from(TYPES))
def test_any_text_gives_a_span_inside_it_or_nothing(text, answer_type):
    found = Extractor(answer_type).find("Answer: " + text, ended=True)
    assert found is None or (found.answer and 0 <= found.start < found.end <= len(text) + 8)


def test_numbers_normalise_in_a_worker_thread():
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(extract_answer, "Answer: 1/4").result() == "0.25"


@pytest.mark.parametrize(
    ("gold", "expected"),
    [(5.0, "5"), (1e-7, "0.0000001"), ("1,000", "1000"), ("2 + 1 = 3\n#### 3", "3"), ("b", "B")],
)
def test_gold_is_a_value_or_a_worked_solution(gold, expected):
    assert read_gold(gold, Extractor()).answer == expected


@pytest.mark.parametrize(
    ("answers", "winner", "share", "tied"),
    [
        (["$7.00", "7", "7 dollars", "8", "8"], "7", 0.6, False),
        (["A", "(A)", "C"], "A", 2 / 3, False),
        ([None, None, 5], "5", 1 / 3, False),
        (["b c", "a c"], "a c", 0.5, True),
        ([None, ""], None, 0, False),
        ([], None, 0, False),
    ],
)
def test_votes(answers, winner, share, tied):
    for order in answers, answers[::-1]:
        result = vote(order)
        assert (result.answer, result.share, result.tied) == (winner, share, tied)


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="answer_type must be one of"):
        extract_answer("", answer_type="integer")
    with pytest.raises(TypeError, match="text must be a string"):
        extract_answer(None)
    with pytest.raises(TypeError, match="not one string"):
        vote("778")
