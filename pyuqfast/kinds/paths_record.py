"""What the kinds that vote have in common: their paths are sampled, given or logged."""

import contextlib
import warnings
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from pyuqfast._digests import digest_of_input
from pyuqfast.engine.requests import Job
from pyuqfast.errors import InputError
from pyuqfast.estimate import Estimate, Origin, Usage
from pyuqfast.kinds.base import Record, image_settings, origin_of
from pyuqfast.method.groups import ModelPaths
from pyuqfast.method.member import Member
from pyuqfast.method.path_reader import PathReader
from pyuqfast.options import Scoring
from pyuqfast.pipeline.pipeline import Pipeline
from pyuqfast.prompts.chat import checked_messages
from pyuqfast.prompts.prompter import Question
from pyuqfast.records.completions import Completion


@dataclass(frozen=True)
class PathsRecord(Record):
    question: Question
    paths: list[Completion] | None = None  # if None, they are sampled
    reply: Completion | None = None  # to be checked. It is never one of the paths.
    model: str | None = None  # that wrote the paths, if a log says
    to_end: bool = False  # whether a sampled path goes on past its answer

    @abstractmethod
    def reader(self, member: Member) -> PathReader:
        """Return what puts the question to this model, and reads its paths."""

    @abstractmethod
    def estimate_of(self, pipeline: Pipeline, groups: Sequence[ModelPaths]) -> Job[Estimate]:
        """Vote and score, given each model's paths."""

    @abstractmethod
    def estimate_of_log(self, pipeline: Pipeline) -> Job[Estimate]:
        """Vote and score with no model, by the paths' own log-probabilities."""

    @property
    def mode(self) -> str:
        if self.reply:
            return "check"
        return "ask" if self.paths is None else "score"

    @classmethod
    def option_settings(cls, pipeline: Pipeline, mode: str) -> dict[str, Any]:
        if mode == "check" and not pipeline.method.members:
            raise InputError("A reply is checked by a model, and here there is none.", "reply")
        if mode not in ("ask", "check"):
            return Scoring.among(dict(pipeline.sampling)).settings()

        _check_thinking_limit(pipeline)
        settings: dict[str, Any] = {"sampler": pipeline.sampler and pipeline.sampler.model}
        if pipeline.method.is_ensemble:
            settings["mode"] = "ensemble"
        return settings | pipeline.sampling.settings()

    def input_settings(self, pipeline: Pipeline) -> dict[str, Any]:
        settings: dict[str, Any] = {}
        if self.paths:
            settings["n_paths"] = len(self.paths)
        if pipeline.method.members:
            settings["prompt"] = self.question.form
        elif self.model:  # a log knows its model only by name, so a policy compares the name
            settings["model"] = self.model
            settings["weights"] = self.model
        return settings | image_settings(pipeline, self.question.images)

    @property
    def input_digest(self) -> str | None:
        return self.digest_with(None)

    @property
    def origin(self) -> Origin:
        return origin_of(self.question)

    def digest_with(self, form: str | None) -> str | None:
        """Digest the input together with the form that its reply must have."""
        prompt = self.question.prompt
        if prompt is None:
            return None
        if isinstance(prompt, (list, tuple)):
            with contextlib.suppress(InputError):  # a log's messages may hold more than text
                prompt = checked_messages(prompt)
        reply = self.reply.with_calls if self.reply else None
        images = (image.digest for image in self.question.images)
        question = prompt, self.question.context, self.question.system
        return digest_of_input(*question, form, reply, *images)

    def run(self, pipeline: Pipeline) -> Job[Estimate]:
        if not pipeline.method.members:
            return (yield from self.estimate_of_log(pipeline))
        groups = yield from self.model_paths(pipeline)
        return (yield from self.finish(pipeline, groups))

    def model_paths(self, pipeline: Pipeline) -> Job[list[ModelPaths]]:
        """Have each model sample its paths, or read those that were given."""
        method = pipeline.method
        if self.paths is None:
            readers = [self.reader(member) for member in method.members]
            return (yield from method.sample(readers, pipeline.sampling, self.to_end))
        reader = self.reader(method.members[0])
        paths = yield from reader.read_given(self.paths)
        return [reader.group(paths)]

    def finish(self, pipeline: Pipeline, groups: list[ModelPaths]) -> Job[Estimate]:
        """Make the estimate of these paths, with the tokens that they took."""
        estimate = yield from self.estimate_of(pipeline, groups)
        prompts = [group.reader.prompt for group in groups]
        usage = Usage(
            prompt_tokens=sum(len(prompt.tokens) for prompt in prompts),
            completion_tokens=sum(path.sampled for group in groups for path in group.paths),
        )

        settings = dict(estimate.settings)
        if prompts[0].variables:
            fixed = pipeline.fixed_settings()["chat_template_kwargs"] or {}
            settings["chat_template_kwargs"] = fixed | prompts[0].variables
        reply = self.reply.with_calls if self.reply else None
        return replace(estimate, settings=settings, usage=usage, reply=reply)


def _check_thinking_limit(pipeline: Pipeline) -> None:
    thinking = pipeline.sampling.max_thinking_tokens
    limit = pipeline.sampling.max_new_tokens
    if thinking is None:
        return
    if any(member.sampler for member in pipeline.method.members):
        raise InputError(
            "A sampler cannot close a thought: leave out max_thinking_tokens, or use "
            "Scorer.from_server (--server).",
            "max_thinking_tokens",
        )
    if thinking >= limit:
        warnings.warn(
            f"max_new_tokens ({limit:,}) counts thinking too, so it ends a path before "
            f"max_thinking_tokens ({thinking:,}) does: raise it.",
            stacklevel=1,
        )
