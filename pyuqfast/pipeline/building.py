"""Puts a pipeline together for a local model, a model on a server, or no model."""

import copy
import functools
import json
import os
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from pyuqfast import _checks
from pyuqfast._digests import text_digest
from pyuqfast.calibration.policy import Policy, defaults
from pyuqfast.calibration.probing.fitted import Fitted
from pyuqfast.engine.logged import LogExecutor
from pyuqfast.engine.loop import Executor
from pyuqfast.engine.models import tokenizer as tokenizers
from pyuqfast.errors import InputError
from pyuqfast.kinds.answer.extract import Extractor
from pyuqfast.kinds.sentences.lazy_checker import LazyChecker
from pyuqfast.measures.catalog import of_source
from pyuqfast.measures.similarity import Similarity
from pyuqfast.method.member import Member, ProbeFacts
from pyuqfast.method.steps import Method
from pyuqfast.options import BUILT_IN_TEMPLATES, Answers, Batching, Checking, Options, Prompts
from pyuqfast.pipeline.pipeline import Pipeline
from pyuqfast.prompts.prompter import Prompter
from pyuqfast.prompts.vocabulary import Vocabulary

if TYPE_CHECKING:
    from pyuqfast.engine.remote.connection import Connection


class Assembly:
    """Checks the options before the slow load. `kinds` are the classes of options that it takes."""

    def __init__(self, options: dict[str, Any], policy: Any, *kinds: type[Options]) -> None:
        _checks.optional("policy", policy, Policy)
        for name in sorted(options.keys() - {name for kind in kinds for name in kind.names()}):
            raise TypeError(f"There is no option {name!r} here.")
        options = defaults(policy, None, *kinds) | options
        self._answers, self._prompts = Answers.among(options), Prompts.among(options)
        self._policy, self._batching = policy, Batching.among(options)
        self._checker = Checking.among(options).checker
        answers, template = self._answers, self._prompts.template
        if template not in BUILT_IN_TEMPLATES and "{question}" not in template:
            raise InputError(
                "template must be 'auto', 'instruction', None, or a string that holds {question}."
            )
        self._extractor = Extractor(answers.answer_type, answers.cue, answers.labels)
        self._similarity = Similarity(answers.similarity)

    def without_model(self) -> Pipeline:
        why = "replies list only their likeliest tokens"
        unavailable = dict.fromkeys(["token_entropy", *of_source("table")], why)
        parts = Method([], self._similarity), LogExecutor(), self._extractor
        return Pipeline(
            *parts,
            self._answers.settings,
            self._policy,
            unavailable=unavailable,
            checker=self._checker_for(None),
        )

    def local(self, model: Any, tokenizer: Any, probe: Fitted | None, sampler: Any) -> Pipeline:
        from pyuqfast.engine.local.executor import LocalExecutor

        tokenizer = tokenizers.with_chat_template(tokenizer)
        executor = LocalExecutor(model, self._batching)
        info = executor.model
        member = self._member(tokenizer, info.context, info.vocab_size, info.eos_ids)
        if probe:
            executor = executor.tapping(probe.layers, probe.weights)
            member = replace(
                member, probe=ProbeFacts(probe.bias, probe.has_seen, probe.settings["parts"])
            )
        return self._pipeline(executor, replace(member, sampler=sampler), tokenizer, probe=probe)

    def on_server(self, connection: "Connection", model: str | None, tokenizer: Any) -> Pipeline:
        from pyuqfast.engine.remote import discovery
        from pyuqfast.engine.remote.connection import submit
        from pyuqfast.engine.remote.executor import ServerExecutor

        _checks.optional("model", model, str)
        served = submit(discovery.identify(connection, model)).result()
        if tokenizer is None or isinstance(tokenizer, (str, os.PathLike)):
            tokenizer = tokenizers.load_for_a_server(tokenizer or served.tokenizer)
        tokenizer = tokenizers.with_chat_template(tokenizer)
        submit(discovery.examine(served, tokenizer)).result()

        dialect, why = served.dialect, {"token_entropy": "no server gives a whole distribution"}
        if not dialect.reads_prompts:
            why |= dict.fromkeys(of_source("tokens"), f"{dialect.name} scores no given tokens")
        if not dialect.most_named:
            why |= dict.fromkeys(of_source("table"), "this server lists only likely tokens")
        size = min(len(tokenizer), served.vocab_size or len(tokenizer))
        member = self._member(tokenizer, served.context, size, tokenizers.eos_ids_beside(tokenizer))
        return self._pipeline(ServerExecutor(served), member, tokenizer, unavailable=why)

    def _checker_for(self, model: Any) -> LazyChecker | None:
        return LazyChecker(self._checker, model) if self._checker else None

    def _member(
        self, tokenizer: Any, context_length: int | None, size: int, stop: frozenset[int]
    ) -> Member:
        prompter = Prompter(tokenizer, self._prompts, self._extractor, context_length)
        eos, extractor = tokenizer.eos_token_id, copy.copy(self._extractor)
        stop |= {eos} if eos is not None and eos < size else set()
        extractor.thoughts = extractor.thoughts.with_own(prompter.chat.thought_marks(tokenizer))
        return Member(prompter, extractor, Vocabulary(tokenizer, size, stop), context_length)

    def _pipeline(
        self, executor: Executor, member: Member, tokenizer: Any, **more: Any
    ) -> Pipeline:
        fixed = self._answers.settings() | self._prompts.settings()
        vocabulary = tokenizers.vocabulary_digest(tokenizer)
        settings = functools.partial(_settings, fixed, tokenizer, vocabulary)
        method = Method([member], self._similarity)
        more["checker"] = self._checker_for(getattr(executor, "model", None))
        pipeline = Pipeline(method, executor, member.extractor, settings, self._policy, **more)
        if pipeline.policy or pipeline.probe:
            pipeline.settings()  # refuses one that was fitted for another model
        return pipeline


def _settings(fixed: dict[str, Any], tokenizer: Any, vocabulary: str) -> dict[str, Any]:
    """A user may change the chat template between calls."""
    parts = json.dumps([vocabulary, tokenizer.chat_template], sort_keys=True)
    return fixed | {"tokenizer_digest": text_digest(parts)}
