"""``pyuqfast probe``"""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from pyuqfast import _checks
from pyuqfast.cli import options, run
from pyuqfast.options import Sampling

_PATHS = 4  # more questions teach a probe more than more paths do


@options.with_shared
def probe(
    shared: options.Shared,
    source: Annotated[Path, Argument(metavar="IN", help="Records that have `gold`, as for `run`.")],
    output: Annotated[Path, Option("--output", "-o", help="Where to save the probe.")],
    as_json: options.Json = False,
    kind: run.FormatOption = None,
    encoding: run.EncodingOption = None,
    decimal: run.DecimalOption = None,
    question_column: run.QuestionColumn = None,
    gold_column: run.GoldColumn = "gold",
    paths_column: run.PathsColumn = "paths",
    reply_column: run.ReplyColumn = None,
    sentences: options.Sentences = False,
    schema: options.SchemaFile = None,
) -> None:
    """Fit a probe of the model's hidden states, for --probe. The same command again resumes it.

    A record that brings no `paths` gets four, unless --n-paths is given. With a schema the probe
    rates fields, and with --sentences it rates sentences.
    """
    from pyuqfast.calibration.probing.fitted import KIND
    from pyuqfast.records import files
    from pyuqfast.records.columns import Columns
    from pyuqfast.records.survey import survey

    _checks.installed("eval", "sklearn")
    if "server" in shared.given:
        raise ValueError("A probe reads hidden states, which a server does not give.")
    shared.refuse(
        ["probe", "weighted", "policy", "measures", "early_stop", "n_orders"], "on a probe's fit"
    )
    options.check_replaceable(output, KIND, "a probe", within=1 << 16)
    if not source.is_file():
        raise ValueError(f"{source} is not a file.")
    fields = Columns(
        *(question_column, "id", paths_column, gold_column),
        reply=reply_column or ("reply" if sentences else None),
        sentences=sentences,
        schema=shared.schema_in(schema, sentences=sentences),
    )
    layout = files.Layout(kind, encoding, decimal)
    survey(source.name, files.read(source, fields, layout), fields)
    records = list(fields.records(files.read(source, fields, layout)))
    for record in records:
        if record.fault or record.truth is None:
            lacks = "`unsupported`" if sentences else f"`{gold_column}`: check --gold-column"
            raise ValueError(f"{record.place}: {record.fault or f'The record has no {lacks}.'}")
    from pyuqfast.calibration.probing import regression
    from pyuqfast.pipeline import probe_fitting as fitting

    regression.check_count(len(records))
    sampling = shared.with_defaults(n_paths=_PATHS, seed=0).keywords(Sampling)
    journal = output.with_name(f"{output.name}.journal")
    fitted = fitting.fit(shared.pipeline(), records, sampling, journal)
    fitted.save(output)
    journal.unlink()
    print(
        json.dumps(fitted.report)
        if as_json
        else f"{regression.verdict(fitted.report)} Saved to {output}."
    )
