"""``pyuqfast ask``"""

import json
from typing import Annotated

from typer import Argument, Option

from pyuqfast.cli import options
from pyuqfast.options import Deciding, Sampling


@options.with_shared
def ask(
    shared: options.Shared,
    question: Annotated[str, Argument(help="The question, or the input for --questions.")],
    as_json: options.Json = False,
    passages: Annotated[
        list[str] | None, Option("--context", help="A passage that it is about. Repeatable.")
    ] = None,
    reply: Annotated[str | None, Option(help="Check this reply, in place of answering.")] = None,
    sentences: options.Sentences = False,
    schema: options.SchemaFile = None,
    questions: options.QuestionsFile = None,
) -> None:
    """Answer one question, and say how far to trust the answer."""
    if not question.strip():
        raise ValueError("The question is empty: give one, in quotes.")
    if sentences and not (reply and passages):
        raise ValueError("--sentences needs a --reply and a --context.")
    from rich.console import Console

    from pyuqfast.cli.display import show
    from pyuqfast.kinds.fields.schema import Schema
    from pyuqfast.pipeline import call
    from pyuqfast.records.rows import Record

    asked = shared.questions_in(questions, reply=reply, schema=schema, sentences=sentences)
    if not asked:
        shared.refuse(Deciding.names(), "without --questions")
    form = shared.schema_in(schema, sentences=sentences)
    record = Record(
        prompt=question,
        context=passages,
        reply=reply,
        sentences=sentences,
        schema=form,
        questions=asked,
    )
    if form is not None:
        Schema.of(form).grammar()  # before the slow load
    shared = shared.with_fitted_settings()
    pipeline = shared.pipeline()
    with Console(stderr=True).status(
        "Scoring" if sentences or asked else f"Sampling {shared.of(Sampling).n_paths} paths"
    ):
        estimate = call.one(pipeline, record, shared.keywords(Sampling, Deciding))
    if as_json:
        print(json.dumps(estimate.to_dict(), allow_nan=False))
    else:
        show(estimate, Console())
