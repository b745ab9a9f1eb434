"""A first reading of a file, before any work."""

from collections.abc import Iterable
from dataclasses import replace

from pyuqfast.records.columns import Columns
from pyuqfast.records.rows import Row, key
from pyuqfast.records.tally import Tally


def names_in(rows: Iterable[Row], columns: Columns) -> frozenset[str]:
    """Find the used fields that any row has. A line of JSON may leave out one that is blank."""
    return frozenset(key(name) for row in rows for name in row.values if columns.is_used(name))


def survey(name: str, rows: Iterable[Row], columns: Columns) -> Tally:
    """Count the records, and refuse a file that cannot be what the user meant."""
    tally, seen = Tally(), dict[str, None]()
    decides = False
    for row in rows:
        tally.add(record := columns.record(row))
        decides |= record.questions is not None
        seen |= {key(n): None for n in row.values if len(seen) < 12 or columns.is_used(n)}
        if any("." in name for name in columns.used - seen.keys()):
            seen |= dict.fromkeys(columns.values_of(row))
    if not tally.records:
        raise ValueError(f"{name} has no records.")

    columns = replace(columns, decides=True) if decides else columns

    def refusal(lacks: str, advice: str) -> ValueError:
        return ValueError(f"{name} has no {lacks} (it has {', '.join(seen)[:200]}): {advice}.")

    if (
        seen
        and (columns.needs_prompt or columns.question)
        and not any(map(columns.is_prompt, seen))
    ):
        names = replace(columns, group=None, needs_prompt=True).essential_names
        raise refusal(names, "give --question-column")
    if seen and not any(map(columns.is_essential, seen)):
        raise refusal(columns.essential_names, columns.advice)
    named = [(getattr(columns, x), f"--{x}-column") for x in ("id", "paths", "gold")]
    named = [(column, flag) for column, flag in named if flag != f"--{column}-column"]
    for column, flag in (
        *named,
        (columns.reply, "--reply-column"),
        *((x, "--keep") for x in columns.keep),
    ):
        if column and key(column) not in seen:
            raise refusal(f"`{column}`", f"check {flag}")
    if columns.sentences and "context" not in seen:
        raise refusal("`context`", "for replies that end in a short answer, leave out --sentences")
    return tally
