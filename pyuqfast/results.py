"""Stored results as estimates, and estimates as a data frame."""

import os
import pathlib
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from pyuqfast import _checks
from pyuqfast.estimate import Estimate
from pyuqfast.records import results
from pyuqfast.records.sheets.table import table_of


def read_results(path: str | os.PathLike[str]) -> list[Estimate]:
    """Read the output of ``pyuqfast run``: a file, or the folder of a run on Ray.

    Each estimate's `index` is its record's id. Its `origin` has the input and any gold.
    """
    return [
        replace(result.estimate, index=result.id, origin=result.origin)
        for result in results.read(pathlib.Path(path))
    ]


def to_frame(estimates: Iterable[Estimate]) -> Any:
    """Make a pandas data frame with a row for each estimate, and the columns of an export."""
    _checks.installed("eval", "pandas")
    import pandas

    rows = []
    for number, estimate in enumerate(_checks.items(estimates, "estimates")):
        if not isinstance(estimate, Estimate):
            raise TypeError(f"Give a list of estimates, and not of {type(estimate).__name__}.")
        label = number if estimate.index is None else estimate.index
        rows.append(results.Result.of(estimate, label))
    table = table_of(rows)
    return pandas.DataFrame(table.rows, columns=table.headings)
