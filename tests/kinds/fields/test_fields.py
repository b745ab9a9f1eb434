"""A probability for each field of a JSON reply. Expected values are from plain forward passes."""

import json
import math
import pickle
from typing import Literal

import jsonschema
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pyuqfast import Ensemble, Scorer, score_completion
from pyuqfast.kinds.fields.grading import grade_fields
from pyuqfast.kinds.fields.schema import Schema
from pyuqfast.parsing import json_tree
from tests.engine.local.test_lookahead import ahead
from tests.models import CHAT, SMOL, count_tokens, plain_logprobs, tiny, tiny_tokenizer, tiny_writer
from tests.prompts.test_thinking import FAMILIES, USER, Thinker
from tests.release.test_release import assert_close

ANY = {"type": "object"}
QUESTION = "Read: 18 pens\n"


class Item(pydantic.BaseModel):
    name: str = pydantic.Field(max_length=4)
    count: int = pydantic.Field(ge=0, le=99)


class Order(pydantic.BaseModel):
    kind: Literal["buy", "sell"]
    code: str = pydantic.Field(pattern=r"^[0-9]{4}$")
    items: list[Item] = pydantic.Field(max_length=2)
    paid: bool | None = None


TOOLS = [
    {"type": "function", "function": {"name": "order", "parameters": Order.model_json_schema()}},
    {"type": "function", "function": {"name": "wait"}},
]


@pytest.fixture(scope="module", params=["bytes", "pieces"])
def parts(request):
    tokenizer = tiny_tokenizer(request.param)
    model = tiny_writer(tokenizer)
    return model, tokenizer, Scorer(model, tokenizer, template=None)


@pytest.fixture(scope="module")
def scorer():
    return Scorer(tiny_writer(tiny_tokenizer()), tiny_tokenizer(chat=CHAT))


def paths_of(*objects):
    return [json.dumps(one) for one in objects]


def plain_probability(model, tokenizer, before, text, following=""):
    """That `text` comes next. A number must end there: none of `following` may come after it."""
    start, whole = tokenizer.encode(QUESTION + before), tokenizer.encode(QUESTION + before + text)
    assert whole[: len(start)] == start
    rows = plain_logprobs(model, whole).exp()
    pieces = [tokenizer.decode([5, t])[len(tokenizer.decode([5])) :] for t in range(len(tokenizer))]
    steps = [rows[i - 1, whole[i]].item() for i in range(len(start), len(whole))]
    last = pieces[whole[-1]]
    merged = {t: x[len(last) :] for t, x in enumerate(pieces) if x.startswith(last) and x != last}
    if following:
        ends = [t for t, x in enumerate(pieces) if x and x[0] not in following]
        steps[-1] *= rows[-1, ends].sum().item()
    others = [
        t for t, x in merged.items() if not (x[0] in following if following else x[0].isalnum())
    ]
    return math.prod(steps[:-1]) * (steps[-1] + rows[-2, others].sum().item())


def test_each_field_is_scored_under_each_paths_text_up_to_that_field(parts):
    model, tokenizer, scorer = parts
    objects = [{"a": "x", "n": 7}, {"a": "yz", "n": 7}, {"a": "x", "n": 72}]
    estimate = scorer.score(QUESTION, paths_of(*objects), schema=ANY)
    first = plain_probability(model, tokenizer, '{"a":', ' "x"')
    second = [
        plain_probability(model, tokenizer, f'{{"a": "{one["a"]}", "n":', " 7", "0123456789.eE")
        for one in objects
    ]
    assert estimate.parsed == objects[0]
    assert [f.mean for f in estimate.fields.values()] == pytest.approx(
        [first, sum(second) / 3], rel=1e-3
    )
    assert [f.vote_share for f in estimate.fields.values()] == [2 / 3, 2 / 3]
    weakest = min(estimate.fields.values(), key=lambda field: field.mean)
    assert (estimate.mean, estimate.std, estimate.nll) == (weakest.mean, weakest.std, weakest.nll)


def test_values_keep_their_type_and_spelling(scorer):
    values = ["0042", "0042", 42, "42", None, "null", True, 1]
    estimate = scorer.score("?", paths_of(*({"id": value} for value in values)), schema=ANY)
    assert (estimate.parsed, estimate.fields["id"].vote_share) == ({"id": "0042"}, 0.25)
    estimate = scorer.score("?", ['{"n": 2.50}', '{"n":2.5}', '{"n": "A b"}'], schema=ANY)
    assert (estimate.parsed, estimate.vote_share) == ({"n": 2.5}, 2 / 3)


def test_an_accent_is_the_same_however_it_is_stored():
    estimate = score_completion(paths_of({"a": "Zo\u00eb"}, {"a": "Zoe\u0308"}), schema=ANY)
    assert (estimate.vote_share, grade_fields(estimate, {"a": "Zoe\u0308"})) == (1, {"a": True})


def test_null_and_a_missing_field_are_different_values(parts):
    model, tokenizer, scorer = parts
    objects = [{"a": 1}, {"a": 1}, {"a": 1, "b": None}]
    field = scorer.score(QUESTION, paths_of(*objects), schema=ANY).fields["b"]
    adds, skips = (plain_probability(model, tokenizer, '{"a": 1', x) for x in (', "b":', "}"))
    null = plain_probability(model, tokenizer, '{"a": 1, "b":', " null")
    assert (field.missing, field.value, field.vote_share) == (True, None, 2 / 3)
    expected = {"missing": skips / (adds + skips), "null": null * adds / (adds + skips)}
    assert field.candidates == pytest.approx(expected, rel=1e-3)


def test_the_items_of_a_list_are_matched_by_content(scorer):
    pen, ink = {"name": "pen", "price": 2}, {"name": "ink", "price": 5}
    lists = [[pen, ink], [pen, ink], [ink | {"price": 6}, pen], [ink]]
    estimate = scorer.score("?", paths_of(*({"items": x} for x in lists)), schema=ANY)
    shares = {name: field.vote_share for name, field in estimate.fields.items()}
    assert estimate.parsed == {"items": [pen, ink]}
    assert shares == dict.fromkeys(
        ["items[0].name", "items[0].price", "items[1].price", "items.length"], 0.75
    ) | {"items[1].name": 1.0}


def test_the_object_is_one_that_a_path_wrote_even_where_the_votes_would_mix_them(scorer):
    objects = [{"a": 1, "b": 1, "c": 0}, {"a": 1, "b": 0, "c": 1}, {"a": 0, "b": 1, "c": 1}]
    estimate = scorer.score("?", paths_of(*objects), schema=ANY)
    assert (estimate.parsed in objects, estimate.tied, estimate.vote_share) == (True, True, 1 / 3)


@pytest.mark.parametrize(
    "text",
    [
        'Sure:\n```json\n{\n  "name": "pen",\n  "count": 3\n}\n```',
        '<think>{"name": "ink", "count": 1}</think>{"count": 3, "name": "pen"}',
        'As in [1] and {"name": 5}: {"name": "pen", "count": 3}.',
    ],
)
def test_the_object_is_found_in_a_reply(scorer, text):
    assert scorer.score("?", [text], schema=Item).parsed == Item(name="pen", count=3)


@pytest.mark.parametrize(
    "text",
    [
        '{"name": "pen", "count": 300}',
        '{"x": {"name": "pen", "count": 3}, "y": ',
        "[" * 99_999,
        "No.",
    ],
    ids=lambda text: text[:20],
)
def test_a_reply_that_is_not_valid_casts_no_vote(scorer, text):
    assert score_completion([text], schema=Item).status == "no_answer"
    estimate = scorer.score("?", [text[:99], '{"name": "pen", "count": 3}'], schema=Item)
    assert (estimate.vote_share, estimate.paths[0].logprob) == (0.5, -math.inf)


JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-9, 99) | st.text('a"é\\ }', max_size=3),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["a", "b", "c.d", ""]), inner)
    ),
    max_leaves=6,
)


@settings(max_examples=40)
@given(st.lists(JSON, min_size=1, max_size=4), st.sampled_from([None, 1]), st.randoms())
def test_any_objects_give_probabilities_whatever_their_order(scorer, values, indent, rng):
    paths = [json.dumps({"v": value}, indent=indent, ensure_ascii=False) for value in values]
    estimate = scorer.score("?", paths, schema=ANY)
    assert estimate.parsed["v"] in values
    assert all(grade_fields(estimate, estimate.parsed).values())
    for field in estimate.fields.values():
        assert field.vote_share >= 1 / len(paths)
        assert math.isfinite(field.nll)
        assert sum(field.candidates.values()) <= 1 + 1e-6
    shuffled = scorer.score("?", rng.sample(paths, len(paths)), schema=ANY)
    assert_close(shuffled.to_dict()["fields"], estimate.to_dict()["fields"])


@given(JSON, st.sampled_from([None, 2]))
def test_a_tree_has_the_value_and_the_place_of_every_node(value, indent):
    text = json.dumps(value, indent=indent)
    nodes = [json_tree.parse(text, 0)]
    assert nodes[0].value == value
    for node in nodes:
        assert json.loads(text[node.start : node.end]) == node.value
        nodes += node.members.values() if isinstance(node.members, dict) else node.members or []


@settings(max_examples=12)
@given(
    seed=st.integers(0, 99),
    options=st.sampled_from([{}, {"temperature": 2, "top_p": 0.9}, {"frequency_penalty": 1.5}]),
    runs_ahead=st.booleans(),
    room=st.sampled_from([150, 9999]),  # with the first, jobs are preempted
)
def test_every_finished_path_is_valid_and_drafts_change_none(
    parts, seed, options, runs_ahead, room
):
    model, tokenizer, _ = parts

    def estimates(rows):
        scorer = Scorer(model, tokenizer, template=None, draft_rows=rows, max_batch_tokens=room)
        prompts = ['{"kind": "buy", "code": "1111", "items": []}', "Two?"]
        return [*scorer.ask_many(prompts, schema=Order, n_paths=3, seed=seed, **options)]

    with pytest.MonkeyPatch.context() as patch:
        if runs_ahead:
            ahead(patch)
        found = estimates(32)
    for estimate, expected in zip(found, estimates(0), strict=True):
        assert [path.text for path in estimate.paths] == [path.text for path in expected.paths]
        assert estimate.parsed in [Order.model_validate_json(path.text) for path in estimate.paths]
        assert estimate.nll == pytest.approx(expected.nll, abs=1e-3)


def test_the_mask_shapes_the_draw_and_not_the_probability():
    model, tokenizer = tiny_writer(tiny_tokenizer()), tiny_tokenizer()
    scorer = Scorer(model, tokenizer, template=None)
    estimate = scorer.ask(QUESTION, schema={"enum": [1, 2]}, n_paths=2000, temperature=1, seed=0)
    row = plain_logprobs(model, tokenizer.encode(QUESTION))[-1].exp()
    one, two = row[tokenizer.convert_tokens_to_ids(["1", "2"])].tolist()
    share = sum(path.text == "1" for path in estimate.paths) / 2000
    assert share == pytest.approx(one / (one + two), abs=0.04)
    expected = plain_probability(model, tokenizer, "", estimate.answer, "0123456789.eE")
    assert estimate.mean == pytest.approx(expected, rel=1e-3)


def test_tokens_that_the_grammar_forces_take_no_step():
    model, name = tiny_writer(tiny_tokenizer()), "a_very_long_name_for_one_field"
    passes, scorer = count_tokens(model), Scorer(model, tiny_tokenizer(), draft_rows=0)
    passes.clear()
    schema = {"type": "object", "properties": {name: {"type": "boolean"}}, "required": [name]}
    assert scorer.ask("?", schema=schema, n_paths=2, seed=0).usage.completion_tokens > 60
    assert len(passes) <= 6


@pytest.mark.parametrize("size", [415, 416, 417])  # llguidance pads its masks past a whole word
def test_forced_and_free_draws_share_a_step_with_any_vocabulary(size):
    scorer = Scorer(tiny(vocab_size=size, max_position_embeddings=999), tiny_tokenizer())
    estimates = scorer.ask_many(["One?", "Two?"], schema=Item, n_paths=2, seed=0)
    assert all(isinstance(estimate.parsed, Item) for estimate in estimates)


def test_a_path_that_is_cut_off_casts_no_vote(scorer):
    estimate = scorer.ask("?", schema=Order, n_paths=2, max_new_tokens=9, seed=0)
    assert (estimate.status, estimate.usage.completion_tokens) == ("no_answer", 18)
    assert "cut off" in str(estimate)


@pytest.mark.parametrize("opens", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_thinking_model_thinks_first(family, opens):
    thinker = Thinker(family, opens)
    if not opens:  # the template shows that the model thinks
        marks = thinker.family.opening + thinker.family.to_reply
        thinker.tokenizer.chat_template += f"{{# {marks} #}}"
        thinker.scorer = Scorer(thinker.model, thinker.tokenizer)
    thought = f"{thinker.opening}So {{18}}{thinker.family.to_reply}"
    thinker.will_write(thought)
    for path in thinker.scorer.ask(USER, schema=Item, n_paths=2, seed=0).paths:
        assert path.text.startswith(thought)
        assert Item.model_validate_json(path.text.removeprefix(thought))
    (path,) = thinker.scorer.ask(USER, schema=Item, n_paths=1, max_thinking_tokens=12).paths
    assert Item.model_validate_json(path.text.rpartition(thinker.family.to_reply)[2])


def nested(depth):
    schema = {"type": "null"}
    for _ in range(depth):
        schema = {"type": "object", "properties": {"a": schema}}
    return schema


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"type": "strin"}, "not valid at type"),
        ({"$ref": "file:///nowhere.json"}, "inside the schema"),
        ({"vendor": "text"}, "not an example"),
        ("{}", "not str"),
        ({"properties": {str(i): {} for i in range(1025)}}, "1,024 fields"),
        (nested(33), "32 objects deep"),
        ({"enum": list(range(200_000))}, "100,000 characters"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_schema_that_cannot_be_enforced_is_refused_before_any_work(schema, message):
    model = tiny_writer(tiny_tokenizer())
    passes, scorer = count_tokens(model), Scorer(model, tiny_tokenizer())
    passes.clear()
    for call in scorer.ask, scorer.ask_many:
        with pytest.raises(ValueError, match=message):
            call("?" if call == scorer.ask else ["?"], schema=schema)
    assert not passes


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"type": "array", "uniqueItems": True}, [1, 2], [1, 1]),
        ({"not": {"type": "null"}}, 1, None),
        ({"oneOf": [{"type": "string"}, {"type": "string", "minLength": 2}]}, "a", "ab"),
        ({"type": "string", "format": "uuid4"}, "a", 1),
        ({"type": "string", "pattern": "^(?!b)"}, "a", "b"),
        ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, 5, 2**63),
        ({"type": "object", "properties": {f"a{i}": {"type": "null"} for i in range(510)}}, {}, 1),
    ],
)
def test_what_the_grammar_cannot_enforce_is_checked_afterwards(scorer, schema, valid, invalid):
    schema = {"$id": "https://example.org/a", "type": "object", "properties": {"a": schema}}
    assert Schema.of(schema).grammar()
    estimate = scorer.score(
        [{"role": "user", "content": "?"}], paths_of({"a": valid}, {"a": invalid}), schema=schema
    )
    assert [path.status for path in estimate.paths] == ["ok", "no_answer"]


def test_an_enum_has_all_its_values_as_candidates(scorer):
    schema = {"type": "object", "properties": {"a": {"enum": ["x", "y", 3]}}}
    found = scorer.score("?", paths_of({"a": "x"}), schema=schema).fields["a"].candidates
    other = scorer.score("?", paths_of({"a": "y"}), schema=schema).fields["a"].mean
    assert (set(found), found['"y"']) == ({'"x"', '"y"', "3"}, pytest.approx(other, rel=1e-3))


def test_a_list_that_lacks_an_item_is_doubted_and_order_is_graded(scorer):
    estimate = scorer.score("?", paths_of(*[{"a": [4, 7]}] * 3, {"a": [4]}), schema=ANY)
    assert estimate.fields["a.length"].mean == pytest.approx(0.75)
    assert grade_fields(estimate, {"a": [7, 4]}) == {"a[0]": False, "a[1]": False, "a.length": True}


def test_numbers_that_a_float_cannot_tell_apart_are_two_votes():
    replies = [f'{{"a": 1234567890123456.0{digit}}}' for digit in "12"]
    assert score_completion(replies, schema=ANY).vote_share == 0.5


def test_options_that_a_schema_would_ignore_are_refused(scorer):
    labelled = Scorer(tiny_writer(tiny_tokenizer()), tiny_tokenizer(), labels=["a", "b"])
    with pytest.raises(ValueError, match="labels"):
        labelled.ask("?", schema=Item)
    (estimate,) = Ensemble([scorer]).ask_many([{"question": "?", "schema": ANY}])
    assert "Ensemble" in estimate.error


def test_a_check_scores_the_replys_object_under_the_models_own_paths(scorer):
    how = {"schema": Item, "n_paths": 3, "seed": 0}
    asked, reply = scorer.ask("?", **how), Item(name="~~", count=98)
    checked = scorer.check("?", reply, **how)
    assert [path.text for path in checked.paths] == [path.text for path in asked.paths]
    assert (checked.parsed, checked.fields["name"].vote_share) == (reply, 0)
    assert scorer.check("?", asked.spelling, **how).fields == asked.fields
    assert scorer.check("?", "No.", **how).status == "no_answer"
    assert pickle.loads(pickle.dumps(scorer)).ask("?", **how).answer == asked.answer


def test_a_tool_call_is_an_object_whose_first_field_is_its_name(scorer):
    estimate = scorer.ask(USER, tools=TOOLS[:1], n_paths=3, seed=0)
    assert [*estimate.fields][:3] == ["name", "arguments.kind", "arguments.code"]
    for path in estimate.paths:
        jsonschema.validate(json.loads(path.text)["arguments"], Order.model_json_schema())


def logged(*steps):
    """Each step is a token and its probability, and then those of its rivals."""
    places = [[{"token": t, "logprob": math.log(p)} for t, p in step.items()] for step in steps]
    content = [place[0] | {"top_logprobs": place} for place in places]
    message = {"role": "assistant", "content": "".join(place["token"] for place in content)}
    return {"message": message, "logprobs": {"content": content}, "finish_reason": "stop"}


def test_a_log_gives_bounds_for_each_field():
    start, middle = {'{"a":': 1}, {' "n":': 1}
    choices = [
        logged(
            start, {" null": 0.6, ' "': 0.3}, {",": 1}, middle, {" 7": 0.5}, {"}": 0.8, "2": 0.2}
        ),
        logged(
            start, {" null": 0.6, ' "': 0.3}, {",": 1}, middle, {" 7": 0.5}, {"}": 0.8, "2": 0.2}
        ),
    ]
    fields = score_completion({"choices": choices}, schema=ANY).fields
    assert fields["a"].mean_bounds == pytest.approx((0.6, 0.7))
    assert fields["n"].mean_bounds == pytest.approx((0.4, 0.9))


@pytest.mark.parametrize(
    "reply",
    [
        lambda name, x: {
            "message": {"tool_calls": [{"function": {"name": name, "arguments": json.dumps(x)}}]}
        },
        lambda name, x: {
            "type": "message",
            "content": [{"type": "tool_use", "name": name, "input": x}],
        },
        lambda name, x: {
            "output": [{"type": "function_call", "name": name, "arguments": json.dumps(x)}]
        },
        lambda name, x: {"content": {"parts": [{"functionCall": {"name": name, "args": x}}]}},
    ],
)
def test_logged_tool_calls_need_no_schema(reply):
    replies = [reply("add", {"name": "pen", "count": count}) for count in (3, 3, 4)]
    estimate = score_completion(replies)
    assert estimate.parsed == {"name": "add", "arguments": {"name": "pen", "count": 3}}
    assert [field.vote_share for field in estimate.fields.values()] == [1, 1, 2 / 3]
    assert score_completion(replies, schema=Item).parsed == Item(name="pen", count=3)


def test_fields_are_graded_by_content(scorer):
    own = {"a": "0042", "b": None, "items": [{"n": "ink", "p": 6}, {"n": "pen", "p": 2.0}]}
    gold = {"a": 42, "c": 1, "items": [{"n": "pen", "p": 2}, {"n": "ink", "p": 5}, {"n": "cap"}]}
    grades = grade_fields(score_completion(paths_of(own), schema=ANY), gold)
    assert [name for name, right in grades.items() if right] == [
        "items[0].n",
        "items[1].n",
        "items[1].p",
    ]
    assert len(grades) == 9


@pytest.mark.hub
def test_a_real_model_fills_in_a_pydantic_model():
    class Person(pydantic.BaseModel):
        name: str
        age: int

    chat = [{"role": "user", "content": "Give the name and age as JSON: Maria is 31 years old."}]
    estimate = Scorer.from_pretrained(SMOL).ask(chat, schema=Person, n_paths=2, temperature=0)
    assert estimate.parsed == Person(name="Maria", age=31)
    texts = [path.text for path in estimate.paths]
    plain = Scorer.from_pretrained(SMOL, dtype="float32", backend="plain")
    expected = plain.score(chat, texts, schema=Person).fields["age"].mean
    assert estimate.fields["age"].mean == pytest.approx(expected, abs=0.1)  # bfloat16's noise
