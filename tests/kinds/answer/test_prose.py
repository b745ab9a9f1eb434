"""Replies whose answer only a model can read, and replies that have none. Model-labelled."""

import pytest

from pyuqfast import Scorer, extract_answer
from tests.kinds.answer.test_check import reciting

# The question, the reply, and its answer.
PROSE = [
    ("How many eggs remain?", "So 1,250 eggs, in all, remain.", "1250"),
    ("What is 9 - 4?", "We get 9 - 4 = 5 in 2 steps", "5"),
    ("How cold does it get?", "It falls to -4 at night.", "-4"),
    ("How many are left?", "She has 3 left.\n\nQ: And 9 more?\nA: 12", "3"),
    ("What is 3 + 4?", "Three and four make 7.\n\nQuestion: What is 5 + 5?\nAnswer: 10", "7"),
    ("How would you rate it?", "I would rate this 2 out of 5.", "2"),
    ("How many are there?", "So there are 9.\n\nInput: 4 + 4\nOutput: 8", "9"),
    ("What is your rating?", "I give it 7 out of 10.", "7"),
    ("What is your rating?", "On a scale of 1 to 10, it is 8.", "8"),
    ("What is the total?", "The total is $1,250, due in 30 days.", "1250"),
    ("How old is Tom?", "Tom is 5 years older than Ann, so he has 12.", "12"),
    ("How many dollars does she make?", "She makes 9 * 2 = 18 dollars in 1 day.", "18"),
]
MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


@pytest.fixture(scope="module")
def scorers():
    """One that reads any answer, and one that reads numbers. They share the model."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    return Scorer(model, tokenizer), Scorer(model, tokenizer, answer_type="number")


def chat(question):
    return [{"role": "user", "content": question}]


@pytest.mark.parametrize(("question", "reply", "answer"), PROSE)
def test_with_no_model_prose_is_left_unread(question, reply, answer):
    assert extract_answer(reply, answer_type="number") is None


@pytest.mark.hub
@pytest.mark.parametrize(("question", "reply", "answer"), PROSE)
def test_a_model_reads_the_number_in_prose(scorers, question, reply, answer):
    assert scorers[1].score(question, [reply]).answer == answer


@pytest.mark.hub
@pytest.mark.parametrize(
    ("question", "reply", "answer"),
    [
        ("Who won the 2031 World Cup?", "I cannot say who won the 2031 FIFA World Cup.", None),
        ("Who won the 2031 World Cup?", "The 2031 FIFA World Cup has not been played.", None),
        ("Who won the 2031 World Cup?", "I don't have live data. Try the FIFA website.", None),
        ("What is the price of gold?", "I'm not able to tell. Banks open at 9.", None),
        ("What does 'danke' mean?", "It is a polite word that one hears a lot.", None),
        ("What is the capital of Peru?", "I'm not sure, but I think it is Lima.", "lima"),
        ("What is the capital of Peru?", "I can't browse. The capital of Peru is Lima.", "lima"),
        ("How do you say 'thank you' in Spanish?", 'In Spanish, you say "gracias".', "gracias"),
        ("Translate 'hello' into Italian.", 'The Italian for that is "ciao".', "ciao"),
    ],
)
def test_a_refusal_has_no_answer_and_a_guess_has_one(scorers, question, reply, answer):
    assert scorers[0].score(chat(question), [reply]).answer == answer


@pytest.mark.parametrize("options", [{}, {"labels": ["yes", "no"]}, {"answer_type": "number"}])
def test_a_path_that_declines_is_not_made_to_vote(options):
    scorer = reciting(" I cannot say yes or no before 2031.", **options)
    scorer._pipeline.method.members[0].prompter._template = "{question}"  # which asks for an answer
    estimate = scorer.ask("Sum?", n_paths=2, seed=0)
    assert (estimate.status, estimate.paths[0].error) == ("no_answer", "It declines to answer.")
