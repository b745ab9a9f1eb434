"""``pyuqfast probe``"""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from pyuqfast import _checks
from pyuqfast.cli import flags, run
from pyuqfast.cli.shared_options import Shared
from pyuqfast.options import Sampling

_PATHS = 4  # more questions teach a probe more than more paths do


@flags.with_shared
def probe(
    shared: Shared,
    source: Annotated[Path, Argument(metavar="IN", help="Records that have `gold`, as for `run`.")],
    output: Annotated[Path, Option("--output", "-o", help="Where to save the probe.")],
    as_json: flags.Json = False,
    kind: run.FormatOption = None,
    encoding: run.EncodingOption = None,
    decimal: run.DecimalOption = None,
    question_column: run.QuestionColumn = None,
    gold_column: run.GoldColumn = "gold",
    paths_column: run.PathsColumn = "paths",
    reply_column: run.ReplyColumn = None,
    sentences: flags.Sentences = False,
    schema: flags.SchemaFile = None,
) -> None:
    """Fit a probe of the model's hidden states, for --probe. The same command again resumes it.

    A record that brings no `paths` gets four, unless --n-paths is given. With a schema the probe
    rates fields, and with --sentences it rates sentences.
    """
    from pyuqfast.calibration.probing import training
    from pyuqfast.calibration.probing.fitted import KIND
    from pyuqfast.records.columns import Columns
    from pyuqfast.records.files import Layout
    from pyuqfast.records.images import Sources
    from pyuqfast.records.source import Source

    _checks.installed("eval", "sklearn")
    if "server" in shared.given:
        raise ValueError("A probe reads hidden states, which a server does not give.")
    unused = ["probe", "weighted", "policy", "measures", "early_stop", "n_orders"]
    shared.refuse(unused, "on a probe's fit")
    flags.check_replaceable(output, KIND, "a probe", within=1 << 16)
    if not source.is_file():
        raise ValueError(f"{source} is not a file.")

    columns = Columns(
        sources=Sources(str(source.absolute().parent)),
        question=question_column,
        paths=paths_column,
        gold=gold_column,
        reply=reply_column or ("reply" if sentences else None),
        kind=flags.kind_asked_for(sentences, None),
        defaults={"schema": shared.schema_in(schema, sentences=sentences)},
    )
    entries = list(Source(source, columns, Layout(kind, encoding, decimal)).entries())
    for entry in entries:
        if entry.error:
            raise ValueError(f"{entry.place}: {entry.error}")
        if entry.truth is None:
            lacks = "`unsupported`" if sentences else f"`{gold_column}`: check --gold-column"
            raise ValueError(f"{entry.place}: The record has no {lacks}.")
    training.check_count(len(entries))
    from pyuqfast.pipeline.probe_fitting import GradedRecord, fit

    graded = [GradedRecord(one.place, one.checked_record(), one.truth) for one in entries]
    sampling = shared.with_defaults(n_paths=_PATHS, seed=0).keywords(Sampling)
    journal = output.with_name(f"{output.name}.journal")
    fitted = fit(shared.pipeline(), graded, sampling, journal)
    fitted.save(output)
    journal.unlink()
    if as_json:
        print(json.dumps(fitted.report))
    else:
        print(f"{training.verdict(fitted.report)} Saved to {output}.")
