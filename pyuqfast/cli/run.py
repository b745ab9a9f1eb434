"""``pyuqfast run``"""

from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Exit, Option

from pyuqfast.cli import flags
from pyuqfast.cli.shared_options import Shared
from pyuqfast.options import Answers

Format = Literal["jsonl", "json", "csv", "tsv", "parquet", "lines"]
Decimal = Literal["point", "comma"]


def _flag(text: str, *names: str) -> Any:
    return Option(*names, help=text)


FormatOption = Annotated[Format | None, _flag("Default: by its name and its start.", "--format")]
EncodingOption = Annotated[str | None, _flag("Default: Unicode, or else Windows-1252.")]
DecimalOption = Annotated[Decimal | None, _flag("The decimal mark of `gold` in a CSV file.")]
QuestionColumn = Annotated[str | None, _flag("The field that holds the prompt.")]
GoldColumn = Annotated[str, _flag("The field that holds the right answer.")]
PathsColumn = Annotated[str, _flag("The field that holds paths to score.")]
ReplyColumn = Annotated[str | None, _flag("The field that holds a reply to check.")]


@flags.with_shared
def run(
    shared: Shared,
    source: Annotated[Path, Argument(metavar="IN", help="A file, or - for standard input.")],
    output: Annotated[
        Path | None,
        Option(
            "--output", "-o", help="JSON Lines, or a .csv or .xlsx sheet. Default: standard output."
        ),
    ] = None,
    kind: FormatOption = None,
    encoding: EncodingOption = None,
    decimal: DecimalOption = None,
    question_column: QuestionColumn = None,
    gold_column: GoldColumn = "gold",
    id_column: Annotated[str, _flag("The field that names the record.")] = "id",
    paths_column: PathsColumn = "paths",
    reply_column: ReplyColumn = None,
    sentences: flags.Sentences = False,
    schema: flags.SchemaFile = None,
    questions: flags.QuestionsFile = None,
    keep: Annotated[
        list[str] | None, _flag("A field to copy into the result's `input`. Repeatable.")
    ] = None,
    group_by: Annotated[
        str | None, _flag("Each row is one sample, and this field names its question.")
    ] = None,
    no_model: Annotated[
        bool, _flag("Use the records' own replies and log-probabilities alone.", "--no-model")
    ] = False,
    fetch_images: Annotated[
        bool, _flag("Download the images that records name by URL.", "--fetch-images")
    ] = False,
    ray: Annotated[bool, _flag("Run on Ray Data. The output is a folder.", "--ray")] = False,
    actors: Annotated[int | None, _flag("Copies of the model. Default: one a GPU or node.")] = None,
) -> None:
    """Sample and score every record of a file. A record that brings `paths` is only scored.

    A record has `question` (or `prompt`, or `messages`), and may have `id`, `paths` or `choices`,
    `gold`, `correct`, `context`, `image`, `images`, `system`, `schema`, `tools` and `unsupported`.
    For decisions it has `input`, perhaps `questions`, and `gold` or a column for each question.
    The same command again resumes a run that was cut off. The exit status is 1 if a record failed.
    """
    from pyuqfast.cli import batch
    from pyuqfast.records.columns import Columns
    from pyuqfast.records.files import Layout
    from pyuqfast.records.images import Sources
    from pyuqfast.records.source import Source

    if no_model:
        used = {*Answers.names(), "measures", "policy", "checker"}
        shared.refuse(shared.given.keys() - used, "with --no-model")
    if ray and (no_model or "server" in shared.given):
        raise ValueError("--ray spreads copies of a local model, and here there is none.")
    if ray and shared.has_a_fallback:
        raise ValueError("A fallback does not work with --ray: run it in one process.")
    if (reply_column and no_model and not sentences) or ((reply_column or sentences) and group_by):
        raise ValueError("A check needs a model and a row for each reply: see --reply-column.")

    reply_column = reply_column or ("reply" if sentences else None)
    defaults = {
        "schema": shared.schema_in(schema, sentences=sentences),
        "questions": shared.questions_in(
            questions, reply_column=reply_column, schema=schema, no_model=no_model
        ),
    }
    columns = Columns(
        question=question_column,
        id=id_column,
        paths=paths_column,
        gold=gold_column,
        keep=tuple(keep or ()),
        group=group_by,
        needs_prompt=not no_model,
        reply=reply_column,
        kind=flags.kind_asked_for(sentences, questions),
        defaults=defaults,
        sources=Sources(
            str(source.absolute().parent if source.is_file() else Path.cwd()), fetch_images
        ),
    )
    shared = shared.with_fitted_settings(loads_a_model=not no_model)
    records = Source(source, columns, Layout(kind, encoding, decimal))

    if ray and records.tally and output:
        counts = batch.on_ray(shared, records, output, actors)
    elif ray or actors is not None:
        raise ValueError("A run on Ray needs --ray, a file as input, and a folder as --output.")
    elif output and batch.names_a_sheet(output):
        counts = batch.to_a_sheet(shared, records, output, no_model=no_model)
    else:
        counts = batch.here(shared, records, output, no_model=no_model)
    raise Exit(1 if counts["error"] else 0)
