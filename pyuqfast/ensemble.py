"""The same method over several models, in place of several paths of one."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Self, TypeVar

from torch import nn

from pyuqfast import _checks
from pyuqfast.engine import variants
from pyuqfast.engine.tasks import Job, caught
from pyuqfast.estimate import Estimate
from pyuqfast.measures import catalog
from pyuqfast.method.conclude import Ballot
from pyuqfast.method.paths import PathSource, Reasoning
from pyuqfast.prompts import Prompt
from pyuqfast.sampling import Sampling
from pyuqfast.scorer import Scorer

_T = TypeVar("_T")
_Answers = tuple[PathSource, list[Reasoning]]

_MAX_MEMBERS = 256
_PROMPTS_AT_ONCE = 64


class Ensemble:
    """Each member answers, and the most frequent answer is scored under each.

    A member scores it after its own reasoning. Members may differ in tokenizer and template.
    """

    def __init__(self, members: Iterable[Scorer]) -> None:
        self._members = list(_checks.items(members))
        _checks.whole_number("The number of members", len(self._members), 1, _MAX_MEMBERS)
        for member in self._members:
            if not isinstance(member, Scorer):
                raise TypeError(f"A member must be a Scorer, not {type(member).__name__}.")
            if member._policy:
                raise ValueError("A member has a policy, which holds for that model alone.")
        for option in "answer_type", "similarity":
            if len({member._method[option] for member in self._members}) > 1:
                raise ValueError(f"The members differ in {option}, so they cannot share a vote.")

    @classmethod
    def from_adapters(cls, scorer: Scorer, adapters: Iterable[str]) -> Self:
        """One member for each named PEFT adapter of the scorer's model. They share its weights."""
        views = [variants.with_adapter(scorer._model, name) for name in _checks.items(adapters)]
        return cls(_like(scorer, view) for view in views)

    @classmethod
    def from_dropout(cls, scorer: Scorer, *, n_members: int = 8, seed: int = 0) -> Self:
        """MC dropout: each member is the scorer's model under one fixed dropout mask."""
        _checks.whole_number("n_members", n_members, 1, _MAX_MEMBERS)
        _checks.whole_number("seed", seed, -(2**63))
        views = [variants.with_dropout(scorer._model, f"{seed} {i}") for i in range(n_members)]
        return cls(_like(scorer, view) for view in views)

    def ask(
        self,
        prompt: Prompt,
        *,
        n_paths: int = 1,
        temperature: float = 0.0,
        top_p: float = 1.0,
        max_new_tokens: int = 256,
        seed: int | None = None,
        measures: Sequence[str] = (),
    ) -> Estimate:
        """As `Scorer.ask`, with `n_paths` from each member: by default its most likely tokens."""
        sampling = Sampling.checked(n_paths, max_new_tokens, temperature, top_p, seed)
        (outcome,) = self._outcomes([prompt], sampling, catalog.checked(measures))
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def ask_many(
        self,
        prompts: Iterable[Prompt],
        *,
        n_paths: int = 1,
        temperature: float = 0.0,
        top_p: float = 1.0,
        max_new_tokens: int = 256,
        seed: int | None = None,
        measures: Sequence[str] = (),
    ) -> Iterator[Estimate]:
        """`ask` for each prompt, in the manner of `Scorer.ask_many`."""
        sampling = Sampling.checked(n_paths, max_new_tokens, temperature, top_p, seed)
        names, source = catalog.checked(measures), _checks.items(prompts)
        return (
            Estimate(status="error", error=str(result)) if isinstance(result, Exception) else result
            for some in iter(lambda: list(itertools.islice(source, _PROMPTS_AT_ONCE)), [])
            for result in self._outcomes(some, sampling, names)
        )

    def _outcomes(
        self, prompts: list[Prompt], sampling: Sampling, measures: Sequence[str]
    ) -> Iterator[Estimate | Exception]:
        """One member at a time, so that only one holds keys and values."""
        failures: dict[int, Exception] = {}

        def run(member: Scorer, jobs: dict[int, Job[_T]]) -> dict[int, _T]:
            outcomes = dict(zip(jobs, member._engine._run(map(caught, jobs.values())), strict=True))
            failures.update((i, x) for i, x in outcomes.items() if isinstance(x, Exception))
            return {i: x for i, x in outcomes.items() if not isinstance(x, Exception)}

        answers = []
        for number, member in enumerate(self._members):
            own = replace(sampling, seed=sampling.seed + number)
            answers.append(run(member, {i: _answer(member, p, own) for i, p in enumerate(prompts)}))
        ballots, first = {}, self._members[0]
        for i in set(range(len(prompts))) - set(failures):
            paths = [path for own_answers in answers for path in own_answers[i][1]]
            ballots[i] = Ballot(paths, answers[0][i][0].question, first._similarity, measures)
        scores = [
            run(member, {i: ballot.score(*own_answers[i]) for i, ballot in ballots.items()})
            for member, own_answers in zip(self._members, answers, strict=True)
        ]
        settings = self._settings(sampling)
        for i in range(len(prompts)):
            yield failures.get(i) or replace(
                ballots[i].estimate([own_scores[i] for own_scores in scores]), settings=settings
            )

    def _settings(self, sampling: Sampling) -> dict[str, Any]:
        each = [member._plan(()).settings for member in self._members]
        settings = {name: [one[name] for one in each] for name in each[0]}
        return settings | self._members[0]._how_sampled(sampling) | {"mode": "ensemble"}


def _like(scorer: Scorer, view: nn.Module) -> Scorer:
    options: dict[str, Any] = scorer._method | scorer._batching | {"backend": scorer.backend}
    member = Scorer(view, scorer._tokenizer, **options)
    member._vocabulary = scorer._vocabulary  # whose tables take a second to build
    return member


def _answer(member: Scorer, prompt: Prompt, sampling: Sampling) -> Job[_Answers]:
    source = member._source(prompt)
    return source, (yield from source.sampled(sampling, member._sampler))
