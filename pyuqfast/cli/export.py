"""``pyuqfast export``"""

import sys
from pathlib import Path
from typing import Annotated

from typer import Option

from pyuqfast import _checks
from pyuqfast.cli import flags


def export(
    results: flags.Results,
    output: Annotated[Path, Option("--output", "-o", help="A .csv, .xlsx or .parquet file.")],
    to_grade: Annotated[
        int | None, Option(help="Only so many rows, drawn at random, with empty gold columns.")
    ] = None,
    seed: Annotated[int | None, Option(help="For --to-grade. Default: 0.")] = None,
    gold: flags.Gold = None,
    decimal: flags.Decimal = None,
) -> None:
    """Write results as a sheet, to read them or to grade them."""
    from pyuqfast.records.sheets import reading, table, writing

    writing.check_name(output)
    if to_grade is None and seed is not None:
        raise ValueError("--seed has no effect without --to-grade: leave it out.")
    if to_grade is not None and gold:
        raise ValueError("--gold has no effect with --to-grade, which leaves the gold empty.")

    rows = flags.reader(results, gold, decimal)()
    if to_grade is not None:
        rows = table.sample(rows, _checks.whole_number("--to-grade", to_grade, 1), seed or 0)
    sheet = table.table_of(rows)
    if not sheet.rows:
        raise ValueError(f"Every record of {results} has failed, so there is none to grade.")
    reading.check_nothing_is_lost(output, sheet)
    writing.write(sheet, output)

    message = f"Wrote {len(sheet.rows):,} rows to {output}."
    if to_grade is not None:
        message += (
            " Fill in the columns that say `gold`, from the top down and skipping no row. Then run "
            f"`pyuqfast calibrate {results} --gold {output} -o policy.json`."
        )
    print(flags.printable(message), file=sys.stderr)
