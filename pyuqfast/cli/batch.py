"""Carries out ``pyuqfast run``, in this process or on Ray."""

import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any

from pyuqfast import _checks
from pyuqfast._progress import progress_bar
from pyuqfast.cli.options import Shared, resolved
from pyuqfast.engine.requests import Job
from pyuqfast.options import Answers, Checking, Deciding, Prompts, Sampling
from pyuqfast.pipeline.building import Assembly
from pyuqfast.pipeline.call import Call
from pyuqfast.pipeline.result_lines import line_of
from pyuqfast.records import migration
from pyuqfast.records.output import SYNC_EVERY, Counts, OutputFile, OutputStream
from pyuqfast.records.rows import Record
from pyuqfast.records.shards import OutputFolder
from pyuqfast.records.sidecar import Sidecar
from pyuqfast.records.tally import Tally

_MOST_HELD_ON_A_SERVER = 256  # one slow record must not leave a large server idle


def here(
    shared: Shared,
    records: Iterator[Record],
    whole: Tally | None,
    path: Path | None,
    *,
    no_model: bool,
) -> Counts:
    with ExitStack() as stack:
        output: OutputFile | OutputStream = OutputStream(sys.stdout)
        if path and path.exists() and not path.is_file():
            output = OutputStream(stack.enter_context(path.open("w")))
        elif path:
            output = stack.enter_context(OutputFile(path))
            shared = _agreed(shared, output.sidecar)
        records = output.remaining(records, whole)
        if no_model:
            assembly = Assembly(
                shared.keywords(Answers, Checking), shared.fitted["policy"], Answers, Checking
            )
        pipeline = assembly.without_model() if no_model else shared.pipeline()
        call = Call(pipeline, shared.keywords(Sampling, Deciding))
        if output.sidecar:
            output.sidecar.agree(_identity(pipeline.settings(output.sidecar.settings)))
        output.begin()

        def job(record: Record) -> Job[tuple[Record, dict[str, Any]]]:
            return record, (yield from line_of(call, record))

        most_held = _MOST_HELD_ON_A_SERVER if "server" in shared.given else SYNC_EVERY
        how = "no model" if no_model else f"{pipeline.executor.backend} backend"
        with _progress(output.counts, whole, how) as show:
            for done in pipeline.run(map(job, records), most_held=most_held, may_block=not whole):
                output.write(*done)
                show()
            if not output.counts["records"]:
                raise ValueError("The input has no records.")
    return output.counts


def on_ray(
    shared: Shared, records: Iterator[Record], whole: Tally, path: Path, actors: int | None
) -> Counts:
    _checks.installed("ray", "ray")
    if actors is not None:
        _checks.whole_number("--actors", actors, 1)
    with OutputFolder(path) as output:
        shared = _agreed(shared, output.sidecar)
        shards = output.remaining(records, whole)
        from pyuqfast.integrations.ray import run_shards

        options = shared.scorer_options()
        options["name_or_folder"] = resolved(options["name_or_folder"])  # actors run elsewhere
        setup = shared.keywords(Sampling, Deciding), output.sidecar.settings, options
        with _progress(output.counts, whole, "on Ray") as show:
            for number, settings, lines in run_shards(shards, setup, actors):
                output.sidecar.agree(_identity(settings))
                output.write(number, lines)
                show()
    return output.counts


def _agreed(shared: Shared, sidecar: Sidecar) -> Shared:
    """A resumed run keeps its seed, limit on tokens, checker and date, unless they are given."""
    earlier = {name: sidecar.get(name) for name in ("seed", "max_new_tokens")}
    shared = shared.with_defaults(**{name: x for name, x in earlier.items() if x is not None})
    if "checker" in sidecar.settings:
        shared = shared.with_defaults(checker=sidecar.get("checker"))
    shared = shared.with_defaults(seed=shared.of(Sampling).seed)
    sidecar.agree(shared.of_a_run())
    sidecar.set("date", date := sidecar.get("date") or datetime.now().isoformat(timespec="seconds"))
    variables = {"date": date} | (shared.of(Prompts).chat_template_kwargs or {})
    return Shared(shared.given | {"chat_template_kwargs": variables})


def _identity(settings: Mapping[str, Any]) -> dict[str, Any]:
    names = "source", "dtype", "weights", "tokenizer_digest", migration.FORMER_WEIGHTS
    sample = settings.keys() & {migration.SAMPLE_OF_WEIGHTS}
    return {name: settings.get(name) for name in (*sample, *names)}


@contextmanager
def _progress(counts: Counts, whole: Tally | None, how: str) -> Iterator[Callable[[], None]]:
    """A bar while the work lasts, and a summary if it ends well."""
    earlier, started = counts["records"], time.perf_counter()
    with progress_bar() as progress:
        bar = progress.add_task(
            "Scoring", total=whole.records if whole else None, completed=earlier
        )
        yield lambda: progress.update(bar, completed=counts["records"])
    new, seconds = counts["records"] - earlier, time.perf_counter() - started
    summary = (
        f"{counts['records']:,} records: {counts['ok']:,} answered, {counts['no_answer']:,} with "
        f"no answer, {counts['error']:,} failed. "
    )
    if counts["graded"]:
        summary += f"Accuracy {counts['correct'] / counts['graded']:.3f} on {counts['graded']:,}. "
    summary += f"Resumed after {earlier:,}. " if earlier else ""
    summary += f"{new:,} in {seconds:.1f} s ({new / seconds:.3g} per second, {how})."
    print(summary, file=sys.stderr)
