"""How an estimate is shown, as plain text and tables that a terminal or a page then lays out."""

import html
import json
import math
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from pyuqfast import registry
from pyuqfast.estimate import NO_ANSWER, Estimate, parts_of

if TYPE_CHECKING:
    from pyuqfast.records.results import Result

_THUMBNAIL = re.compile(r"data:image/jpeg;base64,[\w+/=]+", re.ASCII)


class Span(NamedTuple):
    text: str
    style: Literal["", "answer", "strong", "doubtful"] = ""
    note: str = ""  # a page shows it over the span


Line = list[Span]


class Table(NamedTuple):
    headings: list[str]
    rows: list[list[str]]
    doubtful: Sequence[bool] = ()  # of each row
    bars: Sequence[float] = ()  # from 0 to 1, which a terminal draws beside each row

    @classmethod
    def of(
        cls, headings: list[str], rows: list[list[str]], doubtful: Sequence[bool] = ()
    ) -> "Table":
        """Make a table without its empty columns."""
        used = [i for i in range(len(headings)) if any(row[i] for row in rows)]
        return cls([headings[i] for i in used], [[row[i] for i in used] for row in rows], doubtful)

    def is_doubtful(self, row: int) -> bool:
        return bool(self.doubtful) and self.doubtful[row]


class Section(NamedTuple):
    """What `eval` shows of some of the graded parts."""

    name: str
    graded: int
    accuracy: float
    tables: dict[str, Table]  # by their titles


class View:
    """How one kind is shown. The defaults suit a kind whose parts are in `Estimate.fields`."""

    noun = "part"  # heads the column of the parts' names

    def summary(self, estimate: Estimate) -> str:
        """Describe in one line an estimate whose status is "ok"."""
        details = []
        if estimate.mean is not None:
            high = f" to {estimate.mean_bounds[1]:.3f}" if estimate.mean_bounds else ""
            details.append(
                f"mean {estimate.mean:.3f}{high}, std {estimate.std:.3f}, nll {estimate.nll:.3f}"
            )
        if estimate.vote_share is not None:
            tie = ", tied" if estimate.tied else ""
            details.append(f"{estimate.vote_share:.0%} of {len(estimate.paths)} paths{tie}")
        if estimate.confidence is not None:
            verdict = ", abstain" if estimate.abstain else ""
            details.append(f"confidence {estimate.confidence:.2f}{verdict}")
        return f"{estimate.answer}  ({'; '.join(details)})"

    def headline(self, estimate: Estimate) -> list[Line]:
        """Return what a terminal shows above the table of such an estimate."""
        return [[Span(estimate.answer or "", "answer")]]

    def marked_reply(self, estimate: Estimate) -> Line:
        """Return the reply with its doubtful parts marked, if that takes the headline's place."""
        return []

    def table(self, estimate: Estimate) -> Table:
        rows = [
            [
                name,
                "(missing)" if one.missing else json.dumps(one.value, ensure_ascii=False),
                probability(one.mean),
                probability(one.std),
                "" if one.vote_share is None else f"{one.vote_share:.0%}",
                verdict_on(one),
            ]
            for name, one in estimate.fields.items()
        ]
        headings = [self.noun, "value", "mean", "std", "votes", "confidence"]
        return Table.of(headings, rows, [bool(one.abstain) for one in estimate.fields.values()])

    # These are for `eval` and its report.

    def answer_in_words(self, estimate: Estimate) -> str:
        return str(estimate.answer)

    def gold_in_words(self, result: "Result") -> str:
        return str(result.gold)

    def remarks(self, result: "Result") -> list[Line]:
        """Explain the marks of a `marked_reply`."""
        return []

    def figures(self, results: Sequence["Result"]) -> dict[str, Any]:
        """Compute further figures of graded results, as JSON."""
        return {}

    def sections(self, figures: Mapping[str, Any]) -> list[Section]:
        """Lay out the figures of `eval` as sections of its report."""
        return []


def probability(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:.3f}" if value >= 0.0005 or value == 0 else f"{value:.0e}"


def verdict_on(part: Any) -> str:
    return probability(part.confidence) + (": abstain" if part.abstain else "")


def table_of_paths(estimate: Estimate) -> Table:
    rows = []
    for number, path in enumerate(estimate.paths, 1):
        text = path.text
        if path.status != "ok":
            text += f" ({path.status})"
        if path.finish_reason == "length":
            text += " (cut off)"
        if path.probe is not None:
            text += f" (probe {probability(path.probe)})"
        share = probability(None if path.logprob is None else math.exp(path.logprob))
        rows.append([str(number), share, path.answer or "-", text])
    return Table.of(["path", "p(answer)", "its own", "text"], rows)


def remarks_on(estimate: Estimate) -> list[str]:
    remarks = {"unfamiliar input": estimate.unfamiliar, "from the fallback": estimate.escalated}
    return [remark for remark, holds in remarks.items() if holds]


def as_text(estimate: Estimate) -> str:
    if estimate.status == "error":
        return f"error: {estimate.error}"
    has_parts = estimate.status == "ok" and None not in parts_of(estimate)
    if has_parts or estimate.answer is not None:
        summary = registry.kind_of(estimate).view.summary(estimate)
        return " ".join([summary, *(f"[{remark}]" for remark in remarks_on(estimate))])
    if estimate.reply is not None:
        return f"nothing to check in the reply. {estimate.error or ''}".rstrip(". ")
    cause = (estimate.error or "").removeprefix(NO_ANSWER).strip(". ")
    return f"no answer in {len(estimate.paths)} paths" + (f": {cause}" if cause else "")


def as_html(estimate: Estimate) -> str:
    """The classes keep a notebook from reading the text between dollar signs as mathematics."""
    tables = registry.kind_of(estimate).view.table(estimate), table_of_paths(estimate)
    content = "".join(_html_table(table) for table in tables if table.rows)
    summary = f"<p><b>{html.escape(as_text(estimate))}</b></p>"
    shown = thumbnails(estimate.origin.images if estimate.origin else None)
    images = "".join(f'<img alt="{html.escape(name)}" src="{url}">' for name, url in shown)
    return f'<div class="tex2jax_ignore mathjax_ignore">{images}{summary}{content}</div>'


def thumbnails(images: Sequence[Mapping[str, str | None]] | None) -> list[tuple[str, str]]:
    """Return each image's name and thumbnail. A stored one must be a picture, and no address."""
    pairs = ((image.get("name") or "image", image.get("thumbnail") or "") for image in images or ())
    return [(name, url) for name, url in pairs if _THUMBNAIL.fullmatch(url)]


def _html_table(table: Table) -> str:
    heading = '<th style="text-align:left">{}</th>'
    cell = '<td style="text-align:left;white-space:pre-wrap">{}</td>'
    rows = ["".join(heading.format(html.escape(text)) for text in table.headings)]
    for number, row in enumerate(table.rows):
        form = cell.format("<mark>{}</mark>") if table.is_doubtful(number) else cell
        rows.append("".join(form.format(html.escape(text)) for text in row))
    return "<table>" + "".join(f"<tr>{row}</tr>" for row in rows) + "</table>"
