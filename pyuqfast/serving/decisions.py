"""The two APIs for decisions: OpenAI's /v1/decisions, and TypeSafe's /v1/systemone.

Their `confidence` is a formula of the probabilities. Ours is in the fields that begin with `x_`.
"""

import json
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from pyuqfast.errors import InputError, checking
from pyuqfast.estimate import Decision, Estimate, Usage
from pyuqfast.kinds.decisions import questions
from pyuqfast.kinds.decisions.questions import MAX_QUESTIONS, Option, TypedQuestion, as_text
from pyuqfast.records.rows import Record
from pyuqfast.serving import bodies

Json = dict[str, Any]
_NO_IMAGES = "Images are not supported: this server reads only text."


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
        instructions = _text_of(self.instructions)
        if self.type == "predicate":
            return questions.parse({place: {"type": "noul", "instructions": instructions}})[place]
        if self.type == "score":
            levels = questions.levels([(one.label, one.description or "") for one in self.levels])
            return questions.typed(place, "score", instructions, levels)
        # A string and a boolean with the same text are two options.
        are_mixed = any(isinstance(one.value, bool) for one in self.choices)
        values = [one.value for one in self.choices]
        names = [
            json.dumps(x)
            if x in (True, False) or (are_mixed and x in ("true", "false"))
            else str(x)
            for x in values
        ]
        options = [
            Option(x, " ".join(x.split()), one.description or "")
            for x, one in zip(names, self.choices, strict=True)
        ]
        return questions.typed(place, "choice", instructions, options)


class Decisions(bodies.Common):
    """As OpenAI's. It may also set `n_orders`, or `n_paths` and the options of sampling."""

    input: str | list[Json]
    questions: Annotated[list[_Question], Field(min_length=1, max_length=MAX_QUESTIONS)]

    def record(self) -> Record:
        with checking("questions"):
            typed = {str(i): one.typed(f"question {i}") for i, one in enumerate(self.questions)}
        with checking("input"):
            turns = self.input if isinstance(self.input, str) else [*map(_turn, self.input)]
        return Record(prompt=turns, questions=typed)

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


def _text_of(content: Any) -> str:
    if not isinstance(content, list):
        return as_text(content, "A message")
    texts = []
    for part in content:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind == "input_image":
            raise InputError(_NO_IMAGES)
        name = {"input_json": "data", "refusal": "refusal"}.get(str(kind), "text")
        if kind is None or name not in part:
            raise InputError(f"A part of the type {kind!r:.40} has no `{name}`.")
        texts.append(as_text(part[name], "A part"))
    return "\n".join(texts)


def _turn(item: Json) -> Json:
    kind = item.get("type", "message")
    if kind == "message":
        content = _text_of(item.get("content"))
        return {"role": item.get("role"), "name": item.get("name"), "content": content}
    if kind in ("function_call", "custom_tool_call"):
        return {
            "role": "assistant",
            "content": f"{item.get('name')}({item.get('arguments', item.get('input'))})",
            "call_id": item.get("call_id"),
        }
    if kind in ("function_call_output", "custom_tool_call_output"):
        output = _text_of(item.get("output"))
        return {"role": "tool", "content": output, "call_id": item.get("call_id")}
    raise InputError(f"An item has the type {kind!r:.40}, which is not read.")


class SystemOne(bodies.Common):
    """As TypeSafe's. It may also set `n_orders`, or `n_paths` and the options of sampling."""

    state: str | Json | list[Any]
    questions: dict[str, Json]
    assets: Json | None = Field(None, description="Images are not supported.")

    def record(self) -> Record:
        if self.assets:
            raise InputError(_NO_IMAGES, "assets")
        return Record(prompt=self.state, questions=self.questions)

    def reply(self, estimate: Estimate, model: str) -> Json:
        answers = {}
        for name, decision in estimate.decisions.items():
            answer: Json = {"type": decision.type} | _ours(decision)
            if decision.type == "noul":
                answer["noul"] = decision.probabilities[True]
            else:
                answer["probabilities"] = {
                    str(value): x for value, x in decision.probabilities.items()
                }
                answer["confidence"] = _published_confidence(decision)
                answer[decision.type] = (
                    decision.expected if decision.type == "score" else decision.value
                )
            if decision.type == "score":
                answer["legend"] = {
                    str(i): str(i) if x is None else x
                    for i, x in enumerate(self.questions[name]["criteria"])
                }
            answers[name] = answer
        return {"model": model, "answers": answers, "usage": _usage(estimate.usage)} | _ours(
            estimate
        )


def _published_confidence(decision: Decision) -> float:
    """1 if one option has all the probability, and 0 if all have the same."""
    shares = [*decision.probabilities.values()]
    size, best = len(shares), shares.index(max(shares))
    if decision.type == "choice":
        return min(max((shares[best] - 1 / size) / (1 - 1 / size), 0.0), 1.0)
    even = sum(abs(i - (size - 1) / 2) for i in range(size)) / size
    return max(1 - sum(share * abs(i - best) for i, share in enumerate(shares)) / even, 0.0)


def _ours(part: Decision | Estimate) -> Json:
    numbers = {
        name: getattr(part, name) for name in ("mean", "std", "nll", "confidence", "abstain")
    }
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
