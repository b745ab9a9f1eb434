"""All that `eval` finds in a file of results: over whole records, over parts, and by group."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from pyuqfast import registry
from pyuqfast.calibration.evaluation import breakdown, cascade, shares, verdict
from pyuqfast.calibration.evaluation.comparison import NO_GOLD, Comparison, sureness
from pyuqfast.calibration.policy import Policy, drift_under
from pyuqfast.records.results import Result
from pyuqfast.records.sheets.gold import of_the_first_model
from pyuqfast.views import Table

if TYPE_CHECKING:
    from pyuqfast.kinds.base import Kind

_MARKED_REPLIES = 20


class Evaluation:
    """`read` gives the results. It is called more than once.

    With no graded result, there are only the figures of drift and of a fallback.
    """

    def __init__(
        self, read: Callable[[], Iterable[Result]], policy: Policy | None, by: str | None
    ) -> None:
        self._read = read
        self._policy = policy
        self.marked: list[Result] = []  # the most doubtful of the replies that can be shown marked
        self._with_parts = defaultdict[str, list[Result]](list)  # by kind
        self._parts = defaultdict[str, list[Result]](list)

        self.whole: Comparison | None = None
        self.plotted: Comparison | None = None
        self.kinds: list[Kind] = []
        self.summary: dict[str, Any] = {"schema": 1, "n": 0, "notes": []}

        is_graded = {result.correct is not None for result in read()}
        of_a_fallback = cascade.of_a_run(read())
        if True in is_graded:
            self._compare(by)
        elif by or not (policy or of_a_fallback):
            raise ValueError(NO_GOLD)
        if of_a_fallback:
            self.summary["cascade"] = of_a_fallback

        own_inputs = []
        if policy:
            graded = (x for x in read() if x.correct is not None or True not in is_graded)
            own_inputs = breakdown.note_on_own_inputs(graded, policy)
            self.summary["drift"] = drift_under(policy, (x.estimate for x in self._judged()))
        self.summary["notes"] += own_inputs
        if len(is_graded) == 2:
            # On its own records a policy errs too seldom, so those cannot correct its decisions.
            self.summary["shares"] = shares.corrected(read() if own_inputs else self._judged())
            self.summary["notes"] += breakdown.note_on_the_sample(read())

        level = self.summary[self.kinds[-1].name] if self.kinds else self.summary
        noun = self.kinds[-1].parts.noun if self.kinds else "answers"
        self.summary |= verdict.of(self.summary, level, noun, bool(own_inputs))._asdict()

    def _compare(self, by: str | None) -> None:
        groups = breakdown.groups(self._judged(), by) if by else {}
        self.whole = Comparison(self._gathering_parts(self._judged()))
        self.summary = self._summary_of(self.whole, self._judged())

        self.plotted = self.whole
        self.kinds = [kind for kind in registry.kinds() if self._parts[kind.name]]
        for kind in self.kinds:
            parts = self._parts[kind.name]
            self.plotted = Comparison(
                parts, lambda part: part.id if isinstance(part.id, str) else None
            )
            figures = self._summary_of(self.plotted, parts)
            if kind.parts.grouped_by:
                figures["groups"] = self._by_group(breakdown.by_name(parts, kind.parts))
            self.summary[kind.name] = figures | kind.view.figures(self._with_parts[kind.name])
        if by:
            self.summary["by"] = by
            self.summary["groups"] = self._by_group(groups)

    @property
    def repeats_the_whole(self) -> bool:
        """Whether each record is one part, so that the figures of the two are the same."""
        return sum(self.summary[kind.name]["n"] for kind in self.kinds) == self.summary["n"]

    def tables(self) -> dict[str, Table]:
        """Return the tables that need no gold, or little, by their titles."""
        found = {}
        if signs := self.summary.get("drift", {}).get("signs"):
            found["Drift: the share of records that show each sign"] = _table_of_signs(signs)
        if figures := self.summary.get("cascade"):
            found["The fallback"] = cascade.table_of_a_run(figures)
        return found | shares.tables(self.summary.get("shares", {}))

    def _judged(self) -> Iterator[Result]:
        """A policy judges the first model. It may change a part's value, and so its grade."""
        for result in self._read():
            if self._policy:
                result = of_the_first_model(result)
                judged = replace(result, estimate=self._policy.apply(result.estimate))
                result = registry.kind_of(judged.estimate).parts.regraded(judged)
            yield result

    def _gathering_parts(self, results: Iterable[Result]) -> Iterator[Result]:
        for result in results:
            kind = registry.kind_of_result(result)
            if parts := kind.parts.as_results(result):
                self._parts[kind.name] += parts
                estimate = replace(result.estimate, paths=())  # which are most of a file
                self._with_parts[kind.name].append(replace(result, estimate=estimate))
            if result.estimate.status == "ok" and kind.view.marked_reply(result.estimate):
                self.marked = heapq.nsmallest(_MARKED_REPLIES, [*self.marked, result], sureness)
            yield result

    def _summary_of(self, comparison: Comparison, results: Iterable[Result]) -> dict[str, Any]:
        summary = comparison.summary()
        if self._policy:
            summary["policy"] = breakdown.policy_figures(results, self._policy)
        return summary

    def _by_group(self, groups: dict[str, list[Result]]) -> dict[str, Any]:
        return {name: self._summary_of(Comparison(own), own) for name, own in groups.items()}


def _table_of_signs(signs: list[dict[str, Any]]) -> Table:
    rows = [
        [
            sign["name"],
            "" if sign["fitted"] is None else f"{sign['fitted']:.1%}",
            f"{sign['now']:.1%}",
            "changed" if sign["has_changed"] else "",
        ]
        for sign in signs
    ]
    return Table.of(["sign", "when fitted", "now", ""], rows, [x["has_changed"] for x in signs])
