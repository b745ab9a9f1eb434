"""``pyuqfast eval``"""

import json
import sys
from pathlib import Path
from typing import Annotated

from typer import Option

from pyuqfast import _checks, _files
from pyuqfast.cli import flags


def evaluate(
    results: flags.Results,
    as_json: flags.Json = False,
    report: Annotated[Path | None, Option(help="Also write an HTML page with plots.")] = None,
    by: Annotated[str | None, Option(help="Also split by this kept column or field.")] = None,
    policy: Annotated[Path | None, Option(help="Show its real risk and coverage here.")] = None,
) -> None:
    """Show how well each measure tells right answers from wrong ones."""
    from pyuqfast.calibration.evaluation.figures import Evaluation
    from pyuqfast.calibration.policy import Policy
    from pyuqfast.cli.figure_tables import show_evaluation
    from pyuqfast.records.results import read

    if report:
        _checks.installed("eval", "matplotlib")
        flags.check_replaceable(report, "<title>pyuqfast: ", "a report")
    loaded = Policy.load(policy) if policy else None
    if loaded:
        _checks.installed("eval", "scipy")
    if (loaded or by) and not (results.is_file() or results.is_dir()):
        raise ValueError(f"{results} is not a file, and --by and --policy read it more than once.")

    evaluation = Evaluation(lambda: read(results), loaded, by)
    if report:
        from pyuqfast.calibration.evaluation.report import page

        _files.write_whole(report, page(results.name, evaluation).encode(errors="replace"))
    if as_json:
        print(json.dumps(evaluation.summary, allow_nan=False))
    else:
        show_evaluation(evaluation)
    for note in evaluation.summary["notes"]:
        print(f"note: {flags.printable(note)}", file=sys.stderr)
