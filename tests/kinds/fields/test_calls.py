"""Tool calls in each family's own format.

With $PYUQFAST_TEMPLATES set to llama.cpp's `models/templates`, the real chat templates are tried.
"""

import copy
import json
import os
from dataclasses import replace
from pathlib import Path

import pytest
from llguidance import LLMatcher
from llguidance.hf import from_tokenizer
from transformers import AutoTokenizer

from pyuqfast import Scorer
from pyuqfast.kinds.fields.calls import CallFormat, call_format_of
from pyuqfast.kinds.fields.schema import Schema
from pyuqfast.prompts.chat import ChatOptions, checked_messages
from tests.models import CHAT, recite, tiny_tokenizer, tiny_writer
from tests.serving.test_replies import Chat

PARAMETERS = {"city": {"type": "string"}, "days": {"type": "integer"}, "zip": {"type": "string"}}
PARAMETERS = {name: x | {"description": name} for name, x in PARAMETERS.items()}
FUNCTION = {"name": "weather", "description": "The forecast."}


def format_of(tokenizer, variables):
    examples = ChatOptions(variables).example_calls(tokenizer)
    return call_format_of(examples) if examples else None


TOOLS = [
    {
        "type": "function",
        "function": FUNCTION | {"parameters": {"type": "object", "properties": PARAMETERS}},
    }
]
ARGUMENTS = {"city": "São Paulo", "days": 3, "zip": "01000"}
TEMPLATES = [
    "Qwen-Qwen2.5-7B-Instruct",
    "Qwen-Qwen3-0.6B",
    "Qwen3.5-4B",
    "Qwen3-Coder",
    "meta-llama-Llama-3.1-8B-Instruct",
    "mistralai-Mistral-Nemo-Instruct-2407",
    "mistralai-Ministral-3-14B-Reasoning-2512",
    "Mistral-Small-3.2-24B-Instruct-2506",
    "google-gemma-4-31B-it",
    "openai-gpt-oss-120b",
    "ibm-granite-granite-4.0",
    "GLM-4.6",
]
WITH_PARALLEL_CALLS = [
    "Apertus-8B-Instruct",
    "CohereForAI-c4ai-command-r7b-12-2024-tool_use",
    "moonshotai-Kimi-K2",
    "upstage-Solar-Open-100B",
    "Qwen3-Coder",
    "GLM-4.6",
    "google-gemma-4-31B-it",
    "mistralai-Mistral-Nemo-Instruct-2407",
    "Mistral-Small-3.2-24B-Instruct-2506",
]
needs_templates = pytest.mark.skipif(
    "PYUQFAST_TEMPLATES" not in os.environ, reason="needs real chat templates"
)
SHOWN_AND_WRITTEN = {
    "json": (
        '<call>\n{"name": "Zq7tool", "arguments": {"Zq7a": "Zq7x", "Zq7b": "Zq7y"}}\n</call>',
        '<call>\n{"name": "weather", "arguments": "{\\"days\\": 3, \\"zip\\": \\"7\\"}"}\n</call>',
    ),
    "named": (
        '[CALL]Zq7tool[ARGS]{"Zq7a": "Zq7x", "Zq7b": "Zq7y"}',
        '[CALL]weather[ARGS]{"days": 3, "zip": "7"}',
    ),
    "quoted": (
        '<call>Zq7tool{Zq7a:<|"|>Zq7x<|"|>,Zq7b:<|"|>Zq7y<|"|>}',
        '<call>weather{days:3,zip:<|"|>7<|"|>}',
    ),
    "tagged": (
        "<f=Zq7tool>\n<p=Zq7a>\nZq7x\n</p>\n<p=Zq7b>\nZq7y\n</p>\n</f>",
        "<f=weather>\n<p=days>\n3\n</p>\n<p=zip>\n7\n</p>\n</f>",
    ),
}


@pytest.mark.parametrize("kind", SHOWN_AND_WRITTEN)
def test_a_format_is_learnt_from_one_call(kind):
    shown, written = SHOWN_AND_WRITTEN[kind]
    schema = Schema(
        **vars(Schema.of_tools(TOOLS, None, is_optional=True))
        | {"call_format": CallFormat.shown_by(shown)}
    )
    text = f"Let me look.\n{written}"
    (call,) = schema.find(text)[0].members
    assert call.value == {"name": "weather", "arguments": {"days": 3, "zip": "7"}}
    days = call.members["arguments"].members["days"]
    assert (text[days.start : days.end], schema.call_format.before(text, call)) == (
        "3",
        "Let me look.",
    )
    assert not schema.calls_in('I would send {"name": "weather", "arguments": {}} if you confirm.')
    assert schema.find(f"{written}\n{written.replace('3', '[]')}")[0] is None


def read(kind, text, tools=TOOLS):
    """The arguments of each call in a reply, or None if the reply is not valid."""
    own = CallFormat.shown_by(SHOWN_AND_WRITTEN[kind][0]) if kind else CallFormat()
    calls = replace(Schema.of_tools(tools, None, is_optional=True), call_format=own).find(text)[0]
    return calls and [call["arguments"] for call in calls.value]


@pytest.mark.parametrize("gap", ["\n\n", "\n  ", "\r\n", "", " \t\n"])
def test_white_space_between_tags_loses_no_argument(gap):
    pieces = ["<f=weather>", "<p=days>\n3\n</p>", "<p=zip>\r\n7\r\n</p>", "</f>"]
    assert read("tagged", gap.join(pieces)) == [{"days": 3, "zip": "7"}]


@pytest.mark.parametrize(
    "inside",
    [
        "<p=days>\n3\n</p>\nand also\n<p=zip>\n7\n</p>",
        "<p=days>\n3\n</p>\n<p zip>\n7\n</p>",
        "<p=days>\n3\n</p>\n<p=days>\n4\n</p>",
        "<p=city>\nOslo\n<p=zip>\n7\n</p>",
        '{"days": 3}',
    ],
)
def test_unread_text_makes_a_tagged_call_invalid(inside):
    assert read("tagged", f"<f=weather>\n{inside}\n</f>") is None


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"anyOf": [{"type": "string", "enum": ["asc"]}, {"type": "null"}]}, "null", None),
        ({"type": ["string", "null"]}, "None", None),
        ({"enum": ["None", "all", None]}, "None", "None"),
        ({"type": "string"}, "null", "null"),
        ({"anyOf": [{"type": "integer"}, {"type": "string", "enum": ["all"]}]}, "5", 5),
        ({"anyOf": [{"type": "boolean"}, {"const": "auto"}]}, "true", True),
        ({"anyOf": [{"type": "integer"}, {"type": "string", "pattern": "^x"}]}, "5", 5),
        ({"enum": ["5", "all"]}, "5", "5"),
    ],
)
def test_a_tagged_value_has_a_type_that_its_schema_allows(schema, written, value):
    parameters = {"type": "object", "properties": {"a": schema}}
    own = [{"type": "function", "function": {"name": "weather", "parameters": parameters}}]
    assert read("tagged", f"<f=weather>\n<p=a>\n{written}\n</p>\n</f>", own) == [{"a": value}]


ONE = '{"name": "weather", "arguments": {"days": 3}}'


@pytest.mark.parametrize(("kind", "call"), [("json", "<call>\n{}\n</call>"), (None, "{}")])
@pytest.mark.parametrize(
    ("second", "count"),
    [
        (ONE, 2),
        (ONE.replace("3}", "3,}"), None),
        (ONE.replace("3}", '3}, "zip": "7"'), None),
        (ONE[:-5], None),
    ],
)
def test_every_call_is_read_or_the_reply_is_invalid(kind, call, second, count):
    first = call.format(ONE)
    assert read(kind, f"{first}\n{call.format(second)}") == (count and [{"days": 3}] * count)
    assert read(kind, f"{first}\nI will not call {second}") == [{"days": 3}]


def real_template(name):
    return (Path(os.environ["PYUQFAST_TEMPLATES"]) / f"{name}.jinja").read_text()


def call_of(city):
    function = {"name": "weather", "arguments": {"city": city}}
    return {"type": "function", "id": city.ljust(9, "0"), "function": function}


@needs_templates
@pytest.mark.parametrize("name", WITH_PARALLEL_CALLS)
def test_parallel_calls_are_all_read(name):
    tokenizer, cities = tiny_tokenizer(chat=real_template(name)), ["Oslo", "Rome", "Lima"]
    said = {"role": "assistant", "content": "", "tool_calls": [*map(call_of, cities)]}
    chat = [{"role": "user", "content": "Weather?"}, said]
    reply = tokenizer.apply_chat_template(chat, tools=TOOLS, tokenize=False).partition("Weather?")[
        2
    ]

    own = format_of(tokenizer, {"tools": TOOLS})
    schema = replace(Schema.of_tools(TOOLS, None, is_optional=True), call_format=own)
    assert [call["arguments"]["city"] for call in schema.find(reply)[0].value] == cities


ONLY_WITHOUT_CONTENT = (
    "{% for m in messages %}{% if m.content is none %}{{ m.tool_calls | tojson }}"
    "{% else %}{{ m.content }}{% endif %}{% endfor %}"
)
ONLY_THE_FIRST = (
    "{% for m in messages %}{{ m.content }}"
    "{% if m.tool_calls %}{{ m.tool_calls[0] | tojson }}{% endif %}{% endfor %}"
)
LOSING_CALLS = [
    "NousResearch-Hermes-3-Llama-3.1-8B-tool_use",
    "deepseek-ai-DeepSeek-R1-Distill-Llama-8B",
]


@pytest.mark.parametrize(
    "template",
    [
        ONLY_WITHOUT_CONTENT,
        ONLY_THE_FIRST,
        *(pytest.param(x, marks=needs_templates) for x in LOSING_CALLS),
    ],
    ids=range(4),
)
@pytest.mark.parametrize("content", [None, "Let me look."])
def test_an_earlier_call_is_shown(template, content):
    tokenizer = tiny_tokenizer(chat=template if "{%" in template else real_template(template))
    older = {"role": "assistant", "content": content, "function_call": call_of("Lima")["function"]}
    chat = [
        {"role": "user", "content": "Weather?"},
        {"role": "assistant", "content": content, "tool_calls": [call_of("Oslo"), call_of("Rome")]},
        {"role": "tool", "content": "Sunny."},
        older,
        {"role": "function", "name": "weather", "content": "Rain."},
    ]
    options = ChatOptions({"tools": TOOLS} if "Hermes" in template else {})
    text = options.text(tokenizer, checked_messages(chat))
    assert [f'"{city}"' in text for city in ("Oslo", "Rome", "Lima")] == [True] * 3


def test_a_template_that_is_named_for_tools_is_used_for_tools():
    with_calls = (
        "{{ tools | tojson }}{% for m in messages %}{{ m.content }}"
        "{% for c in m.tool_calls or [] %}<call>{{ c.function | tojson }}</call>{% endfor %}"
        "{% endfor %}"
    )
    tokenizer = copy.deepcopy(tiny_tokenizer(chat=with_calls))
    asked = [{"role": "user", "content": "Weather?"}]
    alone = ChatOptions(tools=TOOLS).text(tokenizer, asked)
    tokenizer.chat_template = {"default": CHAT, "tool_use": with_calls}
    assert ChatOptions(tools=TOOLS).text(tokenizer, asked) == alone
    assert ChatOptions().text(tokenizer, asked) == "<s>user: Weather?</s>\nassistant:\n"


@pytest.mark.parametrize(
    "header",
    [
        " to=functions.weather<|channel|>commentary json",
        "<|channel|>commentary to=functions.weather <|constrain|>json",
    ],
)
def test_a_call_ends_a_thought_that_has_no_final_channel(header):
    template = (
        "{% for m in messages %}<|start|>{{ m.role }}{% for c in m.tool_calls or [] %}"
        " to=functions.{{ c.function.name }}<|channel|>commentary json<|message|>"
        "{{ c.function.arguments | tojson }}<|call|>{% else %}<|message|>{{ m.content }}<|end|>"
        "{% endfor %}{% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}"
        "{# tools #}"
    )
    tokenizer, asked = tiny_tokenizer(chat=template), [{"role": "user", "content": "Weather?"}]
    prompt = tokenizer.apply_chat_template(asked, add_generation_prompt=True, tokenize=False)
    thought = "<|channel|>analysis<|message|>I need the tool.<|end|><|start|>assistant"
    script = prompt, f'{thought}{header}<|message|>{{"days": 3}}</s>'
    scorer = Scorer(model := tiny_writer(tokenizer), tokenizer)
    recite(model, [x for text in script for x in tokenizer.encode(text, add_special_tokens=False)])

    message, reason, _ = Chat(scorer, checks=False)(asked, tools=TOOLS, max_tokens=300)
    assert (reason, message["reasoning_content"]) == ("tool_calls", "I need the tool.")
    assert (message["content"], message["tool_calls"][0]["function"]["arguments"]) == (
        None,
        '{"days": 3}',
    )


def test_a_format_that_cannot_be_read_is_an_error():
    template = (
        "{% for m in messages %}{{ m.content }}{% for c in m.tool_calls or [] %}"
        "{{ c.function.name }}({{ c.function.arguments.values() | join(', ') }})"
        "{% endfor %}{% endfor %}"
    )
    with pytest.raises(ValueError, match="format that cannot be read"):
        format_of(tiny_tokenizer(chat=template), {})


@needs_templates
@pytest.mark.parametrize("name", TEMPLATES)
def test_two_turns_of_a_tool_loop(name):
    source = real_template(name)
    tokenizer, asked = tiny_tokenizer(chat=source), [{"role": "user", "content": "Weather?"}]
    call = {
        "type": "function",
        "id": "a" * 9,
        "function": {"name": "weather", "arguments": ARGUMENTS},
    }
    said = {"role": "assistant", "content": "", "tool_calls": [call]}
    prompt, whole = (
        tokenizer.apply_chat_template(
            x, tools=TOOLS, tokenize=False, add_generation_prompt=x is asked
        )
        for x in (asked, [*asked, said])
    )
    opening = format_of(tokenizer, {}).opening or '{"name"'
    reply = "</think>" * prompt.rstrip().endswith("<think>") + whole[whole.rindex(opening) :]
    scorer = Scorer(model := tiny_writer(tokenizer, max_position_embeddings=8192), tokenizer)
    recite(
        model,
        [
            t
            for x in (prompt, f"{reply}</s>")
            for t in tokenizer.encode(x, add_special_tokens=False)
        ],
    )
    chat = Chat(scorer, checks=False)
    message, reason, found = chat(asked, tools=TOOLS, max_tokens=400)
    (made,) = message["tool_calls"]
    assert (reason, message["content"]) == ("tool_calls", None)
    assert json.loads(made["function"]["arguments"]) == ARGUMENTS
    means = {name: x["mean"] for name, x in found["estimate"]["fields"].items()}
    assert means == pytest.approx(
        dict.fromkeys(["name", *(f"arguments.{x}" for x in ARGUMENTS)], 1), abs=0.02
    )
    result = {"role": "tool", "tool_call_id": made["id"], "content": "Sunny."}
    second = chat.post(messages=[*asked, message, result], tools=TOOLS, max_tokens=2)
    assert second.status_code == 200, second.text


@pytest.mark.hub
def test_a_call_may_end_in_a_token_that_ends_its_line():
    tokenizer = AutoTokenizer.from_pretrained("ibm-granite/granite-4.0-350m")
    schema = Schema.of_tools(TOOLS, None, is_optional=False)
    grammar = replace(schema, call_format=format_of(tokenizer, {})).grammar()
    tokens = tokenizer.encode('{"name": "weather", "arguments": {"city": "Oslo"}}\n')
    assert tokenizer.decode(tokens[-1]) == '"}}\n'
    assert LLMatcher(from_tokenizer(tokenizer), grammar).consume_tokens(tokens)
