"""Shows a short answer and its candidates."""

from pyuqfast.estimate import Estimate
from pyuqfast.views import Line, Span, Table, View, probability


class AnswerView(View):
    def headline(self, estimate: Estimate) -> list[Line]:
        votes = round((estimate.vote_share or 0) * len(estimate.paths))
        tie = ", tied" if estimate.tied else ""
        answer = Span(estimate.spelling or estimate.answer or "", "answer")
        lines = [
            [Span("Answer: "), answer, Span(f"  ({votes} of {len(estimate.paths)} paths{tie})")]
        ]

        statistics = f"mean {estimate.mean:.3f}   std {estimate.std:.3f}   NLL {estimate.nll:.3f}"
        if estimate.mean_bounds:
            statistics += f"   mean at most {estimate.mean_bounds[1]:.3f}"
        lines.append([Span(statistics, "strong")])
        return lines + [[Span(f"{name:<20}{x:.4g}")] for name, x in estimate.measures.items()]

    def table(self, estimate: Estimate) -> Table:
        rows = [[answer, probability(mean)] for answer, mean in estimate.candidates.items()]
        table = Table.of(["candidate", "mean"], rows)
        return table._replace(bars=list(estimate.candidates.values()))
