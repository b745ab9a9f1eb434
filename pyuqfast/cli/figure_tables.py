"""Shows the figures of ``pyuqfast eval`` in a terminal."""

from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from pyuqfast import views
from pyuqfast.calibration.evaluation.breakdown import policy_sentence
from pyuqfast.calibration.evaluation.comparison import COLUMNS, cell, columns_of
from pyuqfast.calibration.evaluation.figures import Evaluation
from pyuqfast.cli.display import in_rich
from pyuqfast.cli.flags import printable
from pyuqfast.views import Section

_LEAST_WIDTH = 112  # so that figures are never cut short


def show_evaluation(evaluation: Evaluation) -> None:
    summary = evaluation.summary
    print(f"Verdict: {printable(summary['verdict'])}\nNext step: {summary['next_step']}")
    show_tables(evaluation.tables())
    if not summary["n"]:
        return
    print()
    for kind in evaluation.kinds:
        figures = summary[kind.name]
        _show_measures(figures, kind.parts.noun)
        if kind.parts.grouped_by and figures["groups"]:
            _show_groups(figures["groups"], kind.parts.grouped_by)
        for section in kind.view.sections(figures):
            _show_section(section)
    if not evaluation.repeats_the_whole:
        print("\nWhole records\n" if evaluation.kinds else "", end="")
        _show_measures(summary, "results")
    for name, group in summary.get("groups", {}).items():
        print("\n" + printable(f"{summary['by']} = {name}"))
        _show_measures(group, "results")


def _show_measures(summary: dict[str, Any], noun: str) -> None:
    low, high = summary["accuracy_interval"]
    baseline = summary["commonest_accuracy"]
    beside = "" if baseline is None else f", against {baseline:.3f} for the commonest answer"
    print(
        f"{summary['n']:,} graded {noun}, {summary['n_unscored']:,} with no answer. Accuracy "
        f"{summary['accuracy']:.3f} ({low:.3f} to {high:.3f}){beside}. Ranges are 95% intervals.\n"
    )
    if policy := summary.get("policy"):
        print(policy_sentence(policy), end="\n\n")

    columns = columns_of(summary)
    table = Table("measure", *(COLUMNS[name] for name in columns), box=None, pad_edge=False)
    for name, figures in summary["measures"].items():
        label = Text(printable(name if figures["higher_is_confident"] else f"low {name}"))
        cells = (cell(figures, column) for column in columns)
        table.add_row(label, *(Text.assemble(value, "\n", (span, "dim")) for value, span in cells))
    console = Console()
    console.width = max(console.width, _LEAST_WIDTH)
    console.print(table)


def _show_groups(groups: dict[str, Any], heading: str) -> None:
    known = {name for group in groups.values() for name in group["measures"]}
    measures = [name for name in ("confidence", "mean", "vote_share") if name in known]
    table = Table(heading, "count", "accuracy", *(f"AUROC of {x}" for x in measures), box=None)
    for name, group in groups.items():
        aurocs = (cell(group["measures"].get(measure, {}), "auroc")[0] for measure in measures)
        table.add_row(Text(printable(name)), str(group["n"]), f"{group['accuracy']:.3f}", *aurocs)
    Console().print("", table)


def _show_section(section: Section) -> None:
    print(
        f"\n{printable(section.name)}: {section.graded:,} graded, accuracy {section.accuracy:.3f}"
    )
    show_tables(section.tables)


def show_tables(tables: dict[str, views.Table]) -> None:
    most_columns = max((len(table.headings) for table in tables.values()), default=0)
    console = Console()
    console.width = max(console.width, 6 * most_columns + 54 * (most_columns > 4))
    for title, table in tables.items():
        console.print(Text(f"\n{printable(title)}"), in_rich(table), highlight=False)
