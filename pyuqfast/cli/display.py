"""Shows an estimate in a terminal."""

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from pyuqfast import tables
from pyuqfast.cli.options import printable
from pyuqfast.estimate import Estimate
from pyuqfast.kinds.sentences import view

_BAR_WIDTH = 30


def _literal(text: str, style: str = "") -> Text:
    """One line of a model's text, with nothing in it that a terminal or rich would act on."""
    return Text(printable(text), style)


def show(estimate: Estimate, console: Console) -> None:
    parts = tables.of_parts(estimate)
    if estimate.sentences:
        console.print(_marked(estimate))
    elif estimate.decisions:
        console.print(_literal(str(estimate), "bold green"))
    elif estimate.answer is None:
        console.print(_literal(estimate.error or "", "bold"))
    elif estimate.fields:
        console.print(_literal(estimate.answer, "bold green"))
    else:
        _show_answer(estimate, console)
        block = "#" if console.options.ascii_only else "█"
        parts.headings.append("")
        for row, mean in zip(parts.rows, estimate.candidates.values(), strict=True):
            row.append(block * round(mean * _BAR_WIDTH))
    if estimate.confidence is not None:
        verdict = "abstain" if estimate.abstain else "answer"
        console.print(Text(f"confidence {estimate.confidence:.3f}: {verdict}", "bold"))
    if parts.rows:
        console.print("", in_rich(parts))
    if (paths := tables.of_paths(estimate)).rows:
        room = max(console.width - 34, 16)
        for row in paths.rows:
            text = " ".join(row[-1].split())
            row[-1] = text if len(text) <= room else f"...{text[3 - room :]}"
        console.print(
            "", in_rich(paths._replace(headings=[*paths.headings[:-1], "end of its text"]))
        )


def _show_answer(estimate: Estimate, console: Console) -> None:
    votes = round((estimate.vote_share or 0) * len(estimate.paths))
    note = f"  ({votes} of {len(estimate.paths)} paths{', tied' if estimate.tied else ''})"
    answer = _literal(estimate.spelling or estimate.answer or "", "bold green")
    console.print(Text.assemble("Answer: ", answer, note))
    statistics = f"mean {estimate.mean:.3f}   std {estimate.std:.3f}   NLL {estimate.nll:.3f}"
    if estimate.mean_bounds:
        statistics += f"   mean at most {estimate.mean_bounds[1]:.3f}"
    console.print(Text(statistics, "bold"))
    for name, value in estimate.measures.items():
        console.print(Text(f"{name:<20}{value:.4g}"))


def _marked(estimate: Estimate) -> Text:
    """Brackets mark a doubtful sentence, so that it shows without colour too."""
    reply = Text()
    for text, doubtful in view.pieces(estimate):
        text = "".join(
            c if c.isprintable() or c in "\n\t" else "\ufffd" for c in text.replace("\r\n", "\n")
        )
        reply.append(*(f"[[{text}]]", "bold red") if doubtful else (text, ""))
    return reply


def in_rich(content: tables.Table) -> Table:
    widths = {"candidate": 24, "its own": 12}
    columns = (Column(x, max_width=widths.get(x), no_wrap=x in widths) for x in content.headings)
    table = Table(*columns, box=None, pad_edge=False)
    for row, doubtful in zip(content.rows, content.doubtful, strict=True):
        table.add_row(*map(_literal, row), style="red" if doubtful else None)
    return table
