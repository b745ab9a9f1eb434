"""``pyuqfast eval``"""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from pyuqfast import _checks, _files
from pyuqfast.cli import flags


def evaluate(
    results: flags.Results,
    other: Annotated[Path | None, Argument(help="A second run, to compare with the first.")] = None,
    gold: flags.Gold = None,
    decimal: flags.Decimal = None,
    as_json: flags.Json = False,
    report: Annotated[Path | None, Option(help="Also write an HTML page with plots.")] = None,
    by: Annotated[str | None, Option(help="Also split by this kept column or field.")] = None,
    policy: Annotated[
        Path | None, Option(help="Show its risk and coverage here, and test for drift.")
    ] = None,
) -> None:
    """Judge results against gold, each other, or a policy."""
    _checks.installed("eval", "scipy")
    from pyuqfast.calibration.evaluation.figures import Evaluation
    from pyuqfast.calibration.policy import Policy
    from pyuqfast.cli.figure_tables import show_evaluation

    if other:
        if report or by or policy:
            raise ValueError("--report, --by and --policy are for one run: leave them out.")
        _compare([results, other], gold, decimal, as_json)
        return
    if report:
        _checks.installed("eval", "matplotlib")
        flags.check_replaceable(report, "<title>pyuqfast: ", "a report")

    loaded = Policy.load(policy) if policy else None
    evaluation = Evaluation(flags.reader(results, gold, decimal), loaded, by)
    if report:
        from pyuqfast.calibration.evaluation.report import page

        _files.write_whole(report, page(results.name, evaluation).encode(errors="replace"))
    if as_json:
        print(json.dumps(evaluation.summary, allow_nan=False))
    else:
        show_evaluation(evaluation)
    _show_notes(evaluation.summary)


def _compare(runs: list[Path], gold: Path | None, decimal: str | None, as_json: bool) -> None:
    from pyuqfast.calibration.evaluation import paired
    from pyuqfast.cli.figure_tables import show_tables

    first, second = (flags.reader(run, gold, decimal)() for run in runs)
    names = [str(run) if runs[0].name == runs[1].name else run.name for run in runs]
    figures = paired.compared(first, second, names)
    if as_json:
        print(json.dumps(figures, allow_nan=False))
    else:
        print(f"Verdict: {flags.printable(figures['verdict'])}")
        show_tables(paired.tables(figures))
    _show_notes(figures)


def _show_notes(figures: dict[str, Any]) -> None:
    for note in figures["notes"]:
        print(f"note: {flags.printable(note)}", file=sys.stderr)
