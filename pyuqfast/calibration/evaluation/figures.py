"""All that `eval` finds in a file of results: over whole records, over parts, and by group."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from pyuqfast import registry
from pyuqfast.calibration.evaluation import breakdown
from pyuqfast.calibration.evaluation.comparison import Comparison, sureness
from pyuqfast.calibration.policy import Policy
from pyuqfast.records.results import Result

_MARKED_REPLIES = 20


class Evaluation:
    """`read` gives the results. With a policy or `by`, it is called more than once."""

    def __init__(
        self, read: Callable[[], Iterable[Result]], policy: Policy | None, by: str | None
    ) -> None:
        self._read = read
        self._policy = policy
        self.marked: list[Result] = []  # the most doubtful of the replies that can be shown marked
        self._with_parts = defaultdict[str, list[Result]](list)  # by kind
        self._parts = defaultdict[str, list[Result]](list)

        groups = breakdown.groups(self._judged(), by) if by else {}
        self.whole = Comparison(self._gathering_parts(self._judged()))
        self.summary = self._summary_of(self.whole, self._judged())
        if policy:
            self.summary["notes"] += breakdown.note_on_own_inputs(read(), policy)

        self.plotted = self.whole
        self.kinds = [kind for kind in registry.kinds() if self._parts[kind.name]]
        for kind in self.kinds:
            parts = self._parts[kind.name]
            self.plotted = Comparison(parts)
            figures = self._summary_of(self.plotted, parts)
            if kind.parts.grouped_by:
                figures["groups"] = self._by_group(breakdown.by_name(parts, kind.parts))
            self.summary[kind.name] = figures | kind.view.figures(self._with_parts[kind.name])
        if by:
            self.summary["by"] = by
            self.summary["groups"] = self._by_group(groups)

    def _judged(self) -> Iterator[Result]:
        """A policy may change a part's value, and so its grade."""
        for result in self._read():
            if self._policy:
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
