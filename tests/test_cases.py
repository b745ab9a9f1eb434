"""Inputs that once gave a wrong result, many after public bug reports. They are model-labelled."""

import functools
import math

import pytest

from pyuqfast import Scorer, extract_answer, score_completion, vote
from tests.models import tiny_tokenizer, tiny_writer

CASES, WITH_NO_CHECKER = {}, {"checker": None}


def case(group):
    return lambda function: CASES.setdefault(f"{group}: {function.__name__}", function)


def token(text, p=1.0, rivals=()):
    def entry(text, p):
        return {"token": text, "logprob": math.log(p), "bytes": list(text.encode())}

    return {**entry(text, p), "top_logprobs": [entry(text, p), *(entry(*r) for r in rivals)]}


def choice(*tokens, text=None):
    """A logged choice. A token is its text, or (text, probability, rivals)."""
    tokens = [token(t) if isinstance(t, str) else token(*t) for t in tokens]
    text = text or "".join(t["token"] for t in tokens)
    return {"message": {"content": text}, "finish_reason": "stop", "logprobs": {"content": tokens}}


def calls(*pairs):
    listed = [
        {"id": f"c{i}", "type": "function", "function": {"name": name, "arguments": arguments}}
        for i, (name, arguments) in enumerate(pairs)
    ]
    return {"message": {"content": None, "tool_calls": listed}, "finish_reason": "tool_calls"}


def record(**fields):
    fields = {k: {"type": v} if isinstance(v, str) else v for k, v in fields.items()}
    return {"type": "object", "properties": fields, "required": list(fields)}


@functools.cache
def tiny():
    """Random weights: these cases do not depend on what the model knows."""
    return Scorer(tiny_writer(tiny_tokenizer()), tiny_tokenizer(), **WITH_NO_CHECKER)


def sentences(reply):
    result = tiny().check_sentences("Tell me about it.", reply, context="Some notes about it.")
    return [sentence.text for sentence in result.sentences]


def unless_refused(call):
    try:
        return call()
    except ValueError:
        return None


@case("answers")
def judge_score_is_read_at_the_score_and_not_in_the_reason():
    reply = choice(
        '{"',
        "reason",
        '":"',
        "It",
        " has",
        " ",
        "4",
        " slips",
        '","',
        "score",
        '":',
        ("4", 0.6, [("3", 0.3), ("5", 0.1)]),
        "}",
    )
    mean = score_completion([reply], labels=list("12345")).mean
    return mean is not None and abs(mean - 0.6) < 1e-6


@case("answers")
def label_word_in_the_reason_does_not_void_the_verdict():
    reply = '{"reason": "It has 2 slips", "score": 4}'
    return extract_answer(reply, labels=list("12345")) == "4"


@case("answers")
def expected_rating_of_a_log_weighs_the_listed_ratings():
    reply = choice(("4", 0.6, [("3", 0.3), ("5", 0.1)]))
    expected = score_completion([reply], labels=list("12345")).expected
    return expected is not None and abs(expected - 3.8) < 0.05  # 4 * .6 + 3 * .3 + 5 * .1


@case("fields")
def field_before_a_garbled_character_keeps_its_own_probability():
    reply = choice(
        '{"',
        "rooms",
        '":',
        ("3", 0.4),
        ',"',
        "mood",
        '":"',
        *"\ufffd" * 4,
        '","',
        "beds",
        '":',
        ("3", 0.99),
        "}",
        text='{"rooms":3,"mood":"🎉","beds":3}',
    )
    schema = record(rooms="integer", mood="string", beds="integer")
    low, high = score_completion([reply], schema=schema).fields["rooms"].mean_bounds
    return low - 1e-6 <= 0.4 <= high + 1e-6


@case("fields")
def log_is_read_under_the_schema_of_a_decimal():
    """As pydantic 2.12 writes `price: Decimal`. Nothing is sampled, so nothing need be enforced."""
    text = {"type": "string", "pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}
    schema = record(price={"anyOf": [{"type": "number"}, text]})
    got = unless_refused(lambda: score_completion(['{"price": 1.5}'] * 2, schema=schema))
    return got is not None and got.parsed == {"price": 1.5}


@case("fields")
def model_with_a_path_field_is_sampled():
    """`format: path` rules out no string, so there is nothing to enforce."""
    import pathlib

    import pydantic

    model = pydantic.create_model("Edit", file=(pathlib.Path, ...))
    got = unless_refused(
        lambda: tiny().ask("Which file?", schema=model, n_paths=1, max_new_tokens=6, seed=0)
    )
    return got is not None and got.status != "error"


@case("fields")
def closing_think_tag_inside_a_json_string():
    reply = '{"text": "it ends with </think> always"}'
    got = score_completion([reply] * 2, schema=record(text="string"))
    return got.parsed == {"text": "it ends with </think> always"}


@case("answers")
def opening_think_tag_inside_a_json_string():
    return extract_answer('{"why": "the <think> tag is left open", "answer": 3}') == "3"


@case("fields")
def citation_after_a_list_is_not_the_list():
    schema = {"type": "array", "items": {"type": "integer"}}
    got = score_completion(["[4, 8, 15]\n\nTaken from the table [1]."] * 2, schema=schema)
    return got.parsed == [4, 8, 15]


@case("fields")
def calls_with_no_arguments_share_a_vote():
    got = score_completion([calls(("list_files", a)) for a in ("{}", "", " ", "null")])
    return got.vote_share == 1.0


@case("fields")
def reply_with_a_broken_second_call_is_not_a_reply_of_one_call():
    two = calls(("weather", '{"city": "Oslo"}'), ("weather", '{"city": "Rome"'))
    return score_completion([two, calls(("weather", '{"city": "Oslo"}'))]).vote_share == 0.5


@case("sentences")
def year_in_brackets_after_et_al_ends_no_sentence():
    want = ["Okafor et al. [2019] measured the flow in spring.", "It was twice as fast."]
    return sentences(" ".join(want)) == want


@case("sentences")
def long_source_goes_with_the_sentence_before_it():
    want = [
        "The hall opens at nine. [Source: visitor_guide_2024_final_version.pdf]",
        "Entry is free for all.",
    ]
    return sentences(" ".join(want)) == want


@case("sentences")
def source_as_a_link_goes_with_the_sentence_before_it():
    want = ["The hall opens at nine. [Guide](https://example.org/a.html)", "Entry is free for all."]
    return sentences(" ".join(want)) == want


@case("sentences")
def inch_marks_do_not_join_sentences():
    want = ['The screen is 13" wide.', "It weighs one kilo.", 'The larger is 15" wide.']
    return sentences(" ".join(want)) == want


@case("sentences")
def sentence_that_ends_in_no_is_not_joined_to_the_next():
    want = ["The answer is no.", "Pets may not enter the hall."]
    return sentences(" ".join(want)) == want


@case("answers")
def capital_not_before_a_label_is_no_vote_for_it():
    replies = ["Answer: Not relevant", "Answer: Not relevant", "Answer: irrelevant"]
    return score_completion(replies, labels=["relevant", "irrelevant"]).answer == "irrelevant"


@case("answers")
def non_before_a_label_is_no_vote_for_it():
    return extract_answer("Answer: non-toxic", labels=["toxic", "safe"]) in ("safe", None)


@case("answers")
def minus_sign_before_a_label_is_kept():
    return extract_answer("Answer: \u22121", labels=["-1", "0", "1"]) == "-1"


@case("answers")
def verdict_line_beats_the_judges_remark_on_the_answer():
    reply = "The student's answer is correct in form but wrong in value.\nVerdict: incorrect"
    return extract_answer(reply, labels=["correct", "incorrect"]) == "incorrect"


@case("answers")
def score_line_counts_after_a_remark_on_the_answer():
    return (
        extract_answer("The answer is clear and complete.\nScore: 5", labels=list("12345")) == "5"
    )


@case("answers")
def rejected_option_is_not_the_choice():
    return extract_answer("Answer: Not (B), but (D)", answer_type="choice") in ("D", None)


@case("answers")
def what_if_after_the_answer_is_not_the_answer():
    return extract_answer("The answer is B. If friction were ignored, the answer would be C.") in (
        "B",
        None,
    )


@case("answers")
def both_apostrophes_share_a_vote():
    return vote(["Hudson's Bay", "Hudson\u2019s Bay"]).share == 1.0


@case("answers")
def words_that_agree_do_not_split_the_winner():
    return vote(
        ["3 bolts"] * 2 + ["3 bolts of fiber"] * 2 + ["3"] * 2 + ["4"] * 3
    ).answer.startswith("3")


@case("answers")
def one_amount_in_several_wordings_is_one_vote():
    return vote(["$18", "$18 per day", "18 dollars a day", "18"]).share == 1.0


@case("answers")
def retracted_answer_is_not_the_answer():
    return all(
        extract_answer(reply) in ("5", None)
        for reply in [
            "The answer is 4. Wait, I made a mistake: it is 5.",
            "The answer is 4? No, 5.",
            "The answer is 4.\n\nCorrection: 5.",
        ]
    )


@case("fields")
def gemini_log_in_snake_case():
    tokens = [
        {"token": t, "log_probability": p}
        for t, p in [("The answer is", -0.1), (" 18", -0.5), (".", -0.01)]
    ]
    said = {
        "content": {"role": "model", "parts": [{"text": "The answer is 18."}]},
        "finish_reason": "STOP",
        "logprobs_result": {
            "chosen_candidates": tokens,
            "top_candidates": [{"candidates": [t]} for t in tokens],
        },
    }
    return (
        abs(
            (score_completion({"candidates": [said] * 2, "model_version": "g"}).mean or 0)
            - math.exp(-0.51)
        )
        < 0.02
    )


@case("fields")
def commentary_of_a_response_is_not_its_answer():
    def message(text, phase):
        return {
            "type": "message",
            "role": "assistant",
            "phase": phase,
            "content": [{"type": "output_text", "text": text}],
        }

    reply = {
        "object": "response",
        "status": "completed",
        "output": [message("One moment.", "commentary"), message("Paris", "final_answer")],
    }
    return score_completion([reply] * 2).answer == "Paris".lower()


@case("fields")
def swapped_pair_is_another_value():
    schema = record(at={"type": "array", "prefixItems": [{"type": "number"}] * 2, "items": False})
    return (
        score_completion(
            ['{"at": [2.35, 48.85]}', '{"at": [48.85, 2.35]}'], schema=schema
        ).vote_share
        == 0.5
    )


@case("fields")
def reversed_list_of_plain_values_is_another_value():
    return (
        score_completion(
            ['["a", "b", "c"]', '["c", "b", "a"]'], schema={"type": "array"}
        ).vote_share
        == 0.5
    )


@case("fields")
def list_that_lacks_an_item_is_doubted():
    return (
        score_completion(
            ['[{"x": 1}]'] * 3 + ['[{"x": 1}, {"x": 2}]'] * 2, schema={"type": "array"}
        ).vote_share
        <= 0.6
    )


@case("fields")
def equal_decimals_share_a_vote():
    import decimal

    import pydantic

    model = pydantic.create_model("Bill", total=(decimal.Decimal, ...), note=(str | None, None))
    return (
        score_completion(
            ['{"total": "1309.80"}', '{"total": 1309.8, "note": null}'], schema=model
        ).vote_share
        == 1.0
    )


@case("sentences")
def short_passage_is_part_of_the_context():
    long = "The museum is in the old harbour building."

    def numbers(short):
        (one,) = (
            tiny()
            .check_sentences(
                f"{long} What else?", "Entry costs five dollars.", context=[long, short]
            )
            .sentences
        )
        return one.measures["logprob"]

    return numbers("Entry costs $5.") != numbers("Entry costs $9.")


@case("sentences")
def lines_with_no_full_stop_are_sentences():
    want = ["opens at nine", "entry is free on mondays", "dogs are welcome inside"]
    return sentences("\n".join(want)) == want


@pytest.mark.parametrize("name", CASES)
def test_case(name):
    assert CASES[name]()
