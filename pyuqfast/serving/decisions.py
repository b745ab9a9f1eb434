"""The two APIs for decisions: OpenAI's /v1/decisions, and TypeSafe's /v1/systemone.

Their `confidence` is a formula of the probabilities. Ours is in the fields that begin with `x_`.
"""

import base64
import json
import re
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, Field

from pyuqfast.errors import InputError, checking
from pyuqfast.estimate import Decision, Estimate, Usage
from pyuqfast.kinds.decisions import (
    MAX_QUESTIONS,
    Option,
    TypedQuestion,
    as_text,
    levels,
    parse_questions,
    typed_question,
)
from pyuqfast.records.inputs import Inputs
from pyuqfast.serving import bodies

Json = dict[str, Any]


class _Choice(BaseModel, strict=True):
    value: str | bool
    description: str | None = None


class _Level(BaseModel, strict=True):
    label: str
    description: str | None = None


class _Question(BaseModel, strict=True, extra="forbid"):
    type: Literal["predicate", "choice", "score"]
    instructions: str | list[Json]
    name: str | None = None
    choices: list[_Choice] = []
    levels: list[_Level] = []

    def typed(self, place: str) -> TypedQuestion:
        instructions = _content_of(self.instructions)
        if not isinstance(instructions, str):
            raise InputError("An image belongs in the input, and not in a question.")
        if self.type == "predicate":
            return parse_questions({place: {"type": "noul", "instructions": instructions}})[place]
        if self.type == "score":
            options = levels([(one.label, one.description or "") for one in self.levels])
            return typed_question(place, "score", instructions, options)
        has_a_boolean = any(isinstance(choice.value, bool) for choice in self.choices)
        options = []
        for choice in self.choices:
            # A string and a boolean with the same text are two options.
            is_ambiguous = has_a_boolean and choice.value in ("true", "false")
            is_text = isinstance(choice.value, str) and not is_ambiguous
            name = str(choice.value) if is_text else json.dumps(choice.value)
            options.append(Option(name, " ".join(name.split()), choice.description or ""))
        return typed_question(place, "choice", instructions, options)


class Decisions(bodies.Common):
    """OpenAI's request for decisions. It may also set `n_orders`, or `n_paths` and sampling."""

    input_name: ClassVar[str] = "input"

    input: str | list[Json]
    questions: Annotated[list[_Question], Field(min_length=1, max_length=MAX_QUESTIONS)]

    def inputs(self) -> Inputs:
        with checking("questions"):
            typed = {str(i): one.typed(f"question {i}") for i, one in enumerate(self.questions)}
        with checking("input"):
            turns = self.input if isinstance(self.input, str) else [*map(_turn, self.input)]
        return Inputs({"prompt": turns, "questions": typed}, "decisions")

    def reply(self, estimate: Estimate, model: str) -> Json:
        pairs = zip(self.questions, estimate.decisions.values(), strict=True)
        usage = _usage(estimate.usage)
        usage["total_tokens"] = sum(usage.values())
        usage["input_tokens_details"] = {"cached_tokens": 0, "cache_write_tokens": 0}
        usage["output_tokens_details"] = {"reasoning_tokens": usage["output_tokens"]}
        answers = [_answer(*pair) for pair in pairs]
        return {"model": model, "answers": answers, "usage": usage} | _ours(estimate)


def _answer(question: _Question, decision: Decision) -> Json:
    answer: Json = {"type": question.type, "name": question.name} | _ours(decision)
    shares = [*decision.probabilities.values()]
    if question.type == "predicate":
        return answer | {"probability": decision.probabilities[True]}
    listed: list[Json] = [{"value": one.value} for one in question.choices]
    if question.type == "score":
        listed = [{"value": i, "label": one.label} for i, one in enumerate(question.levels)]
        answer["score"] = decision.expected
    else:
        answer["choice"] = question.choices[shares.index(max(shares))].value
    listed = [one | {"probability": share} for one, share in zip(listed, shares, strict=True)]
    return answer | {"probabilities": listed, "confidence": _published_confidence(decision)}


def _content_of(content: Any) -> str | list[Any]:
    """Return its text, or its parts if there are images among them."""
    if not isinstance(content, list):
        return as_text(content, "A message")
    texts: list[Any] = []
    for part in content:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind == "input_image":
            texts.append(part)
            continue
        name = {"input_json": "data", "refusal": "refusal"}.get(str(kind), "text")
        if kind is None or name not in part:
            raise InputError(f"A part of the type {kind!r:.40} has no `{name}`.")
        texts.append(as_text(part[name], "A part"))
    if all(isinstance(text, str) for text in texts):
        return "\n".join(texts)
    return [f"{text}\n" if isinstance(text, str) else text for text in texts]


def _turn(item: Json) -> Json:
    kind = item.get("type", "message")
    if kind == "message":
        content = _content_of(item.get("content"))
        return {"role": item.get("role"), "name": item.get("name"), "content": content}
    if kind in ("function_call", "custom_tool_call"):
        return {
            "role": "assistant",
            "content": f"{item.get('name')}({item.get('arguments', item.get('input'))})",
            "call_id": item.get("call_id"),
        }
    if kind in ("function_call_output", "custom_tool_call_output"):
        output = _content_of(item.get("output"))
        return {"role": "tool", "content": output, "call_id": item.get("call_id")}
    raise InputError(f"An item has the type {kind!r:.40}, which is not read.")


class SystemOne(bodies.Common):
    """TypeSafe's request for decisions. It may also set `n_orders`, or `n_paths` and sampling."""

    input_name: ClassVar[str] = "state"

    state: str | Json | list[Any]
    questions: dict[str, Json]
    assets: Json | None = Field(None, description="Images, by the placeholders in `state`.")

    def inputs(self) -> Inputs:
        """Images are shown first, so the text refers to each by its number."""
        values = {"prompt": self.state, "questions": self.questions}
        if not self.assets:
            return Inputs(values, "decisions")
        images = []
        for placeholder, asset in self.assets.items():
            if not (placeholder and isinstance(asset, dict) and asset.get("data_base64")):
                raise InputError("An asset must be an image with its `data_base64`.", "assets")
            images.append(f"data:image;base64,{asset['data_base64']}")
        numbers = {name: number for number, name in enumerate(self.assets, 1)}
        pattern = re.compile("|".join(map(re.escape, sorted(numbers, key=len, reverse=True))))

        def numbered(value: Any) -> Any:
            if isinstance(value, str):
                return pattern.sub(lambda found: f"[image {numbers[found[0]]}]", value)
            if isinstance(value, dict):
                return {
                    name: inner if name == "type" else numbered(inner)
                    for name, inner in value.items()
                }
            return [*map(numbered, value)] if isinstance(value, list) else value

        return Inputs(numbered(values) | {"images": images}, "decisions")

    def reply(self, estimate: Estimate, model: str) -> Json:
        answers = {name: self._answer(name, one) for name, one in estimate.decisions.items()}
        reply = {"model": model, "answers": answers, "usage": _usage(estimate.usage)}
        return reply | _ours(estimate)

    def _answer(self, name: str, decision: Decision) -> Json:
        answer: Json = {"type": decision.type} | _ours(decision)
        if decision.type == "noul":
            return answer | {"noul": decision.probabilities[True]}
        answer["probabilities"] = {str(value): x for value, x in decision.probabilities.items()}
        answer["confidence"] = _published_confidence(decision)
        if decision.type == "choice":
            return answer | {"choice": decision.value}
        criteria = enumerate(self.questions[name]["criteria"])
        legend = {str(i): str(i) if level is None else level for i, level in criteria}
        return answer | {"score": decision.expected, "legend": legend}


def with_their_parts(form: dict[str, bytes]) -> Json:
    """Return a form's `request`, with each asset's part put into it."""
    values = bodies.json_object(form.get("request", b""))
    assets = values.get("assets")
    for asset in assets.values() if isinstance(assets, dict) else ():
        if isinstance(asset, dict) and (name := asset.get("part")):
            asset["data_base64"] = base64.b64encode(form.get(str(name), b"")).decode()
    return values


def _published_confidence(decision: Decision) -> float:
    """Return 1 if one option has all the probability, and 0 if all have the same."""
    shares = [*decision.probabilities.values()]
    size = len(shares)
    best = shares.index(max(shares))
    if decision.type == "choice":
        return min(max((shares[best] - 1 / size) / (1 - 1 / size), 0.0), 1.0)
    even = sum(abs(i - (size - 1) / 2) for i in range(size)) / size
    return max(1 - sum(share * abs(i - best) for i, share in enumerate(shares)) / even, 0.0)


def _ours(part: Decision | Estimate) -> Json:
    numbers = {
        name: getattr(part, name) for name in ("mean", "std", "nll", "confidence", "abstain")
    }
    if isinstance(part, Estimate):
        first = part.escalated or part
        numbers |= {"unfamiliar": first.unfamiliar, "escalated": part.escalated is not None}
    return {f"x_{name}": value for name, value in (numbers | part.measures).items()}


def _usage(usage: Usage | None) -> Json:
    usage = usage or Usage(0, 0)
    return {"input_tokens": usage.prompt_tokens, "output_tokens": usage.completion_tokens}


def error_of_system_one(refusal: bodies.RefusalError) -> tuple[int, Json]:
    if refusal.status in (400, 422):
        fault = {
            "loc": ["body", *filter(None, [refusal.field])],
            "msg": refusal.detail,
            "type": "value_error",
        }
        return 422, {"detail": [fault]}
    kind = {401: "authentication_error", 429: "rate_limit_error"}.get(refusal.status, "api_error")
    return refusal.status, {"detail": {"error_type": kind, "message": refusal.detail}}
