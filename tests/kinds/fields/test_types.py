"""Fields under the types that people declare, and in the logs that they keep."""

import json
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from ipaddress import IPv4Address
from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic
import pytest
from llguidance import LLMatcher

from pyuqfast import Scorer, score_completion
from pyuqfast.kinds.fields.grading import grade_fields
from pyuqfast.kinds.fields.schema import Schema
from tests.models import tiny_tokenizer, tiny_writer


class Colour(Enum):
    RED = "red"
    BLUE = "blue"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]


class Branch(pydantic.BaseModel):
    kind: Literal["branch"]
    twigs: "list[Branch]" = []


def model_of(kind, default=...):
    return pydantic.create_model("Reply", a=(kind, default))


def replies(*values):
    return [json.dumps({"a": value}) for value in values]


@pytest.fixture(scope="module")
def words():
    tokenizer = tiny_tokenizer()
    return Scorer(tiny_writer(tokenizer), tokenizer)._pipeline.method.members[0].vocabulary


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        (pydantic.UUID4, "3f2b8c1e-9a4d-4c6b-8e2f-1a2b3c4d5e6f"),
        (Path, "a/b.txt"),
        (bytes, "abc"),
        (pydantic.SecretStr, "abc"),
        (pydantic.HttpUrl, "https://example.org/a"),
        (IPv4Address, "10.0.0.1"),
        (datetime, "2024-05-01T10:00:00"),
        (datetime, "2024-05-01T10:00:00.5+02:00"),
        (pydantic.NaiveDatetime, "2024-05-01T10:00:00"),
        (date, "2024-02-29"),
        (time, "10:00:00"),
        (time, "10:00"),
        (timedelta, "PT90S"),
        (Decimal, "-12.50"),
        (Annotated[Decimal, pydantic.Field(max_digits=6, decimal_places=2)], 12.5),
        (Annotated[float, pydantic.Field(gt=0, multiple_of=0.25)], 0.75),
        (Annotated[int, pydantic.Field(ge=-(2**63), lt=2**63)], 2**60),
        (tuple[int, str], [1, "b"]),
        (frozenset[Colour], ["red"]),
        (dict[int, bool], {"1": True}),
        (dict[Colour, int], {"red": 1}),
        (Any, [None]),
        (Annotated[Cat | Branch, pydantic.Field(discriminator="kind")], {"kind": "cat"}),
        (Branch, {"kind": "branch", "twigs": [{"kind": "branch"}]}),
    ],
)
def test_the_grammar_allows_what_the_type_allows(words, kind, value):
    model, (text,) = model_of(kind), replies(value)
    tokenizer = words.for_grammars()
    matcher = LLMatcher(tokenizer, Schema.of(model).grammar())
    assert matcher.consume_tokens(tokenizer.tokenize_str(text)), matcher.get_error()
    assert score_completion([text], schema=model).parsed == model.model_validate_json(text)


@pytest.mark.parametrize(
    ("kind", "value", "same", "other"),
    [
        (Decimal, "1309.80", 1309.8, "1309.81"),
        (datetime, "2024-05-01T10:00:00Z", "2024-05-01T12:00:00+02:00", "2024-05-01T10:00:00"),
        (time, "10:00", "10:00:00", "10:01"),
        (timedelta, "PT60M", "PT1H", "PT1M"),
        (set[int], [1, 2], [2, 1], [1, 3]),
        (pydantic.HttpUrl, "https://example.org", "https://EXAMPLE.org/", "https://example.org/a"),
        (Path, "a/b", "a//b", "a/c"),
        (pydantic.SecretStr, "abc", "abc", "abd"),
    ],
)
def test_values_that_parse_alike_share_a_vote_and_a_grade(kind, value, same, other):
    model = model_of(kind)
    estimate = score_completion(replies(value, same, other), schema=model)
    assert estimate.vote_share == pytest.approx(2 / 3)
    for gold, is_right in (value, True), (same, True), (other, False):
        assert all(grade_fields(estimate, {"a": gold}, Schema.of(model).typed).values()) == is_right


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        (pydantic.AwareDatetime, "2024-05-01T10:00:00"),
        (pydantic.NaiveDatetime, "2024-05-01T10:00Z"),
    ],
)
def test_the_grammar_rules_out_an_offset_or_its_lack_as_the_type_does(words, kind, value):
    tokenizer = words.for_grammars()
    matcher = LLMatcher(tokenizer, Schema.of(model_of(kind)).grammar(), log_level=0)
    assert not matcher.consume_tokens(tokenizer.tokenize_str(replies(value)[0]))


def test_a_field_that_is_left_out_has_its_default():
    assert (
        score_completion(["{}", *replies(None)], schema=model_of(int | None, None)).vote_share == 1
    )


CALL = {"name": "add", "arguments": '{"count": 3}'}
USE = {"type": "message", "content": [{"type": "tool_use", "name": "add", "input": {"count": 3}}]}


@pytest.mark.parametrize(
    "reply",
    [
        {"message": {"content": None, "function_call": CALL}, "finish_reason": "function_call"},
        {"custom_id": "a", "result": {"type": "succeeded", "message": USE}},
        {
            "content": {
                "parts": [{"text": None, "function_call": {"name": "add", "args": {"count": 3}}}]
            },
            "finish_reason": "STOP",
        },
    ],
    ids=["OpenAI's older call", "Anthropic's batch", "Gemini's client"],
)
def test_a_logged_call_is_read(reply):
    assert score_completion([reply] * 2).parsed == {"name": "add", "arguments": {"count": 3}}


def test_replies_may_be_objects_already():
    assert score_completion([{"a": 1}, {"a": 1}, {"a": 2}], schema=model_of(int)).parsed.a == 1


def test_a_huge_list_is_refused_and_many_like_items_are_not():
    with pytest.raises(ValueError, match="over 16,384 fields"):
        score_completion(replies([0] * 400_000) * 2, schema={"type": "object"})
    lists = [[{"n": 1}] * 339 + [{"n": path % 2}] for path in range(16)]
    fields = score_completion(replies(*lists), schema={"type": "object"}).fields
    assert sorted(field.vote_share for field in fields.values())[:2] == [0.5, 1]
