"""What the requests that vote have in common: their paths are sampled, given or logged."""

import contextlib
import warnings
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from pyuqfast._digests import digest_of_input
from pyuqfast.engine.requests import Job
from pyuqfast.errors import InputError
from pyuqfast.estimate import Estimate, Usage
from pyuqfast.kinds.base import Request, Setup, form_of
from pyuqfast.method.groups import Group, LoggedPaths, ModelPaths
from pyuqfast.options import Scoring
from pyuqfast.prompts.chat import checked_messages
from pyuqfast.prompts.prompter import Question, last_message
from pyuqfast.records.completions import Completion


@dataclass(frozen=True)
class PathsRequest(Request):
    question: Question
    paths: list[Completion] | None = None  # if None, they are sampled
    reply: Completion | None = None  # to be checked. It is never one of the paths.
    model: str | None = None  # that wrote the paths, if a log says
    to_end: bool = False  # whether a sampled path goes on past its answer

    @property
    def mode(self) -> str:
        return "check" if self.reply else "ask" if self.paths is None else "score"

    @property
    def input_digest(self) -> str | None:
        question = self.question
        if question.prompt is None:
            return None
        prompt = question.prompt
        if isinstance(prompt, (list, tuple)):
            with contextlib.suppress(InputError):  # a log's messages may hold more than text
                prompt = checked_messages(prompt)
        schema = question.schema.text if question.schema else None
        reply = self.reply.with_calls if self.reply else None
        return digest_of_input(prompt, question.context, question.system, schema, reply)

    def option_settings(self, setup: Setup) -> dict[str, Any]:
        method, sampling, sampler = setup.pipeline.method, setup.sampling, setup.pipeline.sampler
        if self.reply and not method.members:
            raise InputError("A reply is checked by a model, and here there is none.", "reply")
        if self.paths is not None:
            return Scoring.among(dict(sampling)).settings()
        thinking, limit = sampling.max_thinking_tokens, sampling.max_new_tokens
        if thinking is not None and any(member.sampler for member in method.members):
            raise InputError(
                "A sampler cannot close a thought: leave out max_thinking_tokens, or use "
                "Scorer.from_server (--server).",
                "max_thinking_tokens",
            )
        if thinking is not None and thinking >= limit:
            warnings.warn(
                f"max_new_tokens ({limit:,}) counts thinking too, so it ends a path before "
                f"max_thinking_tokens ({thinking:,}) does: raise it.",
                stacklevel=1,
            )
        ensemble = {"mode": "ensemble"} if method.is_ensemble else {}
        return ensemble | {"sampler": sampler and sampler.model} | sampling.settings()

    def input_settings(self, setup: Setup) -> dict[str, Any]:
        settings: dict[str, Any] = {"n_paths": len(self.paths)} if self.paths else {}
        if setup.pipeline.method.members:
            return settings | {"prompt": form_of(self.question)}
        # A log knows its model only by name, so a policy compares the name.
        return settings | ({"model": self.model, "weights": self.model} if self.model else {})

    def run(self, setup: Setup) -> Job[Estimate]:
        if setup.pipeline.method.members:
            return (yield from self.finish(setup, (yield from self.model_paths(setup))))
        question = last_message(self.question.prompt) or ""
        logged = LoggedPaths.read(
            self.paths or (), setup.pipeline.extractor, question, self.question.schema
        )
        estimate = yield from self.estimate(setup, [logged])
        return replace(estimate, settings=estimate.settings | {"logprobs": any(logged.logprobs)})

    def model_paths(self, setup: Setup) -> Job[list[ModelPaths]]:
        """Each member's."""
        if self.paths is None:
            return (
                yield from setup.pipeline.method.sample(self.question, setup.sampling, self.to_end)
            )
        return [(yield from setup.pipeline.method.read(self.question, self.paths))]

    def finish(self, setup: Setup, groups: list[ModelPaths]) -> Job[Estimate]:
        estimate = yield from self.estimate(setup, groups)
        prompts, settings = [group.reader.prompt for group in groups], estimate.settings
        if variables := prompts[0].variables:
            fixed = setup.pipeline.fixed_settings()["chat_template_kwargs"] or {}
            settings = settings | {"chat_template_kwargs": fixed | variables}
        drawn = sum(path.sampled for group in groups for path in group.paths)
        usage = Usage(sum(len(prompt.tokens) for prompt in prompts), drawn)
        return replace(
            estimate,
            settings=settings,
            usage=usage,
            reply=self.reply.with_calls if self.reply else None,
        )

    @abstractmethod
    def estimate(self, setup: Setup, groups: Sequence[Group]) -> Job[Estimate]: ...
