"""``pyuqfast eval``"""

import heapq
import json
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from pyuqfast import _checks, _files
from pyuqfast.cli import options

_SHOWN = 20


def evaluate(
    results: options.Results,
    as_json: options.Json = False,
    report: Annotated[Path | None, Option(help="Also write an HTML page with plots.")] = None,
    by: Annotated[str | None, Option(help="Also split by this kept column or field.")] = None,
    policy: Annotated[Path | None, Option(help="Show its real risk and coverage here.")] = None,
) -> None:
    """Show how well each measure tells right answers from wrong ones."""
    from pyuqfast.calibration.evaluation import breakdown
    from pyuqfast.calibration.evaluation.comparison import Comparison
    from pyuqfast.calibration.policy import Policy
    from pyuqfast.kinds.decisions import view
    from pyuqfast.records.results import read

    if report:
        _checks.installed("eval", "matplotlib")
        options.check_replaceable(report, "<title>pyuqfast: ", "a report")
    rule = Policy.load(policy) if policy else None
    if rule:
        _checks.installed("eval", "scipy")

    def summarised(source: Callable[[], Iterable[Any]]) -> tuple[Comparison, dict[str, Any]]:
        comparison = Comparison(source())
        figures = {"policy": breakdown.policy_figures(source(), rule)} if rule else {}
        return comparison, comparison.summary() | figures

    parts: dict[str, list[Any]] = {"fields": [], "sentences": [], "decisions": []}
    doubtful: list[Any] = []  # the replies that the report shows
    decided: list[Any] = []

    def everything() -> Iterable[Any]:
        """Each reading of the file also gathers its fields or sentences."""
        for some in *parts.values(), doubtful, decided:
            some.clear()
        for result in breakdown.decided(read(results), rule) if rule else read(results):
            kind = "fields" if isinstance(result.grades, dict) else "sentences"
            parts["decisions" if result.estimate.decisions else kind] += result.parts()
            decided.extend([result] if result.estimate.decisions else [])
            if "support" in result.estimate.measures:
                doubtful[:] = heapq.nsmallest(_SHOWN, [*doubtful, result], _least_support)
            yield result

    if (rule or by) and not (results.is_file() or results.is_dir()):
        raise ValueError(f"{results} is not a file, and --by and --policy read it more than once.")
    groups = breakdown.groups(everything(), by) if by else {}
    comparison, summary = summarised(everything)
    if rule:
        summary["notes"] += breakdown.note_on_own_inputs(read(results), rule)
    plotted = comparison
    for kind, some in parts.items():
        if some:
            plotted, summary[kind] = summarised(some.copy)
    if fields := breakdown.by_field(parts["fields"]):
        summary["fields"]["groups"] = {name: summarised(x.copy)[1] for name, x in fields.items()}
    if "decisions" in summary:
        summary["decisions"]["questions"] = view.by_question(decided)
    if by:
        summary |= {
            "by": by,
            "groups": {name: summarised(some.copy)[1] for name, some in groups.items()},
        }
    if report:
        from pyuqfast.calibration.evaluation.report import page

        text = page(results.name, comparison, summary, plotted, doubtful)
        _files.write_whole(report, text.encode(errors="replace"))
    if as_json:
        print(json.dumps(summary, allow_nan=False))
    else:
        for kind in parts.keys() & summary.keys():
            _show(summary[kind], kind)
            _show_by_field(summary[kind].get("groups", {}))
            _show_by_question(summary[kind].get("questions", {}))
            print("\nWhole records")
        _show(summary)
        for name, group in summary.get("groups", {}).items():
            print(f"\n{options.printable(f'{by} = {name}')}")
            _show(group)
    for note in summary["notes"]:
        print(f"note: {options.printable(note)}", file=sys.stderr)


def _least_support(result: Any) -> float:
    return result.estimate.measures["support"]


def _show_by_question(questions: dict[str, Any]) -> None:
    from rich.console import Console

    from pyuqfast.cli.display import in_rich
    from pyuqfast.kinds.decisions.view import tables

    for name, figures in questions.items():
        print(
            f"\n{options.printable(name)}: {figures['n']:,} graded, "
            f"accuracy {figures['accuracy']:.3f}"
        )
        console = Console()
        console.width = max(console.width, 60 + 6 * len(figures["options"]))
        for title, table in tables(figures).items():
            console.print(f"\n{title}", in_rich(table), highlight=False)


def _show_by_field(groups: dict[str, Any]) -> None:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    from pyuqfast.calibration.evaluation.comparison import cell

    names = [
        n
        for n in ("confidence", "mean", "vote_share")
        if any(n in g["measures"] for g in groups.values())
    ]
    table = Table("field", "count", "accuracy", *(f"AUROC of {n}" for n in names), box=None)
    for name, group in groups.items():
        aurocs = (cell(group["measures"].get(n, {}), "auroc")[0] for n in names)
        table.add_row(
            Text(options.printable(name)), str(group["n"]), f"{group['accuracy']:.3f}", *aurocs
        )
    if groups:
        Console().print("", table)


def _show(summary: dict[str, Any], kind: str = "results") -> None:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    from pyuqfast.calibration.evaluation.breakdown import policy_sentence
    from pyuqfast.calibration.evaluation.comparison import COLUMNS, cell

    print(
        f"{summary['n']:,} graded {kind}, {summary['n_unscored']:,} with no answer. Accuracy "
        f"{summary['accuracy']:.3f}. Ranges are 95% intervals.\n"
    )
    if policy := summary.get("policy"):
        print(policy_sentence(policy), end="\n\n")
    table = Table("measure", *COLUMNS.values(), box=None, pad_edge=False)
    for name, figures in summary["measures"].items():
        cells = (cell(figures, column) for column in COLUMNS)
        label = Text(options.printable(name if figures["higher_is_confident"] else f"low {name}"))
        table.add_row(label, *(Text.assemble(value, "\n", (span, "dim")) for value, span in cells))
    console = Console()
    console.width = max(console.width, 112)  # figures are never cut short
    console.print(table)
