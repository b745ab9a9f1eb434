"""Questions in, estimates out."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Self, Unpack

from pyuqfast import _checks
from pyuqfast.calibration.policy import Policy
from pyuqfast.engine.remote.connection import Connection
from pyuqfast.engine.remote.executor import API_KEY_VARIABLE
from pyuqfast.engine.remote.sampler import OpenAISampler
from pyuqfast.errors import InputTypeError
from pyuqfast.estimate import Estimate
from pyuqfast.kinds.decisions import inputs_of_input, parse_questions
from pyuqfast.options import (
    Sampling,
    SamplingKeywords,
    Scoring,
    ScoringKeywords,
    takes,
)
from pyuqfast.pipeline import building
from pyuqfast.pipeline.pipeline import Pipeline
from pyuqfast.probe import Probe, fitted_of
from pyuqfast.prompts.prompter import Prompt
from pyuqfast.records.columns import Columns
from pyuqfast.records.images import FILES
from pyuqfast.records.inputs import Inputs, inputs_of_item

if TYPE_CHECKING:
    import torch

Context = str | Sequence[str] | None
Images = Any  # a path, bytes or a PIL image, or a list of those
Row = Mapping[str, Any]
Questions = Mapping[str, Any]
Tools = Sequence[Mapping[str, Any]] | None


class Scorer:
    """Samples reasoning paths, votes, and scores the voted answer under every path."""

    @takes(*building.LOCAL)
    def __init__(
        self,
        model: "torch.nn.Module",
        tokenizer: Any,
        *,
        policy: Policy | None = None,
        probe: Probe | None = None,
        sampler: OpenAISampler | None = None,
        fallback: "Scorer | None" = None,
        **options: Any,
    ) -> None:
        """Wrap a transformers model and its tokenizer, or its processor.

        A `policy` fills in each estimate's `confidence` and `abstain`. A `probe` rates each path. A
        `sampler` draws the paths from an API, and the model only scores them. A `fallback` is
        another scorer, which answers where the policy abstains.
        """
        checked = _checked_options(
            policy=policy, probe=probe, sampler=sampler, fallback=fallback, **options
        )
        fitted = fitted_of(probe) if probe else None
        pipeline = building.local(checked, policy, model, tokenizer, fitted, sampler)
        self._pipeline: Pipeline = _with_fallback(pipeline, fallback)

    @classmethod
    def from_pretrained(
        cls,
        name_or_folder: str | os.PathLike[str],
        *,
        device: "str | torch.device | None" = None,
        dtype: "str | torch.dtype | None" = None,
        quantize: str | None = None,
        revision: str | None = None,
        model_kwargs: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Self:
        """Load a model from the Hugging Face Hub, a folder or a GGUF file.

        A GGUF file on the Hub is named like ``owner/repo:Q4_K_M``. `options` go to the constructor.

        By default it runs on a GPU if there is one, in the fastest dtype that the device has.
        ``quantize="q8_0"`` quantises a checkpoint as it loads, which makes it another model.
        `model_kwargs`, such as `quantization_config`, `device_map` or `trust_remote_code`, go to
        transformers.
        """
        _checked_options(**options)  # which refuses a bad option before the slow load
        from pyuqfast.engine.models import loading

        policy = options.get("policy")
        has_a_dtype = dtype is not None or not {"dtype", "torch_dtype"}.isdisjoint(
            model_kwargs or ()
        )
        if policy and not has_a_dtype and policy.settings.get("mode") != "ensemble":
            dtype = policy.settings.get("dtype")
        fitted = policy or options.get("probe")
        if fitted and quantize is None and fitted.settings.get("mode") != "ensemble":
            quantize = fitted.settings.get("quantize")
        model, tokenizer = loading.load(
            name_or_folder, device, dtype, revision, model_kwargs, quantize
        )
        return cls(loading.adopt(model), tokenizer, **options)

    @classmethod
    def from_server(
        cls,
        base_url: str,
        model: str | None = None,
        *,
        tokenizer: Any = None,
        api_key: str | None = None,
        timeout: float = 600.0,
        max_retries: int = 8,
        concurrency: int = 256,
        policy: Policy | None = None,
        fallback: "Scorer | None" = None,
        **options: Any,
    ) -> Self:
        """Sample and score on a vLLM, SGLang or llama.cpp server. Only a tokenizer is loaded.

        Args:
            base_url: Such as ``http://127.0.0.1:8000``, with or without ``/v1``.
            model: The server's name for its model. By default, its only one.
            tokenizer: A tokenizer, or its name or folder. By default, the one the server names.
            api_key: By default ``$PYUQFAST_SERVER_API_KEY``.
            timeout: For the whole of one request, in seconds.
            max_retries: Of a request, while the server is busy or away. Eight last 70 s or more.
            concurrency: The most paths, and the most requests, in flight.
            options: The constructor's options for prompts and answers.
        """
        if options.pop("probe", None):
            raise ValueError("A probe reads hidden states, which a server does not give.")
        connection = Connection(
            base_url, api_key, API_KEY_VARIABLE, timeout, max_retries, concurrency
        )
        checked = building.checked_options(options, policy, *building.ON_A_SERVER)
        _check_fallback(fallback, policy)
        pipeline = building.on_a_server(checked, policy, connection, model, tokenizer)
        scorer = object.__new__(cls)
        scorer._pipeline = _with_fallback(pipeline, fallback)
        return scorer

    @property
    def backend(self) -> str:
        """``"shared"``, ``"cached"``, ``"plain"`` or ``"server"``."""
        return self._pipeline.executor.backend

    def release_memory(self) -> None:
        """Give back the GPU memory of earlier calls, which is otherwise kept for a minute."""
        self._pipeline.executor.release_memory()

    @takes(Sampling)
    def ask(
        self,
        prompt: Prompt,
        *,
        context: Context = None,
        images: Images = None,
        schema: Any = None,
        tools: Tools = None,
        **options: Unpack[SamplingKeywords],
    ) -> Estimate:
        """Sample paths for a string or a list of chat messages, vote, and score.

        A `context` is a passage that the question is about, or a list of passages. `images` are
        paths, bytes or PIL images, which come before the question. With a `schema`
        (a pydantic model or a JSON Schema) every path is such an object, and with `tools` it is a
        call of one. Each field then gets its own numbers. A path that reaches `max_new_tokens`
        before its answer casts no vote. With a policy, the options default to those that it was
        fitted with. So does that limit with a probe.
        """
        inputs = _inputs(prompt=prompt, context=context, images=images, schema=schema, tools=tools)
        return self._pipeline.one(inputs, options)

    @takes(Sampling)
    async def aask(
        self,
        prompt: Prompt,
        *,
        context: Context = None,
        images: Images = None,
        schema: Any = None,
        tools: Tools = None,
        **options: Unpack[SamplingKeywords],
    ) -> Estimate:
        """`ask`, in one batch with all other awaited calls. If cancelled, it leaves the batch."""
        inputs = _inputs(prompt=prompt, context=context, images=images, schema=schema, tools=tools)
        return await self._pipeline.awaited(inputs, options)

    @takes(Sampling)
    def ask_many(
        self,
        prompts: Iterable[Prompt | Row],
        *,
        schema: Any = None,
        progress: bool = False,
        **options: Unpack[SamplingKeywords],
    ) -> Iterator[Estimate]:
        """`ask` for each prompt: lazy, in order and batched. A bad prompt gives an error result.

        An item may be a record with a `question`, and perhaps a `context`, `system`, `schema` or
        `tools`. A data frame or a dataset gives its rows as records. `progress` shows a bar.
        """
        return self._many(prompts, "ask", schema, options, progress)

    @takes(Sampling)
    def check(
        self,
        prompt: Prompt,
        reply: Any,
        *,
        context: Context = None,
        images: Images = None,
        schema: Any = None,
        tools: Tools = None,
        **options: Unpack[SamplingKeywords],
    ) -> Estimate:
        """How far to trust a reply from anywhere: its answer, scored under this model's own paths.

        The reply is text, a bare answer, or an API's response. It is never one of the paths.
        `vote_share` is the share of paths that agree with it, and `candidates` has their answers.
        """
        reply = _given(reply)
        inputs = _inputs(
            prompt=prompt, reply=reply, context=context, images=images, schema=schema, tools=tools
        )
        return self._pipeline.one(inputs, options)

    @takes(Sampling)
    async def acheck(
        self,
        prompt: Prompt,
        reply: Any,
        *,
        context: Context = None,
        images: Images = None,
        schema: Any = None,
        tools: Tools = None,
        **options: Unpack[SamplingKeywords],
    ) -> Estimate:
        """`check`, in the manner of `aask`."""
        reply = _given(reply)
        inputs = _inputs(
            prompt=prompt, reply=reply, context=context, images=images, schema=schema, tools=tools
        )
        return await self._pipeline.awaited(inputs, options)

    @takes(Sampling)
    def check_many(
        self,
        pairs: Iterable[tuple[Prompt, Any] | Row],
        *,
        schema: Any = None,
        progress: bool = False,
        **options: Unpack[SamplingKeywords],
    ) -> Iterator[Estimate]:
        """`check` for each ``(prompt, reply)`` or record, in the manner of `ask_many`."""
        return self._many(pairs, "check", schema, options, progress)

    def check_sentences(
        self, prompt: Prompt, reply: Any, *, context: Context = None, images: None = None
    ) -> Estimate:
        """Give each sentence of a long reply its `support`, a `verdict` and the `evidence`.

        Nothing is sampled. They say that a sentence follows from the `context`, and not that it is
        true. They cannot be checked against `images`.
        """
        inputs = _inputs(
            "sentences", prompt=prompt, reply=_given(reply), context=context, images=images
        )
        return self._pipeline.one(inputs, {})

    def check_sentences_many(
        self,
        items: Iterable[tuple[Prompt, Any, Context] | tuple[Prompt, Any] | Row],
        *,
        context: Context = None,
        progress: bool = False,
    ) -> Iterator[Estimate]:
        """`check_sentences` for each ``(prompt, reply, context)`` or record, as in `ask_many`.

        `context` is for items that have none. Neighbours with one context share its prefix.
        """
        columns = Columns(reply="reply", kind="sentences", defaults={"context": context})
        inputs_of = partial(inputs_of_item, columns=columns, second="reply")
        return self._pipeline.many(
            items, inputs_of, {}, mode="sentences", kind="sentences", progress=progress
        )

    @takes(Scoring)
    def score(
        self,
        prompt: Prompt,
        paths: Iterable[str],
        *,
        context: Context = None,
        images: Images = None,
        schema: Any = None,
        answer: str | float | None = None,
        **options: Unpack[ScoringKeywords],
    ) -> Estimate:
        """Vote on several paths from anywhere, and score. `answer` takes the winner's place.

        An answer is likely after its own reasoning, right or wrong. So for one reply, use `check`.
        """
        _checks.items(paths, "paths")
        inputs = _inputs(
            prompt=prompt, context=context, images=images, paths=paths, schema=schema, answer=answer
        )
        return self._pipeline.one(inputs, Scoring.of(**options).given())

    @takes(Scoring)
    def score_many(
        self,
        pairs: Iterable[tuple[Prompt, Iterable[str]] | Row],
        *,
        schema: Any = None,
        progress: bool = False,
        **options: Unpack[ScoringKeywords],
    ) -> Iterator[Estimate]:
        """`score` for each ``(prompt, paths)`` or record, in the manner of `ask_many`."""
        return self._many(pairs, "score", schema, Scoring.of(**options).given(), progress)

    def decide(
        self,
        input: Any,
        questions: Questions,
        *,
        images: Images = None,
        n_orders: int | None = None,
        n_paths: int | None = None,
        **options: Any,
    ) -> Estimate:
        """Answer typed questions about one input: text, JSON values or chat messages.

        A question has a `type` (``"choice"``, ``"noul"`` for yes or no, or ``"score"``),
        `instructions` and `criteria`. Its options are scored by name, in `n_orders` orders (3).
        Nothing is sampled, unless `n_paths` has the model reason first. `options` are then those of
        `ask`. With `images`, the input may be None.
        """
        inputs = _inputs("decisions", prompt=input, questions=questions, images=images)
        return self._pipeline.one(inputs, _deciding(n_orders, n_paths, options))

    async def adecide(
        self,
        input: Any,
        questions: Questions,
        *,
        images: Images = None,
        n_orders: int | None = None,
        n_paths: int | None = None,
        **options: Any,
    ) -> Estimate:
        """`decide`, in the manner of `aask`."""
        inputs = _inputs("decisions", prompt=input, questions=questions, images=images)
        return await self._pipeline.awaited(inputs, _deciding(n_orders, n_paths, options))

    def decide_many(
        self,
        items: Iterable[Any],
        questions: Questions | None = None,
        *,
        n_orders: int | None = None,
        n_paths: int | None = None,
        progress: bool = False,
        **options: Any,
    ) -> Iterator[Estimate]:
        """`decide` for each item, in the manner of `ask_many`.

        An item is an input, or a record with an `input` and perhaps `questions` of its own.
        """
        defaults = {} if questions is None else {"questions": parse_questions(questions)}
        return self._pipeline.many(
            items,
            partial(
                inputs_of_input, columns=Columns(kind="decisions", defaults=defaults, sources=FILES)
            ),
            _deciding(n_orders, n_paths, options),
            mode="decide",
            kind="decisions",
            defaults=defaults,
            progress=progress,
        )

    def _many(
        self,
        items: Iterable[Any],
        mode: str,
        schema: Any,
        options: Mapping[str, Any],
        progress: bool,
    ) -> Iterator[Estimate]:
        """Ask, check or score each item. An item's own schema or tools come before `schema`."""
        defaults = {"schema": schema}
        columns = Columns(
            reply="reply" if mode == "check" else None, defaults=defaults, sources=FILES
        )
        second = {"check": "reply", "score": "paths"}.get(mode)
        return self._pipeline.many(
            items,
            partial(inputs_of_item, columns=columns, second=second),
            options,
            mode=mode,
            kind=None if schema is None else "fields",
            defaults=defaults,
            progress=progress,
        )


def _inputs(kind: str | None = None, /, **values: Any) -> Inputs:
    return Inputs(values, kind, FILES)


def _checked_options(
    policy: Any = None, probe: Any = None, sampler: Any = None, fallback: Any = None, **options: Any
) -> building.ScorerOptions:
    _checks.optional("sampler", sampler, OpenAISampler)
    _checks.optional("probe", probe, Probe)
    _check_fallback(fallback, policy)
    return building.checked_options(options, policy, *building.LOCAL)


def _check_fallback(fallback: Any, policy: Any) -> None:
    _checks.optional("fallback", fallback, Scorer)
    if fallback and not policy:
        raise ValueError("A fallback answers where a policy abstains: give a policy too.")


def _with_fallback(pipeline: Pipeline, fallback: Scorer | None) -> Pipeline:
    return building.with_fallback(pipeline, pipeline_of(fallback) if fallback else None)


def _deciding(n_orders: int | None, n_paths: int | None, options: dict[str, Any]) -> dict[str, Any]:
    given = {"n_orders": n_orders, "n_paths": None if n_paths == 0 else n_paths}
    return options | {name: value for name, value in given.items() if value is not None}


def _given(reply: Any) -> Any:
    if reply is None:
        raise InputTypeError("reply must be text, not None.", "reply")
    return reply


def pipeline_of(scorer: Scorer) -> Pipeline:
    """Give the rest of this package a scorer's pipeline."""
    return scorer._pipeline  # noqa: SLF001 (this module's own name)
