"""Tool calls in each family's own format.

With $PYUQFAST_TEMPLATES set to llama.cpp's `models/templates`, the real chat templates are tried.
"""

import json
import os
from dataclasses import replace
from pathlib import Path

import pytest
from llguidance import LLMatcher
from llguidance.hf import from_tokenizer
from transformers import AutoTokenizer

from pyuqfast import Scorer
from pyuqfast.method import tools
from pyuqfast.parsing.calls import CallFormat
from pyuqfast.parsing.schema import Schema
from tests.models import recite, tiny_tokenizer, tiny_writer
from tests.serving.test_replies import Chat

PARAMETERS = {"city": {"type": "string"}, "days": {"type": "integer"}, "zip": {"type": "string"}}
PARAMETERS = {name: x | {"description": name} for name, x in PARAMETERS.items()}
FUNCTION = {"name": "weather", "description": "The forecast."}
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


def test_a_format_that_cannot_be_read_is_an_error():
    template = (
        "{% for m in messages %}{{ m.content }}{% for c in m.tool_calls or [] %}"
        "{{ c.function.name }}({{ c.function.arguments.values() | join(', ') }})"
        "{% endfor %}{% endfor %}"
    )
    with pytest.raises(ValueError, match="format that cannot be read"):
        tools.call_format(tiny_tokenizer(chat=template), {})


@pytest.mark.skipif("PYUQFAST_TEMPLATES" not in os.environ, reason="needs real chat templates")
@pytest.mark.parametrize("name", TEMPLATES)
def test_two_turns_of_a_tool_loop(name):
    source = (Path(os.environ["PYUQFAST_TEMPLATES"]) / f"{name}.jinja").read_text()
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
    opening = tools.call_format(tokenizer, {}).opening or '{"name"'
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
    grammar = replace(schema, call_format=tools.call_format(tokenizer, {})).grammar()
    tokens = tokenizer.encode('{"name": "weather", "arguments": {"city": "Oslo"}}\n')
    assert tokenizer.decode(tokens[-1]) == '"}}\n'
    assert LLMatcher(from_tokenizer(tokenizer), grammar).consume_tokens(tokens)
