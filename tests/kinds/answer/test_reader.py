"""Rules read only what is unmistakable, and a model reads the rest. Cases are model-labelled."""

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pyuqfast import Scorer, extract_answer, score_completion, vote
from pyuqfast.kinds.answer import voting
from tests.kinds.answer.test_check import reciting
from tests.models import SMOL, tiny_tokenizer, tiny_writer

SCALE, TOXIC = {"labels": [*"12345"]}, {"labels": ["toxic", "safe"]}


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("The answer is 12. Sorry, I meant 13.", {}, None),
        ("The answer is 12.\nOn reflection it comes to 13 apples.", {}, None),
        ("So \\boxed{7}. Hmm, that was wrong.", {}, None),
        ("The answer is Sydney. On reflection it is Canberra.", {}, None),
        ("The answer is yes. Thinking it over, no.", {}, None),
        ("The answer is B. Without air, the answer is C.", {}, None),
        ("The student thinks the answer is 9.", {}, None),
        ("I do not think the answer is 9.", {}, None),
        ("It is not 5.", {"answer_type": "number"}, None),
        ("Answer: NOT toxic", TOXIC, None),
        ("Answer: toxic-free", TOXIC, None),
        ("Answer: toxic or safe", TOXIC, None),
        ("Clarity: 4\nStyle: 5", SCALE, None),
        ("It makes 2 good points.\n**Rating:** 4/5", SCALE, "4"),
        ("The answer is 15, which is incorrect.", {}, None),
        ("You wrote \\boxed{5}, but it should be 7.", {}, None),
        ("Answer: 6\nStudent answer: 5", {}, None),
        ("Verdict: safe? No.", TOXIC, None),
        ("Correct answer: 6\nYour answer: 5", {}, None),
        ("Exact Answer: 5", {}, "5"),
        ("I think the answer is 9.", {}, "9"),
        ("The answer is 18. That is because 9 * 2 = 18.", {}, "18"),
        ("The answer is Paris. It is the capital of France.", {}, "paris"),
        ("12 * 7 = 84", {}, "84"),
    ],
)
def test_a_reply_is_read_rightly_or_not_at_all(text, options, expected):
    assert extract_answer(text, **options) == expected


def test_a_path_that_casts_no_vote_says_why():
    estimate = score_completion(["She has some left."])
    assert "no model to ask" in estimate.error
    assert estimate.paths[0].error in estimate.error


@given(st.lists(st.sampled_from(["5", "5 km", "5 km north", "5 miles", "6"]), min_size=1))
def test_the_winner_has_all_the_paths_that_do_not_contradict_it(answers):
    agreeing = [("5", "5 km", "5 km north"), ("5", "5 miles"), ("6",)]
    assert max(vote(answers).counts.values()) == max(
        sum(x in some for x in answers) for some in agreeing
    )


def test_a_rate_keeps_its_words_as_people_write_them():
    assert set(vote(["18 dollars a day", "$18 each week"]).counts) == {
        "18 dollars per day",
        "18 dollars per week",
    }


def test_stopping_early_counts_the_vote_that_is_reported():
    class Sampler:
        model, units = "m", iter(["km", "miles", "feet", "yards", *["km"] * 12])

        def __call__(self, request):
            from concurrent.futures import Future

            from pyuqfast.records.completions import Completion

            (future := Future()).set_result(
                [Completion(f"Answer: 5 {next(self.units)}") for _ in request.seeds]
            )
            return future

    scorer = Scorer(tiny_writer(tiny_tokenizer()), tiny_tokenizer(), template=None)
    vars(scorer._pipeline.method.members[0])["sampler"] = Sampler()
    assert len(scorer.ask("How far?", early_stop=True).paths) == 8


def test_a_slow_vote_leaves_the_loops_thread(monkeypatch):
    import threading

    threads, merge = [], voting.representatives
    monkeypatch.setattr(
        voting, "representatives", lambda *a: threads.append(threading.get_ident()) or merge(*a)
    )
    assert score_completion(["Answer: 2x", "Answer: x + x"], answer_type="math").vote_share == 1
    assert threads[0] != threading.get_ident()


def test_a_path_that_named_no_label_shows_no_agreement():
    scorer = reciting(" Answer: anger", labels=[*"12345"])
    estimate = scorer.ask("Sum?", n_paths=4, seed=0)
    assert (estimate.vote_share, estimate.answer) == (0, next(iter(estimate.candidates)))


def test_a_frame_keeps_its_index_and_its_cells_mean_what_they_do_in_a_file():
    scorer = Scorer(tiny_writer(tiny_tokenizer()), tiny_tokenizer(), template=None)
    rows = {
        "question": ["Why?"] * 2,
        "context": ['["a","b"]', ["a", "b"]],
        "paths": '["Answer: <b>"]',
    }
    first, second = scorer.score_many(pd.DataFrame(rows, index=["x", pd.Timestamp(0)]))
    assert (first.index, second.to_dict()["index"][:4]) == ("x", "1970")
    assert first.usage == second.usage


def test_a_notebook_gets_a_table_in_which_text_stays_text():
    page = score_completion(["<script>x</script> Answer: 4"])._repr_html_()
    assert ("<table>" in page, "<script" in page, "&lt;script&gt;x" in page) == (True, False, True)


@pytest.mark.hub
def test_a_real_model_reads_prose_and_scores_the_answer_where_it_stands():
    scorer = Scorer.from_pretrained(SMOL, dtype="float32")
    chat = [{"role": "user", "content": "What is the capital of Spain?"}]
    prose = scorer.score(
        chat, ["The capital of Spain is Madrid, a large city.", "It is not Madrid."]
    )
    assert [path.answer for path in prose.paths] == ["madrid", None]
    assert prose.paths[0].logprob > -0.5
