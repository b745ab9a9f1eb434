"""Questions in, estimates out."""

import hashlib
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self

import torch
from torch import nn

from pyuqfast import _checks, loading
from pyuqfast.answers.extract import Extractor
from pyuqfast.answers.similarity import Similarity
from pyuqfast.estimate import Estimate
from pyuqfast.executors.local.executor import LocalExecutor
from pyuqfast.executors.remote import OpenAISampler
from pyuqfast.method.jobs import Method
from pyuqfast.method.read import Member
from pyuqfast.method.render import BUILT_IN_TEMPLATES, Prompt, Prompter
from pyuqfast.method.vocabulary import Vocabulary
from pyuqfast.pipeline import Pipeline
from pyuqfast.policy import Policy
from pyuqfast.requests import Job
from pyuqfast.sampling import Sampling


class Scorer:
    """Samples reasoning paths, votes, and scores the voted answer under every path.

    Args:
        template: ``"auto"`` puts worked examples before a string, so that the model reasons and
            ends on the cue. ``"instruction"`` only asks for that, also in chat messages. A string
            that holds ``{question}`` is used instead, and None leaves the prompt as it is.
        answer_type: ``"auto"``, ``"number"``, ``"choice"``, ``"text"``, or ``"math"``, under which
            equal formulas share a vote.
        labels: Every answer is one of these, and `Estimate.candidates` has them all.
        system: A system prompt.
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
        labels: Iterable[str] | None = None,
        system: str | None = None,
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
        extractor, judge = Extractor(answer_type, cue, labels), Similarity(similarity)
        executor = LocalExecutor(model, backend, max_batch_tokens, prefix_cache_tokens, sampler)
        context, size, eos = (
            executor.model.context,
            executor.model.vocab_size,
            tokenizer.eos_token_id,
        )
        stop = executor.model.eos_ids | ({eos} if eos is not None and eos < size else set())
        prompter = Prompter(tokenizer, template, system, extractor, context)
        vocabulary = Vocabulary(tokenizer, size, stop)
        method = Method([Member(prompter, extractor, vocabulary, context, bool(sampler))], judge)
        options: dict[str, Any] = {"answer_type": answer_type, "cue": cue, "similarity": judge.name}
        options["template"] = template if template in BUILT_IN_TEMPLATES else _digest(template)
        # These are recorded only if they are used, so that earlier policies and runs still match.
        options |= {"labels": _digest("\n".join(extractor.labels))} if extractor.labels else {}
        options |= {"system": _digest(system)} if system else {}
        self._pipeline = Pipeline(
            method, executor, options, policy, sampler.model if sampler else None
        )
        if policy:
            self._pipeline.plan()  # refuses one that was fitted for another model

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
        return self._pipeline.executor.backend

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
        return self._pipeline.ask_one(prompt, sampling, measures)

    def score(
        self,
        prompt: Prompt,
        paths: Iterable[str],
        *,
        answer: str | float | None = None,
        measures: Sequence[str] = (),
    ) -> Estimate:
        """Vote on paths from anywhere, and score. `answer` is scored in place of the vote's."""
        pipeline = self._pipeline
        return pipeline.one(pipeline.score(prompt, paths, pipeline.plan(measures), answer))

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
        return self._pipeline.ask_many(prompts, sampling, measures)

    def score_many(
        self, pairs: Iterable[tuple[Prompt, Iterable[str]]], *, measures: Sequence[str] = ()
    ) -> Iterator[Estimate]:
        """`score` for each ``(prompt, paths)``, in the manner of `ask_many`."""
        plan = self._pipeline.plan(measures).with_settings(mode="score")

        def job(pair: Any) -> Job[Estimate]:
            if not isinstance(pair, (tuple, list)) or len(pair) != 2:
                raise TypeError("Each item must be a pair of a prompt and its paths.")
            return (yield from self._pipeline.score(pair[0], pair[1], plan))

        return self._pipeline.many(map(job, _checks.items(pairs)))


def _digest(text: str | None) -> str:
    """For a setting that may be long, since every result holds it."""
    return hashlib.sha256((text or "").encode()).hexdigest()[:16]


def pipeline_of(scorer: Scorer) -> Pipeline:
    """For the rest of this package."""
    return scorer._pipeline  # noqa: SLF001 (this module's own name)
