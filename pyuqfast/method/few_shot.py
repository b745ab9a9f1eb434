"""Puts small tasks to the model after worked examples, as plain text, which suits every model."""

import functools
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from pyuqfast.engine.requests import Job, Query, ScoreRequest
from pyuqfast.method.events import bounds_of
from pyuqfast.method.member import Member
from pyuqfast.prompts.vocabulary import common_length

ANSWER_TOKENS = 16
REQUEST_REACH = 200  # characters at each end of a text that the model is shown
_LEAST_LOGPROB = -7.0  # a model that finds both values less likely has not followed the examples
_FLOOR = -30.0  # of a log-probability, so that the odds stay finite
_LEAST_SCALE = 0.5  # nats, between the typical texts of the two values


@dataclass(frozen=True)
class Task:
    """A table of a TOML file. It has a `lead` and `examples`.

    A task that chooses also has two `values`, the `field` that they fill, and `typical` texts.
    """

    file: Path
    name: str

    @functools.cached_property
    def table(self) -> dict[str, Any]:
        return tomllib.loads(self.file.read_text("utf-8"))[self.name]

    def prompt(self, member: Member, blocks: list[str], last: str, room: int) -> list[int]:
        """Tokenise it with as many examples as leave `room` tokens. Empty if it does not fit."""
        for count in range(len(blocks), -1, -1):
            text = "\n\n".join([self.table["lead"], *blocks[:count], member.prompter.quoted(last)])
            tokens = member.prompter.plain_tokens(text)
            if member.context_length is None or len(tokens) + room <= member.context_length:
                return tokens
        return []

    def log_odds(self, member: Member, texts: Sequence[str]) -> Job[list[float]]:
        """Say by how many nats the model prefers the second value. 0 if it has no opinion."""
        heading = self.table.get("heading", "Request")
        field = self.table["field"]
        blocks = [f"{heading}: {text}\n{field}: {value}" for text, value in self.table["examples"]]
        lasts = (f"{heading}: {both_ends(text, REQUEST_REACH)}\n{field}:" for text in texts)
        prompts = [self.prompt(member, blocks, last, ANSWER_TOKENS) for last in lasts]
        if not all(prompts):
            return [0.0] * len(texts)

        values = [
            Query(member.vocabulary.join(prompts[0], f" {x}")[1]) for x in self.table["values"]
        ]
        shared = common_length([prompt[:-1] for prompt in prompts])
        stems = [prompt[shared:] for prompt in prompts]
        rows = yield ScoreRequest(prompts[0][:shared], stems, [values] * len(stems))

        odds = []
        for row in rows:
            first, second = (max(bounds_of(reply).high, _FLOOR) for reply in row)
            odds.append(second - first if max(first, second) > _LEAST_LOGPROB else 0.0)
        return odds

    def on_its_scale(self, member: Member, texts: Sequence[str]) -> Job[list[float]]:
        """Place texts between the typical one of the first value, 0, and that of the second, 1.

        Each model has its own bias, so it also judges a few texts whose value is known.
        """
        firsts, seconds = self.table["typical"]
        odds = yield from self.log_odds(member, [*texts, *firsts, *seconds])
        low = fmean(odds[len(texts) : -len(seconds)])
        high = fmean(odds[-len(seconds) :])
        if high - low <= _LEAST_SCALE:
            return [0.0] * len(texts)
        return [(own - low) / (high - low) for own in odds[: len(texts)]]


def both_ends(text: str, reach: int) -> str:
    """Put a text on one line, without the middle of a long one."""
    text = text if len(text) <= 2 * reach else f"{text[:reach]} ... {text[-reach:]}"
    return " ".join(text.split())
