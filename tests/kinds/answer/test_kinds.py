"""Every kind of short answer. All the cases are model-labelled."""

import itertools
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pyuqfast import Estimate, extract_answer, text_measures, vote
from pyuqfast import Path as Reasoning
from pyuqfast.kinds.answer import equality
from pyuqfast.kinds.answer.extract import Extractor
from pyuqfast.kinds.answer.grading import Gold

LINES = (Path(__file__).parents[2] / "data" / "answer_kinds.jsonl").read_text("utf-8").splitlines()
CASES = [*map(json.loads, LINES)]


def box(formula):
    return f"So $\\boxed{{{formula}}}$."


PAIRS = [(case["a"], case["b"], case["same"]) for case in CASES if "a" in case]
PAIRS += [
    (box(a), box(b), False)
    for a, b in [
        (r"1 \pm \sqrt{19}", "1"), ("52_8", "52"), ("(3, 4)", "(4, 3)"), (r"0.\overline{3}", "0"),
        ("2(x+1)", "2"), ("3:4", "3:5"), (r"x \le 5", r"x \ge 5"), ("x >= 5", "5"), ("2 k", "2"),
        (r"\frac{a}{b}c", r"\frac{a}{bc}"), (r"\frac{x+1}{2}", "x+1/2"), ("x^{2}3", "x^{23}"),
        ("|a - b| + c", "|a + c| - b"), (r"\frac{1}{2x}", r"\frac12 x"), ("2^{10}", "2"),
        ("R+r", "2r"),
        (r"(-\infty, 0) \cup (1, 2)", r"(-\infty, 0) \cup (1, 3)"), (r"\{1, 2\}", r"\{1, 3\}"),
        (r"\sqrt[3]{2}", r"\sqrt{2}"), ("(a, b)", "(a, c)"), ("10!", "10"), (r"2\pi", "2"),
        (r"\frac{3}{4}\pi", r"\frac{3}{4}"), ("x^2 = 4", "4"), ("-x + 1", "x - 1"), ("5/x", "5"),
    ]
]  # fmt: skip
PAIRS += [
    (box(a), box(b), True)
    for a, b in [
        (r"\frac{\sqrt{3}}{2}", r"\sqrt3/2"), (r"1+\sqrt{2}", r"\sqrt 2 + 1"), ("-3 + 2i", "2i-3"),
        (r"\left[ 0, \tfrac12 \right)", "[0,0.5)"), (r"x \leq 5", "x<=5"), ("2π", r"2 \pi"),
        (r"\frac{x+1}{2}", "(1 + x)/2"), ("x=2 and y=5", "x = 2, y = 5"),
        ("x^2+2x+1", "1+2x+x^{2}"),
    ]
]  # fmt: skip
PAIRS += [
    (f"The answer is {a}.", f"The answer is {b}.", False)
    for a, b in [
        ("2024-01-05", "2024-05-01"), ("5 hours and 30 minutes", "5 hours and 10 minutes"),
        ("Lt. Dan", "Lt. Uhura"), ("B. subtilis", "B. cereus"), ("C++", "C#"), ("$7!$", "7"),
        ("between 2 and 4", "between 2 and 5"), ("A and C", "A and D"), ("10-15", "10-20"),
    ]
]  # fmt: skip


@pytest.mark.parametrize("answer_type", ["auto", "math"])
@pytest.mark.parametrize(("a", "b", "same"), PAIRS, ids=lambda value: str(value)[-24:])
def test_two_replies_share_a_vote_only_if_their_answers_are_the_same(a, b, same, answer_type):
    answers = [extract_answer(text, answer_type=answer_type) for text in (a, b)]
    assert None not in answers
    assert (answers[0] == answers[1]) == same
    assert len(vote(answers, answer_type=answer_type).counts) == (1 if same else 2)


TEXTS = [(case["text"], case["answer_type"], case["answer"]) for case in CASES if "text" in case]
TEXTS += [
    ("The answer is ３．５", "auto", "3.5"),
    ("The answer is 1，250。", "auto", "1250"),
    ('{"answer": 4, "why": "Some say the answer is 5."}', "auto", "4"),
    ('{\n  "final_answer": "\\u5317\\u4eac"\n}', "auto", "北京"),
    ('{"Answer": "\\\\frac{1}{4}"}', "auto", "0.25"),
    ('{"answer": "\\frac{1}{4}"}', "auto", "0.25"),
    ("{'answer': 'Paris'}", "auto", "paris"),
    ('{"answer": true}', "auto", "true"),
    ('{"answer": ["D", "B"]}', "choice", "B, D"),
    ('{"answer": null}', "auto", None),
    ('{"answer": "Par', "auto", None),
    ("<answer>\nMark Twain\n</answer>", "auto", "mark twain"),
    ("Mark Twain", "auto", "mark twain"),
    ("Yes.", "auto", "yes"),
    ("carbon dioxide", "text", "carbon dioxide"),
    ("Who knows", "auto", None),
    ("$\\sqrt{2}$", "auto", "\\sqrt{2}"),
    ("B. It is the only metal.\nThe others are not.", "choice", "B"),
    ("A. Glass\nB. Oak", "choice", None),
    ("The answer is B. Oak", "auto", "B"),
    ("The answer is B-52.", "auto", "b-52"),
    ("Answer: Let us work through it.\nFirst, the wire has", "auto", None),
    ("Answer: The wire is cut twice.\nSo each part has", "auto", None),
    ("Answer: Let It Be\nThat was their last album.", "auto", "let it be"),
    *(
        (box(x), "number", None)
        for x in (r"1 \pm \sqrt{19}", "(3, 4)", "52_8", r"\sqrt{2}", r"\pm 8")
    ),
]


@pytest.mark.parametrize(("text", "answer_type", "expected"), TEXTS, ids=lambda v: ascii(v)[:30])
def test_forms(text, answer_type, expected):
    assert extract_answer(text, answer_type=answer_type) == expected


@pytest.mark.parametrize(
    ("text", "cue", "expected"),
    [
        ("答案是：北京", "答案是", "北京"),
        ("所以答案是４２个。", "答案是", "42"),
        ("答案：B。", "答案：", "B"),
        ("Réponse\u00a0: Genève.", "Réponse", "genève"),
        ("ответ: Москва", "Ответ", "москва"),
        ('{"city": "Rome", "n": 3}', "city", "rome"),
    ],
)
def test_a_cue_in_any_language(text, cue, expected):
    assert extract_answer(text, cue=cue) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("The answer is refund.", "Refund"),
        ("The answer is **REFUND STATUS**.", "Refund status"),
        ("Answer: tech support, because it crashes", "tech_support"),
        ("The answer is the Refund team.", None),
        ('{"category": "not sure", "score": 1}', "not sure"),
        ("The answer is not sure.", "not sure"),
        ("Refund status", "Refund status"),
        ("It is about money.\n\nRefund", "Refund"),
        ("The answer is Refunds.", None),
        ("The answer is not Refund.", None),
        ("The answer is Refund or tech_support.", None),
        ("They want a refund, I think.", None),
    ],
)
def test_labels(text, expected):
    labels = ["Refund", "Refund status", "tech_support", "not sure"]
    assert extract_answer(text, labels=labels) == expected


@pytest.mark.parametrize(
    "labels",
    [["a"], "ab", ["a", "A"], ["a b", "a_b"], ["a", ""], ["a", 1], [*map(str, range(257))]],
)
def test_bad_labels_are_refused(labels):
    with pytest.raises((TypeError, ValueError), match=r"label|list"):
        extract_answer("", labels=labels)


def test_a_question_with_options_makes_an_initial_a_choice():
    extractor = Extractor().for_prompt("", "Which?\nA. nucleus\nB. virus")
    assert extractor.find("The answer is B. virus").answer == "B"


def test_a_number_keeps_its_unit_only_beside_another_unit():
    assert vote(["5 km", "5 kilometres", "5", "6 miles"]).counts == {"5": 3, "6": 1}
    assert vote(["5 km", "5km", "5 miles", "5"]).counts == {"5 km": 3, "5 miles": 1}
    assert vote(["300 AD", "300 BC", "300 BCE"]).counts == {"300 BC": 2, "300 AD": 1}


def test_text_measures_compare_answers_when_they_are_given_those():
    replies = [f"{steps}. The answer is 84." for steps in ("12 * 7", "70 + 14", "7 * 12")]
    assert [text_measures(t)["num_sets"] for t in (replies, map(extract_answer, replies))] == [3, 1]


@pytest.mark.parametrize(
    ("reply", "gold", "answer_type", "right"),
    [
        ("Samuel Clemens", ["Mark Twain", "Samuel Clemens"], "auto", True),
        ("Mark Clemens", ["Mark Twain", "Samuel Clemens"], "auto", False),
        ("the Beatles", "Beatles", "auto", True),
        ("Sao Paulo", "São Paulo", "text", True),
        ("мой", "мои", "text", False),
        ("5 km", 5, "auto", True),
        ("5", "5 km", "auto", True),
        ("5 miles", "5 km", "auto", False),
        ("300 AD", "300 BC", "number", False),
        (r"$\frac{1}{\sqrt{2}}$", r"\frac{\sqrt2}{2}", "math", True),
        (r"$\frac{1}{\sqrt{2}}$", r"\frac{\sqrt2}{2}", "auto", False),
        ("0.3333333", r"\frac13", "math", False),
    ],
)
def test_grading(reply, gold, answer_type, right):
    text = f"The answer is {reply}."
    answer = extract_answer(text, answer_type=answer_type)
    estimate = Estimate(
        answer=answer, paths=(Reasoning(text=text, answer=answer, logprob=0, status="ok"),)
    )
    assert Gold(gold, Extractor(answer_type)).accepts(estimate) == right


def test_equal_formulas_share_a_vote_in_any_order_and_any_thread():
    answers = ["(x+1)^2", "x^2+2x+1", r"\sqrt{8}", r"2\sqrt{2}", r"2\sqrt2"]
    orders = list(itertools.permutations(answers))[::17]
    with ThreadPoolExecutor(4) as pool:
        votes = list(pool.map(lambda order: vote(order, answer_type="math").counts, orders))
    assert votes == [{r"2\sqrt{2}": 3, "(x + 1)^2": 2}] * len(orders)


def test_a_hostile_formula_costs_one_time_limit_and_spoils_no_other(monkeypatch):
    late, ask = [], equality._Worker.ask
    monkeypatch.setattr(equality._Worker, "ask", lambda *a: late.append(ask(*a)) or late[-1])
    answers = ["9^{9^{9^{9^9}}}", r"\sqrt{12}", r"2\sqrt{3}", "5", "x + 1"]
    with pytest.warns(RuntimeWarning, match="takes too long"):
        assert sorted(vote(answers, answer_type="math").counts.values()) == [1, 1, 1, 2]
    assert late.count(None) == 1


PARTS = [r"\frac", r"\sqrt", r"\pm", r"\text{", r"\left", "and", "pi", *'{}()[]^_+-/=,.!$ 012xy"\\']


@given(
    st.lists(st.sampled_from(PARTS), max_size=20).map("".join),
    st.sampled_from([box, '{{"answer": "{}"}}'.format, str]),
)
def test_any_formula_gives_a_span_inside_its_text_or_nothing(formula, form):
    found = Extractor().find(text := form(formula), ended=True)
    assert found is None or (found.answer and 0 <= found.start < found.end <= len(text))


TERMS = st.lists(
    st.tuples(
        st.sampled_from("+-"), st.sampled_from(["x", "2y", "x^2", r"\sqrt{3}", r"\frac{x}{5}"])
    ),
    min_size=2,
    max_size=4,
)


@given(TERMS, TERMS)
def test_sums_are_the_same_exactly_when_their_terms_are(first, second):
    a, b, backwards = (
        extract_answer(box(" ".join(itertools.chain(*t)))) for t in (first, second, first[::-1])
    )
    assert a == backwards
    assert (a == b) == (sorted(first) == sorted(second))
