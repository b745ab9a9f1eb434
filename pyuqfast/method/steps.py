"""The method's steps in their order, for one model or an ensemble of them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from pyuqfast.engine.requests import Job, UseMember
from pyuqfast.estimate import Estimate
from pyuqfast.kinds.answer import model_reading
from pyuqfast.measures import texts
from pyuqfast.measures.catalog import need, of_source
from pyuqfast.measures.similarity import Similarity
from pyuqfast.measures.table import table_measures
from pyuqfast.measures.tokens import token_measures
from pyuqfast.method import scoring
from pyuqfast.method.batched_jobs import in_a_thread, together
from pyuqfast.method.conclude import conclude
from pyuqfast.method.events import Spelling
from pyuqfast.method.groups import Group, LogprobBounds, ModelPaths
from pyuqfast.method.member import Member
from pyuqfast.method.read import PathReader, Reasoning
from pyuqfast.method.sample import sample
from pyuqfast.method.vote import MOST_TIED_CANDIDATES, Ballot, ballot_of, with_words_kept
from pyuqfast.options import Sampling, Scoring
from pyuqfast.prompts.prompter import Question

_T = TypeVar("_T")


class Part(NamedTuple):
    """One value of a reply that is voted on and scored. A short answer is a reply's only part."""

    groups: Sequence[Group]  # each member's paths, cut where this value begins
    named: Reasoning | None = None  # its answer is scored in place of the vote's winner
    options: Sequence[Spelling] = ()  # these are scored too, though no path may give them


@dataclass(frozen=True)
class Method:
    members: Sequence[Member]
    similarity: Similarity
    is_ensemble: bool = False

    def sample(
        self, question: Question, sampling: Sampling, to_end: bool = False
    ) -> Job[list[ModelPaths]]:
        groups, stats_follow = [], need("tokens", sampling.measures) and not self.is_ensemble
        for number, member in enumerate(self.members):
            reader = PathReader(member, question)
            seeded = sampling.model_copy(update={"seed": sampling.seed + number})
            job = sample(reader, seeded, self.similarity, stats_follow=stats_follow, to_end=to_end)
            groups.append(ModelPaths.of(reader, (yield from self._on(number, job))))
        return groups

    def read(self, question: Question, texts: Any) -> Job[ModelPaths]:
        reader = PathReader(self.members[0], question)
        return ModelPaths.of(reader, (yield from model_reading.read(reader, reader.given(texts))))

    def estimates(self, parts: Sequence[Part], options: Scoring) -> Job[list[Estimate]]:
        """The parts share their forward passes."""
        return together([self.estimate(part, options) for part in parts])

    def estimate(self, part: Part, options: Scoring) -> Job[Estimate]:
        """Vote, have each member score the candidates after its own paths, and conclude."""
        groups, named, listed = part
        if options.weighted:  # otherwise the probe waits for the table, which forwards its tokens
            groups = [(yield from groups[0].probed())]
        answers, named = with_words_kept([path for one in groups for path in one.paths], named)
        left = iter(answers)
        groups = [group.with_answers([next(left) for _ in group.paths]) for group in groups]
        first, paths = groups[0], [path for group in groups for path in group.paths]
        voting = first.question, first.extractor, self.similarity, named
        ballot = yield from ballot_of(paths, *voting, weighted=options.weighted)
        ballot.also_score(listed)
        table, found = None, dict[str, float]()
        chooses_labels = bool(ballot.labels) and first.has_model
        if ballot.contenders or chooses_labels:
            table, found = yield from self._score(groups, ballot, options.measures)
        if chooses_labels and table is not None:
            # All labels are candidates, so the vote can wait for the table.
            paths = scoring.choose_labels(paths, first.extractor, table[0])
        paths = (yield from replace(first, paths=paths).probed()).paths
        if chooses_labels:
            ballot = yield from ballot_of(paths, *voting, weighted=options.weighted)
        if ballot.contenders and need("texts", options.measures):
            found |= yield from self._text_measures(ballot, first.question, options.measures)
        measures = {name: found[name] for name in options.measures if ballot.contenders}
        estimate = conclude(first, paths, ballot, table, measures)
        if ballot.labels and estimate.candidates:
            return replace(estimate, expected=(yield from first.expected_rating(ballot, table)))
        return estimate

    def _score(
        self, groups: Sequence[Group], ballot: Ballot, measures: Sequence[str]
    ) -> Job[tuple[LogprobBounds | None, dict[str, float]]]:
        if len(ballot.contenders) > MOST_TIED_CANDIDATES and not ballot.labels:
            support = Counter[str]()
            for number, group in enumerate(groups):
                support.update((yield from self._on(number, group.support(ballot))))
            if support:
                ballot.shortlist(support)
        rows, readings = [], []
        for number, group in enumerate(groups):
            # First, since a given path that is forwarded for the table alone keeps no logits.
            if need("tokens", measures):
                readings += yield from self._on(number, group.token_readings())
            how = {"has_all_paths": len(groups) == 1, "tight": need("table", measures)}
            rows.append((yield from self._on(number, group.table(ballot, **how))))
        found = token_measures(readings) if readings else {}
        if rows[0] is None:
            return None, found
        table = np.concatenate([some for some in rows if some is not None], axis=1)
        return table, found | (table_measures(table[0]) if need("table", measures) else {})

    def _text_measures(
        self, ballot: Ballot, question: str, measures: Sequence[str]
    ) -> Job[dict[str, float]]:
        names = [name for name in measures if name in of_source("texts")]
        work = partial(texts.measures_of, ballot.compared, self.similarity, question, names)
        is_quick = texts.is_quick(ballot.compared, self.similarity)
        return work() if is_quick else (yield from in_a_thread(work))

    def _on(self, member: int, job: Job[_T]) -> Job[_T]:
        if self.is_ensemble:
            yield UseMember(member)
        return (yield from job)
