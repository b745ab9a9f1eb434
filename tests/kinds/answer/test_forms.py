"""Labels, JSON and bare replies are scored where they stand. Prompts hold what they are given."""

import math
import warnings

import pytest

from pyuqfast import Ensemble, Scorer
from pyuqfast.kinds.answer.record import AnswerRecord
from pyuqfast.prompts.prompter import Question
from tests.method.test_table import PROMPT, TEXT_END, Oracle, close_to, probabilities
from tests.models import CHAT, brief_writer, count_tokens, tiny_tokenizer, tiny_writer
from tests.test_scorer import reciter

WORD_END = r"[\W_]"
KNOWN_ROLES = (
    "{% for m in messages if m.role in ['system', 'user'] %}{{ m.role }}: {{ m.content }}\n"
    "{% endfor %}"
)
ONLY_PARTS = "{% for m in messages %}{% for p in m.content %}{{ p.text }}{% endfor %}{% endfor %}"
USER = [{"role": "user", "content": "Why?"}]


@pytest.fixture(scope="module")
def oracle():
    return Oracle(tiny_writer(tiny_tokenizer()), tiny_tokenizer())


def labelling(oracle, labels):
    return Scorer(oracle.model, oracle.tokenizer, template=None, labels=labels)


def test_every_label_is_a_candidate_and_a_longer_one_comes_off_its_start(oracle):
    cue, labels = " The answer is", ["Q", "Q A", "B"]
    estimate = labelling(oracle, labels).score(PROMPT, [f"{cue} Q A."])
    expected = {label: oracle.probability(cue, f" {label}", WORD_END) for label in labels}
    expected["Q"] -= expected["Q A"]
    assert (estimate.answer, estimate.candidates) == ("Q A", close_to(expected))


def test_a_path_that_names_no_label_takes_its_likeliest(oracle):
    labels, text = ["Q", "B", "x"], " Hard to say\nThe answer is"
    best = max(labels, key=lambda label: oracle.probability(text, f" {label}", WORD_END))
    estimate = labelling(oracle, labels).score(PROMPT, [" Hard to say"])
    (path,) = estimate.paths
    assert (path.text, path.answer, path.status) == (f"{text} {best}", best, "forced")
    assert (estimate.answer, estimate.vote_share) == (best, 0)  # a guess casts no vote


@pytest.mark.filterwarnings("ignore:.*gave no answer")
def test_whatever_is_sampled_the_answer_is_a_label():
    labels, tokenizer = ["Refund", "Refund status", "Other"], tiny_tokenizer()
    scorer = Scorer(brief_writer(tokenizer), tokenizer, template=None, labels=labels)
    for asker in scorer, Ensemble([scorer, scorer]):
        estimate = asker.ask(PROMPT, n_paths=4, temperature=0.7, max_new_tokens=200, seed=0)
        assert {path.answer for path in estimate.paths} <= set(labels) == set(estimate.candidates)


def test_labels_cost_their_shared_tree():
    tokenizer = tiny_tokenizer()
    model, labels = tiny_writer(tokenizer), [f"department of things {i}" for i in range(256)]
    scorer, passes = Scorer(model, tokenizer, template=None, labels=labels), count_tokens(model)
    estimate = scorer.score(PROMPT, [text := f" The answer is {labels[7]}"])
    sequences = [tokenizer.encode(f"{PROMPT} The answer is {label}") for label in labels]
    assert sum(passes) == len({tuple(s[:n]) for s in sequences for n in range(1, len(s) + 1)})
    assert (estimate.paths[0].text, len(estimate.candidates)) == (text, 256)
    assert sum(estimate.candidates.values()) <= 1


def test_each_path_scores_the_answer_in_its_own_form_and_place(oracle):
    before = [' {"why": "x", "answer":', ' ```json\n{"answer": "', " <answer>", ""]
    spelled, after = [" 18", "18", "18", " 18"], ["}", '"}\n```', "</answer>", ""]
    estimate = oracle.scorer.score(PROMPT, map("".join, zip(before, spelled, after, strict=True)))
    assert (estimate.answer, estimate.vote_share) == ("18", 1)
    assert probabilities(estimate) == close_to([*map(oracle.probability, before, spelled)])


def test_formulas_that_are_equal_add_up(oracle):
    scorer = Scorer(oracle.model, oracle.tokenizer, template=None, answer_type="math")
    estimate = scorer.score(PROMPT, [f" The answer is {x}." for x in ("2x", "2x", "x + x", "3")])
    expected = sum(oracle.probability(" The answer is", x, TEXT_END) for x in (" 2x", " x + x"))
    assert (estimate.answer, estimate.vote_share, estimate.mean) == ("2x", 0.75, close_to(expected))


def test_one_number_in_two_units_is_two_answers(oracle):
    estimate = oracle.scorer.score(
        PROMPT, [f" The answer is 5 {u}." for u in ("km", "km", "miles")]
    )
    assert (estimate.answer, estimate.vote_share) == ("5 km", 2 / 3)
    assert estimate.mean == close_to(oracle.probability(" The answer is", " 5 km"))


@pytest.mark.parametrize(
    ("kept", "more", "answer", "status"),
    [
        (' {"why": "The answer is 5. Or not", "answer": 7}', " and on", "7", "ok"),
        (" 42", "</s>", "42", "uncued"),
        (" Answer: Let us work through it.\nFirst 3. The answer is 4.", " And", "4", "ok"),
        (r" So \boxed{2} and \boxed{9}", ". And", "2, 9", "ok"),
        (" [THINK]The answer is 1. No.[/THINK] Answer: 2", "\nAnd", "2", "ok"),
    ],
)
def test_a_sampled_path_runs_to_its_answer(kept, more, answer, status):
    estimate = reciter(kept + more)[0].ask(PROMPT, n_paths=1)
    assert [(p.text, p.answer, p.status) for p in estimate.paths] == [(kept, answer, status)]
    assert math.isclose(estimate.mean, 1, abs_tol=1e-4)


def rendered(prompt, chat=CHAT, context=None, own_system=None, **options):
    tokenizer = tiny_tokenizer(chat=chat)
    (member,) = Scorer(tiny_writer(tokenizer), tokenizer, **options)._pipeline.method.members
    return AnswerRecord(Question(prompt, context, own_system)).reader(member).prompt.text


def test_an_instruction_a_system_prompt_and_a_context_reach_the_prompt():
    asked = 'Why?\n\nReason step by step, then end with "The answer is ...."</s>\nassistant:\n'
    for prompt in "Why?", USER:
        found = rendered(prompt, template="instruction", system="Be kind.", context="Facts.")
        assert found == f"<s>system: Be kind.</s>\nuser: Facts.\n\n{asked}"
    assert (
        rendered(USER, system="A", own_system="B")
        == "<s>system: B</s>\nuser: Why?</s>\nassistant:\n"
    )
    assert rendered("Why?", None, "C", template=None, system="S") == "S\n\nC\n\nWhy?"
    assert rendered("Why?", None, labels=["a", "b"]).endswith("Q: Labels: a, b\nWhy?\nA:")
    assert (
        rendered("{context}", None, "{question}", template="{context}|{question}")
        == "{question}|{context}"
    )
    assert USER == [{"role": "user", "content": "Why?"}]


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("Why?", {"template": "{context} {question}"}, "no `context`"),
        ([{"role": "system", "content": "A"}, *USER], {"own_system": "B"}, "give one"),
        ([{"role": "critic", "content": "A"}, *USER], {"chat": KNOWN_ROLES}, "role 'critic'"),
        ("Why?", {"labels": ["a", "b"], "answer_type": "number"}, "not both"),
    ],
)
def test_a_field_that_cannot_be_used_is_an_error(prompt, options, message):
    with pytest.raises(ValueError, match=message):
        rendered(prompt, **options)


def test_mostly_forced_paths_are_reported_once_with_their_cure(monkeypatch):
    for limit in "_OPEN", "_OPEN_EVEN_IF_AGREED":  # so that a stray word is no answer
        monkeypatch.setattr(f"pyuqfast.kinds.answer.model_reading.{limit}", -1.0)
    tokenizer = tiny_tokenizer(chat=CHAT)
    scorer = Scorer(brief_writer(tokenizer), tokenizer)
    with pytest.warns(UserWarning, match="raise max_new_tokens"):
        Scorer(tiny_writer(tokenizer), tokenizer).ask(USER, n_paths=2, max_new_tokens=3, seed=0)
    with pytest.warns(UserWarning, match='template="instruction"') as caught:
        for _ in range(2):
            list(scorer.ask_many([USER] * 3, n_paths=2, max_new_tokens=200, seed=0))
    assert len(caught) == 1
    with warnings.catch_warnings(action="error"):
        reciter(" The answer is 7.</s>")[0].ask(PROMPT, n_paths=2)


def test_no_message_is_lost_in_a_template():
    developer = [{"role": "developer", "content": "Be kind."}, *USER]
    assert rendered(developer, KNOWN_ROLES, system="Not this.") == "system: Be kind.\nuser: Why?\n"
    assert rendered(USER, ONLY_PARTS) == "Why?"
    assert rendered("Why?", ONLY_PARTS).endswith("Why?")


def test_a_context_gets_examples_about_a_passage():
    plain, with_context = rendered("Why?"), rendered("Why?", context="Facts.")
    assert plain.split("</s>")[0] != with_context.split("</s>")[0]
    assert with_context.endswith("user: Facts.\n\nWhy?</s>\nassistant:\n")


def test_the_rows_of_a_table_are_records(oracle):
    import datasets
    import pandas
    import pyarrow

    rows = [{"Question": "Why?", "context": c, "paths": [" Answer: 4"]} for c in ("Facts.", None)]
    expected = [oracle.scorer.score("Why?", [" Answer: 4"], context=row["context"]) for row in rows]
    assert expected[0].nll != expected[1].nll
    for make in list, pandas.DataFrame, pyarrow.Table.from_pylist, datasets.Dataset.from_list:
        found = [estimate.nll for estimate in oracle.scorer.score_many(make(rows))]
        assert found == pytest.approx([estimate.nll for estimate in expected], abs=1e-4)
    with pytest.raises(TypeError, match="list of records"):
        oracle.scorer.ask_many({"question": ["Why?"]})
