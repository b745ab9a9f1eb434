"""Puts a pipeline together for a local model, a model on a server, or no model."""

import functools
import json
import os
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from pyuqfast import _checks, registry
from pyuqfast._digests import text_digest
from pyuqfast.calibration.policy import Policy, defaults
from pyuqfast.calibration.probing.fitted import Fitted
from pyuqfast.engine.logged import LogExecutor
from pyuqfast.engine.loop import Executor
from pyuqfast.engine.models import tokenizer as tokenizers
from pyuqfast.engine.remote.eyes import ServerEyes
from pyuqfast.engine.seeing import Eyes
from pyuqfast.errors import InputError
from pyuqfast.measures.catalog import of_source
from pyuqfast.measures.similarity import Similarity
from pyuqfast.method.member import Member, ProbeFacts
from pyuqfast.method.steps import Method
from pyuqfast.options import (
    BUILT_IN_TEMPLATES,
    Answers,
    Batching,
    Checking,
    Embedding,
    Imaging,
    Options,
    Prompts,
)
from pyuqfast.pipeline.fallback import Fallback
from pyuqfast.pipeline.pipeline import Pipeline
from pyuqfast.prompts.prompter import Prompter
from pyuqfast.prompts.thoughts import Thoughts
from pyuqfast.prompts.vocabulary import Vocabulary

if TYPE_CHECKING:
    from pyuqfast.engine.remote.connection import Connection

ScorerOptions = Mapping[type[Options], Any]  # by their class

WITHOUT_A_MODEL = (Answers, Checking)
ON_A_SERVER = (Prompts, Answers, Checking, Embedding)
LOCAL = (*ON_A_SERVER, Imaging, Batching)


def checked_options(given: dict[str, Any], policy: Any, *classes: type[Options]) -> ScorerOptions:
    """Check a scorer's options, which may be of these classes, before the slow load."""
    _checks.optional("policy", policy, Policy)
    known = {name for options in classes for name in options.names()}
    if unknown := sorted(given.keys() - known):
        raise TypeError(f"There is no option {unknown[0]!r} here.")

    given = defaults(policy, None, *classes) | given
    options: ScorerOptions = {own: own.among(given) for own in LOCAL}
    template = options[Prompts].template
    if template not in BUILT_IN_TEMPLATES and "{question}" not in template:
        raise InputError(
            "template must be 'auto', 'instruction', None, or a string that holds {question}."
        )
    for kind in registry.kinds():
        kind.record.check_scorer_options(options)
    _similarity(options)
    return options


def without_a_model(options: ScorerOptions, policy: Policy | None) -> Pipeline:
    why = "replies list only their likeliest tokens"
    return Pipeline(
        method=Method([], _similarity(options)),
        executor=LogExecutor(),
        options=options,
        fixed_settings=options[Answers].settings,
        policy=policy,
        unavailable=dict.fromkeys(["token_entropy", *of_source("table")], why),
    )


def local(
    options: ScorerOptions,
    policy: Policy | None,
    model: Any,
    tokenizer: Any,
    probe: Fitted | None,
    sampler: Any,
) -> Pipeline:
    from pyuqfast.engine.local.executor import LocalExecutor
    from pyuqfast.engine.models.vision.eyes import LocalEyes

    processor = tokenizer if hasattr(tokenizer, "image_processor") else None
    tokenizer = processor.tokenizer if processor else tokenizer
    tokenizer = tokenizers.with_chat_template(tokenizer)
    executor = LocalExecutor(model, options[Batching])
    info = executor.model
    if probe:
        executor = executor.tapping(probe.layers, probe.weights)
    eyes = LocalEyes(info, tokenizer, processor, options[Imaging].processor_kwargs, executor)
    member = _member(options, tokenizer, info.context, info.vocab_size, info.eos_ids, eyes)
    member = replace(member, sampler=sampler)
    if probe:
        facts = ProbeFacts(probe.bias, probe.has_seen, probe.settings["parts"])
        member = replace(member, probe=facts)
    return _pipeline(options, executor, member, tokenizer, policy=policy, probe=probe)


def on_a_server(
    options: ScorerOptions,
    policy: Policy | None,
    connection: "Connection",
    model: str | None,
    tokenizer: Any,
) -> Pipeline:
    from pyuqfast.engine.remote import discovery
    from pyuqfast.engine.remote.connection import submit
    from pyuqfast.engine.remote.executor import ServerExecutor

    _checks.optional("model", model, str)
    served = submit(discovery.identify(connection, model)).result()
    if tokenizer is None or isinstance(tokenizer, (str, os.PathLike)):
        tokenizer = tokenizers.load_for_a_server(tokenizer or served.tokenizer)
    tokenizer = tokenizers.with_chat_template(tokenizer)
    submit(discovery.examine(served, tokenizer)).result()

    dialect = served.dialect
    unavailable = {"token_entropy": "no server gives a whole distribution"}
    if not dialect.reads_prompts:
        unavailable |= dict.fromkeys(of_source("tokens"), f"{dialect.name} scores no given tokens")
    if not dialect.most_named:
        unavailable |= dict.fromkeys(of_source("table"), "this server lists only likely tokens")

    vocab_size = min(len(tokenizer), served.vocab_size or len(tokenizer))
    stop_ids = tokenizers.eos_ids_beside(tokenizer)
    eyes = ServerEyes(tokenizer, served.may_see, served.image_marker)
    member = _member(options, tokenizer, served.context, vocab_size, stop_ids, eyes)
    executor = ServerExecutor(served)
    return _pipeline(options, executor, member, tokenizer, policy=policy, unavailable=unavailable)


def with_fallback(pipeline: Pipeline, fallback: Pipeline | None) -> Pipeline:
    return replace(pipeline, fallback=Fallback.of(fallback)) if fallback else pipeline


def _similarity(options: ScorerOptions) -> Similarity:
    return Similarity(options[Answers].similarity)


def _member(
    options: ScorerOptions,
    tokenizer: Any,
    context_length: int | None,
    vocab_size: int,
    stop_ids: frozenset[int],
    eyes: Eyes,
) -> Member:
    labels = options[Answers].labels or ()
    prompter = Prompter(tokenizer, options[Prompts], labels, context_length, eyes)
    eos = tokenizer.eos_token_id
    if eos is not None and eos < vocab_size:
        stop_ids |= {eos}
    return Member(
        prompter=prompter,
        vocabulary=Vocabulary(tokenizer, vocab_size, stop_ids),
        thoughts=Thoughts().with_own(prompter.chat.thought_marks(tokenizer)),
        answers=options[Answers],
        context_length=context_length,
    )


def _pipeline(
    options: ScorerOptions, executor: Executor, member: Member, tokenizer: Any, **more: Any
) -> Pipeline:
    of_options = options[Answers].settings() | options[Prompts].settings()
    vocabulary = tokenizers.vocabulary_digest(tokenizer)
    settings = functools.partial(_fixed_settings, of_options, tokenizer, vocabulary)
    pipeline = Pipeline(Method([member], _similarity(options)), executor, options, settings, **more)
    if pipeline.policy or pipeline.probe:
        pipeline.scorer_settings()  # which refuses one that was fitted for another model
    return pipeline


def _fixed_settings(of_options: dict[str, Any], tokenizer: Any, vocabulary: str) -> dict[str, Any]:
    """A user may change the chat template between calls, so it is digested each time."""
    parts = json.dumps([vocabulary, tokenizer.chat_template], sort_keys=True)
    return of_options | {"tokenizer_digest": text_digest(parts)}
