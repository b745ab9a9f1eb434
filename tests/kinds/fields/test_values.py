"""JSON replies whose value, or whose vote, is easily mistaken. The cases are model-labelled."""

import decimal
import pathlib

import pydantic
import pytest

from pyuqfast import Scorer, score_completion
from tests.logged_replies import calls, choice
from tests.models import tiny_tokenizer, tiny_writer

LIST = {"type": "array"}
PAIR = {"type": "array", "prefixItems": [{"type": "number"}] * 2, "items": False}
# As pydantic 2.12 writes it. No grammar can enforce this pattern, and a log needs none.
DECIMAL = {"anyOf": [{"type": "number"}, {"type": "string", "pattern": r"^(?!^[-+.]*$)\d*\.?\d*$"}]}
BILL = pydantic.create_model("Bill", total=(decimal.Decimal, ...), note=(str | None, None))


def object_of(**fields):
    fields = {name: {"type": x} if isinstance(x, str) else x for name, x in fields.items()}
    return {"type": "object", "properties": fields, "required": list(fields)}


@pytest.mark.parametrize(
    ("reply", "schema", "value"),
    [
        ('{"price": 1.5}', object_of(price=DECIMAL), {"price": 1.5}),
        (
            '{"text": "it ends in </think>"}',
            object_of(text="string"),
            {"text": "it ends in </think>"},
        ),
        ("[4, 8, 15]\n\nTaken from the table [1].", LIST, [4, 8, 15]),
    ],
)
def test_the_value_of_a_reply(reply, schema, value):
    assert score_completion([reply] * 2, schema=schema).parsed == value


@pytest.mark.parametrize(
    ("replies", "schema", "share"),
    [
        (['{"at": [2.35, 48.85]}', '{"at": [48.85, 2.35]}'], object_of(at=PAIR), 0.5),
        (['["a", "b", "c"]', '["c", "b", "a"]'], LIST, 0.5),
        (['[{"x": 1}]'] * 3 + ['[{"x": 1}, {"x": 2}]'] * 2, LIST, 0.6),
        (['{"total": "1309.80"}', '{"total": 1309.8, "note": null}'], BILL, 1),
        ([calls(("list_files", text)) for text in ("{}", "", " ", "null")], None, 1),
        ([calls(("go", '{"to": 1}'), ("go", '{"to": 2')), calls(("go", '{"to": 1}'))], None, 0.5),
    ],
)
def test_replies_share_a_vote_only_if_their_values_are_equal(replies, schema, share):
    assert score_completion(replies, schema=schema).vote_share == pytest.approx(share)


def test_a_field_before_a_garbled_character_keeps_its_own_probability():
    tokens = ['{"rooms":', ("3", 0.4), ',"mood":"', *"\ufffd" * 4, '","beds":', ("3", 0.99), "}"]
    reply = choice(*tokens, text='{"rooms":3,"mood":"🎉","beds":3}')
    schema = object_of(rooms="integer", mood="string", beds="integer")
    low, high = score_completion([reply], schema=schema).fields["rooms"].mean_bounds
    assert low - 1e-6 <= 0.4 <= high + 1e-6


def test_a_format_that_rules_out_no_string_needs_no_grammar():
    scorer = Scorer(tiny_writer(tiny_tokenizer()), tiny_tokenizer())
    model = pydantic.create_model("Edit", file=(pathlib.Path, ...))
    (path,) = scorer.ask("Which file?", schema=model, n_paths=1, max_new_tokens=12, seed=0).paths
    assert path.text.startswith('{"file": "')
