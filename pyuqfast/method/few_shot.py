"""Puts small tasks to the model after worked examples, as plain text, which suits every model."""

import functools
import tomllib
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from pyuqfast.engine.requests import Job
from pyuqfast.method import scoring
from pyuqfast.method.member import Member

ANSWER_TOKENS = 16
REQUEST_REACH = 200  # characters at each end of a request that the model is shown
_LEAST_LOGPROB = -7.0  # a model that finds both values less likely has not followed the examples
_LEAST_SCALE = 0.5  # nats, between the typical texts of the two values


@functools.cache
def task(name: str) -> dict[str, Any]:
    return tomllib.loads(Path(__file__).with_name("reader.toml").read_text("utf-8"))[name]


def both_ends(text: str, reach: int) -> str:
    """Put a text on one line, without the middle of a long one."""
    text = text if len(text) <= 2 * reach else f"{text[:reach]} ... {text[-reach:]}"
    return " ".join(text.split())


def with_examples(member: Member, name: str, blocks: list[str], last: str, room: int) -> list[int]:
    """Tokenise a task with as many examples as leave `room` tokens. Empty if it does not fit."""
    for count in range(len(blocks), -1, -1):
        text = "\n\n".join([task(name)["lead"], *blocks[:count], member.prompter.quoted(last)])
        tokens = member.prompter.plain_tokens(text)
        if member.context_length is None or len(tokens) + room <= member.context_length:
            return tokens
    return []


def log_odds(member: Member, name: str, texts: Sequence[str]) -> Job[list[float]]:
    """Say by how many nats the model prefers the task's second value. 0 if it has no opinion."""
    own = task(name)
    heading, field = own.get("heading", "Request"), own["field"]
    blocks = [f"{heading}: {example}\n{field}: {value}" for example, value in own["examples"]]
    lasts = (f"{heading}: {both_ends(text, REQUEST_REACH)}\n{field}:" for text in texts)
    prompts = [with_examples(member, name, blocks, last, ANSWER_TOKENS) for last in lasts]
    if not all(prompts):
        return [0.0] * len(texts)
    table = yield from scoring.logprobs_of(member, prompts, [f" {x}" for x in own["values"]])
    pairs = table.clip(min=-30).tolist()
    return [
        second - first if max(first, second) > _LEAST_LOGPROB else 0.0 for first, second in pairs
    ]


def on_its_scale(member: Member, name: str, texts: Sequence[str]) -> Job[list[float]]:
    """Place texts on a scale from the typical one of the first value, 0, to that of the second, 1.

    Each model has its own bias, so it also judges a few texts whose value is known.
    """
    firsts, seconds = task(name)["typical"]
    odds = yield from log_odds(member, name, [*texts, *firsts, *seconds])
    low = fmean(odds[len(texts) : -len(seconds)])
    high = fmean(odds[-len(seconds) :])
    if high - low <= _LEAST_SCALE:
        return [0.0] * len(texts)
    return [(own - low) / (high - low) for own in odds[: len(texts)]]
