"""Questions in, estimates out."""

import hashlib
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import nn

from pyuqfast import _checks, loading
from pyuqfast.answers.extract import Extractor
from pyuqfast.answers.similarity import Similarity
from pyuqfast.engine import Engine
from pyuqfast.engine.identity import Identity
from pyuqfast.engine.tasks import Job, caught
from pyuqfast.estimate import Estimate
from pyuqfast.measures import catalog
from pyuqfast.method.conclude import Ballot, spelling_of
from pyuqfast.method.paths import PathSource, Reasoning
from pyuqfast.method.table import Spelling
from pyuqfast.method.vocabulary import Vocabulary
from pyuqfast.policy import Policy
from pyuqfast.prompts import Prompt, Prompter
from pyuqfast.remote import OpenAISampler
from pyuqfast.sampling import Sampling


@dataclass(frozen=True)
class Plan:
    """What the prompts of one call have in common, checked once."""

    settings: dict[str, Any]
    measures: tuple[str, ...]


class Scorer:
    """Samples reasoning paths, votes, and scores the voted answer under every path.

    Args:
        template: ``"auto"`` wraps a string so that the model reasons and ends on the cue. A string
            that holds ``{question}`` is used instead, and None leaves the prompt as it is.
        answer_type: ``"auto"``, ``"number"``, ``"choice"`` or ``"text"``.
        cue: The phrase that comes before an answer, in place of the built-in ones.
        similarity: How answers are compared, as in `text_measures`. Free-text answers that mean
            the same also share their votes.
        policy: Fills in each estimate's `confidence` and `abstain`.
        sampler: Draws the paths from a server, in place of the model.
        backend, max_batch_tokens, prefix_cache_tokens: As for `Engine`.
    """

    def __init__(
        self,
        model: nn.Module,
        tokenizer: Any,
        *,
        template: str | None = "auto",
        answer_type: str = "auto",
        cue: str | None = None,
        similarity: str = "exact",
        policy: Policy | None = None,
        sampler: OpenAISampler | None = None,
        backend: str = "auto",
        max_batch_tokens: int | None = None,
        prefix_cache_tokens: int = 2048,
    ) -> None:
        if not hasattr(tokenizer, "apply_chat_template"):
            given = type(tokenizer).__name__
            raise TypeError(f"tokenizer must be a transformers tokenizer, not {given}.")
        for name, value, kind in ("policy", policy, Policy), ("sampler", sampler, OpenAISampler):
            if value is not None and not isinstance(value, kind):
                raise TypeError(
                    f"{name} must be of type {kind.__name__}, not {type(value).__name__}."
                )
        self._tokenizer, self._policy, self._sampler = tokenizer, policy, sampler
        self._extractor = Extractor(answer_type, cue)
        self._similarity = Similarity(similarity)
        self._method = {"template": template, "answer_type": answer_type, "cue": cue}
        self._method["similarity"] = self._similarity.name
        self._batching: dict[str, Any] = {
            "backend": backend,
            "max_batch_tokens": max_batch_tokens,
            "prefix_cache_tokens": prefix_cache_tokens,
        }
        self._engine = Engine(model, **self._batching)
        self._model = self._engine._model
        cue, context = self._extractor.cue, self._model.context
        self._prompter = Prompter(tokenizer, template, answer_type, cue, context)
        self._identity = Identity(self._model.module)
        size, eos = self._model.vocab_size, tokenizer.eos_token_id
        stop = self._model.eos_ids | ({eos} if eos is not None and eos < size else set())
        self._vocabulary = Vocabulary(tokenizer, size, stop)
        if policy:
            policy._check(self._plan(()).settings)

    @classmethod
    def from_pretrained(
        cls,
        name_or_folder: str | os.PathLike[str],
        *,
        device: str | torch.device | None = None,
        dtype: str | torch.dtype | None = None,
        revision: str | None = None,
        **options: Any,
    ) -> Self:
        """Load a model from the Hugging Face Hub or a folder. `options` go to the constructor.

        By default it runs on a GPU if there is one, in the fastest dtype that the device has.
        """
        return cls(*loading.load(name_or_folder, device, dtype, revision), **options)

    @property
    def backend(self) -> str:
        """``"shared"`` or ``"plain"``."""
        return self._engine.backend

    def ask(
        self,
        prompt: Prompt,
        *,
        n_paths: int = 16,
        temperature: float = 0.7,
        top_p: float = 1.0,
        max_new_tokens: int = 256,
        seed: int | None = None,
        early_stop: bool = False,
        measures: Sequence[str] = (),
    ) -> Estimate:
        """Sample `n_paths` paths for a string or a list of chat messages, vote, and score.

        With `early_stop`, paths are sampled four at a time until the vote is settled.
        """
        sampling = Sampling.checked(n_paths, max_new_tokens, temperature, top_p, seed, early_stop)
        return next(self._engine._run([self._ask(prompt, sampling, self._plan(measures))]))

    def score(
        self,
        prompt: Prompt,
        paths: Iterable[str],
        *,
        answer: str | float | None = None,
        measures: Sequence[str] = (),
    ) -> Estimate:
        """Vote on paths from anywhere, and score. `answer` is scored in place of the vote's."""
        return next(self._engine._run([self._score(prompt, paths, answer, self._plan(measures))]))

    def ask_many(
        self,
        prompts: Iterable[Prompt],
        *,
        n_paths: int = 16,
        temperature: float = 0.7,
        top_p: float = 1.0,
        max_new_tokens: int = 256,
        seed: int | None = None,
        early_stop: bool = False,
        measures: Sequence[str] = (),
    ) -> Iterator[Estimate]:
        """`ask` for each prompt: lazy, in order and batched. A bad prompt gives an error result."""
        sampling = Sampling.checked(n_paths, max_new_tokens, temperature, top_p, seed, early_stop)
        plan = self._plan(measures)
        self._settings(plan, self._how_sampled(sampling))
        return self._many(self._ask(prompt, sampling, plan) for prompt in _checks.items(prompts))

    def score_many(
        self, pairs: Iterable[tuple[Prompt, Iterable[str]]], *, measures: Sequence[str] = ()
    ) -> Iterator[Estimate]:
        """`score` for each ``(prompt, paths)``, in the manner of `ask_many`."""
        plan = self._plan(measures)
        self._settings(plan, {"mode": "score"})
        return self._many(self._score_pair(pair, plan) for pair in _checks.items(pairs))

    def _many(self, jobs: Iterable[Job[Estimate]]) -> Iterator[Estimate]:
        outcomes = self._engine._run(map(caught, jobs))
        return (self._failure(str(x)) if isinstance(x, Exception) else x for x in outcomes)

    def _failure(self, reason: str) -> Estimate:
        return Estimate(status="error", error=reason, abstain=True if self._policy else None)

    def _plan(self, measures: Sequence[str]) -> Plan:
        names = catalog.checked(measures) + (self._policy._measures if self._policy else ())
        dtype = str(self._model.dtype).removeprefix("torch.")
        settings: dict[str, Any] = {"model": self._model.origin, "dtype": dtype}
        settings |= {"weights": self._identity.digest(), **self._method}
        if settings["template"] not in (None, "auto"):  # it may be long, and is in every result
            settings["template"] = hashlib.sha256(settings["template"].encode()).hexdigest()[:16]
        return Plan(settings, tuple(dict.fromkeys(names)))

    def _how_sampled(self, sampling: Sampling) -> dict[str, Any]:
        how = {"mode": "ask", "sampler": self._sampler and self._sampler._model}
        return how | {k: v for k, v in vars(sampling).items() if k != "seed"}

    def _settings(self, plan: Plan, more: dict[str, Any]) -> dict[str, Any]:
        """Raises if the policy was fitted with others."""
        if self._policy:
            self._policy._check(plan.settings | more)
        return plan.settings | more

    def _source(self, prompt: Prompt) -> PathSource:
        return PathSource(prompt, self._prompter, self._extractor, self._vocabulary, self._model)

    def _ask(self, prompt: Prompt, sampling: Sampling, plan: Plan) -> Job[Estimate]:
        settings = self._settings(plan, self._how_sampled(sampling))
        source = self._source(prompt)
        record = catalog.need("tokens", plan.measures)
        paths = yield from source.sampled(sampling, self._sampler, record=record)
        return (yield from self._conclude(source, paths, Plan(settings, plan.measures)))

    def _score(
        self, prompt: Prompt, texts: Iterable[str], answer: object, plan: Plan
    ) -> Job[Estimate]:
        named = None if answer is None else spelling_of(answer, self._extractor.answer_type)
        source = self._source(prompt)
        paths = source.given(texts)
        mode = "score a named answer" if named else "score"
        settings = self._settings(plan, {"mode": mode, "n_paths": len(paths)})
        return (yield from self._conclude(source, paths, Plan(settings, plan.measures), named))

    def _score_pair(self, pair: Any, plan: Plan) -> Job[Estimate]:
        if not isinstance(pair, (tuple, list)) or len(pair) != 2:
            raise TypeError("Each item must be a pair of a prompt and its paths.")
        return (yield from self._score(pair[0], pair[1], None, plan))

    def _conclude(
        self, source: PathSource, paths: list[Reasoning], plan: Plan, named: Spelling | None = None
    ) -> Job[Estimate]:
        ballot = Ballot(paths, source.question, self._similarity, plan.measures, named)
        scores = yield from ballot.score(source, paths)
        estimate = replace(ballot.estimate([scores]), settings=plan.settings)
        return self._policy.apply(estimate) if self._policy else estimate
