"""Gives decisions the embedding of their input, for a policy to read."""

import contextlib
import threading
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pyuqfast.engine.requests import Job
from pyuqfast.errors import InputError, ModelError
from pyuqfast.estimate import Estimate
from pyuqfast.kinds.decisions.embeddings import packed
from pyuqfast.kinds.decisions.probabilities import Array
from pyuqfast.kinds.decisions.questions import Option, TypedQuestion
from pyuqfast.options import Embedding
from pyuqfast.pipeline.pipeline import KindState, Pipeline

_MOST_KNOWN_QUESTIONS = 1024


@dataclass(eq=False)
class _Text:
    text: str
    embedding: Array | None = None


class Embedder(KindState):
    """The first job that needs its embedding gets those of all the jobs that are under way."""

    def __init__(self, pipeline: Pipeline) -> None:
        options = pipeline.options_of(Embedding)
        self._name = options.embedder
        self._is_needed = "embedder" in options.model_fields_set
        self._device = getattr(getattr(pipeline.executor, "model", None), "device", None)
        self._reset()

    def _reset(self) -> None:
        self._model: Any = None
        self._lock = threading.Lock()
        self._waiting: dict[_Text, None] = {}
        self._options: dict[str, Array] = {}  # by the digest of their question

    def __getstate__(self) -> tuple[Any, ...]:
        return self._name, self._is_needed, self._device

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self._name, self._is_needed, self._device = state
        self._reset()

    def settings(self) -> dict[str, Any]:
        """Load the model. Only the default one may be missing, as it is with no network."""
        with self._lock:
            if self._name and not self._model:
                from pyuqfast.engine.models.embedder import load
                from pyuqfast.engine.models.loading import checked_device

                try:
                    self._model = load(self._name, checked_device(self._device))
                except InputError as error:
                    if self._is_needed:
                        raise
                    self._name = None
                    warnings.warn(
                        f"{error} These decisions get no embedding, so a policy that is fitted on "
                        "them cannot tell unfamiliar inputs. To choose that, give no embedder: "
                        "embedder=None, or --embedder none.",
                        stacklevel=1,
                    )
        if not self._model:
            return {"embedder": None}
        return {"embedder": self._name, "embedder_digest": self._model.digest}

    def beside(
        self, deciding: Job[Estimate], text: str, questions: Mapping[str, TypedQuestion]
    ) -> Job[Estimate]:
        """Add the embedding to a job's estimate, and its likeness to each option."""
        if not self._model:
            return (yield from deciding)
        with self._announced(text) as own:
            estimate = yield from deciding
            embedding = self._embedding(own)
        if not np.isfinite(embedding).all():
            raise ModelError("The embedder gave numbers that are not finite.")

        decisions = {}
        for name, decision in estimate.decisions.items():
            similarities = self._of_options(questions[name]) @ embedding
            decisions[name] = replace(decision, similarities=similarities.round(4).tolist())
        return replace(estimate, decisions=decisions, embedding=packed(embedding))

    @contextlib.contextmanager
    def _announced(self, text: str) -> Iterator[_Text]:
        own = _Text(text)
        self._waiting[own] = None
        try:
            yield own
        finally:
            self._waiting.pop(own, None)

    def _embedding(self, own: _Text) -> Array:
        with self._lock:
            if own.embedding is None:
                due = [one for one in list(self._waiting) if one.embedding is None]
                embeddings = self._model.embeddings([one.text for one in due])
                for one, embedding in zip(due, embeddings, strict=True):
                    one.embedding = embedding
        assert own.embedding is not None
        return own.embedding

    def _of_options(self, question: TypedQuestion) -> Array:
        with self._lock:
            if question.digest not in self._options:
                if len(self._options) >= _MOST_KNOWN_QUESTIONS:
                    self._options.clear()
                texts = [_text_of(option, question) for option in question.options]
                has_a_text = np.array([[bool(text)] for text in texts])
                self._options[question.digest] = self._model.embeddings(texts) * has_a_text
            return self._options[question.digest]


def _text_of(option: Option, question: TypedQuestion) -> str:
    """Yes and no mean nothing alone. An input that is like the question suggests yes."""
    name = option.name.replace("_", " ")
    if question.type == "noul":
        name = question.instructions if option.value else ""
    return ": ".join(filter(None, [name, option.description]))
