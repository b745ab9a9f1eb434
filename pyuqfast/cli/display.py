"""Shows an estimate in a terminal."""

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from pyuqfast import registry, views
from pyuqfast.cli.flags import printable
from pyuqfast.estimate import Estimate

_BAR_WIDTH = 30
_BESIDE_A_PATH = 34  # columns that the table of paths needs for its numbers
_STYLES = {"": "", "answer": "bold green", "strong": "bold", "doubtful": "bold red"}


def show(estimate: Estimate, console: Console) -> None:
    view = registry.kind_of(estimate).view
    if reply := view.marked_reply(estimate):
        console.print(_marked(reply))
    elif estimate.status != "ok":
        console.print(_literal(estimate.error or "", "bold"))
    else:
        for line in view.headline(estimate):
            console.print(Text.assemble(*map(_in_its_style, line)))
    if estimate.confidence is not None:
        verdict = "abstain" if estimate.abstain else "answer"
        console.print(Text(f"confidence {estimate.confidence:.3f}: {verdict}", "bold"))

    for remark in views.remarks_on(estimate):
        console.print(_literal(remark, "bold"))

    parts = view.table(estimate)
    if parts.rows:
        console.print("", in_rich(_with_bars(parts, console)))
    paths = views.table_of_paths(estimate)
    if paths.rows:
        console.print("", in_rich(_with_ends_of_texts(paths, console)))


def _literal(text: str, style: str = "") -> Text:
    """Make one line of a model's text, with nothing in it that a terminal or rich would act on."""
    return Text(printable(text), style)


def _in_its_style(span: views.Span) -> Text:
    """A span with a style may hold a model's text. One with none is ours, and keeps its spaces."""
    if span.style == "answer":
        return _literal(span.text, _STYLES[span.style])
    return Text("".join(c if c.isprintable() else "\ufffd" for c in span.text), _STYLES[span.style])


def _marked(reply: views.Line) -> Text:
    """Brackets mark what is doubtful, so that it shows without colour too."""
    marked = Text()
    for span in reply:
        lines = span.text.replace("\r\n", "\n")
        text = "".join(c if c.isprintable() or c in "\n\t" else "\ufffd" for c in lines)
        marked.append(f"[[{text}]]" if span.style == "doubtful" else text, _STYLES[span.style])
    return marked


def _with_bars(table: views.Table, console: Console) -> views.Table:
    if not table.bars:
        return table
    block = "#" if console.options.ascii_only else "█"
    pairs = zip(table.rows, table.bars, strict=True)
    rows = [[*row, block * round(share * _BAR_WIDTH)] for row, share in pairs]
    return table._replace(headings=[*table.headings, ""], rows=rows)


def _with_ends_of_texts(paths: views.Table, console: Console) -> views.Table:
    room = max(console.width - _BESIDE_A_PATH, 16)
    rows = []
    for *numbers, text in paths.rows:
        text = " ".join(text.split())
        rows.append([*numbers, text if len(text) <= room else f"...{text[3 - room :]}"])
    return paths._replace(headings=[*paths.headings[:-1], "end of its text"], rows=rows)


def in_rich(content: views.Table) -> Table:
    widths = {"candidate": 24, "its own": 12}
    columns = (
        Column(_literal(x), max_width=widths.get(x), no_wrap=x in widths) for x in content.headings
    )
    table = Table(*columns, box=None, pad_edge=False)
    for number, row in enumerate(content.rows):
        table.add_row(*map(_literal, row), style="red" if content.is_doubtful(number) else None)
    return table
