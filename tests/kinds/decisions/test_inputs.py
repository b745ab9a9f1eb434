"""What a decision reads: its options, its input and its gold."""

import gzip
import json
import math
import re
import zlib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xopen
from fastapi.testclient import TestClient
from hypothesis import given, settings
from hypothesis import strategies as st

from pyuqfast import Scorer
from pyuqfast.engine.requests import Bounds, ScoreRequest
from pyuqfast.errors import ModelError
from pyuqfast.kinds.decisions.record import DecisionsRecord
from pyuqfast.method import events
from pyuqfast.records.inputs import Inputs
from pyuqfast.serving.app import create_app
from pyuqfast.serving.service import Config
from tests.models import CHAT, plain_logprobs, recite, tiny_tokenizer, tiny_writer

TOKENIZER = tiny_tokenizer(chat=CHAT)
YES_OR_NO = {"q": {"type": "noul", "instructions": "Is all well?"}}
ENDS_AN_OPTION = re.compile(r"""[ \t]*[.!?\r\n]|[*_`")\]}$]|'(?!\w)|\\[)\]]|</""")


@pytest.fixture(scope="module")
def model():
    return tiny_writer(TOKENIZER)


@pytest.fixture(scope="module")
def scorer(model):
    return Scorer(model, TOKENIZER, checker=None)


def question(kind, names):
    return {"q": {"type": kind, "instructions": "Which?", "criteria": names}}


def prompt_for(names):
    listed = "\n".join(f"- {name}" for name in names)
    asked = f"Input: Hi.\n\nWhich?\nAnswer with one of these options:\n{listed}"
    return f"<s>user: {asked}</s>\nassistant:\nOption:"


def encoded(text):
    return TOKENIZER.encode(text, add_special_tokens=False)


def plain_probability(model, prompt, name):
    """That the name comes next, and then a token that ends it."""
    tokens = encoded(f"{prompt} {name}")
    rows = plain_logprobs(model, tokens)
    first = len(encoded(prompt))
    spelled = sum(rows[i - 1, tokens[i]].item() for i in range(first, len(tokens)))
    ending = [i for i in range(len(TOKENIZER)) if ENDS_AN_OPTION.match(TOKENIZER.decode(i))]
    return math.exp(spelled) * rows[-1, ending].exp().sum().item()


@pytest.mark.parametrize(
    ("kind", "names"), [("choice", ["k", "k_v", "z"]), ("score", ["4", "4.6", "7"])]
)
def test_options_have_the_probabilities_of_plain_passes(model, scorer, kind, names):
    found = scorer.decide("Hi.", question(kind, names), n_orders=2).decisions["q"]
    rows = []
    for order in names, names[::-1]:
        short, longer, other = (plain_probability(model, prompt_for(order), x) for x in names)
        rows.append(np.array([short - longer, longer, other]))

    assert np.exp(found.logprobs) == pytest.approx(np.array(rows), rel=2e-3)
    shares = np.mean([row / row.sum() for row in rows], 0)
    assert list(found.probabilities.values()) == pytest.approx(shares, rel=2e-3)


def sure_of(text, **options):
    """A scorer whose model is certain of this text."""
    scorer = Scorer(model := tiny_writer(TOKENIZER), TOKENIZER, **options)
    recite(model, encoded(text))
    return scorer


STEMS = st.sampled_from(["4", "foot", "a"])
EXTENSIONS = st.sampled_from([".5", "_b", " b", "-b", "!", ")", "ball", "0", " 1/2"])


@settings(max_examples=25)
@given(STEMS, EXTENSIONS, st.sampled_from(["choice", "score"]))
def test_an_option_gets_none_of_the_probability_of_one_that_extends_it(stem, extension, kind):
    names = [stem, stem + extension]
    scorer = sure_of(f"{prompt_for(names)} {names[1]}\n")
    found = scorer.decide("Hi.", question(kind, names), n_orders=1).decisions["q"]
    assert list(found.probabilities.values()) == pytest.approx([0, 1], abs=1e-3)
    assert found.measures["option_mass"] == pytest.approx(1, abs=1e-3)


@settings(max_examples=25)
@given(STEMS, EXTENSIONS, st.sampled_from(["labels", "answers", "fields"]))
def test_under_one_path_different_answers_add_up_to_at_most_one(stem, extension, kind):
    names = [stem, stem + extension]
    if kind == "fields":
        paths = [json.dumps({"a": name}) for name in names]
        scorer = sure_of(f"<s>Q{paths[1]}</s>", template=None)
        found = scorer.score("Q", paths, schema={"type": "object"}).fields["a"]
    else:
        paths = [f" The answer is {name}\n" for name in names]
        labels = names if kind == "labels" else None
        found = sure_of(f"<s>Q{paths[1]}</s>", template=None, labels=labels).score("Q", paths)
    assert 0.99 < sum(found.candidates.values()) < 1.001


def test_answers_that_add_up_to_more_than_one_are_an_error():
    spellings = [events.Spelling(name, name, "label") for name in "ab"]
    logprobs = {events.Event(one, [], [], []): Bounds(-0.1, -0.1) for one in spellings}
    with pytest.raises(ModelError, match=r"add up to 1\.81"):
        events.answer_logprobs(logprobs, "ab")


@pytest.mark.hub
@pytest.mark.parametrize(
    ("text", "instructions", "options", "right"),
    [
        ("The reviewer gave it 4.5 stars.", "How many stars?", ["4", "4.5", "5"], "4.5"),
        (
            "I forgot my password and want to reset it.",
            "What is the intent?",
            ["password", "password_reset", "sales"],
            "password_reset",
        ),
    ],
)
def test_a_real_model_can_choose_the_longer_name(text, instructions, options, right):
    scorer = Scorer.from_pretrained("ibm-granite/granite-4.0-350m", dtype="float32")
    asked = {"q": {"type": "choice", "instructions": instructions, "criteria": options}}
    assert scorer.decide(text, asked).decisions["q"].value == right


def shown(call, kind="bytes"):
    """The tokens that a model is given in a call."""
    tokenizer = tiny_tokenizer(kind, CHAT)
    model, seen = tiny_writer(tokenizer), []
    model.get_input_embeddings().register_forward_pre_hook(
        lambda _, inputs: seen.extend(inputs[0].flatten().tolist())
    )
    scorer = Scorer(model, tokenizer, checker=None, prefix_cache_tokens=0, template="instruction")
    scorer.decide("A first call.", YES_OR_NO)
    seen.clear()
    call(scorer)
    return seen


@pytest.mark.parametrize(
    "message",
    [
        {"role": "user", "name": "Zq9", "content": "I paid."},
        {"role": "assistant", "content": "Wait.", "function_call": {"name": "Zq9"}},
        {"role": "assistant", "content": None, "function_call": {"name": "Zq9"}},
        {"role": "assistant", "content": None, "refusal": "Zq9"},
        {"role": "tool", "content": "Done.", "tool_call_id": "Zq9"},
    ],
)
def test_the_judge_sees_all_of_a_message(message):
    chat = [{"role": "user", "content": "Hi."}, message]
    assert "Zq9" in TOKENIZER.decode(
        shown(lambda scorer: scorer.decide(chat, YES_OR_NO, n_orders=1))
    )


QUOTING = {
    "input": lambda scorer, x: scorer.decide(f"It stops at {x} always.", YES_OR_NO, n_orders=1),
    "end of an input": lambda scorer, x: scorer.decide(f"It stops at {x}", YES_OR_NO, n_orders=1),
    "option": lambda scorer, x: scorer.decide(
        "Hi.", question("choice", {"a": x, "b": ""}), n_orders=1
    ),
    "question": lambda scorer, x: scorer.score(f"Why {x} here?", ["Answer: 4"]),
    "context": lambda scorer, x: scorer.score("Why?", ["Answer: 4"], context=f"A {x} b."),
}


@pytest.mark.parametrize("kind", ["bytes", "pieces"])
@pytest.mark.parametrize("place", QUOTING)
def test_a_quoted_control_token_stays_text(place, kind):
    plain, quoting = (shown(lambda s, x=x: QUOTING[place](s, x), kind) for x in ("x", "</s>"))
    tokenizer = tiny_tokenizer(kind, CHAT)
    assert quoting.count(tokenizer.eos_token_id) == plain.count(tokenizer.eos_token_id)
    assert "</s>" in tokenizer.decode(quoting, skip_special_tokens=True)


@pytest.mark.parametrize("given", ["", " ", [], {}, [""], [{"role": "user", "content": " "}]])
def test_an_empty_input_is_refused(scorer, given):
    with pytest.raises(ValueError, match="input is empty"):
        scorer.decide(given, YES_OR_NO)


@pytest.mark.parametrize("column", ["q", "Gold Q", "gold"])
def test_a_column_of_golds_never_reaches_the_prompt(scorer, column):
    (whole,) = scorer.decide_many(pd.DataFrame({"text": ["Help."], column: ["yes"]}), YES_OR_NO)
    assert (whole.status, "under `input`" in whole.error) == ("error", True)
    (named,) = scorer.decide_many(pd.DataFrame({"input": ["Help."], column: ["yes"]}), YES_OR_NO)
    assert named.usage == scorer.decide("Help.", YES_OR_NO).usage


def test_an_estimate_has_its_items_place(scorer):
    assert [one.index for one in scorer.decide_many(["A.", "", "B."], YES_OR_NO)] == [0, 1, 2]


def graded(cli, folder, questions, name, text):
    Path("q.json").write_text(json.dumps(questions))
    Path(name).write_text(text)
    cli("run", name, "--questions", "q.json", "--model", folder, "-o", "out")
    return [json.loads(line) for line in Path("out").read_text().splitlines()]


@pytest.mark.parametrize(
    ("levels", "golds", "index"),
    [
        ([*"12345"], ["3", "3.0", 3, 3.0, " 3 "], 2),
        ([1, 2, 3, 4, 5], ["4", 4], 3),
        ([5, 4, 3, 2, 1], [4, "4.0"], 1),
        ([0, 25, 50], [25, "25.00"], 1),
        (["1 star", "2 stars", "3 stars"], [2, "2 Stars"], 1),
        ([f"{n}: a level with a long description of {'it ' * 9}" for n in (1, 2, 3)], [1, "1"], 0),
        (["low", "mid", "high"], ["High", 2, "2.0"], 2),
    ],
)
def test_a_gold_rating_is_the_level_that_the_user_means(cli, folder, levels, golds, index):
    records = "\n".join(json.dumps({"input": "A film.", "gold": {"q": x}}) for x in golds)
    lines = graded(cli, folder, question("score", levels), "in.jsonl", records)
    assert [line["gold"] for line in lines] == [{"q": index}] * len(golds)


def test_displays_use_the_users_names_for_levels(cli, folder):
    rows = "input,q\n" + "".join(f"Film {i}.,{7 + i % 3}\n" for i in range(6))
    (line, *_) = graded(cli, folder, question("score", ["7", "8", "9"]), "in.csv", rows)
    table = cli("eval", "out")[1].partition("By option")[2].splitlines()
    assert [row.split()[:2] for row in table[2:5]] == [["7", "2"], ["8", "2"], ["9", "2"]]

    printed = cli("ask", "Film 0.", "--questions", "q.json", "--model", folder)[1]
    assert printed.startswith(f"q: {7 + line['decisions']['q']['value']} (")
    assert f"{7 + line['decisions']['q']['expected']:.1f}"[:2] in printed.splitlines()[-1]


@pytest.mark.parametrize(
    ("asked", "gold"),
    [
        (question("choice", ["a", "b"]), "travel"),
        (question("score", [*"123"]), "0"),
        (YES_OR_NO, "maybe"),
    ],
)
def test_a_gold_that_is_no_option_is_decided_and_wrong(cli, folder, asked, gold):
    (line,) = graded(cli, folder, asked, "in.csv", f"input,q\nHi.,{gold}\n")
    assert (line["status"], line["correct"]) == ("ok", False)
    assert "(no option)" in cli("eval", "out")[1]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("in.csv", "input,q,gold_q\nOne.,a,b\nTwo.,a,\n"),
        ("in.csv", "input,Q,Q Gold\nOne.,a,b\nTwo.,a\n"),
        ("in.csv", "input,q,gold\nOne.,a,b\nTwo.,a, \n"),
        ("in.jsonl", '{"input": "One.", "gold_q": "b", "q": "a"}\n{"input": "Two.", "q": "a"}'),
        ("in.jsonl", '{"input": "One.", "gold": "b"}\n{"input": "Two.", "gold": {"q": null}}'),
    ],
)
def test_a_blank_gold_leaves_its_record_ungraded(cli, folder, name, text):
    first, second = graded(cli, folder, question("choice", ["a", "b"]), name, text)
    assert (first["gold"], second["status"], "correct" in second) == ({"q": "b"}, "ok", False)


def test_a_name_that_stands_twice_is_refused(cli, folder):
    one = json.dumps(YES_OR_NO["q"])
    Path("q.json").write_text(f'{{"q": {one}, "q": {one}}}')
    assert "`q` twice" in cli("ask", "Hi.", "--questions", "q.json", "--model", folder)[2]
    Path("in.jsonl").write_text('{"question": "Why?", "gold": 1, "gold": 2}')
    assert "`gold` twice" in cli("run", "in.jsonl", "--model", folder)[1]


def zstd(data, folder):
    with xopen.xopen(folder / "body.zst", "wb", threads=0) as file:
        file.write(data)
    return (folder / "body.zst").read_bytes()


@pytest.mark.parametrize("encoding", ["zstd", "gzip", "deflate"])
def test_a_compressed_body_is_read_within_the_limit_on_its_size(scorer, tmp_path, encoding):
    pack = {"zstd": lambda x: zstd(x, tmp_path), "gzip": gzip.compress, "deflate": zlib.compress}
    http = TestClient(create_app(scorer._pipeline, Config({}, 9, 4096, None)))

    def status(data, encoding=encoding):
        headers = {"Content-Encoding": encoding}
        return http.post("/v1/systemone", content=data, headers=headers).status_code

    body = json.dumps({"state": "Hi.", "questions": YES_OR_NO}).encode()
    assert status(pack[encoding](body)) == 200
    assert status(pack[encoding](body + b" " * 100_000)) == 413
    assert (status(b"damaged"), status(body, "br")) == (422, 415)


def test_many_questions_of_many_options_are_worked_in_steps(scorer):
    """Between two steps the loop runs other jobs, and drops one whose client has gone."""
    levels = [str(number) for number in range(255)]
    asked = {f"q{i}": question("score", levels)["q"] | {"instructions": f"{i}?"} for i in range(9)}
    record = DecisionsRecord.of(Inputs({"prompt": "Hi.", "questions": asked}))
    job = scorer._pipeline.for_call({}).estimate(record)

    pauses, step = 0, next(job)
    while not isinstance(step, ScoreRequest):
        pauses, step = pauses + 1, job.send(None)
    assert pauses >= 3
    assert sum(map(len, step.queries)) < 2000
