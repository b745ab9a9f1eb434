"""Carries out ``pyuqfast run``, in this process or on Ray."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any

from pyuqfast import _checks
from pyuqfast._progress import progress_bar
from pyuqfast.cli.shared_options import Shared, resolved
from pyuqfast.engine.requests import Job
from pyuqfast.options import Deciding, Prompts, Sampling
from pyuqfast.pipeline import building
from pyuqfast.pipeline.pipeline import Pipeline
from pyuqfast.pipeline.result_lines import line_of
from pyuqfast.records.entries import Entry
from pyuqfast.records.output import SYNC_EVERY, Counts, OutputFile, OutputStream
from pyuqfast.records.shards import OutputFolder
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
        output.begin()

        def job(entry: Entry) -> Job[tuple[Entry, dict[str, Any]]]:
            return entry, (yield from line_of(pipeline, entry))

        most_held = _MOST_HELD_ON_A_SERVER if "server" in shared.given else SYNC_EVERY
        results = pipeline.run(map(job, entries), most_held=most_held, may_block=not source.tally)
        how = "no model" if no_model else f"{pipeline.executor.backend} backend"
        with _progress(output.counts, source, how) as show_progress:
            for entry, line in results:
                output.write(entry, line)
                show_progress()
            if not output.counts["records"]:
                raise ValueError("The input has no records.")
    return output.counts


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
    if earlier:
        summary += f"Resumed after {earlier:,}. "
    summary += f"{new:,} in {seconds:.1f} s ({new / seconds:.3g} per second, {how})."
    print(summary, file=sys.stderr)
