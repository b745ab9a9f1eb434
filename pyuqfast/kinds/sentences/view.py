"""Shows a long reply, with its doubtful sentences marked."""

from pyuqfast.estimate import LOW_SUPPORT, Estimate, Sentence
from pyuqfast.records.results import Result
from pyuqfast.views import Line, Span, Table, View, probability


def is_doubtful(sentence: Sentence) -> bool:
    if sentence.abstain is not None:
        return sentence.abstain
    return sentence.support is not None and sentence.support < LOW_SUPPORT


class SentencesView(View):
    def summary(self, estimate: Estimate) -> str:
        judged = [(one.support, one.text) for one in estimate.sentences if one.support is not None]
        least, text = min(judged)
        return f"{len(estimate.sentences)} sentences; the least support is {least:.2f}: {text}"

    def marked_reply(self, estimate: Estimate) -> Line:
        if not estimate.sentences:
            return []
        reply = estimate.reply or ""
        spans = []
        end = 0
        for sentence in filter(is_doubtful, estimate.sentences):
            spans.append(Span(reply[end : sentence.start]))
            spans.append(Span(sentence.text, "doubtful", f"support {sentence.support:.2f}"))
            end = sentence.end
        return [*spans, Span(reply[end:])]

    def table(self, estimate: Estimate) -> Table:
        rows = [
            [
                probability(one.support),
                probability(one.confidence),
                one.verdict or "",
                one.text,
                one.evidence.text if one.evidence and is_doubtful(one) else "",
            ]
            for one in estimate.sentences
        ]
        headings = ["support", "confidence", "verdict", "sentence", "evidence"]
        return Table.of(headings, rows, [is_doubtful(one) for one in estimate.sentences])

    def remarks(self, result: Result) -> list[Line]:
        lines = []
        for sentence in filter(is_doubtful, result.estimate.sentences):
            if evidence := sentence.evidence:
                how = "contradicted by" if sentence.verdict == "contradicted" else "doubtful beside"
                remark = f" is {how} passage {evidence.passage + 1}: {evidence.text}"
                lines.append([Span(sentence.text, "doubtful"), Span(remark)])
        for sentence, is_right in zip(result.estimate.sentences, result.grades or (), strict=False):
            if not is_right:
                lines.append([Span(f"Graded as unsupported: {sentence.text}")])
        return lines
