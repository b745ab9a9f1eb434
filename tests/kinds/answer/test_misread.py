"""Two replies share a vote only if nothing that was dropped from them tells them apart.

All the cases are model-labelled.
"""

import json
from pathlib import Path

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from pyuqfast import extract_answer, score_completion, vote
from pyuqfast.kinds.answer.extract import Extractor

LINES = (Path(__file__).parents[2] / "data" / "misread.jsonl").read_text("utf-8").splitlines()
CASES = [*map(json.loads, LINES)]


def said(answer):
    return f"The answer is {answer}."


def box(answer):
    return f"So we get $\\boxed{{{answer}}}$."


def pairs(form, same, text):
    """Each line has two answers, with a bar between."""
    lines = (line.strip().split(" | ") for line in text.strip().splitlines())
    return [(form(a), form(b), same) for a, b in lines]


PAIRS = [(case["a"], case["b"], case["same"]) for case in CASES if "a" in case]
PAIRS += pairs(
    said,
    False,
    """
    at least 5 | 5
    more than 10 | fewer than 10
    under 21 | over 21
    up to 8 | 8
    no more than 3 | no less than 3
    65 and over | 65 and under
    5 or more | 5
    18+ | 18
    before 1900 | after 1900
    an increase of 20% | a decrease of 20%
    that it rose by 4 | that it fell by 4
    x = 5 | y = 5
    3 units left | 3 units right
    3 left | 3 right
    15% higher | 15% lower
    40°N | 40°S
    2 m/s upward | 2 m/s downward
    5 (north) | 5 (south)
    **5** north | **5** south
    9 m² | 9 m³
    12 feet | 12 square feet
    8 cubic inches | 8 square inches
    $20 a week | $20 a month
    $5 | €5
    $5 | 5 cents
    9.8 m/s | 9.8 m/s^2
    5 mW | 5 MW
    64 MB | 64 Mb
    6' | 6"
    5 thousandths | 5
    3 dozen | 3
    4 factorial | 4
    2 squared | 2
    7 remainder 1 | 7 remainder 2
    7 R2 | 7
    3 out of 4 | 3 out of 5
    $5k | $5M
    1-propanol | 1-propanal
    2,4-dinitrophenol | 2,4-dichlorophenol
    5 Elm Road | 5
    221B Baker Street | 221B Abbey Road
    12 Angry Men | 12 Monkeys
    1 : 2 | 1 : 3
    2⁵ | 2⁶
    2⁵ | 2
    17₈ | 17₉
    3 + √2 | 3 - √2
    5 log(2) | 5
    3 sin(x) | 3
    2 pi | 2
    ca. 300 | ca. 400
    c. 800 BC | c. 900 BC
    Prof. Plum | Prof. Moriarty
    **Paris**, Texas | **Paris**, France
    "Springfield" (Ohio) | "Springfield" (Oregon)
    """,
)
PAIRS += pairs(
    said,
    True,
    """
    about 12 | 12
    12 apples | 12 apples in total
    12 apples | 12 apples left
    12 apples | **12 apples**
    12 apples | 12
    $7 | 7 dollars
    $7.00 | $7$
    20% | 20 percent
    5 km | 5 kilometers
    12 km (3 x 4 = 12) | 12 km
    5 tenths | 0.5
    3 × 10⁸ | 3e8
    Dr. Watson | Dr Watson
    St Louis | St. Louis
    "Paris" | Paris
    3 : 4 | 3:4
    Caf\u00e9 | Cafe\u0301
    """,
)
PAIRS += pairs(
    box,
    False,
    r"""
    5 \text{ m}^2 | 5 \text{ m}
    4\text{ m/s} | 4\text{ m/h}
    5\text{ million} | 5\text{ billion}
    A-a | a-A
    M/m | m/M
    2R | 2r
    T_1 | t_1
    10^{-20} | 10^{-21}
    \frac{1}{3^{40}} | \frac{1}{3^{41}}
    y' | y''
    3m | 3s
    mg | mh
    5\,x | 5
    2\;i | 2
    n! + 1 | n! - 1
    n! | n
    (n-1)! + 1 | (n-1)! - 1
    x^2 | x³
    """,
)
PAIRS += pairs(
    box,
    True,
    r"""
    a³ | a^3
    x_1 | x₁
    0.1\overline{6} | \frac16
    0.\overline{142857} | 1/7
    ∅ | \emptyset
    \{\} | \emptyset
    x \leqslant 2 | x \le 2
    \color{red}{x+1} | x+1
    \boldsymbol{x+1} | x+1
    45^\circ | 45°
    1\;000 | 1000
    """,
)
PAIRS += [
    ('{"answer": "007"}', '{"answer": "7"}', False),
    ('{"answer": "5 Elm Road"}', '{"answer": "5 Oak Road"}', False),
    (r"$x = \boxed{2}$ or $x = \boxed{3}$.", r"$x = \boxed{1}$ or $x = \boxed{3}$.", False),
    (
        r"It is \boxed{3} wide and \boxed{4} high.",
        r"It is \boxed{2} wide and \boxed{4} high.",
        False,
    ),
    (r"From $\boxed{1}$ to $\boxed{9}$.", r"From $\boxed{2}$ to $\boxed{9}$.", False),
    ("दिल", "दाल", False),
]


@pytest.mark.parametrize(("a", "b", "same"), PAIRS, ids=lambda value: ascii(value)[-24:])
def test_two_replies_share_a_vote_only_if_nothing_tells_them_apart(a, b, same):
    for answer_type in ("auto", "math") if "boxed" in a else ["auto"]:
        first, second = score_completion([a, b], answer_type=answer_type).paths
        assert None not in (first.answer, second.answer)
        assert (first.answer == second.answer) == same
    if not same and '"0' not in a:  # as a number, "007" is 7
        first, second = score_completion([a, b], answer_type="number").paths
        assert first.answer is None or first.answer != second.answer


TEXTS = [(case["text"], case["answer_type"], case["answer"]) for case in CASES if "text" in case]
TEXTS += [
    (" Oslo\n\nQ: And Sweden?\nA: Stockholm", "auto", "oslo"),
    (" 12\n\nQuestion 2: What is 9 + 9?\nAnswer: 18", "auto", "12"),
    (" C\n\nUser: Another one?\nAssistant: Answer: D", "choice", "C"),
    (" Yes\n\n**Question:** Is ice hot?\n**Answer:** No", "auto", "yes"),
    ("Three and four make 7.\n\nQuestion: What is 5 + 5?\nAnswer: 10", "auto", None),
    ("Given: 3 and 4.\nQuestion: what is their sum?\nThe answer is 7.", "auto", "7"),
    *(
        (f"The answer is 7.{heading} How many? The answer is 12.", "auto", "7")
        for heading in (
            "\n\n## Question\n", "\nExercise 2:", "\n<|user|>\n", "\nInput:", " Question:",
            "\n<|im_start|>user\n", "\n\n**Problem**\n", "\nQ2:", "\n<question>", "\nExample:",
        )
    ),
    *(
        (f"Answer:{markup}", "auto", "12")
        for markup in (
            " <b>12</b>", " <em>12</em>.", " `12`", "\n* 12", "\n> 12", " 👉 12", " → 12", " _12_",
            "\n```text\n12\n```", "\n### 12", " <code>12</code>", " 12 ✅", "\n\n$$\n12\n$$",
        )
    ),
    ("Answer: <b>Paris</b>", "auto", "paris"),
    ("The answer is <|begin_of_box|>B<|end_of_box|>.", "auto", "B"),
    ("Answer:\n- A\n- C", "auto", None),
    ("The answer is obviously Paris.", "auto", "paris"),
    ("The answer is, therefore, A.", "auto", "A"),
    ("The answer is most likely D.", "choice", "D"),
    ("The answer is thus $\\sqrt{2}$.", "auto", "\\sqrt{2}"),
    ("The answer is Italy.", "auto", "italy"),
    ("Answer: B\nI used the form Answer: <letter>.", "auto", "B"),
    ("Answer: B\nThe format was 'Answer: $LETTER'.", "auto", "B"),
    (r"\boxed{3}. I have put it in \boxed{...}.", "auto", "3"),
    (r"\boxed{3}, written as \boxed{\text{your answer}}.", "auto", "3"),
    ("The answer is 5. An incorrect answer would be 6.", "auto", "5"),
    ("The answer is 5. You might think the answer is 6.", "auto", "5"),
    ("The answer is 5. Many people think the answer is 6.", "auto", "5"),
    ("The answer is 4. If you forget the sign, the answer is -4.", "auto", "4"),
    (" 12\n\nExercise: What is 3 + 3?\nSolution: 6", "auto", "12"),
    ("Add them up.\n\nInput: 3 and 4\nThe answer is 7.", "auto", "7"),
    ("Answer → 12", "auto", "12"),
    (r"So $\fbox 7$.", "auto", "7"),
    ("The answer is 5. Wait, no. The answer is 6.", "auto", "6"),
    ("The answer is 5. Actually, the answer is undefined.", "auto", "undefined"),
    ("The answer is Paris.\nTell me if the answer is unclear.", "auto", "paris"),
    ("Answer: 7\nNote that the answer is odd.", "auto", "7"),
    ("Answer: 2.5\nThe answer is rounded to 1 decimal place.", "number", "2.5"),
    ("Answer: 40\nThe answer is in metres.", "auto", "40"),
    (r"So $\boxed 12$.", "auto", "12"),
    (r"So \(\boxed5\).", "auto", "5"),
    (r"So $\boxed B$.", "choice", "B"),
    (r"$\boxed{\textcolor{red}{8}}$", "auto", "8"),
    (r"$\boxed{\color{red}{8}}$", "auto", "8"),
    (r"$\boxed{\displaystyle \frac{1}{2}}$", "auto", "0.5"),
    (r"$\boxed{\bm{C}}$", "auto", "C"),
    (r"$\boxed{\large 9}$", "number", "9"),
    (r"$\boxed{2.5\,\text{thousand}}$", "auto", "2500"),
    (r"$\boxed{\$3 \text{ million dollars}}$", "auto", "3000000"),
    (r"$\boxed{1\ 000\ 000}$", "auto", "1000000"),
    (r"$\boxed{16 :9}$", "auto", "16:9"),
    ("The answer is 4 x 10⁻².", "auto", "0.04"),
    ('{"answer": "000123"}', "auto", "000123"),
    ('{"answer": "42"}', "auto", "42"),
    ('{"steps": [{"answer": 1}, {"answer": 2}], "answer": 3}', "auto", "3"),
    ('{"answer": 1}\nNo, wait.\n{"answer": 2}', "auto", "2"),
    ("मुंबई", "auto", "मुंबई"),
    ("சென்னை", "auto", "சென்னை"),
    ("Sa\u0303o Paulo", "auto", "s\u00e3o paulo"),
    ("She sells 9 eggs for 18 dollars.", "number", None),
    ("The answer is Oslo<|endoftext|><pad><pad>", "auto", "oslo"),
    ("The answer is Oslo<｜end▁of▁sentence｜>", "auto", "oslo"),
    ("<mm:think>Maybe the answer is 7.", "auto", None),
    ("<mm:think>Maybe the answer is 7.</mm:think>8", "auto", "8"),
    ("Here is my thought process: the answer is 7? Here is my response: 8", "auto", "8"),
    ("<answer>7", "auto", "7"),
]  # fmt: skip


@pytest.mark.parametrize(("text", "answer_type", "expected"), TEXTS, ids=lambda v: ascii(v)[-30:])
def test_a_reply_gives_its_own_answer(text, answer_type, expected):
    assert extract_answer(text, answer_type=answer_type) == expected


WORDS = st.lists(st.text("bcdfgkvwxzaeiouñ", min_size=4, max_size=7), min_size=1, max_size=3)
QUALIFIERS = WORDS.map(" ".join) | st.sampled_from([*"%°#@§†‰↑↓"])


@given(
    st.sampled_from(["5", "0.25", "$1,200", "3/4", "twelve"]),
    QUALIFIERS,
    QUALIFIERS,
    st.sampled_from(
        ["{value} {words}", "{words} {value}", "{value} ({words})", "{value}, {words}"]
    ),
    st.sampled_from([said, "Answer: **{}**".format, '{{"answer": "{}"}}'.format]),
    st.sampled_from(["auto", "number"]),
)
def test_one_value_that_is_qualified_in_two_ways_is_two_answers(value, a, b, order, form, kind):
    one, other = ({word.removesuffix("s") for word in x.split()} for x in (a, b))
    assume(one - other and other - one)
    replies = [form(order.format(value=value, words=words)) for words in (a, b)]
    first, second = score_completion(replies, answer_type=kind).paths
    assert first.answer is None or first.answer != second.answer


def test_three_addresses_are_three_answers():
    addresses = ["12 Main Street", "12 Oak Avenue", "12 Elm Road"]
    assert len(vote(addresses).counts) == len(vote(addresses, answer_type="number").counts) == 3


def test_vowel_signs_tell_words_apart():
    assert vote(["दिल", "दाल", "दाल"], similarity="jaccard").counts == {"दाल": 2, "दिल": 1}


PARTIES = '{"seller": {"name": "Acme"}, "buyer": {"name": "Bob"}}'
VERDICTS = '{"verdict": "fail", "style": "pass"}'


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("Rating: 4/5", {"labels": [*"12345"]}, "4"),
        ("The answer is 2 out of 5.", {"labels": [*"12345"]}, "2"),
        (VERDICTS, {"labels": ["pass", "fail"]}, None),
        (VERDICTS, {"labels": ["pass", "fail"], "cue": "verdict"}, "fail"),
        (PARTIES, {"cue": "name"}, None),
        (PARTIES, {"cue": "seller.name"}, "acme"),
        (PARTIES, {"cue": "buyer.name"}, "bob"),
    ],
)
def test_labels_and_fields(text, options, expected):
    assert extract_answer(text, **options) == expected
    extractor = Extractor(**options)  # a path is not stopped at an answer that the rest would undo
    early = (extractor.find(text[:end]) for end in range(len(text)))
    assert {found.answer for found in early if found and found.complete_at} <= {expected}


def test_the_headings_of_a_prompts_examples_begin_another_question():
    prompt = "Frage: 1 + 1?\nAntwort: 2\n\nFrage: 3 + 4?\nAntwort:"
    extractor, reply = (
        Extractor(cue="Antwort").for_prompt(prompt, ""),
        " 7\n\nFrage: 2?\nAntwort: 4",
    )
    assert (extractor.find(reply).answer, extractor.is_over(reply[:10])) == ("7", True)


@pytest.mark.parametrize(
    ("replies", "spelling"),
    [
        (["$1,250.00", "**$1,250.00**", "1250"], "$1,250.00"),
        (["12 Main Street", '"12 Main Street"', "12 main street"], "12 Main Street"),
        (["$18$"], "18"),
        (["(B)"], "B"),
        (["$(1, 2)$"], "(1, 2)"),
    ],
)
def test_the_spelling_is_the_answer_as_most_paths_wrote_it(replies, spelling):
    assert score_completion([*map(said, replies)]).spelling == spelling
