"""The same method over several models, in place of several paths of one."""

import functools
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, Self

from torch import nn

from pyuqfast import _checks
from pyuqfast.engine.ensemble import EnsembleExecutor, side_by_side
from pyuqfast.engine.local.executor import LocalExecutor
from pyuqfast.engine.models import variants
from pyuqfast.estimate import Estimate
from pyuqfast.method.steps import Method
from pyuqfast.options import Sampling, takes
from pyuqfast.pipeline.pipeline import Pipeline
from pyuqfast.prompts.prompter import Prompt
from pyuqfast.records.columns import Columns
from pyuqfast.records.images import FILES
from pyuqfast.records.inputs import Inputs, inputs_of_item
from pyuqfast.scorer import Scorer, pipeline_of

_MAX_MEMBERS = 256


class Ensemble:
    """Each member answers, and the most frequent answer is scored under each.

    A member scores it after its own reasoning. Members may differ in tokenizer and template.
    """

    def __init__(self, members: Iterable[Scorer]) -> None:
        scorers = list(_checks.items(members))
        for scorer in scorers:
            if not isinstance(scorer, Scorer):
                raise TypeError(f"A member must be a Scorer, not {type(scorer).__name__}.")
        self._pipeline = _joined(list(map(pipeline_of, scorers)))

    @classmethod
    def from_adapters(cls, scorer: Scorer, adapters: Iterable[str]) -> Self:
        """Make a member of each named PEFT adapter of the scorer's model, sharing its weights."""
        model = _executor_of(scorer).model
        return cls._of(scorer, [variants.with_adapter(model, a) for a in _checks.items(adapters)])

    @classmethod
    def from_dropout(cls, scorer: Scorer, *, n_members: int = 8, seed: int = 0) -> Self:
        """MC dropout: each member is the scorer's model under one fixed dropout mask."""
        _checks.whole_number("n_members", n_members, 1, _MAX_MEMBERS)
        _checks.whole_number("seed", seed, -(2**63))
        model = _executor_of(scorer).model
        return cls._of(
            scorer, [variants.with_dropout(model, f"{seed} {i}") for i in range(n_members)]
        )

    @classmethod
    def _of(cls, scorer: Scorer, views: list[nn.Module]) -> Self:
        """Make a member of each view of the scorer's model, with no policy, probe or sampler."""
        base = pipeline_of(scorer)
        member = replace(base.method.members[0], sampler=None, probe=None)
        method = replace(base.method, members=[member])
        plain = replace(base, method=method, policy=None, probe=None, fallback=None)
        batching = _executor_of(scorer).batching
        members = [replace(plain, executor=LocalExecutor(view, batching)) for view in views]
        ensemble = object.__new__(cls)
        ensemble._pipeline = _joined(members)
        return ensemble

    @takes(Sampling)
    def ask(
        self, prompt: Prompt, *, n_paths: int = 1, temperature: float = 0.0, **options: Any
    ) -> Estimate:
        """Ask as `Scorer.ask` does. By default each member gives one greedy path."""
        options |= {"n_paths": n_paths, "temperature": temperature}
        return self._pipeline.one(Inputs({"prompt": prompt}, sources=FILES), options)

    @takes(Sampling)
    def ask_many(
        self, prompts: Iterable[Any], *, n_paths: int = 1, temperature: float = 0.0, **options: Any
    ) -> Iterator[Estimate]:
        """`ask` for each prompt, in the manner of `Scorer.ask_many`."""
        options |= {"n_paths": n_paths, "temperature": temperature}
        inputs_of = functools.partial(inputs_of_item, columns=Columns(sources=FILES))
        return self._pipeline.many(prompts, inputs_of, options, mode="ask")


def _executor_of(scorer: Scorer) -> LocalExecutor:
    executor = pipeline_of(scorer).executor
    if not isinstance(executor, LocalExecutor):
        raise ValueError("This needs the model's weights, and the scorer's are on a server.")
    return executor


def _joined(parts: list[Pipeline]) -> Pipeline:
    _checks.whole_number("The number of members", len(parts), 1, _MAX_MEMBERS)
    if any(part.policy for part in parts):
        raise ValueError("A member has a policy, which holds for that model alone.")
    if any(part.probe for part in parts):
        raise ValueError("A member has a probe, which holds for that model's own paths alone.")
    for option in "answer_type", "labels", "similarity":
        if len({part.fixed_settings()[option] for part in parts}) > 1:
            raise ValueError(f"The members differ in {option}, so they cannot share a vote.")
    members = [part.method.members[0] for part in parts]
    method = Method(members, parts[0].method.similarity, is_ensemble=True)
    executor = EnsembleExecutor([part.executor for part in parts])
    unavailable = {name: why for part in parts for name, why in part.unavailable.items()}
    settings = functools.partial(_settings, parts)
    return Pipeline(method, executor, parts[0].options, settings, unavailable=unavailable)


def _settings(parts: list[Pipeline]) -> dict[str, Any]:
    return side_by_side([part.fixed_settings() for part in parts])
