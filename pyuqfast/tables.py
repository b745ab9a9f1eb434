"""An estimate as tables of plain text, for a terminal and for a notebook."""

import html
import json
import math
from statistics import fmean
from typing import NamedTuple

from pyuqfast.estimate import Decision, Estimate, Field, is_doubtful


class Table(NamedTuple):
    headings: list[str]
    rows: list[list[str]]
    doubtful: list[bool]  # of each row


def probability(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:.3f}" if value >= 0.0005 or value == 0 else f"{value:.0e}"


def _verdict(part: Field | Decision) -> str:
    return probability(part.confidence) + (": abstain" if part.abstain else "")


def _likeliest(decision: Decision) -> str:
    ranked = sorted(decision.probabilities.items(), key=lambda item: -item[1])
    return ", ".join(f"{decision.name_of(value)} {share:.2f}" for value, share in ranked[:3])


def _expected_level(decision: Decision) -> str:
    """Show a score's mean on the user's own scale, or else name the level that is nearest."""
    if decision.expected is None:
        return ""
    try:
        numbers = [float(decision.name_of(index)) for index in decision.probabilities]
    except ValueError:
        return decision.name_of(round(decision.expected))
    return f"{fmean(numbers, list(decision.probabilities.values())):.3f}"


def _table(headings: str, rows: list[list[str]], doubtful: list[bool] | None = None) -> Table:
    """Without its empty columns."""
    names = headings.split("|")
    used = [i for i in range(len(names)) if any(row[i] for row in rows)]
    rows = [[row[i] for i in used] for row in rows]
    return Table([names[i] for i in used], rows, doubtful or [False] * len(rows))


def of_parts(estimate: Estimate) -> Table:
    """Its fields, sentences or decisions, or else the candidates for its answer."""
    if sentences := estimate.sentences:
        rows = [
            [
                probability(x.support),
                probability(x.confidence),
                x.verdict or "",
                x.text,
                x.evidence.text if x.evidence and is_doubtful(x) else "",
            ]
            for x in sentences
        ]
        return _table(
            "support|confidence|verdict|sentence|evidence", rows, [*map(is_doubtful, sentences)]
        )
    if decisions := estimate.decisions:
        rows = [
            [
                name,
                one.name_of(one.value),
                _likeliest(one),
                _expected_level(one),
                probability(one.mean),
                probability(one.std),
                _verdict(one),
            ]
            for name, one in decisions.items()
        ]
        return _table(
            "question|value|probabilities|expected|mean|std|confidence",
            rows,
            [bool(x.abstain) for x in decisions.values()],
        )
    if fields := estimate.fields:
        rows = [
            [
                name,
                "(missing)" if one.missing else json.dumps(one.value, ensure_ascii=False),
                *(
                    probability(one.mean),
                    probability(one.std),
                    f"{one.vote_share:.0%}",
                    _verdict(one),
                ),
            ]
            for name, one in fields.items()
        ]
        return _table(
            "field|value|mean|std|votes|confidence",
            rows,
            [bool(x.abstain) for x in fields.values()],
        )
    return _table(
        "candidate|mean", [[name, probability(x)] for name, x in estimate.candidates.items()]
    )


def of_paths(estimate: Estimate) -> Table:
    rows = []
    for number, path in enumerate(estimate.paths, 1):
        notes = "" if path.status == "ok" else f" ({path.status})"
        notes += " (cut off)" if path.finish_reason == "length" else ""
        notes += "" if path.probe is None else f" (probe {probability(path.probe)})"
        share = probability(None if path.logprob is None else math.exp(path.logprob))
        rows.append([str(number), share, path.answer or "-", path.text + notes])
    return _table("path|p(answer)|its own|text", rows)


def as_html(estimate: Estimate) -> str:
    """The classes keep a notebook from reading the text between dollar signs as mathematics."""
    page = f'<div class="tex2jax_ignore mathjax_ignore"><p><b>{html.escape(str(estimate))}</b></p>'
    for table in (table for table in (of_parts(estimate), of_paths(estimate)) if table.rows):
        page += (
            "<table><tr>"
            + "".join(f'<th style="text-align:left">{x}</th>' for x in table.headings)
            + "</tr>"
        )
        for row, doubtful in zip(table.rows, table.doubtful, strict=True):
            cell = '<td style="text-align:left;white-space:pre-wrap">{}</td>'
            cell = cell.format("<mark>{}</mark>") if doubtful else cell
            page += "<tr>" + "".join(cell.format(html.escape(text)) for text in row) + "</tr>"
        page += "</table>"
    return f"{page}</div>"
