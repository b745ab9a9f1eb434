"""The method's steps, for one model or an ensemble of them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np

from pyuqfast.engine.requests import Job, UseMember
from pyuqfast.estimate import Estimate
from pyuqfast.measures import texts
from pyuqfast.measures.catalog import need, of_source
from pyuqfast.measures.similarity import Similarity
from pyuqfast.measures.table import table_measures
from pyuqfast.measures.tokens import token_measures
from pyuqfast.method.batched_jobs import in_a_thread
from pyuqfast.method.conclude import conclude
from pyuqfast.method.events import Spelling
from pyuqfast.method.groups import Group, LogprobBounds, ModelPaths
from pyuqfast.method.member import Member
from pyuqfast.method.path_reader import PathReader
from pyuqfast.method.paths import Reasoning
from pyuqfast.method.sampling import sample
from pyuqfast.method.table import Precision
from pyuqfast.method.vote import MOST_TIED_CANDIDATES, Ballot
from pyuqfast.options import Sampling

_T = TypeVar("_T")


class Part(NamedTuple):
    """One value of a reply that is voted on and scored."""

    group: Group  # the paths, cut where this value begins
    named: Reasoning | None = None  # its answer is scored in place of the vote's winner
    options: Sequence[Spelling] = ()  # these are scored too, though no path may give them


class Scores(NamedTuple):
    table: LogprobBounds | None
    measures: dict[str, float]  # those that come from the model


@dataclass(frozen=True)
class Method:
    members: Sequence[Member]
    similarity: Similarity
    is_ensemble: bool = False

    def sample(
        self, readers: Sequence[PathReader], sampling: Sampling, to_end: bool = False
    ) -> Job[list[ModelPaths]]:
        """Have each member sample its paths. There is a reader for each."""
        stats_follow = need("tokens", sampling.measures) and not self.is_ensemble
        groups = []
        for number, reader in enumerate(readers):
            seeded = sampling.model_copy(update={"seed": sampling.seed + number})
            job = sample(reader, seeded, self.similarity, stats_follow=stats_follow, to_end=to_end)
            groups.append((yield from self._on(number, job)))
        return groups

    def estimate(self, part: Part, measures: Sequence[str]) -> Job[Estimate]:
        """Take all the steps for a value that has only one normal form: vote, score, conclude."""
        ballot = Ballot(part.group.paths, part.named)
        ballot.also_score(part.options)
        scores = Scores(None, {})
        if ballot.contenders:
            scores = yield from self.score([part.group], ballot, measures)
        group = yield from part.group.probed()
        return (yield from self.conclude(group, ballot, scores, measures))

    def score(
        self, groups: Sequence[Group], ballot: Ballot, measures: Sequence[str]
    ) -> Job[Scores]:
        """Have each member score the ballot's candidates after its own paths."""
        if len(ballot.contenders) > MOST_TIED_CANDIDATES and not ballot.labels:
            yield from self._shortlist(groups, ballot)

        precision = Precision(has_all_paths=len(groups) == 1, is_tight=need("table", measures))
        tables = []
        readings = []
        for number, group in enumerate(groups):
            # These come first, since a path that is forwarded for the table alone keeps no logits.
            if need("tokens", measures):
                readings += yield from self._on(number, group.token_readings())
            tables.append((yield from self._on(number, group.table(ballot, precision))))

        found = token_measures(readings) if readings else {}
        known = [table for table in tables if table is not None]
        if not known:
            return Scores(None, found)
        table = np.concatenate(known, axis=1)
        if need("table", measures):
            found |= table_measures(table[0])
        return Scores(table, found)

    def _shortlist(self, groups: Sequence[Group], ballot: Ballot) -> Job[None]:
        support = Counter[str]()
        for number, group in enumerate(groups):
            support.update((yield from self._on(number, group.support(ballot))))
        if support:
            ballot.shortlist(support)

    def conclude(
        self, group: Group, ballot: Ballot, scores: Scores, measures: Sequence[str]
    ) -> Job[Estimate]:
        """Add the measures of the answers' texts, and make the estimate. `group` has all paths."""
        if not ballot.contenders:
            return conclude(group, ballot, scores.table, {})
        found = dict(scores.measures)
        if need("texts", measures):
            names = [name for name in measures if name in of_source("texts")]
            work = partial(
                texts.measures_of, ballot.compared, self.similarity, group.question, names
            )
            is_quick = texts.is_quick(ballot.compared, self.similarity)
            found |= work() if is_quick else (yield from in_a_thread(work))
        return conclude(group, ballot, scores.table, {name: found[name] for name in measures})

    def _on(self, member: int, job: Job[_T]) -> Job[_T]:
        """Run a job on one member's model."""
        if self.is_ensemble:
            yield UseMember(member)
        return (yield from job)
