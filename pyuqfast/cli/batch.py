"""Carries out ``pyuqfast run``, in this process or on Ray."""

import itertools
import json
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any

from pyuqfast import _checks
from pyuqfast._digests import text_digest
from pyuqfast._progress import progress_bar
from pyuqfast.cli.shared_options import Shared, resolved
from pyuqfast.engine.requests import Job
from pyuqfast.options import Deciding, Prompts, Sampling
from pyuqfast.pipeline import building
from pyuqfast.pipeline.pipeline import Pipeline
from pyuqfast.pipeline.result_lines import line_of
from pyuqfast.records import results
from pyuqfast.records.entries import Entry
from pyuqfast.records.output import SYNC_EVERY, Counts, OutputFile, OutputStream, sidecar_of
from pyuqfast.records.receipts import Receipt, Receipts
from pyuqfast.records.shards import OutputFolder
from pyuqfast.records.sheets import reading, writing
from pyuqfast.records.sheets.table import table_of
from pyuqfast.records.sidecar import Sidecar
from pyuqfast.records.source import Source

_MOST_HELD_ON_A_SERVER = 256  # one slow record must not leave a large server idle


def here(shared: Shared, source: Source, path: Path | None, *, no_model: bool) -> Counts:
    with ExitStack() as stack:
        output: OutputFile | OutputStream = OutputStream(sys.stdout)
        if path and path.exists() and not path.is_file():
            output = OutputStream(stack.enter_context(path.open("w")))
        elif path:
            output = stack.enter_context(OutputFile(path))
            shared = _agreed(shared, output.sidecar)
        entries = output.remaining(source)

        scorer = _without_a_model(shared) if no_model else shared.pipeline()
        pipeline = scorer.for_call(shared.keywords(Sampling, Deciding))
        if output.sidecar:
            output.sidecar.agree_on_model(pipeline.scorer_settings(output.sidecar.settings))
        receipts = None
        if output.sidecar and path and pipeline.fallback:
            output.sidecar.agree(
                {"fallback_weights": pipeline.fallback.pipeline.settings.get("weights")}
            )
            receipts = Receipts(
                path, run=text_digest(json.dumps(output.sidecar.lasting, sort_keys=True))
            )
        output.begin()

        def job(number: int, entry: Entry) -> Job[tuple[Entry, dict[str, Any]]]:
            digest = entry.record and entry.record.input_digest
            receipt = Receipt(receipts, f"{number} {digest}") if receipts else None
            return entry, (yield from line_of(pipeline, entry, receipt))

        waits_for_another = "server" in shared.given or pipeline.fallback
        most_held = _MOST_HELD_ON_A_SERVER if waits_for_another else SYNC_EVERY
        jobs = itertools.starmap(job, enumerate(entries, output.counts["records"]))
        done = pipeline.run(jobs, most_held=most_held, may_block=not source.tally)
        how = "no model" if no_model else f"{pipeline.executor.backend} backend"
        with _progress(output.counts, source, how) as show_progress:
            for entry, line in done:
                output.write(entry, line)
                show_progress()
            if not output.counts["records"]:
                raise ValueError("The input has no records.")
        if receipts:
            receipts.remove()
    return output.counts


def names_a_sheet(path: Path) -> bool:
    """Earlier releases wrote result lines under any name, and such a run still resumes."""
    return path.suffix.lower() in writing.SUFFIXES and not sidecar_of(path).exists()


def to_a_sheet(shared: Shared, source: Source, path: Path, *, no_model: bool) -> Counts:
    """Write the results beside the sheet, since a run resumes on those and `eval` reads them."""
    writing.check_name(path)
    lines = path.with_suffix(".results.jsonl")
    if path.exists() and not lines.exists():
        raise ValueError(f"{path} already exists: choose another --output.")
    counts = here(shared, source, lines, no_model=no_model)
    sheet = table_of(results.read(lines))
    reading.check_nothing_is_lost(path, sheet)
    writing.write(sheet, path)
    print(f"Wrote {path}. For `eval` and `calibrate`, the results are in {lines}.", file=sys.stderr)
    return counts


def on_ray(shared: Shared, source: Source, path: Path, actors: int | None) -> Counts:
    _checks.installed("ray", "ray")
    if actors is not None:
        _checks.whole_number("--actors", actors, 1)
    with OutputFolder(path) as output:
        shared = _agreed(shared, output.sidecar)
        shards = output.remaining(source)
        from pyuqfast.integrations.ray import RunSetup, run_shards

        options = shared.scorer_options()
        options["name_or_folder"] = resolved(options["name_or_folder"])  # actors run elsewhere
        call_options = shared.keywords(Sampling, Deciding)
        setup = RunSetup(options, call_options, source.columns, output.sidecar.settings)
        with _progress(output.counts, source, "on Ray") as show_progress:
            for number, settings, lines in run_shards(shards, setup, actors):
                output.sidecar.agree_on_model(settings)
                output.write(number, lines)
                show_progress()
    return output.counts


def _without_a_model(shared: Shared) -> Pipeline:
    policy = shared.fitted["policy"]
    given = shared.keywords(*building.WITHOUT_A_MODEL)
    options = building.checked_options(given, policy, *building.WITHOUT_A_MODEL)
    return building.without_a_model(options, policy)


def _agreed(shared: Shared, sidecar: Sidecar) -> Shared:
    """A resumed run keeps its seed, limit on tokens, checker and date, unless they are given."""
    earlier = {name: sidecar.get(name) for name in ("seed", "max_new_tokens")}
    shared = shared.with_defaults(**{name: x for name, x in earlier.items() if x is not None})
    if "checker" in sidecar.settings:
        shared = shared.with_defaults(checker=sidecar.get("checker"))
    if "seed" in sidecar.settings:  # A run of an earlier release had no embedder.
        shared = shared.with_defaults(embedder=sidecar.get("embedder"))
    shared = shared.with_defaults(seed=shared.of(Sampling).seed)
    sidecar.agree(shared.of_a_run())

    date = sidecar.get("date") or datetime.now().isoformat(timespec="seconds")
    sidecar.set("date", date)
    variables = {"date": date} | (shared.of(Prompts).chat_template_kwargs or {})
    return Shared(shared.given | {"chat_template_kwargs": variables})


@contextmanager
def _progress(counts: Counts, source: Source, how: str) -> Iterator[Callable[[], None]]:
    """Show a bar while the work lasts, and a summary if it ends well."""
    earlier = counts["records"]
    started = time.perf_counter()
    with progress_bar() as progress:
        total = source.tally.count if source.tally else None
        bar = progress.add_task("Scoring", total=total, completed=earlier)
        yield lambda: progress.update(bar, completed=counts["records"])

    seconds = time.perf_counter() - started
    new = counts["records"] - earlier
    summary = (
        f"{counts['records']:,} records: {counts['ok']:,} answered, {counts['no_answer']:,} with "
        f"no answer, {counts['error']:,} failed. "
    )
    if counts["graded"]:
        summary += f"Accuracy {counts['correct'] / counts['graded']:.3f} on {counts['graded']:,}. "
    if counts["escalated"]:
        summary += f"The fallback answered {counts['escalated']:,}. "
    if counts["abstained"]:
        summary += f"The policy abstains on {counts['abstained']:,}. "
    if earlier:
        summary += f"Resumed after {earlier:,}. "
    summary += f"{new:,} in {seconds:.1f} s ({new / seconds:.3g} per second, {how})."
    print(summary, file=sys.stderr)
