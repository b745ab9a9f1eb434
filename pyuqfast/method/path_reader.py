"""What a kind must do with the paths of one prompt, so that the method can sample them."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from pyuqfast.engine.requests import Job
from pyuqfast.measures.similarity import Similarity
from pyuqfast.method.groups import ModelPaths
from pyuqfast.method.paths import Reasoning, Written
from pyuqfast.method.prompt_tokens import PromptTokens
from pyuqfast.method.writing import Listener, Writer
from pyuqfast.options import Sampling
from pyuqfast.records.completions import Completion


class PathReader(PromptTokens, ABC):
    @abstractmethod
    def writer(self, sampling: Sampling, to_end: bool, listener: Listener | None = None) -> Writer:
        """Return what has the model write the paths. `to_end` has them go on past an answer."""

    @abstractmethod
    def read_written(
        self, writer: Writer, seeds: Sequence[str], replies: Sequence[Written]
    ) -> Job[list[Reasoning]]:
        """Read the paths that the writer has just written."""

    @abstractmethod
    def read_completed(self, replies: Sequence[Written]) -> Job[list[Reasoning]]:
        """Read the paths that an outside API has just written."""

    @abstractmethod
    def read_given(self, paths: Sequence[Completion]) -> Job[list[Reasoning]]:
        """Read the paths that a user has given."""

    @abstractmethod
    def group(self, paths: list[Reasoning]) -> ModelPaths:
        """Make them ready to be scored."""

    def votes(self, paths: Sequence[Reasoning], similarity: Similarity) -> Job[list[str | None]]:
        """Return the vote of each path, as it would be reported."""
        yield from ()
        return [path.answer for path in paths]

    def api_options(self) -> dict[str, Any]:
        """Return the fields that ask OpenAI's API for the form of reply that is wanted."""
        return {}

    def checked_paths(self, paths: Sequence[Completion]) -> list[Completion]:
        """Refuse a path that is far too long, and have each go on from where the prompt ends."""
        for i, path in enumerate(paths):
            self.member.prompter.refuse_far_too_long(f"Path {i}", path.text)
        return self.thoughts.going_on(list(paths), self.prompt.text)
